"""A device matrix mapped onto a cluster's links."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from ..cluster import Cluster, Collective
from .device_matrix import Axes, DeviceMatrix
from .formats import padded_bytes
from .layout import Layout, TensorType


class Exchange(NamedTuple):
    """A collective whose operand has `nbytes` on each device."""

    kind: Collective
    axes: Axes
    nbytes: int


class CollectiveCost(NamedTuple):
    """The cost of a collective on one device."""

    latency: float
    transfer_seconds: float
    wire_bytes: float

    @property
    def seconds(self) -> float:
        return self.latency + self.transfer_seconds


class TransferCostModel(Protocol):
    """The part of `CostModel` that redistribution needs. `cost_model/` is a higher layer."""

    @property
    def cluster(self) -> Cluster: ...
    def estimate_memory_seconds(self, nbytes: Any) -> Any: ...
    def estimate_ideal_memory_seconds(self, nbytes: Any) -> Any: ...
    def estimate_packing_seconds(self, nbytes: Any) -> Any: ...
    def estimate_host_copy_seconds(self, nbytes: Any) -> Any: ...
    def estimate_collective(
        self, kind: Collective, nbytes: float, members: Sequence[int]
    ) -> CollectiveCost: ...


@dataclass(frozen=True)
class Network:
    cost_model: TransferCostModel
    matrix: DeviceMatrix

    @cached_property
    def cluster(self) -> Cluster:
        return self.cost_model.cluster

    @cached_property
    def axis_levels(self) -> tuple[int, ...]:
        """Per axis, the outermost level of links that it crosses."""
        sizes = [level.size for level in self.cluster.levels]
        units = [math.prod(sizes[depth + 1 :]) for depth in range(len(sizes))]
        spans = [math.prod(self.matrix.sizes[axis:]) for axis in range(len(self.matrix.sizes))]
        return tuple(
            next((depth for depth, unit in enumerate(units) if unit % span), len(sizes) - 1)
            for span in spans
        )

    def compute_stored_bytes(self, tensor: TensorType, layout: Layout) -> int:
        """The device memory that one shard occupies, including padding."""
        if tensor.on_host:
            return 0
        return padded_bytes(self.cluster.device.format, layout.get_shard_type(tensor, self.matrix))

    def estimate_host_copy_seconds(self, tensor: TensorType, layout: Layout) -> float:
        """The time to copy a host tensor's shard to or from a device, where collectives run."""
        nbytes = layout.get_shard_type(tensor, self.matrix).nbytes if tensor.on_host else 0
        return self.cost_model.estimate_host_copy_seconds(nbytes)

    def estimate_collective(self, kind: Collective, nbytes: float, axes: Axes) -> CollectiveCost:
        """The cost of a collective along `axes` whose operand has `nbytes` on each device."""
        return self.cost_model.estimate_collective(kind, nbytes, self.count_level_members(axes))

    def count_level_members(self, axes: Axes) -> list[int]:
        """Per cluster level, the number of its units that a group along `axes` spans."""
        members = [1] * len(self.cluster.levels)
        for axis in axes:
            members[self.axis_levels[axis]] *= self.matrix.sizes[axis]
        return members
