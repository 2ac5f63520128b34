"""Reports how each MoE layer's experts are sharded, and the routing that its time assumes."""

from typing import Any

from ..ops_info.families.math.ragged import RaggedDot
from ..ops_info.families.nn.experts import RoutedExperts
from ..planner.plan import Plan

_ROUTING_ASSUMPTION = (
    "Times assume uniformly random routing. Skewed routing takes longer, but needs no more memory "
    "and drops no tokens"
)


def summarize_experts(plan: Plan) -> list[dict[str, Any]]:
    """Returns a row per source line and sharding. `reason` says why the sort was not replaced."""
    rows = []
    for kernel, _ in plan.schedule.iter_kernels():
        if isinstance(op := kernel.node.op.original, RoutedExperts):
            _, sizes, group = op.get_local_config(kernel.shard)
            row = {
                "experts": op.expert_count,
                "per_device": sizes.experts,
                "all_to_all": list(plan.matrix.get_axis_names(group.axes)),
                "mean_rows": sizes.mean,
                "reason": None,
            }
        elif isinstance(op, RaggedDot):
            row = {"experts": op.inputs[2].shape[-1], "reason": op.params.get("unrouted")}
        else:
            continue
        if (row := {"source": str(kernel.node.source), "routing": "even", **row}) not in rows:
            rows.append(row)
    return rows


def format_experts(rows: list[dict[str, Any]]) -> str:
    def format_row(row: dict[str, Any]) -> str:
        if "per_device" not in row:
            return f"{row['source']}: sorted as written ({row['reason']})"
        axes = "*".join(row["all_to_all"])
        placement = f"{row['per_device']} of {row['experts']} on a device"
        sent = f", sent by all-to-all over {axes}" * bool(axes)
        return f"{row['source']}: {placement}, with {round(row['mean_rows'], 1):,g} rows each{sent}"

    return "\n".join([*dict.fromkeys(map(format_row, rows)), _ROUTING_ASSUMPTION])
