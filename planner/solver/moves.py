"""Local search: propose new choices on a random forest, and accept the regions that improve."""

import numpy as np

from .graph import ArcGraph
from .jit import add_row, compile_helper, compile_kernel, compute_min_plus_row, copy_row, fill_row
from .memory import ActiveConstraints

_ROOT, _OUTSIDE = -1, -2


@compile_kernel
def grow_forest(
    graph: ArcGraph,
    roots: np.ndarray,
    samples: np.ndarray,
    members: np.ndarray,
    parent: np.ndarray,
    member_neighbours: np.ndarray,
    frontier: np.ndarray,
) -> int:
    """Write the nodes of a random induced forest to `members`, parents first; return the count."""
    for node in range(len(parent)):
        parent[node], member_neighbours[node] = _OUTSIDE, 0
    count = sample_index = 0
    for index in range(len(roots)):
        if member_neighbours[roots[index]] > 0 or parent[roots[index]] != _OUTSIDE:
            continue
        frontier[0], frontier_size = roots[index], 1
        while frontier_size:
            pick = int(samples[sample_index] * frontier_size)
            sample_index, frontier_size = sample_index + 1, frontier_size - 1
            node, frontier[pick] = frontier[pick], frontier[frontier_size]
            if member_neighbours[node] > 1:
                continue
            members[count], parent[node] = node, _ROOT
            count += 1
            for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
                other = graph.neighbour[arc]
                member_neighbours[other] += 1
                if parent[other] != _OUTSIDE:
                    parent[node] = other
                elif member_neighbours[other] == 1:
                    frontier[frontier_size] = other
                    frontier_size += 1
    return count


@compile_kernel
def solve_forest(
    graph: ArcGraph,
    members: np.ndarray,
    parent: np.ndarray,
    totals: np.ndarray,
    choices: np.ndarray,
    row: np.ndarray,
) -> int:
    """Optimize the choices of `members` with all other nodes fixed; return the work done.

    `totals` holds the node costs on entry, and is overwritten.
    """
    work = 8 * len(graph.neighbour)
    for index in range(len(members)):
        node = members[len(members) - 1 - index]
        first = graph.first_choice[node]
        size = graph.first_choice[node + 1] - first
        parent_arc = 0
        for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
            other = graph.neighbour[arc]
            if other == parent[node]:
                parent_arc = arc
            elif parent[other] == _OUTSIDE:
                start = graph.table_offset[graph.reverse_arc[arc]] + choices[other] * size
                add_row(totals, first, graph.entries, start, size, 1.0)
        if parent[node] != _ROOT:
            parent_first = graph.first_choice[parent[node]]
            width = graph.first_choice[parent[node] + 1] - parent_first
            work += compute_min_plus_row(
                totals, first, size, graph.entries, graph.table_offset[parent_arc], width, row
            )
            add_row(totals, parent_first, row, 0, width, 1.0)
    for index in range(len(members)):
        node = members[index]
        first = graph.first_choice[node]
        size = graph.first_choice[node + 1] - first
        copy_row(row, 0, totals, first, size, 0.0)
        for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
            if graph.neighbour[arc] == parent[node]:
                start = graph.table_offset[graph.reverse_arc[arc]] + choices[parent[node]] * size
                add_row(row, 0, graph.entries, start, size, 1.0)
        for i in range(size):
            if row[i] < row[choices[node]]:
                choices[node] = i
    return work


@compile_helper
def _compute_cost_delta(before: float, after: float) -> tuple[float, int]:
    """The change in finite cost, and in the number of forbidden entries."""
    finite = (after if after < np.inf else 0.0) - (before if before < np.inf else 0.0)
    return finite, (after == np.inf) - (before == np.inf)


@compile_helper
def _compute_penalty(
    overflow: np.ndarray, change: np.ndarray, prices: np.ndarray, penalty_weight: float
) -> float:
    """The cost of a change in memory usage. `change` holds differences between successive times."""
    penalty = delta = 0.0
    for time in range(len(overflow)):
        delta += change[time]
        old_price = prices[time] + penalty_weight * overflow[time]
        new_price = old_price + penalty_weight * delta
        if old_price > 0 and new_price > 0:
            penalty += 0.5 * (old_price + new_price) * delta
        elif old_price > 0 or new_price > 0:
            penalty += (
                0.5
                * (new_price * new_price if new_price > 0 else -old_price * old_price)
                / penalty_weight
            )
    return penalty


@compile_helper
def _add_usage_delta(
    constraints: ActiveConstraints, node: int, old: int, new: int, change: np.ndarray
) -> None:
    for live_range in range(constraints.first_range[node], constraints.first_range[node + 1]):
        delta = (
            constraints.usages[constraints.usage_offset[live_range] + new]
            - constraints.usages[constraints.usage_offset[live_range] + old]
        )
        change[constraints.start[live_range]] += delta
        change[constraints.end[live_range]] -= delta


@compile_kernel
def fuse_proposal(
    graph: ArcGraph,
    constraints: ActiveConstraints,
    choices: np.ndarray,
    proposal: np.ndarray,
    order: np.ndarray,
    overflow: np.ndarray,
    prices: np.ndarray,
    penalty_weight: float,
    max_degree: int,
    change: np.ndarray,
    region: np.ndarray,
    seen: np.ndarray,
    previous: np.ndarray,
) -> None:
    """In each connected region where `proposal` differs, apply its best breadth-first prefix.

    Memory is charged by an augmented Lagrangian: a byte costs
    `max(0, prices + penalty_weight * overflow)`. `overflow`, by active time, is updated in place.
    A region does not grow from a node with more than `max_degree` edges.
    """
    for node in range(len(choices)):
        seen[node], previous[node] = choices[node] == proposal[node], choices[node]
    for index in range(len(order)):
        if seen[order[index]]:
            continue
        region[0], seen[order[index]] = order[index], 1
        count, done, cost, forbidden, penalty = 1, 0, 0.0, 0, 0.0
        best_length, best, best_forbidden = 0, 0.0, 0
        fill_row(change, len(change), 0.0)
        while done < count:
            node = region[done]
            done += 1
            old, new, first = choices[node], proposal[node], graph.first_choice[node]
            choices[node] = new
            can_grow = graph.first_arc[node + 1] - graph.first_arc[node] <= max_degree
            delta, forbidden_delta = _compute_cost_delta(
                graph.costs[first + old], graph.costs[first + new]
            )
            cost, forbidden = cost + delta, forbidden + forbidden_delta
            for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
                other = graph.neighbour[arc]
                if can_grow and not seen[other]:
                    region[count], seen[other] = other, 1
                    count += 1
                width = graph.first_choice[other + 1] - graph.first_choice[other]
                offset = graph.table_offset[arc] + choices[other]
                delta, forbidden_delta = _compute_cost_delta(
                    graph.entries[offset + old * width], graph.entries[offset + new * width]
                )
                cost, forbidden = cost + delta, forbidden + forbidden_delta
            if constraints.first_range[node] < constraints.first_range[node + 1]:
                _add_usage_delta(constraints, node, old, new, change)
                penalty = _compute_penalty(overflow, change, prices, penalty_weight)
            if forbidden < best_forbidden or (
                forbidden == best_forbidden and cost + penalty < best
            ):
                best_length, best, best_forbidden = done, cost + penalty, forbidden
        for i in range(best_length, count):
            node = region[i]
            _add_usage_delta(constraints, node, choices[node], previous[node], change)
            choices[node] = previous[node]
        delta = 0.0
        for time in range(len(overflow)):
            delta += change[time]
            overflow[time] += delta
