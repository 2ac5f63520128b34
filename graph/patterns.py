"""Matches nodes by their op, and splices replacements into a graph.

`rewrite_nodes` serves peephole passes; docs/architecture.md has an example.
A pass that replaces whole subgraphs fills one `Edit` per match, and then calls `apply_edits`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from .ir import Graph, Node, Value
from .mutable_graph import ControlFlowOp, MutableGraph
from .verifier import require_invariant

OpList = list[Node | ControlFlowOp]


@dataclass(eq=False, kw_only=True)
class Edit:
    """Pending changes to a mutable graph. Ops that lose all their users need not be `removed`."""

    # New ops, by the existing op that they precede.
    before: dict[Node | ControlFlowOp, OpList] = field(default_factory=lambda: defaultdict(list))
    removed: set[Node | ControlFlowOp] = field(default_factory=set)
    replacements: dict[Value, Value] = field(default_factory=dict)
    # Replacements that are built anew before each user, by appending ops to the argument.
    builders: dict[Value, Callable[[OpList], Value]] = field(default_factory=dict)

    def resolve_value(self, value: Value) -> Value:
        while value in self.replacements:
            value = self.replacements[value]
        return value


def apply_edits(mutable_graph: MutableGraph, edits: Iterable[Edit]) -> Edit:
    """Applies `edits` at once, as one may use a value that another replaces. Returns the union."""
    union = Edit()
    for edit in edits:
        for anchor, new_ops in edit.before.items():
            union.before[anchor] += new_ops
        union.removed |= edit.removed
        union.replacements |= edit.replacements
        union.builders |= edit.builders

    def replace_values(values: list[Value], ops: OpList) -> list[Value]:
        resolved = map(union.resolve_value, values)
        return [union.builders[x](ops) if x in union.builders else x for x in resolved]

    for region in mutable_graph.body.walk_regions():
        ops: OpList = []
        for operation in (x for old in region.ops for x in (*union.before.get(old, ()), old)):
            if operation not in union.removed:
                operation.inputs = replace_values(operation.inputs, ops)
                ops.append(operation)
        region.results = replace_values(region.results, ops)
        region.ops = ops
    return union


def match_producer(value: Value, op_name: str) -> Node | None:
    """The node that defines `value`, if its op is named `op_name` and it has no pins."""
    node = value.producer and value.producer.node
    return node if node and node.op.name == op_name and not node.pins else None


def rewrite_nodes(
    graph: Graph, op_name: str, rewrite: Callable[[Node, OpList], Value | None]
) -> Graph:
    """Calls `rewrite(node, ops)` for each single-result node named `op_name` that has no pins.

    `rewrite` appends new ops to `ops` and returns the node's replacement, or None to keep it.
    """
    mutable_graph, edit = MutableGraph(graph), Edit()
    for node in mutable_graph.body.list_nodes():
        is_match = len(node.outputs) == 1 and match_producer(node.outputs[0], op_name)
        if is_match and (new := rewrite(node, edit.before[node])):
            (old,) = node.outputs
            require_invariant(
                new.type == old.type, node.source, f"{new.type} cannot replace {old.type}"
            )
            edit.replacements[old] = new
            edit.removed.add(node)
    if not edit.replacements:
        return graph
    apply_edits(mutable_graph, [edit])
    return mutable_graph.build_graph()
