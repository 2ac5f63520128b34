"""A pipeline as a graph: one block per task, and one block argument per value between tasks.

All tasks are on one mesh, of a stage's size, so one search shards them all, and a value leaves
a task in the layout that its next user expects.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from ...graph.builder import create_block_argument
from ...graph.ir import Block, ControlFlowKind, ControlFlowNode, Graph, Node, Slot, Value
from ...graph.mutable_graph import Region, build_block
from ...layouts import Pin
from ...ops_info import Fusion
from .stacks import StagePlacement


class TaskKind(StrEnum):
    BEFORE = "before"
    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHTS = "weight gradients"
    AFTER = "after"


@dataclass(eq=False)
class TaskValue:
    """A value between tasks. One without a `producer` is an argument or the microbatch index.

    An accumulator is defined before the loop, and is an input and an output of its `updater`.
    """

    value: Value  # Once the graph is built, a representative with the same type and layout.
    stages: tuple[int, ...]  # The stages that define it, or receive it as an argument.
    producer: "Task | None" = None
    users: list["Task"] = field(default_factory=list)
    updater: "Task | None" = None
    is_sum: bool = False
    resident_stages: tuple[int, ...] = ()  # The stages that have it as an argument or a result.

    @property
    def destinations(self) -> list[int]:
        """The stages that it is sent to."""
        stages = {*(task.stage for task in self.users), *self.resident_stages}
        return sorted(stages.difference(self.stages))

    @property
    def last_writer(self) -> "Task | None":
        return self.updater or self.producer


@dataclass(eq=False)
class Task:
    """One program of a stage. `index` is its chunk in the loop, and otherwise its order."""

    stage: int
    kind: TaskKind
    index: int
    inputs: list[TaskValue] = field(default_factory=list)
    outputs: list[TaskValue] = field(default_factory=list)

    @property
    def is_repeated(self) -> bool:
        return self.kind not in (TaskKind.BEFORE, TaskKind.AFTER)


class PartitionedValue(NamedTuple):
    """An argument or a result of the function, with one `TaskValue` per partition."""

    placement: StagePlacement
    task_values: list[TaskValue]


class TaskGraph(NamedTuple):
    """`graph` has one op per task. Its arguments and results are one stage's partitions.

    `weights` has, per stage, the (argument index, layer in a stack) pairs that the loop uses.
    """

    graph: Graph
    tasks: list[Task]
    task_values: list[TaskValue]
    arguments: list[PartitionedValue]
    results: list[PartitionedValue]
    iteration_index: TaskValue
    weights: Sequence[Sequence[tuple[int, int | None]]] = ()


def build_task_graph(
    original: Graph,
    regions: dict[Task, Region],
    arguments: Sequence[PartitionedValue],
    results: Sequence[PartitionedValue],
    iteration_index: TaskValue,
) -> TaskGraph:
    """Each region's arguments and results correspond to its task's `inputs` and `outputs`."""
    # An array's partitions share one block argument op, as do a state argument and its new value.
    groups: dict[TaskValue, object] = {
        w: ("argument", i) for i, x in enumerate(arguments) for w in x.task_values
    }
    states = {j: ("argument", i) for i, j in original.state.items()}
    keys = [states.get(j, ("result", j)) for j in range(len(results))]
    groups.update(
        (task_value, key) for key, y in zip(keys, results) for task_value in y.task_values
    )
    inputs: dict[object, list[Value]] = defaultdict(list)
    outputs: dict[object, list[Value]] = defaultdict(list)
    names: dict[object, object] = {}
    pins: dict[object, Pin] = {}

    def create_value(key: object, name: str, partitioned: PartitionedValue) -> Value:
        outputs[key].append(value := Value(partitioned.task_values[0].value.type))
        names.setdefault(key, name)
        if partitioned.placement.dim is None and len(partitioned.placement.stages) > 1:
            pins[key] = Pin((1,) * value.type.rank)
        return value

    def add_input(key: object, value: Value) -> tuple[object, int]:
        inputs[key].append(value)
        return key, len(inputs[key]) - 1

    argument_values = [
        create_value(("argument", i), name, x)
        for i, (name, x) in enumerate(zip(original.argument_names, arguments))
    ]
    result_values = [
        create_value(key, f"result {j}", y) for j, (key, y) in enumerate(zip(keys, results))
    ]
    bodies, task_slots = [build_block(region) for region in regions.values()], []
    for task, body in zip(regions, bodies):
        for task_value, value in zip(task.inputs, body.arguments):
            outputs[
                groups.get(task_value, task if task_value is iteration_index else task_value)
            ].append(value)
        task_slots.append(
            [add_input(groups.get(w, w), y) for w, y in zip(task.outputs, body.results)]
        )
        for task_value in task.outputs:
            names.setdefault(
                task_value, task_value.value.producer and task_value.value.producer.node.source
            )
    result_slots = [add_input(key, value) for key, value in zip(keys, result_values)]
    boundary_nodes = {
        key: create_block_argument(
            inputs[key],
            values,
            names.get(key) or "",
            isinstance(key, TaskValue) and key.is_sum,
            pins.get(key),
        )
        for key, values in outputs.items()
    }
    ops: list[ControlFlowNode] = []
    for task, body, slots in zip(regions, bodies, task_slots):
        iteration_count = original.rewrites.microbatches if task.is_repeated else 1
        block = Block(
            body.arguments,
            body.ops,
            [Slot(boundary_nodes[k], i) for k, i in slots],
            iteration_count,
        )
        ops.append(
            ControlFlowNode(ControlFlowKind.TASK, [], [], [block], source=f"stage {task.stage}")
        )
    ops[-1].outputs = result_values
    task_values = [
        *(w for x in arguments for w in x.task_values),
        *(w for t in regions for w in t.outputs),
    ]
    task_values = list(dict.fromkeys(task_values))
    for task_value in task_values:
        task_value.value = outputs[groups.get(task_value, task_value)][0]
    block = Block(
        argument_values, [*ops], [Slot(boundary_nodes[key], i) for key, i in result_slots]
    )
    return TaskGraph(
        replace(original, body=block),
        [*regions],
        task_values,
        [*arguments],
        [*results],
        iteration_index,
    )


def find_recomputed_nodes(graph: TaskGraph) -> set[Node]:
    """Returns the nodes that recompute a value of another task or of an earlier op."""
    value_numbers: dict[Value, Hashable] = {}
    task_value_numbers: dict[TaskValue, Hashable] = {}
    seen: dict[Hashable, int] = {}
    repeats = set()
    blocks = [
        operation.blocks[0]
        for operation in graph.graph.body.ops
        if isinstance(operation, ControlFlowNode)
    ]
    for task, block in zip(graph.tasks, blocks):
        value_numbers.update(
            (x, task_value_numbers.get(w, w)) for x, w in zip(block.arguments, task.inputs)
        )
        for operation in block.ops if task.is_repeated else ():
            if isinstance(operation, Node):
                key = task.index, operation.op, *(value_numbers.get(x, x) for x in operation.inputs)
                if key in seen and operation.op.fusion is not Fusion.VIEW:
                    repeats.add(operation)
                number = seen.setdefault(key, len(seen))
                value_numbers.update((y, (number, i)) for i, y in enumerate(operation.outputs))
            elif operation.kind is ControlFlowKind.BARRIER:
                operands = (slot.operand for slot in operation.inputs)
                value_numbers.update(
                    (y, value_numbers.get(x, x)) for x, y in zip(operands, operation.outputs)
                )
        for task_value, slot in zip(task.outputs, block.results):
            if task.is_repeated and not task_value.updater:
                task_value_numbers[task_value] = value_numbers.get(slot.operand, slot.operand)
    return repeats
