"""The pass that pads the sizes that the device count does not divide."""

from collections.abc import Hashable, Mapping, Sequence

from ..graph.ir import Graph
from .base import Candidate, Pass, StoredDecisions
from .padding import apply_padding
from .uneven_sizes import list_padding_candidates

# Pairs of a size and its padded size.
PaddedSizes = tuple[tuple[int, int], ...]


def to_padding_candidate(sizes: Mapping[int, int]) -> Candidate:
    """The decision that pads each key of `sizes` to its value."""
    return Candidate(tuple(sizes.items()) or None)


class SizePadding(Pass):
    def list_candidates(self, graph: Graph) -> Sequence[Candidate]:
        """The first has only the padding that pins require. The search shards all of them."""
        candidates = list_padding_candidates(graph, self.context.cluster.devices)
        return list(map(to_padding_candidate, candidates))

    def apply_decision(self, graph: Graph, decision: PaddedSizes) -> Graph:
        return apply_padding(graph, dict(decision))

    def restore_decision(self, graph: Graph, stored: StoredDecisions) -> Hashable:
        return stored.padding or None
