"""Compares shardplan with manual shardings, by the modelled cost of the compiled step.

    python benchmarks/experts.py [vit] [lstm] [towers]

Everything is compiled for emulated devices, and nothing is run.
"""

import sys
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from workloads import ALL, WORKLOADS, Benchmark, ManualRecipe

import shardplan
from shardplan.cluster import load_cluster
from shardplan.executor.compiler_options import CPU_COMPILER_OPTIONS
from shardplan.executor.measure.compiled_cost import estimate_compiled_cost
from shardplan.executor.memory_limit import get_compiled_peak


class Cost(NamedTuple):
    step: float
    comm: float
    sent: float
    peak: float


def estimate_cost(compiled: Any, workload: Benchmark) -> Cost:
    """Ignores latency, because a GPU compiler would combine the recipes' small collectives."""
    description = workload.cluster
    description["levels"] = [level | {"latency": 0} for level in description["levels"]]
    cluster = load_cluster(description)
    cost = estimate_compiled_cost(compiled, cluster)
    step = cost.flops / cluster.device.flops + cost.comm_seconds
    return Cost(step, cost.comm_seconds, cost.wire_bytes, get_compiled_peak(compiled))


def evaluate_recipe(workload: Benchmark, recipe: ManualRecipe, model_size: int) -> Cost:
    devices = jax.devices()[: workload.nodes * workload.per_node]
    mesh = Mesh(np.array(devices).reshape(-1, model_size), ALL)

    def to_sharding(spec: Any) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(*spec))

    def add_hint(x: jax.Array, name: str) -> jax.Array:
        has_hint = name in recipe.hints
        return (
            jax.lax.with_sharding_constraint(x, to_sharding(recipe.hints[name])) if has_hint else x
        )

    def get_weight_sharding(path: Any, _: Any) -> NamedSharding:
        return to_sharding(recipe.weights.get(getattr(path[-1], "key", ""), ()))

    state = jax.tree.map_with_path(get_weight_sharding, workload.arguments[0])
    step = jax.jit(
        workload.build_step(add_hint),
        in_shardings=(state, to_sharding([recipe.batch])),
        out_shardings=(state, None),
        donate_argnums=0,
    )
    return estimate_cost(step.lower(*workload.arguments).compile(CPU_COMPILER_OPTIONS), workload)


def print_row(name: str, sharding: str, cost: Cost, remark: str = "") -> None:
    times = f"{cost.step * 1e3:.2f} | {cost.comm * 1e3:.2f}"
    sizes = f"{cost.sent / 1e6:,.0f} | {cost.peak / 1e9:.1f}"
    print(f"| {name} | {sharding} | {times} | {sizes} | {remark} |", flush=True)


def main() -> None:
    shardplan.emulate_devices(24)
    print("| Workload | Sharding | Step, ms | Communication, ms | Sent, MB | Peak, GB | |")
    print("|---|---|--:|--:|--:|--:|---|")
    for name in sys.argv[1:] or WORKLOADS:
        workload = WORKLOADS[name]
        limit, costs = workload.cluster["device"]["memory"], []
        for recipe in workload.recipes:
            cost, size = min((evaluate_recipe(workload, recipe, n), n) for n in recipe.model_sizes)
            label = recipe.name + f", model axis {size}" * (size > 1)
            print_row(name, label, cost, "does not fit" * (cost.peak > limit))
            costs += [cost] * (cost.peak <= limit)
        step = shardplan.parallelize(
            workload.build_step(), workload.cluster, donate_argnums=0, stages=1
        )
        cost, plan = (
            estimate_cost(step.lower(*workload.arguments).compile(), workload),
            step.plan(*workload.arguments),
        )
        predicted = f"predicted {plan.wire_bytes / 1e6:,.0f} MB, {plan.peak_bytes / 1e9:.1f} GB"
        print_row(
            name,
            "**shardplan**",
            cost,
            f"{min(costs).comm / cost.comm:.2f}x less communication; {predicted}",
        )


if __name__ == "__main__":
    main()
