"""Builds a schedule from a sharding: lowering, overlap scheduling and peak memory."""

from collections.abc import Callable

from ..graph.analysis.liveness import Liveness
from ..layouts.redistribution import Redistributor
from .collective_matmul import fuse_collective_matmuls
from .loop_pipelining import pipeline_scans
from .lowering import Lowering
from .memory import MemoryProfile, PeakMemory, compute_peak_memory
from .overlap import schedule_overlap
from .program import Schedule
from .sharding import Sharding
from .simulator import IterationTimeline

# Collective matmuls enlarge the program, so they need this fraction of the step to be exposed.
_MIN_EXPOSED_FRACTION = 0.01


def build_schedule(
    liveness: Liveness,
    sharding: Sharding,
    redistributor: Redistributor,
    limit: float,
    retained_bytes: float,
    may_use_rings: bool,
    adjust_profile: Callable[[Schedule, MemoryProfile], MemoryProfile] = lambda _, ledger: ledger,
) -> tuple[Schedule, PeakMemory]:
    """Overlap uses only the memory below `limit`. `retained_bytes` is as in `Lowering`.

    A pipeline passes `adjust_profile` to add the memory that is live outside each task's program.
    """
    schedule = Lowering(liveness, sharding, redistributor, limit, retained_bytes).lower_graph()
    if schedule.network.cluster.device.overlaps:
        pipeline_scans(schedule, schedule.program)
    profile = adjust_profile(schedule, compute_peak_memory(schedule, liveness).profile)
    schedule_overlap(schedule, schedule.program, profile, liveness.inlined, limit)
    if schedule.network.cluster.device.overlaps and may_use_rings and profile.peak_bytes < limit:
        iteration = IterationTimeline(schedule, schedule.program, overlap=True)
        if sum(iteration.exposed_seconds.values()) > _MIN_EXPOSED_FRACTION * iteration.seconds:
            fuse_collective_matmuls(schedule, schedule.program, iteration.exposed_seconds)
    return schedule, compute_peak_memory(schedule, liveness)
