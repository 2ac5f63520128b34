"""Random arguments for a model that provides only their shapes."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Optax and Flax state that is the operand of a square root, and must be non-negative.
_NON_NEGATIVE_STATE = re.compile(r"\.(nu|v|v_row|v_col|e_g|e_x|sum_of_squares)\b|\bvar(iance)?\b")


def fill_shapes(args: Any) -> Any:
    """Replaces each shape in `args` by seeded values: small floats, or integers that are 0 or 1."""
    rng = np.random.default_rng(0)

    def fill_leaf(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.split(jax.random.key(0), leaf.shape)
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            values = 0.1 * rng.standard_normal(leaf.shape)
            is_square = _NON_NEGATIVE_STATE.search(jax.tree_util.keystr(path))
            return np.asarray(values**2 if is_square else values, leaf.dtype)
        return np.asarray(rng.integers(2, size=leaf.shape), leaf.dtype)

    return jax.tree.map_with_path(fill_leaf, args)
