"""Builds the loop that a region's labels describe."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...graph.ir import ControlFlowKind, LoopKind, Node, Value
from ...graph.mutable_graph import (
    ControlFlowOp,
    MutableGraph,
    Region,
    create_node,
    get_stacked_type,
    list_inner_values,
    list_operands,
)
from ...layouts import DeviceMatrix, Layout, TensorType
from ...layouts.dtypes import to_term_dtype
from ...ops_info.microbatch import ITERATION_INDEX, build_accumulation_ops, build_microbatch_op
from ..traced_calls import emit_call
from .labels import LoopLabels, Phase

_Ops = list[Node | ControlFlowOp]


class LoopBuilder:
    """`_inner_values` maps each original value to its per-iteration value in the loop body."""

    def __init__(self, region: Region, labels: LoopLabels, count: int, kind: LoopKind) -> None:
        self._region, self._labels, self._count, self._kind = region, labels, count, kind
        self._matrix = DeviceMatrix((count,))
        self._get_iteration_op = functools.cache(build_microbatch_op)
        self._inner_values: dict[Value, Value] = {}
        self._slices: dict[tuple[Value, Layout], Value] = {}
        self._before: _Ops = []
        self._after: _Ops = []
        self._iteration_index = Value(ITERATION_INDEX)
        indices = Value(
            get_stacked_type(ITERATION_INDEX, count), constant=np.arange(count, dtype=np.int32)
        )
        self._sliced: list[tuple[Value, Value]] = [(indices, self._iteration_index)]
        self._body = Region()
        self._source: object = ""

    def build_loop(self, graph: MutableGraph) -> None:
        """Replaces the ops labelled `Phase.INSIDE` by the loop, in a region of `graph`."""
        region, phases = self._region, self._labels.phases
        used_outside = set(self._find_outside_uses(graph.body))
        accumulators: list[tuple[Value, Value, Value, Value]] = []
        stacks: list[tuple[Value, Value]] = []
        replacements: dict[Value, Value] = {}
        for operation in (
            operation for operation in region.ops if phases[operation] is Phase.INSIDE
        ):
            self._source = operation.source
            self._copy_op(operation, self._body.ops)
            for value in (y for y in operation.outputs if y in used_outside):
                layout = self._labels.layouts.get(value)
                if layout and layout.partial:
                    replacements[value] = self._accumulate_output(value, accumulators)
                else:
                    replacements[value] = self._stack_output(value, layout, stacks)
        starts, carry, results, finals = ([row[i] for row in accumulators] for i in range(4))
        self._body.arguments = [*carry, *(inner for _, inner in self._sliced)]
        self._body.results = [*results, *(inner for inner, _ in stacks)]
        loop = ControlFlowOp(
            ControlFlowKind.SCAN,
            [*starts, *(outer for outer, _ in self._sliced)],
            [*finals, *(outer for _, outer in stacks)],
            [self._body],
            {"length": self._count, "reverse": False, "unroll": 1, "kind": self._kind},
            self._source,
            len(accumulators),
        )
        region.ops = self._insert_loop(loop)
        graph.replace_uses(replacements)

    def _find_outside_uses(self, region: Region) -> Iterator[Value]:
        """If the loop is built in a scan's body, a later scan may use its values too."""
        yield from region.results
        for operation in region.ops:
            if self._labels.phases.get(operation) is not Phase.INSIDE:
                yield from operation.inputs
                for inner in operation.regions if isinstance(operation, ControlFlowOp) else ():
                    yield from self._find_outside_uses(inner)

    def _insert_loop(self, loop: ControlFlowOp) -> _Ops:
        """Places `loop` at the position of its first op, and hoists its dependencies above it."""
        ops, phases = self._region.ops, self._labels.phases
        first = next(i for i, operation in enumerate(ops) if phases[operation] is not Phase.BEFORE)
        needed = {x for operation in (*self._before, loop) for x in list_operands(operation)}
        early = set(ops[:first])
        for operation in reversed(ops[first:]):
            defined = (*operation.outputs, *list_inner_values(operation))
            if phases[operation] is Phase.BEFORE and not needed.isdisjoint(defined):
                early.add(operation)
                needed.update(list_operands(operation))
        late = [
            operation
            for operation in ops
            if operation not in early and phases[operation] is not Phase.INSIDE
        ]
        return [*(s for s in ops if s in early), *self._before, loop, *self._after, *late]

    def _trace_call(
        self, ops: _Ops, fn: Callable[..., Any], inputs: Sequence[Value], *static: Any
    ) -> Value:
        return emit_call(ops, fn, inputs, self._source, *static)

    def _accumulate_output(
        self, value: Value, accumulators: list[tuple[Value, Value, Value, Value]]
    ) -> Value:
        term = self._inner_values[value]
        add, round_op = build_accumulation_ops(term.type)
        carry, final = Value(add.outputs[0]), Value(add.outputs[0])
        self._body.ops.append(node := create_node(add, [carry, term], self._source))
        accumulators.append(
            (
                self._trace_call(self._before, jnp.zeros, [], *carry.type),
                carry,
                node.outputs[0],
                final,
            )
        )
        if final.type == value.type:
            return final
        if term.type != value.type:
            return self._trace_call(self._after, jnp.astype, [final], value.type.dtype)
        self._after.append(node := create_node(round_op, [final], self._source))
        return node.outputs[0]

    def _stack_output(
        self, value: Value, layout: Layout | None, stacks: list[tuple[Value, Value]]
    ) -> Value:
        """A value whose `layout` is None is the same in every iteration."""
        stacks.append(
            (
                self._inner_values[value],
                Value(get_stacked_type(self._inner_values[value].type, self._count)),
            )
        )
        if layout is None:
            return self._trace_call(self._after, lax.index_in_dim, [stacks[-1][1]], 0, 0, False)
        return self._trace_call(self._after, _merge_dim, [stacks[-1][1]], layout.dims.index((0,)))

    def _get_iteration_value(self, value: Value, layout: Layout | None, ops: _Ops) -> Value:
        """Returns this iteration's part of `value`. Zeros are their own partial sum terms."""
        if layout and layout.partial:
            term = self._inner_values.get(value, value)
            return self._trace_call(ops, to_term_dtype, [term])
        if (
            layout is None
            or not layout.split_axes
            or (value in self._inner_values and value in self._labels.layouts)
        ):
            return self._inner_values.get(value, value)
        if (
            value in self._inner_values
        ):  # Each iteration computes it unsplit, inside a control-flow op.
            return self._recompute_slice(value, layout, ops) or self._trace_call(
                ops,
                _take_slice,
                [self._inner_values[value], self._iteration_index],
                layout.dims.index((0,)),
                self._count,
            )
        if (value, layout) not in self._slices:
            if not (part := self._recompute_slice(value, layout, self._body.ops)):
                stack = self._trace_call(
                    self._before, _split_dim, [value], layout.dims.index((0,)), self._count
                )
                part = Value(layout.get_shard_type(value.type, self._matrix))
                self._sliced.append((stack, part))
            self._slices[value, layout] = part
        return self._slices[value, layout]

    def _recompute_slice(self, value: Value, layout: Layout, ops: _Ops) -> Value | None:
        """Applies the producer of `value` to slices, so that the unsplit value is never stored."""
        if not value.producer or not self._labels.can_recompute_slice(node := value.producer.node):
            return None
        strategy = self._labels.match_strategy(node.op, (None,) * len(node.inputs), layout)
        return strategy and self._emit_node(node, strategy, ops)[0]

    def _emit_node(self, node: Node, strategy: Any, ops: _Ops) -> list[Value]:
        op, inputs = (
            node.op,
            [self._get_iteration_value(x, y, ops) for x, y in zip(node.inputs, strategy.inputs)],
        )
        # Any other kernel is bound to its input types, and only its partial sums are widened.
        can_widen = op.takes_any_float or op.only_moves or op.is_shape_polymorphic
        if can_widen and op.has_narrow_floats and any(y.partial for y in strategy.outputs):
            op = op.widened  # One microbatch's sum might overflow where the total does not.
            pairs = zip(inputs, op.inputs)
            inputs = [self._trace_call(ops, jnp.astype, [x], wide.dtype) for x, wide in pairs]
        op = self._get_iteration_op(op, strategy)
        ops.append(
            create_node(
                op, [*inputs, self._iteration_index][: len(op.inputs)], node.source, node.pins
            )
        )
        return ops[-1].outputs

    def _copy_op(self, operation: Node | ControlFlowOp, ops: _Ops) -> None:
        if isinstance(operation, ControlFlowOp):
            outputs = self._copy_control_flow(operation, ops)
        elif strategy := self._labels.strategies.get(operation):
            outputs = self._emit_node(operation, strategy, ops)
        else:
            inputs = [self._inner_values.get(x, x) for x in operation.inputs]
            ops.append(create_node(operation.op, inputs, operation.source, operation.pins))
            outputs = ops[-1].outputs
        self._inner_values.update(zip(operation.outputs, outputs))

    def _get_iteration_type(self, value: Value) -> TensorType:
        if (layout := self._labels.layouts.get(value)) is None:
            return value.type
        return (
            value.type.term_type
            if layout.partial
            else layout.get_shard_type(value.type, self._matrix)
        )

    def _copy_control_flow(self, control_op: ControlFlowOp, ops: _Ops) -> list[Value]:
        layouts = self._labels.layouts

        def create_values(values: list[Value]) -> list[Value]:
            return [Value(self._get_iteration_type(x)) for x in values]

        carry = [*map(layouts.get, control_op.outputs[: control_op.carry_count])]
        input_layouts = [*carry, *map(layouts.get, control_op.inputs[control_op.carry_count :])]
        inputs = [
            self._get_iteration_value(x, layout, ops)
            for x, layout in zip(control_op.inputs, input_layouts)
        ]
        regions = []
        for old in control_op.regions:
            regions.append(new := Region(create_values(old.arguments)))
            self._inner_values.update(zip(old.arguments, new.arguments))
            for operation in old.ops:
                self._copy_op(operation, new.ops)
            result_layouts = [*map(layouts.get, control_op.outputs)]
            if control_op.kind is ControlFlowKind.SCAN:
                result_layouts[control_op.carry_count :] = map(
                    layouts.get, old.results[control_op.carry_count :]
                )
            elif control_op.kind is ControlFlowKind.WHILE and old is control_op.regions[0]:
                result_layouts = [None]
            new.results = [
                self._get_iteration_value(y, layout, new.ops)
                for y, layout in zip(old.results, result_layouts)
            ]
        ops.append(
            replace(
                control_op,
                inputs=inputs,
                outputs=create_values(control_op.outputs),
                regions=regions,
            )
        )
        return ops[-1].outputs


def _split_dim(x: jax.Array, dim: int, count: int) -> jax.Array:
    shape = (*x.shape[:dim], count, x.shape[dim] // count, *x.shape[dim + 1 :])
    return jnp.moveaxis(x.reshape(shape), dim, 0)


def _merge_dim(stack: jax.Array, dim: int) -> jax.Array:
    return lax.collapse(jnp.moveaxis(stack, 0, dim), dim, dim + 2)


def _take_slice(x: jax.Array, iteration: jax.Array, dim: int, count: int) -> jax.Array:
    length = x.shape[dim] // count
    return lax.dynamic_slice_in_dim(
        x, iteration * length, length, dim, allow_negative_indices=False
    )
