"""A normal form for terms: sums of products of atoms, with exact coefficients.

Terms with the same normal form are equal up to rounding. The maximum that is subtracted before an
exponential cancels, and so does the gradient through it.
"""

import functools
import math
from collections.abc import Iterable
from fractions import Fraction

import jax.numpy as jnp

from ...device_kernels.attention.formulas import CAST, LITERAL
from .axes import Axis
from .terms import BOOL, INDICATOR, SUM, TOTAL, Term, TermFactory

Monomial = frozenset[tuple[Term, int]]  # Atoms, and their powers.
Polynomial = dict[Monomial, Fraction]
ONE: Monomial = frozenset()
# No softmax needs this many, and multiplying longer sums would be slow.
_MAX_MONOMIALS = 32


def from_atom(term: Term, power: int = 1) -> Polynomial:
    return {frozenset([(term, power)]): Fraction(1)}


def add_polynomials(*polynomials: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for polynomial in polynomials:
        for monomial, coefficient in polynomial.items():
            total[monomial] = total[monomial] + coefficient if monomial in total else coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def negate_polynomial(polynomial: Polynomial) -> Polynomial:
    return {monomial: -coefficient for monomial, coefficient in polynomial.items()}


def multiply_polynomials(*polynomials: Polynomial) -> Polynomial:
    def multiply_pair(a: Polynomial, b: Polynomial) -> Polynomial:
        return add_polynomials(
            *({_multiply_monomials(m, n): x * y} for m, x in a.items() for n, y in b.items())
        )

    return functools.reduce(multiply_pair, polynomials)


def _multiply_monomials(a: Monomial, b: Monomial) -> Monomial:
    powers = dict(a)
    for term, power in b:
        powers[term] = 1 if term.name == INDICATOR else powers.get(term, 0) + power
    return frozenset([pair for pair in powers.items() if pair[1]])


def invert_monomial(polynomial: Polynomial) -> Polynomial:
    """Inverts a single monomial, omitting its conditions, which have no inverse."""
    ((monomial, coefficient),) = polynomial.items()
    return {frozenset([(x, -n) for x, n in monomial if x.name != INDICATOR]): 1 / coefficient}


def collect_atoms(polynomial: Polynomial) -> set[Term]:
    return {term for monomial in polynomial for term, _ in monomial}


def from_monomial(monomial: Iterable[tuple[Term, int]]) -> Polynomial:
    return {frozenset(monomial): Fraction(1)}


def is_rounding_dtype(dtype: object) -> bool:
    """Whether a cast to `dtype` only rounds. A cast to eight bits or fewer quantizes."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize >= 2  # pyright: ignore


class NormalForms:
    """Local terms are atoms, however they are built: tiles compute them as written."""

    def __init__(self, terms: TermFactory) -> None:
        self._terms = terms
        self.normalize_term = functools.cache(self._expand_term)

    def _expand_term(self, term: Term) -> Polynomial:
        name, operands = term.name, term.operands
        if name == LITERAL and math.isfinite(term.setting):
            return {ONE: Fraction(term.setting)} if term.setting else {}
        if name == CAST and is_rounding_dtype(term.dtype) and is_rounding_dtype(operands[0].dtype):
            rounds_an_input = term.is_local and term.dtype.itemsize <= operands[0].dtype.itemsize
            return from_atom(term) if rounds_an_input else self.normalize_term(operands[0])
        if term.is_local or not is_rounding_dtype(term.dtype):
            return from_atom(term)
        if name == "exp":
            return self._expand_exponential(operands[0])
        if name == "select_n" and operands[0].dtype == BOOL:
            cases = [
                multiply_polynomials(
                    self._build_indicator(operands[0], bool(i)),
                    self.normalize_term(operands[1 + i]),
                )
                for i in (0, 1)
            ]
            return add_polynomials(*cases)
        result = self._expand_arithmetic(term, [*map(self.normalize_term, operands)])
        return from_atom(term) if result is None or len(result) > _MAX_MONOMIALS else result

    def _expand_arithmetic(self, term: Term, operands: list[Polynomial]) -> Polynomial | None:
        match term.name, operands:
            case "add", [a, b]:
                return add_polynomials(a, b)
            case "sub", [a, b]:
                return add_polynomials(a, negate_polynomial(b))
            case "neg", [a]:
                return negate_polynomial(a)
            case "mul", [a, b]:
                return multiply_polynomials(a, b)
            case "square", [a]:
                return multiply_polynomials(a, a)
            case "div", [a, b] if _is_invertible(b):
                return multiply_polynomials(a, invert_monomial(b))
            case "integer_pow", [a] if _is_invertible(a) and 0 < abs(term.setting) <= 2:
                return multiply_polynomials(
                    *[a if term.setting > 0 else invert_monomial(a)] * abs(term.setting)
                )
            case "abs", [a] if _is_never_negative(a):
                return a
            case name, [a] if name == SUM:
                return self.sum_polynomial(a, term.setting)
        return None

    def _build_indicator(self, condition: Term, expected: bool) -> Polynomial:
        if condition.name == "ge" and not condition.is_local:  # From the gradient of `abs`.
            left, right = map(self.normalize_term, condition.operands)
            if not right and _is_never_negative(left):
                return from_monomial(()) if expected else {}
        return from_atom(self._terms.apply_function(INDICATOR, condition, setting=expected))

    def _expand_exponential(self, power: Term) -> Polynomial:
        """Applies exp(a + b) = exp(a) exp(b) and exp(log(a)) = a."""
        name, operands = power.name, power.operands
        if not power.is_local:
            if (
                name == CAST
                and is_rounding_dtype(power.dtype)
                and is_rounding_dtype(operands[0].dtype)
            ):
                return self._expand_exponential(operands[0])
            if name in ("add", "sub", "neg"):
                *first, last = map(self._expand_exponential, operands)
                return multiply_polynomials(
                    *first, last if name == "add" else invert_monomial(last)
                )
            if name == "log" and _is_invertible(self.normalize_term(operands[0])):
                return self.normalize_term(operands[0])
        return from_atom(self._terms.apply_function("exp", power))

    def sum_polynomial(self, polynomial: Polynomial, axes: frozenset[Axis]) -> Polynomial:
        """Factors invariants out of the sum over `axes`, and moves feature sums innermost."""
        parts = []
        for monomial, coefficient in polynomial.items():
            inside = frozenset([pair for pair in monomial if pair[0].axes & axes])
            parts.append(
                multiply_polynomials(
                    {monomial - inside: coefficient}, self._sum_monomial(inside, axes)
                )
            )
        return add_polynomials(*parts)

    def _sum_monomial(self, monomial: Monomial, axes: frozenset[Axis]) -> Polynomial:
        varying = frozenset().union(*[term.axes for term, _ in monomial])
        if all(axis.is_feature for axis in axes):
            for term, power in monomial:
                if term.name == TOTAL and power == 1 and not term.setting[0] & varying:
                    outer, inner = term.setting
                    expanded = multiply_polynomials(
                        from_monomial(inner), from_monomial(monomial - {(term, 1)})
                    )
                    return self.sum_polynomial(self.sum_polynomial(expanded, axes), outer)
        return from_atom(self._terms.make_leaf(TOTAL, None, (axes, monomial), varying - axes))


def _is_invertible(polynomial: Polynomial) -> bool:
    return len(polynomial) == 1 and all(
        term.name != INDICATOR for term in collect_atoms(polynomial)
    )


def _is_never_negative(polynomial: Polynomial) -> bool:
    return all(x > 0 for x in polynomial.values()) and all(
        _is_never_negative(from_monomial(term.setting[1]))
        if term.name == TOTAL
        else term.name in ("exp", INDICATOR)
        for term in collect_atoms(polynomial)
    )
