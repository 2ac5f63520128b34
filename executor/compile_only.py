"""Compile-only GPU devices, for which XLA can compile a program without the hardware."""

import contextlib
import math
from collections.abc import Generator
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from ..cluster import Cluster, ClusterLike, load_cluster
from ..cluster.load import parse_preset_name
from ..cluster.presets import PRESETS
from ..errors import ShardplanError, create_unknown_name_error
from ..jax_compat.xla import format_gpu_target


class _GpuSpec(NamedTuple):
    """The GPU properties that XLA's compiler needs and a preset lacks."""

    capability: tuple[int, int]
    cores: int  # Streaming multiprocessors.
    gigahertz: float
    l2_mib: int


_GPU_SPECS = {
    "a100": _GpuSpec((8, 0), 108, 1.41, 40),
    "a100-pcie": _GpuSpec((8, 0), 108, 1.41, 40),
    "h100": _GpuSpec((9, 0), 132, 1.98, 50),
    "h100-pcie": _GpuSpec((9, 0), 114, 1.755, 50),
    "h100-nvl": _GpuSpec((9, 0), 132, 1.785, 50),
    "h200": _GpuSpec((9, 0), 132, 1.98, 50),
    "h200-nvl": _GpuSpec((9, 0), 132, 1.785, 50),
    "b200": _GpuSpec((10, 0), 148, 1.965, 126),
    "l4": _GpuSpec((8, 9), 58, 2.04, 48),
    "l40s": _GpuSpec((8, 9), 142, 2.52, 96),
    "rtx-4090": _GpuSpec((8, 9), 128, 2.52, 72),
}
# Per compute capability: an SM's float32 units, thread limit and shared memory in KiB.
_SM_LIMITS = {
    (8, 0): (64, 2048, 164),
    (8, 9): (128, 1536, 100),
    (9, 0): (128, 2048, 228),
    (10, 0): (128, 2048, 228),
}


def compile_only_devices(cluster: ClusterLike, gpu: str | None = None) -> list[Any]:
    """Creates devices for `parallelize(devices=...)` that can be compiled for, but not run on.

    Requires the `compile` extra, and JAX_PLATFORMS=cpu on a machine without a GPU.

    Args:
        cluster: A preset with a count, a file or a dict.
        gpu: A GPU preset such as `"h100"`, required if `cluster` is not a preset.

    Returns:
        One device per GPU of `cluster`.

    Raises:
        ShardplanError: The GPU is unknown, or XLA's GPU compiler is not installed.
    """
    hardware = load_cluster(cluster)
    name = parse_preset_name(gpu or hardware.name)
    if gpu and name not in _GPU_SPECS:
        raise create_unknown_name_error("GPU", name, _GPU_SPECS)
    if name not in _GPU_SPECS:
        raise ShardplanError(
            f"cannot tell which NVIDIA GPU to compile {hardware.name} for; use a GPU's preset, "
            f"or name one with --gpu: {', '.join(_GPU_SPECS)}"
        )
    per_node = hardware.levels[-1].size
    shape = f"{hardware.devices // per_node}x1x{per_node}"
    try:
        topology = topologies.get_topology_desc(
            name, "cuda", target_config=_format_target(name, hardware), topology=shape
        )
    except NotImplementedError:
        raise ShardplanError(
            "compiling for GPUs needs XLA's GPU compiler, though no GPU; on Linux, install it with "
            "pip install '.[compile]' in shardplan's checkout (about 600 MB)"
        ) from None
    return list(topology.devices)


def _format_target(name: str, cluster: Cluster) -> str:
    spec, device = _GPU_SPECS[name], cluster.device
    units, threads, shared_kib = _SM_LIMITS[spec.capability]
    has_nvlink = PRESETS[name].node.name == "NVLink"
    nvlinks = (18 if spec.capability >= (9, 0) else 12) if has_nvlink else 0
    properties = {
        "core_count": spec.cores,
        "fpus_per_core": units,
        "clock_rate_ghz": spec.gigahertz,
        "device_memory_size": math.floor(min(device.memory, 2**62)),
        "memory_bandwidth": math.floor(min(device.memory_bandwidth, 2**62)),
        "l2_cache_size": spec.l2_mib * 2**20,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": threads,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "shared_memory_per_block": 48 * 2**10,
        "shared_memory_per_block_optin": (shared_kib - 1) * 2**10,
        "shared_memory_per_core": shared_kib * 2**10,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    return format_gpu_target(name, spec.capability, nvlinks, properties)


@contextlib.contextmanager
def translate_compile_errors(cluster: Cluster) -> Generator[None]:
    """Raises an error of XLA's compiler as a ShardplanError, without XLA's stack trace."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise ShardplanError(
            f"XLA (JAX {jax.__version__}) cannot compile this step for {cluster.name} without a "
            f"GPU: {reason}. Use `shardplan plan` for the modelled memory, or compile on the GPUs"
        ) from error
