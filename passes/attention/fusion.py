"""The entry point of the attention fusion pass."""

import math
from collections.abc import Iterable
from dataclasses import replace

from ...cluster import Device
from ...device_kernels.attention import work_counts as costs
from ...graph.def_use import DefUseIndex
from ...graph.ir import Graph, Node, Value
from ...graph.mutable_graph import MutableGraph
from ...graph.patterns import Edit, apply_edits
from ...ops_info.families.nn.attention_cudnn import CudnnAttention
from .constants import ConstantPatterns
from .convert_cudnn_calls import convert_cudnn_call
from .matching import AttentionMatch, find_score_matmuls
from .replacement import Replacement
from .term_builder import UnprovenError, get_matmul_dims


def fuse_attention(graph: Graph, device: Device) -> Graph:
    """Attention that stays unfused is listed in `unfused_attention`, with the reason."""
    nodes = graph.body.list_nodes()
    reasons = {
        x: _get_skip_reason(x, device) for x in find_score_matmuls(nodes, lambda value: value)
    }
    has_cudnn_call = any(isinstance(node.op, CudnnAttention) for node in nodes)
    if device.fused_attention is False or (all(reasons.values()) and not has_cudnn_call):
        return _record_unfused(graph, reasons.items())
    mutable_graph, tile_scores = MutableGraph(graph), costs.choose_tile_scores(device)
    index, patterns, reasons, matched_nodes = (
        DefUseIndex(mutable_graph),
        ConstantPatterns(),
        {},
        set(),
    )
    edits = [edit for node in index.live_nodes if (edit := convert_cudnn_call(node, tile_scores))]
    for matmuls in _group_score_matmuls(index):
        try:
            if reason := _get_skip_reason(matmuls[0], device):
                raise UnprovenError(reason)
            attention_match = AttentionMatch.from_matmuls(index, patterns, matmuls)
            if matched_nodes.isdisjoint(attention_match.nodes):
                edits.append(
                    Replacement(attention_match, bool(device.fused_attention), tile_scores).edit
                )
                matched_nodes |= attention_match.nodes
        except UnprovenError as error:
            reasons[matmuls[0]] = str(error)
    if edits:
        builders = {old: build for edit in edits for old, build in edit.builders.items()}
        aliases = {alias: builders[x] for alias, x in index.origins.items() if x in builders}
        apply_edits(mutable_graph, [*edits, Edit(builders=aliases)])
        # A kernel is not differentiable, so an outer jax.grad must plan the original function.
        graph = replace(mutable_graph.build_graph(), hides_derivative_rules=True)
    return _record_unfused(graph, reasons.items())


def _get_skip_reason(matmul: Node, device: Device) -> str | None:
    if device.fused_attention is False:
        return "the cluster turns fused_attention off"
    pairs = zip(matmul.op.inputs, get_matmul_dims(matmul.op))
    if (
        min(math.prod(x.shape[i] for i in free) for x, (_, _, free) in pairs)
        < costs.MIN_TILE_LENGTH
    ):
        return f"it has fewer than {costs.MIN_TILE_LENGTH} queries or keys, so its scores are small"
    return None


def _record_unfused(graph: Graph, unfused: Iterable[tuple[Node, str | None]]) -> Graph:
    """Skips matmuls without batch dimensions, which are usually routers or classifiers."""
    notes = [
        (x.source, reason)
        for x, reason in unfused
        if reason and x.op.params["dimension_numbers"][1][0]
    ]
    return replace(graph, unfused_attention=tuple(notes)) if notes else graph


def _group_score_matmuls(index: DefUseIndex) -> list[list[Node]]:
    """Groups each candidate score matmul with its recomputations."""

    def get_original(node: Node) -> Value:
        return index.duplicates.get(node.outputs[0], node.outputs[0])

    candidates = find_score_matmuls(index.live_nodes, index.get_origin)
    groups: dict[Value, list[Node]] = {get_original(node): [] for node in candidates}
    for node in index.live_nodes:
        if node.op.is_matmul and get_original(node) in groups:
            groups[get_original(node)].append(node)
    return [*groups.values()]
