"""Gather ops. If the rows are sharded, each device returns its local rows and zeros for others."""

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...._support.lazy import jnp, lax
from ....cost_model import Count
from ....device_kernels.indices import clamp_indices, to_signed, wrap_negative_indices
from ....layouts import Array, Layout, Shape, TensorType
from ....layouts.dtypes import apply_mask, is_all_zero_bits, move_bit_exact
from ... import index_maps
from ...attributes import normalize_axis, require, resize_dims, to_index_type
from ...base import OpInfo, Shard
from ...index_maps import IndexMap
from ...padded_shapes import PaddedShape
from ...registry import from_kernel, named, primitive
from ...rule import Cut, Dim, Factor, Rule, factors


class GatherDims(NamedTuple):
    """The fields of `lax.GatherDimensionNumbers`, available without importing JAX."""

    offset_dims: tuple[int, ...]
    collapsed_slice_dims: tuple[int, ...]
    start_index_map: tuple[int, ...]
    operand_batching_dims: tuple[int, ...] = ()
    start_indices_batching_dims: tuple[int, ...] = ()


def find_static_window_start(
    table_shape: Shape, shape: Sequence[int], numbers: GatherDims, indices: np.ndarray | None
) -> list[int] | None:
    """Returns the start of a gather's or scatter's single window, if constant and in bounds."""
    if indices is None or indices.shape != (len(numbers.start_index_map),):
        return None
    starts = dict(zip(numbers.start_index_map, indices.tolist()))
    origin = [starts.get(dim, 0) for dim in range(len(table_shape))]
    return (
        origin
        if all(0 <= start <= n - m for start, n, m in zip(origin, table_shape, shape))
        else None
    )


def _gather_clipped(numbers: Any, window: Shape, table: Array, indices: Array) -> Array:
    """`table` may have an extra trailing dimension, which holds the words of PRNG keys."""
    if words := table.shape[len(window) :]:
        rank = len(numbers.offset_dims) + indices.ndim - 1
        numbers = numbers._replace(offset_dims=(*numbers.offset_dims, rank))
    return lax.gather(table, indices, numbers, (*window, *words), mode="clip")


@primitive("gather")
class Gather(OpInfo):
    padded_cuts = tuple(Cut)
    only_moves = True

    def count_index_dims(self) -> int:
        """Returns the number of index dimensions, excluding the index vector dimension."""
        return self.inputs[1].rank - 1

    def declare(self) -> Rule:
        numbers = GatherDims(*self.params["dimension_numbers"])
        shape, window = self.inputs[0].shape, self.params["slice_sizes"]
        index_dims = factors(self.count_index_dims())
        table: list[Dim] = [
            (Factor(Cut.SUM) if length == 1 else None)
            if dim in numbers.start_index_map
            else (Factor() if length == size else None)
            for dim, (size, length) in enumerate(zip(shape, window))
        ]
        for dim, other in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
            table[dim] = index_dims[other]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        window_dims = [dim for dim in range(len(shape)) if dim not in dropped]
        result: list[Dim] = [*index_dims]
        for position, dim in zip(numbers.offset_dims, window_dims):
            result.insert(position, None if dim in numbers.start_index_map else table[dim])
        # Not linear with a nonzero fill value: every partial sum term would add it.
        fill = self.params["fill_value"]
        linear = [[0]] if fill is None or is_all_zero_bits(fill) else []
        return Rule([table, [*index_dims, None][: self.inputs[1].rank]], [result], linear)

    def kernel(self, shard: Shard, table: Array, indices: Array) -> Array:
        numbers = lax.GatherDimensionNumbers(*self.params["dimension_numbers"])
        window = tuple(map(min, self.params["slice_sizes"], table.shape))
        indexed, fill = numbers.start_index_map, self.params["fill_value"]
        mode = lax.GatherScatterMode.from_any(self.params["mode"])
        extents = [self.get_padded_shape(0)[dim] for dim in indexed]
        if not shard.along(*indexed).axes and not any(extent.is_padded for extent in extents):
            hints = {k: self.params.get(k, False) for k in ("unique_indices", "indices_are_sorted")}
            return lax.gather(table, indices, numbers, window, mode=mode, fill_value=fill, **hints)

        starts = clamp_indices(indices, [e.size - window[dim] for e, dim in zip(extents, indexed)])
        offsets = [shard.offset(dim) - e.start for e, dim in zip(extents, indexed)]
        local = starts - jnp.array(offsets, starts.dtype)
        is_local = (local >= 0) & (local < np.array([table.shape[dim] for dim in indexed]))
        if mode is lax.GatherScatterMode.FILL_OR_DROP:
            local = jnp.where(starts == to_signed(indices), local, -1)
            rows = lax.gather(table, local, numbers, window, mode=mode, fill_value=fill)
        else:
            rows = move_bit_exact(
                partial(_gather_clipped, numbers, window), table, extra_args=[local]
            )
        return apply_mask(jnp.expand_dims(is_local.all(-1), numbers.offset_dims), rows)

    def get_padded_params(self, frames: Sequence[PaddedShape]) -> dict[str, Any]:
        """Indices in the padding are undefined, so they are neither sorted nor unique."""
        lengths = zip(self.params["slice_sizes"], frames[0])
        sizes = tuple(e.padded_size if length == e.size > 1 else length for length, e in lengths)
        return {"slice_sizes": sizes, "unique_indices": False, "indices_are_sorted": False}

    def list_index_maps(self, known: Mapping[int, np.ndarray]) -> Sequence[IndexMap] | None:
        numbers, shape = GatherDims(*self.params["dimension_numbers"]), self.params["slice_sizes"]
        origin = find_static_window_start(self.inputs[0].shape, shape, numbers, known.get(1))
        return (
            None
            if origin is None
            else [index_maps.make_slice_map(self.inputs[0].shape, origin, tuple(shape))]
        )

    def count_traffic_bytes(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return inputs[1] + 2 * outputs[0]

    def flops(self) -> float:
        return 0


class Lookup(Gather):
    """The named gathers. Negative indices count from the end; out-of-range ones return zeros."""

    def kernel(self, shard: Shard, table: Array, indices: Array) -> Array:
        sizes = [
            self.get_padded_shape(0)[d].size
            for d in self.params["dimension_numbers"].start_index_map
        ]
        indices = to_signed(
            indices if indices.ndim > self.count_index_dims() else indices[..., None]
        )
        if (offset := self.params.get("offset")) is None:
            return super().kernel(shard, table, wrap_negative_indices(indices, sizes))
        return super().kernel(shard, table, indices - offset)

    def list_index_maps(self, known: Mapping[int, np.ndarray]) -> Sequence[IndexMap] | None:
        return None


class AxisLookup(Lookup):
    """Each index is a scalar that indexes `axis`."""

    @property
    def axis(self) -> int:
        return self.params["dimension_numbers"].start_index_map[0]

    def count_index_dims(self) -> int:
        return self.inputs[1].rank


class Take(AxisLookup):
    def order_mesh_axes(self, cuts: Mapping[Factor, int], repeats: Factor) -> Sequence[Factor]:
        """MindSpore's device matrix order, which depends on which factors are sharded."""
        rank = self.inputs[0].rank
        table, indices = self.factors[:rank], self.factors[rank:]
        sharded = [factor for factor in cuts if cuts[factor] > 1]
        if self.axis == 0 and indices and sharded == [table[0], indices[0]]:
            return sharded[::-1]
        if table[self.axis] in sharded and not any(factor in sharded for factor in indices):
            indices = []
        is_table_sharded = any(factor in sharded for factor in table)
        return [repeats, *table, *indices] if is_table_sharded else [*table, *indices, repeats]

    def get_reduced_layouts(self, shard: Shard) -> Sequence[Layout]:
        """With replicated indices, reduce-scatters the partial sum over the rows if divisible."""
        (layout,), strategy = shard.strategy.outputs, shard.strategy
        if layout.dims and not strategy.inputs[1].split_axes:
            scattered = Layout((layout.dims[0] + layout.partial, *layout.dims[1:]))
            if scattered.can_shard(self.outputs[0].shape, strategy.matrix):
                return [scattered]
        return [layout.reduced]


def _build_lookup(
    info: type[Lookup],
    table: TensorType,
    indices: TensorType,
    shape: Sequence[int],
    numbers: GatherDims,
    **params: Any,
) -> OpInfo:
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    return from_kernel(
        info,
        [table, to_index_type(indices)],
        [table.shaped(shape)],
        dimension_numbers=numbers,
        slice_sizes=resize_dims(table, dropped, 1).shape,
        mode="fill",
        fill_value=0,
        **params,
    )


def _build_axis_take(table: TensorType, indices: TensorType, axis: int, **params: Any) -> OpInfo:
    axis = normalize_axis(axis, table.rank)
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    numbers = GatherDims((*range(axis), *range(axis + indices.rank, len(shape))), (axis,), (axis,))
    return _build_lookup(Take, table, indices, shape, numbers, **params)


@named("Gather", "SparseGatherV2")
def build_take(
    table: TensorType, indices: TensorType, *, axis: int = 0, primitive_target: str = ""
) -> OpInfo:
    """Negative indices count from the end; out-of-range indices return zeros."""
    return _build_axis_take(table, indices, axis)


@named("EmbeddingLookup")
def _build_embedding_lookup(
    table: TensorType, indices: TensorType, *, offset: int = 0, primitive_target: str = ""
) -> OpInfo:
    """The first row of the table has index `offset`. Indices outside the table return zeros."""
    return _build_axis_take(table, indices, 0, offset=operator.index(offset))


@named("GatherD")
def _build_gather_d(x: TensorType, index: TensorType, *, dim: int) -> OpInfo:
    """Like `take_along_axis`. Along `dim`, x and `index` are sharded independently."""
    dim = normalize_axis(dim, x.rank, "dim")
    require(
        resize_dims(x, [dim], 1).shape == resize_dims(index, [dim], 1).shape,
        f"x is {x} and the index {index}, but their shapes may differ only in dimension {dim}",
    )
    others = tuple(d for d in range(x.rank) if d != dim)
    numbers = GatherDims((), (dim,), (dim,), others, others)
    return _build_lookup(AxisLookup, x, index, index.shape, numbers)


@named("GatherNd")
def _build_gather_nd(x: TensorType, indices: TensorType) -> OpInfo:
    require(
        indices.rank and 1 <= indices.shape[-1] <= x.rank,
        f"the indices are {indices}, but for {x} their last size must be from 1 to {x.rank}",
    )
    indexed = tuple(range(indices.shape[-1]))
    shape = (*indices.shape[:-1], *x.shape[len(indexed) :])
    numbers = GatherDims(tuple(range(indices.rank - 1, len(shape))), indexed, indexed)
    return _build_lookup(Lookup, x, indices, shape, numbers)
