"""Unrolls a forward scan together with the backward scan that uses its residuals.

A scan copies each residual into a stack and out again, and treats all iterations alike. Unrolling
removes the copies, overlaps collectives across layers, and lets layers save different residuals.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import networkx as nx
import numpy as np

from ..graph.def_use import DefUseIndex
from ..graph.ir import ControlFlowKind, Value
from ..graph.mutable_graph import ControlFlowOp, MutableGraph, copy_ops, create_node, list_op_nodes
from ..graph.patterns import Edit, apply_edits
from ..layouts import TensorType
from ..ops_info.families.movement.unrolled_scan import build_iteration_slice, build_iteration_stack

# XLA takes about a minute to compile this many ops for a GPU.
MAX_UNROLLED_NODES = 60_000


class LinkedScans(NamedTuple):
    """Scans of one region. Per iteration they stack `stacked_bytes` and compute `flops`."""

    scans: list[ControlFlowOp]
    stacked_bytes: int
    flops: float


def unroll_linked_scans(
    graph: MutableGraph, should_unroll: Callable[[int, LinkedScans], bool]
) -> tuple[int, ...]:
    """Unrolls each group for which `should_unroll(index, group)` holds. Returns the indices."""
    node_budget, indices = MAX_UNROLLED_NODES, []
    for index, linked in enumerate(find_linked_scans(graph)):
        count = sum(1 for scan in linked.scans for _ in scan.regions[0].walk_ops())
        count *= linked.scans[0].params["length"]
        if 0 < count <= node_budget and should_unroll(index, linked):
            unroll_scans(graph, linked.scans)
            node_budget -= count
            indices.append(index)
    return tuple(indices)


def find_linked_scans(graph: MutableGraph) -> list[LinkedScans]:
    """Only innermost scans: outer scans have few iterations and little to gain."""
    index = DefUseIndex(graph)
    control_ops = ((i, index.ops[i]) for i in index.ends)
    scans = {
        i: x
        for i, x in control_ops
        if isinstance(x, ControlFlowOp) and x.kind is ControlFlowKind.SCAN
    }
    links, stacked = nx.Graph(), defaultdict(set)
    for value, position in index.definitions.items():
        enclosing = index.enclosing[index.regions[position]]
        if enclosing and (producer := enclosing[-1]) in scans:
            for use in (x for x in index.uses[value] if x > index.ends[producer]):
                for user in index.enclosing[index.regions[use]]:
                    if user in scans and user > producer:
                        links.add_edge(producer, user)
                        stacked[producer].add(value)
    groups = []
    for positions in sorted(map(sorted, nx.connected_components(links))):
        has_inner_scan = any(i < j <= index.ends[i] for i in positions for j in scans)
        if len({index.regions[i] for i in positions}) == 1 and not has_inner_scan:
            group = [scans[i] for i in positions]
            nbytes = sum(x.type.nbytes for i in positions for x in stacked[i])
            ops = (node.op for scan in group for node in list_op_nodes(scan) if node.op.is_matmul)
            groups.append(LinkedScans(group, nbytes, sum(op.flops() for op in ops)))
    return groups


@functools.cache
def get_iteration_index(iteration: int) -> Value:
    return Value(TensorType((), np.dtype(np.int32)), constant=np.int32(iteration))


def unroll_scans(graph: MutableGraph, scans: list[ControlFlowOp]) -> None:
    """`scans` must have equal lengths, and be in one region."""
    length = scans[0].params["length"]
    copies: list[dict[Value, Value]] = [{} for _ in range(length)]  # One table for all the scans.
    edit = Edit(removed={*scans})
    for scan in scans:
        (body,), count = scan.regions, scan.carry_count
        ops, carry = edit.before[scan], scan.inputs[:count]
        for iteration in reversed(range(length)) if scan.params["reverse"] else range(length):
            slices = [
                create_node(
                    build_iteration_slice(x.type), [x, get_iteration_index(iteration)], scan.source
                )
                for x in scan.inputs[count:]
            ]
            copies[iteration].update(
                zip(body.arguments, [*carry, *(node.outputs[0] for node in slices)])
            )
            ops += [*slices, *copy_ops(body.ops, copies[iteration])]
            carry = [copies[iteration].get(y, y) for y in body.results[:count]]
        edit.replacements.update(zip(scan.outputs, carry))
        for inner, outer in [*zip(body.results, scan.outputs)][count:]:
            iteration_results = [table.get(inner, inner) for table in copies]
            ops.append(
                create_node(build_iteration_stack(outer.type), iteration_results, scan.source)
            )
            edit.replacements[outer] = ops[-1].outputs[0]
    apply_edits(graph, [edit])
