"""User constraints on a layout, in a form that is independent of the device matrix."""

import math
from typing import NamedTuple

from .device_matrix import Axes, DeviceMatrix
from .layout import Layout

# The assignment of slices to ranks: (rank stride, shard count) pairs, major to minor.
RankRuns = tuple[tuple[int, int], ...]


def compute_rank_runs(axes: Axes, matrix: DeviceMatrix) -> RankRuns:
    """Adjacent axes merge into one run, so that meshes of different shapes can be compared."""
    runs: list[tuple[int, int]] = []
    for axis in axes:
        stride, size = math.prod(matrix.sizes[axis + 1 :]), matrix.sizes[axis]
        if runs and runs[-1][0] == stride * size:
            size *= runs.pop()[1]
        runs.append((stride, size))
    return tuple(runs)


class Pin(NamedTuple):
    """Per dimension: a shard count, the exact ranks of the shards, or None if unconstrained."""

    dims: tuple[int | RankRuns | None, ...]

    def allows_layout(self, layout: Layout, matrix: DeviceMatrix) -> bool:
        return not layout.partial and all(
            constraint is None
            or constraint in (matrix.count_devices(axes), compute_rank_runs(axes, matrix))
            for constraint, axes in zip(self.dims, layout.dims)
        )

    @property
    def shard_counts(self) -> tuple[int | None, ...]:
        return tuple(
            math.prod(size for _, size in constraint)
            if isinstance(constraint, tuple)
            else constraint
            for constraint in self.dims
        )
