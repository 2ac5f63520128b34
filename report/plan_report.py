"""The terminal report of a plan."""

from typing import Any

from rich.console import Group, RenderableType

from ..cluster import format_bytes, format_seconds
from ..planner.plan import Plan
from .attention import format_attention
from .bottleneck import format_bottleneck_rows
from .experts import format_experts
from .plan_summary import summarize_plan
from .stages import STAGE_HEADINGS, format_pipeline, format_stage_rows
from .terminal import create_console, render_key_values, render_table

_ARGUMENTS_SHOWN, _COLLECTIVES_SHOWN = 10, 8


def format_summary_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    mesh = [
        f"{name}={summary['mesh'][name]}: {role}" for name, role in summary["parallelism"].items()
    ]
    compute, comm = (format_seconds(summary[f"{k}_seconds"]) for k in ("compute", "comm"))
    wait_time = format_seconds(max(summary["step_seconds"] - summary["compute_seconds"], 0))
    peak, limit = summary["peak_bytes"], summary["memory_limit"]
    memory = f"{format_bytes(peak)} of {format_bytes(limit)} per device ({peak / limit:.0%})"
    if limit > summary["device_memory"]:
        memory += f", but a device has only {format_bytes(summary['device_memory'])}"
    sent, count = format_bytes(summary["wire_bytes"]), count_collectives(summary)
    size = f"\n{summary['parameters']:,} parameters" if summary.get("parameters") else ""
    rows = [
        ("Model", f"{summary['model']} on {summary['cluster']}{size}"),
        *format_ignored_field_rows(summary),
        ("Plan", summary["notation"]),
        ("Mesh", "\n".join(mesh) or "none; pass --devices or --cluster to plan for more devices"),
        (
            "Step",
            f"{format_step_range(summary)}\n{compute} compute + {wait_time} waiting; {comm} on "
            "links",
        ),
        *format_bottleneck_rows(summary),
        ("Memory", memory),
        ("Sent", f"{sent} per device in {count} collective" + "s" * (count != 1)),
        ("Search", f"{format_seconds(summary['search_seconds'])}, gap {summary['gap']:.1%}"),
    ]
    if summary["pipeline"]:
        rows.append(("Pipeline", format_pipeline(summary)))
    if summary["loss_chunks"] > 1:
        rows.append(("Loss", f"the logits are computed in {summary['loss_chunks']} chunks"))
    if summary["recomputed_seconds"]:
        rows.append(("Recomputed", _format_recomputation(summary)))
    if padding := summary["padding"]:
        rows.append(
            ("Padded", ", ".join(f"{a} to {b}" for a, b in padding.items()) + ", internally")
        )
    if attention := summary["attention"]:
        rows.append(("Attention", format_attention(attention)))
    if experts := summary["experts"]:
        rows.append(("Experts", format_experts(experts)))
    if fallbacks := summary["fallbacks"]:
        op_counts = ", ".join(f"{name} ({count})" for name, count in fallbacks.items())
        rows.append(
            ("No rule", f"{op_counts}: replicated on every device, with an approximate cost")
        )
    return rows


def format_ignored_field_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns one row that lists the config fields that the model does not apply, or no row."""
    fields = summary.get("ignored_config_fields", {})
    lines = [f"{name}: {description}" for name, description in fields.items()]
    return [("Ignored", "\n".join(lines))] if lines else []


def format_step_range(summary: dict[str, Any]) -> str:
    low, high = map(format_seconds, summary["step_seconds_range"])
    return f"{format_seconds(summary['step_seconds'])} modelled; expect {low} to {high}"


def _format_recomputation(summary: dict[str, Any]) -> str:
    ops = [f"{r['op']} at {r['source']} ({r['count']:g} times)" for r in summary["recomputed"]]
    labels = [*ops[:3], "others"] if len(ops) > 3 else [*ops, "elementwise ops"]
    return f"{format_seconds(summary['recomputed_seconds'])} of the compute: {', '.join(labels)}"


def count_collectives(summary: dict[str, Any]) -> int:
    return round(sum(row["count"] for row in summary["collectives"]))


def render_layouts(summary: dict[str, Any], show_all: bool) -> RenderableType:
    arguments = summary["arguments"]
    shown = arguments if show_all else arguments[:_ARGUMENTS_SHOWN]
    rows = [
        (r["name"], abbreviate_type(r["type"]), r["layout"], format_bytes(r["bytes"]))
        for r in shown
    ]
    caption = _format_omitted_rows(arguments, shown, "bytes", format_bytes)
    return render_table("Layouts", ["argument", "type", "layout", ">per device"], rows, caption)


def render_plan(summary: dict[str, Any], show_all: bool) -> RenderableType:
    collectives = summary["collectives"]
    parts = [
        render_key_values(format_summary_rows(summary)),
        *render_stages(summary),
        render_layouts(summary, show_all),
    ]
    if shown := collectives if show_all else collectives[:_COLLECTIVES_SHOWN]:
        rows = [
            (
                f"{r['kind']} {'*'.join(r['axes'])}",
                abbreviate_type(r["tensor"]),
                f"{r['count']:g}",
                format_bytes(r["wire_bytes"]),
                format_seconds(r["seconds"]),
                r["source"],
            )
            for r in shown
        ]
        headings = ["collective", "tensor", ">count", ">sent", ">time", "source"]
        parts.append(
            render_table(
                "Most expensive collectives",
                headings,
                rows,
                _format_omitted_rows(collectives, shown, "seconds", format_seconds),
            )
        )
    return Group(*parts)


def render_stages(summary: dict[str, Any]) -> list[RenderableType]:
    return (
        [render_table("Stages", STAGE_HEADINGS, format_stage_rows(summary))]
        if summary["pipeline"]
        else []
    )


def abbreviate_type(name: str) -> str:
    return name.replace("float", "f").replace("int", "i")


def _format_omitted_rows(rows: list[Any], shown: list[Any], key: str, format_total: Any) -> str:
    omitted = rows[len(shown) :]
    total = format_total(sum(row[key] for row in omitted))
    return f"and {len(omitted)} more rows, {total} in total (--all lists them)" if omitted else ""


def explain(plan: Plan, everything: bool = False) -> None:
    """Prints the summary, layouts and most expensive collectives, as `shardplan plan` does.

    Args:
        plan: The plan to describe.
        everything: Whether to list every argument and collective, not only the largest.
    """
    create_console().print(render_plan({"model": "function", **summarize_plan(plan)}, everything))
