"""Proves that a ragged matmul's group sizes are the counts of a sort's keys.

The sizes must be an affine function of a sum with one term per key, which depends only on that key.
They are then correct for all keys if they are correct for no keys and for each single key.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from ...layouts import Array
from ...ops_info.families.math.elementwise import Elementwise
from ...ops_info.families.movement.shapes import Broadcast, Reshape
from ...ops_info.structural import Identity
from .bounds import Bounds
from .formulas import Formula, apply_formula, evaluate_claim, evaluate_formula

_AFFINE = """
    add broadcast_in_dim concatenate convert_element_type copy cumsum name pad reduce_sum reshape
    slice split squeeze stop_gradient sub
""".split()
# These ops have breakpoints only near zero and at the limits of the dtype.
_PIECEWISE = "add and clamp eq ge gt le lt max min ne not or select_n sub".split()
_MAX_TESTED_KEYS = 2**14  # The most keys that are tested individually.


class _NotCountedError(Exception):
    pass


def is_view(op: object) -> bool:
    """Whether `op` preserves the order of the elements."""
    if isinstance(op, Broadcast):
        return op.inputs[0].size == op.outputs[0].size
    return op.keeps_order if isinstance(op, Reshape) else isinstance(op, Identity)


@functools.lru_cache(maxsize=64)
def are_key_counts(sizes: Formula, rows: int, keys: Bounds) -> bool:
    """A negative key must count for the first group, and one past the last group for none."""
    try:
        test_keys = _list_test_keys(sizes, keys)
        expected = np.maximum(test_keys, 0)[:, None] == np.arange(sizes.type.size)

        def check_counts() -> Array:
            actual = _CountEvaluator(test_keys, rows).evaluate_counts(sizes)
            return (actual[:-1] == expected).all() & (actual[-1] == 0).all()

        return evaluate_claim(check_counts)
    except _NotCountedError:
        return False


def _collect_subformulas(formula: Formula) -> set[Formula]:
    visited, pending = set(), [formula]
    while pending:
        if (part := pending.pop()) not in visited:
            visited.add(part)
            pending += part.operands
    return visited


def _list_test_keys(sizes: Formula, keys: Bounds) -> np.ndarray:
    minimum, maximum = keys
    if maximum - minimum < _MAX_TESTED_KEYS:
        return np.arange(minimum, maximum + 1)
    parts, radius = _collect_subformulas(sizes), 2
    for part in parts:
        if part.constant is not None:
            radius += int(np.abs(np.asarray(part.constant, float)).max(initial=0))
        elif part.op and part.op.name == "iota":
            radius += part.type.size
        elif isinstance(part.op, Elementwise) and not _is_piecewise(part):
            raise _NotCountedError
    if (radius := radius + 2 * sizes.type.size) > _MAX_TESTED_KEYS:
        raise _NotCountedError
    ranges = [
        range(minimum, minimum + radius),
        range(-radius, radius),
        range(maximum - radius, maximum + 1),
    ]
    return np.array([key for key_range in ranges for key in key_range if minimum <= key <= maximum])


def _is_piecewise(part: Formula) -> bool:
    assert part.op
    before, after = part.operands[0].type.dtype, part.type.dtype
    if part.op.name == "convert_element_type":
        return np.can_cast(before, after) or part.is_constant
    is_scaled = part.op.name in ("add", "sub") and not any(x.is_constant for x in part.operands)
    is_bitwise = part.op.name in ("and", "or", "not") and after.kind != "b"
    is_of_counts = any(
        x.op and x.op.name in ("scatter-add", "reduce_sum") for x in _collect_subformulas(part)
    )
    return is_of_counts or (part.op.name in _PIECEWISE and not is_scaled and not is_bitwise)


class _CountEvaluator:
    """Evaluates a formula for each of `keys` alone, and then for no key at all."""

    def __init__(self, keys: np.ndarray, rows: int) -> None:
        self._keys, self._rows = keys, rows
        self.evaluate_counts, self._evaluate_per_key = (
            functools.cache(self._compute_counts),
            functools.cache(self._compute_per_key),
        )

    def _compute_counts(self, formula: Formula) -> Array:
        dtype, name = formula.type.dtype, formula.op and formula.op.name
        if formula.is_constant:
            return jnp.broadcast_to(
                evaluate_formula(formula), (len(self._keys) + 1, *formula.type.shape)
            )
        is_float = jnp.issubdtype(dtype, jnp.floating)
        if dtype.kind == "b" or self._rows > (
            2 ** jnp.finfo(dtype).nmant if is_float else jnp.iinfo(dtype).max
        ):
            raise _NotCountedError
        if name == "scatter-add":
            return self._evaluate_scatter(formula)
        if (terms := self._evaluate_summands(formula)) is not None:
            return jnp.pad(terms.astype(dtype), [(0, 1), (0, 0)])
        if name not in _AFFINE:
            raise _NotCountedError
        return jax.vmap(functools.partial(apply_formula, formula))(
            *map(self.evaluate_counts, formula.operands)
        )

    def _evaluate_scatter(self, formula: Formula) -> Array:
        table, indices, updates = formula.operands
        if not table.is_constant or table.type.rank != 1 or indices.type.size != self._rows:
            raise _NotCountedError
        assert formula.op
        if formula.op.params["dimension_numbers"].update_window_dims:
            raise _NotCountedError
        start, shape = evaluate_formula(table), (len(self._keys), *[1] * updates.type.rank)
        index_array, added = (
            jnp.broadcast_to(self._evaluate_per_key(x), (shape[0], 1)) for x in (indices, updates)
        )
        index_array, added = index_array.reshape(*shape, 1), added.reshape(shape)
        return jnp.vstack(
            [jax.vmap(functools.partial(apply_formula, formula, start))(index_array, added), start]
        )

    def _evaluate_summands(self, formula: Formula) -> Array | None:
        """The summands, if `formula` sums one row per key, as of a one-hot matrix."""
        if formula.type.rank != 1:
            return None
        terms, width = formula, formula.type.size
        while terms.op and terms.op.name == "reduce_sum":
            if terms.operands[0].type.rank - 1 in terms.op.params["axes"]:
                return None
            terms = terms.operands[0]
        if terms is formula or terms.type.size != self._rows * width:
            return None
        return jnp.broadcast_to(self._evaluate_per_key(terms), (len(self._keys), width))

    def _compute_per_key(self, formula: Formula) -> Array:
        """A matrix with one row of results per key. Either dimension may have size 1."""
        op, tensor = formula.op, formula.type
        if formula.is_constant:
            while isinstance(formula.op, Broadcast) and formula.operands[0].type.size == 1:
                formula = formula.operands[0]
            if (
                formula.type.size != (1, *formula.type.shape)[-1]
                or formula.type.size == self._rows > 1
            ):
                raise _NotCountedError
            return jnp.reshape(evaluate_formula(formula), (1, -1))
        if tensor.size != self._rows and tensor.size != self._rows * tensor.shape[-1]:
            raise _NotCountedError
        if not op:
            return jnp.asarray(self._keys.astype(tensor.dtype))[:, None]
        source = formula.operands[0].type
        is_widened = (
            isinstance(op, Broadcast)
            and source.size == np.prod(tensor.shape[:-1])
            and all(
                dim < tensor.rank - 1 or n == 1
                for dim, n in zip(op.params["broadcast_dimensions"], source.shape)
            )
        )
        if is_view(op) or is_widened:
            return self._evaluate_per_key(formula.operands[0])
        rank = tensor.rank - (tensor.size > self._rows)
        is_aligned = all(
            x.is_constant or x.type.shape[:rank] == tensor.shape[:rank] for x in formula.operands
        )
        if not isinstance(op, Elementwise) or not is_aligned:
            raise _NotCountedError
        operands = jnp.broadcast_arrays(*map(self._evaluate_per_key, formula.operands))
        if operands[0].shape[1] not in (1, tensor.size // self._rows):
            raise _NotCountedError
        return apply_formula(formula, *operands)
