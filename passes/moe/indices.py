"""Recognizes gathers and scatters of entire rows, and their constant index patterns."""

import functools
import math

import jax.numpy as jnp
import numpy as np

from ...layouts import Array, Shape
from ...ops_info import OpInfo
from ...ops_info.families.indexing.gather import GatherDims
from .formulas import Formula, evaluate_claim, evaluate_formula


def get_indexed_shape(op: OpInfo) -> Shape | None:
    """The table's indexed leading dimensions, if each index selects an entire trailing slice."""
    if op.name not in ("gather", "scatter", "scatter-add"):
        return None
    dims, (table, indices, *_) = GatherDims(*op.params["dimension_numbers"]), op.inputs
    rows = op.outputs[0] if op.name == "gather" else op.inputs[2]
    leading, lookups = tuple(range(indices.shape[-1])), indices.rank - 1
    is_plain = (
        dims == (tuple(range(lookups, rows.rank)), leading, leading, (), ())
        and rows.shape[lookups:] == table.shape[len(leading) :]
    )
    return table.shape[: len(leading)] if is_plain and leading and table.size else None


@functools.lru_cache(maxsize=64)
def count_repeats(indices: Formula, shape: Shape) -> int | None:
    """How often `indices` repeat each element of `shape`, if in order: 0, 0, 1, 1, ..."""
    rows = indices.type.size // len(shape)
    repeats, rest = divmod(rows, math.prod(shape))

    def check_indices() -> Array:
        expected = jnp.unravel_index(jnp.arange(rows, dtype=np.int32) // repeats, shape)
        return (jnp.reshape(evaluate_formula(indices), (rows, -1)) == jnp.stack(expected, -1)).all()

    return repeats if repeats and not rest and evaluate_claim(check_indices) else None
