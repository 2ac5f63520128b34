"""Selects the dimension to loop over: a step's batch, or the rows of a large-vocabulary loss."""

from collections.abc import Callable
from dataclasses import replace

from ...errors import StrategyError
from ...graph.analysis.batch_size import list_batch_sizes
from ...graph.def_use import DefUseIndex
from ...graph.ir import Graph, LoopKind, Node, Value
from ...graph.mutable_graph import MutableGraph, Region
from .fission import apply_fission
from .labels import CouplingError, LinkedScanError, LoopLabels, Phase
from .loop_builder import LoopBuilder

# A matmul's result counts as logits if it has this many times the elements of its smaller input.
_MIN_LOGITS_RATIO = 4


def apply_microbatching(graph: Graph, count: int, separate_sums: bool = False) -> Graph:
    """Raises StrategyError if `count` microbatches cannot reproduce the full batch's results."""
    mutable_graph, labels = _label_with_retries(
        graph, lambda mutable_graph: _label_batch(mutable_graph, count, separate_sums)
    )
    LoopBuilder(mutable_graph.body, labels, count, LoopKind.MICROBATCHES).build_loop(mutable_graph)
    return replace(
        mutable_graph.build_graph(), rewrites=graph.rewrites._replace(microbatches=count)
    )


def _label_with_retries[T](
    graph: Graph, label_graph: Callable[[MutableGraph], T]
) -> tuple[MutableGraph, T]:
    """Applies fission and unlinks scans only if `label_graph` fails otherwise.

    While scans are linked, the loop can compute one microbatch's slice of a residual itself.
    """
    mutable_graph = MutableGraph(graph)
    while True:
        try:
            return mutable_graph, label_graph(mutable_graph)
        except LinkedScanError:
            mutable_graph = MutableGraph(mutable_graph.build_graph(), links_scans=False)
        except CouplingError as error:
            if not error.fission:
                raise
            apply_fission(mutable_graph, error.fission)


def _label_batch(mutable_graph: MutableGraph, count: int, separate_sums: bool) -> LoopLabels:
    """Returns the labels of the batch candidate that puts the most FLOPs in the loop."""
    sizes, errors, candidates, link_error = list_batch_sizes(mutable_graph.graph), [], [], None
    for seeds in _list_batch_candidates(mutable_graph, count):
        try:
            candidates.append(
                LoopLabels(mutable_graph.body, seeds, count, separate_sums=separate_sums)
            )
        except LinkedScanError as error:
            link_error = error
        except CouplingError as error:
            if next(iter(seeds)).type.shape[0] == sizes[0]:
                errors.append(error)
    if (best := max(candidates, key=_sum_split_flops, default=None)) and _sum_split_flops(best):
        return best
    if link_error:
        raise link_error
    if errors:  # A candidate that mistakes a weight for part of the batch fails earlier.
        raise max(errors, key=lambda error: error.labelled_count)
    if not sizes:
        raise StrategyError("no argument that is not state has a leading dimension to split")
    if sizes[0] % count:
        raise StrategyError(f"{count} does not divide the batch size ({sizes[0]})")
    raise StrategyError("no matmul has the batch dimension, as when the step itself loops over it")


def _list_batch_candidates(mutable_graph: MutableGraph, count: int) -> list[dict[Value, int]]:
    """For each leading size: all arguments of that size, then those of each top-level name."""
    graph, candidates = mutable_graph.graph, []
    data = [
        (name.partition("[")[0].partition(".")[0], x)
        for i, (name, x) in enumerate(zip(graph.argument_names, mutable_graph.body.arguments))
        if i not in graph.state and x.type.rank
    ]
    for size in (size for size in list_batch_sizes(graph) if size % count == 0):
        same_size = [(name, x) for name, x in data if x.type.shape[0] == size]
        names = dict.fromkeys(name for name, _ in reversed(same_size))
        groups = [same_size, *([pair for pair in same_size if pair[0] == name] for name in names)]
        candidates += [
            dict.fromkeys((x for _, x in g), 0) for g in groups[: 1 if len(names) == 1 else 4]
        ]
    return candidates


def _sum_split_flops(labels: LoopLabels) -> float:
    return sum(
        node.op.flops()
        for node, strategy in labels.strategies.items()
        if node.op.is_matmul and any(strategy.axes)
    )


def find_logits(graph: Graph) -> Node | None:
    """Returns the matmul that `apply_loss_chunking` would split."""
    return _select_logits(graph.body.list_nodes())


def _select_logits(nodes: list[Node]) -> Node | None:
    """Returns the matmul whose result has a unique size and is far larger than its input."""
    matmuls = [node for node in nodes if node.op.name == "dot_general"]
    by_size = sorted(matmuls, key=lambda node: -node.outputs[0].type.size)
    for node in by_size[:2]:  # The largest may be the gradient of the vocabulary's weights.
        size, smaller = node.outputs[0].type.size, min(x.type.size for x in node.inputs)
        is_unique = sum(other.outputs[0].type.size == size for other in by_size[:4]) == 1
        if (
            is_unique
            and max(x.type.size for x in node.inputs) < size * _MIN_LOGITS_RATIO
            and size >= _MIN_LOGITS_RATIO * smaller
        ):
            return node
    return None


def apply_loss_chunking(graph: Graph, count: int) -> Graph:
    """Computes the logits, their loss and their gradients in `count` chunks of rows."""
    mutable_graph, (region, labels) = _label_with_retries(
        graph, lambda mutable_graph: _label_logits(mutable_graph, count)
    )
    LoopBuilder(region, labels, count, LoopKind.LOSS_CHUNKS).build_loop(mutable_graph)
    return replace(mutable_graph.build_graph(), rewrites=graph.rewrites._replace(loss_chunks=count))


def _label_logits(mutable_graph: MutableGraph, count: int) -> tuple[Region, LoopLabels]:
    if logits := _select_logits(mutable_graph.body.list_nodes()):
        region = DefUseIndex(mutable_graph).get_region(logits)
        loop_nodes = _find_loss_nodes(region, logits)
        rows = min(logits.inputs, key=lambda x: x.type.size)
        # The leading dimension is usually sharded, so splitting a later one needs no communication.
        for dim in sorted(range(rows.type.rank - 1), key=lambda dim: -rows.type.shape[dim]):
            labels = LoopLabels(region, {rows: dim}, count, loop_nodes)
            has_all_matmuls = all(
                labels.phases[node] is Phase.INSIDE for node in loop_nodes if node.op.is_matmul
            )
            if rows.type.shape[dim] % count == 0 and has_all_matmuls:
                return region, labels
    raise StrategyError(f"there are no logits whose rows can be split into {count} chunks")


def _find_loss_nodes(region: Region, logits: Node) -> set[Node]:
    """Returns the nodes with a tensor as large as `logits`, and those on paths between them."""
    size, reached, large_nodes = logits.outputs[0].type.size, set(logits.outputs), {logits}
    descendants = [logits]
    for operation in region.ops[region.ops.index(logits) + 1 :]:
        if isinstance(operation, Node) and not reached.isdisjoint(operation.inputs):
            descendants.append(operation)
            if any(x.type.size == size for x in (*operation.inputs, *operation.outputs)):
                large_nodes.add(operation)
            if not operation.op.is_matmul:
                reached.update(operation.outputs)
    loop_nodes, needed = set(), set()
    for node in reversed(descendants):
        if node in large_nodes or not needed.isdisjoint(node.outputs):
            loop_nodes.add(node)
            needed.update(node.inputs)
    return loop_nodes
