"""The XLA options that a plan's time and memory estimates assume."""

from typing import Any

from ..planner.plan import Plan
from ..schedule.overlap import MAX_IN_FLIGHT
from .segments import MAX_UNSEGMENTED_OPERANDS

_COMBINABLE_COLLECTIVES = "all_gather", "all_reduce", "reduce_scatter"

# By default the CPU backend schedules for concurrency, regardless of memory use.
CPU_COMPILER_OPTIONS = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-all-reduce-combiner,cse_barrier_expander",
}


def get_compiler_options(plan: Plan, platform: str) -> dict[str, Any]:
    """Returns options for `jax.jit`. `platform` is cpu, cuda, rocm or tpu."""
    if platform == "cpu":
        return CPU_COMPILER_OPTIONS | _select_cpu_scheduler(plan)
    if platform == "cuda":
        return {
            # Without it, collectives are synchronous on GPUs older than the H100.
            "xla_gpu_enable_latency_hiding_scheduler": True,
            # The plan decides rematerialization. XLA's pass would add unmodelled recomputation.
            "xla_disable_hlo_passes": "rematerialization",
            "xla_gpu_experimental_parallel_collective_overlap_limit": MAX_IN_FLIGHT,
            # The cost model assumes cuBLAS, which also fuses a residual add into a matmul.
            "xla_gpu_enable_triton_gemm": False,
            # The schedule already buckets small collectives. Combining more would reorder them.
            **{f"xla_gpu_{kind}_combine_threshold_bytes": 0 for kind in _COMBINABLE_COLLECTIVES},
        }
    return {}


def _select_cpu_scheduler(plan: Plan) -> dict[str, Any]:
    """Memory-optimized scheduling is quadratic in the buffer count, so skip it if all fit."""
    program = plan.schedule.program
    if len(program.arguments) + len(program.results) <= MAX_UNSEGMENTED_OPERANDS:
        return {}
    buffers = [
        *program.arguments,
        *(b for step, _ in program.walk_instructions() for b in step.outputs),
    ]
    fits = sum(buffer.nbytes for buffer in buffers) < plan.memory_limit
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_DEFAULT"} if fits else {}
