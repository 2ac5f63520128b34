"""Moves the expansion of weights, by dequantization or a pinned gather, into the microbatch loop.

An expansion does not depend on the batch, so it is initially before the loop, where every layer's
result is live at once. Inside, it is repeated for each microbatch, just before its first user.
"""

import math
from dataclasses import replace

from ...graph.analysis.dequantization import find_dequantized_values, is_inexpensive
from ...graph.ir import Graph, Node, Value
from ...graph.mutable_graph import (
    ControlFlowOp,
    MutableGraph,
    create_node,
    is_microbatch_loop,
    list_operands,
)


class WeightExpansions:
    """The expanded weights that the microbatch loop of `graph` reads, on `device_count` devices."""

    def __init__(self, graph: Graph, device_count: int) -> None:
        self._graph = mutable_graph = MutableGraph(graph)
        self._device_count = device_count
        self._loop = next(filter(is_microbatch_loop, mutable_graph.body.ops))
        # The nodes that may be copied, and the shard counts of values that a pin replicates.
        self._producers: dict[Value, Node] = {}
        self._shard_counts: dict[Value, int] = {}
        for node in mutable_graph.body.ops:
            if isinstance(node, Node) and is_inexpensive(node):
                self._add_node(node)
        dequantized = find_dequantized_values(mutable_graph)
        self._expanded = {
            value
            for operation in self._loop.regions[0].ops
            for value in list_operands(operation)
            if value in self._producers and (value in dequantized or value in self._shard_counts)
        }

    def _add_node(self, node: Node) -> None:
        self._producers.update(dict.fromkeys(node.outputs, node))
        counts = [self._shard_counts[x] for x in node.inputs if x in self._shard_counts]
        if node.pins:
            counts = [
                math.prod(n or self._device_count for n in pin.shard_counts) for _, pin in node.pins
            ]
        if counts and min(counts) < self._device_count and node.outputs[0].type.rank > 1:
            self._shard_counts.update(dict.fromkeys(node.outputs, min(counts)))

    @property
    def bytes_per_device(self) -> float:
        return sum(
            x.type.nbytes / self._shard_counts.get(x, self._device_count) for x in self._expanded
        )

    def sink_into_loop(self) -> Graph:
        (body,), copies = self._loop.regions, dict[Value, Value]()
        ops: list[Node | ControlFlowOp] = []

        def copy_value(value: Value) -> Value:
            if value not in copies and (node := self._producers.get(value)):
                inputs = [copy_value(x) for x in node.inputs]
                ops.append(copy := create_node(node.op, inputs, node.source, node.pins))
                copies.update(zip(node.outputs, copy.outputs))
            return copies.get(value, value)

        for operation in body.ops:
            replacements = {
                x: copy_value(x) for x in list_operands(operation) if x in self._expanded
            }
            regions = operation.regions if isinstance(operation, ControlFlowOp) else []
            for user in (
                operation,
                *(inner for region in regions for inner, _ in region.walk_ops()),
            ):
                user.inputs = [replacements.get(x, x) for x in user.inputs]
            ops.append(operation)
        body.ops = ops
        graph = self._graph.build_graph()
        return replace(graph, rewrites=graph.rewrites._replace(sinks_weights=True))
