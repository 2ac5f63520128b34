"""Evaluable expressions for values that depend only on constants and one variable."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ...graph.ir import Value
from ...jax_compat.tracing import is_tracer
from ...layouts import Array, TensorType
from ...ops_info import OpInfo

_MAX_DEPTH = 100  # Index arithmetic takes a few dozen ops.


@dataclass(eq=False)
class Formula:
    """Output `output_index` of `op`, or a `constant`, or the variable if both are None."""

    type: TensorType
    op: OpInfo | None = None
    operands: tuple["Formula", ...] = ()
    output_index: int = 0
    constant: Any = None

    @functools.cached_property
    def is_constant(self) -> bool:
        return all(x.is_constant for x in self.operands) if self.op else self.constant is not None


class FormulaFactory:
    """Interns formulas, so that a proof for one layer is cached for all."""

    def __init__(self) -> None:
        self.make_call = functools.cache(
            lambda op, operands, output_index=0: Formula(
                op.outputs[output_index], op, operands, output_index
            )
        )
        self.make_variable = functools.cache(Formula)
        self._make_constant = functools.cache(
            lambda value: Formula(value.type, constant=value.constant)
        )

    def from_value(
        self,
        value: Value,
        resolve: Callable[[Value], Value],
        is_variable: Callable[[Value], bool] = lambda _: False,
    ) -> Formula | None:
        cache: dict[Value, Formula] = {}

        def build_formula(value: Value, depth: int) -> Formula | None:
            if (value := resolve(value)) in cache:
                return cache[value]
            if is_variable(value):
                return self.make_variable(value.type)
            if not value.producer:
                return self._make_constant(value) if is_local_constant(value.constant) else None
            node, operands = value.producer.node, []
            if depth > _MAX_DEPTH or node.op.has_effects or node.op.is_matmul:
                return None
            for operand in node.inputs:
                if (formula := build_formula(operand, depth + 1)) is None:
                    return None
                operands.append(formula)
            cache[value] = self.make_call(node.op, tuple(operands), value.producer.index)
            return cache[value]

        return build_formula(value, 0)


def is_local_constant(constant: Any) -> bool:
    if isinstance(constant, jax.Array):
        return not is_tracer(constant) and constant.is_fully_addressable
    return constant is not None


def apply_formula(formula: Formula, *operands: Array) -> Array:
    assert formula.op
    with formula.op.context():
        results = formula.op.apply(*operands)
    return results[formula.output_index] if isinstance(results, list | tuple) else results


def evaluate_formula(formula: Formula) -> Array:
    """`formula` must be constant."""

    @functools.cache
    def evaluate_node(x: Formula) -> Array:
        return (
            apply_formula(x, *map(evaluate_node, x.operands))
            if x.op
            else np.asarray(x.constant, x.type.dtype)
        )

    return evaluate_node(formula)


def evaluate_claim(claim: Callable[[], Array]) -> bool:
    """Evaluates `claim` immediately as one program, even if the caller is being traced."""
    return bool(jax.jit(claim).lower().compile()())
