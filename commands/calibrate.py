"""`shardplan calibrate`."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import jax
import yaml
from rich.text import Text

from .._support.files import check_writable, write_atomically
from ..cluster.units import format_bytes, format_flops, format_seconds
from ..executor.devices import emulate_devices
from ..executor.measure.calibration import calibrate_cluster
from ..planner.placement import select_devices
from .result import CommandResult, Progress


def execute_command(options: Namespace, progress: Progress) -> CommandResult:
    if options.out:
        check_writable(options.out)
    if options.devices:
        emulate_devices(options.devices)
    devices = select_devices(options.devices or jax.device_count())
    description = calibrate_cluster(devices, progress).to_dict()
    text = yaml.safe_dump(_format_units(description), sort_keys=False)
    if options.out:
        is_json = Path(options.out).suffix.lower() == ".json"
        saved = json.dumps(description, indent=2) + "\n" if is_json else text
        write_atomically(options.out, saved.encode())
    return CommandResult(description, Text(text.rstrip()))


def _format_units(value: Any, key: str = "") -> Any:
    if isinstance(value, list):
        return [_format_units(entry) for entry in value]
    if isinstance(value, dict):
        return {
            name: _format_units(x, key if "flops" in key else name) for name, x in value.items()
        }
    if key.endswith("flops"):
        return format_flops(value)
    if key.endswith("latency"):
        return format_seconds(value)
    if key.endswith("bandwidth"):
        return f"{format_bytes(value)}/s"
    return format_bytes(value) if key == "memory" else value
