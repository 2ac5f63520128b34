"""Builds a pipeline's task graph from the depths at which its chunks begin."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ...graph.builder import Deferred, defer_op
from ...graph.ir import Node, Value
from ...graph.mutable_graph import Region, has_effects, is_heavy
from ...ops_info import Fusion
from ...ops_info.structural import Identity
from .depths import Depths
from .loop import Operation, create_identity_node
from .stacks import StackPartitioner, StagePlacement, find_weight_origins
from .stage_assignment import SCALAR_SIZE, StageAssignment
from .tasks import PartitionedValue, Task, TaskGraph, TaskKind, TaskValue, build_task_graph

# A result of up to this many bytes, such as a loss or a table of metrics, goes to every stage.
_SHARED_RESULT_BYTES = 2**16
_Key = tuple[int, TaskKind, int]  # A task's stage, kind and index.


def partition_into_tasks(
    depths: Depths,
    split_depths: Sequence[int],
    stages: int,
    defers_weights: bool,
    separate_layers: bool,
) -> TaskGraph:
    """Chunk c runs on stage `c % stages`. `separate_layers` is as in `StackPartitioner`."""
    loop_tasks = _LoopTasks(depths, split_depths, stages, defers_weights)
    return _TaskGraphBuilder(loop_tasks, stages, separate_layers).graph


class _LoopTasks:
    """The ops of each task of a microbatch. Every chunk has a forward and a backward task.

    The last chunk's backward pass follows immediately, so its forward task does the work of both.
    """

    def __init__(
        self, depths: Depths, split_depths: Sequence[int], stages: int, defers_weights: bool
    ) -> None:
        self.loop = depths.loop
        chunks = {
            operation: bisect.bisect_right(split_depths, depth)
            for operation, depth in depths.by_op.items()
        }
        kinds = {
            operation: TaskKind.BACKWARD
            if operation in depths.backward and c < len(split_depths)
            else TaskKind.FORWARD
            for operation, c in chunks.items()
        }
        followers = set(depths.followers)
        if defers_weights:
            kinds |= dict.fromkeys(
                _find_weight_gradient_ops(depths, chunks, followers), TaskKind.WEIGHTS
            )

        def get_order(operation: Operation) -> tuple[bool, int, bool]:
            is_backward = kinds[operation] is not TaskKind.FORWARD
            return (
                is_backward,
                -chunks[operation] if is_backward else chunks[operation],
                kinds[operation] is TaskKind.WEIGHTS,
            )

        for operation in reversed(depths.followers):
            if users := [user for y in operation.outputs for user in depths.list_users(y)]:
                first = min(users, key=get_order)
                chunks[operation], kinds[operation] = chunks[first], kinds[first]
                # No other task may depend on a deferred weight gradient task.
                if kinds[operation] is TaskKind.WEIGHTS and any(
                    get_order(r) != get_order(first) for r in users
                ):
                    is_last = chunks[operation] == len(split_depths)
                    kinds[operation] = TaskKind.FORWARD if is_last else TaskKind.BACKWARD
        self.ops: dict[_Key, list[Operation]] = {
            (c % stages, kind, c): []
            for kind in (TaskKind.FORWARD, TaskKind.BACKWARD)
            for c in range(len(split_depths) + 1)
        }
        self._collect_ops(
            {operation: (c % stages, kinds[operation], c) for operation, c in chunks.items()}
        )

    def _collect_ops(self, keys: dict[Operation, _Key]) -> None:
        """Duplicates a view or broadcast into each task that uses it, so it is never stored."""
        loop, operands, duplicable = self.loop, {}, set()
        for operation in (s for s in loop.body if isinstance(s, Node) and len(s.outputs) == 1):
            lazy_value = defer_op(operation.op, [operands.get(x, x) for x in operation.inputs], "")
            if isinstance(lazy_value, Deferred):
                operands[operation.outputs[0]] = lazy_value
            if lazy_value or operation.op.fusion is Fusion.VIEW:
                duplicable.add(operation)
        updated = {accumulator.updated for accumulator in loop.accumulators}
        needed_by: dict[Value, dict[_Key, None]] = defaultdict(dict)
        for operation in reversed(loop.body):
            is_duplicated = operation in duplicable and operation.outputs[0] not in updated
            for key in needed_by[operation.outputs[0]] if is_duplicated else [keys[operation]]:
                self.ops.setdefault(key, []).append(operation)
                for value in loop.inputs[operation]:
                    needed_by[value][key] = None
        for ops in self.ops.values():
            ops.reverse()


def _find_weight_gradient_ops(
    depths: Depths, chunks: dict[Operation, int], followers: set[Operation]
) -> list[Operation]:
    """Returns the backward matmuls that no other matmul or chunk depends on, and their users."""
    body, needed = depths.loop.body, set()
    for operation in reversed(body):
        users = [user for y in operation.outputs for user in depths.list_users(y)]
        if any(r in needed or is_heavy(r) or chunks[r] != chunks[operation] for r in users):
            needed.add(operation)
    result, defined = [], set()
    for operation in body:
        is_deferrable = (
            operation in depths.backward and operation not in needed and operation not in followers
        )
        if (is_deferrable and is_heavy(operation)) or not defined.isdisjoint(
            depths.loop.inputs[operation]
        ):
            result.append(operation)
            defined.update(operation.outputs)
    return result


class _TaskGraphBuilder:
    """Adds the tasks outside the loop, and finds the values that pass between tasks.

    Each input and output of the loop passes through an identity op on its stage, in a task that
    runs once. There the search can gather a weight or reduce a gradient once per step.
    """

    def __init__(self, loop_tasks: _LoopTasks, stages: int, separate_layers: bool) -> None:
        self._loop = loop = loop_tasks.loop
        self._ops, self._replicated = dict(loop_tasks.ops), StagePlacement(tuple(range(stages)))
        producers = {y: key for key, ops in loop_tasks.ops.items() for s in ops for y in s.outputs}
        internal = {
            loop.iteration_index,
            *producers,
            *(accumulator.argument for accumulator in loop.accumulators),
        }
        entering = dict.fromkeys(
            (x, key[0])
            for key, ops in loop_tasks.ops.items()
            for operation in ops
            for x in loop.inputs[operation]
            if x not in internal
        )
        self._stacks = stacks = StackPartitioner(
            loop, self._find_first_use_stages(entering), stages, separate_layers
        )
        self._inputs, self._fixed = stacks.inputs, stacks.fixed
        # What a stage's repeated tasks use instead of a value.
        self._loop_inputs = {
            (x, s): self._add_identity(stacks.get_global_value(x), s) for x, s in entering
        }
        self._forwarded: dict[tuple[Value, int], Value] = {}  # Likewise, for the other tasks.
        self._finals: list[Operation] = []
        self._accumulators = []
        for accumulator in loop.accumulators:
            stage, raw = producers[accumulator.updated][0], Value(accumulator.final.type)
            start = self._loop_inputs[accumulator.argument, stage] = self._add_identity(
                accumulator.start, stage
            )
            self._finals.append(node := create_identity_node(raw))
            node.outputs, self._inputs[node], self._fixed[node] = [accumulator.final], [raw], stage
            self._accumulators.append((accumulator, start, raw, producers[accumulator.updated]))
        self._assign_outer_ops()
        self.graph = self._build_graph()._replace(
            weights=self._list_stage_weights(entering, stages)
        )

    def _list_stage_weights(
        self, entering: Iterable[tuple[Value, int]], stages: int
    ) -> list[list[tuple[int, int | None]]]:
        origins, result = find_weight_origins(self._loop), [[] for _ in range(stages)]
        for value, stage in entering:
            if value in origins:
                result[stage].append(origins[value])
        return result

    def _find_first_use_stages(self, entering: dict[tuple[Value, int], None]) -> dict[Value, int]:
        result = dict(reversed([*entering]))
        for operation in reversed(self._loop.before):
            for stage in [result[y] for y in operation.outputs if y in result][:1]:
                result.update((x, result.get(x, stage)) for x in self._loop.inputs[operation])
        return result

    def _add_identity(self, value: Value, stage: int | None) -> Value:
        node = create_identity_node(value)
        self._stacks.ops.append(node)
        self._inputs[node] = [value] if value.constant is None else []
        if stage is not None:
            self._fixed[node] = stage
        return node.outputs[0]

    def _assign_outer_ops(self) -> None:
        loop, stacks = self._loop, self._stacks
        body, placements, state = loop.mutable_graph.body, stacks.placements, loop.graph.state
        self._replicated_arguments = {
            x for x in body.arguments if x not in placements and x.type.size <= SCALAR_SIZE
        }
        self._argument_parts = [
            stacks.get_partitions(x) if x in placements else [x] for x in body.arguments
        ]
        self._result_placements = [placements.get(y) for y in body.results]
        for i, j in state.items():
            self._result_placements[j] = placements.get(body.arguments[i])
        self._result_parts = []
        for value, placement in zip(body.results, self._result_placements):
            parts = (
                stacks.partition_value(value, placement)
                if placement
                else [stacks.get_global_value(value)]
            )
            self._result_parts.append(
                [*map(self._add_identity, parts, placement.stages if placement else [None])]
            )
        for value, parts in zip(body.arguments, self._argument_parts):
            self._fixed.update(zip(parts, placements[value].stages if value in placements else ()))
        tied = [
            (x, y.producer.node)
            for i, j in state.items()
            for x, y in zip(self._argument_parts[i], self._result_parts[j])
            if x not in self._replicated_arguments and y.producer
        ]
        needed, early = set(self._loop_inputs.values()), set()
        for operation in reversed(stacks.ops):
            if not needed.isdisjoint(operation.outputs) or (
                has_effects(operation) and operation in loop.before
            ):
                early.add(operation)
                needed.update(self._inputs[operation])
        ops = [*(s for s in stacks.ops if s in early), *self._finals]
        ops += [s for s in stacks.ops if s not in early]
        arguments = [
            x
            for parts in self._argument_parts
            for x in parts
            if x not in self._replicated_arguments
        ]
        self._assignment = StageAssignment(ops, self._inputs, arguments, self._fixed, tied, early)
        self._forward_arguments(arguments, ops)
        for operation in ops:
            kind = TaskKind.BEFORE if operation in early else TaskKind.AFTER
            key = self._assignment.stage[operation], kind, self._assignment.task_index[operation]
            self._ops.setdefault(key, []).append(operation)

    def _forward_arguments(self, arguments: list[Value], ops: list[Operation]) -> None:
        """Only tasks can send, so a stage's first task forwards the arguments that others use."""
        stage, argument_set, sent = self._assignment.stage, set(arguments), {}
        for operation in ops:
            for value in (
                x
                for x in self._inputs[operation]
                if x in argument_set and stage[x] != stage[operation]
            ):
                if value not in sent:
                    sent[value] = node = create_identity_node(value)
                    self._inputs[node] = [value]
                    self._ops.setdefault((stage[value], TaskKind.BEFORE, -1), []).append(node)
                self._forwarded[value, stage[operation]] = sent[value].outputs[0]

    def _build_graph(self) -> TaskGraph:
        loop, stage, kinds = self._loop, self._assignment.stage, list(TaskKind)
        order = sorted(self._ops, key=lambda key: (key[0], kinds.index(key[1]), key[2]))
        tasks = {key: Task(*key) for key in order}
        task_values = {
            loop.iteration_index: TaskValue(loop.iteration_index, self._replicated.stages)
        }
        for value in (x for parts in self._argument_parts for x in parts):
            stages = (
                self._replicated.stages if value in self._replicated_arguments else (stage[value],)
            )
            task_values[value] = TaskValue(value, stages, resident_stages=stages)
        producers = {y: tasks[key] for key in order for s in self._ops[key] for y in s.outputs}
        regions = {tasks[key]: Region(ops=self._ops[key]) for key in order}

        def get_task_value(value: Value) -> TaskValue:
            if value not in task_values:
                task = producers[value]
                task_values[value] = TaskValue(value, (task.stage,), task)
                task.outputs.append(task_values[value])
                regions[task].results.append(value)
            return task_values[value]

        for accumulator, start, raw, key in self._accumulators:
            task_values[raw] = task_value = get_task_value(start)
            task_value.updater, task_value.is_sum = tasks[key], accumulator.is_sum
            tasks[key].outputs.append(task_value)
            regions[tasks[key]].results.append(accumulator.updated)
        for task, region in regions.items():
            internal = {y for operation in region.ops for y in operation.outputs}
            renamed = self._loop_inputs if task.is_repeated else self._forwarded
            for value in dict.fromkeys(
                x for operation in region.ops for x in self._inputs[operation]
            ):
                if value not in internal:
                    task.inputs.append(
                        task_value := get_task_value(renamed.get((value, task.stage), value))
                    )
                    task_value.users.append(task)
                    region.arguments.append(value)
        placements, body = self._stacks.placements, loop.mutable_graph.body
        arguments = [
            PartitionedValue(
                placements.get(x) or StagePlacement(task_values[parts[0]].stages),
                [task_values[part] for part in parts],
            )
            for x, parts in zip(body.arguments, self._argument_parts)
        ]
        states = {j: arguments[i].placement for i, j in loop.graph.state.items()}
        results = []
        for j, (placement, parts) in enumerate(zip(self._result_placements, self._result_parts)):
            outputs = [*map(get_task_value, parts)]
            is_small = parts[0].type.nbytes <= _SHARED_RESULT_BYTES
            placement = (
                states.get(j)
                or placement
                or (self._replicated if is_small else StagePlacement(outputs[0].stages))
            )
            for task_value in outputs:
                task_value.resident_stages = (
                    placement.stages if placement.dim is None else task_value.stages
                )
            results.append(PartitionedValue(placement, outputs))
        for region in regions.values():
            _bypass_identities(region)
        return build_task_graph(
            loop.graph, regions, arguments, results, task_values[loop.iteration_index]
        )


def _bypass_identities(region: Region) -> None:
    """A result's block argument op already allows its layout to change."""
    sources: dict[Value, Value] = {}
    for operation in region.ops:
        if isinstance(operation, Node) and isinstance(operation.op, Identity):
            sources[operation.outputs[0]] = sources.get(operation.inputs[0], operation.inputs[0])
    region.results = [sources.get(y, y) for y in region.results]
