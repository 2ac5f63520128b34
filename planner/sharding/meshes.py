"""Enumerates the candidate logical meshes of a cluster."""

import math
from collections.abc import Iterator, Sequence

from ...cluster import Cluster
from ...errors import StrategyError
from ...layouts import Axes, DeviceMatrix


def build_coarsest_mesh(cluster: Cluster, max_axes: int | None = None) -> DeviceMatrix:
    """One axis per interconnect level. The outermost levels are merged to respect `max_axes`."""
    sizes = [level.size for level in cluster.levels if level.size > 1] or [1]
    merged_count = max(len(sizes) - (max_axes or len(sizes)), 0) + 1
    return DeviceMatrix((math.prod(sizes[:merged_count]), *sizes[merged_count:]))


def build_grouped_mesh(cluster: Cluster, degree: int) -> tuple[DeviceMatrix, Axes, Axes]:
    """Returns the mesh, its data axes, and its innermost (tensor) axes of total size `degree`."""
    outer, inner = split_into_groups(build_coarsest_mesh(cluster).sizes, degree)
    matrix = DeviceMatrix((*outer, *inner) or (1,))
    return matrix, matrix.axes[: len(outer)], matrix.axes[len(outer) :]


def split_into_groups(
    sizes: Sequence[int], degree: int, unit: int = 1
) -> tuple[list[int], list[int]]:
    """Returns the axis sizes across and within groups of `degree` adjacent units."""
    outer, inner = [size for size in sizes if size > 1], []
    while (remaining := degree // math.prod(inner)) > 1 and outer:
        inner.insert(0, math.gcd(remaining, size := outer.pop()))
        if inner[0] < size:
            outer.append(size // inner[0])
            break
    if math.prod(inner) != degree:
        levels = " x ".join(map(str, [*sizes, *[unit] * (unit > 1)]))
        raise StrategyError(
            f"{levels} devices do not divide into groups of {degree * unit} adjacent devices"
        )
    return outer, inner


def iter_axis_splits(matrix: DeviceMatrix, axis: int) -> Iterator[DeviceMatrix]:
    """Splits `axis` in two, by increasing inner size. Each result has all layouts of `matrix`."""
    before, size, after = matrix.sizes[:axis], matrix.sizes[axis], matrix.sizes[axis + 1 :]
    for inner in (n for n in range(2, size // 2 + 1) if size % n == 0):
        yield DeviceMatrix((*before, size // inner, inner, *after))


def iter_meshes_by_rank(
    cluster: Cluster, max_axes: int, max_levels: int
) -> Iterator[list[DeviceMatrix]]:
    """Yields meshes by increasing axis count: those aligned with the interconnect, then all."""
    for start in build_coarsest_mesh(cluster, max_levels), DeviceMatrix((cluster.devices,)):
        matrices = [start]
        while matrices:
            yield matrices
            coarse = [matrix for matrix in matrices if len(matrix.sizes) < max_axes]
            matrices = list(
                dict.fromkeys(x for m in coarse for a in m.axes for x in iter_axis_splits(m, a))
            )
