"""Loads a cluster from a preset, a file, a dict or JAX's devices."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._support.lazy import jax
from ..errors import ShardplanError, create_unknown_name_error
from .device_discovery import describe_devices, sort_by_rank
from .hardware import Cluster
from .presets import PRESETS
from .units import parse_bandwidth, validate_count

ClusterLike = Cluster | Mapping[str, Any] | str | os.PathLike[str] | None
# A rate below this is assumed to lack its unit.
_MIN_RATE = 1e4
_INTEGER = re.compile(r"-?\d{1,100}")  # `int` raises ValueError for thousands of digits.


def load_cluster(source: ClusterLike) -> Cluster:
    """Load a cluster description.

    Args:
        source: A preset with a device count such as `"h100:64"`, the path of a YAML or JSON file,
            a dict, a `Cluster`, or None for `jax.devices()`.

    Returns:
        The cluster.

    Raises:
        ShardplanError: If the preset is unknown, or the description is unreadable or invalid.
    """
    if source is None:
        return describe_devices(sort_by_rank(jax.devices()))
    if isinstance(source, Cluster):
        return source
    if not isinstance(source, Mapping | str | os.PathLike):
        raise ShardplanError(
            f"cluster is {source!r}; give a preset with a count such as 'h100:8', a file or a dict"
        )
    if not isinstance(source, Mapping) and not _is_file_path(source):
        return from_preset(str(source))
    # Imported lazily: each takes longer to import than the rest of this package.
    from .._support.documents import read_document
    from .description import from_description

    if isinstance(source, Mapping):
        return from_description(source, "cluster")
    path = Path(source)
    return _check_rates(from_description(read_document(path), str(path), path.name), path)


def _is_file_path(source: str | os.PathLike[str]) -> bool:
    return Path(source).is_file() or (bool(Path(source).suffix) and "=" not in str(source))


def parse_preset_name(text: str) -> str:
    """The normalized key into `PRESETS`: `TPU_v5e:8` becomes `tpu-v5e`."""
    name = re.split("[:,]", text)[0].strip().lower()
    return re.sub(r"[_ ]|(?<=rtx)(?=\d)", "-", name)


def from_preset(text: str, devices: int | None = None) -> Cluster:
    """Parse `text` such as `h100:64,network=100Gb/s,node=4`. `devices` overrides its count."""
    head, *settings = text.split(",")
    name, count = parse_preset_name(head), head.partition(":")[2].strip()
    if name not in PRESETS:
        raise create_unknown_name_error("cluster preset", name, PRESETS)
    if devices is None and not _INTEGER.fullmatch(count):
        raise ShardplanError(f"cluster {text!r} needs a device count, as in {name}:8")
    devices = validate_count(devices or int(count), f"the device count of cluster {text!r}")
    preset, per_node = PRESETS[name], None
    for setting in settings:
        key, _, value = (part.strip() for part in setting.partition("="))
        location = f"cluster {text!r}: {key}"
        if key == "network":
            bandwidth = _check_rate(parse_bandwidth(value, location), location, "GB/s")
            preset = replace(preset, network=replace(preset.network, bandwidth=bandwidth))
        elif key == "node":
            per_node = min(
                validate_count(int(value) if _INTEGER.fullmatch(value) else value, location),
                devices,
            )
            if devices % per_node:
                raise ShardplanError(
                    f"{location} is {value}, which does not divide {devices} devices"
                )
        else:
            raise ShardplanError(
                f"cluster {text!r} has the unknown setting {setting!r}; the settings are as in "
                f"{name}:64,network=100Gb/s,node=4"
            )
    cluster = preset.build_cluster(name, devices, per_node)
    return replace(cluster, name=",".join([cluster.name, *map(str.strip, settings)]))


def _check_rates(cluster: Cluster, path: Path) -> Cluster:
    _check_rate(cluster.device.flops, f"{path}: flops", "TFLOP/s")
    _check_rate(cluster.device.memory_bandwidth, f"{path}: memory_bandwidth", "GB/s")
    for level in cluster.levels:
        _check_rate(level.bandwidth, f"{path}: bandwidth", "GB/s")
    return cluster


def _check_rate(rate: float, location: str, unit: str) -> float:
    if rate < _MIN_RATE:
        raise ShardplanError(
            f"{location} is only {rate:g} per second; add a unit, as in {rate:g} {unit}"
        )
    return rate
