"""Determines which diagonals of the scores a formula masks, by abstract interpretation.

Only differences of positions are tracked, so the time is linear in the sequence length.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...device_kernels.attention.formulas import (
    CAST,
    KEY,
    LITERAL,
    QUERY,
    SCORES,
    Band,
    Formula,
    Instruction,
    Multiplier,
    Scoring,
    make_literal,
)

_EXACT, _MODERATE, _ANY = 0, 1, 2
# At this multiple of 1 / epsilon, rounding error exceeds a softmax's useful range. No meaningful
# logit is that large, so such an offset is a mask.
_MASK_THRESHOLD = 32
_MODERATE_FACTOR = 1e3  # Far above any soft cap, and far below any mask.
_EXACT_POSITIONS = 2**23  # Even in float32.
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
}
_CONSTANT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "bitwise_not": np.logical_not,
    "max": np.maximum,
    "min": np.minimum,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
}
_MONOTONIC = {"add", "clamp", "logistic", "max", "min", "mul", "neg", "sub", "tanh"}


class _AffineForm(NamedTuple):
    """Per diagonal: `offset + scale * score + key_slope * key position`, plus an unknown term.

    `uncertainty` says whether that term is zero, about as large as a score, or unbounded.
    """

    offset: Any = 0.0
    scale: Any = 0.0
    key_slope: Any = 0.0
    uncertainty: Any = _EXACT

    @property
    def is_constant(self) -> Any:
        return (
            np.equal(self.scale, 0)
            & np.equal(self.key_slope, 0)
            & np.equal(self.uncertainty, _EXACT)
        )


_UNKNOWN = _AffineForm(uncertainty=_ANY)


@functools.lru_cache(maxsize=256)
def analyze_scoring(
    logits: Formula, dropout: Multiplier, lengths: tuple[int, int], wide: Any, may_mask: bool
) -> Scoring:
    """`may_mask` is whether `logits` depend on the key other than through the scores."""
    (queries, keys), line = lengths, _evaluate_formula(logits, lengths)
    offset, scale, _, uncertainty = np.broadcast_arrays(*map(np.atleast_1d, line))
    threshold = _MASK_THRESHOLD / max(
        float(jnp.finfo(x.dtype).eps) for x in _list_score_floats(logits)
    )
    (unmasked,) = np.nonzero(~(offset <= -threshold))
    is_masked = 0 < unmasked.size < offset.size
    first, last = (int(unmasked[0]), int(unmasked[-1])) if is_masked else (0, queries + keys - 2)
    band, inside = Band(first + 1 - keys, last + 1 - keys), slice(first, last + 1)
    has_key_per_query = band.min_offset <= 0 and band.max_offset >= queries - keys
    is_bounded = bool(np.all(abs(offset[inside]) < threshold / 4) and not np.any(line.key_slope))
    if not (has_key_per_query and is_bounded and uncertainty.max() < _ANY):
        return Scoring(
            logits, band, False, dropout, checks_tiles=may_mask and _is_monotonic(logits)
        )
    result = Scoring(logits, band, True)
    if (
        not (offset[inside].any() or uncertainty[inside].any() or np.ptp(scale[inside]))
        and scale[first] > 0
    ):
        result = Scoring.from_scale(float(scale[first]), band, wide)
    dropout = simplify_multiplier(dropout, result, lengths, wide)
    return result._replace(
        dropout=Multiplier() if dropout == Multiplier(make_literal(1, wide)) else dropout
    )


@functools.lru_cache(maxsize=256)
def simplify_multiplier(
    multiplier: Multiplier, scoring: Scoring, lengths: tuple[int, int], wide: Any
) -> Multiplier:
    """Drops the parts of `multiplier` that repeat the mask, where the weights are zero anyway."""
    if not scoring.is_certain:
        return multiplier
    (lowest, highest), keys = scoring.band, lengths[1]

    def evaluate_constant(formula: Formula | None) -> float | None:
        line = _evaluate_formula(formula, lengths) if formula else _AffineForm(1.0)
        values = np.atleast_1d(np.where(line.is_constant, line.offset, np.nan))
        if values.size > 1:  # A single value applies to all diagonals.
            values = values[lowest + keys - 1 : highest + keys]
        return float(values[0]) if np.all(values == values[0]) else None

    factor, gate = map(evaluate_constant, multiplier)
    if factor and scoring.scale and math.isclose(factor, scoring.scale, rel_tol=1e-6):
        factor = scoring.scale
    return Multiplier(
        multiplier.factor if factor is None else make_literal(factor, wide),
        None if gate else multiplier.gate,
    )


def _find_score_dependence(formula: Formula) -> list[bool]:
    result: list[bool] = []
    for instruction in formula:
        result.append(instruction.name == SCORES or any(result[i] for i in instruction.operands))
    return result


def _list_score_floats(formula: Formula) -> list[Instruction]:
    pairs = zip(formula, _find_score_dependence(formula))
    return [x for x, on_scores in pairs if on_scores and _is_float(x.dtype)]


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _is_monotonic(formula: Formula) -> bool:
    """Whether `formula` is monotonic in the score, for any values of its other inputs."""
    on_scores = _find_score_dependence(formula)
    for name, dtype, operands, _ in formula:
        varying = [position for position, i in enumerate(operands) if on_scores[i]]
        is_unary_monotonic = len(varying) == 1 and (name in _MONOTONIC or name == CAST)
        is_select = name == "select_n" and 0 not in varying
        if varying and not (
            _is_float(dtype)
            and (is_unary_monotonic or is_select or (name, varying) == ("div", [0]))
        ):
            return False
    return True


def _evaluate_formula(formula: Formula, lengths: tuple[int, int]) -> _AffineForm:
    """Diagonals run from the first query and last key to the last query and first key."""
    # Inexact positions are unknown in any case, so no array of that length is allocated.
    is_exact = max(lengths) <= _EXACT_POSITIONS
    leaves = {
        SCORES: _AffineForm(scale=1.0),
        QUERY: _AffineForm(np.arange(1.0 - lengths[1], lengths[0]), key_slope=1.0)
        if is_exact
        else _UNKNOWN,
        KEY: _AffineForm(key_slope=1.0),
    }
    lines: list[_AffineForm] = []
    with np.errstate(all="ignore"):
        for x in formula:
            line = leaves.get(x.name) or _apply_instruction(x, [lines[i] for i in x.operands])
            lines.append(_round_to_dtype(line, x.dtype))
    return lines[-1]


def _round_to_dtype(line: _AffineForm, dtype: Any) -> _AffineForm:
    """Rounds `line` to `dtype`. Positions are tracked only if `dtype` holds them exactly."""
    if not isinstance(dtype, np.dtype) or dtype.kind == "c":
        return _UNKNOWN
    offset = np.asarray(line.offset).astype(dtype).astype(float)
    if np.any(line.key_slope):
        is_integral = (
            np.array_equal(offset, np.rint(line.offset)) and abs(offset).max() < _EXACT_POSITIONS
        )
        is_integral &= np.array_equal(offset, line.offset) and not np.any(line.scale)
        return line if is_integral and dtype.kind in "if" and dtype.itemsize >= 4 else _UNKNOWN
    if not _is_float(dtype):
        return _AffineForm(
            offset, uncertainty=np.where(line.is_constant & (offset == line.offset), _EXACT, _ANY)
        )
    return line._replace(offset=offset) if dtype.itemsize > 1 else _UNKNOWN


def _apply_instruction(instruction: Instruction, operands: list[_AffineForm]) -> _AffineForm:
    name, is_bool = instruction.name, instruction.dtype == bool
    match name, operands:
        case "neg", [a]:
            return _scale_form(a, -1)
        case "add", [a, b]:
            return _AffineForm(*map(np.add, a, b))._replace(
                uncertainty=np.maximum(a.uncertainty, b.uncertainty)
            )
        case "sub", [a, b]:
            return _apply_instruction(instruction._replace(name="add"), [a, _scale_form(b, -1)])
        case "mul", [a, b] if _is_factor(b, a):
            return _scale_form(a, b.offset)
        case "mul", [b, a] if _is_factor(b, a):
            return _scale_form(a, b.offset)
        case "div", [a, b] if _is_factor(b, a) and _is_float(instruction.dtype):
            return _scale_form(a, np.divide(1, b.offset))
        case "tanh", [a]:
            return _AffineForm(uncertainty=np.maximum(a.uncertainty, _MODERATE))
        case "select_n", [predicate, a, b]:
            either = _AffineForm(np.maximum(a.offset, b.offset), uncertainty=_ANY)
            chosen = (np.where(predicate.offset, y, x) for x, y in zip(a, b))
            return _AffineForm(
                *(np.where(predicate.is_constant, x, y) for x, y in zip(chosen, either))
            )
        case "bitwise_and" | "bitwise_or", [a, b] if is_bool:
            decisive = name == "bitwise_or"
            is_decided = (a.is_constant & (a.offset == decisive)) | (
                b.is_constant & (b.offset == decisive)
            )
            is_exact = is_decided | (a.is_constant & b.is_constant)
            return _AffineForm(is_decided == decisive, uncertainty=np.where(is_exact, _EXACT, _ANY))
        case _, [a, b] if name in _COMPARISONS:
            is_exact = _apply_instruction(instruction._replace(name="sub"), operands).is_constant
            is_exact &= np.equal(a.scale, 0)
            return _AffineForm(
                _COMPARISONS[name](a.offset, b.offset), uncertainty=np.where(is_exact, _EXACT, _ANY)
            )
    if name == LITERAL:
        return _AffineForm(float(instruction.setting))
    if name == CAST:
        return operands[0]
    if name in _CONSTANT_FUNCTIONS and (is_bool or name != "bitwise_not"):
        is_exact = functools.reduce(np.logical_and, [x.is_constant for x in operands])
        result = _CONSTANT_FUNCTIONS[name](*(x.offset for x in operands))
        return _AffineForm(
            np.where(is_exact, result, 0), uncertainty=np.where(is_exact, _EXACT, _ANY)
        )
    return _UNKNOWN


def _is_factor(number: _AffineForm, other: _AffineForm) -> bool:
    """A multiple of a position might not be exact."""
    return bool(np.all(number.is_constant)) and not np.any(other.key_slope)


def _scale_form(line: _AffineForm, factor: Any) -> _AffineForm:
    """A 0/1 mask may be scaled by a huge `factor`, but a moderate term becomes unbounded."""
    scale = np.where(np.equal(line.scale, 0), 0, line.scale * factor)
    is_unbounded = np.equal(line.uncertainty, _MODERATE) & ~(np.abs(factor) < _MODERATE_FACTOR)
    key_slope = line.key_slope * factor if np.any(line.key_slope) else 0.0
    return _AffineForm(
        line.offset * factor, scale, key_slope, np.where(is_unbounded, _ANY, line.uncertainty)
    )
