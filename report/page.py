"""Renders a plan as a self-contained HTML page, or as a fragment for a notebook."""

from typing import Any

import jinja2

from ..cluster import format_bytes, format_seconds
from ..planner.plan import Plan
from ..schedule.program import Buffer
from ..schedule.timeline import Timeline
from . import charts, simulation_report, stages
from .bottleneck import format_bottleneck_rows
from .metrics import Workload, compute_metrics, simulate_workload
from .parallelism import list_weight_kernels
from .plan_report import abbreviate_type
from .plan_summary import summarize_plan

_WEIGHTS_DRAWN, _ACTIVATIONS_DRAWN = 5, 3
# The memory chart omits a limit above this multiple of the peak, which would flatten the curve.
_MAX_LIMIT_RATIO = 3

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__ or "", "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    bytes=format_bytes, seconds=format_seconds, abbreviate_type=abbreviate_type
)


def render_page(plan: Plan, summary: dict[str, Any], timeline: Timeline) -> str:
    """`summary` is what `shardplan simulate --json` prints."""
    return _render_template("page.html", plan, summary, timeline)


def to_html(plan: Plan) -> str:
    """Renders the summary, timeline, memory, layouts and collectives of a plan.

    Args:
        plan: The plan to simulate and render.

    Returns:
        A self-contained HTML fragment.
    """
    timeline = simulate_workload(plan, Workload())
    summary = summarize_plan(plan) | compute_metrics(plan, timeline, Workload())
    summary |= {"model": "Plan", "settings": "", "recipes": []}
    return _render_template("plan.html", plan, summary, timeline)


def _render_template(template: str, plan: Plan, summary: dict[str, Any], timeline: Timeline) -> str:
    peak, limit = max(timeline.peak_bytes, 1), plan.memory_limit
    top = 1.12 * (max(peak, limit) if limit < _MAX_LIMIT_RATIO * peak else peak)
    return _templates.get_template(template).render(
        summary=summary,
        rows=simulation_report,
        bottleneck=format_bottleneck_rows(summary),
        width=charts.WIDTH,
        lanes=list(charts.build_lanes(timeline)),
        stages=stages,
        task_bars=[charts.build_task_bars(stage) for stage in timeline.stages],
        close_up=charts.select_detail_interval(timeline),
        memory_top=top,
        memory_outline=charts.build_memory_outline(timeline, top),
        tilings=[
            charts.build_tiling(name, buffer, plan.matrix)
            for name, buffer in _select_drawn_buffers(plan)
        ],
    )


def _select_drawn_buffers(plan: Plan) -> list[tuple[str, Buffer]]:
    """Returns the largest arguments, weights first, and the largest matmul results."""
    weights = {matmul.argument for matmul in list_weight_kernels(plan)}
    arguments = sorted(
        enumerate(zip(plan.graph.argument_names, plan.schedule.program.arguments)),
        key=lambda entry: (entry[0] not in weights, -entry[1][1].value.type.nbytes),
    )
    matmuls = [kernel for kernel, _ in plan.schedule.iter_kernels() if kernel.node.op.is_matmul]
    matmuls.sort(key=lambda kernel: -kernel.outputs[0].value.type.nbytes)
    results = [(f"matmul at {kernel.source}", kernel.outputs[0]) for kernel in matmuls]
    named = [entry for _, entry in arguments]
    return (
        _deduplicate_layouts(named)[:_WEIGHTS_DRAWN]
        + _deduplicate_layouts(results)[:_ACTIVATIONS_DRAWN]
    )


def _deduplicate_layouts(named: list[tuple[str, Buffer]]) -> list[tuple[str, Buffer]]:
    first: dict[Any, tuple[str, Buffer]] = {}
    for name, buffer in named:
        if buffer.value.type.rank:
            first.setdefault((buffer.value.type.shape, buffer.layout), (name, buffer))
    return list(first.values())
