"""Finds the nodes that recompute a value, for a checkpoint or by the search's choice."""

from ..ir import Graph, Node
from ..mutable_graph import MutableGraph
from .value_numbering import find_duplicate_values


def find_recomputed_nodes(graph: Graph) -> set[Node]:
    mutable_graph = MutableGraph(graph)
    duplicates = find_duplicate_values(mutable_graph)
    pairs = zip(graph.body.list_nodes(), mutable_graph.body.list_nodes(), strict=True)
    return {node for node, copy in pairs if copy.outputs and copy.outputs[0] in duplicates}
