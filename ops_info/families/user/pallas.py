"""A Pallas call, sharded along the grid axes whose programs are independent."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ....jax_compat.pallas import BlockMapping, Grid, read_grid, resize_grid
from ....jax_compat.pallas_bodies import (
    count_matmul_flops,
    find_queried_axes,
    find_scratch_independent_axes,
)
from ....layouts import Array
from ...base import Shard
from ...registry import primitive
from ...rule import Dim, Factor, Rule
from .custom import UserKernel


class _GridAxis(NamedTuple):
    """Any divisor of `max_shard_count` can shard it. `dims` maps blocked operand to dimension."""

    max_shard_count: int
    dims: dict[int, int]


@primitive("pallas_call")
class PallasCall(UserKernel):
    """Each device runs the same kernel over a smaller grid.

    Operand order: dynamic grid bounds, prefetched scalars, blocked operands.
    """

    @property
    def effects(self) -> Any:
        return self.params["jaxpr"].effects

    @functools.cached_property
    def _grid(self) -> Grid:
        return read_grid(self.params)

    @property
    def _first_blocked_index(self) -> int:
        return len(self.inputs) - self._grid.input_count

    @functools.cached_property
    def _independent_axes(self) -> dict[int, _GridAxis]:
        if self.params.get("mesh") is not None:  # The grid enumerates the cores of one chip.
            return {}
        body, grid = self.params["jaxpr"], self.params["grid_mapping"]
        axes = find_scratch_independent_axes(body, grid, self.params["compiler_params"])
        axes -= find_queried_axes(body, grid)
        return {
            axis: grid_axis for axis in sorted(axes) if (grid_axis := self._analyze_grid_axis(axis))
        }

    def _analyze_grid_axis(self, axis: int) -> _GridAxis | None:
        grid, size = self._grid, self._grid.sizes[axis]
        if not isinstance(size, int):
            return None
        shard_count, dims = size, {}
        for operand, mapping in enumerate(grid.mappings):
            indexed_dims = [
                (dim, arguments)
                for dim, arguments in enumerate(mapping.list_dependencies())
                if axis in arguments
            ]
            if not indexed_dims and operand < grid.input_count:
                continue
            # Programs that write the same block may accumulate into it or overwrite it in order.
            if len(indexed_dims) != 1 or indexed_dims[0][1] != {axis}:
                return None
            dims[operand] = indexed_dims[0][0]
            shard_count = math.gcd(
                shard_count, _find_max_shard_count(mapping, dims[operand], axis, size)
            )
        for i, j in self.params["input_output_aliases"]:
            if dims.get(i - grid.prefetch_count) != dims[grid.input_count + j]:
                return None
        return _GridAxis(shard_count, dims) if shard_count > 1 else None

    @property
    def is_fallback(self) -> bool:
        return not self._independent_axes

    def declare(self) -> Rule:
        dims: list[list[Dim]] = [[None] * x.rank for x in (*self.inputs, *self.outputs)]
        factors = [Factor(size=axis.max_shard_count) for axis in self._independent_axes.values()]
        for factor, axis in zip(factors, self._independent_axes.values()):
            for operand, dim in axis.dims.items():
                dims[self._first_blocked_index + operand][dim] = factor
        return Rule(dims[: len(self.inputs)], dims[len(self.inputs) :], grid=factors)

    def kernel(self, shard: Shard, *inputs: Array) -> Any:
        sizes = list(self._grid.sizes)
        for axis, factor in zip(self._independent_axes, self.rule.grid):
            sizes[axis] //= shard.get_group(factor).size
        blocked = (*shard.inputs[self._first_blocked_index :], *shard.outputs)
        return self.apply(*inputs, **resize_grid(self.params, sizes, [x.shape for x in blocked]))

    def flops(self) -> float:
        return self._total_flops

    @functools.cached_property
    def _total_flops(self) -> float:
        if estimate := self.params["cost_estimate"]:
            return estimate.flops
        program_count = math.prod(size for size in self._grid.sizes if isinstance(size, int))
        return max(program_count * count_matmul_flops(self.params["jaxpr"]), super().flops())


def _find_max_shard_count(mapping: BlockMapping, dim: int, axis: int, program_count: int) -> int:
    """Returns the largest shard count at which all shards have the same local block indices."""
    blocks = mapping.count_blocks(dim)
    if blocks is None or (indices := mapping.compute_indices(dim, axis, program_count)) is None:
        return 1
    for shard_count in _iterate_divisors(math.gcd(program_count, blocks)):
        local = (
            indices.reshape(shard_count, -1) - np.arange(0, blocks, blocks // shard_count)[:, None]
        )
        if (local == local[0]).all() and local.min() >= 0 and local.max() < blocks // shard_count:
            return shard_count
    return 1


def _iterate_divisors(number: int) -> Iterator[int]:
    """Yields the divisors of `number` in descending order."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    yield from (number // n for n in small)
    yield from reversed(small)
