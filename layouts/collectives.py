"""Collectives, as one device runs them inside `jax.shard_map`, or under `jax.vmap`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .._support.lazy import jax, jnp, lax
from .device_matrix import Axes, DeviceMatrix
from .dtypes import Array, apply_mask, apply_to_bits, is_float, move_bit_exact, widen_to_byte

_UINT8_MAX = 255


@dataclass(frozen=True)
class Group:
    """The devices along `axes`, from one member's view. With no axes, collectives are no-ops."""

    matrix: DeviceMatrix
    axes: Axes

    @property
    def size(self) -> int:
        return self.matrix.count_devices(self.axes)

    @property
    def _names(self) -> tuple[str, ...]:
        return self.matrix.get_axis_names(self.axes)

    @property
    def _is_emulated(self) -> bool:
        """Whether the axes belong to a vmap, or represent devices that the mesh lacks."""
        mesh = jax.sharding.get_abstract_mesh()
        return math.prod(mesh.shape.get(name, 1) for name in self._names) != self.size

    def _stack_emulated(self, x: Array) -> Array:
        """Stack every emulated device's `x` by position. Under vmap, a gather accepts one axis.

        Absent devices are emulated by copies. Like a real collective, this is a fusion boundary.
        """
        stacked = lax.optimization_barrier(x)
        for name in reversed(self._names):
            stacked = lax.all_gather(stacked, name)
        sizes = [self.matrix.sizes[axis] for axis in self.axes]
        stacked = jnp.broadcast_to(stacked, (*sizes, *jnp.shape(x)))
        return lax.optimization_barrier(stacked.reshape(self.size, *jnp.shape(x)))

    def get_position(self) -> Array:
        return self.matrix.get_local_position(self.axes)

    def mask_to_first(self, x: Array) -> Array:
        """`x` on the group's first device and zeros on the others."""
        return apply_mask(self.get_position() == 0, x) if self.axes else x

    def take_local_slice(self, x: Array, dim: int) -> Array:
        if not self.axes:
            return x
        length, axis = x.shape[dim] // self.size, dim % x.ndim

        def take_slice(x: Array, start: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, length, axis, allow_negative_indices=False)

        return move_bit_exact(take_slice, x, extra_args=[self.get_position() * length])

    def all_reduce(self, x: Array) -> Array:
        """Booleans are reduced with logical `or`."""
        if jax.typeof(x).dtype == np.dtype(bool):
            return self.all_reduce_extremum(x, largest=True)
        return lax.psum(x, self._names) if self.axes else x

    def all_reduce_extremum(self, x: Array, largest: bool) -> Array:
        """One all-reduce for the maximum or minimum. It keeps NaN, which `lax.pmax` drops."""
        if not self.axes:
            return x
        reduce, x = lax.pmax if largest else lax.pmin, lax.stop_gradient(jnp.asarray(x))
        if not is_float(x.dtype):
            return reduce(x.astype("uint8") if x.dtype == bool else x, self._names).astype(x.dtype)
        if x.dtype.itemsize == 1:  # These dtypes differ in how they encode signs and NaNs.
            byte = widen_to_byte(x)
            values = np.arange(256, dtype=np.uint8).view(byte.dtype)
            numbers = values.astype(np.float32) * (1 if largest else -1)
            order = np.lexsort((~np.signbit(numbers), numbers))  # NaN comes last.
            ranks = jnp.asarray(np.argsort(order), "uint8")[byte.view("uint8")]
            return jnp.asarray(values[order])[lax.pmax(ranks, self._names)].astype(x.dtype)
        integer = jnp.iinfo(f"int{8 * x.dtype.itemsize}")

        def flip_negatives(bits: Array) -> Array:
            return jnp.where(bits < 0, bits ^ integer.max, bits)

        ordered = flip_negatives(lax.bitcast_convert_type(x, integer.dtype))
        nan = jnp.asarray(integer.max if largest else integer.min, integer.dtype)
        extreme = reduce(jnp.where(jnp.isnan(x), nan, ordered), self._names)
        return lax.bitcast_convert_type(flip_negatives(extreme), x.dtype)

    def all_gather(self, x: Array, dim: int) -> Array:
        if self._is_emulated:
            return _concatenate_stacked(self._stack_emulated(x), dim)
        if not self.axes:
            return x
        # Along a later dimension, XLA's CPU backend may assign a preceding FFT an invalid layout.
        gathered = move_bit_exact(
            lambda x: lax.all_gather(x, self._names, tiled=True), jnp.moveaxis(x, dim, 0)
        )
        return jnp.moveaxis(gathered, 0, dim)

    def reduce_scatter(self, x: Array, dim: int) -> Array:
        if not self.axes:
            return x
        if x.dtype == bool and self.size <= _UINT8_MAX:
            return self.reduce_scatter(x.astype("uint8"), dim).astype(bool)
        if x.dtype == bool:  # A uint8 count would overflow. This sends the same bytes.
            return self.all_to_all(x[None], dim % x.ndim + 1, 0).any(0)
        if self._is_emulated:
            return self.take_local_slice(lax.optimization_barrier(self.all_reduce(x)), dim)
        return lax.psum_scatter(x, self._names, scatter_dimension=dim, tiled=True)

    def all_to_all(self, x: Array, split_dim: int, concat_dim: int) -> Array:
        if self._is_emulated:
            return _concatenate_stacked(
                self.take_local_slice(self._stack_emulated(x), split_dim + 1), concat_dim
            )
        if not self.axes:
            return x
        # Flattened, since XLA's CPU backend can assign unequal layouts to the chunks of a matrix.
        dim = split_dim % x.ndim
        chunks = jnp.moveaxis(x.reshape(*x.shape[:dim], self.size, -1, *x.shape[dim + 1 :]), dim, 0)
        flat = move_bit_exact(
            lambda x: lax.all_to_all(x, self._names, 0, 0, tiled=True), chunks.ravel()
        )
        return _concatenate_stacked(flat.reshape(chunks.shape), concat_dim)

    def permute(self, x: Array, pairs: Sequence[tuple[int, int]]) -> Array:
        """`pairs` are (sender, receiver) positions. A device with no sender receives zeros."""
        if self._is_emulated:
            senders = {receiver: sender for sender, receiver in pairs}
            sender = jnp.array([senders.get(i, -1) for i in range(self.size)])[self.get_position()]
            return apply_mask(sender >= 0, self._stack_emulated(x)[sender])
        # ppermute numbers a group's devices in mesh order, whatever the order of the names.
        sorted_axes = tuple(sorted(self.axes))
        mesh_positions = [
            self.matrix.get_position(r, sorted_axes) for r in self.matrix.list_groups(self.axes)[0]
        ]
        renumbered = [
            (mesh_positions[sender], mesh_positions[receiver]) for sender, receiver in pairs
        ]
        return move_bit_exact(
            lambda x: lax.ppermute(x, self.matrix.get_axis_names(sorted_axes), renumbered), x
        )


class DisjointGroup(Group):
    """For partial sums in which each entry is on one device, with zero bits on the others.

    The bits are added as integers. Float addition would lose -0.0, subnormals and NaN payloads.
    """

    def all_reduce(self, x: Array) -> Array:
        base_group = Group(self.matrix, self.axes)
        return (
            _add_as_bits(base_group.all_reduce, jnp.ravel(x)).reshape(jnp.shape(x))
            if self.axes
            else x
        )

    def reduce_scatter(self, x: Array, dim: int) -> Array:
        base_group, rows = Group(self.matrix, self.axes), jnp.moveaxis(x, dim, 0)
        scattered = _add_as_bits(
            lambda x: base_group.reduce_scatter(x, 0), rows.reshape(self.size, -1)
        )
        return jnp.moveaxis(scattered.reshape(-1, *rows.shape[1:]), 0, dim)


def _add_as_bits(add: Callable[[Array], Array], x: Array) -> Array:
    """NCCL has no 16-bit integers, and XLA would send them as 32 bits each."""

    def add_as_words(bits: Array) -> Array:
        if bits.dtype != np.uint16:
            return add(bits)
        return add(bits.view("uint8" if bits.shape[-1] % 2 else "uint32")).view("uint16")

    return apply_to_bits(add_as_words, x)


def _concatenate_stacked(stacked: Array, dim: int) -> Array:
    """Concatenates the entries of `stacked` along their dimension `dim`."""
    dim %= stacked.ndim - 1
    return lax.collapse(jnp.moveaxis(stacked, 0, dim), dim, dim + 2)
