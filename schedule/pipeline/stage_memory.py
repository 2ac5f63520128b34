"""Each stage's memory outside its task programs, at each execution of a task or send."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...passes.pipeline.tasks import Task, TaskValue
from .ordering import Execution, Send
from .programs import TaskPrograms

_Work = Task | tuple[Task, int]  # A task, or its send to a stage.


class _Lifetime(NamedTuple):
    """A value without a `producer` is live from the start, and a persistent one until the end."""

    stage: int
    producer: _Work | None
    users: frozenset[_Work]
    is_persistent: bool


class StageMemory:
    """`donations` maps a new state value to the argument whose memory its task reuses."""

    def __init__(self, programs: TaskPrograms, executions: Sequence[Execution]) -> None:
        self._programs, self._execution_count = programs, len(executions)
        indices: dict[_Work, list[int]] = defaultdict(list)
        for i, (_, _, work, _) in enumerate(executions):
            indices[(work.task, work.stage) if isinstance(work, Send) else work].append(i)
        self._execution_indices = {work: np.array(group) for work, group in indices.items()}
        self._users = self._find_users()
        self.donations = self._find_donations()
        self._groups: dict[_Lifetime, list[TaskValue]] = defaultdict(list)
        persistent = {
            self._get_storage_key(w, s)
            for w in programs.graph.task_values
            for s in w.resident_stages
        }
        for (task_value, stage), users in self._users.items():
            is_local = stage in task_value.stages
            if not (is_local and task_value in self.donations):
                producer = (
                    task_value.producer
                    if is_local or not task_value.producer
                    else (task_value.producer, stage)
                )
                lifetime = _Lifetime(
                    stage, producer, frozenset(users), (task_value, stage) in persistent
                )
                self._groups[lifetime].append(task_value)

    def _get_storage_key(self, task_value: TaskValue, stage: int) -> tuple[TaskValue, int]:
        return self._programs.resolve_alias(task_value, stage), stage

    def _find_users(self) -> dict[tuple[TaskValue, int], set[_Work]]:
        result: dict[tuple[TaskValue, int], set[_Work]] = defaultdict(set)
        for task_value in self._programs.graph.task_values:
            for stage in (*task_value.stages, *task_value.resident_stages):
                result[self._get_storage_key(task_value, stage)].update()
            for task in task_value.users:
                result[self._get_storage_key(task_value, task.stage)].add(task)
            if task := task_value.last_writer:
                result[self._get_storage_key(task_value, task.stage)].update(
                    (task, s) for s in task_value.destinations
                )
        return result

    def _find_donations(self) -> dict[TaskValue, TaskValue]:
        """An argument is donated if the task that defines its new value is its last user."""
        graph, result = self._programs.graph, {}
        returned = {
            self._get_storage_key(w, s)[0]
            for y in graph.results
            for w in y.task_values
            for s in w.stages
        }
        for i, j in graph.graph.state.items():
            for old, new in zip(graph.arguments[i].task_values, graph.results[j].task_values):
                task = new.producer
                is_donatable = (
                    i in graph.graph.donated and len(old.stages) == 1 and old not in returned
                )
                if (
                    task
                    and is_donatable
                    and new not in self._programs.aliases
                    and task in old.users
                ):
                    users, first_run = (
                        self._users[old, task.stage],
                        self._execution_indices[task][0],
                    )
                    reads_once = (
                        sum(self._get_storage_key(w, task.stage)[0] is old for w in task.inputs)
                        == 1
                    )
                    if reads_once and all(
                        isinstance(r, Task) and self._execution_indices[r][-1] <= first_run
                        for r in users
                    ):
                        result[new] = old
        return result

    def _compute_live_ranges(self, lifetime: _Lifetime) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first and last execution index of each copy: in the loop, per microbatch."""
        first = (
            self._execution_indices[lifetime.producer] if lifetime.producer else np.zeros(1, int)
        )
        if lifetime.is_persistent:
            return first, np.array([self._execution_count - 1])
        uses = [self._execution_indices[user][-len(first) :] for user in lifetime.users]
        return first, np.max([first, *uses], axis=0)

    def compute_live_bytes(self, stage: int, task_bytes: Mapping[Task, float]) -> np.ndarray:
        """One entry per execution. `task_bytes` is each task's peak, excluding its operands."""
        deltas, buffers = np.zeros(self._execution_count + 1), self._programs.buffers
        for lifetime, task_values in self._groups.items():
            if lifetime.stage == stage:
                (first, last), nbytes = (
                    self._compute_live_ranges(lifetime),
                    sum(buffers[w].nbytes for w in task_values),
                )
                np.add.at(deltas, first, nbytes)
                np.add.at(deltas, last + 1, -nbytes)
        live_bytes = deltas.cumsum()[:-1]
        for task, nbytes in task_bytes.items():
            if task.stage == stage:
                live_bytes[self._execution_indices[task]] += nbytes
        return live_bytes

    def get_peak_during(self, task: Task, live_bytes: np.ndarray) -> float:
        return float(live_bytes[self._execution_indices[task]].max())

    def list_live_values(self, stage: int, execution_index: int) -> list[TaskValue]:
        """A value is listed once per microbatch that has a live copy."""
        result = []
        for lifetime, task_values in self._groups.items():
            if lifetime.stage == stage:
                first, last = self._compute_live_ranges(lifetime)
                result += task_values * int(
                    ((first <= execution_index) & (execution_index <= last)).sum()
                )
        return result
