"""Simulates a pipeline under one policy: its step time and each stage's memory."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from ...passes.pipeline.tasks import Task
from ..memory import MemoryProfile, PeakMemory
from ..simulator import IterationTimeline
from .ordering import Execution, SchedulePolicy, Send, simulate_tasks
from .programs import TaskPrograms
from .stage_memory import StageMemory

# The host's time to dispatch a program to its devices, and so a lower bound on a task's duration.
LAUNCH_SECONDS = 2e-4


class PipelineSimulation:
    """`iteration` and `profile` cover the entire schedule, which has each task's program once."""

    def __init__(
        self,
        programs: TaskPrograms,
        iteration: IterationTimeline,
        profile: MemoryProfile,
        policy: SchedulePolicy,
    ) -> None:
        self.programs, self.iteration, self.profile, self.policy = (
            programs,
            iteration,
            profile,
            policy,
        )
        self.task_iterations = {
            task: iteration.inner[i][0] for i, task in enumerate(programs.by_task)
        }
        self.task_profiles = {task: profile.inner[i][0] for i, task in enumerate(programs.by_task)}
        self.task_seconds = {
            task: 0 if programs.is_empty(task) else max(inner.seconds, LAUNCH_SECONDS)
            for task, inner in self.task_iterations.items()
        }
        self.executions: list[Execution] = simulate_tasks(
            programs.graph, self.task_seconds, programs.sends, policy
        )
        self.seconds = max(execution.end for execution in self.executions)
        self.memory = StageMemory(programs, self.executions)
        self._task_bytes = {task: inner.peak_bytes for task, inner in self.task_profiles.items()}
        self.peaks = self.compute_stage_peaks(self._task_bytes)

    def compute_stage_peaks(self, task_bytes: Mapping[Task, float]) -> list[int]:
        """Returns each stage's peak. `task_bytes` is each task's peak, excluding its operands."""
        return [
            int(self.memory.compute_live_bytes(s, task_bytes).max())
            for s in range(self.policy.stages)
        ]

    def compute_live_bytes(self, stage: int) -> np.ndarray:
        """One entry per execution."""
        return self.memory.compute_live_bytes(stage, self._task_bytes)

    def compute_peak_memory(self, stage: int) -> PeakMemory:
        peak_index = int(self.compute_live_bytes(stage).argmax())
        buffers = [
            self.programs.buffers[task_value]
            for task_value in self.memory.list_live_values(stage, peak_index)
        ]
        if isinstance(task := self.executions[peak_index].work, Task) and task.stage == stage:
            buffers += self.task_profiles[task].list_peak_buffers()
        return PeakMemory(self.peaks[stage], buffers, self.profile)

    def sum_busy_seconds(self, stage: int) -> float:
        tasks = self.programs.list_tasks(stage)
        return sum(
            self.task_seconds[task] * self.programs.by_task[task].iteration_count for task in tasks
        )

    def compute_bubble_seconds(self, stage: int) -> float:
        """Returns the time for which `stage` waits for other stages."""
        return max(self.seconds - self.sum_busy_seconds(stage), 0)

    @cached_property
    def busiest_stage(self) -> int:
        return max(range(self.policy.stages), key=self.sum_busy_seconds)

    def list_sends(self, stage: int) -> list[tuple[Send, float]]:
        """Returns each send of `stage` with its run count."""
        programs = self.programs
        tasks = programs.list_tasks(stage)
        return [
            (send, programs.by_task[task].iteration_count)
            for task in tasks
            for send in programs.sends[task]
        ]

    def sum_sent_bytes(self, stage: int) -> float:
        """Returns the bytes that each device of `stage` sends to other stages."""
        return sum(send.nbytes * runs for send, runs in self.list_sends(stage))

    def sum_comm_seconds(self, stage: int) -> float:
        send_seconds = sum(
            (s.latency + s.transfer_seconds) * runs for s, runs in self.list_sends(stage)
        )
        return self.programs.extract_stage_schedule(stage).sum_comm_seconds() + send_seconds
