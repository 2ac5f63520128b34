"""Static index maps: they describe an op that only copies elements between constant positions."""

from collections.abc import Sequence
from typing import NamedTuple

from ..layouts import Shape

# Each run is a select in the kernel. This limit allows eight mirrored ghost cells at each end.
MAX_RUNS = 17


class Run(NamedTuple):
    """Copies `length` consecutive elements of a dimension from index `source` to `target`."""

    target: int
    length: int
    source: int


Runs = tuple[Run, ...]  # Sorted by target, and disjoint.


class Patch(NamedTuple):
    """Elements of input `operand`, viewed as `shape`. `runs` has one entry per dimension.

    They overwrite earlier patches, or are combined with them by the `jax.numpy` function `combine`.
    """

    operand: int
    shape: Shape
    runs: Sequence[Runs]
    combine: str | None = None


class IndexMap(NamedTuple):
    """An output, viewed as `shape`. Elements outside all patches equal the scalar input `fill`."""

    shape: Shape
    patches: Sequence[Patch]
    fill: int | None = None


def make_shift_runs(size: int, offset: int, length: int) -> Runs:
    """Maps each index i below `size` to i + `offset`, if that is in `range(length)`."""
    start, stop = max(offset, 0), min(offset + size, length)
    return (Run(start, stop - start, start - offset),) if start < stop else ()


def make_slice_map(full_shape: Shape, origin: Sequence[int], shape: Shape) -> IndexMap:
    """The slice of input 0 that has `shape` and starts at `origin`."""
    runs = [
        make_shift_runs(size, -start, length)
        for size, start, length in zip(full_shape, origin, shape)
    ]
    return IndexMap(shape, [Patch(0, full_shape, runs)])


def make_update_map(
    full_shape: Shape, origin: Sequence[int], shape: Shape, operand: int, combine: str | None = None
) -> IndexMap:
    """Input 0, updated at `origin` with input `operand`."""
    (base,) = make_slice_map(full_shape, [0] * len(full_shape), full_shape).patches
    return IndexMap(
        full_shape,
        [base, Patch(operand, shape, [*map(make_shift_runs, shape, origin, full_shape)], combine)],
    )


def compose_runs(first: Runs, second: Runs) -> Runs:
    """Applies `first` and then `second`."""
    runs = []
    for outer in second:
        for inner in first:
            start = max(outer.source, inner.target)
            stop = min(outer.source + outer.length, inner.target + inner.length)
            if start < stop:
                target, source = start + outer.target - outer.source, start - inner.target
                runs.append(Run(target, stop - start, inner.source + source))
    return _merge_runs(runs)


def overwrite_runs(base: Runs, update: Runs, start: int, stop: int) -> Runs:
    """Replaces the targets of `base` from `start` to `stop` by those of `update`."""
    end = max((run.target + run.length for run in base), default=0)
    outside = Run(0, start, 0), Run(stop, max(end - stop, 0), stop)
    return _merge_runs(sorted([*compose_runs(base, outside), *update]))


def _merge_runs(runs: Sequence[Run]) -> Runs:
    merged = list(runs[:1])
    for run in runs[1:]:
        target, length, source = merged[-1]
        if (run.target, run.source) == (target + length, source + length):
            merged[-1] = Run(target, length + run.length, source)
        else:
            merged.append(run)
    return tuple(merged)
