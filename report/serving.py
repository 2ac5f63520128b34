"""The JSON and terminal reports of the prefill and decode plans."""

from typing import Any

from rich.console import Group, RenderableType

from ..cluster import format_bytes, format_seconds
from ..frontends.roles import Role
from ..models.serving import Server
from ..planner.joint.plan import JointPlan
from .capacity import list_role_buffers
from .plan_report import (
    count_collectives,
    format_ignored_field_rows,
    format_step_range,
    render_layouts,
)
from .plan_summary import summarize_plan
from .terminal import render_key_values, render_table


def summarize_serving(served: Server, joint: JointPlan, largest_batch: int) -> dict[str, Any]:
    steps = {name: summarize_plan(plan) for name, plan in joint.items()}
    weights, cache = (
        sum(buffer.nbytes for buffer in list_role_buffers(served, joint, role))
        for role in (Role.WEIGHTS, Role.CACHE)
    )
    return {
        **served.decode.get_metadata(),
        "settings": served.decode.settings.replace("decode", "serve", 1),
        **{key: steps["decode"][key] for key in ("cluster", "devices", "mesh")},
        "batch": served.batch,
        "prompt_tokens": served.prompt,
        "generated_tokens": served.generated,
        "time_to_first_token_seconds": joint["prefill"].step_seconds,
        "time_per_token_seconds": joint["decode"].step_seconds,
        "tokens_per_second": served.batch * served.generated / joint.total_seconds,
        "largest_batch": largest_batch,
        "fits": joint.fits,
        "peak_bytes": joint.peak_bytes,
        "weight_bytes": weights,
        "cache_bytes": cache,
        "memory_limit": min(joint.memory_limit, 2**63),
        **steps,
    }


def render_serving(summary: dict[str, Any], show_all: bool) -> RenderableType:
    steps = {name: summary[name] for name in ("prefill", "decode")}
    rows = [
        (
            name,
            step["notation"],
            *(format_seconds(step[f"{key}_seconds"]) for key in ("step", "compute", "comm")),
            str(count_collectives(step)),
            format_bytes(step["peak_bytes"]),
            *([f"{step['mfu']:.1%}"] if "mfu" in step else []),
        )
        for name, step in steps.items()
    ]
    headings = ["", "plan", ">step", ">compute", ">on links", ">collectives", ">memory", ">MFU"]
    return Group(
        render_key_values([*_format_serving_rows(summary), *_format_check_rows(summary)]),
        render_table("Steps", headings[: len(rows[0])], rows),
        render_layouts(summary["decode"], show_all),
    )


def _format_serving_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    peak = format_bytes(summary.get("predicted_peak_bytes", summary["peak_bytes"]))
    limit, weights, cache = (
        format_bytes(summary[key]) for key in ("memory_limit", "weight_bytes", "cache_bytes")
    )
    rate, output_length = summary["tokens_per_second"], summary["generated_tokens"]
    return [
        ("Model", f"{summary['model']} on {summary['cluster']}\n{summary['settings']}"),
        *format_ignored_field_rows(summary),
        ("Mesh", ", ".join(f"{name}={size}" for name, size in summary["mesh"].items())),
        (
            "First token",
            f"{format_step_range(summary['prefill'])}\nfor {summary['prompt_tokens']:,} tokens of "
            "prompt",
        ),
        (
            "Each token",
            f"{format_step_range(summary['decode'])}\nin a batch of {summary['batch']:,}",
        ),
        (
            "Throughput",
            f"{rate:,.0f} tokens/s, for outputs of {output_length:,} tokens, prefill included",
        ),
        ("Largest batch", f"{summary['largest_batch']:,}"),
        ("Memory", f"{peak} of {limit} per device: {weights} weights, {cache} cache"),
        ("Search", format_seconds(summary["search_seconds"])),
    ]


def _format_check_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns the result row of `run` or `compile`, if any."""
    if "matches" in summary:
        verdict = "matches" if summary["matches"] else "DIFFERS from"
        location = ", on emulated devices" * summary["emulated"]
        return [
            ("Result", f"{verdict} one device{location} (largest error {summary['max_error']:.1e})")
        ]
    if "predicted_peak_bytes" in summary:
        verdict = "fits" if summary["fits"] else "DOES NOT FIT"
        return [
            ("XLA's peak", f"{format_bytes(summary['peak_bytes'])} per device, which {verdict}")
        ]
    return []
