"""Finds the forward/backward boundary, and the values that are live across it."""

import bisect

import numpy as np

from ...graph.analysis.dequantization import find_dequantized_values
from ...graph.def_use import DefUseIndex
from ...graph.ir import Node, Value
from ...graph.mutable_graph import ControlFlowOp, MutableGraph, is_heavy
from ...ops_info import Fusion

_FUSING_KINDS = Fusion.LOOP, Fusion.REDUCE
# A fused chain keeps at most this many matmul results live. Fewer would add memory traffic.
_MAX_CHAINED_MATMULS = 4


class Residuals:
    """No op is marked as backward: `boundary` is where the most bytes are live for later matmuls.

    `late_uses` maps each value defined before the boundary to its uses after it.
    """

    def __init__(self, graph: MutableGraph, boundary: int | None = None) -> None:
        self.graph, self.def_use = graph, DefUseIndex(graph)
        ops = self.def_use.ops
        self.nodes = {
            i: operation for i, operation in enumerate(ops) if isinstance(operation, Node)
        }
        self.matmuls = [i for i, node in self.nodes.items() if node.op.is_matmul]
        self.argument_values = self._find_argument_values()
        self.dequantized = find_dequantized_values(graph)
        self.weights = self.argument_values | self.dequantized
        self.boundary = self._find_boundary() if boundary is None else boundary
        self.late_uses: dict[Value, list[int]] = {}
        self.early_uses: dict[Value, list[int]] = {}
        # The ops that the forward pass needs. JAX also puts derivative ops before the boundary.
        self.forward: set[int] = set()
        self.inlined: set[Value] = set()  # Values that stay inside a fusion unless they are saved.
        self._partition_uses()
        self.chain_ends = self._find_chain_ends()
        self.inlined.difference_update(self.chain_ends)

    def _find_argument_values(self) -> set[Value]:
        """Arguments, a scan's slices of them, and their casts."""
        values = set(self.graph.body.arguments)
        for operation in self.def_use.ops:
            if isinstance(operation, ControlFlowOp) and operation.regions:
                pairs = [*zip(operation.inputs, operation.regions[0].arguments)][
                    operation.carry_count :
                ]
                values.update(inner for outer, inner in pairs if outer in values)
            elif isinstance(operation, Node) and operation.op.fusion in (Fusion.LOOP, Fusion.VIEW):
                operands = [x for x in operation.inputs if x.constant is None]
                if len(operands) == 1 and operands[0] in values:
                    values.update(operation.outputs)
        return values

    def _find_boundary(self) -> int:
        """Gradients do not count, since no matmul uses them and they are never recomputed."""
        def_use, last_use = self.def_use, {}
        for i in reversed(range(len(def_use.ops))):
            operation = def_use.ops[i]
            if operation is None:
                region = def_use.regions[i]
                is_needed, inputs = bool(def_use.enclosing[region]), region.results
                is_needed &= i + 1 == len(def_use.ops) or def_use.regions[i + 1] is not region
            else:
                is_needed = (
                    is_heavy(operation)
                    or not self.matmuls
                    or any(y in last_use for y in operation.outputs)
                )
                inputs = operation.inputs
            for value in inputs if is_needed else ():
                last_use.setdefault(value, i)
        deltas = [0.0] * (len(def_use.ops) + 1)
        for value, use in last_use.items():
            if value in def_use.definitions and value not in self.weights:
                lifetime = def_use.compute_lifetime(def_use.definitions[value], use)
                if (
                    lifetime.defined < lifetime.used
                    and def_use.get_fusion(lifetime.start) is not Fusion.VIEW
                ):
                    deltas[lifetime.defined + 1] += value.type.nbytes * lifetime.copy_count
                    deltas[lifetime.used + 1] -= value.type.nbytes * lifetime.copy_count
        return int(np.cumsum(deltas).argmax())

    def _partition_uses(self) -> None:
        def_use, boundary = self.def_use, self.boundary
        fusing_ops: set[int] = set()  # Ops that compute their fusible operands themselves.
        for i in reversed(range(len(def_use.ops))):
            operation, fusion = def_use.ops[i], def_use.get_fusion(i)
            region = def_use.regions[i]
            for value in operation.outputs if operation else region.arguments:
                if def_use.definitions[value] != i:
                    break
                uses = def_use.uses[value]
                late = [
                    r
                    for r in uses
                    if i < boundary <= r and def_use.compute_lifetime(i, r).used >= boundary
                ]
                early = [r for r in uses if (r in self.forward or i >= boundary) and r not in late]
                if late:
                    self.late_uses[value] = late
                self.early_uses[value] = early
                if early:
                    self.forward.add(i)
                if isinstance(operation, Node) and fusing_ops.issuperset(early):
                    if fusion is Fusion.VIEW:
                        fusing_ops.add(i)
                    elif fusion is Fusion.LOOP and (
                        len(set(early)) < 2 or _is_duplicated_by_fusion(operation)
                    ):
                        self.inlined.add(value)
            if fusion in _FUSING_KINDS:
                fusing_ops.add(i)
            if fusion is Fusion.ALONE or i >= boundary:
                self.forward.add(i)

    def _find_chain_ends(self) -> list[Value]:
        """Returns where to break long backward elementwise chains, such as a tied weight's sum.

        XLA would fuse the entire chain, and keep every operand live until the last is defined.
        """
        def_use, ends = self.def_use, []
        starts: dict[Value, int] = {}
        for i, node in self.nodes.items():
            if i < self.boundary or node.op.fusion not in (Fusion.LOOP, Fusion.VIEW):
                continue
            start = min([starts.get(x, i) for x in node.inputs], default=i)
            for value in node.outputs:
                last_use = max(def_use.uses[value], default=i)
                if value.type.size <= 1 or self._is_kernel_operand(value):
                    continue
                is_long = self.count_matmuls_between(start, i) >= _MAX_CHAINED_MATMULS
                if is_long and def_use.ops[last_use] and self.count_matmuls_between(i, last_use):
                    ends.append(value)
                else:
                    starts[value] = start
        return ends

    def _is_kernel_operand(self, value: Value) -> bool:
        """Whether `value` is stored anyway, for a kernel that uses it or a view or cast of it."""
        for use in self.def_use.uses[value]:
            fusion, node = self.def_use.get_fusion(use), self.nodes.get(use)
            is_cast = node and fusion in (Fusion.LOOP, Fusion.VIEW) and len(node.inputs) == 1
            if fusion is Fusion.ALONE or (
                node and is_cast and self._is_kernel_operand(node.outputs[0])
            ):
                return True
        return False

    def count_matmuls_between(self, start: int, end: int) -> int:
        return bisect.bisect_left(self.matmuls, end) - bisect.bisect_right(self.matmuls, start)


def _is_duplicated_by_fusion(node: Node) -> bool:
    """Whether XLA duplicates `node` into each user's fusion instead of storing its result."""
    size = node.outputs[0].type.size
    return node.op.is_cheap and sum(2 * x.type.size > size for x in set(node.inputs)) <= 1
