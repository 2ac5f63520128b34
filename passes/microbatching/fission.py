"""Loop fission: moves the ops of a scan that need a sum over the full batch into a second scan.

In the backward pass of a scan over layers, the derivative of a weight's cast, mask or norm is not
a linear op on the weight's gradient. It can still run after the microbatch loop, on the totals.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ...graph.ir import ControlFlowKind, Node, Value
from ...graph.mutable_graph import (
    ControlFlowOp,
    MutableGraph,
    Region,
    copy_ops,
    has_effects,
    list_inner_values,
    list_operands,
)
from ...layouts import Layout


class Fission(NamedTuple):
    """`deferred` are ops in the body of `scan`. `labelled` values depend on the batch."""

    scan: ControlFlowOp
    deferred: list[Node | ControlFlowOp]
    labelled: frozenset[Value]


def find_fission(
    scan: ControlFlowOp, rejected: Collection[Node | ControlFlowOp], layouts: Mapping[Value, Layout]
) -> Fission | None:
    """Defers the `rejected` ops and their users, unless they use batch rows or define the carry."""
    (body,), deferred, defined = scan.regions, [], set[Value]()
    for operation in body.ops:
        if operation in rejected or not defined.isdisjoint(list_operands(operation)):
            deferred.append(operation)
            defined.update(operation.outputs, list_inner_values(operation))
    operands = [x for operation in deferred for x in list_operands(operation) if x not in defined]
    if (
        not deferred
        or not defined.isdisjoint(body.results[: scan.carry_count])
        or any(x in layouts and not layouts[x].partial for x in operands)
        or any(map(has_effects, deferred))
    ):
        return None
    return Fission(scan, deferred, frozenset(layouts))


def apply_fission(graph: MutableGraph, fission: Fission) -> None:
    """`fission.scan` is an op of `graph.body`. The second scan uses values of the first's body."""
    scan, (body,) = fission.scan, fission.scan.regions
    body.ops = [operation for operation in body.ops if operation not in fission.deferred]
    defined = {y for operation in fission.deferred for y in operation.outputs}
    copies: dict[Value, Value] = {}
    ops = copy_ops([*_find_recomputed_nodes(graph, fission), *fission.deferred], copies)
    pairs = list(zip(body.results, scan.outputs))
    moved = [(copies[inner], outer) for inner, outer in pairs if inner in defined]
    body.results = [inner for inner, _ in pairs if inner not in defined]
    scan.outputs = [outer for inner, outer in pairs if inner not in defined]
    region = Region([], ops, [inner for inner, _ in moved])
    second = ControlFlowOp(
        ControlFlowKind.SCAN, [], [outer for _, outer in moved], [region], scan.params, scan.source
    )
    graph.body.ops.insert(graph.body.ops.index(scan) + 1, second)
    graph.replace_uses({value: copies[value] for value in defined})


def _find_recomputed_nodes(graph: MutableGraph, fission: Fission) -> list[Node]:
    """Returns the nodes in scans that compute the deferred ops' batch-independent operands.

    The microbatch loop would otherwise return a copy of each operand for every microbatch.
    """
    scans = [
        s for s in graph.body.ops if isinstance(s, ControlFlowOp) and s.kind is ControlFlowKind.SCAN
    ]
    needed = {
        x for operation in fission.deferred for x in list_operands(operation)
    } - fission.labelled
    nodes: list[Node] = []
    for operation in reversed([operation for scan in scans for operation in scan.regions[0].ops]):
        if (
            isinstance(operation, Node)
            and operation.op.can_recompute
            and not needed.isdisjoint(operation.outputs)
        ):
            nodes.append(operation)
            needed.update(x for x in operation.inputs if x not in fission.labelled)
    return nodes[::-1]
