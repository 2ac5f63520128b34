"""The role of each argument in a model. Recipes and reports use roles; the search does not."""

from collections.abc import Sequence
from enum import StrEnum

from ..errors import ShardplanError, create_unknown_name_error
from ..graph.ir import Graph, Node, Value
from ..graph.mutable_graph import MutableGraph, list_operands
from ..ops_info import Fusion
from .tracing import Traced


class Role(StrEnum):
    WEIGHTS = "weights"
    OPTIMIZER = "optimizer state"
    CACHE = "cache"
    BATCH = "batch"


Roles = Sequence[Role | str | None] | None  # One per traced argument. None is inferred.
_NAMES = {role.split()[0]: role for role in Role} | {role.value: role for role in Role}


def assign_leaf_roles(traced: Traced, roles: Roles) -> list[Role | None]:
    """Returns one role per argument of the graph."""
    trees = traced.argument_tree.children()
    if roles and len(roles) != len(trees):
        raise ShardplanError(
            f"{len(roles)} roles were given for {len(trees)} arguments; give one for each argument "
            "that is not static, as in weights,optimizer,batch"
        )
    explicit = [
        _parse_role(role)
        for role, tree in zip(roles or [None] * len(trees), trees)
        for _ in range(tree.num_leaves)
    ]
    if all(explicit):
        return explicit
    inferred = _infer_roles(
        traced.graph.original or traced.graph, [tree.num_leaves for tree in trees]
    )
    return [role or inferred_role for role, inferred_role in zip(explicit, inferred)]


def _parse_role(role: str | None) -> Role | None:
    if role is not None and role not in _NAMES:
        raise create_unknown_name_error("role", role, _NAMES)
    return _NAMES.get(role or "")


def _infer_roles(graph: Graph, leaf_counts: list[int]) -> list[Role]:
    """The batch is the last non-state argument, and any others with the same leading size.

    The rest are weights, except state that depends on the batch only through its update.
    """
    mutable_graph, leaves = MutableGraph(graph), iter(range(sum(leaf_counts)))
    arguments = mutable_graph.body.arguments
    groups = [[next(leaves) for _ in range(count)] for count in leaf_counts]
    leading = [
        {size for i in group for size in arguments[i].type.shape[:1]} - {1}
        if graph.state.keys().isdisjoint(group)
        else set()
        for group in groups
    ]
    last = next((sizes for sizes in reversed(leading) if sizes), None)
    batches = [group for group, sizes in zip(groups, leading) if sizes == last]
    if len(batches) == len(groups) > 1:  # As with square matrices, where the weights come first.
        batches = batches[1:]
    batch = {i for group in batches for i in group}
    state_roles = _infer_roles_by_first_use(mutable_graph, batch)
    return [
        Role.BATCH
        if i in batch
        else state_roles.get(i, Role.OPTIMIZER)
        if i in graph.state
        else Role.WEIGHTS
        for i in range(len(arguments))
    ]


def _infer_roles_by_first_use(mutable_graph: MutableGraph, batch: set[int]) -> dict[int, Role]:
    """Finds weights and caches. Optimizer state is only combined with a same-size gradient."""
    arguments, state_roles = mutable_graph.body.arguments, {}
    varying = {arguments[i] for i in batch}
    origins: dict[Value, set[int]] = {x: {i} for i, x in enumerate(arguments) if i not in batch}
    for operation in mutable_graph.body.ops:
        operands = list_operands(operation)
        sources = {i for x in operands for i in origins.get(x, ())}
        if varying.isdisjoint(operands):
            origins.update((y, sources) for y in operation.outputs)
            continue
        varying.update(operation.outputs)
        op = operation.op if isinstance(operation, Node) else None
        for i in sources:
            keeps_size = any(y.type.size <= arguments[i].type.size for y in operation.outputs)
            if op and op.updates_in_place and keeps_size:
                state_roles.setdefault(i, Role.CACHE)
            elif not (op and op.fusion is Fusion.LOOP and keeps_size) and arguments[i].type.rank:
                state_roles.setdefault(i, Role.WEIGHTS)
    return state_roles
