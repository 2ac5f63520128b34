"""Slicing and padding. Only elements that change devices are sent."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...._support.lazy import jnp, lax
from ....cost_model import Count
from ....device_kernels.halo_exchange import (
    Interval,
    Route,
    cache_route,
    find_halo_route,
    find_route,
    list_shard_intervals,
)
from ....device_kernels.indices import take_with_mask
from ....layouts import Array, Axes, DeviceMatrix, Group, Layout, TensorType
from ....layouts.dtypes import apply_mask, is_all_zero_bits
from ...attributes import require
from ...base import OpInfo, Shard
from ...dimwise import RoutedDimwiseOp
from ...index_maps import IndexMap, make_slice_map
from ...padded_shapes import Extents, PaddedShape, compute_padded_shape
from ...registry import named, primitive
from ...rule import Rule, factors
from ...strategy import Strategy, enumerate_strategies

MIN_SIZE_RATIO = 4


class Cropping(RoutedDimwiseOp):
    """A much shorter input or output may stay unsharded if the shard count does not divide it.

    Each device then contributes its local part of a short output, which becomes a partial sum.
    """

    only_moves = True

    def get_shardable_sizes(self) -> Sequence[int]:
        """Returns, per input dimension, the size that its shard count must divide."""
        raise NotImplementedError

    def _select_shardable_sizes(
        self, short_sizes: Sequence[int], long_sizes: Sequence[int]
    ) -> list[int]:
        sizes = zip(short_sizes, long_sizes, self.structure.sizes)
        return [size if short * MIN_SIZE_RATIO <= size else common for short, size, common in sizes]

    def can_return_partial_sums(self, partial_inputs: Collection[int]) -> bool:
        pairs = zip(self.get_shardable_sizes(), self.rule.inputs[0])
        sizes = dict(zip(self.rule.outputs[0], self.outputs[0].shape))
        is_indivisible = any(sizes.get(dim, 1) % size for size, dim in pairs if size)
        return (
            is_indivisible and self._allows_unsharded_operand
        ) or super().can_return_partial_sums(partial_inputs)

    @property
    def _allows_unsharded_operand(self) -> bool:
        return all(x.is_shardable and not x.on_host for x in (self.inputs[0], self.outputs[0]))

    def derive_strategy(self, matrix: DeviceMatrix, axes: Sequence[Axes]) -> Strategy:
        return self._drop_indivisible_axes(super().derive_strategy(matrix, axes))

    def list_strategies(
        self, matrix: DeviceMatrix, partial_inputs: Collection[int] = (), any_order: bool = False
    ) -> tuple[Strategy, ...]:
        sizes = (
            self.get_shardable_sizes() if self._allows_unsharded_operand else self.structure.sizes
        )
        structure = self._specialize_structure(matrix, sizes, partial_inputs)
        strategies = enumerate_strategies(structure, matrix, any_order)
        if any(n % size for n, size in zip(self.structure.sizes, structure.sizes)):
            strategies = map(self._drop_indivisible_axes, strategies)
        return tuple(s for s in strategies if not Shard(self, s).check_support())

    def _drop_indivisible_axes(self, strategy: Strategy) -> Strategy:
        def restrict_layout(layout: Layout, tensor: TensorType) -> Layout:
            pairs = zip(tensor.shape, layout.dims)
            dims = [
                () if size % strategy.matrix.count_devices(axes) else axes for size, axes in pairs
            ]
            return layout._replace(dims=tuple(dims))

        inputs = tuple(map(restrict_layout, strategy.inputs, self.inputs))
        (output,) = map(restrict_layout, strategy.outputs, self.outputs)
        dropped_axes = (
            set(inputs[0].split_axes) - set(output.split_axes)
            if self._allows_unsharded_operand
            else set()
        )
        output = output._replace(partial=tuple(sorted({*output.partial, *dropped_axes})))
        return strategy._replace(inputs=inputs, outputs=(output,))


@cache_route
def _find_slice_route(size: int, indices: range, shard_count: int) -> Route | None:
    """Positions index the selected elements in ascending order; devices have dropped the rest."""
    lowest, stride = min(indices[0], indices[-1]), abs(indices.step)
    bounds = [
        -((lowest - device * size // shard_count) // stride) for device in range(shard_count + 1)
    ]
    available = [
        Interval(bounds[device], bounds[device + 1], device) for device in range(shard_count)
    ]
    required = list_shard_intervals([len(indices)], shard_count)
    if indices.step < 0:
        required = [
            stretch._replace(device=shard_count - 1 - stretch.device) for stretch in required
        ]
    return find_route(available, required)


@primitive("slice")
class Slice(Cropping):
    @cached_property
    def index_ranges(self) -> Sequence[range]:
        starts, limits = self.params["start_indices"], self.params["limit_indices"]
        return list(map(range, starts, limits, self.params["strides"] or [1] * len(starts)))

    def list_modified_dims(self) -> Collection[int]:
        return [
            dim for dim, n in enumerate(self.inputs[0].shape) if self.index_ranges[dim] != range(n)
        ]

    def declare(self) -> Rule:
        if self.outputs[0].size:
            return super().declare()
        # No element is read, so any input sharding is valid.
        return Rule([factors(self.inputs[0].rank)], [[None] * self.outputs[0].rank])

    def get_shardable_sizes(self) -> Sequence[int]:
        return self._select_shardable_sizes(list(map(len, self.index_ranges)), self.inputs[0].shape)

    def list_index_maps(self, known: Mapping[int, np.ndarray]) -> Sequence[IndexMap] | None:
        if any(indices.step != 1 for indices in self.index_ranges):
            return None
        starts = [indices.start for indices in self.index_ranges]
        return [make_slice_map(self.inputs[0].shape, starts, tuple(map(len, self.index_ranges)))]

    def get_padded_shapes(self, extents: Extents) -> Sequence[PaddedShape]:
        """Grows the input's padded shape, if necessary, to cover the output's padding."""
        input_shape, output_shape = (
            list(compute_padded_shape(self.inputs[0], extents)),
            compute_padded_shape(self.outputs[0], extents),
        )
        for dim, (indices, old, new) in enumerate(
            zip(self.index_ranges, input_shape, output_shape)
        ):
            start = max(old.start, new.start * indices.step - indices.start)
            last = start + indices.start + (new.padded_size - new.start - 1) * indices.step
            if (needed := max(last + 1, start + old.size)) > old.padded_size:
                old = old._replace(padded_size=needed + -needed % new.padded_size)
            input_shape[dim] = old._replace(start=start)
        return [tuple(input_shape), output_shape]

    def get_padded_params(self, frames: Sequence[PaddedShape]) -> dict[str, Any]:
        sides = list(zip(self.index_ranges, *frames))
        starts = [
            old.start + indices.start - new.start * indices.step for indices, old, new in sides
        ]
        limits = [
            start + (new.padded_size - 1) * t.step + 1 for start, (t, _, new) in zip(starts, sides)
        ]
        return {"start_indices": tuple(starts), "limit_indices": tuple(limits)}

    def get_route(self, dim: int, shard_count: int) -> Route | None:
        return _find_slice_route(self.inputs[0].shape[dim], self.index_ranges[dim], shard_count)

    def get_routed_groups(self, shard: Shard) -> dict[int, Group]:
        groups = super().get_routed_groups(shard).items()
        return {
            dim: group for dim, group in groups if len(self.index_ranges[dim]) % group.size == 0
        }

    def list_sent_types(self, shard: Shard) -> Sequence[TensorType]:
        shape, routed = list(shard.inputs[0].shape), self.get_routed_groups(shard)
        for dim in self.list_modified_dims():
            indices = self.index_ranges[dim]
            shape[dim] = -(-shape[dim] // abs(indices.step)) if dim in routed else len(indices)
        return [shard.inputs[0].shaped(shape)]

    def kernel(self, shard: Shard, x: Array) -> Array:
        if not self.outputs[0].size:
            return jnp.zeros(*self.outputs[0])
        shape, routed = self.list_sent_types(shard)[0].shape, self.get_routed_groups(shard)
        reversed_dims = [
            dim for dim in self.list_modified_dims() if self.index_ranges[dim].step < 0
        ]
        for dim in self.list_modified_dims():
            indices = self.index_ranges[dim][:: -1 if dim in reversed_dims else 1]
            start = indices.start - shard.offset(dim)
            if not shard.along(dim).axes:
                x = lax.slice_in_dim(x, start, min(indices.stop, x.shape[dim]), indices.step, dim)
            elif dim not in routed:
                x, is_local = take_with_mask(x, start + indices.step * jnp.arange(shape[dim]), dim)
                x = apply_mask(is_local, x)
            elif indices.step > 1:
                positions = start % indices.step + indices.step * jnp.arange(shape[dim])
                x = jnp.take(x, positions, dim, mode="clip")
        x = self.exchange_halos(shard, x)
        return (lax.rev(x, reversed_dims) if reversed_dims else x).reshape(shard.outputs[0].shape)

    def flops(self) -> float:
        return self.outputs[0].size

    def count_traffic_bytes(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return inputs[0] * self.outputs[0].size / max(self.inputs[0].size, 1) + outputs[0]


class Subscript(Slice):
    """NumPy basic indexing: strides may be negative, and dimensions may be added or dropped."""

    @cached_property
    def index_ranges(self) -> Sequence[range]:
        return self.params["taken"]

    def declare(self) -> Rule:
        rule = super().declare()
        result = [None if dim is None else rule.inputs[0][dim] for dim in self.params["origins"]]
        return rule._replace(outputs=[result])

    def apply_padding(self, extents: Extents) -> OpInfo:
        return self


@primitive("pad")
class Pad(Cropping):
    def list_modified_dims(self) -> Collection[int]:
        return [dim for dim, widths in enumerate(self.params["padding_config"]) if any(widths)]

    def list_linear_groups(self) -> list[list[int]]:
        return [[0]] if is_all_zero_bits(self.literals.get(1, 1)) else []

    def get_shardable_sizes(self) -> Sequence[int]:
        return self._select_shardable_sizes(self.inputs[0].shape, self.outputs[0].shape)

    def list_index_maps(self, known: Mapping[int, np.ndarray]) -> Sequence[IndexMap] | None:
        lows, _, interiors = np.reshape(self.params["padding_config"], (-1, 3)).T.tolist()
        if any(interiors) or len(self.inputs) == 1:
            return None
        starts = [-low for low in lows]
        return [
            make_slice_map(self.inputs[0].shape, starts, self.outputs[0].shape)._replace(fill=1)
        ]

    def get_route(self, dim: int, shard_count: int) -> Route | None:
        low, _, interior = self.params["padding_config"][dim]
        length = self.outputs[0].shape[dim] // shard_count
        return find_halo_route(
            self.inputs[0].shape[dim], shard_count, -low, length, length, interior + 1
        )

    def kernel(self, shard: Shard, x: Array, value: Array = 0) -> Array:
        value, routes = jnp.asarray(value, x.dtype), self.get_routes(shard)
        config = list(self.params["padding_config"])
        x = self.exchange_halos(shard, x, value)
        for dim, (low, _, interior) in enumerate(config):
            if dim in routes:
                config[dim] = (*routes[dim].padding, interior)
            elif dim in self.list_modified_dims() and shard.along(dim).axes:
                length, config[dim] = shard.outputs[0].shape[dim], (0, 0, 0)
                dilated = shard.along(dim).get_position() * length + jnp.arange(length) - low
                positions = jnp.where(dilated % (interior + 1), -1, dilated // (interior + 1))
                x, is_local = take_with_mask(x, positions, dim)
                x = jnp.where(is_local, x, value)
        return lax.pad(x, value, config)


def _build_subscript(x: TensorType, index: Sequence[Any]) -> OpInfo:
    """`index` contains integers, slices, None and at most one Ellipsis."""
    entries = list(index) if ... in index else [*index, ...]
    used = sum(entry is not None and entry is not ... for entry in entries)
    require(used <= x.rank, f"{used} dimensions are sliced, but the input is {x}")
    ellipsis_index = entries.index(...)
    entries[ellipsis_index : ellipsis_index + 1] = [slice(None)] * (x.rank - used)
    index_ranges: list[range] = []
    origins: list[int | None] = []
    for entry in entries:
        dim = len(index_ranges)
        if entry is None:
            origins.append(None)
        elif isinstance(entry, slice):
            index_ranges.append(range(x.shape[dim])[entry] or range(0))
            origins.append(dim)
        else:
            size = x.shape[dim]
            require(-size <= entry < size, f"begin is {entry}, but dimension {dim} has size {size}")
            index_ranges.append(range(entry % size, entry % size + 1))
    result = x.shaped([1 if dim is None else len(index_ranges[dim]) for dim in origins])
    return Subscript(
        [x], [result], lambda x: x[tuple(entries)], {"taken": index_ranges, "origins": origins}
    )


@named("Slice")
def _build_slice(x: TensorType, *, begin: Sequence[int], size: Sequence[int]) -> OpInfo:
    require(
        len(begin) == len(size) == x.rank,
        f"begin has {len(begin)} entries and size {len(size)}, but {x} needs {x.rank} of each",
    )
    ends = [dim_size if n == -1 else start + n for start, n, dim_size in zip(begin, size, x.shape)]
    for dim, (start, end, dim_size) in enumerate(zip(begin, ends, x.shape)):
        require(0 <= start <= end <= dim_size, f"{start}:{end} is outside dimension {dim} of {x}")
    return _build_subscript(x, list(map(slice, begin, ends)))


@named("StridedSlice")
def _build_strided_slice(
    x: TensorType,
    *,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int],
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> OpInfo:
    require(
        len(begin) == len(end) == len(strides),
        f"begin, end and strides have {len(begin)}, {len(end)} and {len(strides)} entries; "
        "give as many of each",
    )
    require(ellipsis_mask.bit_count() <= 1, f"ellipsis_mask {ellipsis_mask} may set only one bit")

    def make_index_entry(i: int) -> Any:
        if ellipsis_mask >> i & 1:
            return ...
        if new_axis_mask >> i & 1:
            return None
        if shrink_axis_mask >> i & 1:
            return begin[i]
        start = None if begin_mask >> i & 1 else begin[i]
        return slice(start, None if end_mask >> i & 1 else end[i], strides[i])

    return _build_subscript(x, [make_index_entry(i) for i in range(len(begin))])


@named("Pad")
def _build_pad(x: TensorType, *, paddings: Sequence[Sequence[int]]) -> OpInfo:
    require(
        len(paddings) == x.rank and all(len(pair) == 2 and min(pair) >= 0 for pair in paddings),
        f"paddings is {paddings}, but {x} needs {x.rank} pairs of widths from 0 up",
    )
    config = [(low, high, 0) for low, high in paddings]
    result = x.shaped([size + sum(pair) for size, pair in zip(x.shape, paddings)])

    def apply_op(x: Array) -> Array:
        return lax.pad(x, jnp.zeros((), x.dtype), config)

    return Pad([x], [result], apply_op, {"padding_config": config}, literals={1: 0})
