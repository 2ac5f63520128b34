"""The nodes and edges of a reduced problem, packed into flat arrays for the kernels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .jit import LANES, compile_kernel
from .tables import InternedTables


class ArcGraph(NamedTuple):
    """Each edge is two opposite arcs. An arc's table has a row per choice of its source node."""

    first_choice: np.ndarray  # by node, into `costs`
    costs: np.ndarray
    first_arc: np.ndarray  # by node, into the arrays below
    neighbour: np.ndarray
    table_offset: np.ndarray  # into `entries`
    reverse_arc: np.ndarray  # the same edge from the neighbour's end
    message_offset: np.ndarray  # into the message array: the message from the neighbour
    entries: np.ndarray

    @property
    def node_count(self) -> int:
        return len(self.first_choice) - 1

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.first_choice)

    @property
    def degrees(self) -> np.ndarray:
        return np.diff(self.first_arc)

    @property
    def arc_sources(self) -> np.ndarray:
        """The source node of each arc."""
        return np.repeat(np.arange(self.node_count), self.degrees)

    @property
    def entry_count(self) -> int:
        """The number of table entries over all edges. A shared table counts once per edge."""
        return int((self.sizes[self.arc_sources] * self.sizes[self.neighbour]).sum()) // 2

    def allocate_row(self) -> np.ndarray:
        return np.zeros(self.sizes.max(initial=0) + LANES)


def compute_offsets(sizes: np.ndarray | list[int]) -> np.ndarray:
    """The exclusive prefix sums of `sizes`, followed by their total."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def concatenate_ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The concatenation of `arange(start, start + size)` for each pair."""
    first = compute_offsets(sizes)
    return np.repeat(starts - first[:-1], sizes) + np.arange(first[-1])


def pack_graph(
    nodes: list[int],
    costs: Mapping[int, np.ndarray],
    neighbours: Mapping[int, Mapping[int, int]],
    tables: InternedTables,
) -> ArcGraph:
    position = {node: i for i, node in enumerate(nodes)}
    sizes = np.array([len(costs[node]) for node in nodes], np.int64)
    degrees = [len(neighbours[node]) for node in nodes]
    source = np.repeat(np.arange(len(nodes)), degrees)
    neighbour = np.array([position[o] for node in nodes for o in neighbours[node]], np.int64)
    arc_tables = np.array([t for node in nodes for t in neighbours[node].values()], np.int64)
    used, table_of_arc = np.unique(arc_tables, return_inverse=True)
    flat = [tables[table].ravel() for table in used.tolist()]
    reverse_arc = np.empty_like(neighbour)
    reverse_arc[np.lexsort((source, neighbour))] = np.lexsort((neighbour, source))
    return ArcGraph(
        first_choice=compute_offsets(sizes),
        costs=np.concatenate([np.zeros(0), *(costs[node] for node in nodes)]),
        first_arc=compute_offsets(degrees),
        neighbour=neighbour,
        table_offset=compute_offsets([len(table) for table in flat])[table_of_arc],
        reverse_arc=reverse_arc,
        message_offset=compute_offsets(sizes[source]),
        entries=np.concatenate([*flat, np.zeros(LANES)]),
    )


@compile_kernel
def compute_total_cost(graph: ArcGraph, choices: np.ndarray) -> float:
    total = 0.0
    for node in range(len(choices)):
        total += graph.costs[graph.first_choice[node] + choices[node]]
        for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
            other = graph.neighbour[arc]
            if other > node:
                width = graph.first_choice[other + 1] - graph.first_choice[other]
                total += graph.entries[
                    graph.table_offset[arc] + choices[node] * width + choices[other]
                ]
    return float(total)


def order_breadth_first(graph: ArcGraph, roots: np.ndarray) -> np.ndarray:
    """All nodes in breadth-first order. Each component starts at its first node in `roots`."""
    order = np.empty(graph.node_count, np.int64)
    _traverse_breadth_first(graph, roots, order, np.zeros(graph.node_count, np.int64))
    return order


@compile_kernel
def _traverse_breadth_first(
    graph: ArcGraph, roots: np.ndarray, order: np.ndarray, seen: np.ndarray
) -> None:
    count = root = 0
    for done in range(len(order)):
        if done == count:
            while seen[roots[root]]:
                root += 1
            order[count], seen[roots[root]] = roots[root], 1
            count += 1
        for arc in range(graph.first_arc[order[done]], graph.first_arc[order[done] + 1]):
            other = graph.neighbour[arc]
            if not seen[other]:
                order[count], seen[other] = other, 1
                count += 1
