"""The ops that padding and ghost cells lower to: copying runs of elements, and masking."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ...._support.lazy import jnp, lax
from ....cost_model import Count
from ....device_kernels.halo_exchange import (
    Interval,
    Route,
    cache_route,
    find_route,
    list_shard_intervals,
)
from ....device_kernels.send_rounds import Message, pack_first_fit
from ....layouts import Array, Group, TensorType
from ....layouts.dtypes import is_all_zero_bits
from ...attributes import INDEX, resize_dims
from ...base import Fusion, OpInfo, Shard
from ...index_maps import Run, Runs
from ...padded_shapes import PaddedShape, to_padded_type
from ...registry import from_kernel
from ...rule import Cut, Rule, factors
from .cropping import MIN_SIZE_RATIO, Cropping
from .dynamic_slicing import DynamicUpdateSlice

Box = Mapping[int, tuple[int, int]]  # Dimension -> (start, stop); omits fully covered dimensions.


class Remap(Cropping):
    """Copies `params["runs"]`, keyed by dimension. Optional input 1 fills the other elements.

    If the shard count does not divide the input, it is replicated and sliced on each device.
    """

    padded_cuts = Cut.FREE, Cut.EXCHANGE

    def list_modified_dims(self) -> Collection[int]:
        return self.params["runs"]

    def list_linear_groups(self) -> list[list[int]]:
        return [[0]] if len(self.inputs) == 1 or is_all_zero_bits(self.literals.get(1, 1)) else []

    def get_shardable_sizes(self) -> Sequence[int]:
        pairs = zip(self.inputs[0].shape, self.outputs[0].shape)
        if len(self.inputs) > 1:
            return self.outputs[0].shape
        return [before if after * MIN_SIZE_RATIO <= before else after for before, after in pairs]

    def get_routed_groups(self, shard: Shard) -> dict[int, Group]:
        return {dim: shard.along(dim) for dim in self.list_modified_dims()}

    def get_route(self, dim: int, shard_count: int) -> Route | None:
        sizes = self.inputs[0].shape[dim], self.outputs[0].shape[dim]
        return _find_remap_route(*sizes, self.params["runs"][dim], shard_count)

    def kernel(self, shard: Shard, x: Array, fill: Array = None) -> Array:
        return self.exchange_halos(shard, x, fill)

    def get_padded_params(self, frames: Sequence[PaddedShape]) -> dict[str, Any]:
        before, after, runs = frames[0], frames[-1], {}
        for dim, old in self.params["runs"].items():
            target, source = after[dim].start, before[dim].start
            runs[dim] = tuple(Run(r.target + target, r.length, r.source + source) for r in old)
        return {"runs": runs}

    @property
    def is_identity(self) -> bool:
        """True, for example, for a grid interior stored at the same offsets as the full grid."""
        in_place = (r.source == r.target for runs in self.params["runs"].values() for r in runs)
        return [*self.inputs] == [*self.outputs] and all(in_place)

    def flops(self) -> float:
        return self.outputs[0].size

    def count_traffic_bytes(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return inputs[0] * min(self.outputs[0].size / self.inputs[0].size, 1) + outputs[0]


@cache_route
def _find_remap_route(
    input_size: int, output_size: int, runs: Runs, shard_count: int
) -> Route | None:
    if input_size % shard_count == output_size % shard_count == 0:
        width = output_size // shard_count
        required = [
            Interval(p.source, p.source + p.length, p.receiver, p.target)
            for p in _split_runs_by_device(runs, width)
        ]
        route = find_route(list_shard_intervals([input_size], shard_count), required)
        return route and route._replace(width=width)
    if input_size % shard_count:
        return Route(
            pack_first_fit(_split_runs_by_device(runs, output_size // shard_count)),
            [],
            output_size // shard_count,
        )
    mirrored = _split_runs_by_device(
        [Run(r.source, r.length, r.target) for r in runs], input_size // shard_count
    )
    messages = [
        message._replace(source=message.target, target=message.source) for message in mirrored
    ]
    return Route(pack_first_fit(messages), [], output_size)


def _split_runs_by_device(runs: Sequence[Run], width: int) -> list[Message]:
    """Splits `runs` at target shard boundaries. Sources are global, and targets are local."""
    messages = []
    for target, length, source in runs:
        for device in range(target // width, (target + length - 1) // width + 1):
            start, stop = max(target, device * width), min(target + length, (device + 1) * width)
            source_start = source + start - target
            messages.append(
                Message(stop - start, device, source_start, device, start - device * width)
            )
    return messages


def build_remap(
    name: str, inputs: Sequence[TensorType], shape: Sequence[int], runs: Mapping[int, Runs]
) -> OpInfo:
    op = from_kernel(Remap, inputs, [inputs[0].shaped(shape)], runs=runs)
    op.name = name
    return op


@functools.lru_cache(maxsize=4096)
def build_dim_remap(
    tensor: TensorType,
    dim: int,
    size: int,
    runs: Runs,
    has_fill: bool = False,
    is_zero_fill: bool = False,
) -> OpInfo:
    """Cached, so that equal remaps share one op-info, are merged and are costed once."""
    inputs = [tensor, tensor.shaped(())] if has_fill else [tensor]
    op = build_remap("remap", inputs, resize_dims(tensor, [dim], size).shape, {dim: runs})
    op.literals = {1: 0} if is_zero_fill else {}
    return op


def build_resize(tensor: TensorType, before: PaddedShape, after: PaddedShape) -> OpInfo:
    """Copies the valid elements into another padded shape, and fills its padding with zeros."""
    pairs = enumerate(zip(before, after))
    runs = {dim: (Run(new.start, new.size, old.start),) for dim, (old, new) in pairs if old != new}
    return build_remap(
        "resize", [to_padded_type(tensor, before)], to_padded_type(tensor, after).shape, runs
    )


def _select_inside_box(shard: Shard, inside: Array, outside: Array) -> Array:
    """Selects `inside` for the elements within the op's `params["box"]`, else `outside`."""
    conditions, op = [], shard.op
    for dim, (start, stop) in op.params["box"].items():
        position = lax.broadcasted_iota("int32", inside.shape, dim) + shard.offset(dim)
        conditions += [position >= start] if start else []
        conditions += [position < stop] if stop < op.inputs[0].shape[dim] else []
    return jnp.where(functools.reduce(jnp.logical_and, conditions, True), inside, outside)


class Mask(OpInfo):
    """Overwrites the padding with `params["fill"]`."""

    fusion = Fusion.LOOP
    only_moves = True

    def declare(self) -> Rule:
        dims = factors(self.inputs[0].rank)
        return Rule([dims], [dims], [[0]] if is_all_zero_bits(self.params["fill"]) else [])

    def kernel(self, shard: Shard, x: Array) -> Array:
        return _select_inside_box(shard, x, np.asarray(self.params["fill"]).astype(x.dtype))


def build_mask(tensor: TensorType, frame: PaddedShape, dims: Collection[int], fill: Any) -> OpInfo:
    stored, box = to_padded_type(tensor, frame), {d: (frame[d].start, frame[d].stop) for d in dims}
    op = from_kernel(Mask, [stored], [stored], box=box, fill=fill)
    op.name = "mask"
    return op


class BoxUpdate(DynamicUpdateSlice):
    """Inside the box, replaces elements by the update, or applies `params["combine"]` to both."""

    def kernel(self, shard: Shard, x: Array, update: Array, *starts: Array) -> Array:
        return self.write_local_window(shard, x, update, starts)

    def merge_update(self, shard: Shard, old: Array, new: Array) -> Array:
        combine = self.params["combine"]
        return _select_inside_box(shard, getattr(jnp, combine)(old, new) if combine else new, old)

    def list_index_maps(self, known: Mapping[int, np.ndarray]) -> None:
        return None

    def get_padded_params(self, frames: Sequence[PaddedShape]) -> dict[str, Any]:
        frame, box = frames[0], self.params["box"].items()
        return {"box": {d: (a + frame[d].start, b + frame[d].start) for d, (a, b) in box}}


class ElementwiseBoxUpdate(BoxUpdate):
    """An elementwise box update, for an update with the same shape as the tensor."""

    fusion = Fusion.LOOP
    updates_in_place = False

    def declare(self) -> Rule:
        dims = factors(self.inputs[0].rank)
        return Rule([dims, dims], [dims])

    def kernel(self, shard: Shard, base: Array, update: Array) -> Array:
        return self.merge_update(shard, base, update)

    def count_traffic_bytes(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return sum(inputs) + sum(outputs)

    def flops(self) -> float:
        return self.outputs[0].size


@functools.lru_cache(maxsize=4096)
def build_box_update(
    base: TensorType,
    update: TensorType,
    box: tuple[tuple[int, tuple[int, int]], ...],
    combine: str | None,
) -> OpInfo:
    """If `update` is smaller than `base`, the op also accepts one start index per dimension."""
    starts = [] if update == base else [TensorType((), INDEX)] * base.rank
    info = BoxUpdate if starts else ElementwiseBoxUpdate
    op = from_kernel(info, [base, update, *starts], [base], box=dict(box), combine=combine)
    op.name = "overlay"
    return op
