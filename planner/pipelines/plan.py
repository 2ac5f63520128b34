"""The plan of a pipeline."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...cluster import Cluster
from ...passes.pipeline.stacks import StagePlacement
from ...passes.pipeline.tasks import PartitionedValue, find_recomputed_nodes
from ...schedule.pipeline.programs import TaskPrograms
from ...schedule.pipeline.simulator import PipelineSimulation
from ...schedule.program import Kernel, Schedule
from ...schedule.simulator import IterationTimeline
from ..placement import Leaves
from ..plan import Plan
from .shape import ChunkBoundaries, PipelineShape


@dataclass(eq=False, repr=False, kw_only=True)
class PipelinePlan(Plan):
    """`schedule` has the programs of all stages, and `matrix` is the mesh of one stage.

    Per-device estimates are for the busiest stage. The peak memory is the maximum over stages.
    """

    shape: PipelineShape
    boundaries: ChunkBoundaries
    simulation: PipelineSimulation

    def describe_pipeline(self) -> dict[str, Any]:
        return {
            "stages": self.stages,
            "chunks": self.shape.chunks,
            "schedule": self.shape.kind.value,
            "as_megatron": self.shape.as_megatron,
            "has_backward": self.boundaries.has_backward,
            "cuts": self.boundaries.depths,
        }

    @property
    def programs(self) -> TaskPrograms:
        return self.simulation.programs

    @cached_property
    def iteration(self) -> IterationTimeline:
        """The timeline of running every task once, sequentially."""
        return self.simulation.iteration

    @property
    def stages(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.shape.stages

    @property
    def cluster(self) -> Cluster:
        return self.programs.cluster

    @property
    def arguments(self) -> Leaves:
        return _add_placements(super().arguments, self.programs.graph.arguments)

    @property
    def results(self) -> Leaves:
        return _add_placements(super().results, self.programs.graph.results)

    @property
    def step_seconds(self) -> float:
        return self.simulation.seconds

    @property
    def bubble_seconds(self) -> float:
        """The idle time of the busiest stage."""
        return self.simulation.compute_bubble_seconds(self.simulation.busiest_stage)

    @property
    def device_schedule(self) -> Schedule:
        return self.programs.extract_stage_schedule(self.simulation.busiest_stage)

    @cached_property
    def comm_seconds(self) -> float:
        return self.simulation.sum_comm_seconds(self.simulation.busiest_stage)

    @property
    def wire_bytes(self) -> float:
        return super().wire_bytes + self.simulation.sum_sent_bytes(self.simulation.busiest_stage)

    @cached_property
    def recomputed_kernels(self) -> list[tuple[Kernel, float]]:
        recomputed_nodes = find_recomputed_nodes(self.programs.graph)
        return [
            (k, runs)
            for k, runs in self.device_schedule.iter_kernels()
            if k.node in recomputed_nodes
        ]


def _add_placements(leaves: Leaves, partitioned_values: list[PartitionedValue]) -> Leaves:
    placements = [value.placement for value in partitioned_values]
    return leaves._replace(
        types=[*map(StagePlacement.to_global_type, placements, leaves.types)], placements=placements
    )
