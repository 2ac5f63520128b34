"""The deterministic search: one thread, with a budget in work units instead of time."""

from collections.abc import Callable

import numpy as np

from .exact import solve_ilp
from .phases import compute_work_budget, find_initial_candidates, find_warm_start, seed_population
from .population import Population
from .prices import submit_and_fuse
from .relaxation import Relaxation
from .repair import find_feasible
from .state import Candidate, SearchState
from .worker import Worker

# Problems with at most this many table entries are also solved as an integer program.
_MAX_ILP_ENTRIES = 2_000
# While the gap exceeds _WIDE_GAP, the work budget is multiplied by _BUDGET_FACTOR.
_WIDE_GAP, _BUDGET_FACTOR = 0.005, 4
# If the gap after the warm start from the folded problem exceeds this, the full search runs.
_MAX_FOLDED_GAP = 0.02


def run_deterministic_search(state: SearchState) -> None:
    worker, population = Worker(state), Population()
    is_small = worker.graph.entry_count <= _MAX_ILP_ENTRIES
    if not is_small and (start := find_warm_start(worker)):
        _refine_warm_start(worker, start, population)
        if state.gap <= _MAX_FOLDED_GAP:
            _improve_population(worker, population, lambda: compute_work_budget(worker, 15))
            return
    find_feasible(state)
    if state.is_finished:
        return

    def get_budget() -> float:
        return compute_work_budget(worker, 60) * (_BUDGET_FACTOR if state.gap > _WIDE_GAP else 1)

    candidates = find_initial_candidates(
        worker, should_stop=lambda: worker.work > 0.8 * get_budget()
    )
    if is_small:
        solve_ilp(worker, np.inf, max_nodes=2_000)
    seed_population(worker, candidates, population, 2)
    _improve_population(worker, population, get_budget)


def _refine_warm_start(worker: Worker, start: Candidate, population: Population) -> None:
    """Bound the full problem at the folded problem's prices, and let its layers differ."""
    candidates = [start]
    if worker.memory.can_overflow:
        relaxation = Relaxation(worker)
        inner = relaxation.tighten_bound(worker.compute_priced_costs(worker.active_prices), 16)
        if worker.state.bound < (1 - _WIDE_GAP) * start.cost:
            # Folding may have merged nodes that are only locally equivalent.
            candidates += submit_and_fuse(worker, relaxation.round_choices(inner), start)
    else:
        worker.tighten_bound(20, 1e-5)
    seed_population(worker, candidates, population, 1)


def _improve_population(
    worker: Worker, population: Population, get_budget: Callable[[], float]
) -> None:
    def can_run_round() -> bool:
        # One round takes at most 15 work units per table entry, and must fit in the budget.
        return (
            not worker.state.is_finished
            and worker.work + 15 * worker.graph.entry_count < get_budget()
        )

    if can_run_round():
        worker.tighten_bound(8, 1e-4)
    while can_run_round():
        population.run_round(worker)
