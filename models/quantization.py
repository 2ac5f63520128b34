"""8-bit matmuls, with one scale per weight output channel and one per activation row."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ..errors import ShardplanError
from ..passes.precision.replace_matmuls import (
    OriginalMatmul,
    ReplacedWeight,
    replace_weight_matmuls,
    trace_weight_uses,
)
from ..passes.precision.weight_matmuls import WeightMatmul, WeightUse, select_linear_weights
from .model import Model
from .weights import Params

FORMATS = {"fp8": jnp.dtype("float8_e4m3fn"), "int8": jnp.dtype("int8")}
# Lower bound of a row's maximum magnitude, so that an all-zero row has a nonzero scale.
_MIN_MAGNITUDE = 2.0**-63
# cuBLAS has no fp8 matmul for a single row, and XLA would upcast the entire weight instead.
_MIN_FP8_ROWS = 16


def _quantize_along_axis(x: jax.Array, axis: int, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Returns values of `dtype`, and float32 scales without `axis`, whose product approximates `x`.

    Each scale comes from the maximum magnitude along `axis`, so no value saturates. A maximum is
    exact in any reduction order, so the result does not depend on how `axis` is sharded.
    """
    is_integer = dtype == jnp.int8
    dtype_max = float((jnp.iinfo if is_integer else jnp.finfo)(dtype).max)
    x = x.astype(jnp.float32)
    scale = jnp.maximum(abs(jax.lax.stop_gradient(x)).max(axis), _MIN_MAGNITUDE) / dtype_max
    values = x / jnp.expand_dims(scale, axis)
    return (jnp.round(values) if is_integer else values).astype(dtype), scale


@jax.jit(static_argnums=(1, 2))
def _quantize_weight(weight: jax.Array, contracting_dim: int, dtype: Any) -> Params:
    """Moves the contracting dimension last, as 8-bit matmuls require."""
    values, scale = _quantize_along_axis(jnp.moveaxis(weight, contracting_dim, -1), -1, dtype)
    return {"values": values, "scale": scale}


def quantize_weights(weights: Any, matrices: dict[int, WeightUse], format: str) -> Any:
    """Replaces each of `matrices` by its `values` and `scale`. `weights` are arrays or shapes."""
    leaves, tree = jax.tree.flatten(weights)
    for i, use in matrices.items():
        is_shape = isinstance(leaves[i], jax.ShapeDtypeStruct)
        convert = _quantize_weight.eval_shape if is_shape else _quantize_weight
        leaves[i] = convert(leaves[i], use.contracting_dim, FORMATS[format])
    return tree.unflatten(leaves)


def _apply_scale(y: jax.Array, scale: jax.Array) -> jax.Array:
    return y * jnp.expand_dims(scale, range(scale.ndim - 1, y.ndim - 1))


def multiply_dequantized(
    matmul: WeightMatmul, x: jax.Array, matrix: ReplacedWeight, run_original: OriginalMatmul
) -> jax.Array:
    """Dequantizes the weight at its use, so that `x` is not rounded and has a gradient."""
    values, scale = matrix.parts["values"], matrix.parts["scale"]
    rows = (values.astype(jnp.float32) * scale[..., None]).astype(matmul.weight_type.dtype)
    if matmul.is_ragged:
        return run_original(jnp.moveaxis(rows, -1, matmul.contracting_dim))
    return matmul.to_result_type(matmul.multiply_by(x, rows, matmul.result_type.dtype))


def _multiply_quantized(
    matmul: WeightMatmul, x: jax.Array, matrix: ReplacedWeight, run_original: OriginalMatmul
) -> jax.Array:
    """Both operands have 8 bits, so the weight is read once, as it is stored."""
    if matmul.is_ragged:
        return multiply_dequantized(matmul, x, matrix, run_original)
    values = matrix.parts["values"]
    ((contracting_axis,), _), (batch_axes, _) = matmul.dimension_numbers
    quantized_x, row_scale = _quantize_along_axis(x, contracting_axis, values.dtype)
    # The matmul's result has the batch axes of `x` first.
    scale_batch_axes = [axis - (axis > contracting_axis) for axis in batch_axes]
    row_scale = jnp.moveaxis(row_scale, scale_batch_axes, range(len(batch_axes)))
    is_integer = values.dtype == jnp.int8
    is_one_row = not is_integer and x.ndim > 1 and x.size == x.shape[-1] == values.shape[-1]
    if is_one_row:
        quantized_x = jnp.broadcast_to(quantized_x, (_MIN_FP8_ROWS, *x.shape[1:]))
    # The sums of unscaled values would overflow float16.
    result_dtype = (
        jnp.int32 if is_integer else jnp.bfloat16 if x.dtype == jnp.bfloat16 else jnp.float32
    )
    y = matmul.multiply_by(quantized_x, values, result_dtype)
    y = _apply_scale(y[:1] if is_one_row else y, matrix.parts["scale"])
    return matmul.to_result_type(y * row_scale[..., None])


def require_linear_weights(
    model: Model, uses: list[WeightUse], option: str
) -> dict[int, WeightUse]:
    if not (matrices := select_linear_weights(uses)):
        raise ShardplanError(
            f"{option} is for the matrices of linear layers, and {model.name} has none before its "
            "output layer; leave it out"
        )
    return matrices


def quantize_model(model: Model, format: str) -> Model:
    """`model` must be an inference step whose first argument is its weights."""
    weights, *rest = model.args
    matrices = require_linear_weights(
        model, trace_weight_uses(model.function.fn, *model.args), "--weights"
    )

    def quantize_function(fn: Callable[..., Any]) -> Callable[..., Any]:
        run = replace_weight_matmuls(fn, weights, _multiply_quantized)

        @functools.wraps(fn, updated=())
        def call_quantized(params: Any, *args: Any) -> Any:
            leaves = enumerate(jax.tree.structure(weights).flatten_up_to(params))
            return run([ReplacedWeight(None, x) if i in matrices else x for i, x in leaves], *args)

        return call_quantized

    def make_args() -> tuple[Any, ...]:
        arrays, *others = model.make_args()
        return quantize_weights(arrays, matrices, format), *others

    decoding = model.decoding
    return replace(
        model,
        function=replace(model.function, fn=quantize_function(model.function.fn)),
        args=(quantize_weights(weights, matrices, format), *rest),
        make_args=make_args,
        decoding=decoding and decoding._replace(prefill=quantize_function(decoding.prefill)),
        settings=f"{model.settings}, {format} weights",
    )
