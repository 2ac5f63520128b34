"""Finds the values that dequantize an argument, such as an int8 weight times its scales."""

from collections.abc import Iterable

from ...ops_info import Fusion
from ..ir import Node, Value
from ..mutable_graph import ControlFlowOp, MutableGraph


def find_dequantized_values(graph: MutableGraph) -> set[Value]:
    """Quantized arguments, and what inexpensive ops compute from one and other arguments alone."""
    quantized = {x for x in graph.body.arguments if _is_quantized(x)}
    if not quantized:
        return quantized
    static = set(graph.body.arguments)  # No matmul, reduction or loop carry contributes to these.

    def propagate_flags(inputs: list[Value], outputs: Iterable[Value]) -> None:
        if all(x in static or x.constant is not None for x in inputs):
            static.update(outputs)
            if not quantized.isdisjoint(inputs):
                quantized.update(outputs)

    for operation, _ in graph.body.walk_ops():
        if isinstance(operation, ControlFlowOp) and operation.regions:
            for outer, inner in [*zip(operation.inputs, operation.regions[0].arguments)][
                operation.carry_count :
            ]:
                propagate_flags([outer], [inner])
        elif isinstance(operation, Node) and is_inexpensive(operation):
            propagate_flags(operation.inputs, operation.outputs)
    return quantized


def is_inexpensive(node: Node) -> bool:
    """Whether it is elementwise or only moves data, as a lookup in a codebook does."""
    op = node.op
    return op.can_recompute and (op.fusion in (Fusion.LOOP, Fusion.VIEW) or op.only_moves)


def _is_quantized(value: Value) -> bool:
    dtype = value.type.dtype
    return value.type.rank > 1 and dtype.itemsize == 1 and dtype.name != "bool"
