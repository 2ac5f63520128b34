"""The op that copies a value between device memory and host memory."""

import functools

from .._support.lazy import jax
from ..cost_model import ComputeUnit, KernelWork, UnitKind, Work
from ..layouts import TensorType
from .base import OpInfo, Shard
from .rule import Rule, factors


class HostCopy(OpInfo):
    """Each device copies its shard over its own link to the host."""

    def declare(self) -> Rule:
        dims = factors(self.inputs[0].rank)
        return Rule([dims], [dims])

    def flops(self) -> float:
        return 0

    def count_work(self, shard: Shard) -> Work:
        copy = KernelWork(0, shard.inputs[0].nbytes, ComputeUnit(UnitKind.HOST), launch_count=0)
        return Work([KernelWork(launch_count=1), copy])


@functools.lru_cache(maxsize=1024)
def build_host_copy(source: TensorType) -> OpInfo:
    """Copies a host tensor to the device, or a device tensor to the host."""
    target = source.to_memory_space(not source.on_host)
    space = jax.memory.Space.Host if target.on_host else jax.memory.Space.Device
    name = "copy_to_host" if target.on_host else "copy_from_host"
    return HostCopy([source], [target], lambda x: jax.device_put(x, space), name=name)
