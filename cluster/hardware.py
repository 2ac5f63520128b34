"""A cluster: identical devices connected by nested levels of links."""

import math
from dataclasses import dataclass, fields
from enum import StrEnum
from functools import cache
from typing import Any

_REAL_PARTS = {"complex64": "float32", "complex128": "float64"}
_get_dtype_name = cache(str)  # Formatting a NumPy dtype takes microseconds.


class Collective(StrEnum):
    ALL_GATHER = "all-gather"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_REDUCE = "all-reduce"
    ALL_TO_ALL = "all-to-all"
    PERMUTE = "permute"


@dataclass(frozen=True)
class Device:
    """Rates are peaks. An efficiency is the fraction of the peak that a large kernel reaches."""

    flops: float
    memory: float
    memory_bandwidth: float
    kernel_latency: float = 2e-6  # The minimum duration of a kernel.
    format: str | None = None  # The padded storage format; see `layouts/formats.py`.
    dtype_flops: tuple[tuple[str, float], ...] = ()  # Matmul peaks that differ from `flops`.
    matmul_efficiency: float = 1
    memory_efficiency: float = 1
    # The attention kernel. True: cuDNN's. None: the blockwise one. False: the unfused ops.
    fused_attention: bool | None = None
    attention_efficiency: float = 1
    overlaps: bool = False  # Whether the search may assume that communication overlaps compute.
    memory_fraction: float = 1  # The fraction of `memory` that JAX allocates: the default limit.
    host_bandwidth: float = 25e9  # One way, to host memory. PCIe 4.0 x16 reaches about this.
    # With either of these, a matmul's rate depends on its shape.
    cores: int | None = None  # Each computes one tile of the result at a time.
    systolic_side: int | None = None
    tile: int = 128  # The side of the smallest tile that keeps a core busy.

    def get_peak_flops(self, dtype: object) -> float:
        """The peak matmul rate for `dtype`, which is a name or a NumPy dtype."""
        rates, name = dict(self.dtype_flops), _get_dtype_name(dtype)
        if name in _REAL_PARTS and name not in rates:  # A complex matmul is four real ones.
            return self.get_peak_flops(_REAL_PARTS[name]) / 4
        return rates.get(name, self.flops)


@dataclass(frozen=True)
class Level:
    """Joins `size` units of the level below, through a switch or as a `torus` of that shape.

    `bandwidth` is unidirectional, in bytes/s: per device on a switch, and per link on a torus.
    """

    size: int
    bandwidth: float
    latency: float
    hop_latency: float = 0  # Added for each round of a collective.
    efficiency: float = 1
    all_reduce_speedup: float = 1  # Relative to a ring, if the switch performs the reduction.
    torus: tuple[int, ...] = ()
    wraps: tuple[bool, ...] = ()  # Per torus axis, whether it wraps around. By default all do.
    name: str = ""
    flat_rings: bool = False  # Whether one ring spans all devices, instead of a ring per level.


@dataclass(frozen=True)
class Cluster:
    """Levels run from the outermost to the innermost, and ranks are row-major over them."""

    device: Device
    levels: tuple[Level, ...]
    name: str = "custom"

    @property
    def devices(self) -> int:
        return math.prod(level.size for level in self.levels)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, which `load_cluster` turns into an equal cluster."""
        levels = [_dump_non_defaults(level) for level in self.levels]
        return {"name": self.name, "device": _dump_non_defaults(self.device), "levels": levels}


def _dump_non_defaults(record: Device | Level) -> dict[str, Any]:
    entry = {}
    for field in fields(record):
        if (value := getattr(record, field.name)) != field.default:
            json_type = dict if field.name == "dtype_flops" else list
            entry[field.name] = json_type(value) if isinstance(value, tuple) else value
    return entry
