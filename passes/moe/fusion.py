"""The entry point of the MoE fusion pass."""

import functools
from dataclasses import replace

from ...graph.def_use import DefUseIndex
from ...graph.ir import Graph
from ...graph.mutable_graph import MutableGraph
from ...graph.patterns import apply_edits
from ...ops_info import OpInfo
from ...ops_info.families.math.ragged import RaggedDot
from .stages import Stages
from .unsorting import Unsorter


def fuse_experts(graph: Graph, devices: int) -> Graph:
    """A ragged matmul that stays unfused has the reason in its parameter `unrouted`."""
    if not any(isinstance(node.op, RaggedDot) for node in graph.body.list_nodes()):
        return graph
    mutable_graph = MutableGraph(graph)
    unsorter = Unsorter(DefUseIndex(mutable_graph))
    reasons, routings = unsorter.reasons, [x for x in unsorter.routings if not x.unsupported_reason]
    for routing in unsorter.routings:
        reasons.update(
            (node, routing.unsupported_reason)
            for node in routing.matmuls
            if routing.unsupported_reason
        )
    for node, reason in reasons.items():
        node.op = _record_reason(node.op, reason)
    if routings:
        edit = apply_edits(mutable_graph, routings)
        for routing in routings:
            routing.keys = edit.resolve_value(routing.keys)
        index, inner = (
            DefUseIndex(mutable_graph),
            {x for routing in routings for x in routing.expert_values},
        )
        apply_edits(
            mutable_graph, [Stages(index, routing, inner, devices > 1) for routing in routings]
        )
    # A tile loop is not differentiable, so an outer jax.grad must plan the original function.
    return replace(mutable_graph.build_graph(), hides_derivative_rules=True)


@functools.lru_cache(maxsize=1024)
def _record_reason(op: OpInfo, reason: str) -> OpInfo:
    return replace(op, params={**op.params, "unrouted": reason})
