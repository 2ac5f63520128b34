"""Merges repeated layers into a smaller problem, whose solution warm-starts the full search."""

from typing import NamedTuple

import numpy as np

from .graph import ArcGraph, concatenate_ranges
from .presolve import CoreProblem, ReducibleProblem
from .problem import Edge, Problem

# Nodes are equivalent if their neighbourhoods are equal up to this many edges away.
_REFINEMENT_DEPTH = 7
# Folding is skipped unless it divides the node count by at least this factor.
_MIN_SHRINK_FACTOR = 2.5


class Folding(NamedTuple):
    """A smaller problem, in which equivalent nodes share one choice."""

    core: CoreProblem
    folded_node: np.ndarray  # by node: the folded node that it is part of


def fold_problem(core: CoreProblem) -> Folding | None:
    graph = core.graph
    folded_node, representatives = _find_equivalence_classes(graph)
    if len(representatives) * _MIN_SHRINK_FACTOR > graph.node_count:
        return None
    first, sizes, source = graph.first_choice, graph.sizes, graph.arc_sources
    costs = [
        graph.costs[first[node] : first[node + 1]] * copies
        for node, copies in zip(representatives.tolist(), np.bincount(folded_node).tolist())
    ]
    arcs = np.stack([folded_node[source], folded_node[graph.neighbour], graph.table_offset], axis=1)
    kinds, counts = np.unique(arcs[source < graph.neighbour], axis=0, return_counts=True)
    edges = []
    for (a, b, offset), copies in zip(kinds.tolist(), counts.tolist()):
        height, width = sizes[representatives[a]], sizes[representatives[b]]
        edges.append(
            Edge(
                a,
                b,
                graph.entries[offset : offset + height * width].reshape(height, width) * copies,
            )
        )
    reducible = ReducibleProblem(Problem(costs, edges))
    reducible.constant = core.constant
    return Folding(reducible.build_core(), folded_node)


def _find_equivalence_classes(graph: ArcGraph) -> tuple[np.ndarray, np.ndarray]:
    """Each node's class, by colour refinement, and the first node of each class."""
    sizes = graph.sizes
    position = concatenate_ranges(np.zeros_like(sizes), sizes).view(np.uint64)
    colours = _hash_values(graph.costs.view(np.uint64) + _hash_values(position))
    colours = np.add.reduceat(colours, graph.first_choice[:-1])
    tables = _hash_values(graph.table_offset.view(np.uint64))
    for _ in range(_REFINEMENT_DEPTH):
        neighbour_hashes = _hash_values(colours[graph.neighbour] + tables)
        colours = _hash_values(colours)
        np.add.at(colours, graph.arc_sources, neighbour_hashes)
    _, firsts, folded_node = np.unique(colours, return_index=True, return_inverse=True)
    representatives = np.sort(firsts)
    return np.searchsorted(representatives, firsts[folded_node]), representatives


def _hash_values(values: np.ndarray) -> np.ndarray:
    """A hash that is the same on every host: the output function of SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
