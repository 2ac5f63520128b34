"""Device platforms, and emulated CPU devices."""

import os
from typing import Any

import jax

from ..cluster import Cluster
from ..cluster.units import validate_count
from ..errors import ShardplanError

MAX_EMULATED = 1024


def get_device_platform(device: Any) -> str:
    """Returns the lowering platform name. `device.platform` is "gpu" for both CUDA and ROCm."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def infer_cluster_platform(cluster: Cluster) -> str:
    """Infers the platform of a cluster description from its kernels or its name."""
    if cluster.device.fused_attention:
        return "cuda"
    return next(
        (kind for kind in ("tpu", "cpu") if kind in cluster.name.lower()),
        jax.export.default_export_platform(),
    )


def emulate_devices(count: int) -> None:
    """Makes JAX expose the CPU as several devices. Call it before JAX initializes its backends.

    Args:
        count: The number of CPU devices, from 1 to 1024.

    Raises:
        ShardplanError: `count` is out of range, or JAX has already started with fewer devices.
    """
    if validate_count(count, "the device count") > MAX_EMULATED:
        raise ShardplanError(
            f"cannot emulate {count} devices; the limit is {MAX_EMULATED}. Planning needs none"
        )
    try:
        jax.config.update("jax_num_cpu_devices", int(count))
        # XLA's pool has one thread per device, and each may block in a collective or in LAPACK.
        # Without extra threads for the tasks that LAPACK submits, the pool would deadlock.
        os.environ.setdefault("PJRT_NPROC", str(int(count) + (os.cpu_count() or 1)))
    except RuntimeError:
        if len(jax.devices("cpu")) < count:
            raise ShardplanError(
                f"JAX has already started with {len(jax.devices('cpu'))} CPU devices; call "
                f"emulate_devices({count}) before creating any array"
            ) from None
