"""Pooling and its gradients, with halo exchange along sharded dimensions."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...._support.lazy import jax, jnp, lax
from ....cost_model import Count
from ....device_kernels.extrema import get_extremum_identity
from ....device_kernels.halo_exchange import Route
from ....layouts import Array, TensorType
from ...base import OpInfo, Shard
from ...padded_shapes import PaddedShape
from ...registry import from_kernel, named, primitive
from ...rule import Cut, Rule, factors
from ...windows import Ints, Window, WindowedOp, infer_window_geometry, parse_pair


class Pool(WindowedOp):
    cut = Cut.EXCHANGE

    def get_window_operands(self) -> tuple[TensorType, TensorType]:
        """Returns the tensor that the windows slide over, and that with one element per window."""
        return self.inputs[0], self.outputs[0]

    def get_fill_values(self, *inputs: Array) -> Sequence[Array]:
        """Returns the out-of-bounds value of each windowed input."""
        return [0]

    @cached_property
    def windows(self) -> dict[int, Window]:
        keys = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
        window_params = [self.params.get(key) or [1] * self.inputs[0].rank for key in keys]
        return dict(
            enumerate(
                map(
                    Window._make,
                    zip(*(x.shape for x in self.get_window_operands()), *window_params),
                )
            )
        )

    def list_routed_dims(self) -> Collection[int]:
        return [
            dim
            for dim, w in self.windows.items()
            if max(w.length, w.stride, w.input_dilation) > 1 or any(w.padding)
        ]

    def declare(self) -> Rule:
        dims = factors(self.inputs[0].rank, self.cut, only=list(self.list_routed_dims()))
        return Rule([dims if x.rank else [] for x in self.inputs], [dims] * len(self.outputs))

    def get_route(self, dim: int, shard_count: int) -> Route | None:
        return self.windows[dim].get_halo_route(shard_count)

    def list_sent_types(self, shard: Shard) -> Sequence[TensorType]:
        return [x for x in shard.inputs if x.rank]

    def kernel(self, shard: Shard, *inputs: Array) -> Any:
        if not shard.communicates:
            return self.apply(*inputs)
        with_halo = [
            self.exchange_halos(shard, x, fill)
            for x, fill in zip(inputs, self.get_fill_values(*inputs))
        ]
        return self.apply(
            *with_halo, *inputs[len(with_halo) :], padding=self.get_local_padding(shard)
        )

    def flops(self) -> float:
        return self.get_window_operands()[1].size * math.prod(self.params["window_dimensions"])


@primitive("reduce_window_sum")
class SumPool(Pool):
    def neutral(self) -> Any:
        return 0

    def get_fill_values(self, *inputs: Array) -> Sequence[Array]:
        return [self.neutral()]

    def get_padded_params(self, frames: Sequence[PaddedShape]) -> dict[str, Any]:
        return {"padding": tuple(map(Window.compute_padding, self.windows.values(), *frames))}


@primitive("reduce_window_max")
class MaxPool(SumPool):
    def neutral(self) -> Any:
        return get_extremum_identity(self.inputs[0].dtype, largest=True)


@primitive("reduce_window_min")
class MinPool(SumPool):
    def neutral(self) -> Any:
        return get_extremum_identity(self.inputs[0].dtype, largest=False)


@primitive("reduce_window")
class GeneralPool(Pool):
    def get_fill_values(self, *inputs: Array) -> Sequence[Array]:
        return inputs[len(self.outputs) :]


@primitive("select_and_gather_add")
class PoolTangent(Pool):
    def get_fill_values(self, *inputs: Array) -> Sequence[Array]:
        return [
            0,
            get_extremum_identity(inputs[1].dtype, largest=self.params["select_prim"] is lax.ge_p),
        ]


@primitive("select_and_scatter_add")
class PoolGradient(PoolTangent):
    """Gradients of halo elements return to their owners by the transposed halo exchange."""

    def get_window_operands(self) -> tuple[TensorType, TensorType]:
        return self.inputs[1], self.inputs[0]

    def list_sent_types(self, shard: Shard) -> Sequence[TensorType]:
        return [shard.inputs[1], shard.outputs[0]]

    def scratch(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        """XLA finds the selected element of a window by pooling one int32 index per dimension."""
        image = self.inputs[1]
        return image.rank * 4 / image.dtype.itemsize * (inputs[0] + inputs[1])

    def kernel(self, shard: Shard, source: Array, x: Array) -> Array:
        if not shard.communicates:
            return self.apply(source, x)
        fill = self.get_fill_values(source, x)[1]
        with_halo, transpose_halo = jax.vjp(lambda x: self.exchange_halos(shard, x, fill), x)
        return transpose_halo(self.apply(source, with_halo, padding=self.get_local_padding(shard)))[
            0
        ]


@primitive("select_and_scatter")
class GeneralPoolGradient(Pool):
    """Has no halo exchange: an arbitrary `select` function has no known neutral fill value."""

    cut = Cut.NEVER

    def get_window_operands(self) -> tuple[TensorType, TensorType]:
        return self.inputs[0], self.inputs[1]


class AveragePool(Pool):
    """Padding is excluded from the mean."""

    def kernel(self, shard: Shard, x: Array) -> Array:
        params = {**self.params, "padding": self.get_local_padding(shard)}
        sums = lax.reduce_window(
            self.exchange_halos(shard, x), np.zeros((), x.dtype), lax.add, **params
        )
        rows, columns = (
            shard.along(d).take_local_slice(self.count_window_elements(d), 0) for d in (2, 3)
        )
        return (sums / jnp.outer(rows, columns).astype(x.dtype)).astype(x.dtype)

    def count_window_elements(self, dim: int) -> np.ndarray:
        """Returns the number of input elements in each window along `dim`, excluding padding."""
        window = self.windows[dim]
        starts = np.arange(window.output_size) * window.stride - window.padding[0]
        return np.minimum(starts + window.length, window.size) - np.maximum(starts, 0)


def _infer_pooling(
    x: TensorType, kernel_size: Ints, strides: Ints, pad_mode: str
) -> tuple[TensorType, dict[str, Any]]:
    lengths, steps = parse_pair(kernel_size, "kernel_size"), parse_pair(strides, "strides")
    padding, counts = infer_window_geometry(x, lengths, steps, pad_mode)
    params = {
        "window_dimensions": (1, 1, *lengths),
        "window_strides": (1, 1, *steps),
        "padding": ((0, 0), (0, 0), *padding),
    }
    return x.shaped((*x.shape[:2], *counts)), params


@named("MaxPool")
def _build_max_pool(
    x: TensorType, *, kernel_size: Ints = 1, strides: Ints = 1, pad_mode: str = "valid"
) -> OpInfo:
    result, params = _infer_pooling(x, kernel_size, strides, pad_mode)

    def apply_op(x: Array, **overrides: Any) -> Array:
        return lax.reduce_window(
            x, get_extremum_identity(x.dtype, largest=True), lax.max, **params | overrides
        )

    return MaxPool([x], [result], apply_op, params)


@named("AvgPool")
def _build_average_pool(
    x: TensorType, *, kernel_size: Ints = 1, strides: Ints = 1, pad_mode: str = "valid"
) -> OpInfo:
    result, params = _infer_pooling(x, kernel_size, strides, pad_mode)
    return from_kernel(AveragePool, [x], [result], **params)
