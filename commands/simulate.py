"""`shardplan simulate`."""

import json
from argparse import Namespace
from dataclasses import replace
from typing import Any

from .._support.files import check_writable, write_atomically
from .._support.garbage_collection import pause_garbage_collection
from ..cluster import Cluster, load_cluster, resolve_memory_limit
from ..cluster.load import from_preset, parse_preset_name
from ..cluster.presets import PRESETS
from ..errors import NoPlanFitsError, ShardplanError, StrategyError
from ..models.model import Model
from ..planner.plan import Plan
from ..planner.recipes.degrees import Degrees
from ..planner.recipes.recipes import RecipePlanner
from ..report.comparison import compare_recipes
from ..report.metrics import Workload, compute_metrics, simulate_workload
from ..report.page import render_page
from ..report.plan_summary import summarize_plan
from ..report.simulation_report import render_simulation
from ..schedule.timeline import Timeline, to_chrome_trace
from .planning import (
    describe_local_cluster,
    get_search_options,
    load_selected_model,
    plan_model,
    select_cluster,
    trace_model,
)
from .result import CommandResult, Progress


def execute_command(options: Namespace, progress: Progress) -> CommandResult:
    for path in filter(None, (options.trace, options.html)):
        check_writable(path)
    if options.sweep and options.plan:
        raise ShardplanError("a saved plan is for one device count; leave out --sweep or --plan")
    if options.recipe is not None:
        model, plan = _plan_recipe(options, progress)
        sweep = None
    elif options.sweep:
        clusters = [_resize_cluster(options.cluster, count) for count in options.sweep]
        model = load_selected_model(options)
        plan, sweep = _sweep_clusters(model, clusters, options, progress)
    else:
        cluster = select_cluster(options, will_run=False)
        model = load_selected_model(options)
        plan, sweep = plan_model(model, cluster, options, progress), None
    summary, timeline = simulate_model(
        model, plan, progress, compare_with_recipes=options.recipe is None
    )
    summary |= {"sweep": sweep} if sweep else {}
    if options.trace:
        write_atomically(options.trace, json.dumps(to_chrome_trace(timeline)).encode())
    if options.html:
        write_page(options.html, plan, summary, timeline)
    return CommandResult(summary, render_simulation(summary))


@pause_garbage_collection()
def simulate_model(
    model: Model, plan: Plan, progress: Progress, compare_with_recipes: bool = True
) -> tuple[dict[str, Any], Timeline]:
    """Simulates `plan`, and the standard recipes if `compare_with_recipes` is set."""
    progress("Simulating the plan")
    workload = Workload.from_model(model)
    timeline = simulate_workload(plan, workload)
    metrics = compute_metrics(plan, timeline, workload)
    summary = {**model.get_metadata(), **summarize_plan(plan), **metrics}
    recipes = compare_recipes(plan, metrics, workload, progress) if compare_with_recipes else []
    return summary | {"recipes": recipes}, timeline


def write_page(path: str, plan: Plan, summary: dict[str, Any], timeline: Timeline) -> None:
    write_atomically(path, render_page(plan, summary, timeline).encode(errors="replace"))


@pause_garbage_collection()
def _plan_recipe(options: Namespace, progress: Progress) -> tuple[Model, Plan]:
    for name in "sweep", "plan", "stages", "microbatches":
        if getattr(options, name):
            raise ShardplanError(
                f"--recipe determines the entire layout; leave out --{name} or --recipe"
            )
    degrees = Degrees.from_string(options.recipe)
    cluster = (
        load_cluster(options.cluster)
        if options.cluster
        else describe_local_cluster(options.devices or degrees.devices)
    )
    degrees.check_devices(cluster)
    limit, model = resolve_memory_limit(options.memory_limit, cluster), load_selected_model(options)
    traced = trace_model(model, cluster, options, progress)
    recipe = degrees.to_recipe(traced, model.roles)
    progress(f"Planning {recipe.format_name(cluster.devices)}")
    try:
        return model, RecipePlanner(traced, model.roles, get_search_options(options)).plan_recipe(
            recipe, cluster, limit
        )
    except StrategyError as error:
        raise StrategyError(f"the recipe {degrees} cannot apply to {model.name}: {error}") from None


def _sweep_clusters(
    model: Model, clusters: list[Cluster], options: Namespace, progress: Progress
) -> tuple[Plan, list[dict[str, Any]]]:
    """Returns the plan of the smallest cluster that fits, and a row per cluster."""
    workload, rows, smallest_plan = Workload.from_model(model), [], None
    for cluster in clusters:

        def report_progress(text: str, count: int = cluster.devices) -> None:
            progress(f"{count} devices: {text}")

        try:
            plan = plan_model(model, cluster, options, report_progress)
            smallest_plan = smallest_plan or plan
        except NoPlanFitsError as error:
            if cluster is clusters[-1] and not smallest_plan:
                raise
            plan = error.leanest
        rows.append(compute_metrics(plan, simulate_workload(plan, workload), workload))
    assert smallest_plan
    return smallest_plan, rows


def _resize_cluster(source: str | None, count: int) -> Cluster:
    """A cluster from a file is resized at its outermost level."""
    if source is None:
        return describe_local_cluster(count)
    if parse_preset_name(source) in PRESETS:
        return from_preset(source, count)
    cluster = load_cluster(source)
    outermost, *inner = cluster.levels
    unit = cluster.devices // outermost.size
    if count % unit or outermost.torus:
        shape = "is a torus" if outermost.torus else f"joins units of {unit} devices"
        raise ShardplanError(
            f"--sweep cannot resize {source} to {count} devices, whose outermost level {shape}; "
            "sweep over multiples of a switched level's units, or use a preset"
        )
    return replace(cluster, levels=(replace(outermost, size=count // unit), *inner))
