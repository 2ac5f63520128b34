"""A population of candidates, improved by re-solving subgraphs and by crossover."""

import threading

import numpy as np

from .proposals import (
    round_messages,
    select_neighbourhood,
    select_non_hubs,
    select_with_some_hubs,
    solve_subgraph,
)
from .repair import MAX_OVERFLOW_SCALE, fuse_candidates, repair_candidate
from .state import Candidate
from .worker import Worker

_POPULATION_SIZE = 6


class Population:
    """Sorted best first. A child replaces only its parent, which preserves diversity."""

    def __init__(self) -> None:
        self.members: list[Candidate] = []
        self._lock = threading.Lock()

    def add_candidate(self, candidate: Candidate, parent: Candidate | None = None) -> None:
        with self._lock:
            if all(candidate.rank != member.rank for member in self.members):
                others = [member for member in self.members if member is not parent]
                self.members = sorted([*others, candidate])[:_POPULATION_SIZE]

    def run_round(self, worker: Worker) -> None:
        if worker.random.random() < 0.12:
            self._add_restart(worker)
        else:
            self._add_offspring(worker)

    def _add_restart(self, worker: Worker) -> None:
        """Add a candidate solved from scratch under perturbed prices."""
        costs, messages = _perturb_costs(worker), worker.messages
        worker.messages = messages.copy()
        worker.pass_messages(
            costs, worker.messages, worker.all_free, worker.iterations.passes_per_restart
        )
        choices = round_messages(worker, costs, noise=2.0)
        worker.messages = messages
        self.add_candidate(
            repair_candidate(worker, worker.submit_choices(choices), MAX_OVERFLOW_SCALE)
        )

    def _add_offspring(self, worker: Worker) -> None:
        random, members = worker.random, self.members
        parent = members[int(len(members) * random.random() * random.random())]
        mate = members[random.integers(len(members))]
        kind = random.integers(6)
        if kind == 0 and mate is not parent:
            proposal = mate.choices
        else:
            if kind == 1 and mate is not parent:
                free = parent.choices != mate.choices
            else:
                regions = (
                    select_non_hubs,
                    select_with_some_hubs,
                    select_non_hubs,
                    select_neighbourhood,
                )
                free = regions[kind % 4](worker)
            proposal = solve_subgraph(worker, _perturb_costs(worker), parent.choices, free)
        overflow_scale = 1 / 2 ** int(random.integers(5))
        child = repair_candidate(
            worker, fuse_candidates(worker, parent, proposal, overflow_scale), overflow_scale
        )
        if child < parent:
            self.add_candidate(child, parent)


def _perturb_costs(worker: Worker) -> np.ndarray:
    factors = 0.6 + 0.8 * worker.random.random(len(worker.constraints.times) + 1)
    return worker.compute_priced_costs(worker.active_prices * factors[0] * factors[1:])
