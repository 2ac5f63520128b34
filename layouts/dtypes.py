"""Special cases of dtypes in sharding, summation and communication."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._support.lazy import jax, jnp, lax

Array = Any  # jax.Array, without the import.


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and str(dtype).startswith("key<")


@functools.cache
def is_float(dtype: Any) -> bool:
    """NumPy's `dtype.kind` does not identify bfloat16 and the narrower floats."""
    return dtype.name.startswith(("float", "bfloat"))


def get_term_dtype(dtype: Any) -> Any:
    """The dtype of a partial sum's terms, whose magnitude may far exceed that of the sum.

    A single device accumulates float16 and narrower floats in float32, so their terms are float32.
    bfloat16 has float32's range, and integer overflow does not depend on the order of addition.
    """
    is_narrow = 0 < dtype.itemsize < 4 and is_float(dtype) and dtype.name != "bfloat16"
    return np.dtype(np.float32) if is_narrow else dtype


def to_term_dtype(x: Array) -> Array:
    dtype = jax.typeof(x).dtype
    return x if get_term_dtype(dtype) == dtype else jnp.astype(x, get_term_dtype(dtype))


def is_all_zero_bits(value: Any) -> bool:
    """False for -0.0."""
    return not any(np.asarray(value).tobytes())


def widen_to_byte(x: Array) -> Array:
    """XLA's CPU backend cannot bitcast floats under 8 bits. float8_e4m3fn represents them all."""
    return x.astype(jnp.float8_e4m3fn) if jnp.finfo(x.dtype).bits < 8 else x


def apply_to_bits(move: Callable[..., Array], *data: Array, extra_args: Any = ()) -> Array:
    """Apply `move(*data, *extra_args)` to `data` bitcast to unsigned integers.

    `move` may only rearrange entries and insert zeros. The words of a PRNG key, or the parts of a
    complex number, form an extra last dimension.
    """
    dtype = data[0].dtype
    if is_key(dtype):
        key_data = move(*map(jax.random.key_data, data), *extra_args)
        return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(data[0]))
    if dtype.kind == "c":
        parts = apply_to_bits(
            move, *(jnp.stack([x.real, x.imag], -1) for x in data), extra_args=extra_args
        )
        return lax.complex(parts[..., 0], parts[..., 1])
    if not is_float(dtype):
        return move(*data, *extra_args)
    if jnp.finfo(dtype).bits < 8:
        return apply_to_bits(move, *map(widen_to_byte, data), extra_args=extra_args).astype(dtype)
    unsigned = f"uint{8 * dtype.itemsize}"

    @jax.custom_jvp
    def move_bits(data: Any, extra_args: Any) -> Array:
        bits = [lax.bitcast_convert_type(x, unsigned) for x in data]
        return lax.bitcast_convert_type(move(*bits, *extra_args), dtype)

    move_bits.defjvp(lambda args, tangents: (move_bits(*args), move(*tangents[0], *args[1])))
    return move_bits(data, extra_args)


def move_bit_exact(move: Callable[..., Array], *data: Array, extra_args: Any = ()) -> Array:
    """Like `apply_to_bits`, but without the bitcast where `move` already preserves every bit.

    XLA's CPU backend widens narrow floats to move them, which resets a NaN's payload.
    """
    data = tuple(map(jnp.asarray, data))
    dtype, device = data[0].dtype, jax.sharding.get_abstract_mesh().abstract_device
    is_widened = is_float(dtype) and dtype.itemsize < 4 and device and device.device_kind == "cpu"
    lacks_zero = is_key(dtype) or dtype == jnp.float8_e8m0fnu
    return (
        apply_to_bits(move, *data, extra_args=extra_args)
        if is_widened or lacks_zero
        else move(*data, *extra_args)
    )


def apply_mask(mask: Array, x: Array) -> Array:
    """`x` where `mask` is true, else zero. `mask` is a scalar, or has the rank of `x`."""

    def select_entries(x: Array, mask: Array) -> Array:
        mask = jnp.expand_dims(mask, range(mask.ndim, x.ndim))
        return lax.select(jnp.broadcast_to(mask, x.shape), x, jnp.zeros_like(x))

    return move_bit_exact(select_entries, x, extra_args=[jnp.asarray(mask)])
