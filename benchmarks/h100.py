"""Compares shardplan with the best manual tuning, by simulating both steps' HLO for H100s.

    JAX_PLATFORMS=cpu python benchmarks/h100.py [8b 8b-node 70b 8b-long]

It needs the cuda12 extra, and no GPU.
"""

import itertools
import sys
from typing import Any, NamedTuple

import decoder
import numpy as np
from decoder import Shape, Tuning
from jax.sharding import Mesh

import shardplan
from shardplan.cluster import load_cluster
from shardplan.executor.measure.compiled_cost import estimate_compiled_cost
from shardplan.executor.memory_limit import get_compiled_peak

LIMIT = 72e9  # Of 80 GB. CUDA and NCCL need the rest.
# These options overlap a scan's gathers and reductions with adjacent iterations.
_OVERLAP = "latency_hiding_scheduler", "while_loop_double_buffering", "pipelined_all_gather"
_OVERLAP += "pipelined_reduce_scatter", "pipelined_all_reduce"
TUNED_OPTIONS = {f"xla_gpu_enable_{name}": True for name in _OVERLAP}
TUNED_OPTIONS |= {"xla_disable_hlo_passes": "rematerialization", "xla_gpu_autotune_level": 0}


class Job(NamedTuple):
    shape: Shape
    batch: int
    length: int
    devices: int
    tensor_degrees: tuple[int, ...]
    microbatch_counts: tuple[int, ...] = (1,)


_8B, _70B = Shape(32, 4096, 14336, 8, 128256), Shape(80, 8192, 28672, 8, 128256)
JOBS = {
    "8b": Job(_8B, 64, 8192, 64, (1, 2)),
    "8b-node": Job(_8B, 64, 4096, 8, (1,), (2, 4)),
    "70b": Job(_70B, 256, 8192, 256, (1, 4)),
    "8b-long": Job(_8B, 8, 65536, 64, (8,)),
}


def find_best_tuning(job: Job, cluster: Any, devices: list[Any]) -> tuple[float, int, Tuning]:
    """Returns the step time, peak bytes and settings of the fastest tuning within LIMIT."""
    args, feasible = decoder.make_arguments(*job[:3]), []
    for tensor, count in itertools.product(job.tensor_degrees, job.microbatch_counts):
        mesh = Mesh(np.array(devices).reshape(-1, tensor), ("data", "tensor"))
        for saved in decoder.SAVED:
            tuning = Tuning(tensor, saved, count)
            compiled = (
                decoder.build_tuned_step(tuning, mesh, args).lower(*args).compile(TUNED_OPTIONS)
            )
            seconds, peak = (
                estimate_compiled_cost(compiled, cluster).step_seconds,
                get_compiled_peak(compiled),
            )
            print(f"{tuning}: {seconds:.3f} s, {peak / 1e9:.1f} GB", file=sys.stderr)
            if peak > LIMIT:  # The remaining policies use even more memory.
                break
            feasible.append((seconds, peak, tuning))
    return min(feasible)


def main() -> None:
    print("| Job | Best tuning | s | GB | shardplan, s | GB | Predicted, s | GB | Speed-up |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in sys.argv[1:] or JOBS:
        job = JOBS[name]
        args, cluster = decoder.make_arguments(*job[:3]), load_cluster(f"h100:{job.devices}")
        devices = shardplan.compile_only_devices(cluster)
        tuned_seconds, peak, (tensor, saved, count) = find_best_tuning(job, cluster, devices)
        step = shardplan.parallelize(
            decoder.run_plain_step,
            cluster,
            memory_limit=LIMIT,
            donate_argnums=(0, 1),
            devices=devices,
            stages=1,
        )
        compiled, plan = step.lower(*args).compile(), step.plan(*args)
        planned_seconds = estimate_compiled_cost(compiled, cluster).step_seconds
        tuning = f"FSDP {job.devices // tensor}" + f" x TP {tensor}" * (tensor > 1)
        tuning += f", {count} microbatches" * (count > 1) + f", saving {saved}"
        pairs = (
            (tuned_seconds, peak),
            (planned_seconds, get_compiled_peak(compiled)),
            (plan.step_seconds, plan.peak_bytes),
        )
        cells = " | ".join(f"{seconds:.3g} | {nbytes / 1e9:.0f}" for seconds, nbytes in pairs)
        print(
            f"| {name} | {tuning} | {cells} | {tuned_seconds / planned_seconds:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
