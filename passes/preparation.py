"""The passes that precede the search for a variant that fits in memory."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Literal

from ..graph.analysis.value_numbering import find_duplicate_values
from ..graph.ir import Graph
from ..graph.mutable_graph import MutableGraph
from .attention.fusion import fuse_attention
from .base import UNCHANGED, Candidate, Pass, StoredDecisions
from .ghost_cells import fold_ghost_cells
from .moe.fusion import fuse_experts
from .simplification import find_unmergeable_values, undo_checkpoints
from .stacking.stacks import stack_subgraphs


class SubgraphStacking(Pass):
    def apply_decision(self, graph: Graph, decision: bool) -> Graph:
        return stack_subgraphs(graph, self.context.cluster)


class CheckpointRemoval(Pass):
    """Merges what checkpoints recompute. A plan file may ask to merge across loops too."""

    def list_candidates(self, graph: Graph) -> Sequence[Candidate]:
        return [Candidate("checkpoints")] * self.context.may_recompute + [UNCHANGED]

    def apply_decision(self, graph: Graph, decision: Literal["checkpoints", "all"]) -> Graph:
        duplicates = find_duplicate_values(draft := MutableGraph(graph))
        unmerged = set() if decision == "all" else find_unmergeable_values(draft, duplicates)
        if undo_checkpoints(draft, {x: y for x, y in duplicates.items() if x not in unmerged}):
            graph = draft.build_graph()
        rewrites = graph.rewrites._replace(undoes_checkpoints=True, keeps_duplicates=bool(unmerged))
        return replace(graph, rewrites=rewrites)

    def restore_decision(self, graph: Graph, stored: StoredDecisions) -> Hashable:
        if not stored.rewrites.undoes_checkpoints:
            return None
        return "checkpoints" if stored.rewrites.keeps_duplicates else "all"


class ExpertRouting(Pass):
    def apply_decision(self, graph: Graph, decision: bool) -> Graph:
        return fuse_experts(graph, self.context.cluster.devices)


class AttentionFusion(Pass):
    def apply_decision(self, graph: Graph, decision: bool) -> Graph:
        return fuse_attention(graph, self.context.cluster.device)


class GhostCellFolding(Pass):
    def apply_decision(self, graph: Graph, decision: bool) -> Graph:
        return fold_ghost_cells(graph)
