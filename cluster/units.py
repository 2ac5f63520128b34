"""Parsing and formatting of counts, sizes, rates and times."""

import math
import re
import unicodedata
from collections.abc import Callable
from numbers import Real
from typing import Any

from ..errors import ShardplanError

MAX_DEVICES = 2**20
_NUMBER = re.compile(r"\+?((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*(.*)")
_PREFIXES = "kmgtp"
_PREFIX = r"(?P<prefix>(?i:[kmgtp]))?(?P<binary>(?<=.)[iI])?"
_SECONDS = {"": 1, "m": 1e-3, "u": 1e-6, "\N{GREEK SMALL LETTER MU}": 1e-6, "n": 1e-9}


def validate_count(count: Any, label: str) -> int:
    number: Any = count if isinstance(count, Real) and not isinstance(count, bool) else 0
    if not 1 <= number <= MAX_DEVICES or number != int(number):
        raise ShardplanError(f"{label} is {count}; give an integer from 1 to {MAX_DEVICES}")
    return int(number)


def parse_bytes(size: Any, label: str) -> float:
    """Reads a number of bytes, or text such as `80GB` (powers of ten) or `16GiB` (of two)."""
    expected = "a positive number of bytes, or a size such as 16GiB or 80GB (a small b means bits)"
    return _parse_quantity(size, label, expected, _get_size_scale)


def parse_bandwidth(rate: Any, label: str) -> float:
    expected = (
        "a positive number of bytes per second, or a rate such as 50GB/s (bytes) or 400Gb/s (bits)"
    )
    return _parse_quantity(rate, label, expected, _get_bandwidth_scale)


def parse_flops(rate: Any, label: str) -> float:
    expected = "a positive number of operations per second, or a rate such as 989 TFLOP/s"
    return _parse_quantity(
        rate, label, expected, lambda unit: _get_prefix_scale(unit, "(?i:(fl)?ops?(/s(ec)?)?)?")
    )


def parse_seconds(time: Any, label: str) -> float:
    expected = "a non-negative number of seconds, or a time such as 3us"
    return _parse_quantity(time, label, expected, _get_time_scale, allow_zero=True)


def parse_ratio(ratio: Any, label: str) -> float:
    expected = "a positive number such as 0.8, or 80%"
    return _parse_quantity(ratio, label, expected, lambda unit: 0.01 if unit == "%" else math.nan)


def _parse_quantity(
    quantity: Any,
    label: str,
    expected: str,
    scale: Callable[[str], float],
    allow_zero: bool = False,
) -> float:
    """`scale` returns a unit's multiplier, or NaN if the unit is invalid for this quantity."""
    value = math.nan
    if isinstance(quantity, Real) and not isinstance(quantity, bool):
        value = float(str(quantity))  # An integer too large for a float becomes infinite.
    elif isinstance(quantity, str):
        if match := _NUMBER.fullmatch(unicodedata.normalize("NFKC", quantity).strip()):
            unit = "".join(match[2].split())
            value = float(f"{float(match[1]) * (scale(unit) if unit else 1):.15g}")
        if "," in quantity:
            expected = "the number without commas, and with a point for decimals"
    if not (value > 0 or (allow_zero and value == 0)):
        raise ShardplanError(f"{label} is {quantity!r}; give {expected}")
    return value


def _get_prefix_scale(unit: str, stem: str) -> float:
    if not (match := re.fullmatch(f"{_PREFIX}(?:{stem})", unit)):
        return math.nan
    power = _PREFIXES.index(match["prefix"].lower()) + 1 if match["prefix"] else 0
    return (1024 if match["binary"] else 1000) ** power


def _get_size_scale(unit: str) -> float:
    """All-lowercase `16gb` is read as bytes, but `16Gb` means bits and is rejected."""
    return _get_prefix_scale(unit, "b?|bytes?" if unit.islower() else "B?|[Bb]ytes?")


def _get_bandwidth_scale(unit: str) -> float:
    """`gb/s` and `GBPS` could be either bits or bytes."""
    if re.fullmatch(r"[kmgtp]i?b/s(ec)?|[KMGTP]I?BPS", unit):
        return math.nan
    second = "(?i:/s(ec)?|ps)"
    in_bits = _get_prefix_scale(unit, f"(b|(?i:bits?)){second}") / 8
    return in_bits if in_bits > 0 else _get_prefix_scale(unit, f"(B|(?i:bytes?)){second}")


def _get_time_scale(unit: str) -> float:
    match = re.fullmatch(r"(.?)s(ecs?)?", unit.lower())
    return _SECONDS.get(match[1], math.nan) if match else math.nan


def format_bytes(nbytes: float) -> str:
    return _format_quantity(nbytes, [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")])


def format_flops(rate: float) -> str:
    return _format_quantity(
        rate, [(1e12, "TFLOP/s"), (1e9, "GFLOP/s"), (1e6, "MFLOP/s"), (1, "FLOP/s")]
    )


def format_seconds(seconds: float) -> str:
    """Durations under a nanosecond are rounding error, and are shown as zero."""
    units = [(1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")]
    return _format_quantity(seconds, units) if seconds >= 1e-9 else "0 s"


def _format_quantity(value: float, units: list[tuple[float, str]]) -> str:
    rounded = float(f"{value:.3g}")
    scale, unit = next((entry for entry in units if rounded >= entry[0]), units[-1])
    return f"{rounded / scale:g} {unit}"
