"""The passes that trade time for memory by computing values again."""

from collections.abc import Hashable, Sequence

from ...graph.ir import Graph
from ..base import UNCHANGED, Candidate, Pass, StoredDecisions
from .choice import Recomputation
from .cloning import apply_recomputation
from .sinking import WeightExpansions

# The fraction of the memory beside the arguments that expanded weights may take throughout a loop.
_HOISTED_FRACTION = 0.5


class WeightSinking(Pass):
    """Expands weights inside the microbatch loop if they would take too much memory before it."""

    def list_candidates(self, graph: Graph) -> Sequence[Candidate]:
        context = self.context
        if context.is_pipeline or graph.rewrites.microbatches == 1:
            return [UNCHANGED]
        available_bytes = max(context.memory_limit - context.compute_argument_bytes(graph), 0)
        nbytes = WeightExpansions(graph, context.cluster.devices).bytes_per_device
        return [Candidate(True)] * (nbytes > available_bytes * _HOISTED_FRACTION) + [UNCHANGED]

    def apply_decision(self, graph: Graph, decision: bool) -> Graph:
        return WeightExpansions(graph, self.context.cluster.devices).sink_into_loop()

    def restore_decision(self, graph: Graph, stored: StoredDecisions) -> Hashable:
        return (stored.rewrites.sinks_weights and graph.rewrites.microbatches > 1) or None


class Rematerialization(Pass):
    """The decision is a `Recomputation`. The driver tries others by varying the budget."""

    def list_candidates(self, graph: Graph) -> Sequence[Candidate]:
        if not self.context.may_recompute:
            return [UNCHANGED]
        choice = self.context.analyze_memory(graph).select_within_budget(
            self.context.compute_budget(graph)
        )
        return [Candidate(choice, choice.seconds), UNCHANGED]

    def apply_decision(self, graph: Graph, decision: Recomputation) -> Graph:
        return apply_recomputation(graph, decision)

    def restore_decision(self, graph: Graph, stored: StoredDecisions) -> Hashable:
        rewrites = stored.rewrites
        if not rewrites.recomputed:
            return None
        if stored.is_same_graph:
            return Recomputation(rewrites.turn, rewrites.recomputed, rewrites.even_bytes)
        return self.context.analyze_memory(graph).select_within_budget(rewrites.even_bytes * 1.01)
