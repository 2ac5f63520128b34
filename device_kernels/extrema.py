"""Helpers for the ops that compute a maximum or a minimum."""

from typing import Any

import numpy as np

from .._support.lazy import jnp


def get_extremum_identity(dtype: Any, largest: bool) -> np.ndarray:
    """The identity element of the maximum if `largest`, and otherwise of the minimum."""
    if dtype.kind == "b":
        return np.array(not largest)
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    if not is_integer and np.isinf(infinity := np.array(-np.inf if largest else np.inf, dtype)):
        return infinity
    limits = (jnp.iinfo if is_integer else jnp.finfo)(dtype)
    return np.array(limits.min if largest else limits.max, dtype)


def check_extremum_support(dtype: Any) -> str | None:
    """The reason why a max or min all-reduce does not support `dtype`, if any."""
    return "complex numbers cannot be all-reduced" if dtype.kind == "c" else None
