"""The phases that the deterministic search and the timed search share."""

from collections.abc import Callable
from dataclasses import replace
from itertools import permutations

import numpy as np

from .folding import fold_problem
from .population import Population
from .prices import optimize_prices
from .proposals import round_messages
from .repair import MAX_OVERFLOW_SCALE, find_feasible, fuse_candidates, repair_candidate
from .state import Candidate, SearchState
from .worker import THOROUGH, Worker

# The `overflow_scale` at which candidates are spliced.
_SPLICE_OVERFLOW_SCALE = 0.05


def compute_work_budget(worker: Worker, per_entry: float) -> float:
    """One message pass over the graph takes about one work unit per table entry."""
    return worker.state.criteria.effort * (1e8 + per_entry * worker.graph.entry_count)


def find_initial_candidates(worker: Worker, should_stop: Callable[[], bool]) -> list[Candidate]:
    """Also optimizes `worker.prices`, until they converge or `should_stop()` is true."""
    state = worker.state
    candidates = [state.best] if state.best.is_feasible else []
    if state.memory.can_overflow:
        optimize_prices(worker, candidates, should_stop)
    else:
        worker.tighten_bound(40, 1e-5)
        candidates.append(worker.submit_choices(round_messages(worker, worker.costs, worker.noise)))
    return candidates


def find_warm_start(worker: Worker) -> Candidate | None:
    """Set the prices and return a candidate from the folded problem, or None if it has none."""
    state, folding = worker.state, fold_problem(worker.state.core)
    if folding is None:
        return None
    memory = state.memory.fold_nodes(folding.folded_node, folding.core.graph.sizes)
    folded_state = SearchState(
        folding.core, memory, replace(state.criteria, cutoff=np.inf, progress=None)
    )
    find_feasible(folded_state)
    # A choice that is too large for all layers at once may still fit in some of them.
    folded_worker = Worker(folded_state, worker.random, prunes=False)
    folded_worker.iterations = THOROUGH
    budget = compute_work_budget(folded_worker, 180)
    candidates = find_initial_candidates(
        folded_worker, should_stop=lambda: folded_worker.work > budget
    )
    seed_population(folded_worker, candidates, Population(), 2)
    if not folded_state.best.is_feasible:
        return None
    worker.constraints, worker.prices = (
        state.memory.build_constraints(folded_worker.constraints.times),
        folded_worker.prices,
    )
    selected = [*_select_around_limit(folded_worker, candidates), folded_state.best]
    unfolded = [
        worker.submit_choices(candidate.choices[folding.folded_node]) for candidate in selected
    ]
    return _select_best(
        worker, unfolded + _splice_candidates(worker, unfolded), 1, _SPLICE_OVERFLOW_SCALE
    )[0]


def _select_around_limit(worker: Worker, candidates: list[Candidate]) -> list[Candidate]:
    """The two cheapest candidates on each side of the memory limit, at the worker's prices."""
    over = [candidate for candidate in candidates if candidate.excess]
    under = [candidate for candidate in candidates if not candidate.excess]
    return [best for side in (over, under) for best in _select_best(worker, side, 2, 1e3)]


def _splice_candidates(worker: Worker, candidates: list[Candidate]) -> list[Candidate]:
    """A price affects equal layers equally, but the optimum may mix choices across layers."""
    return [
        fuse_candidates(worker, base, other.choices, _SPLICE_OVERFLOW_SCALE, through_hubs)
        for base, other in permutations(candidates, 2)
        if bool(base.excess) != bool(other.excess)
        for through_hubs in (True, False)
    ]


def seed_population(
    worker: Worker, candidates: list[Candidate], population: Population, count: int
) -> None:
    for candidate in _select_best(worker, candidates, count, 1):
        population.add_candidate(repair_candidate(worker, candidate, MAX_OVERFLOW_SCALE))
    for candidate in _select_best(
        worker,
        _splice_candidates(worker, _select_around_limit(worker, candidates)),
        1,
        _SPLICE_OVERFLOW_SCALE,
    ):
        population.add_candidate(repair_candidate(worker, candidate, _SPLICE_OVERFLOW_SCALE))


def _select_best(
    worker: Worker, candidates: list[Candidate], count: int, overflow_scale: float
) -> list[Candidate]:
    penalty_weight = worker.compute_penalty_weight(overflow_scale)

    def compute_penalized_cost(candidate: Candidate) -> float:
        prices = np.maximum(
            worker.active_prices + penalty_weight * worker.compute_overflow(candidate.profile), 0
        )
        return candidate.cost + float((prices * prices).sum()) / (2 * penalty_weight)

    return sorted(
        {candidate.rank: candidate for candidate in candidates}.values(), key=compute_penalized_cost
    )[:count]
