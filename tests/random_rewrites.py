"""Draws the decisions that a search could make, and some that it never would."""

import contextlib

from harness import make_slow_cluster

from shardplan import StrategyError
from shardplan.cluster import load_cluster
from shardplan.passes.base import UNCHANGED, Candidate, PassContext
from shardplan.passes.manager import start_passes
from shardplan.passes.microbatching.selection import LossChunking, Microbatching
from shardplan.passes.preparation import CheckpointRemoval
from shardplan.passes.remat.selection import Rematerialization
from shardplan.passes.scan_unrolling import ScanUnrolling


def draw_early_passes(rng, graph, context):
    """The manager after the passes that pipelines share with other plans."""
    removal = Candidate("checkpoints") if rng.random() < 0.65 else UNCHANGED
    unrolled = Candidate(tuple(i for i in range(8) if rng.random() < 0.35))
    return (
        start_passes(graph, context)
        .apply(CheckpointRemoval, removal)
        .apply(ScanUnrolling, unrolled)
    )


def draw_recomputation(rng, manager):
    manager = manager.advance_to(Rematerialization)
    analysis = manager.context.analyze_memory(manager.graph)
    choice = analysis.select_within_budget(analysis.fastest.peak_bytes * rng.random())
    if rng.random() < 0.4:
        positions = frozenset(i for i in range(choice.boundary) if rng.random() < 0.7)
        choice = choice._replace(positions=positions)
    return manager.apply(Rematerialization, Candidate(choice))


def draw_rewritten_graph(graph, rng):
    manager = draw_early_passes(
        rng, graph, PassContext(load_cluster(make_slow_cluster(1)), 1e9, True)
    )
    with contextlib.suppress(StrategyError):  # Most random programs couple their rows.
        manager = manager.apply(Microbatching, Candidate(rng.choice([2, 3])))
    return draw_recomputation(rng, manager.apply(LossChunking, UNCHANGED)).graph
