"""Overrides of torchax ops whose values, or gradients at ties, differ from PyTorch's."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

aten: Any = torch.ops.aten


def promote_to_float32(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _lower_clamp(x: Array, low: Any = None, high: Any = None) -> Array:
    """At a scalar bound the gradient is zero. At a tensor bound, `x` and the bound share it."""
    if not isinstance(low, Array) and not isinstance(high, Array):
        x = x if low is None else jnp.where(x <= low, low, x)
        return x if high is None else jnp.where(x >= high, high, x)
    if low is None:
        return jnp.minimum(x, high)
    if high is None:
        return jnp.maximum(x, low)
    at_equal_bounds = jnp.where(x < low, low, jnp.where(x > high, high, x))
    return jnp.where(low == high, at_equal_bounds, jnp.minimum(jnp.maximum(x, low), high))


def _lower_abs(x: Array) -> Array:
    return jnp.where(x == 0, 0, jnp.abs(x))


def _reduce_extreme(
    find_index: Callable[..., Array], x: Array, dim: int, keepdim: bool = False
) -> Any:
    """`max` or `min` along `dim`. Of equal elements, only one receives the gradient."""
    indices = find_index(jnp.atleast_1d(x), dim, keepdims=True)
    results = jnp.take_along_axis(jnp.atleast_1d(x), indices, dim), indices
    return [y if keepdim and x.ndim else y.squeeze(dim) for y in results]


def _select_ignoring_nan(select: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """`fmax` or `fmin`. Equal operands share the gradient."""
    return jnp.where(jnp.isnan(y), x, jnp.where(jnp.isnan(x), y, select(x, y)))


def _accumulate_extreme(accumulate: Callable[..., Array], x: Array, dim: int) -> Any:
    """`cummax` or `cummin`. The gradient goes to the last of equal elements."""
    values = jnp.atleast_1d(x.astype(jnp.uint8) if x.dtype == bool else x)
    axis = dim % values.ndim
    is_extreme = (values == accumulate(lax.stop_gradient(values), axis)) | jnp.isnan(values)
    positions = lax.broadcasted_iota(jnp.int32, values.shape, axis)
    indices = lax.cummax(jnp.where(is_extreme, positions, 0), axis)
    return [y.reshape(x.shape) for y in (jnp.take_along_axis(values, indices, axis), indices)]


def _lower_vector_norm(
    x: Array, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any
) -> Any:
    """The gradient at zero is zero, so that a row of padding does not make it NaN."""
    magnitudes = _lower_abs(jnp.atleast_1d(promote_to_float32(x)))
    reduce_options: Any = {"axis": tuple(dim) if dim else None, "keepdims": keepdim and x.ndim > 0}
    if order in (jnp.inf, -jnp.inf):
        return magnitudes.max(**reduce_options) if order > 0 else magnitudes.min(**reduce_options)
    if order == 0:
        return (magnitudes != 0).sum(**reduce_options)
    total = (magnitudes**order).sum(**reduce_options)
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / order))


def _lower_convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Array:
    rank = weight.ndim - 2
    stride, padding, dilation, output_padding = (
        list(sizes) * (rank // len(sizes)) for sizes in (stride, padding, dilation, output_padding)
    )
    window_strides, input_dilation, pad_widths = stride, None, [(n, n) for n in padding]
    if transposed:
        inputs, outputs, *window = weight.shape
        weight = weight.reshape(groups, inputs // groups, outputs, *window).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(groups * outputs, -1, *window), tuple(range(2, rank + 2)))
        margins = [d * (n - 1) - p for d, n, p in zip(dilation, window, padding)]
        window_strides, input_dilation, pad_widths = (
            [1] * rank,
            stride,
            [(n, n + m) for n, m in zip(margins, output_padding)],
        )
    y = lax.conv_general_dilated(
        x, weight, window_strides, pad_widths, input_dilation, dilation, None, groups
    )
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


OVERRIDES: dict[Any, Callable[..., Any]] = {
    aten.abs: _lower_abs,
    aten.clamp: _lower_clamp,
    aten.clamp_min: _lower_clamp,
    aten.clamp_max: lambda x, high: _lower_clamp(x, None, high),
    aten.hardtanh: lambda x, low=-1, high=1: _lower_clamp(x, low, high),
    aten.leaky_relu: lambda x, slope=0.01: jnp.where(x > 0, x, slope * x),
    aten.max.dim: lambda *args: _reduce_extreme(jnp.argmax, *args),
    aten.min.dim: lambda *args: _reduce_extreme(jnp.argmin, *args),
    aten.fmax: functools.partial(_select_ignoring_nan, jnp.maximum),
    aten.fmin: functools.partial(_select_ignoring_nan, jnp.minimum),
    aten.cummax: functools.partial(_accumulate_extreme, lax.cummax),
    aten.cummin: functools.partial(_accumulate_extreme, lax.cummin),
    aten.linalg_vector_norm: _lower_vector_norm,
    aten.convolution: _lower_convolution,
}
