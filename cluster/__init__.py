"""Descriptions of devices and links."""

from .device_discovery import describe_devices
from .hardware import Cluster, Collective, Device, Level
from .load import ClusterLike, load_cluster
from .memory import resolve_memory_limit
from .units import format_bytes, format_seconds, parse_bytes

__all__ = [
    "Cluster",
    "ClusterLike",
    "Collective",
    "Device",
    "Level",
    "describe_devices",
    "format_bytes",
    "format_seconds",
    "load_cluster",
    "parse_bytes",
    "resolve_memory_limit",
]
