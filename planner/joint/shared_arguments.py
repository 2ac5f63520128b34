"""Finds the arguments that functions share, and the results that they pass to each other."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from ...frontends.nnx_objects import list_nnx_objects
from ...frontends.state import match_state
from ...frontends.tracing import Traced


class SharedLeaf(NamedTuple):
    """An index into a function's flat arguments or results."""

    function: str
    leaf_index: int


class SharedArguments(NamedTuple):
    """`owners` maps each argument to the representative of its array, which may be itself.

    `forwarded` maps a result to the argument of another function that receives it.
    """

    owners: dict[SharedLeaf, SharedLeaf]
    forwarded: dict[SharedLeaf, SharedLeaf]

    def find_shared_indices(self, function: str) -> set[int]:
        """Returns the argument indices of `function` whose layout another function depends on."""
        links = [(a, b) for a, b in self.owners.items() if a != b]
        owned = {owner for _, owner in links} | {self.owners[x] for x in self.forwarded.values()}
        return {
            x.leaf_index for x, y in self.owners.items() if x.function == function and y in owned
        }

    def list_other_arguments(self, function: str) -> list[SharedLeaf]:
        """Returns the other functions' arguments, which stay live while `function` runs."""
        own_arrays = {owner for leaf, owner in self.owners.items() if leaf.function == function}
        return [owner for owner in dict.fromkeys(self.owners.values()) if owner not in own_arrays]


def find_shared_arguments(
    arguments: Mapping[str, Sequence[Any]], traces: Mapping[str, Traced]
) -> SharedArguments:
    """An argument is shared if another function receives the same object, or a container of it.

    Leaf identity is insufficient, since one `ShapeDtypeStruct` may represent many arrays.
    """
    leaf_ranges = {
        name: {id(x): leaves for x, leaves in reversed(list(_iter_subtrees(args)))}
        for name, args in arguments.items()
    }
    owners = {
        leaf: leaf
        for name, traced in traces.items()
        for leaf in (SharedLeaf(name, i) for i in range(traced.argument_tree.num_leaves))
    }

    def find_owner(leaf: SharedLeaf) -> SharedLeaf:
        return leaf if owners[leaf] == leaf else find_owner(owners[leaf])

    forwarded: dict[SharedLeaf, SharedLeaf] = {}
    for name, other in itertools.permutations(traces, 2):
        for key in (key for key in _list_object_ids(arguments[name]) if key in leaf_ranges[other]):
            for i, j in zip(leaf_ranges[name].get(key, ()), leaf_ranges[other][key]):
                owners[find_owner(SharedLeaf(name, i))] = find_owner(SharedLeaf(other, j))
        for j, i in _find_forwarded_results(traces[name], traces[other]).items():
            forwarded.setdefault(SharedLeaf(name, j), SharedLeaf(other, i))
    return SharedArguments({leaf: find_owner(leaf) for leaf in owners}, forwarded)


def _list_object_ids(arguments: Sequence[Any]) -> list[int]:
    """Skips scalars, which Python may intern. NNX modules are identified by their variables."""
    parts = (*arguments, *list_nnx_objects(arguments))
    return [id(x) for x in parts if not isinstance(x, int | float | complex | None)]


def _iter_subtrees(arguments: Sequence[Any]) -> Iterator[tuple[Any, range]]:
    """Yields each subtree of `arguments` breadth first, with the range of its leaf indices."""
    pending = deque([(arguments, 0)])
    while pending:
        parent, start = pending.popleft()
        for child in jax.tree.leaves(parent, is_leaf=lambda x, parent=parent: x is not parent):
            tree = jax.tree.structure(child)
            yield child, range(start, start + tree.num_leaves)
            if tree.num_nodes > 1:
                pending.append((child, start))
            start += tree.num_leaves


def _find_forwarded_results(producer: Traced, consumer: Traced) -> dict[int, int]:
    """Maps `producer`'s new results to `consumer`'s state of the same types, such as a KV cache."""
    argument_types = [x.type for x in consumer.graph.body.arguments]
    result_types = [slot.operand.type for slot in producer.graph.body.results]
    pairs = match_state(
        consumer.argument_tree,
        argument_types,
        producer.result_tree,
        result_types,
        consumer.graph.donated,
    )
    state_results = set(producer.graph.state.values())
    return {j: i for i, j in pairs.items() if j not in state_results}
