"""The device matrix: a logical grid of devices."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._support.lazy import lax

Axes = tuple[int, ...]
_DEFAULT_AXIS_NAMES = "xyzwvu"


@dataclass(frozen=True)
class DeviceMatrix:
    """A grid of devices. Axes are numbered from the left, and ranks are row-major."""

    sizes: tuple[int, ...]
    names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.names:
            names = [
                _DEFAULT_AXIS_NAMES[i] if i < len(_DEFAULT_AXIS_NAMES) else f"axis{i}"
                for i in range(len(self.sizes))
            ]
            object.__setattr__(self, "names", tuple(names))

    @property
    def devices(self) -> int:
        return math.prod(self.sizes)

    @property
    def axes(self) -> Axes:
        """The axes of size greater than 1."""
        return tuple(axis for axis, size in enumerate(self.sizes) if size > 1)

    def count_devices(self, axes: Iterable[int]) -> int:
        return math.prod([self.sizes[axis] for axis in axes])

    def get_axis_names(self, axes: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.names[axis] for axis in axes)

    def get_position(self, rank: int, axes: Sequence[int]) -> int:
        """The index of `rank` among the devices along `axes`, which are ordered major to minor."""
        position = 0
        for axis in axes:
            coordinate = rank // math.prod(self.sizes[axis + 1 :]) % self.sizes[axis]
            position = position * self.sizes[axis] + coordinate
        return position

    def get_local_position(self, axes: Axes) -> Any:
        """`get_position` of the executing device, inside `jax.shard_map`."""
        return lax.axis_index(self.get_axis_names(axes)) if axes else 0

    def list_groups(self, axes: Sequence[int]) -> list[list[int]]:
        """The sets of ranks that differ only along `axes`, each in order of position."""
        others = [axis for axis in range(len(self.sizes)) if axis not in axes]
        ranks = np.arange(self.devices).reshape(self.sizes).transpose(*others, *axes)
        return ranks.reshape(-1, self.count_devices(axes)).tolist()

    def __str__(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in zip(self.names, self.sizes))
