"""Determines each stage's task order by a discrete-event simulation of the pipeline."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from ...passes.pipeline.tasks import Task, TaskGraph, TaskKind, TaskValue

# A weight gradient is deferred if another task becomes ready within this fraction of its duration.
_DEFERRAL_FRACTION = 0.5


class ScheduleKind(StrEnum):
    """Either kind is interleaved if a stage has several chunks."""

    ONE_F_ONE_B = "1F1B"
    ZERO_BUBBLE = "zero-bubble"  # Weight gradients are deferred to fill the stage's idle time.


class SchedulePolicy(NamedTuple):
    """`run_ahead` scales the number of in-flight forward tasks. 1 gives Megatron's 1F1B."""

    stages: int
    chunks: int  # Per stage.
    microbatches: int
    kind: ScheduleKind
    run_ahead: float = 1

    def get_max_in_flight(self, stage: int) -> int:
        """Returns the maximum number of forward tasks whose backward tasks have not run."""
        later_stages = self.stages - 1 - stage
        limit = (later_stages + 1) * self.run_ahead
        if self.chunks > 1:
            limit += later_stages * self.run_ahead + (self.chunks - 1) * self.stages
        return min(math.ceil(limit), self.microbatches * self.chunks)

    def get_max_deferred(self, stage: int) -> int:
        """Returns the limit on deferred weight gradient tasks. Later stages have longer bubbles."""
        limit = math.ceil((stage + 1) * self.run_ahead) * (self.kind is ScheduleKind.ZERO_BUBBLE)
        return min(limit, self.microbatches * self.chunks)

    def compute_residual_budget(self, stage_bytes: float, operand_bytes: float) -> float:
        """Returns the residual bytes allowed per microbatch, given `stage_bytes` on each stage.

        A microbatch with deferred weight gradients needs `operand_bytes`, even with recomputation.
        """
        return min(
            (stage_bytes * self.chunks - self.get_max_deferred(stage) * operand_bytes)
            / self.get_max_in_flight(stage)
            for stage in (0, self.stages - 1)
        )


class Send(NamedTuple):
    """The outputs of `task` for another `stage`. Each device sends `nbytes` to its counterpart."""

    task: Task
    stage: int
    task_values: list[TaskValue]
    nbytes: int
    latency: float
    transfer_seconds: float


class Execution(NamedTuple):
    """One run of a task or of a send. `microbatch` is 0 outside the loop."""

    start: float
    end: float
    work: Task | Send
    microbatch: int


def simulate_tasks(
    graph: TaskGraph,
    seconds: Mapping[Task, float],
    sends: Mapping[Task, Sequence[Send]],
    policy: SchedulePolicy,
) -> list[Execution]:
    """Returns the executions by start time, a valid order. A stage's sends are serialized."""
    arrivals: dict[tuple[Task, int], list[float]] = defaultdict(list)  # By task and stage.
    tasks_by_key = {(task.kind, task.index): task for task in graph.tasks if task.is_repeated}
    stages = [
        _StageQueues(stage, graph.tasks, tasks_by_key, arrivals, policy)
        for stage in range(policy.stages)
    ]
    executions: list[Execution] = []
    pending = [(0.0, stage) for stage in range(policy.stages)]
    stage_free, link_free = [0.0] * policy.stages, [0.0] * policy.stages
    # A backward task that sends nothing, as in inference, still signals the previous stage.
    signals = {
        task: tasks_by_key[task.kind, task.index - 1].stage
        for task in graph.tasks
        if task.kind is TaskKind.BACKWARD and task.index
        if all(send.stage != (task.stage - 1) % policy.stages for send in sends[task])
    }
    while pending:
        now, stage = heapq.heappop(pending)
        if now < stage_free[stage] or not (task := stages[stage].pop_ready_task(now, seconds)):
            continue
        end_times = arrivals[task, stage]
        stage_free[stage] = end = now + seconds[task]
        executions.append(Execution(now, end, task, len(end_times)))
        for send in sends[task]:
            start = max(end, link_free[stage])
            link_free[stage] = start + send.transfer_seconds
            executions.append(
                Execution(start, arrival := link_free[stage] + send.latency, send, len(end_times))
            )
            arrivals[task, send.stage].append(arrival)
            heapq.heappush(pending, (arrival, send.stage))
        if task in signals:
            arrivals[task, signals[task]].append(end)
            heapq.heappush(pending, (end, signals[task]))
        end_times.append(end)
        heapq.heappush(pending, (end, stage))
    assert all(stage.is_done for stage in stages), "the pipeline's tasks are deadlocked"
    return sorted(executions, key=lambda execution: execution.start)


class _StageQueues:
    """Forward and backward tasks each have a fixed order. Only their interleaving is chosen."""

    def __init__(
        self,
        stage: int,
        tasks: Sequence[Task],
        tasks_by_key: Mapping[tuple[TaskKind, int], Task],
        arrivals: Mapping[tuple[Task, int], list[float]],
        policy: SchedulePolicy,
    ) -> None:
        stage_tasks = [task for task in tasks if task.stage == stage]
        self._tasks_by_key, self._policy, self._max_in_flight = (
            tasks_by_key,
            policy,
            policy.get_max_in_flight(stage),
        )
        self._max_deferred = policy.get_max_deferred(stage)
        # Waiting for more forward tasks than this could deadlock on this stage's own backward task.
        self._warmup_count = policy._replace(run_ahead=1).get_max_in_flight(stage)
        self._outside_loop = deque(task for task in stage_tasks if not task.is_repeated)
        forward = [task for task in stage_tasks if task.kind is TaskKind.FORWARD]
        backward = [task for task in stage_tasks if task.kind is TaskKind.BACKWARD][::-1]
        self._forward, self._backward = (
            deque(self._interleave_chunks(x)) for x in (forward, backward)
        )
        self._weights: deque[Task] = deque()
        self._in_flight_count, self._was_backward = 0, False
        self._end_times = {task: arrivals[task, stage] for task in stage_tasks}
        self._input_arrivals = {
            task: [
                (arrivals[source, stage], source.is_repeated)
                for source in self._list_dependencies(task)
            ]
            for task in stage_tasks
        }

    def _interleave_chunks(self, chunks: list[Task]) -> list[Task]:
        """Each group of `policy.stages` microbatches runs through one chunk before the next."""
        count, size = self._policy.microbatches, self._policy.stages
        groups = [min(size, count - start) for start in range(0, count, size)]
        return [task for group in groups for task in chunks for _ in range(group)]

    def _list_dependencies(self, task: Task) -> list[Task]:
        dependencies = [w.producer if w.updater is task else w.last_writer for w in task.inputs]
        if task.kind is TaskKind.BACKWARD:
            dependencies.append(self._tasks_by_key[TaskKind.FORWARD, task.index])
            dependencies.append(self._tasks_by_key.get((TaskKind.BACKWARD, task.index + 1)))
        return [source for source in dict.fromkeys(dependencies) if source]

    @property
    def is_done(self) -> bool:
        return not (self._outside_loop or self._forward or self._backward or self._weights)

    def _get_ready_time(self, queue: deque[Task]) -> float:
        """Returns when all inputs of `queue[0]` arrive, or infinity if that is not yet known."""
        if not queue:
            return math.inf
        task, time = queue[0], 0.0
        microbatch = (
            len(self._end_times[task]) if task.is_repeated else self._policy.microbatches - 1
        )
        for times, is_repeated in self._input_arrivals[task]:
            if len(times) <= (i := microbatch * is_repeated):
                return math.inf
            time = max(time, times[i])
        return time

    def pop_ready_task(self, now: float, seconds: Mapping[Task, float]) -> Task | None:
        if self._get_ready_time(self._outside_loop) <= now:
            return self._outside_loop.popleft()
        can_run_forward = self._in_flight_count < self._max_in_flight and bool(self._forward)
        is_strict = self._policy.kind is ScheduleKind.ONE_F_ONE_B
        is_warmup = can_run_forward and self._in_flight_count < self._warmup_count
        must_wait = is_warmup if is_strict else len(self._weights) >= self._max_deferred
        backward = math.inf if must_wait else self._get_ready_time(self._backward)
        forward = self._get_ready_time(self._forward) if can_run_forward else math.inf
        # If both are ready they alternate, so that neither end of the pipeline starves.
        if forward <= now and (self._was_backward or backward > now):
            self._in_flight_count, self._was_backward = self._in_flight_count + 1, False
            return self._forward.popleft()
        if backward <= now:
            task = self._backward.popleft()
            if weights := self._tasks_by_key.get((TaskKind.WEIGHTS, task.index)):
                self._weights.append(weights)
            self._in_flight_count, self._was_backward = self._in_flight_count - 1, True
            return task
        if self._get_ready_time(self._weights) > now:
            return None
        if min(forward, backward) < now + _DEFERRAL_FRACTION * seconds[self._weights[0]]:
            return None
        return self._weights.popleft()
