"""Repairs candidates that exceed the memory limit."""

import numpy as np

from .memory import compute_memory_costs
from .proposals import apply_forest_moves, round_messages
from .state import Candidate, SearchState
from .worker import Worker

# The range of `overflow_scale`; see `Worker.compute_penalty_weight`.
MAX_OVERFLOW_SCALE, _MIN_OVERFLOW_SCALE = 0.5, 0.002


def find_feasible(state: SearchState) -> None:
    """Minimize peak memory until a candidate fits. Proven infeasibility sets the bound to inf."""
    if state.best.is_feasible or not state.memory.can_overflow:
        return
    worker, memory, graph = Worker(state), state.memory, state.core.graph
    worker.constraints = memory.build_constraints(np.array([memory.min_profile.argmax()]))
    allowed = graph.entries < np.inf
    max_cost = float(graph.costs.max(initial=0, where=graph.costs < np.inf))
    max_cost += float(graph.entries.max(initial=0, where=allowed))
    # Memory dominates the objective; cost only breaks ties.
    scale = 1e6 * (max_cost or 1.0) / max(float(memory.min_profile.max()), memory.limit, 1.0)
    weights = np.zeros(len(memory.start_times))
    weights[worker.constraints.times] = 1.0
    stalled, background_usage, is_infeasible = 0, 0.0, False
    while not state.best.is_feasible and stalled < 4:
        prices = weights[worker.constraints.times] / weights.sum()
        usage = compute_memory_costs(worker.constraints, graph.first_choice, prices)
        min_usage = np.minimum.reduceat(usage, graph.first_choice[:-1]).sum()
        is_infeasible |= (
            min_usage - (prices * worker.constraints.capacity).sum() > 1e-9 * memory.limit
        )
        costs, previous_best = graph.costs + scale * (usage + background_usage), state.best
        if not allowed.all():
            worker.pass_messages(costs, worker.messages, worker.all_free, 4)
            choices = round_messages(worker, costs)
        else:
            choices = _select_greedy_choices(worker, costs)
        profile = worker.submit_choices(choices).profile
        weights[profile.argmax()] += 1.0
        if not state.best.is_feasible:
            # A small price at all other times keeps the peak from moving to one of them.
            background_usage = memory.compute_total_usage() * (0.1 / weights.sum())
        has_improved = state.best.rank[:2] < (
            previous_best.cost == np.inf,
            0.999 * previous_best.excess,
        )
        stalled = 0 if has_improved else stalled + 1
    if is_infeasible:
        state.raise_bound(np.inf)


def _select_greedy_choices(worker: Worker, costs: np.ndarray) -> np.ndarray:
    """Each node's cheapest choice ignoring edge costs, followed by one forest move."""
    first, sizes = worker.graph.first_choice[:-1], worker.graph.sizes
    cheapest = np.flatnonzero(costs == np.repeat(np.minimum.reduceat(costs, first), sizes))
    return apply_forest_moves(worker, costs, cheapest[np.searchsorted(cheapest, first)] - first, 1)


def fuse_candidates(
    worker: Worker,
    base: Candidate,
    proposal: np.ndarray,
    overflow_scale: float,
    through_hubs: bool = True,
) -> Candidate:
    """`base`, with the regions of `proposal` that lower its cost plus overflow penalty."""
    choices, overflow = base.choices.copy(), worker.compute_overflow(base.profile)
    worker.fuse_proposal(
        choices,
        proposal,
        overflow,
        worker.active_prices,
        worker.compute_penalty_weight(overflow_scale),
        through_hubs,
    )
    return worker.submit_choices(choices)


def repair_candidate(worker: Worker, start: Candidate, overflow_scale: float) -> Candidate:
    """Local search from `start` toward a feasible candidate, with a growing overflow penalty."""
    if not len(worker.constraints.times):
        return worker.submit_choices(
            apply_forest_moves(worker, worker.costs, start.choices, worker.iterations.forest_moves)
        )
    random, prices, total = worker.random, worker.prices.copy(), worker.total_price
    choices, candidate, best = start.choices.copy(), start, start
    while overflow_scale > _MIN_OVERFLOW_SCALE and not worker.state.is_finished:
        times, overflow = worker.constraints.times, worker.compute_overflow(candidate.profile)
        penalty_weight, current = worker.compute_penalty_weight(overflow_scale), prices[times]
        for _ in range(worker.iterations.forest_moves):
            marginal = np.maximum(current + penalty_weight * overflow, 0.0)
            trial_prices = current + random.random() * (marginal - current)
            trial_prices *= 0.7 + 0.6 * random.random()
            proposal = worker.apply_forest_move(worker.compute_priced_costs(trial_prices), choices)
            worker.fuse_proposal(choices, proposal, overflow, current, penalty_weight)
            current = current + np.clip(
                0.3 * penalty_weight * overflow, -0.3 * current, 0.1 * total
            )
        prices[times] = current
        candidate = worker.submit_choices(choices)
        best = min(best, candidate)
        overflow_scale /= 2
    # Treat the limit as a hard constraint: remove overflow at any cost, and use remaining memory.
    for attempt in range(1, 7):
        if worker.state.is_finished:
            break
        times, overflow = worker.constraints.times, worker.compute_overflow(candidate.profile)
        for _ in range(worker.iterations.forest_moves):
            trial_prices = prices[times] * 2 * random.random()
            trial_prices += (overflow > 0) * total * attempt * attempt * random.random()
            proposal = worker.apply_forest_move(worker.compute_priced_costs(trial_prices), choices)
            worker.fuse_proposal(choices, proposal, overflow, np.zeros(len(times)), 1e6 * total)
        candidate = worker.submit_choices(choices)
        best = min(best, candidate)
        if candidate.is_feasible:
            break
    return best
