"""The order of the passes, and the one place that runs them."""

import functools
import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from ..cluster import Cluster
from ..graph.ir import Graph, Rewrites
from ..graph.printer import format_graph
from .base import Candidate, Pass, PassContext, StoredDecisions
from .microbatching.selection import LossChunking, Microbatching
from .pipeline.preparation import LayerUnrolling, WeightCastMerging
from .preparation import (
    AttentionFusion,
    CheckpointRemoval,
    ExpertRouting,
    GhostCellFolding,
    SubgraphStacking,
)
from .remat.selection import Rematerialization, WeightSinking
from .scan_unrolling import ScanUnrolling
from .size_padding import SizePadding

PASSES: list[type[Pass]] = [
    SubgraphStacking,  # First, since merging duplicates would tie independent loops together.
    CheckpointRemoval,
    ExpertRouting,
    AttentionFusion,
    GhostCellFolding,
    ScanUnrolling,
    # The passes above run once per search, and those below once per variant.
    LayerUnrolling,
    WeightCastMerging,
    Microbatching,
    WeightSinking,
    LossChunking,
    Rematerialization,
    SizePadding,
]

_logger = logging.getLogger(__name__)


class PassManager:
    """A graph that has run through the first `index` passes. It is immutable.

    Each method returns the manager at a later pass, so a search branches by calling `apply` with
    several decisions. Results are cached. A pass that no caller names takes its first candidate.
    """

    def __init__(self, graph: Graph, context: PassContext, index: int = 0) -> None:
        self.graph, self.context, self._index = graph, context, index
        self._successors: dict[Hashable, PassManager] = {}

    def advance_to(self, pass_type: type[Pass]) -> "PassManager":
        """Runs the remaining passes that precede `pass_type`."""
        return self._advance_to_index(PASSES.index(pass_type))

    def list_candidates(self, pass_type: type[Pass]) -> Sequence[Candidate]:
        return self.advance_to(pass_type)._candidates

    def apply(self, pass_type: type[Pass], candidate: Candidate) -> "PassManager":
        """Raises StrategyError, with the reason, if the decision cannot be applied."""
        return self.advance_to(pass_type)._run_pass(candidate)

    def run_remaining_passes(self) -> Graph:
        return self._advance_to_index(len(PASSES)).graph

    def replay_decisions(self, stored: StoredDecisions) -> Graph:
        """Runs all remaining passes with the decisions of a saved plan."""
        manager = self
        while manager._index < len(PASSES):
            decision = manager._pass.restore_decision(manager.graph, stored)
            manager = manager._run_pass(Candidate(decision))
        return manager.graph

    def replace_context(self, **changes: Any) -> "PassManager":
        return PassManager(self.graph, replace(self.context, **changes), self._index)

    @functools.cached_property
    def _pass(self) -> Pass:
        return PASSES[self._index](self.context)

    @functools.cached_property
    def _candidates(self) -> Sequence[Candidate]:
        return self._pass.list_candidates(self.graph)

    def _advance_to_index(self, index: int) -> "PassManager":
        assert index >= self._index, f"{PASSES[index].__name__} has run already"
        manager = self
        while manager._index < index:
            manager = manager._run_pass(manager._candidates[0])
        return manager

    def _run_pass(self, candidate: Candidate) -> "PassManager":
        decision, graph = candidate.decision, self.graph
        if decision not in self._successors:
            graph = graph if decision is None else self._pass.apply_decision(graph, decision)
            self._log_decision(candidate, graph)
            self._successors[decision] = PassManager(graph, self.context, self._index + 1)
        return self._successors[decision]

    def _log_decision(self, candidate: Candidate, graph: Graph) -> None:
        name, is_changed = type(self._pass).__name__, graph is not self.graph
        estimate = (
            "" if candidate.seconds is None else f", estimated to add {candidate.seconds:.3g} s"
        )
        outcome = "" if is_changed else ", graph unchanged"
        _logger.info("%s: %s%s%s", name, _format_decision(candidate.decision), estimate, outcome)
        if is_changed and _logger.isEnabledFor(logging.DEBUG):
            _logger.debug("Graph after %s:\n%s", name, format_graph(graph))


def _format_decision(decision: Hashable) -> str:
    return "skipped" if decision is None else "run" if decision is True else str(decision)


def start_passes(graph: Graph, context: PassContext, is_simplified: bool = True) -> PassManager:
    """The manager before the first pass. `is_simplified` is false only to replay format 1."""
    original = graph.original or graph
    rewrites = Rewrites(simplified=is_simplified)
    return PassManager(replace(original, original=original, rewrites=rewrites), context)


def fuse_ops(graph: Graph, cluster: Cluster) -> Graph:
    """Runs the passes that no memory limit affects, and keeps the user's checkpoints."""
    context = PassContext(cluster, cluster.device.memory, may_recompute=False)
    return start_passes(graph, context).advance_to(ScanUnrolling).graph
