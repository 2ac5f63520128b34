"""Index arithmetic that is safe for every integer type."""

from typing import Any

import numpy as np

from .._support.lazy import jnp
from ..layouts import Array


def to_signed(indices: Array) -> Array:
    """Converts to a signed dtype of at least 32 bits, so that an offset can be subtracted."""
    indices = jnp.asarray(indices)
    wide = np.dtype(np.int64 if indices.dtype.itemsize > 4 else np.int32)
    if indices.dtype.kind == "u" and indices.dtype.itemsize >= 4:
        indices = jnp.minimum(indices, np.iinfo(wide).max)
    return indices.astype(wide)


def clamp_indices(indices: Array, last: Any) -> Array:
    indices = to_signed(indices)
    return jnp.clip(indices, 0, np.asarray(last, indices.dtype))


def wrap_negative_indices(indices: Array, sizes: Any) -> Array:
    indices = to_signed(indices)
    return jnp.where(indices < 0, indices + np.asarray(sizes, indices.dtype), indices)


def take_with_mask(x: Array, positions: Array, dim: int) -> tuple[Array, Array]:
    """The elements of `x` at `positions` along `dim`, and a mask of the in-bounds positions."""
    in_bounds = (positions >= 0) & (positions < x.shape[dim])
    others = [d for d in range(x.ndim) if d != dim]
    return jnp.take(x, positions, dim, mode="clip"), jnp.expand_dims(in_bounds, others)
