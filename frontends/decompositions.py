"""Decompositions: JAX code that is planned instead of an equivalent primitive."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..jax_compat.jaxprs import find_lowering_function, is_equinox_error_callback
from ..ops_info import PRIMITIVES

_REDUCTIONS = {
    "psum": lax.reduce_sum,
    "psum_invariant": lax.reduce_sum,
    "pmax": lax.reduce_max,
    "pmin": lax.reduce_min,
}


def find_decomposition(equation: Any) -> Callable[..., Any] | None:
    """Returns a function of the operands to plan instead of `equation`, or None."""
    name = equation.primitive.name
    if name == "pure_callback":
        return _scalarize_error_callback(equation)
    if name in _REDUCTIONS and all(isinstance(axis, int) for axis in equation.params["axes"]):
        # `jax.vmap` rewrites a collective over its own axis to one over positional axes.
        return lambda x: _REDUCTIONS[name](x, equation.params["axes"])
    if name not in PRIMITIVES and (function := find_lowering_function(equation.primitive)):
        return lambda *operands: function(*operands, **equation.params)
    return None


def _scalarize_error_callback(equation: Any) -> Callable[..., Any] | None:
    """Returns a version of an Equinox `error_if` callback that operates on scalars, or None.

    The callback's signature includes the checked arrays, which would have to be replicated. It
    runs only to raise an error, and never reads them.
    """
    results = [var.aval for var in equation.outvars]
    if not is_equinox_error_callback(equation) or not any(y.shape for y in results):
        return None

    def call_on_scalars(*operands: jax.Array) -> list[jax.Array]:
        first_elements = [x[(0,) * x.ndim] if x.size else jnp.zeros((), x.dtype) for x in operands]
        shapes = [jax.ShapeDtypeStruct((), y.dtype) for y in results]
        scalars = jax.pure_callback(equation.params["callback"], shapes, *first_elements)
        return [jnp.broadcast_to(scalar, y.shape) for scalar, y in zip(scalars, results)]

    return call_on_scalars
