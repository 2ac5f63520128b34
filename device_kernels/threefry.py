"""The hash behind JAX's random numbers, in ops that a compiler fuses into one loop.

On a CPU, JAX's own primitive is a `while` loop that holds several arrays of the result's size.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._support.lazy import jax, jnp
from ..layouts import Array, Shape

FLOPS_PER_DRAW = 100
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def hash_threefry(key: list[Array], first: Array, second: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds. The key's two words and the counter's are uint32."""
    words = [*key, key[0] ^ key[1] ^ _PARITY]
    first, second = first + words[0], second + words[1]
    for block in range(1, 6):
        for bits in _ROTATIONS[(block - 1) % 2]:
            first = first + second
            second = first ^ (second << bits | second >> (32 - bits))
        first = first + words[block % 3]
        second = second + words[(block + 1) % 3] + np.uint32(block)
    return first, second


def hash_positions(
    key: list[Array], positions: Sequence[Array], shape: Shape
) -> tuple[Array, Array]:
    """The words of the keys at the uint32 `positions` of `jax.random.split(key, shape)`."""
    high = low = jnp.zeros(jnp.broadcast_shapes(*(x.shape for x in (*key, *positions))), "uint32")
    for dim, position in enumerate(positions):  # A 64-bit position, in two words.
        stride_high, stride_low = map(np.uint32, divmod(math.prod(shape[dim + 1 :]), 2**32))
        term = position * stride_low
        low = low + term
        if math.prod(shape) >= 2**32:
            high += position * stride_high + multiply_high(position, stride_low) + (low < term)
    return jax.jit(hash_threefry)(key, high, low)


def generate_bits(key: list[Array], positions: Sequence[Array], shape: Shape, dtype: Any) -> Array:
    """The elements of `jax.random.bits(key, shape, dtype)` at the uint32 `positions`."""
    first, second = hash_positions(key, positions, shape)
    if np.dtype(dtype).itemsize == 8:
        return first.astype(dtype) << 32 | second.astype(dtype)
    return (first ^ second).astype(dtype)


def multiply_high(x: Array, factor: np.uint32) -> Array:
    """The upper half of a product of uint32s. JAX 0.11.2 fails on `lax.mulhi` in a shard_map."""
    (x_high, x_low), (high, low) = ((n >> 16, n & 0xFFFF) for n in (x, factor))
    middle = x_high * low + (x_low * low >> 16)
    return x_high * high + (middle >> 16) + ((middle & 0xFFFF) + x_low * high >> 16)
