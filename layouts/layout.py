"""A tensor's type, and which slice of it each device holds."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .device_matrix import Axes, DeviceMatrix
from .dtypes import get_term_dtype, is_key

Shape = tuple[int, ...]
# Per dimension, the mesh axis or axes that shard it, counted from the right; -1 for none.
TensorMap = tuple[int | tuple[int, ...], ...]


# XLA and NumPy count a tensor's bytes in an int64.
MAX_TENSOR_BYTES = 2**63 - 1


class TensorType(NamedTuple):
    shape: Shape
    dtype: Any = np.dtype(np.float32)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_oversized(self) -> bool:
        """Whether it exceeds MAX_TENSOR_BYTES. As in NumPy, a dimension of 0 counts as 1."""
        return math.prod(filter(None, self.shape)) * self.dtype.itemsize > MAX_TENSOR_BYTES

    @property
    def is_shardable(self) -> bool:
        """False for empty tensors, and for opaque dtypes other than PRNG keys."""
        return (isinstance(self.dtype, np.dtype) or is_key(self.dtype)) and self.nbytes > 0

    @property
    def on_host(self) -> bool:
        return isinstance(self, HostTensorType)

    def shaped(self, shape: Sequence[int]) -> "TensorType":
        return type(self)(tuple(shape), self.dtype)

    def to_memory_space(self, on_host: bool) -> "TensorType":
        return (HostTensorType if on_host else TensorType)(*self)

    @property
    def term_type(self) -> "TensorType":
        """The type of each term, when the tensor is a partial sum."""
        dtype = get_term_dtype(self.dtype)
        return self if dtype is self.dtype else TensorType(self.shape, dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class HostTensorType(TensorType):
    """The type of a tensor in host memory. It is sharded as usual, but uses no device memory."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostTensorType) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((*self, "host"))


class Layout(NamedTuple):
    """Per tensor dimension, the mesh axes that shard it, major to minor.

    Along the `partial` axes each device holds one term of a partial sum.
    Along every other axis the tensor is replicated.
    """

    dims: tuple[Axes, ...]
    partial: Axes = ()

    @classmethod
    def make_replicated(cls, rank: int) -> "Layout":
        return cls(((),) * rank)

    def to_tensor_map(self, matrix: DeviceMatrix) -> TensorMap:
        entries = [tuple(len(matrix.sizes) - 1 - axis for axis in axes) for axes in self.dims]
        return tuple(entry if len(entry) > 1 else (*entry, -1)[0] for entry in entries)

    @property
    def split_axes(self) -> Axes:
        return tuple(axis for axes in self.dims for axis in axes)

    @property
    def reduced(self) -> "Layout":
        return Layout(self.dims)

    def get_shard_counts(self, matrix: DeviceMatrix) -> tuple[int, ...]:
        return tuple([matrix.count_devices(axes) for axes in self.dims])

    def can_shard(self, shape: Shape, matrix: DeviceMatrix) -> bool:
        return all(size % count == 0 for size, count in zip(shape, self.get_shard_counts(matrix)))

    def get_shard_type(self, tensor: TensorType, matrix: DeviceMatrix) -> TensorType:
        """The type of one device's slice."""
        tensor = tensor.term_type if self.partial else tensor
        return tensor.shaped(
            [size // count for size, count in zip(tensor.shape, self.get_shard_counts(matrix))]
        )

    def get_slices(self, shape: Shape, matrix: DeviceMatrix, rank: int) -> tuple[slice, ...]:
        """The NumPy index of the slice that `rank` holds."""
        lengths = [size // count for size, count in zip(shape, self.get_shard_counts(matrix))]
        starts = [matrix.get_position(rank, axes) * n for axes, n in zip(self.dims, lengths)]
        return tuple(slice(start, start + n) for start, n in zip(starts, lengths))

    def get_mirror_axes(self, matrix: DeviceMatrix) -> Axes:
        """The axes along which devices hold the same slice."""
        return tuple(axis for axis in matrix.axes if axis not in self.split_axes)

    def to_string(self, matrix: DeviceMatrix) -> str:
        """As in `[x*y, -]`, followed by `+z` for a partial sum along z."""
        dims = ", ".join("*".join(matrix.get_axis_names(axes)) or "-" for axes in self.dims)
        return f"[{dims}]" + "".join(f"+{name}" for name in matrix.get_axis_names(self.partial))
