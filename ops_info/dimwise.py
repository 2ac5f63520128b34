"""The sharding rule of ops that modify some dimensions and pass the others through."""

from collections.abc import Collection
from typing import ClassVar

from .base import Fusion, OpInfo
from .routed import RoutedOp
from .rule import Cut, Rule, factors


class DimwiseOp(OpInfo):
    """Operands are scalars or have equal rank. Only `list_modified_dims()` are modified."""

    padded_cuts = (Cut.FREE,)
    fusion = Fusion.LOOP
    cut: ClassVar[Cut] = Cut.EXCHANGE

    def list_modified_dims(self) -> Collection[int]:
        raise NotImplementedError

    def list_linear_groups(self) -> list[list[int]]:
        return [list(range(len(self.inputs)))]

    def declare(self) -> Rule:
        dims = factors(self.inputs[0].rank, self.cut, only=list(self.list_modified_dims()))
        inputs = [dims if x.rank else [] for x in self.inputs]
        return Rule(inputs, [dims] * len(self.outputs), self.list_linear_groups())


class RoutedDimwiseOp(DimwiseOp, RoutedOp):
    def list_routed_dims(self) -> Collection[int]:
        return self.list_modified_dims()
