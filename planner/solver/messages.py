"""Sequential tree-reweighted message passing (TRW-S): a lower bound, and rounding to choices."""

import numpy as np

from .graph import ArcGraph
from .jit import (
    add_row,
    compile_helper,
    compile_kernel,
    compute_min_plus_row,
    copy_row,
    find_argmin,
)

FREE = -1


@compile_helper
def _compute_belief(
    graph: ArcGraph, costs: np.ndarray, messages: np.ndarray, node: int, belief: np.ndarray
) -> int:
    """Sum a node's costs and incoming messages into `belief`; return its number of choices."""
    size = graph.first_choice[node + 1] - graph.first_choice[node]
    copy_row(belief, 0, costs, graph.first_choice[node], size, 0.0)
    for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
        add_row(belief, 0, messages, graph.message_offset[arc], size, 1.0)
    return size


@compile_kernel
def sweep_messages(
    graph: ArcGraph,
    costs: np.ndarray,
    messages: np.ndarray,
    choices: np.ndarray,
    step: int,
    belief: np.ndarray,
    shifts: np.ndarray,
    row: np.ndarray,
) -> tuple[float, int]:
    """Pass messages among the free nodes, forwards or backwards as `step` is 1 or -1.

    Returns a lower bound on their cost, and the work done.
    """
    bound, work = 0.0, len(choices)
    for index in range(len(choices)):
        node = index if step > 0 else len(choices) - 1 - index
        if choices[node] != FREE:
            continue
        size = _compute_belief(graph, costs, messages, node, belief)
        ahead = behind = 0
        for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
            other = graph.neighbour[arc]
            if choices[other] == FREE:
                ahead += (other - node) * step > 0
                behind += (other - node) * step < 0
        chain_count = max(ahead, behind, 1)
        weight = 1.0 / chain_count
        work += (size + 16) * (2 + ahead + behind)
        if ahead < chain_count:
            bound += (chain_count - ahead) * weight * belief[find_argmin(belief, 0, size)]
        for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
            other = graph.neighbour[arc]
            if choices[other] != FREE or (other - node) * step < 0:
                continue
            width = graph.first_choice[other + 1] - graph.first_choice[other]
            message_offset, table = graph.message_offset[arc], graph.table_offset[arc]
            for i in range(size):
                shifts[i] = (
                    weight * belief[i] - messages[message_offset + i]
                    if belief[i] < np.inf
                    else np.inf
                )
            work += compute_min_plus_row(shifts, 0, size, graph.entries, table, width, row)
            minimum = row[find_argmin(row, 0, width)]
            bound += minimum
            if minimum < np.inf:
                copy_row(
                    messages, graph.message_offset[graph.reverse_arc[arc]], row, 0, width, -minimum
                )
    return float(bound), work


@compile_kernel
def fix_nodes(
    graph: ArcGraph,
    costs: np.ndarray,
    messages: np.ndarray,
    choices: np.ndarray,
    nodes: np.ndarray,
    belief: np.ndarray,
) -> None:
    """Send each node's choice to its free neighbours. A free node first minimizes its belief."""
    for index in range(len(nodes)):
        node = nodes[index]
        if choices[node] == FREE:
            choices[node] = find_argmin(
                belief, 0, _compute_belief(graph, costs, messages, node, belief)
            )
        for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
            other = graph.neighbour[arc]
            if choices[other] == FREE:
                width = graph.first_choice[other + 1] - graph.first_choice[other]
                start = graph.table_offset[arc] + choices[node] * width
                copy_row(
                    messages,
                    graph.message_offset[graph.reverse_arc[arc]],
                    graph.entries,
                    start,
                    width,
                    0.0,
                )


@compile_kernel
def extrapolate_messages(messages: np.ndarray, previous: np.ndarray, momentum: float) -> None:
    """Add `momentum` times the last update to `messages`. Any messages yield a valid bound."""
    for i in range(len(messages)):
        delta, previous[i] = messages[i] - previous[i], messages[i]
        messages[i] += momentum * delta if abs(delta) < np.inf else 0.0
