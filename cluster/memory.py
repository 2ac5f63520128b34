"""How much of a device's memory a plan may use."""

import math
import os
from collections.abc import Sequence
from typing import Any

from .._support.lazy import jax
from .hardware import Cluster
from .units import format_bytes, parse_bytes, parse_ratio

_DEFAULT_GPU_FRACTION = 0.75  # JAX's own default.
_FRACTION_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
# Above this, too little remains for the CUDA context and NCCL's buffers, outside JAX's pool.
_HIGHEST_ADVISED_FRACTION = 0.95


def get_gpu_memory_fraction() -> float:
    """The fraction of GPU memory that JAX may allocate in this environment, preallocated or not."""
    if os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() == "platform":
        return 1
    for name in _FRACTION_VARIABLES:
        if text := os.environ.get(name):
            return min(parse_ratio(text, name), 1)  # The excess over 1 spills to the host.
    return _DEFAULT_GPU_FRACTION


def get_allocator_limit(devices: Sequence[Any]) -> int | None:
    """The byte limit of JAX's allocator on a local one of `devices`, or None if unknown."""
    local = next((d for d in devices if d.process_index == jax.process_index()), None)
    try:
        return (local.memory_stats() or {}).get("bytes_limit") if local else None
    except jax.errors.JaxRuntimeError:  # A compile-only device has no allocator.
        return None


def resolve_memory_limit(memory_limit: float | str | None, cluster: Cluster) -> float:
    """The memory limit in bytes. The default is the device memory that JAX may allocate."""
    if memory_limit is None:
        return cluster.device.memory * cluster.device.memory_fraction
    return parse_bytes(memory_limit, "the memory limit")


def suggest_higher_limit(limit: float, cluster: Cluster) -> str:
    """Advice to raise JAX's GPU memory fraction if it determines `limit` and can grow, else ""."""
    device = cluster.device
    if device.memory_fraction < 1 and math.isclose(limit, resolve_memory_limit(None, cluster)):
        fraction = device.memory_fraction
    elif jax.default_backend() == "gpu" and limit == get_allocator_limit(jax.devices()):
        fraction = get_gpu_memory_fraction()
    else:
        return ""
    if fraction >= _HIGHEST_ADVISED_FRACTION:
        return ""
    name = next(filter(os.environ.get, _FRACTION_VARIABLES), _FRACTION_VARIABLES[-1])
    return (
        f"The limit is the {fraction:.0%} of each GPU that JAX may allocate; for "
        f"{format_bytes(limit / fraction * _HIGHEST_ADVISED_FRACTION)}, set "
        f"{name}={_HIGHEST_ADVISED_FRACTION} here and in the job."
    )
