"""Measures the step time on the local devices."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from ...graph import Graph
from ...layouts import Array
from ...planner.pipelines.plan import PipelinePlan
from ...planner.plan import Plan
from ..emulation import make_single_device_mesh
from ..interpreter import run_program
from ..pipelines.jitted import JittedPipeline
from ..sharded import ShardedFunction

_WARM_UP_RUNS = 2


def measure_median_seconds(
    step: Callable[..., Sequence[Array]], graph: Graph, leaves: Sequence[Array], runs: int
) -> float:
    """`step` is jitted and accepts flat arguments. Each run's state feeds the next run."""
    seconds = []
    for _ in range(_WARM_UP_RUNS + runs):
        start = time.perf_counter()
        results = jax.block_until_ready(step(*leaves))
        seconds.append(time.perf_counter() - start)
        leaves = graph.get_next_arguments(leaves, results)
    return statistics.median(seconds[_WARM_UP_RUNS:])


def time_step(sharded: ShardedFunction, leaves: Sequence[Any], runs: int = 10) -> float:
    """`leaves` are the flat traced arguments, and are not modified."""
    in_shardings, out_shardings = map(
        jax.tree.leaves, (sharded.in_shardings, sharded.out_shardings)
    )
    graph = sharded.plan.graph
    step = jax.jit(
        sharded.call_flat, out_shardings=out_shardings, donate_argnums=_list_donated_state(graph)
    )
    return measure_median_seconds(
        step, graph, jax.device_put(jax.device_get(list(leaves)), in_shardings), runs
    )


def time_pipeline(plan: PipelinePlan, leaves: Sequence[Any], runs: int = 10) -> float:
    """As `time_step`."""
    pipeline, in_shardings = JittedPipeline(plan), jax.tree.leaves(plan.in_shardings)
    placed = jax.device_put(jax.device_get(list(leaves)), in_shardings)
    return measure_median_seconds(pipeline.call_flat, plan.graph, placed, runs)


def time_first_device(plan: Plan, leaves: Sequence[Any], runs: int = 10) -> float:
    """Times the first device's program, with local copies instead of the collectives."""
    program = plan.schedule.program
    local = jax.shard_map(
        functools.partial(run_program, program, plan.schedule.network),
        mesh=make_single_device_mesh(plan.matrix),
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    shards = [
        x[buffer.layout.get_slices(x.shape, plan.matrix, 0)] if buffer.layout.split_axes else x
        for x, buffer in zip(jax.device_get(list(leaves)), program.arguments)
    ]
    step = jax.jit(local, donate_argnums=_list_donated_state(plan.graph))
    return measure_median_seconds(step, plan.graph, jax.device_put(shards), runs)


def _list_donated_state(graph: Graph) -> list[int]:
    """Only state is donated, since other arguments are needed again in the next run."""
    return sorted(graph.donated & graph.state.keys())
