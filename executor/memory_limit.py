"""Enforces the memory limit on the compiled program, as measured by XLA's memory analysis."""

import warnings
from collections.abc import Callable
from typing import Any

from ..cluster import format_bytes
from ..cluster.memory import get_allocator_limit
from ..jax_compat.xla import estimate_cudnn_workspace
from ..planner.plan import Plan

# XLA's GPU scheduler uses this percentage of the memory that it considers free.
_DEFAULT_SLOP_FACTOR = 95
# Without an allocator, the scheduler assumes that this fraction of device memory is available.
_ASSUMED_MEMORY_FRACTION = 0.8
# The scheduler's memory estimate exceeds what buffer assignment needs by up to this factor.
_OVERESTIMATE_FACTOR = 1.5


def get_compiled_peak(compiled: Any) -> int:
    """`compiled` is a compiled program or a compiled pipeline."""
    memory = compiled.memory_analysis()
    allocated = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    )
    return allocated - memory.alias_size_in_bytes


def compute_required_bytes(compiled: Any) -> int:
    """For compile-only devices, where XLA's peak may omit cuDNN's workspace."""
    return get_compiled_peak(compiled) + estimate_cudnn_workspace(compiled)


def count_emulated_host_bytes(plan: Plan) -> int:
    """Returns the plan's host-memory bytes, which XLA counts as device memory on CPU devices."""
    if plan.mesh.devices.flat[0].platform != "cpu":
        return 0
    program = plan.schedule.program
    buffers = [*program.arguments, *(b for step in program.instructions for b in step.outputs)]
    return sum(
        b.layout.get_shard_type(b.value.type, plan.matrix).nbytes
        for b in buffers
        if b.value.type.on_host
    )


def get_scheduler_memory_options(plan: Plan) -> dict[str, Any]:
    """Passes the plan's limit to XLA's GPU scheduler, which otherwise prefetches until it is full.

    The option is a percentage of the memory that the arguments and results leave free.
    """
    devices = list(plan.mesh.devices.flat)
    if devices[0].platform != "gpu":
        return {}
    device_bytes = getattr(devices[0], "device_memory_bytes_limit", plan.cluster.device.memory)
    available = get_allocator_limit(devices) or _ASSUMED_MEMORY_FRACTION * device_bytes
    program, graph = plan.schedule.program, plan.graph
    reused = {j for i, j in graph.state.items() if i in graph.donated}
    results = (buffer for j, buffer in enumerate(program.results) if j not in reused)
    allocated = sum(buffer.nbytes for buffer in (*program.arguments, *results))
    if allocated >= available:  # No memory is free, so the percentage has no effect.
        return {}
    # Barriers already enforce the plan's order. A tight limit would make XLA drop planned overlap.
    fraction = (min(plan.memory_limit, device_bytes) * _OVERESTIMATE_FACTOR - allocated) / (
        available - allocated
    )
    return {"xla_gpu_memory_limit_slop_factor": max(1, int(_DEFAULT_SLOP_FACTOR * fraction))}


def warn_if_over_limit(plan: Plan, measure_peak: Callable[[Plan], int]) -> None:
    """For a user-supplied plan, which is never searched again."""
    if (nbytes := measure_peak(plan)) > plan.memory_limit:
        warnings.warn(
            f"the given plan compiles to {format_bytes(nbytes)} per device, over its limit of "
            f"{format_bytes(plan.memory_limit)}; plan again under a lower limit",
            stacklevel=2,
        )
