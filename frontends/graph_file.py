"""Converts a graph file to a JAX function of named ops."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping

import networkx as nx

from ..errors import ShardplanError, create_unknown_name_error
from ..layouts import Array
from .file_schema import GraphEntry, OpEntry
from .named_ops import apply_op

Tensors = Mapping[str, Array]


def to_function(graph: GraphEntry, file: str) -> Callable[[Tensors, Tensors], Tensors]:
    ops = _sort_topologically(graph, file)

    def run_graph(inputs: Tensors, parameters: Tensors) -> Tensors:
        tensors = {**inputs, **parameters}
        for entry in ops:
            operands = [tensors[x] if isinstance(x, str) else x for x in entry.inputs]
            try:
                results = apply_op(
                    entry.op, operands, entry.attrs, entry.strategy, f"op {entry.name!r}"
                )
            except ShardplanError as error:
                raise type(error)(f"{file}: op {entry.name!r}: {error}") from None
            if len(entry.output_names) > len(results):
                raise ShardplanError(
                    f"{file}: op {entry.name!r} names {len(entry.output_names)} outputs, but "
                    f"{entry.op} returns {len(results)}; remove some, or check its attrs"
                )
            tensors.update(zip(entry.output_names, results))
        # JAX sorts the keys of a plain dict, but gradients depend on which output is first.
        return OrderedDict((name, tensors[name]) for name in graph.outputs)

    return run_graph


def _sort_topologically(graph: GraphEntry, file: str) -> list[OpEntry]:
    for kind, names in ("ops", [entry.name for entry in graph.ops]), ("outputs", graph.outputs):
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ShardplanError(f"{file}: two {kind} are named {repeated[0]!r}; rename one")
    defined = _collect_definitions(graph, file)
    users = [(f"op {entry.name!r}", entry.input_names) for entry in graph.ops]
    for location, names in (*users, ("outputs", graph.outputs)):
        if missing := [name for name in names if name not in defined]:
            raise ShardplanError(
                f"{file}: {location}: {create_unknown_name_error('tensor', missing[0], defined)}"
            )

    producers = {name: i for i, entry in enumerate(graph.ops) for name in entry.output_names}
    dataflow = nx.DiGraph()
    dataflow.add_nodes_from(range(len(graph.ops)))
    for i, entry in enumerate(graph.ops):
        dataflow.add_edges_from(
            (producers[name], i) for name in entry.input_names if name in producers
        )
    try:
        return [graph.ops[i] for i in nx.lexicographical_topological_sort(dataflow)]
    except nx.NetworkXUnfeasible:
        cycle = [repr(graph.ops[edge[0]].name) for edge in nx.find_cycle(dataflow)]
        shown = cycle if len(cycle) <= 8 else [*cycle[:4], "...", *cycle[-3:]]
        raise ShardplanError(
            f"{file}: the ops {' -> '.join([*shown, cycle[0]])} form a cycle, each reading the "
            "one before it; change the inputs of one"
        ) from None


def _collect_definitions(graph: GraphEntry, file: str) -> dict[str, str]:
    """Maps each tensor name to a description of its definition."""
    definitions: dict[str, str] = {}
    kinds = [("an input", graph.inputs), ("a parameter", graph.parameters)]
    for kind, names in (
        *kinds,
        *((f"an output of op {op.name!r}", op.output_names) for op in graph.ops),
    ):
        for name in names:
            if name in definitions:
                raise ShardplanError(
                    f"{file}: the tensor {name!r} is both {definitions[name]} and {kind}; rename "
                    "one"
                )
            definitions[name] = kind
    return definitions
