"""Breaks a plan's peak memory down by the origin of the live buffers."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from ..cluster import format_bytes
from ..graph import ControlFlowKind, ControlFlowNode, Value
from ..ops_info.structural import BlockArgument
from ..schedule.program import Buffer
from .plan import Plan

_MAX_GROUPS = 8


class MemoryUsage(NamedTuple):
    label: str
    nbytes: int


def list_peak_usage(plan: Plan, other_function_bytes: int = 0) -> list[MemoryUsage]:
    """Largest first, then the remainder. The total is `plan.peak_bytes + other_function_bytes`."""
    origins = _OriginTracer(plan)
    groups: dict[str, list[Buffer]] = defaultdict(list)
    for buffer in plan.peak.buffers:
        groups[origins.describe_value(buffer.value)].append(buffer)
    ranked = sorted(groups, key=lambda origin: -_count_bytes(groups[origin]))
    usage = [
        MemoryUsage(f"{origin}: {_describe_buffers(groups[origin], plan)}", nbytes)
        for origin in ranked[:_MAX_GROUPS]
        if (nbytes := _count_bytes(groups[origin]))
    ]
    if (scratch_bytes := plan.peak_bytes - _count_bytes(plan.peak.buffers)) > 0:
        usage.append(MemoryUsage("scratch memory of the running kernel", scratch_bytes))
    if other_function_bytes:
        usage.append(MemoryUsage("arguments of the other functions", other_function_bytes))
    usage.sort(key=lambda item: -item.nbytes)
    remainder = [buffer for origin in ranked[_MAX_GROUPS:] for buffer in groups[origin]]
    if nbytes := _count_bytes(remainder):
        usage.append(MemoryUsage(f"all other tensors ({len(remainder):,})", nbytes))
    return usage


def _count_bytes(buffers: list[Buffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers)


def _describe_buffers(buffers: list[Buffer], plan: Plan) -> str:
    """Names the type and layout that take the most bytes."""
    counts = Counter((b.value.type, b.layout, b.nbytes) for b in buffers)
    (tensor, layout, nbytes), count = max(counts.items(), key=lambda item: item[0][2] * item[1])
    text = f"{tensor} as {layout.to_string(plan.matrix)}"
    if count > 1:
        text = f"{count:,} x {text}, {format_bytes(nbytes)} each"
    return text + (f", and {len(buffers) - count:,} more" if len(buffers) > count else "")


class _OriginTracer:
    """Traces a value through block arguments to its definition."""

    def __init__(self, plan: Plan) -> None:
        graph = plan.graph
        pairs = [*zip(graph.body.arguments, graph.argument_names)]
        # Arguments are grouped by top-level container, unless it has a single leaf.
        containers = Counter(_get_container(name) for _, name in pairs)
        self._argument_names = {
            value: name if containers[_get_container(name)] == 1 else _get_container(name)
            for value, name in pairs
        }
        self._stacks = {
            value
            for block, _ in graph.body.walk_blocks()
            for step in block.ops
            if isinstance(step, ControlFlowNode) and step.kind is ControlFlowKind.SCAN
            for value in step.outputs[step.params["carried"] :]
        }

    def describe_value(self, value: Value) -> str:
        is_stacked, visited = False, set[Value]()
        while value.producer and value not in self._argument_names and value not in visited:
            visited.add(value)
            is_stacked |= value in self._stacks
            node = value.producer.node
            if not isinstance(node.op, BlockArgument) or not node.inputs:
                break
            value = node.inputs[-1]
        if not value.producer:
            return "constants"
        if value in self._argument_names and not is_stacked:
            return f"argument {self._argument_names[value]}"
        kind = "stacked over a loop's iterations" if is_stacked else "computed"
        return f"{kind} at {value.producer.node.source}"


def _get_container(name: str) -> str:
    return re.split(r"[\[.]", name, maxsplit=1)[0]
