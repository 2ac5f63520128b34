"""The terminal report of a simulation. The HTML page shows the same rows."""

from typing import Any

from rich.console import Group, RenderableType

from ..cluster import format_bytes, format_seconds
from .plan_report import format_step_range, format_summary_rows, render_stages
from .terminal import render_key_values, render_table

RECIPE_HEADINGS = ["", ">step", ">exposed", ">MFU", ">memory", "verdict"]
SWEEP_HEADINGS = [">devices", "mesh", ">step", ">exposed", ">MFU", ">memory", ">throughput"]


def format_throughput(metrics: dict[str, Any]) -> str:
    rate = metrics["tokens_per_second"]
    return f"{rate:,.0f} {metrics['unit']}/s" if rate else ""


def format_simulation_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    compute, exposed, comm = (
        format_seconds(summary[f"{key}_seconds"]) for key in ("compute", "exposed_comm", "comm")
    )
    rows = dict(format_summary_rows(summary))
    rows["Model"] += f"\n{summary['settings']}" if summary["settings"] else ""
    bubble = f"{format_seconds(summary['bubble_seconds'])} bubble + " * (summary["stages"] > 1)
    rows["Step"] = (
        f"{format_step_range(summary)}\n{compute} compute + {bubble}{exposed} exposed; {comm} on "
        "links\n"
        + ", ".join(filter(None, [f"{summary['mfu']:.1%} MFU", format_throughput(summary)]))
    )
    kinds = summary["memory_by_kind"].items()
    rows["Memory"] += "\n" + ", ".join(f"{format_bytes(n)} {kind}" for kind, n in kinds)
    return list(rows.items())


def _format_cells(metrics: dict[str, Any]) -> list[str]:
    return [
        format_seconds(metrics["step_seconds"]),
        format_seconds(metrics["exposed_comm_seconds"]),
        f"{metrics['mfu']:.1%}",
        format_bytes(metrics["peak_bytes"]),
    ]


def format_recipe_rows(summary: dict[str, Any]) -> list[list[str]]:
    """The plan's row comes first."""
    rows = [
        [row["name"], *(_format_cells(row) if row["applies"] else [""] * 4), row["verdict"]]
        for row in summary["recipes"]
    ]
    return [["this plan", *_format_cells(summary), ""], *rows]


def format_sweep_rows(summary: dict[str, Any]) -> list[list[str]]:
    return [
        [str(row["devices"]), " x ".join(map(str, row["mesh"].values()))]
        + (
            [*_format_cells(row), format_throughput(row)]
            if row["fits"]
            else ["", "", "", *_format_overflow(row)]
        )
        for row in summary["sweep"]
    ]


def _format_overflow(row: dict[str, Any]) -> list[str]:
    return [format_bytes(row["peak_bytes"]), "does not fit"]


def format_sweep_caption(summary: dict[str, Any]) -> str:
    return f"The smallest of these device counts that fits is {summary['devices']}."


def render_simulation(summary: dict[str, Any]) -> RenderableType:
    parts: list[RenderableType] = [
        render_key_values(format_simulation_rows(summary)),
        *render_stages(summary),
    ]
    if summary["recipes"]:
        parts.append(
            render_table(
                "Comparison with standard recipes", RECIPE_HEADINGS, format_recipe_rows(summary)
            )
        )
    if "sweep" in summary:
        rows = format_sweep_rows(summary)
        parts.append(
            render_table("Device counts", SWEEP_HEADINGS, rows, format_sweep_caption(summary))
        )
    return Group(*parts)
