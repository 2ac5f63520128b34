"""Scatter ops. If the rows are sharded, each device applies the updates to its local rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from ...._support.lazy import jax, jnp, lax
from ....cluster import Collective
from ....cost_model import Count
from ....device_kernels.extrema import check_extremum_support
from ....device_kernels.indices import clamp_indices, to_signed
from ....layouts import Array, Exchange, Group
from ...base import OpInfo, Shard
from ...index_maps import IndexMap, make_update_map
from ...registry import primitive
from ...rule import Cut, Dim, Factor, Rule
from .gather import GatherDims, find_static_window_start


@primitive("scatter")
class Scatter(OpInfo):
    updates_in_place = True
    update_cut_kind: ClassVar[Cut] = Cut.NEVER
    lax_name: ClassVar[str] = "scatter"  # The name of the scatter function in `lax`.
    combiner_name: ClassVar[str | None] = (
        None  # The function of `jax.numpy` that applies an update.
    )
    padded_cuts = tuple(Cut)

    @property
    def dimension_numbers(self) -> GatherDims:
        """A scatter's dimension numbers mirror a gather's, with the updates as the result."""
        return GatherDims(*self.params["dimension_numbers"])

    def _map_window_dims(self) -> dict[int, int]:
        """Maps each window dimension of the table to the matching dimension of the updates."""
        dropped = (
            *self.dimension_numbers.collapsed_slice_dims,
            *self.dimension_numbers.operand_batching_dims,
        )
        window_dims = [dim for dim in range(self.inputs[0].rank) if dim not in dropped]
        return dict(zip(window_dims, self.dimension_numbers.offset_dims))

    def _get_window_sizes(self) -> list[int]:
        windows, shape = self._map_window_dims(), self.inputs[2].shape
        return [shape[windows[d]] if d in windows else 1 for d in range(self.inputs[0].rank)]

    def declare(self) -> Rule:
        numbers, indexed = self.dimension_numbers, self.dimension_numbers.start_index_map
        index_dims = [Factor(self.update_cut_kind) for _ in self.inputs[1].shape[:-1]]
        table: list[Dim] = [
            Factor() if dim in indexed or length == size else None
            for dim, (size, length) in enumerate(
                zip(self.inputs[0].shape, self._get_window_sizes())
            )
        ]
        for dim, other in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
            table[dim] = index_dims[other] = Factor()
        updates: list[Dim] = [*index_dims]
        for dim, position in self._map_window_dims().items():
            updates.insert(position, None if dim in indexed else table[dim])
        return Rule([table, [*index_dims, None], updates], [table])

    def _get_update_group(self, shard: Shard) -> Group:
        """Returns the devices that hold different updates for the same shard of the table."""
        return shard.get_group(*(factor for factor in self.factors if factor.cut is not Cut.FREE))

    def kernel(self, shard: Shard, table: Array, indices: Array, updates: Array) -> Array:
        indices, overrides = self._localize_indices(shard, indices)
        return self._apply_scatter(
            self._get_update_group(shard).mask_to_first(table), indices, updates, overrides
        )

    def _apply_scatter(
        self, table: Array, indices: Array, updates: Array, overrides: Mapping[str, Any]
    ) -> Array:
        """XLA drops a single update by writing back the result of a dynamic slice at its index.

        If `table` is also a dynamic slice, XLA merges the two and reads outside this shard.
        """
        if overrides and indices.size == indices.shape[-1]:
            table = lax.optimization_barrier(table)
        return self.apply(table, indices, updates, **overrides)

    def _localize_indices(self, shard: Shard, indices: Array) -> tuple[Array, dict[str, Any]]:
        """Returns indices into the local shard, and the scatter parameters to override."""
        indexed, window = self.dimension_numbers.start_index_map, self._get_window_sizes()
        extents = [self.get_padded_shape(0)[dim] for dim in indexed]
        padded = {d: e for d, e in enumerate(self.get_padded_shape(1)) if e.is_padded}
        if not (shard.along(*indexed).axes or padded or any(e.is_padded for e in extents)):
            return indices, {}
        starts = clamp_indices(indices, [e.size - window[dim] for e, dim in zip(extents, indexed)])
        offsets = [shard.offset(dim) - e.start for e, dim in zip(extents, indexed)]
        # Out-of-bounds windows, and updates in the padding, are dropped on every device.
        is_valid = self.params["mode"] is lax.GatherScatterMode.CLIP or starts == to_signed(indices)
        for dim, extent in padded.items():
            position = lax.broadcasted_iota("int32", starts.shape, dim) + shard.offset(dim, of=1)
            is_valid &= (position >= extent.start) & (position < extent.stop)
        local = jnp.where(is_valid, starts - jnp.array(offsets, starts.dtype), -max(window))
        crossing = [dim for dim in indexed if window[dim] > 1 and shard.along(dim).axes]
        local, numbers = self._expand_window_indices(local, crossing)
        return local, {
            "dimension_numbers": lax.ScatterDimensionNumbers(*numbers),
            "mode": lax.GatherScatterMode.FILL_OR_DROP,
            "indices_are_sorted": False,
        }

    def _expand_window_indices(
        self, indices: Array, dims: Sequence[int]
    ) -> tuple[Array, GatherDims]:
        """Indexes each window element along `dims` separately, since a window may span shards."""
        numbers, sizes = self.dimension_numbers, self._get_window_sizes()
        expanded = {self._map_window_dims()[dim]: dim for dim in dims}
        windows = tuple(position for position in numbers.offset_dims if position not in expanded)
        index_dims = [
            position for position in range(self.inputs[2].rank) if position not in windows
        ]
        old = [i for i, position in enumerate(index_dims) if position not in expanded]
        indices = jnp.expand_dims(indices, [index_dims.index(position) for position in expanded])
        for position, dim in expanded.items():
            steps = jnp.outer(jnp.arange(sizes[dim]), jnp.array(numbers.start_index_map) == dim)
            others = [i for i, other in enumerate(index_dims) if other != position]
            indices = indices + jnp.expand_dims(steps, others).astype(indices.dtype)
        return indices, numbers._replace(
            offset_dims=windows,
            collapsed_slice_dims=tuple(sorted((*numbers.collapsed_slice_dims, *dims))),
            start_indices_batching_dims=tuple(old[i] for i in numbers.start_indices_batching_dims),
        )

    def can_pad(self, factor: Factor) -> bool:
        """With an empty `start_index_map`, no index value can drop the updates in the padding."""
        return bool(self.dimension_numbers.start_index_map) or factor.cut is Cut.FREE

    def list_index_maps(self, known: Mapping[int, np.ndarray]) -> Sequence[IndexMap] | None:
        table_shape, shape = self.inputs[0].shape, tuple(self._get_window_sizes())
        starts = find_static_window_start(table_shape, shape, self.dimension_numbers, known.get(1))
        if starts is None or (self.params.get("update_jaxpr") and not self.combiner_name):
            return None
        return [make_update_map(table_shape, starts, shape, 2, self.combiner_name)]

    def count_traffic_bytes(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return inputs[1] + 3 * inputs[2]

    def flops(self) -> float:
        return self.inputs[2].size


@primitive("scatter-mul")
class ScatterMul(Scatter):
    lax_name, combiner_name = "scatter_mul", "multiply"


@primitive("scatter-add")
class ScatterAdd(Scatter):
    """The updates can also be sharded, which makes the result a partial sum."""

    takes_any_float = True
    update_cut_kind = Cut.SUM
    lax_name, combiner_name = "scatter_add", "add"

    @cached_property
    def widened(self) -> OpInfo:
        """Calls `lax` again, since the primitive's combiner accepts only the narrow dtype."""
        keys = "dimension_numbers", "mode", "indices_are_sorted", "unique_indices"
        params = {key: self.params[key] for key in keys if key in self.params}
        params["dimension_numbers"] = lax.ScatterDimensionNumbers(*self.dimension_numbers)
        return replace(super().widened, apply=partial(getattr(lax, self.lax_name), **params))


@primitive("scatter-sub")
class ScatterSub(ScatterAdd):
    lax_name, combiner_name = "scatter_sub", "subtract"


@primitive("scatter-max")
class ScatterMax(Scatter):
    """The updates can also be sharded, at the cost of one all-reduce of the result."""

    update_cut_kind = Cut.EXCHANGE
    lax_name, combiner_name = "scatter_max", "maximum"
    is_max: ClassVar[bool] = True

    def kernel(self, shard: Shard, table: Array, indices: Array, updates: Array) -> Array:
        indices, overrides = self._localize_indices(shard, indices)
        if not shard.communicates:
            return self._apply_scatter(table, indices, updates, overrides)
        group, params = self._get_update_group(shard), {**self.params, **overrides}

        @jax.custom_jvp
        def scatter_extremum(table: Array, indices: Array, updates: Array) -> Array:
            return group.all_reduce_extremum(
                self._apply_scatter(table, indices, updates, overrides), self.is_max
            )

        @scatter_extremum.defjvp
        def average_tied_tangents(primals: Any, tangents: Any) -> tuple[Array, Array]:
            (table, indices, updates), result = primals, scatter_extremum(*primals)
            numbers = lax.ScatterDimensionNumbers(*params["dimension_numbers"])

            def add_updates(table: Array, updates: Array) -> Array:
                return lax.scatter_add(table, indices, updates, numbers, mode=params["mode"])

            _, targets = jax.linear_transpose(add_updates, table, updates)(result)
            table_ties = group.mask_to_first(table == result).astype(result.dtype)
            update_ties = (updates == targets).astype(result.dtype)
            total = group.all_reduce(
                add_updates(table_ties * tangents[0], update_ties * tangents[2])
            )
            return result, total / jnp.maximum(
                group.all_reduce(add_updates(table_ties, update_ties)), 1
            )

        return scatter_extremum(table, indices, updates)

    def exchanges(self, shard: Shard) -> list[Exchange]:
        return [
            Exchange(
                Collective.ALL_REDUCE, self._get_update_group(shard).axes, shard.outputs[0].nbytes
            )
        ]

    def check_support(self, shard: Shard) -> str | None:
        return check_extremum_support(self.inputs[0].dtype)


@primitive("scatter-min")
class ScatterMin(ScatterMax):
    lax_name, combiner_name = "scatter_min", "minimum"
    is_max = False
