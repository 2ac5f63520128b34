"""Strategies: each mesh axis shards a factor, carries a partial sum, or is replicated."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ..layouts import Axes, DeviceMatrix, Layout
from .rule import Cut

NO_FACTOR = -1
# The factors that a mesh axis shards, and for each input whether it is a partial sum over the axis.
AxisRole = tuple[tuple[int, ...], tuple[bool, ...]]


class Structure(NamedTuple):
    """A rule with factor indices. Ops with equal structures share their strategies.

    The shard count of factor i must divide `sizes[i]`.
    """

    kinds: tuple[Cut, ...]
    sizes: tuple[int, ...]
    inputs: tuple[tuple[int, ...], ...]
    outputs: tuple[tuple[int, ...], ...]
    linear: tuple[tuple[int, ...], ...]


class Strategy(NamedTuple):
    """`axes` has the mesh axes of each factor. The layouts are derived from them."""

    matrix: DeviceMatrix
    axes: tuple[Axes, ...]
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]

    @property
    def shard_count(self) -> int:
        """The number of devices that divide the work. In an MoE, an axis may shard two factors."""
        return self.matrix.count_devices(
            {axis for factor_axes in self.axes for axis in factor_axes}
        )

    def get_axis_role(self, axis: int) -> AxisRole:
        factors = tuple([i for i, axes in enumerate(self.axes) if axis in axes])
        return factors, tuple([axis in layout.partial for layout in self.inputs])


def build_strategy(
    structure: Structure, matrix: DeviceMatrix, axes: Sequence[Axes], carried: Sequence[Axes] = ()
) -> Strategy:
    """`carried` has, for each linear group, the axes over which its inputs are partial sums."""
    factor_axes = (*axes, ())  # NO_FACTOR indexes the last entry.
    summed = [
        a for kind, mesh_axes in zip(structure.kinds, axes) if kind is Cut.SUM for a in mesh_axes
    ]
    partial = tuple(sorted(itertools.chain(summed, *carried)))
    incoming = {i: mesh_axes for group, mesh_axes in zip(structure.linear, carried) for i in group}
    inputs = [
        Layout(tuple([factor_axes[f] for f in dims]), incoming.get(i, ()))
        for i, dims in enumerate(structure.inputs)
    ]
    outputs = [Layout(tuple([factor_axes[f] for f in dims]), partial) for dims in structure.outputs]
    return Strategy(matrix, tuple(axes), tuple(inputs), tuple(outputs))


@functools.lru_cache(maxsize=4096)
def enumerate_strategies(
    structure: Structure, matrix: DeviceMatrix, any_order: bool = False
) -> tuple[Strategy, ...]:
    """The replicated strategy is first. A factor's axes are in mesh order, unless `any_order`."""
    count = len(structure.sizes)
    sizes = (*structure.sizes, *[0] * len(structure.linear))
    assignments: list[tuple[Axes, ...]] = [((),) * len(sizes)]
    for axis in matrix.axes:
        assignments += [
            (*assignment[:slot], (*axes, axis), *assignment[slot + 1 :])
            for assignment in assignments
            for slot, axes in enumerate(assignment)
            if sizes[slot] % matrix.count_devices((*axes, axis)) == 0
        ]
    if any_order:
        assignments = [
            (*orders, *assignment[count:])
            for assignment in assignments
            for orders in itertools.product(*map(itertools.permutations, assignment[:count]))
        ]
    return tuple(
        build_strategy(structure, matrix, assignment[:count], assignment[count:])
        for assignment in assignments
    )
