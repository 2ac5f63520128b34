"""Finds the arguments that a step returns, so that each result keeps its argument's layout."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate

from ..jax_compat.tracing import TreeDef
from ..layouts import TensorType


def match_state(
    arguments: TreeDef,
    argument_types: Sequence[TensorType],
    results: TreeDef,
    result_types: Sequence[TensorType],
    donated: Collection[int],
) -> dict[int, int]:
    """Maps argument leaves to result leaves.

    A container is state if the results contain one of equal structure and types, donated or not.
    Each remaining donated array matches the first unmatched result of its type, as in `jax.jit`.
    """
    unmatched = defaultdict(deque)
    for tree, leaves in _iterate_subtrees(results, 0):
        unmatched[tree, tuple(result_types[j] for j in leaves)].append(leaves)
    pairs: dict[int, int] = {}
    matched: set[int] = set()
    subtrees = [entry for entry in _iterate_subtrees(arguments, 0) if entry[0] is not arguments]
    for tree, leaves in sorted(
        subtrees, key=lambda entry: (entry[0].num_nodes == 1, entry[1].start not in donated)
    ):
        if leaves.start in pairs or (tree.num_nodes == 1 and leaves.start not in donated):
            continue
        candidates = unmatched[tree, tuple(argument_types[i] for i in leaves)]
        while candidates and not matched.isdisjoint(candidates[0]):
            candidates.popleft()
        if candidates:
            matched.update(candidates[0])
            pairs.update(zip(leaves, candidates.popleft()))
    return pairs


def _iterate_subtrees(tree: TreeDef, start: int) -> Iterator[tuple[TreeDef, range]]:
    """Yields each nonempty subtree in preorder, with its leaf indices."""
    if tree.num_leaves:
        yield tree, range(start, start + tree.num_leaves)
        children = tree.children()
        for child, offset in zip(
            children, accumulate((c.num_leaves for c in children), initial=start)
        ):
            yield from _iterate_subtrees(child, offset)
