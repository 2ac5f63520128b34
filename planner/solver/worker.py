"""One search thread's buffers and basic operations."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .memory import ActiveConstraints, compute_memory_costs
from .messages import FREE, extrapolate_messages, fix_nodes, sweep_messages
from .moves import fuse_proposal, grow_forest, solve_forest
from .state import Candidate, SearchState

# The work units charged for the Python overhead of one kernel call.
_WORK_PER_CALL = 30_000
_HUB_DEGREE = 12


class IterationCounts(NamedTuple):
    """The numbers of message passes and of forest moves in each search step."""

    passes_per_restart: int
    passes_per_batch: int
    forest_moves: int


QUICK, THOROUGH = IterationCounts(6, 2, 2), IterationCounts(12, 3, 4)


class Worker:
    """`prices` has an entry per time. It is nonzero only at active times, which have overflowed.

    With `prunes`, a choice that alone exceeds the limit at an active time is forbidden.
    """

    def __init__(
        self, state: SearchState, seed: int | np.random.Generator = 0, prunes: bool = True
    ) -> None:
        self.state, self.memory, self.graph = state, state.memory, state.core.graph
        self.random = np.random.default_rng(seed)
        self.iterations = QUICK if state.criteria.deadline is None else THOROUGH
        # The random perturbation of the rounding order, which is by descending degree.
        self.noise = 0.0 if seed == 0 else 1.0
        self.work, self._prunes = 0, prunes
        self.costs = self.graph.costs.copy()
        self.constraints: ActiveConstraints = self.memory.build_constraints(np.zeros(0, np.int64))
        self.prices = np.zeros(len(self.memory.start_times))
        self.messages = np.zeros(self.graph.message_offset[-1])
        self._previous_messages = self.messages.copy()
        self.all_free = np.full(self.graph.node_count, FREE)
        self._row_buffers = [self.graph.allocate_row() for _ in range(3)]
        self._node_buffers = tuple(np.zeros((4, self.graph.node_count), np.int64))

    @property
    def active_prices(self) -> np.ndarray:
        return self.prices[self.constraints.times]

    @property
    def total_price(self) -> float:
        """The cost of a byte that is always live. Never zero, since penalties scale with it."""
        cost = self.state.best.cost
        return (
            float(self.prices.sum())
            or 1e-2 * (cost if 0 < cost < np.inf else 1.0) / self._max_capacity
        )

    @property
    def capacity_cost(self) -> float:
        """The price of all available bytes. A Lagrangian bound minus this is a valid bound."""
        # The margin keeps rounding in the addition and subtraction from raising the bound.
        return float((self.active_prices * self.constraints.capacity).sum()) * (1 + 1e-13)

    @property
    def _max_capacity(self) -> float:
        return float(self.constraints.capacity.max(initial=1.0))

    def compute_penalty_weight(self, overflow_scale: float) -> float:
        """The slope that doubles the price at an overflow of `overflow_scale` times capacity."""
        return self.total_price / (overflow_scale * self._max_capacity)

    def compute_priced_costs(self, prices: np.ndarray) -> np.ndarray:
        """The node costs plus memory costs, given a price for each active time."""
        self.work += _WORK_PER_CALL + len(self.costs) + len(self.constraints.usages)
        return self.costs + compute_memory_costs(self.constraints, self.graph.first_choice, prices)

    def submit_choices(self, choices: np.ndarray) -> Candidate:
        """Submit `choices`. If their peak exceeds the limit, its time becomes active."""
        candidate = self.state.submit_choices(choices)
        peak = int(candidate.profile.argmax())
        if candidate.excess and peak not in self.constraints.times:
            self.constraints = self.memory.build_constraints(
                np.union1d(self.constraints.times, [peak])
            )
            # Until a candidate fits, the lowest peak may need an oversized choice.
            if self._prunes and self.state.best.is_feasible:
                self.costs[self.memory.find_oversized_choices(peak)] = np.inf
        self.work += 2 * _WORK_PER_CALL + 20 * len(choices)
        return candidate

    def _iterate_passes(
        self, costs: np.ndarray, messages: np.ndarray, choices: np.ndarray, count: int
    ) -> Iterator[float]:
        """Sweep forward and backward up to `count` times, yielding the bound on the free nodes."""
        bound = 0.0
        for done in range(count):
            if done:
                extrapolate_messages(
                    messages, self._previous_messages, min(0.9, (done - 1) / (done + 1))
                )
            for step in (1, -1):
                bound, work = sweep_messages(
                    self.graph, costs, messages, choices, step, *self._row_buffers
                )
                self.work += _WORK_PER_CALL + work
            yield bound
            if self.state.is_finished:
                return

    def tighten_bound(self, count: int, tolerance: float) -> None:
        """Raise the lower bound under the current prices until it stalls."""
        costs = self.compute_priced_costs(self.active_prices)
        offset = self.state.core.constant - self.capacity_cost
        best, stalled = -np.inf, 0
        for bound in self._iterate_passes(costs, self.messages, self.all_free, count):
            bound += offset
            self.state.raise_bound(bound)
            stalled = 0 if bound - best > tolerance * abs(bound) else stalled + 1
            best = max(best, bound)
            if stalled == 3:
                break

    def pass_messages(
        self, costs: np.ndarray, messages: np.ndarray, choices: np.ndarray, count: int
    ) -> None:
        for _ in self._iterate_passes(costs, messages, choices, count):
            pass

    def fix_nodes(
        self, costs: np.ndarray, messages: np.ndarray, choices: np.ndarray, nodes: np.ndarray
    ) -> None:
        fix_nodes(self.graph, costs, messages, choices, nodes, self._row_buffers[0])

    def apply_forest_move(self, costs: np.ndarray, choices: np.ndarray) -> np.ndarray:
        """The best choices that differ from `choices` only on a random induced forest."""
        members, parent, *scratch = self._node_buffers
        roots, samples = self.random.permutation(len(choices)), self.random.random(len(choices))
        count = grow_forest(self.graph, roots, samples, members, parent, *scratch)
        new_choices = choices.copy()
        self.work += 2 * _WORK_PER_CALL + solve_forest(
            self.graph, members[:count], parent, costs.copy(), new_choices, self._row_buffers[0]
        )
        return new_choices

    def fuse_proposal(
        self,
        choices: np.ndarray,
        proposal: np.ndarray,
        overflow: np.ndarray,
        prices: np.ndarray,
        penalty_weight: float,
        through_hubs: bool = True,
    ) -> None:
        order = self.random.permutation(np.flatnonzero(choices != proposal))
        max_degree = len(choices) if through_hubs else _HUB_DEGREE
        scratch = np.zeros(len(overflow) + 1), *self._node_buffers[:3]
        fuse_proposal(
            self.graph,
            self.constraints,
            choices,
            proposal,
            order,
            overflow,
            prices,
            penalty_weight,
            max_degree,
            *scratch,
        )

    def compute_overflow(self, profile: np.ndarray) -> np.ndarray:
        return profile[self.constraints.times] - self.memory.limit
