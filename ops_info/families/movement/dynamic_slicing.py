"""Reading and writing a window whose position is known only at run time."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...._support.lazy import jnp, lax
from ....cost_model import Count
from ....device_kernels.indices import clamp_indices, take_with_mask, to_signed
from ....layouts import Array, Shape
from ....layouts.dtypes import apply_mask
from ... import index_maps
from ...base import Fusion, OpInfo, Shard
from ...index_maps import IndexMap, make_update_map
from ...padded_shapes import PaddedShape
from ...registry import primitive
from ...rule import Cut, Dim, Factor, Rule, factors


def _get_window_dims(
    full_shape: Sequence[int], window: Sequence[int], dims: Sequence[Factor]
) -> list[Dim]:
    return [dim if n == m else None for n, m, dim in zip(full_shape, window, dims)]


def _list_sliced_dims(full_shape: Sequence[int], window: Sequence[int]) -> list[int]:
    return [dim for dim, (n, m) in enumerate(zip(full_shape, window)) if n != m]


def _clamp_starts(
    frame: PaddedShape, window: Sequence[int], starts: Sequence[Array]
) -> list[Array]:
    """Clamps `starts` so that the window covers only valid elements, unless it spans padding."""
    return [
        clamp_indices(start, extent.size - length) + extent.start
        if length < extent.padded_size
        else 0 * to_signed(start)
        for start, extent, length in zip(starts, frame, window)
    ]


def _find_static_starts(
    op: OpInfo, window: Shape, known: Mapping[int, np.ndarray]
) -> list[int] | None:
    starts = range(len(op.inputs) - len(window), len(op.inputs))
    if not all(i in known for i in starts):
        return None
    sizes = zip(starts, op.inputs[0].shape, window)
    return [min(max(int(known[i]), 0), size - length) for i, size, length in sizes]


@primitive("dynamic_slice")
class DynamicSlice(OpInfo):
    """Along a sharded dimension, each device returns its local elements and zeros for the rest."""

    padded_cuts = tuple(Cut)
    only_moves = True
    fusion = Fusion.LOOP

    def declare(self) -> Rule:
        full_shape, window = self.inputs[0].shape, self.outputs[0].shape
        dims = factors(len(full_shape), Cut.SUM, only=_list_sliced_dims(full_shape, window))
        return Rule([dims, *[[]] * len(full_shape)], [_get_window_dims(full_shape, window, dims)])

    def kernel(self, shard: Shard, x: Array, *starts: Array) -> Array:
        full_shape, window = self.inputs[0].shape, self.outputs[0].shape
        origin = _clamp_starts(self.get_padded_shape(0), window, starts)
        for dim in _list_sliced_dims(full_shape, window):
            if shard.along(dim).axes:
                positions = origin[dim] + jnp.arange(window[dim]) - shard.offset(dim)
                x, is_local = take_with_mask(x, positions, dim)
                x, origin[dim] = apply_mask(is_local, x), 0 * origin[dim]
        return lax.dynamic_slice(x, origin, shard.outputs[0].shape, allow_negative_indices=False)

    def list_index_maps(self, known: Mapping[int, np.ndarray]) -> Sequence[IndexMap] | None:
        origin = _find_static_starts(self, shape := self.outputs[0].shape, known)
        return (
            None
            if origin is None
            else [index_maps.make_slice_map(self.inputs[0].shape, origin, shape)]
        )

    def count_traffic_bytes(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return 2 * outputs[0]

    def flops(self) -> float:
        return 0


@primitive("dynamic_update_slice")
class DynamicUpdateSlice(OpInfo):
    """Along a sharded dimension, each device writes the part of the update within its shard."""

    padded_cuts = tuple(Cut)
    updates_in_place = True

    def declare(self) -> Rule:
        full_shape, window = self.inputs[0].shape, self.inputs[1].shape
        dims = factors(len(full_shape))
        return Rule(
            [dims, _get_window_dims(full_shape, window, dims), *[[]] * len(full_shape)], [dims]
        )

    def kernel(self, shard: Shard, x: Array, update: Array, *starts: Array) -> Array:
        if self._list_sharded_window_dims(shard) and self.inputs[1].size:
            return self.write_local_window(shard, x, update, starts)
        return self.apply(
            x, update, *_clamp_starts(self.get_padded_shape(0), self.inputs[1].shape, starts)
        )

    def _list_sharded_window_dims(self, shard: Shard) -> list[int]:
        full_shape, window = self.inputs[0].shape, self.inputs[1].shape
        return [dim for dim in _list_sliced_dims(full_shape, window) if shard.along(dim).axes]

    def merge_update(self, shard: Shard, old: Array, new: Array) -> Array:
        return new

    def write_local_window(
        self, shard: Shard, x: Array, update: Array, starts: Sequence[Array]
    ) -> Array:
        window = self.inputs[1].shape
        origin = _clamp_starts(self.get_padded_shape(0), window, starts)
        is_updated = np.True_
        for dim in self._list_sharded_window_dims(shard):
            length = min(window[dim], x.shape[dim])
            start = origin[dim] - shard.offset(dim)
            origin[dim] = jnp.clip(start, 0, x.shape[dim] - length)
            update, is_local = take_with_mask(update, origin[dim] - start + jnp.arange(length), dim)
            is_updated = is_local & is_updated
        old = lax.dynamic_slice(x, origin, update.shape)
        update = jnp.where(is_updated, self.merge_update(shard, old, update), old)
        return lax.dynamic_update_slice(x, update, origin)

    def list_index_maps(self, known: Mapping[int, np.ndarray]) -> Sequence[IndexMap] | None:
        origin = _find_static_starts(self, shape := self.inputs[1].shape, known)
        return None if origin is None else [make_update_map(self.inputs[0].shape, origin, shape, 1)]

    def count_traffic_bytes(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return 2 * inputs[1]

    def flops(self) -> float:
        return 0
