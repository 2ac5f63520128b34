"""Builds the ops of a grouped matmul's body, and shards a body along its hidden dimension."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from ...._support.lazy import lax
from ....device_kernels.grouped_matmul.body import Body
from ....layouts import DeviceMatrix, Layout, TensorType
from ...base import OpInfo
from ...microbatch import build_microbatch_op, list_microbatch_strategies
from ..math.matmul import DotGeneral


@functools.lru_cache(maxsize=1024)
def build_matmul(
    left: TensorType,
    right: TensorType,
    contracted: tuple[tuple[int, ...], tuple[int, ...]],
    dtype: Any,
    precision: Any,
) -> OpInfo:
    """Cached, so that equal matmuls share one op-info, and equal bodies compare equal."""
    shape = [n for x, dims in zip((left, right), contracted) for n in _drop_dims(x.shape, dims)]
    params = {
        "dimension_numbers": (contracted, ((), ())),
        "precision": precision,
        "preferred_element_type": dtype,
    }
    apply = functools.partial(lax.dot_general, **params)
    return DotGeneral([left, right], [TensorType(tuple(shape), dtype)], apply, params, "product")


def _drop_dims(sizes: Iterable[int], dims: Collection[int]) -> list[int]:
    return [n for dim, n in enumerate(sizes) if dim not in dims]


@functools.lru_cache(maxsize=1024)
def shard_hidden_dim(body: Body, shard_count: int) -> tuple[Body, list[Layout]] | None:
    """Returns one device's body with the hidden dimension sharded, and each value's layout.

    The sharding propagates from the first matmul's columns. Returns None if an op cannot follow.
    """
    layouts: dict[int, Layout] = {}
    if shard_count > 1:
        first = next(
            outputs[0]
            for step, outputs in zip(body.steps, body.output_indices)
            if step.op.is_matmul
        )
        layouts[first] = Layout((*[()] * (body.types[first].rank - 1), (0,)))
    steps, pending = list(body.steps), set(range(len(body.steps)))

    def list_values(i: int) -> list[int]:
        return [*body.steps[i].operands, *body.output_indices[i]]

    def is_reached(i: int) -> bool:
        return any(x.split_axes or x.partial for v in list_values(i) if (x := layouts.get(v)))

    while (i := min(filter(is_reached, pending), default=None)) is not None:
        pending.remove(i)
        for strategy in list_microbatch_strategies(steps[i].op, shard_count):
            pairs = list(zip(list_values(i), (*strategy.inputs, *strategy.outputs)))
            if len(set(pairs)) == len(dict(pairs)) and all(
                layouts.get(v, x) == x for v, x in pairs
            ):
                break
        else:
            return None
        layouts.update(pairs)
        steps[i] = steps[i]._replace(op=build_microbatch_op(steps[i].op, strategy))
        if len(steps[i].op.inputs) > len(steps[i].operands):  # The kernel needs its shard index.
            return None
    value_layouts = [
        layouts.get(v, Layout.make_replicated(x.rank)) for v, x in enumerate(body.types)
    ]
    if any(
        value_layouts[v].partial for v in (*range(len(body.inputs)), *body.saved, *body.restored)
    ):
        return None
    # Partial sum terms in float16 can overflow even if their sum does not.
    if any(x.partial and y.dtype.name == "float16" for x, y in zip(value_layouts, body.types)):
        return None
    matrix = DeviceMatrix((shard_count,))
    inputs = [
        (kind, layout.get_shard_type(x, matrix))
        for (kind, x), layout in zip(body.inputs, value_layouts)
    ]
    return replace(body, inputs=tuple(inputs), steps=tuple(steps)), value_layouts
