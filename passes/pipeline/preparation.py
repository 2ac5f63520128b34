"""The passes that only pipelines need, before microbatching."""

from collections.abc import Sequence

from ...frontends.roles import Role
from ...graph import Graph, Node
from ...graph.analysis.value_numbering import find_duplicate_values
from ...graph.mutable_graph import MutableGraph
from ..base import UNCHANGED, Candidate, Pass
from .loop import unroll_layers


class LayerUnrolling(Pass):
    def list_candidates(self, graph: Graph) -> Sequence[Candidate]:
        return [Candidate(True)] * self.context.is_pipeline + [UNCHANGED]

    def apply_decision(self, graph: Graph, decision: bool) -> Graph:
        return unroll_layers(graph)


class WeightCastMerging(Pass):
    """Casts each weight once per step even under a checkpoint, as Megatron's recipes do."""

    def list_candidates(self, graph: Graph) -> Sequence[Candidate]:
        return [Candidate(True)] * bool(self.context.argument_roles) + [UNCHANGED]

    def apply_decision(self, graph: Graph, decision: bool) -> Graph:
        draft, roles = MutableGraph(graph), self.context.argument_roles
        weights = {x for x, role in zip(draft.body.arguments, roles) if role is Role.WEIGHTS}
        for op in draft.body.ops:
            if isinstance(op, Node) and (operands := {x for x in op.inputs if x.constant is None}):
                weights.update(op.outputs if operands <= weights else ())
        duplicates = {
            x: first for x, first in find_duplicate_values(draft).items() if first in weights
        }
        if not duplicates:
            return graph
        draft.replace_uses(duplicates)
        return draft.build_graph()
