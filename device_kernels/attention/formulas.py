"""The user's computation between attention's two matmuls, as data that runs on any score tile."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._support.lazy import jax, jnp, lax
from ...layouts import Array
from ..threefry import generate_bits

SCORES, QUERY, KEY, SIDE, LITERAL = "scores", "query", "key", "side", "literal"
RANDOM_BITS, CAST, BITCAST = "random_bits", "convert_element_type", "bitcast_convert_type"


class Instruction(NamedTuple):
    """A `jax.lax` function, or one of the names above, on the results of earlier instructions.

    `setting` is a side input's index, a literal's value, or the function's last argument.
    """

    name: str
    dtype: Any
    operands: tuple[int, ...] = ()
    setting: Any = None


Formula = tuple[Instruction, ...]  # The last instruction computes the result.


class FormulaInputs(NamedTuple):
    """A tile's inputs to a formula. `queries` and `keys` are global sequence positions."""

    scores: Array
    queries: Array
    keys: Array
    sides: Sequence[Array]


class Multiplier(NamedTuple):
    """Multiplies by `factor`, and returns zero where `gate` is false, even for NaN inputs."""

    factor: Formula | None = None
    gate: Formula | None = None

    def apply_to(self, x: Array, entries: FormulaInputs) -> Array:
        if self.factor:
            x = x * evaluate_formula(self.factor, entries).astype(x.dtype)
        return jnp.where(evaluate_formula(self.gate, entries), x, 0) if self.gate else x


class Band(NamedTuple):
    """The scores for which `min_offset <= query - key <= max_offset`."""

    min_offset: int
    max_offset: int

    @classmethod
    def make_full(cls, queries: int, keys: int) -> "Band":
        return cls(1 - keys, queries - 1)

    def count_scores(self, queries: int, keys: int) -> int:
        def count_triangle(side: int) -> int:
            return math.comb(max(side, 0) + 1, 2)

        def count_pairs_from(distance: int) -> int:
            """Counts the pairs with `query - key >= distance`, by inclusion and exclusion."""
            below = count_triangle(queries - distance) - count_triangle(-distance)
            return (
                below - count_triangle(queries - distance - keys) + count_triangle(-distance - keys)
            )

        return count_pairs_from(self.min_offset) - count_pairs_from(self.max_offset + 1)


class Scoring(NamedTuple):
    """The weights are `dropout` applied to the softmax of `logits`.

    The logits outside `band` are masked. If `is_certain`, their weights are zero for all inputs,
    and every query attends to some key. Otherwise that depends on the inputs: a query whose keys
    are all masked by a finite number attends to each of them.
    """

    logits: Formula
    band: Band
    is_certain: bool
    dropout: Multiplier = Multiplier()
    scale: float | None = None  # Set if the logits in the band are the scores times a constant.
    checks_tiles: bool = False  # Whether to skip fully masked tiles by a run-time check.

    @classmethod
    def from_scale(cls, scale: float, band: Band, dtype: Any) -> "Scoring":
        product = Instruction("mul", dtype, (0, 1))
        return cls(
            (Instruction(SCORES, dtype), *make_literal(scale, dtype), product), band, True
        )._replace(scale=scale)


def make_literal(value: float, dtype: Any) -> Formula:
    return (Instruction(LITERAL, dtype, setting=value),)


def evaluate_formula(formula: Formula, entries: FormulaInputs) -> Array:
    """Intermediates are broadcast only as needed, so a mask is not computed once per head."""
    results: list[Array] = []
    for instruction in formula:
        results.append(
            _run_instruction(instruction, [results[i] for i in instruction.operands], entries)
        )
    return results[-1]


def _run_instruction(
    instruction: Instruction, operands: list[Array], entries: FormulaInputs
) -> Array:
    name, dtype, _, setting = instruction
    if name in (SCORES, QUERY, KEY):
        return entries[(SCORES, QUERY, KEY).index(name)].astype(dtype)  # pyright: ignore
    if name == SIDE:
        return entries.sides[setting]
    if name == LITERAL:
        return jnp.asarray(np.asarray(setting, dtype))
    if name == RANDOM_BITS:
        key, *positions = operands
        return generate_bits(
            list(jnp.unstack(jax.random.key_data(key), axis=-1)), positions, setting, dtype
        )
    last = [dtype] if name in (CAST, BITCAST) else [] if setting is None else [setting]
    return getattr(lax, name)(*jnp.broadcast_arrays(*operands), *last)
