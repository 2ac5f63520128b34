"""Pins on an op's factors. Unlike a pin on a layout, they leave partial sums to the planner."""

from collections.abc import Sequence
from typing import NamedTuple

from ...layouts import Axes
from ...ops_info import Strategy


class FactorPin(NamedTuple):
    """`axes` shard `factors` as far as their sizes allow, and shard no other factor."""

    axes: Axes
    factors: tuple[int, ...]

    def select_closest(self, strategies: Sequence[Strategy]) -> list[Strategy]:
        scores = list(map(self._score_strategy, strategies))
        best = max(scores, default=None)
        return [strategy for strategy, score in zip(strategies, scores) if score == best]

    def _score_strategy(self, strategy: Strategy) -> tuple[int, int]:
        assigned = [(i, a) for i, axes in enumerate(strategy.axes) for a in axes if a in self.axes]
        matching = [axis for factor, axis in assigned if factor in self.factors]
        return len(matching) - len(assigned), strategy.matrix.count_devices(matching)
