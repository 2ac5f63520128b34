"""Heuristics that turn Lagrangian costs into choices. They ignore the memory limit."""

import numpy as np

from .graph import compute_total_cost, order_breadth_first
from .messages import FREE
from .worker import Worker


def apply_forest_moves(
    worker: Worker, costs: np.ndarray, choices: np.ndarray, move_count: int
) -> np.ndarray:
    for _ in range(move_count):
        choices = worker.apply_forest_move(costs, choices)
    return choices


def round_messages(worker: Worker, costs: np.ndarray, noise: float = 1.0) -> np.ndarray:
    """Choices for all nodes, from the worker's messages: the best of a few roundings."""
    roundings = [
        _round_by_decimation(worker, costs, worker.messages.copy(), worker.all_free.copy(), noise)
    ]
    roundings += [_round_breadth_first(worker, costs) for _ in range(2)]
    priced_graph = worker.graph._replace(costs=costs)
    return min(roundings, key=lambda choices: compute_total_cost(priced_graph, choices))


def _round_breadth_first(worker: Worker, costs: np.ndarray) -> np.ndarray:
    """Fix nodes breadth-first, so that ties break consistently in a deep graph without hubs."""
    choices = worker.all_free.copy()
    order = order_breadth_first(worker.graph, worker.random.permutation(len(choices)))
    worker.fix_nodes(costs, worker.messages.copy(), choices, order)
    return apply_forest_moves(worker, costs, choices, 2)


def solve_subgraph(
    worker: Worker, costs: np.ndarray, choices: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """New choices for the `free` nodes, with the others fixed."""
    messages, choices = worker.messages.copy(), np.where(free, FREE, choices)
    worker.fix_nodes(costs, messages, choices, np.flatnonzero(~free))
    worker.pass_messages(costs, messages, choices, 6)
    return _round_by_decimation(worker, costs, messages, choices, noise=1.0)


def _round_by_decimation(
    worker: Worker, costs: np.ndarray, messages: np.ndarray, choices: np.ndarray, noise: float
) -> np.ndarray:
    """Fix the free nodes in growing batches, hubs first, passing messages between batches.

    Fixing all at once would break ties between symmetric solutions inconsistently.
    """
    free = np.flatnonzero(choices == FREE)
    weights = worker.graph.degrees[free] * (1 + noise * worker.random.random(len(free)))
    order = free[np.argsort(-weights, kind="stable")]
    done = 0
    while done < len(order):
        batch = order[done : 4 * done + 1]
        worker.fix_nodes(costs, messages, choices, batch)
        done += len(batch)
        if done < len(order) and not worker.state.is_finished:
            worker.pass_messages(costs, messages, choices, worker.iterations.passes_per_batch)
    return apply_forest_moves(worker, costs, choices, 3)


def select_non_hubs(worker: Worker) -> np.ndarray:
    degrees, random = worker.graph.degrees, worker.random
    hub_fraction = 0.1 * random.random() * random.random()
    return degrees * (0.5 + random.random(len(degrees))) <= np.quantile(degrees, 1 - hub_fraction)


def select_with_some_hubs(worker: Worker) -> np.ndarray:
    degrees = worker.graph.degrees
    return (degrees < np.quantile(degrees, 0.97)) | (worker.random.random(len(degrees)) < 0.5)


def select_neighbourhood(worker: Worker) -> np.ndarray:
    """A mask of a randomly grown region around two random nodes."""
    graph, random, source = worker.graph, worker.random, worker.graph.arc_sources
    inside = np.zeros(graph.node_count, bool)
    inside[random.choice(source if len(source) else graph.node_count, 2)] = True
    target_size = graph.node_count * (0.05 + 0.4 * random.random())
    for _ in range(30):
        inside[graph.neighbour[inside[source] & (random.random(len(source)) < 0.7)]] = True
        if inside.sum() > target_size:
            break
    return inside
