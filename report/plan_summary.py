"""A plan as JSON data, which `--json` prints and the tables are rendered from."""

from collections import defaultdict
from typing import Any

from ..layouts import DeviceMatrix, Layout
from ..ops_info import Fusion
from ..planner.pipelines.plan import PipelinePlan
from ..planner.placement import STAGE_AXIS
from ..planner.plan import Plan
from .accuracy import ERROR_RANGE
from .attention import summarize_attention
from .bottleneck import summarize_bottleneck
from .experts import summarize_experts
from .names import LAYER_INDEX, merge_names
from .parallelism import classify_axes, describe_axis, format_notation, list_weight_kernels
from .stages import summarize_pipeline


def summarize_plan(plan: Plan) -> dict[str, Any]:
    metric_names = (
        "step_seconds compute_seconds comm_seconds wire_bytes peak_bytes search_seconds gap"
    )
    metric_names += " microbatches stages recomputed_seconds"
    uses = classify_axes(plan)
    return {
        "cluster": plan.cluster.name,
        "devices": plan.cluster.devices,
        "mesh": dict(zip(plan.global_matrix.names, plan.global_matrix.sizes)),
        "notation": format_notation(plan, uses),
        "parallelism": {name: describe_axis(use) for name, use in uses.items()},
        "bottleneck": summarize_bottleneck(plan),
        "step_seconds_range": [plan.step_seconds * ratio for ratio in ERROR_RANGE],
        **{name: getattr(plan, name) for name in metric_names.split()},
        "memory_limit": min(plan.memory_limit, 2**63),
        "device_memory": min(plan.cluster.device.memory, 2**63),
        "padding": {
            str(size): padded for size, padded in plan.graph.padding.items() if padded > size
        },
        "loss_chunks": plan.graph.rewrites.loss_chunks,
        "pipeline": summarize_pipeline(plan) if isinstance(plan, PipelinePlan) else None,
        "recomputed": summarize_recomputation(plan),
        "fallbacks": plan.fallbacks,
        "attention": summarize_attention(plan),
        "experts": summarize_experts(plan),
        "arguments": summarize_arguments(plan),
        "collectives": summarize_collectives(plan),
    }


def summarize_arguments(plan: Plan) -> list[dict[str, Any]]:
    """Arguments that differ only in a layer index share a row. Weights come first."""
    weights = {matmul.argument for matmul in list_weight_kernels(plan)}
    groups, leaves = defaultdict(list), plan.arguments
    for i, (name, buffer) in enumerate(
        zip(plan.graph.argument_names, plan.schedule.program.arguments)
    ):
        layout, fraction = buffer.layout, 1
        if leaves.placements and (dim := leaves.placements[i].dim) is not None:
            layout = Layout(tuple((-1, *x) if d == dim else x for d, x in enumerate(layout.dims)))
        elif leaves.placements:  # The mean over stages, since only some hold it.
            fraction = len(leaves.placements[i].stages) / plan.stages
        key = (
            LAYER_INDEX.sub("", name),
            i in weights,
            leaves.types[i],
            layout,
            buffer.nbytes * fraction,
        )
        groups[key].append(name)
    # The stage axis is last, so that the other axes keep their indices.
    matrix = DeviceMatrix((*plan.matrix.sizes, plan.stages), (*plan.matrix.names, STAGE_AXIS))
    rows = [
        {
            "name": merge_names(names),
            "count": len(names),
            "is_weight": is_weight,
            "type": str(tensor),
            "layout": layout.to_string(matrix),
            "bytes": round(nbytes * len(names)),
        }
        for (_, is_weight, tensor, layout, nbytes), names in groups.items()
    ]
    return sorted(rows, key=lambda row: (not row["is_weight"], -row["bytes"]))


def summarize_recomputation(plan: Plan) -> list[dict[str, Any]]:
    """Returns a row per recomputed op and source line, most expensive first, without fused ops."""
    groups = defaultdict(list)
    for kernel, runs in plan.recomputed_kernels:
        if kernel.node.op.fusion is Fusion.ALONE:
            groups[kernel.node.op.name, str(kernel.source)].append((kernel.seconds * runs, runs))
    rows = [
        {"op": op, "source": source, "count": sum(counts), "seconds": sum(seconds)}
        for (op, source), group in groups.items()
        for seconds, counts in [zip(*group)]
    ]
    return sorted(rows, key=lambda row: -row["seconds"])


def summarize_collectives(plan: Plan) -> list[dict[str, Any]]:
    """Equal collectives from one source line share a row. The most expensive come first."""
    groups = defaultdict(list)
    for c in plan.collectives:
        groups[c.kind, c.axes, c.tensors, c.nbytes, str(c.source)].append(c)
    rows = [
        {
            "kind": kind,
            "axes": plan.matrix.get_axis_names(axes),
            "tensor": str(tensors[0]) if len(tensors) == 1 else f"{len(tensors)} tensors",
            "count": sum(c.runs for c in group),
            "wire_bytes": sum(c.runs * c.cost.wire_bytes for c in group),
            "seconds": sum(c.runs * c.cost.seconds for c in group),
            "source": source,
        }
        for (kind, axes, tensors, _, source), group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row["seconds"])
