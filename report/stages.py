"""Reports each pipeline stage's layers, idle time, traffic and memory."""

import re
from collections import defaultdict
from typing import Any

from ..cluster import format_bytes, format_seconds
from ..planner.pipelines.plan import PipelinePlan
from .names import LAYER_INDEX, merge_names

STAGE_HEADINGS = [">stage", "layers", ">busy", ">bubble", ">sent", ">memory"]
_UP_TO_LAYER = re.compile(rf".*?{LAYER_INDEX.pattern}\]?")
_LAST_KEY = re.compile(r"(\[[^\[]*\]|\.\w+)$")
_NAMES_SHOWN = 3


def summarize_pipeline(plan: PipelinePlan) -> dict[str, Any]:
    simulation = plan.simulation
    return {
        "schedule": str(plan.shape.kind),
        "chunks": plan.shape.chunks,
        "in_flight": simulation.policy.get_max_in_flight(0) / plan.shape.chunks,
        "bubble_seconds": plan.bubble_seconds,
        "stages": [
            {
                "layers": _list_stage_layers(plan, stage),
                "busy_seconds": simulation.sum_busy_seconds(stage),
                "bubble_seconds": simulation.compute_bubble_seconds(stage),
                "sent_bytes": simulation.sum_sent_bytes(stage),
                "peak_bytes": simulation.peaks[stage],
            }
            for stage in range(plan.stages)
        ],
    }


def _list_stage_layers(plan: PipelinePlan, stage: int) -> list[str]:
    """Names each layer by its weights. A layer that two stages share is listed for both."""
    groups = defaultdict(dict)
    for argument, layer in plan.programs.graph.weights[stage]:
        name = plan.graph.argument_names[argument]
        if layer is not None:
            name = f"{_LAST_KEY.sub('', name)}[{layer}]"
        elif numbered := _UP_TO_LAYER.match(name):
            name = numbered[0]
        groups[LAYER_INDEX.sub("", name)][name] = None
    return [merge_names([*names]) for names in groups.values()]


def format_pipeline(summary: dict[str, Any]) -> str:
    pipeline = summary["pipeline"]
    chunks = f" of {pipeline['chunks']} interleaved chunks" * (pipeline["chunks"] > 1)
    fraction = pipeline["bubble_seconds"] / summary["step_seconds"]
    return (
        f"{summary['stages']} stages{chunks}, {pipeline['schedule']}, with up to "
        f"{pipeline['in_flight']:.3g} microbatches in flight; the busiest stage's bubble is "
        f"{fraction:.1%} of the step"
    )


def format_stage_rows(summary: dict[str, Any]) -> list[list[str]]:
    def format_names(names: list[str]) -> str:
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        return ", ".join(names[:_NAMES_SHOWN]) + more

    return [
        [
            str(index),
            format_names(stage["layers"]),
            format_seconds(stage["busy_seconds"]),
            format_seconds(stage["bubble_seconds"]),
            format_bytes(stage["sent_bytes"]),
            format_bytes(stage["peak_bytes"]),
        ]
        for index, stage in enumerate(summary["pipeline"]["stages"])
    ]
