"""Inserts a clone of each recomputed node just before its first user in the backward pass."""

from dataclasses import replace

from ...graph.ir import ControlFlowKind, Graph, Node, Value
from ...graph.mutable_graph import ControlFlowOp, MutableGraph, create_node
from ...graph.patterns import Edit, apply_edits
from ...ops_info import Fusion
from .choice import Recomputation
from .residuals import Residuals


def apply_recomputation(graph: Graph, choice: Recomputation) -> Graph:
    mutable_graph = MutableGraph(graph)
    if not _Cloner(Residuals(mutable_graph, choice.boundary), choice.positions).insert_clones():
        return graph
    rewrites = graph.rewrites._replace(
        turn=choice.boundary, recomputed=choice.positions, even_bytes=choice.peak_bytes
    )
    return replace(mutable_graph.build_graph(), rewrites=rewrites)


class _Cloner:
    """A clone's operands pass through a barrier, or XLA would merge it with its original."""

    def __init__(self, residuals: Residuals, recomputed: frozenset[int]) -> None:
        self._residuals, self._def_use = residuals, residuals.def_use
        nodes = residuals.nodes
        self._recomputed = {i for i in recomputed if i in nodes and nodes[i].op.can_recompute}
        self._barrier_values = self._find_barrier_values()
        self._replacements: dict[tuple[Value, object], Value] = {}
        self._edit = Edit()

    def _resolve_views(self, value: Value) -> Value:
        while (
            self._def_use.get_fusion(definition := self._def_use.definitions[value]) is Fusion.VIEW
        ):
            value = self._residuals.nodes[definition].inputs[0]
            if value.constant is not None:
                break
        return value

    def _find_barrier_values(self) -> set[Value]:
        """A weight bypasses the barrier if possible, so that one gather serves all its users."""
        residuals, definitions = self._residuals, self._def_use.definitions
        needed, barrier_values = set(residuals.late_uses), set()
        for i in sorted(self._recomputed, reverse=True):
            node = residuals.nodes[i]
            if not needed.isdisjoint(node.outputs):
                inputs = [x for x in node.inputs if x.constant is None]
                needed.update(inputs)
                if node.op.fusion is not Fusion.VIEW:
                    activations = [x for x in inputs if x not in residuals.argument_values]
                    barrier_values.update(map(self._resolve_views, activations or inputs))
        if not barrier_values:
            return barrier_values
        barrier_values.update(needed & residuals.inlined)  # Otherwise XLA might not store them.
        return {
            x
            for x in barrier_values
            if x in definitions and definitions[x] not in self._recomputed and x.type.size > 1
        }

    def insert_clones(self) -> bool:
        def_use, late_uses = self._def_use, self._residuals.late_uses
        if not self._barrier_values:
            return False
        self._break_chains()
        for i in sorted({use for uses in late_uses.values() for use in uses}):
            if operation := def_use.ops[i]:
                operation.inputs = [
                    self._create_replacement(x, i) if i in late_uses.get(x, ()) else x
                    for x in operation.inputs
                ]
        apply_edits(self._residuals.graph, [self._edit])
        return True

    def _insert_before(self, position: int, operation: Node | ControlFlowOp) -> None:
        anchor = self._def_use.ops[position]
        assert anchor
        self._edit.before[anchor].append(operation)

    def _break_chains(self) -> None:
        def_use, stored = self._def_use, {}
        for value in self._residuals.chain_ends:
            barrier = _create_barrier(value, {})
            self._insert_before(def_use.definitions[value] + 1, barrier)
            stored[value] = barrier.outputs[0]
        self._residuals.graph.replace_uses(stored)

    def _find_insertion_point(self, value: Value, use: int) -> int:
        """Returns `use`, or its enclosing control-flow op at the depth that defines `value`."""
        def_use = self._def_use
        depth = len(def_use.enclosing[def_use.regions[def_use.definitions[value]]])
        enclosing = def_use.enclosing[def_use.regions[use]]
        return enclosing[depth] if len(enclosing) > depth else use

    def _create_replacement(self, value: Value, use: int) -> Value:
        """Depth-first search with an explicit stack, since a chain may have thousands of ops."""
        def_use, pending = self._def_use, [(value, use)]
        while pending:
            current, current_use = pending[-1]
            if self._get_replacement(current, current_use):
                pending.pop()
                continue
            definition, position = (
                def_use.definitions[current],
                self._find_insertion_point(current, current_use),
            )
            region = def_use.regions[position]
            if definition in self._recomputed:
                node = self._residuals.nodes[definition]
                inputs = [self._get_replacement(x, position) for x in node.inputs]
                if None in inputs:
                    pending += [(x, position) for x in reversed(node.inputs)]
                    continue
                operation = create_node(node.op, [x for x in inputs if x], node.source, node.pins)
                originals = node.outputs
            else:
                operation, originals = _create_barrier(current, {"checkpoint": True}), [current]
            self._insert_before(position, operation)
            self._replacements.update(
                ((x, region), y) for x, y in zip(originals, operation.outputs)
            )
        return self._get_replacement(value, use) or value

    def _get_replacement(self, value: Value, use: int) -> Value | None:
        """Returns the value that the op at `use` needs, or None if it has yet to be created."""
        def_use = self._def_use
        if value.constant is not None:
            return value
        definition, position = def_use.definitions[value], self._find_insertion_point(value, use)
        region = def_use.regions[position]
        if (
            position < self._residuals.boundary
        ):  # The boundary is inside a loop, and the value is not.
            return value
        if definition in self._recomputed or (
            value in self._barrier_values and region is def_use.regions[definition]
        ):
            return self._replacements.get((value, region))
        return value


def _create_barrier(value: Value, params: dict[str, bool]) -> ControlFlowOp:
    source = value.producer.node.source if value.producer else ""
    return ControlFlowOp(ControlFlowKind.BARRIER, [value], [Value(value.type)], [], params, source)
