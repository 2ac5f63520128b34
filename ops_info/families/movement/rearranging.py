"""Ops that split, concatenate or reorder a tensor along some dimensions, at static offsets."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...._support.lazy import jnp, lax
from ....cluster import Collective
from ....device_kernels.halo_exchange import Route, cache_route, find_route, list_shard_intervals
from ....layouts import Array, Exchange, Shape, TensorType
from ...attributes import normalize_axes, normalize_axis, require, resize_dims
from ...base import Fusion, OpInfo, Shard
from ...dimwise import DimwiseOp, RoutedDimwiseOp
from ...index_maps import MAX_RUNS, IndexMap, Patch, Run, make_shift_runs
from ...padded_shapes import Extents, PaddedShape, compute_padded_shape
from ...registry import named, primitive
from ...rule import Cut, Dim, Factor, Rule, factors

_MAX_SPLIT_OUTPUTS = 2**20


@cache_route
def _find_regroup_route(
    input_sizes: tuple[int, ...], output_sizes: tuple[int, ...], shard_count: int
) -> Route | None:
    return find_route(
        list_shard_intervals(input_sizes, shard_count),
        list_shard_intervals(output_sizes, shard_count),
    )


@primitive("split", "concatenate")
class Regroup(RoutedDimwiseOp):
    """Split and concatenate: inputs and outputs are equal once each is joined along `axis`."""

    only_moves = True

    @property
    def axis(self) -> int:
        return self.params["axis" if "axis" in self.params else "dimension"]

    def list_modified_dims(self) -> Collection[int]:
        return [self.axis]

    def get_route(self, dim: int, shard_count: int) -> Route | None:
        sizes = (tuple([x.shape[dim] for x in side]) for side in (self.inputs, self.outputs))
        return _find_regroup_route(*sizes, shard_count)

    def list_index_maps(self, known: Mapping[int, np.ndarray]) -> Sequence[IndexMap] | None:
        def compute_offsets(side: Sequence[TensorType]) -> Iterable[int]:
            return itertools.accumulate((x.shape[self.axis] for x in side), initial=0)

        def make_patch(i: int, shift: int, shape: Shape) -> Patch:
            input_shape = self.inputs[i].shape
            shifts = [shift * (dim == self.axis) for dim in range(len(shape))]
            return Patch(i, input_shape, list(map(make_shift_runs, input_shape, shifts, shape)))

        sources = list(zip(range(len(self.inputs)), compute_offsets(self.inputs)))
        return [
            IndexMap(y.shape, [make_patch(i, start - offset, y.shape) for i, start in sources])
            for y, offset in zip(self.outputs, compute_offsets(self.outputs))
        ]

    def fold_constants(self, *inputs: np.ndarray) -> np.ndarray | None:
        return np.concatenate(inputs, self.axis) if len(self.outputs) == 1 else None

    def kernel(self, shard: Shard, *inputs: Array) -> Any:
        if not shard.communicates:
            return self.apply(*inputs)
        joined = self.exchange_halos(shard, lax.concatenate(inputs, self.axis))
        return lax.split(joined, [y.shape[self.axis] for y in shard.outputs], self.axis)


@primitive("rev")
class Reverse(DimwiseOp):
    only_moves = True
    padded_cuts = Cut.FREE, Cut.EXCHANGE

    def list_modified_dims(self) -> Collection[int]:
        return self.params["dimensions"]

    def list_index_maps(self, known: Mapping[int, np.ndarray]) -> Sequence[IndexMap] | None:
        """Each reversed index needs its own run, so only short dimensions (ghost cells) qualify."""
        shape = self.inputs[0].shape
        if any(shape[dim] > MAX_RUNS for dim in self.list_modified_dims()):
            return None
        runs = [make_shift_runs(size, 0, size) for size in shape]
        for dim in self.list_modified_dims():
            runs[dim] = tuple(Run(i, 1, shape[dim] - 1 - i) for i in range(shape[dim]))
        return [IndexMap(shape, [Patch(0, shape, runs)])]

    def get_padded_shapes(self, extents: Extents) -> Sequence[PaddedShape]:
        """The padding is reversed together with the valid elements."""
        frame = compute_padded_shape(self.inputs[0], extents)
        starts = [
            e.padded_size - e.stop if d in self.list_modified_dims() else e.start
            for d, e in enumerate(frame)
        ]
        return [frame, tuple(e._replace(start=start) for e, start in zip(frame, starts))]

    def kernel(self, shard: Shard, x: Array) -> Array:
        if not shard.communicates:
            return self.apply(x)
        group = shard.along(*self.list_modified_dims())
        return group.permute(self.apply(x), [(i, group.size - 1 - i) for i in range(group.size)])

    def exchanges(self, shard: Shard) -> list[Exchange]:
        axes = shard.along(*self.list_modified_dims()).axes
        return [Exchange(Collective.PERMUTE, axes, shard.inputs[0].nbytes)]


@primitive("tile")
class Tile(OpInfo):
    """A tiled dimension is sharded at copy boundaries, so each device creates its local copies."""

    padded_cuts = (Cut.FREE,)
    only_moves = True
    fusion = Fusion.LOOP

    def declare(self) -> Rule:
        reps = self.params["reps"]
        dims = [Factor(size=0 if copies == 1 else copies) for copies in reps]
        source = [dim if copies == 1 else None for dim, copies in zip(dims, reps)]
        return Rule([source[len(reps) - self.inputs[0].rank :]], [dims], [[0]], grid=dims)

    @property
    def strategy_dims(self) -> Sequence[Sequence[Dim]]:
        return self.rule.outputs

    def kernel(self, shard: Shard, x: Array) -> Array:
        pairs = zip(self.params["reps"], self.factors)
        return jnp.tile(x, [n if n == 1 else n // shard.get_group(dim).size for n, dim in pairs])


@primitive("stack", "unstack")
class Stack(OpInfo):
    """The stacked operand has an extra dimension, `params["axis"]`, which is never sharded."""

    padded_cuts = (Cut.FREE,)
    only_moves = True
    fusion = Fusion.LOOP

    def declare(self) -> Rule:
        dims = factors(min(self.inputs[0].rank, self.outputs[0].rank))
        stacked: list[Dim] = [*dims]
        stacked.insert(self.params["axis"], None)
        inputs, outputs = (
            [dims if x.rank == len(dims) else stacked for x in side]
            for side in (self.inputs, self.outputs)
        )
        return Rule(inputs, outputs, linear=[range(len(inputs))])


@named("Split")
def _build_split(x: TensorType, *, axis: int = 0, output_num: int = 1) -> OpInfo:
    axis = normalize_axis(axis, x.rank)
    require(
        output_num > 0 and x.shape[axis] % output_num == 0,
        f"dimension {axis} has size {x.shape[axis]}, which output_num {output_num} does not divide",
    )
    require(
        output_num <= _MAX_SPLIT_OUTPUTS,
        f"output_num is {output_num}; give at most {_MAX_SPLIT_OUTPUTS}",
    )
    parts = [resize_dims(x, [axis], x.shape[axis] // output_num)] * output_num
    return Regroup([x], parts, lambda x: jnp.split(x, output_num, axis), {"axis": axis})


def _require_matching_types(inputs: Sequence[TensorType], except_dims: Sequence[int] = ()) -> None:
    where = "".join(f" outside dimension {dim}" for dim in except_dims)
    for i, x in enumerate(inputs):
        require(
            x.rank == inputs[0].rank
            and resize_dims(x, except_dims, 0) == resize_dims(inputs[0], except_dims, 0),
            f"input 0 is {inputs[0]} and input {i} is {x}, but they must match{where}",
        )


@named("Concat")
def _build_concat(first: TensorType, *others: TensorType, axis: int = 0) -> OpInfo:
    axis, inputs = normalize_axis(axis, first.rank), [first, *others]
    _require_matching_types(inputs, [axis])
    result = resize_dims(first, [axis], sum(x.shape[axis] for x in inputs))
    return Regroup(inputs, [result], lambda *xs: jnp.concatenate(xs, axis), {"axis": axis})


@named("Stack")
def _build_stack(first: TensorType, *others: TensorType, axis: int = 0) -> OpInfo:
    axis, inputs = normalize_axis(axis, first.rank + 1), [first, *others]
    _require_matching_types(inputs)
    result = first.shaped((*first.shape[:axis], len(inputs), *first.shape[axis:]))
    return Stack(inputs, [result], lambda *xs: jnp.stack(xs, axis), {"axis": axis})


@named("Unstack")
def _build_unstack(x: TensorType, *, axis: int = 0) -> OpInfo:
    axis = normalize_axis(axis, x.rank)
    require(x.shape[axis], f"dimension {axis} of {x} is empty, so there would be no output")
    parts = [resize_dims(x, [axis], None)] * x.shape[axis]
    return Stack([x], parts, lambda x: jnp.unstack(x, axis=axis), {"axis": axis})


@named("ReverseV2")
def _build_reverse(x: TensorType, *, axis: int | Sequence[int]) -> OpInfo:
    axes = normalize_axes(axis, x.rank)
    return Reverse([x], [x], lambda x: jnp.flip(x, axes), {"dimensions": axes})


@named("Tile")
def _build_tile(x: TensorType, *, multiples: Sequence[int]) -> OpInfo:
    require(min(multiples, default=1) >= 1, f"multiples {list(multiples)} must all be 1 or more")
    rank = max(x.rank, len(multiples))
    reps, shape = ((1,) * (rank - len(sizes)) + tuple(sizes) for sizes in (multiples, x.shape))
    result = x.shaped([copies * size for copies, size in zip(reps, shape)])
    return Tile([x], [result], lambda x: jnp.tile(x, reps), {"reps": reps})
