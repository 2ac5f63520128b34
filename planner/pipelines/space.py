"""A pipeline's tasks as one search problem, on the mesh of a stage."""

import math
from collections.abc import Iterator

import numpy as np

from ...cluster import Cluster
from ...cost_model import CostModel
from ...frontends.tracing import Traced
from ...graph import ControlFlowNode
from ...layouts.redistribution import Redistributor
from ...passes.pipeline.tasks import TaskGraph, TaskKind, TaskValue
from ...schedule.builder import build_schedule
from ...schedule.memory import MemoryProfile
from ...schedule.pipeline.ordering import simulate_tasks
from ...schedule.pipeline.programs import TaskPrograms
from ...schedule.pipeline.simulator import PipelineSimulation
from ...schedule.pipeline.stage_memory import StageMemory
from ...schedule.program import Schedule
from ...schedule.simulator import IterationTimeline
from ..scheduled_plan import Decisions
from ..sharding.exposure import ALL_EXPOSED
from ..sharding.mesh_search import LARGE_GRAPH
from ..sharding.space import ResidentValue, SearchSpace
from .plan import PipelinePlan
from .shape import ChunkBoundaries, PipelineShape

# The exposed fraction of sends. Most overlap other microbatches, but the first and last do not.
_EXPOSED_SEND_FRACTION = 0.5
# More microbatches in flight reduce stalls from sends and imbalance. A factor of 2 suffices.
_RUN_AHEAD_FACTORS = 1.5, 2
# The fraction of the step time that a larger factor must save to justify its memory.
_MIN_RUN_AHEAD_GAIN = 0.003


class PipelineSpace(SearchSpace):
    """The graph lists the stages in sequence, so the memory limit applies to each separately."""

    # Tasks are short, and collectives do not overlap across tasks.
    first_exposure = ALL_EXPOSED

    def __init__(
        self,
        traced: Traced,
        tasks: TaskGraph,
        cluster: Cluster,
        shape: PipelineShape,
        boundaries: ChunkBoundaries,
    ) -> None:
        super().__init__(traced._replace(graph=tasks.graph))
        self.tasks, self.cluster, self.shape, self.boundaries = tasks, cluster, shape, boundaries
        self.max_reweightings = int(len(self.kinds) < LARGE_GRAPH)
        liveness, body = self.liveness, tasks.graph.body
        blocks = [op.blocks[0] for op in body.ops if isinstance(op, ControlFlowNode)]
        # Cross-task values are counted in `resident_values`, and not inside the tasks.
        liveness.borrowed.difference_update(body.arguments)
        liveness.borrowed.update(x for block in blocks for x in block.arguments)
        liveness.in_donated_memory.update(
            body.arguments, (slot.operand for block in (body, *blocks) for slot in block.results)
        )
        starts = [liveness.end] * (shape.stages + 1)
        for task, block in zip(tasks.tasks, blocks):
            for value in block.arguments[:1]:
                starts[task.stage] = min(starts[task.stage], liveness.definition_times[value])
        self.resident_values = list(self._iter_resident_values([0, *starts[1:]]))

    def _iter_resident_values(self, starts: list[int]) -> Iterator[ResidentValue]:
        tasks, shape, graph = self.tasks, self.shape, self.tasks.graph
        replaced = {
            task_value for j in graph.donated_results for task_value in tasks.results[j].task_values
        }
        for task_value in tasks.task_values:
            is_repeated = bool(task_value.producer and task_value.producer.is_repeated)
            source_stage = task_value.stages[0]
            sends = (
                CostModel(self.cluster).estimate_stage_send(shape.stages, source_stage, s, 1)
                for s in task_value.destinations
            )
            byte_seconds = sum(cost.transfer_seconds for cost in sends)
            copies = 1
            if is_repeated:
                byte_seconds *= shape.microbatches * _EXPOSED_SEND_FRACTION
                copies = self._count_live_copies(task_value)
            in_loop = [task.stage for task in task_value.users if task.is_repeated]
            stages = {*in_loop, *(task_value.resident_stages if task_value not in replaced else ())}
            yield ResidentValue(
                task_value.value, byte_seconds, [(starts[s], starts[s + 1]) for s in stages], copies
            )

    def _count_live_copies(self, task_value: TaskValue) -> int:
        """Returns the number of microbatches for which `task_value` is live at once."""
        assert task_value.producer
        policy, source_stage = self.shape.make_policy(), task_value.stages[0]
        is_last = task_value.producer.index == policy.stages * policy.chunks - 1
        tasks = policy.get_max_in_flight(source_stage) * (
            task_value.producer.kind is TaskKind.FORWARD and not is_last
        )
        tasks += policy.get_max_deferred(source_stage) * any(
            t.kind is TaskKind.WEIGHTS for t in task_value.users
        )
        return max(math.ceil(min(tasks / policy.chunks, policy.microbatches)), 1)

    def build_plan(
        self, redistributor: Redistributor, decisions: Decisions, limit: float
    ) -> PipelinePlan:
        (sharding, retained_bytes, target, may_use_rings), shape = decisions, self.shape
        schedule, peak = build_schedule(
            self.liveness,
            sharding,
            redistributor,
            target,
            retained_bytes,
            may_use_rings,
            self._add_task_values,
        )
        programs = TaskPrograms(self.tasks, schedule, self.cluster)
        iteration = IterationTimeline(schedule, schedule.program, self.cluster.device.overlaps)
        best = PipelineSimulation(programs, iteration, peak.profile, shape.make_policy())
        for run_ahead in () if shape.as_megatron else _RUN_AHEAD_FACTORS:
            if (
                max(best.peaks) > target
                or best.compute_bubble_seconds(best.busiest_stage)
                < _MIN_RUN_AHEAD_GAIN * best.seconds
            ):
                break
            other = PipelineSimulation(
                programs, iteration, peak.profile, shape.make_policy(run_ahead)
            )
            if max(other.peaks) > target or other.seconds > best.seconds * (
                1 - _MIN_RUN_AHEAD_GAIN
            ):
                break
            best = other
        peak = best.compute_peak_memory(best.peaks.index(max(best.peaks)))
        return PipelinePlan(
            self.traced,
            schedule,
            peak,
            limit,
            decisions,
            shape=shape,
            boundaries=self.boundaries,
            simulation=best,
        )

    def _add_task_values(self, schedule: Schedule, profile: MemoryProfile) -> MemoryProfile:
        """Adds the cross-task values live during each task, by simulating unit-time tasks."""
        programs, shape = TaskPrograms(self.tasks, schedule, self.cluster), self.shape
        policy = shape.make_policy()._replace(
            microbatches=min(shape.microbatches, 3 * shape.stages)
        )
        executions = simulate_tasks(
            programs.graph, dict.fromkeys(programs.by_task, 1), programs.sends, policy
        )
        memory = StageMemory(programs, executions)
        live_bytes = [memory.compute_live_bytes(stage, {}) for stage in range(shape.stages)]
        task_peaks = [
            memory.get_peak_during(task, live_bytes[task.stage]) + profile.inner[i][0].peak_bytes
            for i, task in enumerate(programs.by_task)
        ]
        return profile._replace(live_bytes=np.array([*task_peaks, 0]))
