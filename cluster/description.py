"""The schema of a cluster description, in a file or a dict."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator, PlainValidator

from .._support.parsing import parse_literal
from .._support.schemas import FileEntry, describe_problem
from ..errors import ShardplanError, create_unknown_name_error
from . import units
from .hardware import Cluster, Device, Level

_DTYPES = """float64 float32 bfloat16 float16 float8_e4m3fn float8_e5m2 int32 int8 int4
complex64 complex128""".split()
_SHORT_DTYPES = {
    "fp64": ["float64"],
    "fp32": ["float32"],
    "bf16": ["bfloat16"],
    "fp16": ["float16"],
    "fp8": ["float8_e4m3fn", "float8_e5m2"],
}


def _make_validator(parse: Callable[[Any, str], Any]) -> PlainValidator:
    """`parse` receives an empty location, since `describe_problem` prepends it later."""

    def validate_value(value: Any) -> Any:
        try:
            return parse(value, "")
        except ShardplanError as error:
            raise ValueError(str(error)) from None

    return PlainValidator(validate_value)


def _parse_count(value: Any, location: str) -> int:
    is_quoted = isinstance(value, str) and value.strip().isdecimal()
    return units.validate_count(float(value) if is_quoted else value, location)


def _parse_fraction(value: Any, location: str) -> float:
    if (fraction := units.parse_ratio(value, location)) > 1:
        raise ShardplanError(
            f"{location} is {value!r}; give a fraction of the peak, as in 0.8 or 80%"
        )
    return fraction


def _parse_flag(value: Any, location: str) -> bool:
    if not isinstance(flag := parse_literal(value) if isinstance(value, str) else value, bool):
        raise ShardplanError(f"{location} is {value!r}; give true or false")
    return flag


def _expand_dtype_names(rates: dict[str, float]) -> tuple[tuple[str, float], ...]:
    if unknown := [key for key in rates if key not in (*_DTYPES, *_SHORT_DTYPES)]:
        raise ValueError(create_unknown_name_error("key", unknown[0], [*_DTYPES, *_SHORT_DTYPES]))
    pairs = ((name, rate) for key, rate in rates.items() for name in _SHORT_DTYPES.get(key, [key]))
    return tuple(sorted(pairs))


Flops = Annotated[float, _make_validator(units.parse_flops)]
Bandwidth = Annotated[float, _make_validator(units.parse_bandwidth)]
Seconds = Annotated[float, _make_validator(units.parse_seconds)]
Fraction = Annotated[float, _make_validator(_parse_fraction)]
Count = Annotated[int, _make_validator(_parse_count)]
Flag = Annotated[bool, _make_validator(_parse_flag)]
Text = Annotated[str, pydantic.Field(coerce_numbers_to_str=True)]


class DeviceEntry(FileEntry):
    flops: Flops
    memory: Annotated[float, _make_validator(units.parse_bytes)]
    memory_bandwidth: Bandwidth
    host_bandwidth: Bandwidth = Device.host_bandwidth
    memory_fraction: Fraction = Device.memory_fraction
    kernel_latency: Seconds = Device.kernel_latency
    format: Text | None = None
    dtype_flops: Annotated[dict[str, Flops], AfterValidator(_expand_dtype_names)] = pydantic.Field(
        default={}, validate_default=True
    )
    matmul_efficiency: Fraction = Device.matmul_efficiency
    memory_efficiency: Fraction = Device.memory_efficiency
    fused_attention: Flag | None = None
    attention_efficiency: Fraction = Device.attention_efficiency
    overlaps: Flag = Device.overlaps
    cores: Count | None = None
    tile: Count = Device.tile
    systolic_side: Count | None = None

    @pydantic.model_validator(mode="after")
    def _check_units(self) -> Self:
        if self.cores and self.systolic_side:
            raise ValueError("cores and systolic_side describe different kinds of device; give one")
        return self


class LevelEntry(FileEntry):
    size: Count
    bandwidth: Bandwidth
    latency: Seconds
    hop_latency: Seconds = Level.hop_latency
    efficiency: Fraction = Level.efficiency
    all_reduce_speedup: Annotated[float, _make_validator(units.parse_ratio)] = (
        Level.all_reduce_speedup
    )
    torus: tuple[Count, ...] = ()
    wraps: tuple[Flag, ...] = ()
    name: Text = Level.name
    flat_rings: Flag = Level.flat_rings

    @pydantic.model_validator(mode="after")
    def _check_torus(self) -> Self:
        if self.torus and math.prod(self.torus) != self.size:
            raise ValueError(
                f"torus {list(self.torus)} holds {math.prod(self.torus)} units, but the level's "
                f"size is {self.size}; they must be equal"
            )
        if self.wraps and len(self.wraps) != len(self.torus):
            raise ValueError(
                f"wraps has {len(self.wraps)} entries, but the torus has {len(self.torus)} axes; "
                "give one for each"
            )
        return self


class ClusterEntry(FileEntry):
    device: DeviceEntry
    levels: list[LevelEntry]
    name: Text | None = None


def from_description(description: Any, location: str, name: str = "custom") -> Cluster:
    try:
        entry = ClusterEntry.model_validate(description)
    except pydantic.ValidationError as error:
        problems = [describe_problem(problem, location) for problem in error.errors()[:5]]
        raise ShardplanError("\n".join(problems)) from None
    device = Device(**dict(entry.device))
    levels = tuple(Level(**dict(level)) for level in entry.levels)
    name = name if entry.name is None else entry.name
    cluster = Cluster(device, levels or (Level(1, device.memory_bandwidth, 0),), name)
    units.validate_count(cluster.devices, f"{location}: the product of the levels' sizes")
    return cluster
