"""The solver's entry point: presolve, search, postsolve."""

import time
from collections.abc import Callable

import numpy as np

from .deterministic_search import run_deterministic_search
from .memory import MemoryModel, compute_peak
from .presolve import ContradictionError, ReducibleProblem
from .problem import Problem, Solution
from .state import SearchState, StopCriteria
from .timed_search import run_timed_search


def solve(
    problem: Problem,
    *,
    time_limit: float | None = None,
    effort: float = 1.0,
    gap: float = 1e-4,
    cutoff: float = np.inf,
    progress: Callable[[float, float], None] | None = None,
) -> Solution:
    """Find the cheapest choices that fit in memory, and a lower bound on their cost.

    Args:
        problem: The node costs, edge tables, live ranges and memory limit.
        time_limit: Seconds to search, in threads; Ctrl-C ends the search early. With None, the
            search is single-threaded and deterministic.
        effort: Scales the work budget when `time_limit` is None.
        gap: The search stops once `cost - bound <= gap * cost`.
        cutoff: The search stops once the lower bound reaches this cost.
        progress: Called with `(cost, bound)` when either improves, possibly from another thread.

    Returns:
        The best solution. If none fits, `fits` is False and the solution has the lowest peak
        found; `lower_bound` is infinite if the problem is proven infeasible.

    >>> from shardplan.planner.solver import Edge
    >>> differ = 1 - np.eye(2)
    >>> solve(Problem([np.array([0.0, 3]), np.array([2.0, 0])], [Edge(0, 1, differ)])).cost
    1.0
    """
    deadline = None if time_limit is None else time.monotonic() + time_limit
    criteria = StopCriteria(gap, cutoff, effort, deadline, progress)
    limit = np.inf if problem.limit is None else problem.limit
    reducible = ReducibleProblem(problem)
    try:
        reducible.merge_determined()
    except ContradictionError:
        choices = np.zeros(len(problem.costs), np.int64)
        return Solution(choices, np.inf, np.inf, compute_peak(problem.live_ranges, choices), False)

    state = _create_constrained_state(reducible, problem, criteria)
    if state is None:
        reducible.eliminate_chains()
        core = reducible.build_core()
        state = SearchState(core, MemoryModel((), core, np.inf), criteria)
    if not state.core.graph.node_count:
        state.raise_bound(state.best.cost if state.best.is_feasible else np.inf)
    elif deadline is None:
        run_deterministic_search(state)
    else:
        run_timed_search(state)
    choices, cost = reducible.expand_choices(state.core, state.best.choices), state.best.cost
    peak = compute_peak(problem.live_ranges, choices)
    fits = bool(peak <= limit and cost < np.inf)
    bound = min(state.bound, cost) if fits else state.bound
    if progress and fits:
        progress(cost, bound)
    return Solution(choices, cost, bound, peak, fits)


def _create_constrained_state(
    reducible: ReducibleProblem, problem: Problem, criteria: StopCriteria
) -> SearchState | None:
    """The initial state of a memory-constrained search, or None if the limit cannot bind."""
    if problem.limit is None:
        return None
    reducible.drop_dominated(problem.live_ranges)
    core = reducible.build_core()
    memory = MemoryModel(reducible.remap_live_ranges(problem.live_ranges), core, problem.limit)
    return SearchState(core, memory, criteria) if memory.can_overflow else None
