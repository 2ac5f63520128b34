"""The programs of a pipeline's tasks, and the buffers of the values that pass between them."""

import copy
from collections import defaultdict

from ...cluster import Cluster
from ...cost_model import CostModel
from ...passes.pipeline.tasks import Task, TaskGraph, TaskValue
from ..program import Buffer, NestedInstruction, Program, Schedule
from .ordering import Send


class TaskPrograms:
    """`schedule` is the lowered form of `graph`, for one stage of `cluster`.

    `aliases` maps each output that a task returns unchanged to the input whose memory it shares.
    """

    def __init__(self, graph: TaskGraph, schedule: Schedule, cluster: Cluster) -> None:
        self.graph, self.schedule, self.cluster = graph, schedule, cluster
        instructions = schedule.program.instructions
        nested = [
            instruction
            for instruction in instructions
            if isinstance(instruction, NestedInstruction)
        ]
        assert len(nested) == len(instructions), "no value may change its layout between two tasks"
        self.by_task: dict[Task, Program] = {t: s.programs[0] for t, s in zip(graph.tasks, nested)}
        self.buffers: dict[TaskValue, Buffer] = {}
        for terminal, buffer in zip(graph.arguments, schedule.program.arguments):
            self.buffers.update(dict.fromkeys(terminal.task_values, buffer))
        self.aliases: dict[TaskValue, TaskValue] = {}
        for task, program in self.by_task.items():
            inputs = dict(zip(program.arguments, task.inputs))
            for task_value, buffer in zip(task.outputs, program.results):
                self.buffers[task_value] = buffer
                if buffer in inputs and not task_value.updater:
                    self.aliases[task_value] = inputs[buffer]
        self.sends = {task: self._build_sends(task) for task in graph.tasks}

    def _build_sends(self, task: Task) -> list[Send]:
        by_stage = defaultdict(list)
        for task_value in task.outputs:
            for stage in task_value.destinations:
                by_stage[stage].append(task_value)
        stage_count, sends = self.cluster.devices // self.schedule.network.matrix.devices, []
        for stage, task_values in sorted(by_stage.items(), key=lambda x: abs(x[0] - task.stage)):
            nbytes = sum(self.buffers[task_value].nbytes for task_value in task_values)
            cost = CostModel(self.cluster).estimate_stage_send(
                stage_count, task.stage, stage, nbytes
            )
            sends.append(
                Send(task, stage, task_values, nbytes, cost.latency, cost.transfer_seconds)
            )
        return sends

    def resolve_alias(self, task_value: TaskValue, stage: int) -> TaskValue:
        """Returns the value that owns the memory of `task_value` on `stage`."""
        while stage in task_value.stages and task_value in self.aliases:
            task_value = self.aliases[task_value]
        return task_value

    def is_empty(self, task: Task) -> bool:
        """Whether `task` only forwards its inputs, so that there is no program to run."""
        return not self.by_task[task].instructions and all(w in self.aliases for w in task.outputs)

    def list_tasks(self, stage: int) -> list[Task]:
        return [task for task in self.by_task if task.stage == stage]

    def extract_stage_schedule(self, stage: int) -> Schedule:
        """Returns the schedule restricted to the tasks of `stage`."""
        pairs = zip(self.by_task, self.schedule.program.instructions)
        schedule = copy.copy(self.schedule)  # Shares the cost caches.
        schedule.program = Program([], [], [s for task, s in pairs if task.stage == stage], [], 1)
        return schedule
