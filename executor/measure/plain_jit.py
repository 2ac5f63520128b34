"""Compiles partition rules under plain `jax.jit`, and ranks them by their compiled cost."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from ...frontends.roles import Roles
from ...frontends.signature import to_shape_struct
from ...jax_compat.xla import get_compile_only_options
from ...layouts.jax_sharding import to_mesh
from ...planner.plan import Plan
from ...planner.recipes.jit_layouts import list_candidate_rules
from ...planner.recipes.partition_rules import PartitionRules, list_leaf_paths
from ..memory_limit import get_compiled_peak
from .compiled_cost import CompiledCost, estimate_compiled_cost

# The programs never run, so machine code optimization is disabled. The HLO is the same.
_FAST_COMPILE_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_gpu_disable_gpuasm_optimizations": True,
}
# Each compile of a large model takes some gigabytes.
_MAX_COMPILES = 4
# If no rules fit, those within this factor of the lowest peak memory are ranked by time.
_MEMORY_TOLERANCE = 1.1


class Trial(NamedTuple):
    name: str
    rules: PartitionRules
    cost: CompiledCost
    peak_bytes: int


def rank_rules(
    plan: Plan, roles: Roles, devices: Sequence[Any], progress: Callable[[str], None]
) -> list[Trial]:
    """Sorts the rules that fit first, by time. The standard recipes are among the candidates."""
    candidates = list_candidate_rules(plan, roles)

    def run_trial(name: str) -> Trial:
        progress(f"Compiling {name} under jax.jit")
        compiled = compile_with_rules(plan, candidates[name], devices)
        cost = estimate_compiled_cost(compiled, plan.cluster)
        return Trial(name, candidates[name], cost, get_compiled_peak(compiled))

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILES)) as pool:
        trials = list(pool.map(run_trial, candidates))
    min_peak = min(trial.peak_bytes for trial in trials)
    limit = plan.memory_limit if min_peak <= plan.memory_limit else min_peak * _MEMORY_TOLERANCE
    return sorted(trials, key=lambda trial: (trial.peak_bytes > limit, trial.cost.step_seconds))


def compile_with_rules(plan: Plan, rules: PartitionRules, devices: Sequence[Any]) -> Any:
    """Compiles the original function with XLA's default options. State keeps its sharding."""
    traced, mesh = plan.traced, to_mesh(rules.matrix, devices)
    graph, avals = traced.graph, traced.argument_avals
    in_shardings = [NamedSharding(mesh, rules.find_spec(path)) for path in list_leaf_paths(traced)]
    returned = {j: in_shardings[i] for i, j in graph.state.items()}
    step = jax.jit(
        traced.unsharded_function,
        in_shardings=in_shardings,
        out_shardings=[returned.get(j) for j in range(traced.result_tree.num_leaves)],
        donate_argnums=sorted(graph.donated),
    )
    shapes = map(to_shape_struct, avals)
    return step.lower(*shapes).compile(_FAST_COMPILE_OPTIONS | get_compile_only_options(devices[0]))
