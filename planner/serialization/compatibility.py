"""Checks that a function matches a saved plan, and reports the differences."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ...errors import ShardplanError
from ...frontends.fingerprint import compute_fingerprint
from ...frontends.tracing import Traced
from ...graph import Graph
from ...jax_compat.tracing import TreeDef
from ...layouts import TensorType
from .file_format import LeafRecord, PlanDocument, parse_type
from .saved_plan import SavedPlan
from .serializer import (
    compute_identity,
    format_type,
    get_library_versions,
    list_inner_nodes,
    list_result_names,
    list_weak_types,
)
from .trees import to_builtin_tree

_MAX_LISTED_CHANGES = 4
_MATMUL_OPS = "dot_general", "conv_general_dilated", "ragged_dot_general"


def check_signature(saved: SavedPlan, traced: Traced) -> None:
    document, body = saved.document, traced.graph.body
    arguments = zip(traced.graph.argument_names, (value.type for value in body.arguments))
    results = zip(list_result_names(traced), (slot.operand.type for slot in body.results))
    changes = _diff_leaves(
        document.arguments, saved.arguments.tree, list(arguments), traced.argument_tree
    ) or _diff_leaves(document.results, saved.results.tree, list(results), traced.result_tree)
    _raise_if_changed(saved, changes)


def check_ops(saved: SavedPlan, traced: Traced, padded: Graph) -> None:
    """Another release or a weakly typed argument can change the trace of the same model.

    In those cases only the matmuls, which use the weights, must match.
    """
    document = saved.document
    if compute_fingerprint(traced.jaxpr) == document.fingerprint:
        return
    weak = [leaf.weak for leaf in document.arguments]
    if document.written_by == get_library_versions() and weak == list_weak_types(traced):
        changes = _diff_ops(document, padded, _describe_op)
        _raise_if_changed(
            saved, changes or ["the same ops have different connections or parameters"]
        )
    _raise_if_changed(saved, _diff_ops(document, padded, _describe_matmul))


def _raise_if_changed(saved: SavedPlan, changes: Sequence[str]) -> None:
    if changes:
        more = (
            [f"and {len(changes) - _MAX_LISTED_CHANGES} more differences"]
            if len(changes) > _MAX_LISTED_CHANGES
            else []
        )
        listed = "".join(f"\n  {line}" for line in [*changes[:_MAX_LISTED_CHANGES], *more])
        raise ShardplanError(
            f"{saved.source_name} was made for another model or other shapes:{listed}\n"
            "Plan again, or use the function and arguments that it was made for."
        )


def _diff_leaves(
    stored: Sequence[LeafRecord],
    stored_tree: TreeDef,
    leaves: Sequence[tuple[str, TensorType]],
    tree: TreeDef,
) -> list[str]:
    """Compares by position if the pytree structures match, since parameters may be renamed."""
    current = {name: format_type(tensor) for name, tensor in leaves}
    is_same_structure = to_builtin_tree(tree) == to_builtin_tree(stored_tree)
    previous = {leaf.name: leaf.type for leaf in stored}
    if is_same_structure:
        pairs = [(name, format_type(x), leaf.type) for (name, x), leaf in zip(leaves, stored)]
    else:
        pairs = [(name, current.get(name), previous.get(name)) for name in current | previous]
    changes = [
        f"{name} is {actual or 'missing'}, but {expected or 'missing'} in the plan"
        for name, actual, expected in pairs
        if actual != expected
    ]
    return (
        changes
        if changes or is_same_structure
        else [f"the containers differ: here they are {tree}"]
    )


def _diff_ops(document: PlanDocument, graph: Graph, describe: Any) -> list[str]:
    nodes = list_inner_nodes(graph)
    described = [describe(*compute_identity(node)) for node in nodes]
    stored = [describe(*op.identity) for op in document.ops]
    current, previous = Counter(described), Counter(stored[index] for index in document.order)
    if (
        describe is _describe_matmul and document.rewrites.recomputed
    ):  # Recomputation was reselected.
        current, previous = Counter(set(current)), Counter(set(previous))
    nodes_by_key = dict(zip(described, nodes))
    added = [
        f"{op} at {nodes_by_key[op].source}: {current[op]} here, {previous[op]} in the plan"
        for op in current - previous
        if op
    ]
    removed = [
        f"{op}: {current[op]} here, {previous[op]} in the plan" for op in previous - current if op
    ]
    return [*added[: _MAX_LISTED_CHANGES // 2], *removed, *added[_MAX_LISTED_CHANGES // 2 :]]


def _describe_op(name: str, _: Any, input_types: Iterable[str], output_types: Iterable[str]) -> str:
    return f"{name}({', '.join(input_types)}) -> {', '.join(output_types)}"


def _describe_matmul(
    name: str, _: Any, input_types: Iterable[str], output_types: Iterable[str]
) -> str | None:
    """Ignores transposition. Named ops, which are capitalized, count as matmuls."""
    if name not in _MATMUL_OPS and not name[:1].isupper():
        return None
    sizes = sorted(TensorType(parse_type(text)[0]).size for text in (*input_types, *output_types))
    return f"{name} on tensors of {', '.join(map(str, sizes))} elements"
