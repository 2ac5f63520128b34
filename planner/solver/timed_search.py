"""The search with a deadline: one thread per core, all sharing one population."""

import os
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from .exact import solve_ilp
from .phases import find_initial_candidates, find_warm_start, seed_population
from .population import Population
from .prices import optimize_prices
from .repair import find_feasible
from .state import SearchState
from .worker import Worker

# More threads would contend for the GIL between kernels.
MAX_THREADS = 8
# Problems with at most this many table entries are also solved as an integer program.
_MAX_ILP_ENTRIES = 150_000


def run_timed_search(state: SearchState) -> None:
    """Ctrl-C ends the search, and leaves the best candidate so far in `state`."""
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    thread_count, population, tasks = min(core_count or 1, MAX_THREADS), Population(), []
    with ThreadPoolExecutor(thread_count) as pool:
        try:
            find_feasible(state)
            for seed in range(thread_count):
                tasks.append(pool.submit(_run_thread, Worker(state, seed), population, seed == 0))
            wait(tasks, return_when=FIRST_EXCEPTION)
        except KeyboardInterrupt:
            pass
        finally:
            state.criteria.interrupted.set()
    for task in tasks:
        task.result()


def _run_thread(worker: Worker, population: Population, is_leader: bool) -> None:
    """The leader thread also solves the folded problem and the integer program."""
    state = worker.state
    start = find_warm_start(worker) if is_leader and not state.is_finished else None
    if start:
        seed_population(worker, [start], population, 1)
    # Price optimization may use at most half of the remaining time.
    reserved_seconds = 0.5 * state.criteria.get_remaining_seconds()
    candidates = find_initial_candidates(
        worker, should_stop=lambda: state.criteria.get_remaining_seconds() < reserved_seconds
    )
    seed_population(worker, candidates, population, 4)
    worker.tighten_bound(40, 1e-5)
    round_count = 0
    while not state.is_finished:
        population.run_round(worker)
        round_count += 1
        if round_count == 30 and is_leader and worker.graph.entry_count <= _MAX_ILP_ENTRIES:
            solve_ilp(worker, 0.7 * state.criteria.get_remaining_seconds(), max_nodes=10**9)
            population.add_candidate(state.best)
        if round_count % 60 == 0:
            candidates, work_limit = [*candidates[-100:], *population.members], 1.1 * worker.work
            optimize_prices(
                worker,
                candidates,
                should_stop=lambda work_limit=work_limit: worker.work > work_limit,
            )
            worker.tighten_bound(100, 1e-6)
