"""Ops that only change how a tensor is indexed: transpose, reshape and broadcast."""

import functools
import math
from collections.abc import Collection, Sequence

import numpy as np

from ...._support.lazy import jnp, lax
from ....cluster import Collective
from ....layouts import Array, Axes, DeviceMatrix, Exchange, Group, Layout, Shape, TensorType
from ...attributes import (
    normalize_axes,
    normalize_axis,
    require,
    resize_dims,
    validate_minimum,
    validate_shape,
)
from ...base import Fusion, OpInfo, Shard
from ...padded_shapes import Extents, PaddedShape, compute_padded_shape
from ...registry import from_kernel, named, primitive
from ...rule import Cut, Rule, Uncut, factors
from ...strategy import Strategy


@primitive("transpose")
class Transpose(OpInfo):
    padded_cuts = (Cut.FREE,)
    only_moves = True
    fusion = Fusion.VIEW

    def declare(self) -> Rule:
        dims = factors(self.inputs[0].rank)
        return Rule([dims], [[dims[i] for i in self.params["permutation"]]], linear=[[0]])


@primitive("broadcast_in_dim")
class Broadcast(OpInfo):
    padded_cuts = (Cut.FREE,)
    only_moves = True
    fusion = Fusion.LOOP
    is_shape_polymorphic = True  # pyright: ignore[reportAssignmentType]

    def declare(self) -> Rule:
        shape, dims = self.outputs[0].shape, factors(self.outputs[0].rank)
        pairs = zip(self.inputs[0].shape, self.params["broadcast_dimensions"])
        source = [dims[i] if size == shape[i] else Uncut(dims[i]) for size, i in pairs]
        # Reducing a partial sum after an expanding broadcast would send more bytes than before it.
        return Rule([source], [dims], [[0]] if self.inputs[0].size == self.outputs[0].size else [])

    def kernel(self, shard: Shard, x: Array) -> Array:
        return lax.broadcast_in_dim(x, shard.outputs[0].shape, self.params["broadcast_dimensions"])

    def fold_constants(self, x: np.ndarray) -> np.ndarray | None:
        shape, mapped_dims = self.outputs[0].shape, self.params["broadcast_dimensions"]
        new_dims = [dim for dim in range(len(shape)) if dim not in mapped_dims]
        return np.broadcast_to(np.expand_dims(x, tuple(new_dims)), shape)


@primitive("reshape", "squeeze")
class Reshape(OpInfo):
    """Keeps a sharding whose shards are also shards of one output dimension; gathers the others.

    That depends on the sizes of the device matrix axes, so the output has no factors.
    """

    only_moves = True
    is_shape_polymorphic = True  # pyright: ignore[reportAssignmentType]
    fusion = Fusion.VIEW

    def declare(self) -> Rule:
        dims = factors(self.inputs[0].rank, Cut.EXCHANGE)
        return Rule([dims], [[None] * self.outputs[0].rank], linear=[[0]])

    @property
    def _dim_order(self) -> Sequence[int]:
        transposed = self.name == "reshape" and self.params["dimensions"]
        return transposed or range(self.inputs[0].rank)

    @property
    def keeps_order(self) -> bool:
        return list(self._dim_order) == sorted(self._dim_order)

    def list_aligned_dims(self) -> list[tuple[int, int]]:
        """Returns the (input, output) dimension pairs whose preceding sizes have equal products."""
        if not self.keeps_order:
            return []
        before, after = (
            {math.prod(shape[:dim]): dim for dim, size in enumerate(shape) if size > 1}
            for shape, _ in (*self.inputs, *self.outputs)
        )
        return [(dim, after[outside]) for outside, dim in before.items() if outside in after]

    def get_padded_shapes(self, extents: Extents) -> Sequence[PaddedShape]:
        """Merged or split dimensions can be padded at the end of the major one, in proportion."""
        requested = [compute_padded_shape(x, extents) for x in (*self.inputs, *self.outputs)]
        before, after = (list(compute_padded_shape(x, {})) for x in (*self.inputs, *self.outputs))
        for i, j in self.list_aligned_dims():
            old, new = requested[0][i], requested[1][j]
            is_proportional = old.padded_size * new.size == new.padded_size * old.size
            if old == new or (is_proportional and not old.start and not new.start):
                before[i], after[j] = old, new
        return [tuple(before), tuple(after)]

    def _derive_output_layout(self, strategy: Strategy) -> Strategy:
        (source,), sizes, shape = strategy.inputs, strategy.matrix.sizes, self.outputs[0].shape
        dims: list[Axes] = [()] * len(shape)
        remaining = list(shape)
        # Per output dimension, the number of row-major blocks outside its next sharding axis.
        outside = [math.prod(shape[:dim]) for dim in range(len(shape))]
        before = 1
        for dim in self._dim_order:
            blocks = before
            for axis in source.dims[dim]:
                size = sizes[axis]
                matches = [
                    i for i, n in enumerate(outside) if n == blocks and remaining[i] % size == 0
                ]
                if not matches:
                    break
                dims[matches[0]] += (axis,)
                remaining[matches[0]] //= size
                outside[matches[0]] = blocks = blocks * size
            before *= self.inputs[0].shape[dim]
        return strategy._replace(outputs=(Layout(tuple(dims), source.partial),))

    def _list_gathered_dims(self, strategy: Strategy) -> list[tuple[int, Group]]:
        output_axes = strategy.outputs[0].split_axes
        gathered_axes = [
            tuple(a for a in axes if a not in output_axes) for axes in strategy.inputs[0].dims
        ]
        return [
            (dim, Group(strategy.matrix, axes)) for dim, axes in enumerate(gathered_axes) if axes
        ]

    def derive_strategy(self, matrix: DeviceMatrix, axes: Sequence[Axes]) -> Strategy:
        return self._derive_output_layout(super().derive_strategy(matrix, axes))

    def list_strategies(
        self, matrix: DeviceMatrix, partial_inputs: Collection[int] = (), any_order: bool = False
    ) -> tuple[Strategy, ...]:
        """Leaves gathers to redistribution, unless `any_order` is set, as a pin may need one."""
        strategies = map(
            self._derive_output_layout, super().list_strategies(matrix, partial_inputs, any_order)
        )
        return tuple(
            s
            for s in strategies
            if any_order or len(s.inputs[0].split_axes) == len(s.outputs[0].split_axes)
        )

    def kernel(self, shard: Shard, x: Array) -> Array:
        for dim, group in self._list_gathered_dims(shard.strategy):
            x = group.all_gather(x, dim)
        return lax.reshape(x, shard.outputs[0].shape, self._dim_order)

    def exchanges(self, shard: Shard) -> list[Exchange]:
        exchanges, nbytes = [], shard.inputs[0].nbytes
        for _, group in self._list_gathered_dims(shard.strategy):
            exchanges.append(Exchange(Collective.ALL_GATHER, group.axes, nbytes))
            nbytes *= group.size
        return exchanges


@functools.lru_cache(maxsize=4096)
def build_reshape(tensor: TensorType, shape: Shape) -> OpInfo:
    apply, params = lambda x: jnp.reshape(x, shape), {"dimensions": None}
    return Reshape([tensor], [tensor.shaped(shape)], apply, params, "reshape")


class UnitDimReshape(OpInfo):
    """Adds or drops dimensions of size 1. `params["sources"]` has None for a new one."""

    padded_cuts = (Cut.FREE,)
    only_moves = True
    fusion = Fusion.VIEW

    def declare(self) -> Rule:
        dims = factors(self.inputs[0].rank)
        result = [None if i is None else dims[i] for i in self.params["sources"]]
        return Rule([dims], [result], linear=[[0]])

    def kernel(self, shard: Shard, x: Array) -> Array:
        return x.reshape(shard.outputs[0].shape)


class Repeat(OpInfo):
    """The copies of an element are adjacent, so they stay on its device."""

    fusion = Fusion.LOOP

    def declare(self) -> Rule:
        dims = factors(self.inputs[0].rank)
        return Rule([dims], [dims])


@named("Transpose")
def _build_transpose(x: TensorType, *, perm: Sequence[int]) -> OpInfo:
    require(len(perm) == x.rank, f"perm {perm} has {len(perm)} entries, but the input is {x}")
    order = normalize_axes(perm, x.rank, "perm")
    result = x.shaped([x.shape[i] for i in order])
    return Transpose([x], [result], lambda x: jnp.transpose(x, order), {"permutation": order})


@named("Reshape")
def _build_named_reshape(x: TensorType, *, shape: Sequence[int]) -> OpInfo:
    """Keeps a sharding whose shards are also shards of the output. Gathers any other."""
    known_size = math.prod(size for size in shape if size != -1)
    sizes = [x.size // known_size if size == -1 and known_size else size for size in shape]
    require(
        math.prod(sizes) == x.size and min(sizes, default=0) >= 0,
        f"shape {list(shape)} cannot hold the {x.size} elements of {x}",
    )
    return Reshape([x], [x.shaped(validate_shape(sizes))], lambda x: jnp.reshape(x, sizes))


def _build_unit_dim_reshape(x: TensorType, sources: Sequence[int | None]) -> OpInfo:
    result = x.shaped([1 if i is None else x.shape[i] for i in sources])
    return from_kernel(UnitDimReshape, [x], [result], sources=sources)


@named("ExpandDims")
def _build_expand_dims(x: TensorType, *, axis: int) -> OpInfo:
    axis = normalize_axis(axis, x.rank + 1)
    return _build_unit_dim_reshape(x, [*range(axis), None, *range(axis, x.rank)])


@named("Squeeze")
def _build_squeeze(x: TensorType, *, axis: int | Sequence[int] = ()) -> OpInfo:
    """An empty `axis` means every dimension of size 1."""
    ones = [dim for dim, size in enumerate(x.shape) if size == 1]
    axes = normalize_axes(axis, x.rank) or ones
    require(set(axes) <= set(ones), f"axis is {axis}, but {x} has size 1 only in dimensions {ones}")
    return _build_unit_dim_reshape(x, [dim for dim in range(x.rank) if dim not in axes])


@named("BroadcastTo")
def _build_broadcast_to(x: TensorType, *, shape: Sequence[int]) -> OpInfo:
    """A size of -1 keeps the input's size."""
    new_dim_count = len(shape) - x.rank
    require(
        new_dim_count >= 0
        and all(
            size == 1 or target in (size, -1)
            for size, target in zip(x.shape, shape[new_dim_count:])
        ),
        f"{x} does not broadcast to {list(shape)}; from the right, its sizes must be equal or 1",
    )
    tail = [
        size if target == -1 else target for size, target in zip(x.shape, shape[new_dim_count:])
    ]
    result = x.shaped(validate_shape([*shape[:new_dim_count], *tail]))
    params = {"broadcast_dimensions": tuple(range(new_dim_count, result.rank))}
    return Broadcast([x], [result], lambda x: jnp.broadcast_to(x, result.shape), params)


@named("RepeatElements")
def _build_repeat_elements(x: TensorType, *, rep: int = 1, axis: int = 0) -> OpInfo:
    axis = normalize_axis(axis, x.rank)
    validate_minimum(1, rep=rep)
    return Repeat(
        [x], [resize_dims(x, [axis], rep * x.shape[axis])], lambda x: jnp.repeat(x, rep, axis)
    )
