"""Simulates the standard recipes, and compares each with a plan."""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..cluster import format_bytes, format_seconds
from ..errors import StrategyError
from ..frontends.roles import Role, assign_leaf_roles
from ..planner.plan import Plan
from ..planner.recipes.recipes import (
    DATA_PARALLEL,
    FSDP,
    ZERO_1,
    Recipe,
    RecipePlanner,
    make_tensor_parallel,
)
from .metrics import Workload, compute_metrics, simulate_workload

_TIE_TOLERANCE = 0.005
_MAX_TENSOR_DEGREE = 16


def compare_recipes(
    plan: Plan, plan_metrics: dict[str, Any], workload: Workload, progress: Callable[[str], None]
) -> list[dict[str, Any]]:
    """Returns a row per recipe, with its metrics if it applies."""
    recipes, cluster = RecipePlanner(plan.traced, workload.roles, plan.options), plan.cluster

    is_staged = plan.stages > 1 and bool(plan.options.stages)

    def simulate_recipe(recipe: Recipe) -> dict[str, Any]:
        name = recipe.format_name(cluster.devices)
        progress(f"Simulating {name}")
        gc.collect(0)  # Frees the previous recipe's tables.
        try:
            pinned = recipes.plan_recipe(recipe, cluster, plan.memory_limit)
        except StrategyError as error:
            return {"name": name, "applies": False, "verdict": f"cannot apply: {error}"}
        metrics = compute_metrics(pinned, simulate_workload(pinned, workload), workload)
        return {
            "name": name,
            "applies": True,
            **metrics,
            **_compare_metrics(metrics, plan_metrics, is_staged),
        }

    def simulate_tensor_degree(base: Recipe, degree: int) -> dict[str, Any]:
        metrics = simulate_recipe(base.add_tensor_parallelism(degree, sequence=True))
        return (
            metrics
            if metrics["applies"]
            else simulate_recipe(base.add_tensor_parallelism(degree, sequence=False))
        )

    if cluster.devices == 1:
        return []
    roles = assign_leaf_roles(plan.traced, workload.roles)
    is_training = any(roles[i] in (Role.WEIGHTS, Role.OPTIMIZER) for i in plan.traced.graph.state)
    standard = [DATA_PARALLEL, *[ZERO_1] * (Role.OPTIMIZER in roles), FSDP]
    rows = [simulate_recipe(recipe) for recipe in standard]
    node_size = min(cluster.levels[-1].size, _MAX_TENSOR_DEGREE)
    degrees = [n for n in range(2, node_size + 1) if cluster.levels[-1].size % n == 0]
    if partial_degrees := [n for n in degrees if n < cluster.devices]:
        base = FSDP if is_training else DATA_PARALLEL
        rows.append(
            _select_best_row(simulate_tensor_degree(base, degree) for degree in partial_degrees)
        )
    if cluster.devices in degrees:
        rows += [
            simulate_recipe(make_tensor_parallel(cluster.devices, sequence))
            for sequence in (False, True)
        ]
    if is_training and (len(cluster.levels) > 1 or plan.stages > 1):
        with contextlib.suppress(StrategyError):  # The model has no layers to split into stages.
            tensor_degrees = [n for n in reversed(degrees) if n <= 8 and len(cluster.levels) > 1]
            candidates = (
                simulate_recipe(recipes.select_megatron_recipe(cluster, plan.memory_limit, n))
                for n in [*tensor_degrees, 1]
            )
            rows += itertools.islice((metrics for metrics in candidates if metrics["applies"]), 1)
    return rows


def _select_best_row(rows: Iterator[dict[str, Any]]) -> dict[str, Any]:
    """Stops early, since the step time falls and then rises as the degree increases."""

    def get_sort_key(row: dict[str, Any]) -> tuple[int, float]:
        if not row["applies"]:
            return 2, 0
        return (0, row["step_seconds"]) if row["fits"] else (1, row["peak_bytes"])

    best = next(rows)
    for row in rows:
        if get_sort_key(row) <= get_sort_key(best):
            best = row
        elif best["applies"] and best["fits"]:
            break
    return best


def _compare_metrics(
    recipe: dict[str, Any], plan: dict[str, Any], is_staged: bool
) -> dict[str, Any]:
    def get_excess(key: str) -> float:
        return recipe[key] - plan[key]

    change = get_excess("step_seconds") / (plan["step_seconds"] or 1)
    slower = f"{change:.1%} slower" if change < 1 else f"{1 + change:.1f} times as long"
    if not recipe["fits"]:
        kind, nbytes = _find_largest(recipe["memory_by_kind"].items())
        verdict = f"does not fit: {format_bytes(nbytes)} of {kind}"
    elif abs(change) < _TIE_TOLERANCE:
        verdict = "as fast as the plan"
    elif change < 0:
        overlaps = get_excess("serial_seconds") >= 0
        cause = "more of its communication overlaps" if overlaps else "the search missed it"
        cause = "the plan's stages were fixed" if is_staged else cause
        verdict = f"BEATS the plan by {-change:.1%}: {cause}"
    elif get_excess("bubble_seconds") > max(
        get_excess("compute_seconds"), get_excess("exposed_comm_seconds")
    ):
        verdict = f"{slower}: its bubble is {format_seconds(get_excess('bubble_seconds'))} longer"
    elif not recipe["comm_seconds_by_kind"] or get_excess("compute_seconds") > get_excess(
        "exposed_comm_seconds"
    ):
        verdict = f"{slower}: computes {format_seconds(get_excess('compute_seconds'))} longer"
    else:
        kind, _ = _find_largest(recipe["comm_seconds_by_kind"].items())
        wait = format_seconds(get_excess("exposed_comm_seconds"))
        verdict = f"{slower}: waits {wait} longer; {kind} dominates"
    return {"verdict": verdict, "beats_plan": recipe["fits"] and change <= -_TIE_TOLERANCE}


def _find_largest(pairs: Iterable[tuple[str, float]]) -> tuple[str, float]:
    return max(pairs, key=lambda pair: pair[1])
