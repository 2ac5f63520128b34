"""Counts the bytes that each device sends in a program compiled for emulated devices."""

from typing import Any

from shardplan.cluster import load_cluster
from shardplan.executor.measure.compiled_cost import estimate_compiled_cost


def count_sent_bytes(compiled: Any) -> float:
    devices = len(compiled.runtime_executable().local_devices())
    return estimate_compiled_cost(compiled, load_cluster(f"cpu:{devices}")).wire_bytes
