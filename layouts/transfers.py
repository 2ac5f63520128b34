"""Redistribution steps, as one device runs them inside `jax.shard_map`."""

import math
from collections.abc import Sequence
from itertools import accumulate

from .._support.lazy import jax, jnp, lax
from ..cluster import Collective
from .collectives import Array, Group
from .device_matrix import Axes, DeviceMatrix
from .network import Network
from .steps import LocalStepKind, Step, compute_permutation


def run_steps(
    steps: Sequence[Step],
    shards: Sequence[Array],
    network: Network,
    repeat: int = 0,
    group: type[Group] = Group,
) -> list[Array]:
    """Convert this device's `shards` from each `step.before` to `step.after`.

    The steps have the same kind and axes, and are sent as one buffer. `repeat` counts earlier equal
    collectives, which XLA would otherwise merge with this one, keeping their result live.
    """
    spaces = [jax.typeof(x).memory_space for x in shards]
    if jax.memory.Space.Host in spaces:
        copies = jax.device_put(list(shards), jax.memory.Space.Device)
        return jax.device_put(run_steps(steps, copies, network, repeat), spaces)
    matrix, kind, axes = network.matrix, steps[0].kind, tuple(sorted(steps[0].axes))
    if isinstance(kind, LocalStepKind) or kind is Collective.PERMUTE:
        return [_run_unpacked(steps[0], shards[0], group(matrix, steps[0].axes))]
    if len(steps) == 1 and max(map(len, _diff_axes(steps[0]))) < 2:
        return [_run_unpacked(steps[0], shards[0], group(matrix, steps[0].axes), repeat)]

    packings = [_Packing(step, jnp.shape(x), matrix) for step, x in zip(steps, shards)]
    rows = jnp.concatenate([packing.pack_shard(x) for packing, x in zip(packings, shards)], axis=1)
    buffer = _run_collective(kind, group(matrix, axes), rows, [0], [0], repeat)
    gathers = kind in (Collective.ALL_GATHER, Collective.ALL_TO_ALL)
    rows = buffer.reshape(matrix.count_devices(axes) if gathers else 1, -1)
    starts = accumulate((packing.width for packing in packings), initial=0)
    return [p.unpack_shard(rows[:, start : start + p.width]) for p, start in zip(packings, starts)]


def _diff_axes(step: Step) -> tuple[dict[int, Axes], dict[int, Axes]]:
    """Per dimension, the axes that `step` adds to its sharding, and those that it removes."""
    changes = list(enumerate(zip(step.before.dims, step.after.dims)))
    added = {dim: new[len(old) :] for dim, (old, new) in changes if len(new) > len(old)}
    removed = {dim: old[len(new) :] for dim, (old, new) in changes if len(new) < len(old)}
    return added, removed


def _run_unpacked(step: Step, x: Array, group: Group, repeat: int = 0) -> Array:
    matrix, (added, removed) = group.matrix, _diff_axes(step)
    match step.kind:
        case LocalStepKind.MASK:
            return group.mask_to_first(x)
        case LocalStepKind.SLICE:
            return group.take_local_slice(x, *added)
        case Collective.PERMUTE:
            return group.permute(x, compute_permutation(step, matrix))
    return _run_collective(step.kind, group, x, list(added), list(removed), repeat)


def _run_collective(
    kind: Collective,
    group: Group,
    x: Array,
    split_dims: list[int],
    concat_dims: list[int],
    repeat: int = 0,
) -> Array:
    if repeat:
        reshaped = lax.optimization_barrier(jnp.reshape(x, jnp.shape(x) + (1,) * repeat))
        result = _run_collective(kind, group, reshaped, split_dims, concat_dims)
        return result.reshape(result.shape[:-repeat])
    match kind:
        case Collective.ALL_REDUCE:
            return group.all_reduce(x)
        case Collective.REDUCE_SCATTER:
            return group.reduce_scatter(x, *split_dims)
        case Collective.ALL_GATHER:
            return group.all_gather(x, *concat_dims)
    return group.all_to_all(x, *split_dims, *concat_dims)


class _Packing:
    """Packs a shard into a matrix with one row per device that receives or sent a chunk of it."""

    def __init__(self, step: Step, shape: Sequence[int], matrix: DeviceMatrix) -> None:
        self._matrix = matrix
        self._added, self._removed = _diff_axes(step)
        self._chunk_shape = [
            n // matrix.count_devices(self._added.get(dim, ())) for dim, n in enumerate(shape)
        ]
        self.width = math.prod(self._chunk_shape)

    def _compute_transpose(self, moving: dict[int, Axes]) -> tuple[list[int], list[int]]:
        """The shape with the `moving` axes first, and the order that puts each before its dim."""
        axes = sorted(axis for dim_axes in moving.values() for axis in dim_axes)
        order = [
            entry
            for dim in range(len(self._chunk_shape))
            for entry in (*map(axes.index, moving.get(dim, ())), len(axes) + dim)
        ]
        return [*(self._matrix.sizes[axis] for axis in axes), *self._chunk_shape], order

    def pack_shard(self, x: Array) -> Array:
        sizes, order = self._compute_transpose(self._added)
        x = jnp.reshape(x, [sizes[entry] for entry in order])
        return x.transpose([order.index(i) for i in range(len(order))]).reshape(-1, self.width)

    def unpack_shard(self, rows: Array) -> Array:
        sizes, order = self._compute_transpose(self._removed)
        shape = [
            n * self._matrix.count_devices(self._removed.get(d, ()))
            for d, n in enumerate(self._chunk_shape)
        ]
        return rows.reshape(sizes).transpose(order).reshape(shape)
