"""The best candidate, the lower bound and the stop criteria. Shared by all threads."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from .graph import compute_total_cost
from .memory import MemoryModel
from .presolve import CoreProblem


@dataclass
class StopCriteria:
    """With `deadline=None`, the search stops at a work budget that scales with `effort`."""

    gap: float
    cutoff: float
    effort: float
    deadline: float | None
    progress: Callable[[float, float], None] | None
    interrupted: threading.Event = field(default_factory=threading.Event)

    def get_remaining_seconds(self) -> float:
        if self.interrupted.is_set():
            return 0.0
        return np.inf if self.deadline is None else max(0.0, self.deadline - time.monotonic())


@dataclass(frozen=True, eq=False)
class Candidate:
    choices: np.ndarray
    cost: float
    profile: np.ndarray
    excess: float

    @property
    def rank(self) -> tuple[bool, float, float]:
        """Orders by whether the cost is infinite, then by overflow, then by cost."""
        return self.cost == np.inf, self.excess, self.cost

    def __lt__(self, other: "Candidate") -> bool:
        return self.rank < other.rank

    @property
    def is_feasible(self) -> bool:
        return self.cost < np.inf and self.excess == 0


class SearchState:
    def __init__(self, core: CoreProblem, memory: MemoryModel, criteria: StopCriteria) -> None:
        self.core, self.memory, self.criteria = core, memory, criteria
        self.bound = 0.0
        self._lock = threading.Lock()
        self.best = self.evaluate_choices(np.zeros(core.graph.node_count, np.int64))

    def evaluate_choices(self, choices: np.ndarray) -> Candidate:
        cost = compute_total_cost(self.core.graph, choices) + self.core.constant
        profile = self.memory.compute_profile(choices)
        excess = max(0.0, float(profile.max()) - self.memory.limit)
        return Candidate(choices.copy(), cost, profile, excess)

    def submit_choices(self, choices: np.ndarray) -> Candidate:
        candidate = self.evaluate_choices(choices)
        with self._lock:
            if candidate < self.best:
                self.best = candidate
                self._report_progress()
        return candidate

    def raise_bound(self, bound: float) -> None:
        with self._lock:
            if bound > self.bound:
                self.bound = bound
                self._report_progress()

    @property
    def gap(self) -> float:
        if not self.best.is_feasible:
            return np.inf
        return 1 - self.bound / self.best.cost if self.best.cost else 0.0

    @property
    def sufficient_bound(self) -> float:
        """The lower bound at which the search stops."""
        # The floor on the gap allows for rounding in the bound.
        closing_bound = (
            self.best.cost * (1 - max(self.criteria.gap, 1e-12))
            if self.best.is_feasible
            else np.inf
        )
        return min(closing_bound, self.criteria.cutoff)

    @property
    def is_finished(self) -> bool:
        has_converged = self.bound >= self.sufficient_bound and self.best.cost < np.inf
        return has_converged or self.bound == np.inf or not self.criteria.get_remaining_seconds()

    def _report_progress(self) -> None:
        if self.criteria.progress and self.best.is_feasible:
            self.criteria.progress(self.best.cost, min(self.bound, self.best.cost))
