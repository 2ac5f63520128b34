"""The one model behind every time estimate."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..cluster import Cluster, Collective
from .collectives import CollectiveCost, estimate_level_costs
from .matmul import estimate_matmul_seconds
from .work import ComputeUnit, Count, KernelWork, UnitKind, Work

# One device's fraction of a server's CPUs, about a dozen cores.
_HOST_FLOP_RATE = 5e11
# Assumed, not measured. Short dependent steps keep factorizations far below the peak rate.
_FACTORIZATION_FLOP_RATE = 2e12


@dataclass(frozen=True)
class CostModel:
    """Estimates seconds on one device of `cluster`. A `Count` may be an array of counts."""

    cluster: Cluster

    @functools.cached_property
    def _memory_bandwidth(self) -> float:
        return self.cluster.device.memory_bandwidth * self.cluster.device.memory_efficiency

    def _get_flop_rate(self, unit: ComputeUnit) -> float:
        device = self.cluster.device
        match unit.kind:
            case UnitKind.VECTOR:
                rate = device.flops
            case UnitKind.MATMUL:
                rate = min(map(device.get_peak_flops, unit.dtypes)) * device.matmul_efficiency
            case UnitKind.ATTENTION:
                rate = min(map(device.get_peak_flops, unit.dtypes)) * device.attention_efficiency
            case UnitKind.FACTORIZATION:
                rate = min(device.flops, _FACTORIZATION_FLOP_RATE)
            case UnitKind.HOST:
                rate = _HOST_FLOP_RATE
        return rate * unit.efficiency

    def estimate_arithmetic_seconds(self, kernel: KernelWork) -> Count:
        """For one repetition, without memory traffic and launches."""
        device, rate = self.cluster.device, self._get_flop_rate(kernel.unit)
        if kernel.matmul_shape and (device.cores or device.systolic_side):
            return estimate_matmul_seconds(
                device, kernel.matmul_shape, rate, self._memory_bandwidth, kernel.result_itemsize
            )
        return kernel.flops / rate

    def estimate_memory_seconds(self, nbytes: Count) -> Count:
        """For a memory-bound kernel whose reads and writes total `nbytes`."""
        return nbytes / self._memory_bandwidth

    def to_memory_bytes(self, seconds: float) -> float:
        """The inverse of `estimate_memory_seconds`."""
        return seconds * self._memory_bandwidth

    def estimate_packing_seconds(self, nbytes: Count) -> Count:
        """For copying a tensor into a bucket's buffer before a collective, and out after it."""
        return self.estimate_memory_seconds(4 * nbytes)

    def estimate_host_copy_seconds(self, nbytes: Count) -> Count:
        return nbytes / self.cluster.device.host_bandwidth

    def estimate_launch_seconds(self, launch_count: float) -> float:
        return launch_count * self.cluster.device.kernel_latency

    def _list_lower_bounds(self, kernel: KernelWork) -> tuple[Count, Count, float]:
        # A device's fraction of its host's memory bandwidth is about that of its link to the host.
        is_on_host = kernel.unit.kind is UnitKind.HOST
        traffic = self.estimate_host_copy_seconds if is_on_host else self.estimate_memory_seconds
        launches = self.estimate_launch_seconds(kernel.launch_count)
        return self.estimate_arithmetic_seconds(kernel), traffic(kernel.nbytes), launches

    def estimate_kernel_seconds(self, kernel: KernelWork) -> Count:
        """The roofline time, bounded below by the launch latency."""
        return kernel.repeat_count * functools.reduce(np.maximum, self._list_lower_bounds(kernel))

    def estimate_work_seconds(self, work: Work) -> float:
        """The sum of `estimate_kernel_seconds`, for scalar counts."""
        return float(sum(x.repeat_count * max(self._list_lower_bounds(x)) for x in work.kernels))

    def estimate_unsharded_seconds(self, work: Work) -> float:
        """For work that is not sharded yet, and whose time the caller divides among devices.

        Launch latency and tile quantization depend on the shards' shapes, and are omitted.
        """
        kernels = [x._replace(launch_count=0, matmul_shape=None) for x in work.kernels]
        return self.estimate_work_seconds(Work(kernels))

    def estimate_ideal_arithmetic_seconds(self, flops: float, dtype: Any) -> float:
        """At the peak matmul rate for `dtype`."""
        return flops / self.cluster.device.get_peak_flops(dtype)

    def estimate_ideal_memory_seconds(self, nbytes: Count) -> Count:
        """At the peak memory bandwidth."""
        return nbytes / self.cluster.device.memory_bandwidth

    def estimate_collective(
        self, kind: Collective, nbytes: float, members: Sequence[int]
    ) -> CollectiveCost:
        """`nbytes` is one device's operand, and the group spans `members[i]` units of level i.

        A device that `overlaps` uses all levels concurrently, as NCCL's channels do, so the
        slowest level determines the time. Other devices use the levels sequentially.
        """
        costs = self.estimate_level_costs(kind, nbytes, members).values()
        transfers = [0.0, *(cost.transfer_seconds for cost in costs)]
        return CollectiveCost(
            sum(cost.latency for cost in costs),
            max(transfers) if self.cluster.device.overlaps else sum(transfers),
            sum(cost.wire_bytes for cost in costs),
        )

    def estimate_level_costs(
        self, kind: Collective, nbytes: float, members: Sequence[int]
    ) -> dict[int, CollectiveCost]:
        """A collective's cost on each level that it crosses. Each is affine in `nbytes`."""
        return estimate_level_costs(self.cluster, kind, nbytes, members)

    def estimate_stage_send(
        self, stage_count: int, source: int, target: int, nbytes: float
    ) -> CollectiveCost:
        """Each device of stage `source` sends `nbytes` to its counterpart in stage `target`."""
        first, second = (stage * self.cluster.devices // stage_count for stage in (source, target))
        sizes = [level.size for level in self.cluster.levels]
        units = [math.prod(sizes[depth + 1 :]) for depth in range(len(sizes))]
        crossed = next(depth for depth, unit in enumerate(units) if first // unit != second // unit)
        members = [2 if depth == crossed else 1 for depth in range(len(sizes))]
        return self.estimate_collective(Collective.PERMUTE, nbytes, members)
