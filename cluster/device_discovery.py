"""Describes JAX's devices as a cluster, and assigns them to a plan's ranks."""

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from .hardware import Cluster
from .memory import get_allocator_limit
from .presets import PRESETS, Preset
from .units import validate_count

# cuDNN's attention needs an Ampere GPU or a later one.
_FUSED_ATTENTION_CAPABILITY = 8


def describe_devices(devices: Sequence[Any], count: int | None = None) -> Cluster:
    """The cluster of `devices` in this order, or of `count` devices of the same kind."""
    first = devices[0]
    name = next((name for name, x in PRESETS.items() if x.matches_kind(first.device_kind)), None)
    if is_unknown := name is None:
        # Assume no NVLink: a plan that relies on missing links would be far too slow.
        name = "tpu-v5p" if first.platform == "tpu" else "a100-pcie"
        warnings.warn(
            f"no preset for {first.device_kind}: planning with the speeds of {name}; pass a "
            "cluster to describe it, such as the file that `shardplan calibrate` writes",
            stacklevel=2,
        )
    preset = PRESETS[name]
    if count in (None, len(devices)):
        cluster = preset.build_cluster(name, len(devices), _infer_node_size(devices, preset))
    else:
        cluster = preset.build_cluster(name, validate_count(count, "the device count"))
    device = cluster.device
    if is_unknown and not _has_cudnn_attention(first):
        device = replace(device, fused_attention=None)
    if memory := get_allocator_limit(devices):
        device = replace(device, memory=memory, memory_fraction=1)
    return replace(cluster, device=device)


def _has_cudnn_attention(device: Any) -> bool:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]  # AMD's is "gfx942".
    return major.isdecimal() and int(major) >= _FUSED_ATTENTION_CAPABILITY


def _get_slice_index(device: Any) -> int | None:
    """A TPU's slice index. For a GPU, it identifies the host or the multi-host NVLink fabric."""
    return getattr(device, "slice_index", None) if device.platform != "cpu" else None


def _infer_node_size(devices: Sequence[Any], preset: Preset) -> int:
    """The number of consecutive devices that share fast links."""

    def compute_run_length(key: Callable[[Any], Any]) -> int:
        return math.gcd(*(len(list(run)) for _, run in itertools.groupby(devices, key)))

    per_slice, per_process = (
        compute_run_length(_get_slice_index),
        compute_run_length(lambda device: device.process_index),
    )
    if devices[0].platform == "tpu":
        return per_slice
    if _get_slice_index(devices[0]) is None:
        return per_process
    # Under Slurm or MPI there is one process per GPU, so the node is the host, not the process.
    if per_slice <= preset.node.size:
        return per_slice
    # The slice is larger than any host, so it is a multi-host fabric.
    return per_process if per_process > 1 else math.gcd(per_slice, preset.node.size)


def sort_by_rank(devices: Sequence[Any]) -> list[Any]:
    """Makes the devices of each host or slice contiguous, whatever the process indices."""
    return sorted(devices, key=lambda device: (_get_slice_index(device) or 0, device.process_index))


def order_for_torus(devices: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
    """Reorder `devices`, given in rank order, so that a mesh of `sizes` follows a TPU's torus."""
    if devices[0].platform != "tpu":
        return list(devices)
    from jax.experimental import mesh_utils

    ordered = []
    for _, members in itertools.groupby(devices, _get_slice_index):
        chips = list(members)
        suffixes = (tuple(sizes[start:]) for start in range(len(sizes)))
        shape = next(
            (suffix for suffix in suffixes if math.prod(suffix) == len(chips)), (len(chips),)
        )
        ordered += mesh_utils.create_device_mesh(shape, chips, allow_split_physical_axes=True).flat
    return ordered
