"""Classifies the parallelism of each mesh axis in a finished plan. The search has no such kinds."""

from collections import Counter
from typing import NamedTuple

import networkx as nx

from ..graph import Value
from ..graph.manual_region import ManualRegion
from ..ops_info import Fusion
from ..ops_info.families.nn.convolutions import Convolution
from ..ops_info.families.nn.experts import RoutedExperts
from ..ops_info.families.user.custom import UserKernel
from ..planner.placement import STAGE_AXIS
from ..planner.plan import Plan
from ..schedule.program import Kernel

# Embeddings and heads often differ from the layers, and are below this fraction of the FLOPs.
_MIN_REPORTED_FRACTION = 0.1
_FULL_NAMES = {
    "FSDP": "data parallel, weights sharded (FSDP)",
    "ZeRO-1": "data parallel, optimizer state sharded (ZeRO-1)",
    "split": "splits the work",
}
_ABBREVIATIONS = {
    "data parallel": "DP",
    "tensor parallel": "TP",
    "context parallel": "CP",
    "expert parallel": "EP",
    "pipeline parallel": "PP",
    "spatial parallel": "spatial",
}
_PASS_THROUGH_OPS = "convert_element_type", "resize", "mask", "trip_slice"


class WeightKernel(NamedTuple):
    """A matmul whose input `operand` is the function's `argument`, a weight. Both are indices."""

    kernel: Kernel
    flops: float
    operand: int
    argument: int


def list_weight_kernels(plan: Plan) -> list[WeightKernel]:
    graph = plan.graph
    # In a pipeline, an argument's boundary node has an output for each task that uses it.
    boundary_nodes = [value.producer.node for value in graph.body.arguments if value.producer]
    arguments = {value: i for i, node in enumerate(boundary_nodes) for value in node.outputs}
    same_tensor = nx.DiGraph()
    same_tensor.add_nodes_from(arguments)
    for instruction, _ in plan.schedule.program.walk_instructions():
        for buffer in (*instruction.inputs, *instruction.outputs):
            value = buffer.value
            if value.producer and value not in arguments and _is_pass_through(value):
                same_tensor.add_edge(value.producer.node.inputs[0], value)
    origin = {
        x: i for root, i in arguments.items() for x in (root, *nx.descendants(same_tensor, root))
    }
    matmuls = [
        WeightKernel(kernel, kernel.node.op.flops() * runs, operand, origin[value])
        for kernel, runs in plan.schedule.iter_kernels()
        if kernel.node.op.is_matmul and not isinstance(kernel.node.op, ManualRegion | UserKernel)
        for operand, value in enumerate(kernel.node.inputs[:2])
        if value in origin
    ]
    # Trained weights are returned as state. If there are none, the right operand is the weight.
    trained = [matmul for matmul in matmuls if matmul.argument in graph.state]
    return trained or list({matmul.kernel: matmul for matmul in matmuls}.values())


def _is_pass_through(value: Value) -> bool:
    node = value.producer and value.producer.node
    is_pass_through = node and (node.op.fusion is Fusion.VIEW or node.op.name in _PASS_THROUGH_OPS)
    return bool(is_pass_through and node and node.inputs)


class AxisUse(NamedTuple):
    """An axis's parallelism for most matmul FLOPs, and the FLOP fractions of other kinds."""

    kind: str
    others: dict[str, float]


def classify_axes(plan: Plan) -> dict[str, AxisUse]:
    matmuls = list_weight_kernels(plan)
    uses = {
        plan.matrix.names[axis]: _classify_axis(plan, matmuls, axis) for axis in plan.matrix.axes
    }
    return {STAGE_AXIS: AxisUse("pipeline parallel", {})} | uses if plan.stages > 1 else uses


def describe_axis(use: AxisUse) -> str:
    """Returns text such as "tensor parallel (25% of the work is data parallel)"."""
    others = ", ".join(
        f"{fraction:.0%} of the work is {kind}" for kind, fraction in use.others.items()
    )
    return _FULL_NAMES.get(use.kind, use.kind) + f" ({others})" * bool(others)


def format_notation(plan: Plan, uses: dict[str, AxisUse]) -> str:
    """Returns text such as "FSDP 32 x TP 2, 4 microbatches", outermost axis first."""
    degrees: dict[str, int] = {}
    for name, size in zip(plan.global_matrix.names, plan.global_matrix.sizes):
        if size > 1:
            kind = _ABBREVIATIONS.get(uses[name].kind, uses[name].kind)
            degrees[kind] = degrees.get(kind, 1) * size
    layout = " x ".join(f"{kind} {degree}" for kind, degree in degrees.items()) or "one device"
    return layout + f", {plan.microbatches} microbatches" * (plan.microbatches > 1)


def _classify_axis(plan: Plan, matmuls: list[WeightKernel], axis: int) -> AxisUse:
    if not matmuls:
        used = any(
            axis in axes for k, _ in plan.schedule.iter_kernels() for axes in k.shard.strategy.axes
        )
        return AxisUse("split" if used else "replicated", {})
    flops: Counter[str] = Counter()
    gathered = set()
    stored = plan.schedule.program.arguments
    for kernel, work, operand, argument in matmuls:
        flops[_classify_kernel_axis(kernel, operand, axis)] += work  # pyright: ignore[reportArgumentType]
        if axis not in kernel.inputs[operand].layout.split_axes:
            gathered.add(argument)
    (kind, _), *rest = flops.most_common()
    total = flops.total() or 1
    others = {role: work / total for role, work in rest if work >= _MIN_REPORTED_FRACTION * total}

    def get_sharded_fraction(arguments: set[int], all_arguments: set[int]) -> float:
        split = [i for i in arguments if axis in stored[i].layout.split_axes]
        sharded_bytes, total = (
            sum(stored[i].value.type.nbytes for i in indices) for indices in (split, all_arguments)
        )
        return sharded_bytes / max(total, 1)

    weights = {matmul.argument for matmul in matmuls}
    state = set(plan.graph.state) - weights
    if kind == "data parallel" and get_sharded_fraction(gathered, weights) > 0.5:
        kind = "FSDP"
    elif kind == "data parallel" and weights & set(plan.graph.state):
        kind = "ZeRO-1" if get_sharded_fraction(state, state) > 0.5 else kind
    return AxisUse(kind, others)


def _classify_kernel_axis(kernel: Kernel, weight: int, axis: int) -> str:
    structure = kernel.node.op.structure
    factor = next((i for i, axes in enumerate(kernel.shard.strategy.axes) if axis in axes), None)
    weights, activations = structure.inputs[weight], structure.inputs[1 - weight]
    if factor is None:
        return "replicated"
    if isinstance(kernel.node.op.original, RoutedExperts):
        _, experts, hidden = kernel.shard.strategy.axes
        return f"{'expert' if axis in experts else 'tensor' if axis in hidden else 'data'} parallel"
    if factor in weights:
        is_stacked = factor in activations and factor in structure.outputs[0]
        return "expert parallel" if is_stacked else "tensor parallel"
    if factor == next(dim for dim in activations if dim not in weights):
        return "data parallel"
    return "spatial parallel" if isinstance(kernel.node.op, Convolution) else "context parallel"
