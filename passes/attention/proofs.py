"""Decides whether a term is the attention output, or one of its gradients.

With logits X, the softmax is P = exp(X) / sum(exp(X)), the weights are W = M P for some multiplier
M such as dropout, and the output is sum(W v). Given its cotangent c, and dW = c . v, the logits'
gradient is dX = P (M dW - sum(W dW)). Every gradient except the values' is a sum of multiples of
dX.
"""

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from ...device_kernels.attention.blockwise import Operand
from .axes import Axis
from .polynomials import (
    Monomial,
    NormalForms,
    Polynomial,
    add_polynomials,
    collect_atoms,
    from_atom,
    from_monomial,
    invert_monomial,
    multiply_polynomials,
    negate_polynomial,
)
from .terms import INDICATOR, SUM, TOTAL, VECTOR, Term


class Weights(NamedTuple):
    denominator: Term  # The sum of the exponential, under some conditions.
    multiplier: tuple[Monomial, Fraction]

    @property
    def logits(self) -> Term:
        return next(x for x, _ in self.denominator.setting[1] if x.name == "exp").operands[0]

    @property
    def conditions(self) -> list[Term]:
        return [x for x, _ in self.denominator.setting[1] if x.name == INDICATOR]

    @property
    def dropout(self) -> Polynomial:
        return dict([self.multiplier])


class Result(NamedTuple):
    """The output if `operand` is None, or else its gradient. For dV, `values` is None."""

    operand: Operand | None
    weights: Weights
    values: Term | None
    cotangent: Term | None = None
    chain_factor: Polynomial | None = None  # The factor that multiplies the logits' gradient.


class Prover:
    def __init__(self, forms: NormalForms, queries: Term, keys: Term, axes: frozenset[Axis]):
        """`axes` are those that the softmax sums over."""
        self._forms, self.queries, self.keys, self.axes = forms, queries, keys, axes
        self._seen_weights: list[Weights] = []

    def prove_output(self, term: Term, is_matmul: bool) -> Result | None:
        """The normalization may precede or follow the matmul with the values."""
        if len(polynomial := self._forms.normalize_term(term)) != 1:
            return None
        totals = [x for x in collect_atoms(polynomial) if x.name == TOTAL and _has_feature(x)]
        if len(totals) != 1 or totals[0].setting[0] != self.axes:
            return None
        summand = multiply_polynomials(
            polynomial, from_atom(totals[0], -1), from_monomial(totals[0].setting[1])
        )
        values, rest = _factor_out_vector(summand)
        if not values or not self.axes <= values.axes or not (weights := self._match_weights(rest)):
            return None
        # A fully masked query yields 0 / 0 after the matmul, but 0 if weights are zeroed before it.
        is_gated = any(x.name == INDICATOR for x in collect_atoms(weights.dropout))
        return Result(None, weights, values) if is_matmul or not is_gated else None

    def prove_gradient(self, term: Term) -> Result | None:
        summed: frozenset[Axis] = term.setting if term.name == SUM else frozenset()
        summand = self._forms.normalize_term(term.operands[0] if summed else term)
        if not summand or (self.axes <= summed and not self._forms.normalize_term(term)):
            return None
        if not any(map(_has_feature, collect_atoms(summand))):
            return self._prove_logits_gradient(Operand.SIDE, summand)
        vector, rest = _factor_out_vector(summand)
        if not vector or any(axis.is_feature for axis in summed):
            return None
        if self.axes <= summed:
            return (
                self._prove_logits_gradient(Operand.QUERIES, rest) if vector is self.keys else None
            )
        if self.axes & (summed | vector.axes):
            return None
        if weights := self._match_weights(rest):
            return Result(Operand.VALUES, weights, None, vector)
        return self._prove_logits_gradient(Operand.KEYS, rest) if vector is self.queries else None

    def _find_denominator(self, polynomial: Polynomial) -> Term | None:
        """The one sum of an exponential that the polynomial divides by."""
        divisors = {x for monomial in polynomial for x, n in monomial if n < 0 and x.name == TOTAL}
        if len(divisors) != 1 or (denominator := divisors.pop()).setting[0] != self.axes:
            return None
        factors = [
            (x, n) for x, n in denominator.setting[1] if not (x.name == INDICATOR and _is_side(x))
        ]
        match factors:
            case [(Term(name="exp", operands=(Term(is_local=True, depends_on_scores=True),)), 1)]:
                return denominator
        return None

    def _match_weights(self, polynomial: Polynomial) -> Weights | None:
        if len(polynomial) != 1 or not (denominator := self._find_denominator(polynomial)):
            return None
        multiplier = multiply_polynomials(
            polynomial, invert_monomial(softmax := _build_softmax(denominator))
        )
        if (
            not all(map(_is_side, collect_atoms(multiplier)))
            or multiply_polynomials(multiplier, softmax) != polynomial
        ):
            return None
        self._seen_weights.append(Weights(denominator, *multiplier.items()))
        return self._seen_weights[-1]

    def _prove_logits_gradient(self, operand: Operand, polynomial: Polynomial) -> Result | None:
        inner_products = [x for x in collect_atoms(polynomial) if _is_inner_product(x)]
        if len(inner_products) != 1 or not (denominator := self._find_denominator(polynomial)):
            return None
        (weights_cotangent,), softmax = inner_products, _build_softmax(denominator)
        vectors = sorted(
            (x for x, _ in weights_cotangent.setting[1]), key=lambda x: self.axes <= x.axes
        )
        cotangent, values = vectors
        if cotangent.axes & self.axes or not self.axes <= values.axes:
            return None
        mean_terms = {m: c for m, c in polynomial.items() if (weights_cotangent, 1) not in m}
        for weights in self._list_candidate_weights(denominator, weights_cotangent, mean_terms):
            dropped = multiply_polynomials(weights.dropout, from_atom(weights_cotangent))
            mean = negate_polynomial(
                self._forms.sum_polynomial(multiply_polynomials(softmax, dropped), self.axes)
            )
            chain = multiply_polynomials(
                mean_terms, invert_monomial(softmax), invert_monomial(mean)
            )
            is_local = all(x.is_local for x in collect_atoms(chain))
            if (
                is_local
                and multiply_polynomials(chain, softmax, add_polynomials(dropped, mean))
                == polynomial
            ):
                return Result(operand, weights, values, cotangent, chain)
        return None

    def _list_candidate_weights(
        self, denominator: Term, weights_cotangent: Term, mean_terms: Polynomial
    ) -> Iterator[Weights]:
        """Yields the weights seen so far, then those in the mean, in case no matmul uses them."""
        yield from (x for x in dict.fromkeys(self._seen_weights) if x.denominator is denominator)
        for total in collect_atoms(mean_terms):
            if total.name == TOTAL and (weights_cotangent, 1) in total.setting[1]:
                factors = frozenset(pair for pair in total.setting[1] if _is_side(pair[0]))
                yield Weights(denominator, (factors, Fraction(1)))


def _build_softmax(denominator: Term) -> Polynomial:
    return multiply_polynomials(from_monomial(denominator.setting[1]), from_atom(denominator, -1))


def _is_side(term: Term) -> bool:
    return term.is_local and not term.depends_on_scores


def _has_feature(term: Term) -> bool:
    return any(axis.is_feature for axis in term.axes)


def _is_inner_product(term: Term) -> bool:
    if term.name != TOTAL or not all(axis.is_feature for axis in term.setting[0]):
        return False
    return [(x.name, power) for x, power in term.setting[1]] == [(VECTOR, 1)] * 2


def _factor_out_vector(polynomial: Polynomial) -> tuple[Term | None, Polynomial]:
    """Factors `polynomial` into its single atom with a feature axis, and the remainder."""
    match [x for x in collect_atoms(polynomial) if _has_feature(x)]:
        case [vector] if vector.name == VECTOR and all((vector, 1) in m for m in polynomial):
            return vector, multiply_polynomials(polynomial, from_atom(vector, -1))
    return None, {}
