"""Memory prices (the Lagrange multipliers of the limit), optimized by a cutting-plane method."""

from collections.abc import Callable

import numpy as np

from .linear import LinearProgram, load_program
from .proposals import apply_forest_moves
from .relaxation import Relaxation
from .state import Candidate
from .worker import Worker


def optimize_prices(
    worker: Worker, candidates: list[Candidate], should_stop: Callable[[], bool]
) -> None:
    """Set `worker.prices` to maximize the lower bound, and append to `candidates`.

    Each trial is the midpoint of the best prices so far and the cutting-plane model's optimum.
    """
    relaxation = Relaxation(worker)
    candidates.append(worker.submit_choices(relaxation.find_choices()))
    centre, messages = worker.prices, relaxation.messages
    bound = -np.inf
    for _ in range(40):
        finite = [candidate for candidate in candidates if candidate.cost < np.inf]
        times = worker.constraints.times
        if not finite or not len(times):
            break
        costs = np.array([candidate.cost for candidate in finite])
        overflows = np.array([worker.compute_overflow(candidate.profile) for candidate in finite])
        value, latest = (
            _compute_lagrangian(costs, overflows, p[times]).min() for p in (centre, worker.prices)
        )
        if latest > value:
            centre, value = worker.prices, latest
        # Messages from poor prices converge slowly under new ones, so they are discarded.
        if latest >= 0.97 * value:
            messages = relaxation.messages
        if worker.state.is_finished or should_stop():
            break
        initial_cap = (costs.min() or costs.max() or 1.0) / (
            overflows + worker.constraints.capacity
        ).max()
        prices, predicted = _solve_master_problem(
            costs, overflows, max(4 * centre.sum(), initial_cap)
        )
        if predicted - value <= 5e-4 * value:
            # The model predicts no improvement. Stop once the bound has also converged.
            if worker.state.bound - bound <= 5e-4 * value:
                break
            prices = centre[times]
        bound = worker.state.bound
        worker.prices, relaxation.messages = np.zeros_like(centre), messages
        worker.prices[times] = 0.5 * (prices + centre[times])
        incumbent = finite[_compute_lagrangian(costs, overflows, worker.active_prices).argmin()]
        candidates += submit_and_fuse(worker, relaxation.find_choices(), incumbent)
    worker.prices = centre
    if messages is not None and worker.messages is relaxation.messages:
        worker.messages = messages


def _compute_lagrangian(costs: np.ndarray, overflows: np.ndarray, prices: np.ndarray) -> np.ndarray:
    return costs + (overflows * prices).sum(axis=1)


def submit_and_fuse(worker: Worker, choices: np.ndarray, incumbent: Candidate) -> list[Candidate]:
    """Submit `choices` and, since rounding can be poor, their fusion into `incumbent`."""
    prices = worker.active_prices
    costs = worker.compute_priced_costs(prices)
    fused = incumbent.choices.copy()
    worker.fuse_proposal(fused, choices, worker.compute_overflow(incumbent.profile), prices, 0.0)
    return [
        worker.submit_choices(choices),
        worker.submit_choices(apply_forest_moves(worker, costs, fused, 2)),
    ]


def _solve_master_problem(
    costs: np.ndarray, overflows: np.ndarray, max_total: float
) -> tuple[np.ndarray, float]:
    """The prices, summing to at most `max_total`, that maximize the minimum Lagrangian cost of
    the candidates, and that cost. `overflows` has a row per candidate and a column per time."""
    byte_unit = float(np.abs(overflows).max()) or 1.0
    unit = float(costs.min()) or float(costs.max()) or 1.0
    candidate_count, time_count = overflows.shape
    matrix = np.block(
        [[-overflows / byte_unit, np.ones((candidate_count, 1))], [np.ones(time_count), 0.0]]
    )
    rows, columns = np.nonzero(matrix)
    upper = np.append(costs, max_total * byte_unit) / unit
    objective = np.append(np.zeros(time_count), -1.0)
    upper_bounds, lower = np.full(time_count + 1, np.inf), np.full(candidate_count + 1, -np.inf)
    highs = load_program(
        LinearProgram(objective, upper_bounds, rows, columns, matrix[rows, columns], lower, upper)
    )
    highs.run()
    solution = np.maximum(highs.getSolution().col_value, 0.0)
    return solution[:-1] * unit / byte_unit, float(solution[-1]) * unit
