"""Rows that need not be sent: uniform rows, and rows that depend only on their key."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ...graph.ir import Value
from ...graph.patterns import OpList
from ...layouts import Array, TensorType
from ...ops_info import OpInfo
from ..traced_calls import emit_call
from .routings import Routing
from .rows import match_row_wise


def emit_first_row(value: Value, ops: OpList, resolve: Callable[[Value], Value]) -> Value:
    """`value` must be uniform."""
    producer = resolve(value).producer
    assert producer
    node, output_index = producer
    row_op = match_row_wise(node.op, value.type.shape[0], ())
    assert row_op and row_op.op
    inputs = [
        emit_first_row(x, ops, resolve) if i in row_op.by_row else x
        for i, x in enumerate(node.inputs)
    ]
    return emit_call(ops, _apply_row_op, inputs, node.source, row_op.op, (), output_index)


def emit_per_expert(
    routing: Routing, value: Value, ops: OpList, resolve: Callable[[Value], Value]
) -> Value:
    """For a `value` that depends only on the keys, returns its row for each expert."""
    node, output_index = value.producer or (None, 0)
    if not node or node not in routing.nodes:
        return emit_call(
            ops, _build_keys, [], node.source if node else "", value.type, routing.expert_count
        )
    op, by_row, _, _ = routing.nodes[node]
    inputs, axes = list(node.inputs), [None] * len(node.inputs)
    for i in by_row:
        if inputs[i] in routing.key_values:
            inputs[i], axes[i] = emit_per_expert(routing, inputs[i], ops, resolve), 0  # pyright: ignore
        else:
            inputs[i] = emit_first_row(inputs[i], ops, resolve)
    return emit_call(ops, _apply_row_op, inputs, node.source, op, tuple(axes), output_index)


def _build_keys(tensor: TensorType, count: int) -> Array:
    return jnp.arange(count).astype(tensor.dtype).reshape(count, *[1] * tensor.rank)


def _apply_row_op(*args: Array) -> Array:
    *inputs, op, axes, output_index = args
    assert isinstance(op, OpInfo)
    return (jax.vmap(op.run_unsharded, axes) if axes else op.run_unsharded)(*inputs)[output_index]
