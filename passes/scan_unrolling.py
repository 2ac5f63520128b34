"""The pass that selects the scans to unroll, and hoists invariants out of the others."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from ..cost_model import CostModel, KernelWork
from ..graph.ir import Graph
from ..graph.mutable_graph import MutableGraph
from .base import NOTABLE_GAIN, UNCHANGED, Candidate, Pass, StoredDecisions
from .simplification import hoist_invariants
from .unrolling import LinkedScans, find_linked_scans, unroll_linked_scans

# Saving fewer seconds per step than this does not justify the compile time of unrolling.
_MIN_GAIN_SECONDS = 1e-3


class ScanUnrolling(Pass):
    """The decision is a tuple of the indices of the groups of linked scans to unroll."""

    def list_candidates(self, graph: Graph) -> Sequence[Candidate]:
        if not _has_loops(graph):
            return [UNCHANGED]
        groups = enumerate(find_linked_scans(MutableGraph(graph)))
        return [Candidate(tuple(i for i, x in groups if self._should_unroll(graph, x))), UNCHANGED]

    def apply_decision(self, graph: Graph, decision: tuple[int, ...]) -> Graph:
        draft = MutableGraph(graph)
        indices = unroll_linked_scans(draft, lambda index, _: index in decision)
        if not hoist_invariants(draft) and not indices:
            return graph
        return replace(draft.build_graph(), rewrites=graph.rewrites._replace(unrolled=indices))

    def restore_decision(self, graph: Graph, stored: StoredDecisions) -> Hashable:
        return (
            stored.rewrites.unrolled if stored.rewrites.simplified and _has_loops(graph) else None
        )

    def _should_unroll(self, graph: Graph, linked: LinkedScans) -> bool:
        """Unrolling must save copies of residuals, or let layers differ in what they recompute."""
        context, length = self.context, linked.scans[0].params["length"]
        device, cost_model = context.cluster.device, CostModel(context.cluster)
        compute_seconds = cost_model.estimate_arithmetic_seconds(KernelWork(linked.flops))
        copy_seconds = cost_model.estimate_memory_seconds(4 * linked.stacked_bytes)
        if (
            device.overlaps
            and copy_seconds > NOTABLE_GAIN * compute_seconds
            and copy_seconds * length / context.cluster.devices > _MIN_GAIN_SECONDS
        ):
            return True
        return context.may_recompute and (
            context.analyze_memory(graph).fastest.peak_bytes > context.compute_budget(graph)
        )


def _has_loops(graph: Graph) -> bool:
    return any(block.iteration_count != 1 for block, _ in graph.body.walk_blocks())
