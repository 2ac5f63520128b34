"""Flattens a step into three op lists: before its microbatch loop, the loop body, and after it."""

import functools
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ...cluster import Cluster
from ...cost_model import CostModel
from ...graph.analysis.fusion import FusionAnalysis
from ...graph.ir import ControlFlowKind, ControlFlowNode, Graph, Node, Value
from ...graph.mutable_graph import (
    ControlFlowOp,
    MutableGraph,
    create_node,
    is_microbatch_loop,
    list_inner_values,
    list_op_nodes,
    list_operands,
)
from ...layouts import TensorType
from ...ops_info import OpInfo
from ...ops_info.families.math.matmul import DotGeneral
from ...ops_info.kernel_costs import estimate_op_seconds
from ...ops_info.microbatch import ITERATION_INDEX, Accumulate, fuse_accumulation
from ...ops_info.structural import Identity
from ..traced_calls import emit_call
from ..unrolling import MAX_UNROLLED_NODES, unroll_scans

Operation = Node | ControlFlowOp


def list_external_inputs(operation: Operation) -> list[Value]:
    """Returns the non-constant operands that are defined outside `operation`."""
    if isinstance(operation, Node):
        return [x for x in operation.inputs if x.constant is None]
    internal = set(list_inner_values(operation))
    return [
        x
        for x in dict.fromkeys(list_operands(operation))
        if x not in internal and x.constant is None
    ]


def create_identity_node(value: Value, source: object = "") -> Node:
    """The result may be on another stage and in another layout than `value`."""
    return create_node(_get_identity_op(value.type), [value], source)


@functools.lru_cache(maxsize=4096)
def _get_identity_op(tensor: TensorType) -> OpInfo:
    return Identity([tensor], [tensor], lambda x: x, name="copy")


def unroll_layers(graph: Graph) -> Graph:
    """Unrolls scans over stacked matrices and their backward scans: stages split between ops."""
    if not any(
        isinstance(s, ControlFlowNode) and s.kind is ControlFlowKind.SCAN for s in graph.body.ops
    ):
        return graph
    mutable_graph, by_length, node_budget = (
        MutableGraph(graph),
        defaultdict(list),
        MAX_UNROLLED_NODES,
    )
    for operation in mutable_graph.body.ops:
        if (
            isinstance(operation, ControlFlowOp)
            and operation.kind is ControlFlowKind.SCAN
            and operation.params["length"]
        ):
            by_length[operation.params["length"]].append(operation)
    for length, scans in by_length.items():
        nodes = [node for scan in scans for node in list_op_nodes(scan)]
        has_stacks = any(x.type.rank > 2 for scan in scans for x in scan.inputs[scan.carry_count :])
        if has_stacks and any(n.op.is_matmul for n in nodes) and len(nodes) * length <= node_budget:
            unroll_scans(mutable_graph, scans)
            node_budget -= len(nodes) * length
    return mutable_graph.build_graph() if node_budget < MAX_UNROLLED_NODES else graph


class Accumulator(NamedTuple):
    """A sum or a stack over iterations: its initial value, body input, body result and output."""

    start: Value
    argument: Value
    updated: Value
    final: Value
    is_sum: bool


class FlattenedLoop:
    """Each iteration slices its inputs by `iteration_index`, so only `accumulators` are carried.

    `seconds` has the estimated single-device time of each op of `body`. Instances are read-only.
    """

    def __init__(self, graph: Graph, cluster: Cluster) -> None:
        self.graph, self.iteration_count = graph, graph.rewrites.microbatches
        self.mutable_graph = mutable_graph = MutableGraph(graph, links_scans=False)
        ops = mutable_graph.body.ops
        (loop_index,) = (i for i, operation in enumerate(ops) if is_microbatch_loop(operation))
        loop, control = ops[loop_index], graph.body.ops[loop_index]
        assert isinstance(loop, ControlFlowOp) and isinstance(control, ControlFlowNode)
        (region,), count = loop.regions, loop.carry_count
        seconds = _estimate_seconds(graph, control.blocks[0].ops, CostModel(cluster))
        self.seconds = dict(zip(region.ops, seconds))
        self.before, self.after = ops[:loop_index], ops[loop_index + 1 :]
        self.iteration_index = Value(ITERATION_INDEX)
        self.body: list[Operation] = []
        slices = {
            inner: emit_call(self.body, _get_slice, [outer, self.iteration_index], loop.source)
            for outer, inner in [*zip(loop.inputs, region.arguments)][count:]
        }
        mutable_graph.replace_uses(slices)
        self.body += [part for operation in region.ops for part in _split_barrier(operation)]
        carry = zip(loop.inputs[:count], region.arguments, region.results, loop.outputs)
        self.accumulators = [Accumulator(*values, is_sum=True) for values in carry]
        if cluster.device.fused_attention:  # A device with cuDNN also has cuBLAS.
            self._fuse_sums()
        for inner, outer in [*zip(region.results, loop.outputs)][count:]:
            start, argument = (
                emit_call(self.before, jnp.zeros, [], loop.source, *outer.type),
                Value(outer.type),
            )
            updated = emit_call(
                self.body, _set_slice, [argument, inner, self.iteration_index], loop.source
            )
            self.accumulators.append(Accumulator(start, argument, updated, outer, is_sum=False))
        mutable_graph.body.ops = [*self.before, *self.body, *self.after]
        self.inputs = {
            operation: list_external_inputs(operation) for operation in mutable_graph.body.ops
        }

    def _fuse_sums(self) -> None:
        """A matmul can be fused with the accumulation only if it returns the accumulator's type."""
        use_counts = Counter(x for operation in self.body for x in list_operands(operation))
        for add in (
            accumulator.updated.producer.node
            for accumulator in self.accumulators
            if accumulator.updated.producer
        ):
            term = add.inputs[-1]
            if isinstance(add.op, Accumulate) and term.producer and use_counts[term] == 1:
                matmul = term.producer.node
                if isinstance(matmul.op, DotGeneral) and (
                    fused_ops := fuse_accumulation(matmul.op, add.op)
                ):
                    matmul.op, add.op = fused_ops
                    term.type, self.seconds[add] = matmul.op.outputs[0], 0


def _split_barrier(operation: Operation) -> list[Operation]:
    """A checkpoint's barrier would keep a whole layer on one stage."""
    if isinstance(operation, Node) or not operation.params.get("checkpoint"):
        return [operation]
    return [
        replace(operation, inputs=[x], outputs=[y])
        for x, y in zip(operation.inputs, operation.outputs)
    ]


def _get_slice(stack: Any, iteration: Any) -> Any:
    return lax.dynamic_index_in_dim(stack, iteration, keepdims=False, allow_negative_indices=False)


def _set_slice(stack: Any, part: Any, iteration: Any) -> Any:
    return lax.dynamic_update_index_in_dim(stack, part, iteration, 0, allow_negative_indices=False)


def _estimate_seconds(
    graph: Graph, ops: list[Node | ControlFlowNode], cost_model: CostModel
) -> list[float]:
    passes, device = FusionAnalysis(graph).passes, cost_model.cluster.device
    estimate_op = functools.cache(lambda op, counts: estimate_op_seconds(op, cost_model, counts))

    def estimate_operation(operation: Node | ControlFlowNode) -> float:
        if isinstance(operation, Node):
            return (
                estimate_op(operation.op, passes[operation].get_counts(device))
                if operation in passes
                else 0
            )
        return sum(
            b.iteration_count * sum(map(estimate_operation, b.ops)) for b in operation.blocks
        )

    return list(map(estimate_operation, ops))
