"""Finds the equal, independent subgraphs of a block.

A heavy op's level is the largest number of heavy ops on a path from it to the block's end. The
heavy ops up to some level, with the ops between them, form connected components that are
independent. One sweep over the levels grows the components. A second starts at the other end.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from ...graph.def_use import DefUseChains
from ...graph.ir import Block, ControlFlowKind, ControlFlowNode, Node, Value
from ...ops_info import Fusion

BlockOp = Node | ControlFlowNode
# A component is revisited once it has grown by this fraction, which keeps long sweeps linear.
_MIN_GROWTH = 1 / 8
_MAX_PRODUCER_DEPTH = 4  # Enough ops for a mask, or for the terms of a norm.


class Subgraph(NamedTuple):
    """The positions of ops in the block, and the values that they use but do not define."""

    positions: list[int]
    inputs: list[Value]


class Component(NamedTuple):
    """A connected component at some level: the first `size` of `members`, which grows later."""

    members: list[int]
    size: int


def list_inputs(operation: BlockOp) -> list[Value]:
    return (
        operation.inputs
        if isinstance(operation, Node)
        else [slot.operand for slot in operation.inputs]
    )


def is_heavy(operation: BlockOp) -> bool:
    if isinstance(operation, ControlFlowNode):
        inner = (x for block in operation.blocks for x in block.ops)
        return operation.kind in (ControlFlowKind.SCAN, ControlFlowKind.WHILE) or any(
            map(is_heavy, inner)
        )
    op = operation.op
    if op.is_matmul or op.fusion is not Fusion.ALONE:
        return op.is_matmul
    return op.flops() > 2 * sum(x.size for x in (*op.inputs, *op.outputs))


class Dataflow(DefUseChains[Value]):
    """A block's ops by position, with the edges between them."""

    def __init__(self, block: Block) -> None:
        self.ops, self.results = block.ops, {slot.operand for slot in block.results}
        self.heavy = list(map(is_heavy, self.ops))
        super().__init__((list_inputs(operation), operation.outputs) for operation in self.ops)
        self.predecessors = [
            [self.definitions[x] for x in list_inputs(s) if x in self.definitions] for s in self.ops
        ]
        self.successors = [sorted(i for y in s.outputs for i in self.uses[y]) for s in self.ops]

    @cached_property
    def _depths(self) -> list[int]:
        return self._compute_levels(range(len(self.ops)), self.predecessors)

    def _compute_levels(self, order: Iterable[int], edges: list[list[int]]) -> list[int]:
        levels = [0] * len(self.ops)
        for i in order:
            levels[i] = self.heavy[i] + max([levels[j] for j in edges[i]], default=0)
        return levels

    def find_similar_components(self) -> Iterator[list[Component]]:
        """Yields groups of independent components with the same ops, ignoring their edges."""
        heights = self._compute_levels(reversed(range(len(self.ops))), self.successors)
        for levels, edges in (heights, self.successors), (self._depths, self.predecessors):
            sizes: dict[int, int] = {}
            for group in reversed(list(self._sweep_levels(levels, edges))):
                members, count = group[0]
                if count * (1 + _MIN_GROWTH) <= sizes.get(id(members), 2 * count):
                    sizes[id(members)] = count
                    yield group

    def _sweep_levels(self, levels: list[int], edges: list[list[int]]) -> Iterator[list[Component]]:
        by_level, components = defaultdict(list), _ComponentSets(self.ops)
        for i in (i for i, heavy in enumerate(self.heavy) if heavy):
            by_level[levels[i]].append(i)
        for level in sorted(by_level):
            for i in by_level[level]:
                components.grow_component(i, edges, levels)
            groups = [
                group for group in components.group_components(by_level[level]) if len(group) > 1
            ]
            if not groups:  # Components that are equal at a later level would be equal now.
                return
            yield from groups

    def extend_component(self, component: Component) -> Subgraph:
        """Adds the light ops adjacent to `component` that reduce the data entering or leaving."""
        inside = set(component.members[: component.size])
        self._add_users(inside)
        self._add_producers(inside)
        positions = sorted(inside)
        operands = dict.fromkeys(x for i in positions for x in list_inputs(self.ops[i]))
        return Subgraph(positions, [x for x in operands if self.definitions.get(x) not in inside])

    def _add_users(self, inside: set[int]) -> None:
        """Adds light users, such as the sum of two of the subgraph's values."""
        available = {x for i in inside for x in list_inputs(self.ops[i])}

        def is_available(value: Value) -> bool:
            producer = self.definitions.get(value)
            is_free_scalar = value.type.size == 1 and (
                producer is None or not self._depths[producer]
            )
            return producer in inside or value in available or is_free_scalar

        core, pending = set(inside), [j for i in inside for j in self.successors[i]]
        while pending:
            operation = self.ops[i := pending.pop()]
            if (
                i not in inside
                and self._is_light(i)
                and all(map(is_available, list_inputs(operation)))
            ):
                sizes = [x.type.size for x in list_inputs(operation)]
                if sum(y.type.size for y in operation.outputs) <= max(sizes):
                    inside.add(i)
                    pending += self.successors[i]
        # A final op that saves no bytes, such as a transpose, could only make subgraphs differ.
        for i in sorted(inside - core, reverse=True):
            input_bytes = sum(x.type.nbytes for x in {*list_inputs(self.ops[i])} if x.type.size > 1)
            output_bytes = sum(y.type.nbytes for y in self.ops[i].outputs)
            if inside.isdisjoint(self.successors[i]) and output_bytes >= input_bytes:
                inside.remove(i)

    def _add_producers(self, inside: set[int]) -> None:
        """Adds light producers, such as a broadcast, or the norm of an existing input."""
        pending = sorted({j for i in inside for j in self.predecessors[i]} - inside)
        available = {x for i in inside for x in list_inputs(self.ops[i])}
        while pending:
            operation = self.ops[i := pending.pop()]
            is_private = inside.issuperset(self.successors[i]) and self.results.isdisjoint(
                operation.outputs
            )
            if i in inside or not self._is_light(i) or not is_private:
                continue
            new = {
                x
                for x in list_inputs(operation)
                if not self._is_derived_from(x, available, _MAX_PRODUCER_DEPTH)
            }
            saved = sum(y.type.nbytes for y in operation.outputs) - sum(x.type.nbytes for x in new)
            is_view = isinstance(operation, Node) and operation.op.fusion is Fusion.VIEW
            if saved > 0 or (saved == 0 and not is_view):
                inside.add(i)
                available.update(list_inputs(operation))
                pending += self.predecessors[i]

    def _is_light(self, i: int) -> bool:
        operation = self.ops[i]
        return (
            isinstance(operation, Node)
            and operation.op.fusion is not Fusion.ALONE
            and not operation.pins
        )

    def _is_derived_from(self, value: Value, available: set[Value], depth: int) -> bool:
        """Whether `depth` single-user light ops compute `value` from `available` and scalars."""
        if value in available or value.type.size == 1:
            return True
        i = self.definitions.get(value)
        if i is None or not depth or len({*self.successors[i]}) > 1 or not self._is_light(i):
            return False
        return all(
            self._is_derived_from(x, available, depth - 1) for x in {*list_inputs(self.ops[i])}
        )

    def list_results(self, subgraph: Subgraph) -> list[Value]:
        return [y for i in subgraph.positions for y in self.ops[i].outputs]

    def find_exported_indices(self, subgraphs: Sequence[Subgraph]) -> list[int]:
        """Indices into `list_results` of the values that any of the subgraphs exports."""
        indices = set()
        for subgraph in subgraphs:
            inside = set(subgraph.positions)
            for k, y in enumerate(self.list_results(subgraph)):
                if y in self.results or not inside.issuperset(self.uses[y]):
                    indices.add(k)
        return sorted(indices)

    def compute_signature(self, subgraph: Subgraph) -> Hashable:
        """A key that is equal for isomorphic subgraphs."""
        return _compute_signature([self.ops[i] for i in subgraph.positions], subgraph.inputs, [])


def _compute_signature(
    ops: Sequence[BlockOp], inputs: Sequence[Value], results: Sequence[Value]
) -> Hashable:
    value_ids = {x: i for i, x in enumerate([*inputs, *(y for s in ops for y in s.outputs)])}

    def number_values(values: Sequence[Value]) -> Hashable:
        return tuple([value_ids.get(x, x) for x in values])  # A constant is its own key.

    def get_op_key(operation: BlockOp) -> Hashable:
        if isinstance(operation, Node):
            return operation.op
        blocks = (
            _compute_signature(b.ops, b.arguments, [slot.operand for slot in b.results])
            for b in operation.blocks
        )
        return operation.kind, *operation.params.items(), *blocks

    edges = ((get_op_key(operation), number_values(list_inputs(operation))) for operation in ops)
    return tuple([x.type for x in inputs]), number_values(results), *edges


class _ComponentSets:
    """A union-find whose sets keep their members in insertion order."""

    def __init__(self, ops: Sequence[BlockOp]) -> None:
        self._ops = ops
        self._components: dict[int, list[int]] = {}
        self._digests: dict[int, int] = {}  # A hash of a component's ops, by its first member.

    def grow_component(self, start: int, edges: list[list[int]], levels: list[int]) -> None:
        """Adds the heavy op `start`, and the light ops between it and lower levels."""
        self._add_op(start)
        pending = [start]
        while pending:
            for j in (j for j in edges[pending.pop()] if levels[j]):
                if j not in self._components:
                    self._add_op(j)
                    pending.append(j)
                self._merge_components(self._components[start], self._components[j])

    def _add_op(self, i: int) -> None:
        operation = self._ops[i]
        kind = (
            operation.op
            if isinstance(operation, Node)
            else tuple([y.type for y in operation.outputs])
        )
        self._components[i], self._digests[i] = [i], hash((kind,))

    def _merge_components(self, first: list[int], second: list[int]) -> None:
        if first is not second:
            smaller, larger = sorted((first, second), key=len)
            self._digests[larger[0]] += self._digests.pop(smaller[0])
            larger += smaller
            self._components.update(dict.fromkeys(smaller, larger))

    def group_components(self, positions: Iterable[int]) -> Iterable[list[Component]]:
        """The components that contain `positions`, grouped by the hash of their ops."""
        groups = defaultdict(list)
        for first, members in {
            self._components[i][0]: self._components[i] for i in positions
        }.items():
            groups[self._digests[first]].append(Component(members, len(members)))
        return groups.values()
