"""Factorizations and solves. Batch dimensions are sharded; a factorized matrix is not."""

from collections.abc import Sequence
from typing import Any, ClassVar

from ....cost_model import ComputeUnit, Count, UnitKind
from ...base import OpInfo
from ...registry import primitive
from ...rule import Cut, Dim, Factor, Rule, factors

# Approximate FLOPs for an m x n matrix, divided by m * n * min(m, n).
_FLOP_COEFFICIENTS = {
    "cholesky": 1 / 3,
    "eig": 25,
    "eigh": 9,
    "geqp3": 2,
    "geqrf": 4 / 3,
    "hessenberg": 10 / 3,
    "householder_product": 4 / 3,
    "lu": 2 / 3,
    "ormqr": 2,
    "qr": 8 / 3,
    "schur": 25,
    "svd": 21,
    "symmetric_product": 1,
    "tridiagonal": 4 / 3,
}


@primitive("cholesky_update")
class Batched(OpInfo):
    """All operands start with the batch dimensions. Input 0 has `core_rank` more."""

    padded_cuts = (Cut.FREE,)
    core_rank: ClassVar[int] = 2

    def declare(self) -> Rule:
        batch = factors(self.inputs[0].rank - self.core_rank)
        inputs, outputs = (
            [[*batch, *[None] * (x.rank - len(batch))] for x in side]
            for side in (self.inputs, self.outputs)
        )
        return Rule(inputs, outputs)

    def neutral(self) -> Any:
        return 0

    def list_masked_dims(self, operand: int) -> list[int]:
        """Masks all padding: on NaN, LAPACK prints warnings or runs to its iteration limit."""
        return [
            dim for dim, extent in enumerate(self.get_padded_shape(operand)) if extent.is_padded
        ]


@primitive("lu_pivots_to_permutation")
class BatchedVectors(Batched):
    core_rank = 1


@primitive(*_FLOP_COEFFICIENTS)
class Factorization(Batched):
    def flops(self) -> float:
        return _FLOP_COEFFICIENTS[self.name] * self.inputs[0].size * min(self.inputs[0].shape[-2:])

    @property
    def compute_unit(self) -> ComputeUnit:
        return ComputeUnit(UnitKind.FACTORIZATION)

    def scratch(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return inputs[0]  # The routines work on a column-major copy.


@primitive("tridiagonal_solve")
class Solve(Batched):
    """The right-hand sides, in the last input, are independent, so they can also be sharded."""

    core_rank = 1

    def declare(self) -> Rule:
        rule = super().declare()
        rhs_dims: list[Dim] = list(rule.outputs[0])
        rhs_dims[-1 if self.params.get("left_side", True) else -2] = Factor()
        return Rule([*rule.inputs[:-1], rhs_dims], [rhs_dims])

    def scratch(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return sum(inputs[:-1])


@primitive("triangular_solve")
class TriangularSolve(Solve):
    core_rank = 2

    def flops(self) -> float:
        return self.outputs[0].size * self.inputs[0].shape[-1]
