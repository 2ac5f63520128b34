"""Benchmarks the local devices. All run concurrently, as they do in a step."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from ...cluster import Cluster, Collective, Device, Level, describe_devices
from ...cost_model import CostModel

_RUNS = 5
# The problem size grows until a run takes this long, so that launch overhead is negligible.
_MIN_SECONDS = 0.02
_MAX_BUFFER_BYTES = 2**28
_CHAIN_LENGTH = 32  # Consecutive tiny kernels or collectives in a latency benchmark.


def calibrate_cluster(
    devices: Sequence[Any], progress: Callable[[str], None] = lambda _: None
) -> Cluster:
    """Returns a cluster with achieved rates, to which no efficiency factors apply."""
    nominal = describe_devices(devices)
    memory = nominal.device.memory
    if devices[0].platform == "cpu":
        memory = psutil.virtual_memory().total // nominal.levels[-1].size
    bench = _Benchmark(devices, nominal, max_bytes=int(min(_MAX_BUFFER_BYTES, memory / 16)))
    progress("Measuring kernels")
    device = Device(
        flops=bench.measure_flops("bfloat16"),
        memory=memory,
        memory_bandwidth=bench.measure_memory_bandwidth(),
        kernel_latency=bench.measure_kernel_latency(),
        dtype_flops=(("float32", bench.measure_flops("float32")),),
    )
    progress("Measuring links")
    levels = [
        bench.measure_level(i, device) for i, level in enumerate(nominal.levels) if level.size > 1
    ]
    return Cluster(device, tuple(levels), f"measured {nominal.name}")


class _Benchmark:
    def __init__(self, devices: Sequence[Any], nominal: Cluster, max_bytes: int) -> None:
        sizes = [level.size for level in nominal.levels]
        self._mesh = Mesh(np.reshape(devices, sizes), [f"level{i}" for i in range(len(sizes))])
        self._nominal, self._max_bytes = nominal, max_bytes

    def measure_flops(self, dtype: str) -> float:
        sides = [2**n for n in range(7, 15) if n == 7 or 4 * 4**n <= self._max_bytes]
        side, seconds = self._time_growing_shapes(lambda x: x @ x, [(n, n) for n in sides], dtype)
        return 2 * side**3 / seconds

    def measure_memory_bandwidth(self) -> float:
        length, seconds = self._time_growing_shapes(lambda x: x + 1, self._list_vector_shapes())
        return 2 * 4 * length / seconds

    def measure_kernel_latency(self) -> float:
        return self._measure_latency(lambda x: jnp.sort(x) + 1)  # A sort fuses with nothing.

    def measure_level(self, depth: int, device: Device) -> Level:
        """Models the level as a switch, from the times of a tiny and a large all-reduce."""
        size = self._nominal.levels[depth].size
        reduce = functools.partial(lax.psum, axis_name=f"level{depth}")
        latency = self._measure_latency(lambda x: reduce(x) / size)
        length, seconds = self._time_growing_shapes(reduce, self._list_vector_shapes())
        level = Level(size, 1, latency, name=self._nominal.levels[depth].name)
        cost_model = CostModel(Cluster(device, (level,)))
        cost = cost_model.estimate_collective(Collective.ALL_REDUCE, 4 * length, [size])
        return replace(level, bandwidth=cost.wire_bytes / max(seconds - latency, seconds / 2))

    def _list_vector_shapes(self) -> list[tuple[int, ...]]:
        return [(self._max_bytes // 4 // divisor,) for divisor in (64, 16, 4, 1)]

    def _time_growing_shapes(
        self, fn: Callable[..., Any], shapes: Sequence[tuple[int, ...]], dtype: str = "float32"
    ) -> tuple[int, float]:
        """Returns the size and time of the first shape to exceed `_MIN_SECONDS`, else the last."""
        for shape in shapes[:-1]:
            if (seconds := self._time_function(fn, shape, dtype)) > _MIN_SECONDS:
                return shape[0], seconds
        return shapes[-1][0], self._time_function(fn, shapes[-1], dtype)

    def _measure_latency(self, fn: Callable[..., Any]) -> float:
        def run_chain(x: jax.Array) -> jax.Array:
            return lax.fori_loop(0, _CHAIN_LENGTH, lambda _, y: fn(y), x, unroll=True)

        return self._time_function(run_chain, (8,), "float32") / _CHAIN_LENGTH

    def _time_function(self, fn: Callable[..., Any], shape: tuple[int, ...], dtype: str) -> float:
        """Returns the median time of `fn` on one array per device, excluding compilation."""
        rows = PartitionSpec(self._mesh.axis_names)
        mapped = functools.partial(jax.shard_map, mesh=self._mesh, out_specs=rows, check_vma=False)

        def fill_input() -> jax.Array:  # Zeros would draw less power, and so run at a higher clock.
            return (jnp.sin(jnp.arange(np.prod(shape))).reshape(shape) / shape[0]).astype(dtype)

        make_input = jax.jit(mapped(fill_input, in_specs=()))
        step, times = jax.jit(mapped(fn, in_specs=rows), donate_argnums=0), []
        for _ in range(1 + _RUNS):
            x = make_input().block_until_ready()
            start = time.perf_counter()
            step(x).block_until_ready()
            times.append(time.perf_counter() - start)
        return float(np.median(times[1:]))
