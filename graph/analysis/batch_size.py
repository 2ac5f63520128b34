"""Infers the batch size, since no argument is marked as the batch."""

import weakref
from collections import Counter
from collections.abc import Iterable

from ...ops_info.strategy import NO_FACTOR
from ..ir import Graph, Node, Value
from ..mutable_graph import MutableGraph, Region

_CACHE: "weakref.WeakKeyDictionary[Graph, list[int]]" = weakref.WeakKeyDictionary()


def list_batch_sizes(graph: Graph) -> list[int]:
    """The leading sizes of the non-state arguments, with the most likely batch size first.

    A weight's leading dimension is contracted within one or two matmuls, but the batch dimension
    passes through a chain of them. Ties go to the later argument.
    """
    if graph not in _CACHE:
        sizes = [
            *dict.fromkeys(
                x.type.shape[0] for x in _list_data_arguments(graph, graph.body.arguments)[::-1]
            )
        ]
        if len(sizes) > 1:
            max_lengths = _MatmulChains(MutableGraph(graph)).max_lengths
            sizes.sort(key=lambda size: -max_lengths[size])
        _CACHE[graph] = sizes
    return _CACHE[graph]


def _list_data_arguments(graph: Graph, arguments: Iterable[Value]) -> list[Value]:
    non_state = (x for i, x in enumerate(arguments) if i not in graph.state)
    return [x for x in non_state if x.type.rank and x.type.shape[0] > 1]


class _MatmulChains:
    """`max_lengths` maps a leading size to the longest matmul chain that keeps its dimension."""

    def __init__(self, graph: MutableGraph) -> None:
        self.max_lengths: Counter[int] = Counter()
        # Per value: the chain length so far, keyed by (dimension, original leading size).
        self._lengths: dict[Value, dict[tuple[int, int], int]] = {
            x: {(0, x.type.shape[0]): 0}
            for x in _list_data_arguments(graph.graph, graph.body.arguments)
        }
        self._visit_region(graph.body)

    def _visit_region(self, region: Region) -> None:
        for operation in region.ops:
            if isinstance(operation, Node):
                self._visit_node(operation)
                continue
            for inner in operation.regions:
                self._propagate_lengths(operation.inputs, inner.arguments)
                self._visit_region(inner)
                self._propagate_lengths(inner.results, operation.outputs)
            if not operation.regions:
                self._propagate_lengths(operation.inputs, operation.outputs)

    def _propagate_lengths(self, sources: Iterable[Value], targets: Iterable[Value]) -> None:
        """A scan removes the leading dimension of its inputs, and adds one to its results."""
        for x, y in zip(sources, targets):
            shift, lengths = y.type.rank - x.type.rank, self._lengths.get(x, {})
            self._lengths[y] = {
                (dim + shift, size): n for (dim, size), n in lengths.items() if dim + shift >= 0
            }

    def _visit_node(self, node: Node) -> None:
        structure = node.op.structure
        for x, factors in zip(node.inputs, structure.inputs):
            for (dim, size), length in self._lengths.get(x, {}).items():
                count = length + node.op.is_matmul
                for y, output_factors in zip(node.outputs, structure.outputs):
                    if factors[dim] != NO_FACTOR and factors[dim] in output_factors:
                        lengths, key = (
                            self._lengths.setdefault(y, {}),
                            (output_factors.index(factors[dim]), size),
                        )
                        lengths[key] = max(lengths.get(key, 0), count)
                        self.max_lengths[size] = max(self.max_lengths[size], count)
