"""The Lagrangian relaxation: the problem with memory prices instead of a memory limit."""

from dataclasses import replace

import numpy as np

from .memory import MemoryModel
from .proposals import round_messages
from .state import SearchState
from .worker import Worker

# The work units charged for eliminating a node, and for packing a table entry.
_WORK_PER_NODE, _WORK_PER_ENTRY = 15_000, 8


class Relaxation:
    """Solves a worker's problem at its current prices, reusing the messages between calls."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.messages: np.ndarray | None = None

    def find_choices(self) -> np.ndarray:
        """Raise the bound, and return choices that are cheap under the prices."""
        worker = self._worker
        costs = worker.compute_priced_costs(worker.active_prices)
        if worker.state.criteria.deadline is not None:
            # Chain elimination holds the GIL, which would stall the other threads.
            if self.messages is not None:
                worker.messages = self.messages.copy()
            worker.tighten_bound(12, 1e-4)
            self.messages = worker.messages
            return round_messages(worker, costs, worker.noise)
        return self.round_choices(self.tighten_bound(costs, 40))

    def round_choices(self, inner: Worker) -> np.ndarray:
        """Round the messages of `inner`, a result of `tighten_bound`, to choices."""
        worker = self._worker
        initial_work, core = inner.work, inner.state.core
        choices = round_messages(inner, inner.costs, worker.noise)
        worker.work += inner.work - initial_work
        return core.reducible.expand_choices(core, choices)[worker.state.core.nodes]

    def tighten_bound(self, costs: np.ndarray, passes: int) -> Worker:
        """Raise the bound on a copy with chains eliminated, where messages converge much faster.

        Returns the copy's worker. The copy's structure does not depend on the prices.
        """
        worker, state = self._worker, self._worker.state
        rows = np.split(costs, worker.graph.first_choice[1:-1])
        reducible = state.core.reducible.replace_costs(dict(zip(state.core.nodes.tolist(), rows)))
        reducible.eliminate_chains()
        core = reducible.build_core()
        capacity_cost = worker.capacity_cost
        criteria = replace(
            state.criteria, cutoff=state.sufficient_bound + capacity_cost, progress=None
        )
        inner = Worker(SearchState(core, MemoryModel((), core, np.inf), criteria), worker.random)
        if self.messages is not None:
            inner.messages = self.messages.copy()
        inner.tighten_bound(passes, 1e-4)
        self.messages = inner.messages
        state.raise_bound(inner.state.bound - capacity_cost)
        worker.work += (
            inner.work + _WORK_PER_NODE * len(rows) + _WORK_PER_ENTRY * len(core.graph.entries)
        )
        return inner
