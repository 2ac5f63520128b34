"""Recognizes constants that are functions of position, such as `np.arange` and `np.tril`."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from ...device_kernels.attention.formulas import CAST
from ...graph.ir import Value
from ...jax_compat.tracing import is_tracer
from .axes import Dims
from .terms import BOOL, INDEX, Term, TermFactory

_MAX_RUNS = 3  # A window has masked diagonals on both sides.


class _Range(NamedTuple):
    start: int


class _Diagonals(NamedTuple):
    """Runs of equal diagonals, each as (minimum of row - column, value)."""

    runs: list[tuple[int, Any]]


class ConstantPatterns:
    """Analyzes each constant once, however many layers use it."""

    def __init__(self) -> None:
        self._get_pattern = functools.cache(_match_pattern)

    def build_term(self, value: Value, dims: Dims, terms: TermFactory) -> Term | None:
        dtype = value.type.dtype
        positions = [terms.make_position(dim) for dim, n in zip(dims, value.type.shape) if n > 1]
        match self._get_pattern(value):
            case _Range(start):
                shifted = terms.apply_function(
                    "add", positions[0], terms.make_literal(start, INDEX)
                )
                return terms.apply_function(CAST, shifted, dtype=dtype)
            case _Diagonals([(_, first), *others]):
                term = terms.make_literal(first, dtype)
                for min_offset, element in others:
                    offset = terms.apply_function("sub", *positions)
                    is_in_run = terms.apply_function(
                        "ge", offset, terms.make_literal(min_offset, INDEX), dtype=BOOL
                    )
                    term = terms.apply_function(
                        "select_n", is_in_run, term, terms.make_literal(element, dtype)
                    )
                return term
        return None


def _match_pattern(value: Value) -> _Range | _Diagonals | None:
    constant, tensor = value.constant, value.type
    is_unavailable = isinstance(constant, jax.Array) and (
        is_tracer(constant) or not constant.is_fully_addressable
    )
    if is_unavailable or not isinstance(tensor.dtype, np.dtype) or tensor.dtype.kind == "c":
        return None
    array = np.asarray(constant, tensor.dtype).squeeze()
    if array.ndim == 0:
        return _Diagonals([(0, array.item())])
    if array.ndim == 1 and array.dtype.kind in "iu" and abs(start := int(array[0])) < 2**30:
        return _Range(start) if np.array_equal(array, start + np.arange(len(array))) else None
    if array.ndim != 2:
        return None
    diagonals = np.concatenate([array[0, :0:-1], array[:, 0]])
    starts = [0, *np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1]
    if len(starts) > _MAX_RUNS or not np.array_equal(array[1:, 1:], array[:-1, :-1]):
        return None
    return _Diagonals([(int(i) + 1 - array.shape[1], diagonals[i].item()) for i in starts])
