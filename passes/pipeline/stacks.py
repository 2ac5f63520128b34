"""Partitions stacked weights, their optimizer state and their update over the stages, by layer.

A stack is one JAX array, so its partitions are equal. A layer may run on a stage other than the
one that stores it, and then its weights and its gradient are sent like any other value.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ...graph.ir import Node, Value
from ...graph.mutable_graph import create_node
from ...layouts import DeviceMatrix, TensorType
from ...ops_info import OpInfo, Strategy
from ...ops_info.families.movement.unrolled_scan import (
    IterationSlice,
    IterationStack,
    build_iteration_slice,
    build_iteration_stack,
)
from ...ops_info.microbatch import build_microbatch_op, list_microbatch_strategies
from ..traced_calls import emit_call
from ..unrolling import get_iteration_index
from .loop import FlattenedLoop, Operation, create_identity_node


class StagePlacement(NamedTuple):
    """The stages that store an array: partitioned along `dim`, or replicated if that is None."""

    stages: tuple[int, ...]
    dim: int | None = None

    def to_partition_type(self, global_type: TensorType) -> TensorType:
        count = len(self.stages)
        return global_type.shaped(
            [n // count if d == self.dim else n for d, n in enumerate(global_type.shape)]
        )

    def to_global_type(self, partition_type: TensorType) -> TensorType:
        count = len(self.stages)
        return partition_type.shaped(
            [n * count if d == self.dim else n for d, n in enumerate(partition_type.shape)]
        )


def find_weight_origins(loop: FlattenedLoop) -> dict[Value, tuple[int, int | None]]:
    """Maps weight matrices and their casts to (argument index, layer in a stack or None)."""
    arguments = enumerate(loop.mutable_graph.body.arguments)
    origins: dict[Value, tuple[int, int | None]] = {x: (i, None) for i, x in arguments}
    for operation in loop.before:
        if len(inputs := loop.inputs[operation]) == 1 and inputs[0] in origins:
            argument, layer = origins[inputs[0]]
            if _is_op(operation, IterationSlice):
                origins[operation.outputs[0]] = argument, int(operation.inputs[1].constant)
            elif operation.outputs and operation.outputs[0].type.size >= inputs[0].type.size:
                origins[operation.outputs[0]] = argument, layer
    sliced = {
        x
        for operation in loop.body
        if loop.iteration_index in operation.inputs
        for x in operation.inputs
    }
    return {x: origin for x, origin in origins.items() if x.type.rank > 1 and x not in sliced}


def _is_op(operation: Operation, kind: type[OpInfo]) -> bool:
    return isinstance(operation, Node) and isinstance(operation.op, kind)


class StackPartitioner:
    """`ops` are those outside the loop, with one copy per partition, and `fixed` their stages.

    `first_use_stages` has the stage that first uses each value. With `separate_layers`, each layer
    is stored where it runs, which a JAX array can represent only if the stages have equal counts.
    """

    def __init__(
        self,
        loop: FlattenedLoop,
        first_use_stages: Mapping[Value, int],
        stages: int,
        separate_layers: bool,
    ) -> None:
        self._loop, self._first_use_stages, self._stages, self._separate_layers = (
            loop,
            first_use_stages,
            stages,
            separate_layers,
        )
        body = loop.mutable_graph.body
        self.placements: dict[Value, StagePlacement] = {}
        self.ops: list[Operation] = []
        self.fixed: dict[Operation | Value, int] = {}
        self._factors: dict[Node, tuple[int, StagePlacement]] = {}
        self._partitions: dict[Value, list[Value]] = {}
        self._has_global: set[Value] = (
            set()
        )  # The partitioned values that also exist unpartitioned.
        self._get_partition_op = functools.cache(_build_partition_op)
        self._adjacent_ops: dict[Value, list[Operation]] = defaultdict(list)
        outer = [*loop.before, *loop.after]
        pairs = [(body.arguments[i], body.results[j]) for i, j in loop.graph.state.items()]
        # A graph has one copy of a cheap op, such as stacking, per user.
        copies = defaultdict(list)
        for operation in (operation for operation in outer if _is_op(operation, IterationStack)):
            copies[tuple(operation.inputs)] += operation.outputs
        self._tied = {x: group for group in (*copies.values(), *pairs) for x in group}
        slices = [operation for operation in loop.before if _is_op(operation, IterationSlice)]
        for operation in outer if slices else ():
            for value in (*loop.inputs[operation], *operation.outputs):
                self._adjacent_ops[value].append(operation)
        self._seen: set[Value] = set()
        for operation in slices:
            if operation.inputs[0] not in self._seen and operation.inputs[0].constant is None:
                self._propagate_layer_dim(operation.inputs[0])
        for value in (x for x in body.arguments if x in self.placements):
            partition_type = self.placements[value].to_partition_type(value.type)
            self._partitions[value] = [Value(partition_type) for _ in self.placements[value].stages]
        self.inputs = dict(loop.inputs)
        for operation in outer:
            self._emit_op(operation)

    def _propagate_layer_dim(self, stack: Value) -> None:
        """Propagates the layer dimension of `stack` to every connected value and op."""
        length, dims, factors = stack.type.shape[0], {stack: 0}, {}
        pending, layers = [stack], {}

        def assign_dims(new_dims: Mapping[Value, int]) -> None:
            """Assigns immediately, so that the next op cannot split a value along another dim."""
            for x in [x for x in new_dims if x not in dims]:
                dims[x] = new_dims[x]
                pending.append(x)

        while pending:
            value = pending.pop()
            assign_dims(dict.fromkeys(self._tied.get(value, ()), dims[value]))
            for operation in self._adjacent_ops[value]:
                if (
                    _is_op(operation, IterationSlice)
                    and operation.inputs[0] is value
                    and not dims[value]
                ):
                    if (stage := self._first_use_stages.get(operation.outputs[0])) is not None:
                        layers[int(operation.inputs[1].constant)] = stage
                elif operation not in factors and (
                    strategy := _find_consistent_strategy(operation, dims, length)
                ):
                    factors[operation] = next(i for i, axes in enumerate(strategy.axes) if axes)
                    layouts = (*strategy.inputs, *strategy.outputs)
                    operands = zip((*operation.inputs, *operation.outputs), layouts)
                    assign_dims({x: y.dims.index((0,)) for x, y in operands if y.split_axes})
        is_new = self._seen.isdisjoint(dims)
        self._seen.update(dims)
        if (
            is_new
            and layers
            and not dims.keys().isdisjoint(self._loop.mutable_graph.body.arguments)
        ):
            runs_on = tuple(layers.get(i, 0) for i in range(length))
            stages = (
                runs_on if self._separate_layers else _select_storage_stages(runs_on, self._stages)
            )
            if len(stages) > 1:
                self.placements.update((x, StagePlacement(stages, dim)) for x, dim in dims.items())
                self._factors.update(
                    (node, (i, StagePlacement(stages))) for node, i in factors.items()
                )

    def _emit_op(self, operation: Operation) -> None:
        stack = (
            operation.outputs[0]
            if _is_op(operation, IterationStack)
            else (*operation.inputs, None)[0]
        )
        placement = self.placements.get(stack) if stack else None
        if isinstance(operation, Node) and operation in self._factors:
            self._emit_partitions(operation, *self._factors[operation])
        elif stack and placement and placement.dim == 0 and _is_op(operation, IterationSlice):
            partitions = self.get_partitions(stack)
            k, index = divmod(int(operation.inputs[1].constant), partitions[0].type.shape[0])
            op, inputs = (
                build_iteration_slice(partitions[k].type),
                [partitions[k], get_iteration_index(index)],
            )
            self._define_alias(
                operation.outputs[0], self._add_node(op, inputs, operation, placement.stages[k])[0]
            )
        elif stack and placement and placement.dim == 0 and _is_op(operation, IterationStack):
            op, parts = (
                build_iteration_stack(placement.to_partition_type(stack.type)),
                [*map(self.get_global_value, operation.inputs)],
            )
            count = len(op.inputs)
            self._partitions[stack] = [
                self._add_node(op, parts[k * count : (k + 1) * count], operation, stage)[0]
                for k, stage in enumerate(placement.stages)
            ]
        else:
            for value in self.inputs[operation]:
                self.get_global_value(value)
            self.ops.append(operation)

    def _emit_partitions(self, node: Node, factor: int, placement: StagePlacement) -> None:
        op, strategy = self._get_partition_op(node.op, factor, len(placement.stages))
        columns = [
            self.get_partitions(x)
            if layout.split_axes
            else [self.get_global_value(x)] * len(placement.stages)
            for x, layout in zip(node.inputs, strategy.inputs)
        ]
        outputs = [
            self._add_node(
                op,
                [*(c[k] for c in columns), get_iteration_index(k)][: len(op.inputs)],
                node,
                stage,
            )
            for k, stage in enumerate(placement.stages)
        ]
        for value, layout, parts in zip(node.outputs, strategy.outputs, zip(*outputs)):
            if layout.partial:
                self._define_alias(value, self._trace_call(_sum_terms, parts, node.source))
            else:
                self._partitions[value] = list(parts)

    def _add_node(
        self, op: OpInfo, inputs: list[Value], original: Operation, stage: int
    ) -> list[Value]:
        self._append_op(node := create_node(op, inputs, original.source))
        self.fixed[node] = stage
        return node.outputs

    def _append_op(self, operation: Operation) -> None:
        self.ops.append(operation)
        self.inputs[operation] = [x for x in operation.inputs if x.constant is None]

    def _trace_call(self, fn: Any, inputs: Sequence[Value], source: object, *static: Any) -> Value:
        ops: list[Operation] = []
        result = emit_call(ops, fn, inputs, source, *static)
        for operation in ops:
            self._append_op(operation)
        return result

    def _define_alias(self, value: Value, replacement: Value) -> None:
        """Defines `value` as an identity of `replacement`, since unchanged ops still use it."""
        node = create_identity_node(replacement)
        node.outputs = [value]
        self._append_op(node)
        self._has_global.add(value)

    def get_partitions(self, value: Value) -> list[Value]:
        if value not in self._partitions:
            self._has_global.add(value)
            self._partitions[value] = self.partition_value(value, self.placements[value])
        return self._partitions[value]

    def partition_value(self, value: Value, placement: StagePlacement) -> list[Value]:
        if value in self._partitions and self.placements[value] == placement:
            return self._partitions[value]
        size, global_value = (
            placement.to_partition_type(value.type).shape[placement.dim or 0],
            self.get_global_value(value),
        )
        return [
            self._trace_call(
                lax.slice_in_dim, [global_value], "", k * size, (k + 1) * size, 1, placement.dim
            )
            for k in range(len(placement.stages))
        ]

    def get_global_value(self, value: Value) -> Value:
        if value in self._partitions and value not in self._has_global:
            self._define_alias(
                value,
                self._trace_call(
                    _concatenate_partitions, self._partitions[value], "", self.placements[value].dim
                ),
            )
        return value


_list_strategies = functools.lru_cache(4096)(list_microbatch_strategies)


def _find_consistent_strategy(
    operation: Operation, dims: Mapping[Value, int], length: int
) -> Strategy | None:
    """Returns a strategy for `operation` that splits its operands consistently with `dims`."""
    if not isinstance(operation, Node) or length == 1:
        return None
    op, operands = operation.op, (*operation.inputs, *operation.outputs)
    can_sum = not (
        op.only_moves or op.has_narrow_floats or any(y.dtype == bool for y in op.outputs)
    )
    for strategy in _list_strategies(op, length):
        layouts = (*strategy.inputs, *strategy.outputs)
        is_consistent = all(x not in dims or y.dims[dims[x]] for x, y in zip(operands, layouts))
        # An operand that occurs twice, as in `x @ x.T`, can be split in only one way.
        split = {(x, y.dims) for x, y in zip(operands, layouts) if y.split_axes}
        is_consistent &= len(split) == len({x for x, _ in split})
        if is_consistent and not any(x.partial for x in (strategy.inputs if can_sum else layouts)):
            return strategy
    return None


def _build_partition_op(op: OpInfo, factor: int, count: int) -> tuple[OpInfo, Strategy]:
    axes = [(0,) if i == factor else () for i in range(len(op.factors))]
    strategy = op.derive_strategy(DeviceMatrix((count,)), axes)
    return build_microbatch_op(op, strategy), strategy


@functools.lru_cache(maxsize=64)
def _select_storage_stages(runs_on: tuple[int, ...], stages: int) -> tuple[int, ...]:
    """Returns adjacent stages for equal partitions, minimizing the most layers that one sends."""

    def compute_cost(storage_stages: tuple[int, ...]) -> tuple[int, int]:
        size = len(runs_on) // len(storage_stages)
        moved = Counter(
            storage_stages[i // size]
            for i, s in enumerate(runs_on)
            if s != storage_stages[i // size]
        )
        return max(moved.values(), default=0), size

    counts = (n for n in range(1, stages + 1) if len(runs_on) % n == 0)
    return min(
        (tuple(range(k, k + n)) for n in counts for k in range(stages - n + 1)), key=compute_cost
    )


def _sum_terms(*terms: Any) -> Any:
    return functools.reduce(lax.add, terms)


def _concatenate_partitions(*partitions_and_dim: Any) -> Any:
    return jnp.concatenate(partitions_and_dim[:-1], partitions_and_dim[-1])
