"""The position of the valid elements in a tensor that is padded for even sharding."""

from collections.abc import Mapping
from typing import NamedTuple

from ..layouts import TensorType


class Extent(NamedTuple):
    """A dimension with `size` valid elements, which begin at `start` within `padded_size`.

    The padding has arbitrary values, which matter only to an op that reduces the dimension.
    """

    size: int
    padded_size: int
    start: int = 0

    @classmethod
    def make_unpadded(cls, size: int) -> "Extent":
        return cls(size, size)

    @property
    def stop(self) -> int:
        return self.start + self.size

    @property
    def is_padded(self) -> bool:
        return self.padded_size != self.size


PaddedShape = tuple[Extent, ...]  # One extent per dimension.
Extents = Mapping[int, Extent]  # Keyed by unpadded size. Other sizes are not padded.


def is_paddable(tensor: TensorType) -> bool:
    return tensor.is_shardable and not tensor.on_host


def compute_padded_shape(tensor: TensorType, extents: Extents) -> PaddedShape:
    extents = extents if is_paddable(tensor) else {}
    return tuple([extents.get(size) or Extent.make_unpadded(size) for size in tensor.shape])


def to_padded_type(tensor: TensorType, padded_shape: PaddedShape) -> TensorType:
    return tensor.shaped([extent.padded_size for extent in padded_shape])
