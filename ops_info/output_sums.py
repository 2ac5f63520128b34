"""Ops whose outputs are partial sums over different mesh axes, as is common for gradients."""

from collections.abc import Collection, Sequence

from ..layouts import Axes, DeviceMatrix
from .base import OpInfo
from .strategy import Strategy


def derive_output_sums(strategy: Strategy) -> Strategy:
    """Makes each output a partial sum over the axes that shard the op but not that output."""
    sharding_axes = set().union(*strategy.axes)
    outputs = (
        y._replace(partial=tuple(sorted(sharding_axes - {*y.split_axes}))) for y in strategy.outputs
    )
    return strategy._replace(outputs=tuple(outputs))


class PerOutputSums(OpInfo):
    """Applies `derive_output_sums` to every strategy, and accepts no partial sums as inputs."""

    def derive_strategy(self, matrix: DeviceMatrix, axes: Sequence[Axes]) -> Strategy:
        return derive_output_sums(super().derive_strategy(matrix, axes))

    def list_strategies(
        self, matrix: DeviceMatrix, partial_inputs: Collection[int] = (), any_order: bool = False
    ) -> tuple[Strategy, ...]:
        return tuple(map(derive_output_sums, super().list_strategies(matrix, (), any_order)))
