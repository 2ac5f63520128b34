"""Symbolic expressions for one element of a tensor. Equal expressions are interned."""

import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...device_kernels.attention.formulas import CAST, LITERAL, SCORES
from .axes import Axis

# Term names beyond a formula's. VECTOR is an element of the queries, keys, values or cotangent.
POSITION, VECTOR, SUM, MAX = "position", "vector", "reduce_sum", "reduce_max"
# Only in normal forms: the sum of a monomial, and 1 or 0 as a condition holds or fails.
TOTAL, INDICATOR = "total", "holds"
BOOL, INDEX = np.dtype(bool), np.dtype(np.int32)


@dataclass(eq=False, slots=True)
class Term:
    """Varies along `axes`. `is_local` means that a tile can compute it from its own scores.

    That excludes reductions, vectors and the softmax's exponential.
    """

    name: str
    dtype: Any
    operands: tuple["Term", ...]
    setting: Any
    axes: frozenset[Axis]
    depends_on_scores: bool
    is_local: bool
    creation_index: int = field(default_factory=itertools.count().__next__)  # Creation order.


class TermFactory:
    def __init__(self) -> None:
        self.make_leaf = functools.cache(self._create_leaf)
        self.make_call = functools.cache(self._create_call)
        self.make_reduction = functools.cache(self._create_reduction)

    def _create_leaf(self, name: str, dtype: Any, setting: Hashable, axes: frozenset[Axis]) -> Term:
        return Term(name, dtype, (), setting, axes, name == SCORES, name not in (VECTOR, TOTAL))

    def _create_call(self, name: str, dtype: Any, operands: tuple[Term, ...], setting: Any) -> Term:
        if name == CAST and operands[0].dtype == dtype:
            return operands[0]
        if name == CAST and operands[0].name == LITERAL:
            with np.errstate(all="ignore"):
                return self.make_literal(
                    np.asarray(operands[0].setting).astype(dtype).item(), dtype
                )
        on_scores = any(x.depends_on_scores for x in operands)
        is_local = all(x.is_local for x in operands) and not (name == "exp" and on_scores)
        axes = frozenset().union(*[x.axes for x in operands])
        return Term(name, dtype, operands, setting, axes, on_scores, is_local)

    def _create_reduction(self, name: str, operand: Term, axes: frozenset[Axis]) -> Term:
        if not axes:
            return operand
        remaining_axes = operand.axes - axes
        return Term(
            name, operand.dtype, (operand,), axes, remaining_axes, operand.depends_on_scores, False
        )

    def apply_function(
        self, name: str, *operands: Term, dtype: Any = None, setting: Any = None
    ) -> Term:
        """By default the result has the last operand's type."""
        return self.make_call(
            name, operands[-1].dtype if dtype is None else dtype, operands, setting
        )

    def make_literal(self, value: float, dtype: Any) -> Term:
        return self.make_leaf(LITERAL, dtype, value, frozenset())

    def make_position(self, axes: tuple[Axis, ...]) -> Term:
        """The index along a dimension that consists of `axes`."""
        if not axes:
            return self.make_literal(0, INDEX)
        last = self.make_leaf(POSITION, INDEX, axes[-1], frozenset(axes[-1:]))
        if len(axes) == 1:
            return last
        outer = self.apply_function(
            "mul", self.make_position(axes[:-1]), self.make_literal(axes[-1].size, INDEX)
        )
        return self.apply_function("add", outer, last)
