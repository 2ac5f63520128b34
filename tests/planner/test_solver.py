"""The solver against brute force, and the guarantees on its solutions."""

import itertools
import os
import threading
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardplan.planner.solver import (
    Edge,
    LiveRange,
    Problem,
    deterministic_search,
    solve,
    timed_search,
)
from shardplan.planner.solver.folding import fold_problem
from shardplan.planner.solver.jit import compile_kernel
from shardplan.planner.solver.presolve import ReducibleProblem


def compute_cost(problem, choices):
    nodes = sum(row[choice] for row, choice in zip(problem.costs, choices))
    return nodes + sum(table[choices[a], choices[b]] for a, b, table in problem.edges)


def compute_peak(problem, choices):
    def compute_usage(time):
        return sum(h.usage[choices[h.node]] for h in problem.live_ranges if h.start <= time < h.end)

    return max((compute_usage(holding.start) for holding in problem.live_ranges), default=0)


def list_allowed_solutions(problem):
    """Returns the cost and peak of every assignment without a forbidden entry."""
    assignments = itertools.product(*(range(len(row)) for row in problem.costs))
    costed = ((compute_cost(problem, choices), choices) for choices in assignments)
    return [(cost, compute_peak(problem, choices)) for cost, choices in costed if cost < np.inf]


def make_small_problem(seed, forbidden, limited, unit):
    """Has ties, loops, parallel edges, determined nodes and empty intervals."""
    random = np.random.default_rng(seed)
    sizes = random.choice([1, 2, 3, 4], random.integers(1, 8), p=[0.1, 0.4, 0.4, 0.1])

    def sample_costs(*shape, forbidden=forbidden):
        values = random.integers(0, random.choice([3, 100]), shape) * unit
        return np.where(random.random(shape) < forbidden, np.inf, values)

    edges = []
    for a, b in random.integers(0, len(sizes), (random.integers(0, 4 * len(sizes)), 2)).tolist():
        table = sample_costs(sizes[a], sizes[b])
        if random.random() < forbidden / 2:
            table[random.integers(0, sizes[b], (sizes[a], 1)) != np.arange(sizes[b])] = np.inf
        edges.append(Edge(a, b, table))
    holdings = [
        LiveRange(node, start, start + length, random.integers(0, 20, sizes[node]).astype(float))
        for node, start, length in random.integers(0, [len(sizes), 5, 5], (12, 3)).tolist()
    ]
    problem = Problem(
        [sample_costs(size, forbidden=forbidden / 3) for size in sizes], edges, holdings
    )
    limit = compute_peak(problem, random.integers(0, sizes)) - random.integers(0, 8)
    return Problem(problem.costs, edges, holdings, max(limit, 0.0) if limited else None)


small_problems = st.builds(
    make_small_problem,
    seed=st.integers(0, 2**32),
    forbidden=st.sampled_from([0.0, 0.05, 0.2]),
    limited=st.booleans(),
    unit=st.sampled_from([1.0, 1e-12, 1e9]),
)


def check_against_brute_force(problem, **options):
    limit = np.inf if problem.limit is None else problem.limit
    solutions = list_allowed_solutions(problem)
    optimum = min((cost for cost, peak in solutions if peak <= limit), default=np.inf)
    solution = solve(problem, gap=0, **options)
    assert solution.cost == pytest.approx(compute_cost(problem, solution.choices), rel=1e-12, abs=0)
    assert solution.peak == compute_peak(problem, solution.choices)
    assert solution.lower_bound <= optimum * (1 + 1e-12)
    assert solution.fits == (optimum < np.inf)
    assert (solution.cost < np.inf) == bool(solutions)
    if solution.fits:
        assert solution.peak <= limit
        assert solution.cost == pytest.approx(optimum, rel=1e-12, abs=0)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(small_problems)
def test_equals_brute_force(problem):
    check_against_brute_force(problem)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(small_problems)
def test_equals_brute_force_under_a_time_limit(problem):
    check_against_brute_force(problem, time_limit=600)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(small_problems)
def test_lower_bound_is_valid_without_the_ilp(problem):
    limit = np.inf if problem.limit is None else problem.limit
    optimum = min(
        (c for c, peak in list_allowed_solutions(problem) if peak <= limit), default=np.inf
    )
    with mock.patch.object(deterministic_search, "_MAX_ILP_ENTRIES", -1):
        solution = solve(problem, gap=0, effort=0.05)
    assert solution.lower_bound <= optimum * (1 + 1e-12)


def make_layered_problem(seed, layers, tightness=None, nodes=6, choices=4):
    """A repeated, densely linked layer, with a hub. Too large for brute force or the tiny ILP."""
    random = np.random.default_rng(seed)
    costs = list(random.integers(0, 40, (nodes, choices)).astype(float))
    usages = list(random.integers(1, 30, (nodes, choices)).astype(float))
    links = [
        (a, a + distance, random.integers(1, 20, (choices, choices)) * (1 - np.eye(choices)))
        for a in range(nodes)
        for distance in (1, 2, 3)
    ]
    hub = layers * nodes
    edges = [
        Edge(first + a, min(first + b, hub), table)
        for first in range(0, hub, nodes)
        for a, b, table in [*links, (0, hub, links[0][2])]
    ]
    holdings = [LiveRange(i, i, 2 * hub - i, usages[i % nodes]) for i in range(hub)]
    problem = Problem([*costs * layers, costs[0]], edges, holdings)
    if tightness is None:
        return problem
    min_usage = layers * sum(usage.min() for usage in usages)
    return replace(
        problem, limit=round(min_usage + (1 - tightness) * (solve(problem).peak - min_usage))
    )


# The optima were proved by HiGHS, which takes seconds for each.
@pytest.mark.parametrize(
    ("seed", "layers", "tightness", "optimum"),
    [(1, 8, 0.5, 1024), (2, 8, 0.5, 1283), (4, 8, 0.5, 971), (1, 24, 0.6, 3325)],
)
def test_search_comes_close_to_the_optimum(seed, layers, tightness, optimum):
    problem = make_layered_problem(seed, layers, tightness)
    solution = solve(problem)
    assert solution.fits
    assert solution.cost == compute_cost(problem, solution.choices)
    assert 0.95 * optimum <= solution.lower_bound <= optimum <= solution.cost <= 1.01 * optimum


def test_only_repeated_layers_fold():
    assert fold_problem(ReducibleProblem(make_layered_problem(0, 3)).build_core()) is None
    few, many = (
        fold_problem(ReducibleProblem(make_layered_problem(0, n)).build_core()) for n in (40, 80)
    )
    assert few.core.graph.node_count == many.core.graph.node_count


@pytest.mark.parametrize("layers", [8, 40])
def test_solution_depends_on_neither_clock_nor_cores(layers, monkeypatch):
    problem = make_layered_problem(2, layers, tightness=0.5)
    first = solve(problem, effort=0.3)
    monkeypatch.setattr(time, "monotonic", itertools.count(step=1000).__next__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    second = solve(problem, effort=0.3)
    assert first.choices.tolist() == second.choices.tolist()
    assert first.lower_bound == second.lower_bound


def test_cutoff_stops_early_with_a_solution_that_fits():
    problem = make_layered_problem(3, 8, tightness=0.7)
    full = solve(problem, effort=0.3)
    truncated = solve(problem, cutoff=full.cost / 2)
    assert full.cost / 2 <= truncated.lower_bound < full.lower_bound
    assert truncated.fits
    assert truncated.cost == compute_cost(problem, truncated.choices)


@pytest.mark.parametrize("time_limit", [None, 600])
def test_least_peak_is_returned_when_nothing_fits(time_limit):
    problem = replace(make_layered_problem(4, 20), limit=1.0)
    solution = solve(problem, time_limit=time_limit)
    assert not solution.fits
    assert solution.lower_bound == np.inf
    assert solution.peak == sum(holding.usage.min() for holding in problem.live_ranges)


def test_zero_time_limit_still_gives_a_solution_that_fits():
    assert solve(make_layered_problem(5, 8, tightness=0.9), time_limit=0).fits


def test_progress_only_improves_and_ends_at_the_solution():
    updates = []
    problem = make_layered_problem(6, 8, tightness=0.5)
    solution = solve(problem, effort=0.3, progress=lambda *values: updates.append(values))
    costs, bounds = map(list, zip(*updates))
    assert costs == sorted(costs, reverse=True)
    assert bounds == sorted(bounds)
    assert updates[-1] == (solution.cost, solution.lower_bound)


def test_ctrl_c_keeps_the_best_so_far(monkeypatch):
    bounded = threading.Event()

    def raise_interrupt(*_, **__):
        bounded.wait()
        raise KeyboardInterrupt

    monkeypatch.setattr(timed_search, "wait", raise_interrupt)
    problem = make_layered_problem(7, 8, tightness=0.5)
    solution = solve(problem, time_limit=600, progress=lambda _, bound: bound and bounded.set())
    assert solution.fits
    assert 0 < solution.lower_bound <= solution.cost == compute_cost(problem, solution.choices)


def test_empty_problem():
    solution = solve(Problem([], [], limit=0))
    assert (solution.cost, solution.fits, len(solution.choices)) == (0, True, 0)


def test_kernels_work_without_a_cache_directory():
    # As in a read-only install, numba has no cache directory for a function without a file.
    assert compile_kernel(eval("lambda x: x + 1"))(1) == 2
