"""The elementary steps of a redistribution."""

import itertools
import math
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from ..cluster import Collective
from .device_matrix import Axes, DeviceMatrix
from .layout import Layout, Shape

# With more mesh axes, an all-to-all targets only one dimension, to limit the number of steps.
_MAX_AXES_FOR_MULTI_DIM = 3


class LocalStepKind(StrEnum):
    """Steps without communication."""

    SLICE = "slice"
    MASK = "mask"  # Turns replicas into a partial sum by zeroing all but one.


class Step(NamedTuple):
    kind: Collective | LocalStepKind
    axes: Axes
    before: Layout
    after: Layout


def is_strided(shape: Shape, dim: int) -> bool:
    """Whether gathering or scattering along `dim` requires a transposed copy.

    A collective needs contiguous chunks. A matrix needs no copy, as a matmul reads either order.
    """
    return math.prod(shape[:dim]) > 1 and sum(size > 1 for size in shape) > 2


def enumerate_steps(
    layout: Layout, axes: Axes
) -> Iterator[tuple[Collective | LocalStepKind, Axes, Layout]]:
    """Every step from `layout` except permutes, ignoring sizes, as (kind, axes, resulting layout).

    Axes are added or removed only at the minor end of a dimension, which keeps its slices in order.
    """
    dims, partial = layout
    for axis in axes:
        if axis not in partial and axis not in layout.split_axes:
            yield LocalStepKind.MASK, (axis,), Layout(dims, tuple(sorted((*partial, axis))))
            for dim in range(len(dims)):
                yield (
                    LocalStepKind.SLICE,
                    (axis,),
                    Layout(_append_axes(dims, (axis,), (dim,)), partial),
                )
    for count in range(1, len(partial) + 1):
        for summed in itertools.combinations(partial, count):
            rest = tuple(axis for axis in partial if axis not in summed)
            yield Collective.ALL_REDUCE, summed, Layout(dims, rest)
            for order, dim in itertools.product(itertools.permutations(summed), range(len(dims))):
                after = Layout(_append_axes(dims, order, (dim,) * count), rest)
                yield Collective.REDUCE_SCATTER, order, after
    for prefixes in itertools.product(*([d[:n] for n in range(len(d) + 1)] for d in dims)):
        removed = tuple(axis for d, k in zip(dims, prefixes) for axis in d[len(k) :])
        untouched = [dim for dim in range(len(dims)) if prefixes[dim] == dims[dim]]
        if len(untouched) == len(dims) - 1:
            yield Collective.ALL_GATHER, removed, Layout(prefixes, partial)
        else:
            removed = tuple(sorted(removed))
        if removed:
            multi_dim = itertools.product(untouched, repeat=len(removed))
            single_dim = [(dim,) * len(removed) for dim in untouched]
            for targets in multi_dim if len(axes) <= _MAX_AXES_FOR_MULTI_DIM else single_dim:
                yield (
                    Collective.ALL_TO_ALL,
                    removed,
                    Layout(_append_axes(prefixes, removed, targets), partial),
                )


def _append_axes(dims: tuple[Axes, ...], axes: Axes, targets: Sequence[int]) -> tuple[Axes, ...]:
    result = list(dims)
    for axis, dim in zip(axes, targets):
        result[dim] += (axis,)
    return tuple(result)


def get_axis_roles(layout: Layout, matrix: DeviceMatrix) -> list[tuple[int, int]]:
    """Per mesh axis, the dimension that it shards (or -1) and its stride in slices.

    A permute between layouts with equal shard counts runs along the axes whose roles differ.
    """
    roles = [(-1, 0)] * len(matrix.sizes)
    for dim, axes in enumerate(layout.dims):
        for i, axis in enumerate(axes):
            roles[axis] = dim, matrix.count_devices(axes[i + 1 :])
    return roles


def compute_permutation(step: Step, matrix: DeviceMatrix) -> list[tuple[int, int]]:
    """A permute's (sender, receiver) pairs, as positions along `step.axes`."""

    def list_positions(layout: Layout) -> list[int]:
        order = [a for a in (*layout.split_axes, *layout.get_mirror_axes(matrix)) if a in step.axes]
        return [matrix.get_position(rank, step.axes) for rank in matrix.list_groups(order)[0]]

    return list(zip(list_positions(step.before), list_positions(step.after)))
