"""Removes checkpoints and hoists loop invariants, so that the search decides what is saved."""

from collections.abc import Mapping

from .._support.lazy import jnp
from ..graph.ir import ControlFlowKind, Node, Value
from ..graph.mutable_graph import ControlFlowOp, MutableGraph, Region
from ..graph.sources import is_in_checkpoint
from ..ops_info import Fusion


def find_unmergeable_values(graph: MutableGraph, duplicates: Mapping[Value, Value]) -> set[Value]:
    """The keys of `duplicates` that no checkpoint recomputes, and whose original is elsewhere.

    Merging one would stack its original over a scan's iterations, or keep it live across a loop.
    """
    ops = [
        (operation, region)
        for operation, region in graph.body.walk_ops()
        if isinstance(operation, Node)
    ]
    regions = {value: region for node, region in ops for value in node.outputs}
    return {
        value
        for node, region in ops
        if not is_in_checkpoint(node.source)
        for value in node.outputs
        if value in duplicates and regions.get(duplicates[value]) is not region
    }


def undo_checkpoints(graph: MutableGraph, duplicates: Mapping[Value, Value]) -> bool:
    """Replaces each key of `duplicates` by its original. Returns whether `draft` changed."""
    replacements = dict(duplicates)
    for operation, _ in graph.body.walk_ops():
        if isinstance(operation, Node) and _is_redundant_rounding(operation):
            replacements[operation.outputs[0]] = replacements.get(
                operation.inputs[0], operation.inputs[0]
            )
    graph.replace_uses({old: replacements.get(new, new) for old, new in replacements.items()})
    return bool(replacements)


def _is_redundant_rounding(node: Node) -> bool:
    """JAX rounds a checkpoint's residual to its own dtype, which is a no-op on a matmul result."""
    if node.op.name != "reduce_precision":
        return False
    (value,), params = node.inputs, node.op.params
    info = jnp.finfo(value.type.dtype)
    while value.producer and value.producer.node.op.fusion is Fusion.VIEW:
        value = value.producer.node.inputs[0]
    is_stored = bool(value.producer and value.producer.node.op.is_matmul)
    return is_stored and (params["exponent_bits"], params["mantissa_bits"]) == (
        info.nexp,
        info.nmant,
    )


def hoist_invariants(graph: MutableGraph) -> bool:
    """Hoists ops that shrink a scan's constants, such as a weight's cast, out of the scan."""
    changed = False
    for region in reversed([*graph.body.walk_regions()]):
        for scan in [
            s for s in region.ops if isinstance(s, ControlFlowOp) and s.kind is ControlFlowKind.SCAN
        ]:
            if scan.params["length"] and (
                hoisted := _find_invariants(graph, scan.regions[0], region)
            ):
                body, index = scan.regions[0], region.ops.index(scan)
                region.ops[index:index] = [
                    operation for operation in body.ops if operation in hoisted
                ]
                body.ops = [operation for operation in body.ops if operation not in hoisted]
                changed = True
    return changed


def _find_invariants(graph: MutableGraph, body: Region, parent: Region) -> set[Node]:
    outside = _find_visible_values(graph.body, parent)
    invariant: list[Node] = []
    for operation in body.ops:
        if not isinstance(operation, Node) or operation.op.has_effects:
            continue
        if all(x in outside or x.constant is not None for x in operation.inputs):
            invariant.append(operation)
            outside.update(operation.outputs)
    hoisted: set[Node] = set()
    needed: set[Value] = set()
    for node in reversed(invariant):
        before, after = (sum(x.type.nbytes for x in side) for side in (node.inputs, node.outputs))
        keeps_size = node.inputs and node.inputs[0].type.size == node.outputs[0].type.size
        shrinks = after < before and (keeps_size or node.op.fusion is not Fusion.LOOP)
        if shrinks or not needed.isdisjoint(node.outputs):
            hoisted.add(node)
            needed.update(node.inputs)
    return hoisted


def _find_visible_values(region: Region, target: Region) -> set[Value]:
    """Returns the values defined in `target` and in the regions that enclose it."""
    defined = {*region.arguments, *(y for operation in region.ops for y in operation.outputs)}
    for operation in region.ops if region is not target else ():
        for inner in operation.regions if isinstance(operation, ControlFlowOp) else ():
            if target in inner.walk_regions():
                return defined | _find_visible_values(inner, target)
    return defined
