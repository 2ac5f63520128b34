"""Converts terms to the formulas that a kernel evaluates."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from ...device_kernels.attention.formulas import (
    CAST,
    KEY,
    QUERY,
    SIDE,
    Formula,
    Instruction,
    Multiplier,
)
from .axes import Dim
from .polynomials import Monomial, Polynomial
from .proofs import Weights
from .term_builder import UnprovenError
from .terms import INDICATOR, POSITION, Term, TermFactory


class FormulaBuilder:
    """Serves one op. `sides` collects the side inputs that its formulas use, in order."""

    def __init__(self, terms: TermFactory, queries: Dim, keys: Dim, wide: Any) -> None:
        self._terms, self._wide = terms, wide
        self._positions = {queries: QUERY, keys: KEY}
        self.sides: dict[Term, int] = {}

    def build_formula(self, term: Term) -> Formula:
        instructions: list[Instruction] = []

        @functools.cache
        def emit_term(term: Term) -> int:
            name, setting = term.name, term.setting
            if jax.dtypes.canonicalize_dtype(term.dtype, allow_extended_dtype=True) != term.dtype:
                raise UnprovenError("it uses 64-bit types, which are on only inside the function")
            if name == POSITION and (setting,) in self._positions:
                name, setting = self._positions[setting,], None
            elif name in (SIDE, POSITION):  # A head index is passed as a side input.
                name, setting = SIDE, self.sides.setdefault(term, len(self.sides))
            instructions.append(
                Instruction(name, term.dtype, (*map(emit_term, term.operands),), setting)
            )
            return len(instructions) - 1

        emit_term(term)
        return tuple(instructions)

    def build_logits(self, weights: Weights) -> Term:
        """The logits, with -inf for the keys that the softmax excludes."""
        logits, terms = weights.logits, self._terms
        if not weights.conditions:
            return logits
        masked = terms.make_literal(-np.inf, logits.dtype)
        return terms.apply_function(
            "select_n", self._build_conjunction(weights.conditions), masked, logits
        )

    def build_multiplier(self, polynomial: Polynomial) -> Multiplier:
        terms, common = self._terms, frozenset.intersection(*polynomial)
        gates = {pair for pair in common if pair[0].name == INDICATOR}
        products = [self._build_product(m - gates, float(c)) for m, c in polynomial.items()]
        factor = functools.reduce(
            functools.partial(terms.apply_function, "add"), _sort_terms(products)
        )
        return Multiplier(
            None if factor is terms.make_literal(1, self._wide) else self.build_formula(factor),
            self.build_formula(self._build_conjunction(x for x, _ in gates)) if gates else None,
        )

    def _build_product(self, monomial: Monomial, coefficient: float) -> Term:
        terms, powers = self._terms, dict(monomial)
        product = terms.make_literal(coefficient, self._wide)
        for atom in _sort_terms(powers):
            factor = self._build_conjunction([atom]) if atom.name == INDICATOR else atom
            for _ in range(abs(powers[atom])):
                name = "mul" if powers[atom] > 0 else "div"
                product = terms.apply_function(
                    name, product, terms.apply_function(CAST, factor, dtype=self._wide)
                )
        return product

    def _build_conjunction(self, conditions: Iterable[Term]) -> Term:
        apply = self._terms.apply_function
        tests = [
            x.operands[0] if x.setting else apply("bitwise_not", *x.operands)
            for x in _sort_terms(conditions)
        ]
        return functools.reduce(functools.partial(apply, "bitwise_and"), tests)


def _sort_terms(terms: Iterable[Term]) -> list[Term]:
    """Sets are unordered, but every layer and host must produce the same formula."""
    return sorted(terms, key=lambda term: term.creation_index)
