"""The schedule of a plan, and its predicted costs."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from ..cluster import Cluster
from ..frontends.tracing import Traced
from ..graph import Graph
from ..graph.analysis.liveness import Liveness
from ..graph.analysis.recomputed_nodes import find_recomputed_nodes
from ..jax_compat.tracing import TreeDef
from ..layouts import DeviceMatrix
from ..layouts.redistribution import Redistributor
from ..schedule.builder import build_schedule
from ..schedule.memory import PeakMemory
from ..schedule.program import Buffer, Kernel, Schedule, ScheduledCollective
from ..schedule.sharding import Sharding
from ..schedule.simulator import IterationTimeline
from .placement import Leaves, Placement
from .search_options import DEFAULT_OPTIONS, SearchOptions

# These ops have no sharding rule by design: PRNG keys stay replicated.
_KEY_OPS = {f"random_{name}" for name in ("clone", "fold_in", "seed", "split", "unwrap", "wrap")}


class Decisions(NamedTuple):
    """The search's decisions on one mesh, which determine the schedule."""

    sharding: Sharding
    retained_bytes: float
    memory_target: float
    may_use_rings: bool = True


@dataclass(eq=False, repr=False)
class ScheduledPlan(Placement):
    traced: Traced
    schedule: Schedule
    peak: PeakMemory
    memory_limit: float
    decisions: Decisions
    gap: float = 0
    search_seconds: float = 0
    options: SearchOptions = DEFAULT_OPTIONS

    @classmethod
    def from_decisions(
        cls,
        traced: Traced,
        liveness: Liveness,
        redistributor: Redistributor,
        decisions: Decisions,
        limit: float,
    ) -> Self:
        sharding, retained_bytes, target, may_use_rings = decisions
        schedule, peak = build_schedule(
            liveness, sharding, redistributor, target, retained_bytes, may_use_rings
        )
        return cls(traced, schedule, peak, limit, decisions)

    def describe_pipeline(self) -> dict[str, Any] | None:
        """The pipeline's entry in a plan file, or None for a plan with one stage."""
        return None

    @property
    def arguments(self) -> Leaves:
        return _build_leaves(self.traced.argument_tree, self.schedule.program.arguments)

    @property
    def results(self) -> Leaves:
        return _build_leaves(self.traced.result_tree, self.schedule.program.results)

    @property
    def pinned_meshes(self) -> tuple[Any, ...]:
        return self.graph.meshes

    @property
    def typed_shardings(self) -> Any:
        return self.traced.typed_shardings

    @property
    def graph(self) -> Graph:
        return self.traced.graph

    @property
    def cluster(self) -> Cluster:
        return self.schedule.network.cluster

    @property
    def matrix(self) -> DeviceMatrix:
        return self.schedule.network.matrix

    @property
    def device_schedule(self) -> Schedule:
        """The schedule of one device. In a pipeline, a device of the busiest stage."""
        return self.schedule

    @cached_property
    def collectives(self) -> list[ScheduledCollective]:
        return list(self.device_schedule.iter_collectives())

    @cached_property
    def compute_seconds(self) -> float:
        return self.device_schedule.sum_compute_seconds()

    @cached_property
    def comm_seconds(self) -> float:
        return self.schedule.sum_comm_seconds()

    @cached_property
    def iteration(self) -> IterationTimeline:
        return IterationTimeline(self.schedule, self.schedule.program, self.cluster.device.overlaps)

    @property
    def step_seconds(self) -> float:
        """The simulated time, with collectives overlapping kernels if the device supports it."""
        return self.iteration.seconds

    @property
    def node_count(self) -> int:
        return len(self.decisions.sharding.strategies)

    @property
    def microbatches(self) -> int:
        return self.graph.rewrites.microbatches

    @cached_property
    def recomputed_kernels(self) -> list[tuple[Kernel, float]]:
        """The rematerialization kernels, each with its run count."""
        nodes = find_recomputed_nodes(self.graph)
        return [
            (kernel, runs) for kernel, runs in self.schedule.iter_kernels() if kernel.node in nodes
        ]

    @property
    def recomputed_seconds(self) -> float:
        return sum(kernel.seconds * runs for kernel, runs in self.recomputed_kernels)

    @property
    def wire_bytes(self) -> float:
        return sum(c.cost.wire_bytes * c.runs for c in self.collectives)

    @property
    def peak_bytes(self) -> int:
        return self.peak.nbytes

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.memory_limit

    @property
    def fallbacks(self) -> dict[str, int]:
        """The kernel count of each primitive that runs replicated because it has no rule."""
        nodes = (kernel.node for kernel, _ in self.schedule.iter_kernels())
        ops = (node.op for node in nodes if node.op.is_fallback)
        return dict(Counter(op.name for op in ops if op.name not in _KEY_OPS))


def _build_leaves(tree: TreeDef, buffers: list[Buffer]) -> Leaves:
    return Leaves(tree, [b.value.type for b in buffers], [b.layout for b in buffers])
