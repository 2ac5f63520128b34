"""Problems in the JSON format of the IOPDDL contest, plain or gzipped."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import NoPlanFitsError, ShardplanError
from .json_rows import read_rows
from .memory import compute_peak
from .problem import Edge, LiveRange, Problem, Solution
from .solve import solve

FORBIDDEN = 10**18


@dataclass(frozen=True)
class FileSolution:
    choices: list[int]
    cost: int
    lower_bound: int
    peak: int
    limit: int | None


@dataclass(frozen=True)
class Instance:
    """A `Problem` with float costs, and the file's exact integer costs."""

    problem: Problem
    node_costs: list[np.ndarray]
    edge_costs: list[np.ndarray]
    limit: int | None

    def compute_exact_cost(self, choices: list[int]) -> int:
        nodes = sum(row.item(choice) for row, choice in zip(self.node_costs, choices))
        return nodes + sum(
            row.item(choices[a] * table.shape[1] + choices[b])
            for row, (a, b, table) in zip(self.edge_costs, self.problem.edges)
        )


def solve_file(
    path: str | Path,
    time_limit: float | None = None,
    progress: Callable[[float, float], None] | None = None,
) -> FileSolution:
    """Solve the problem in a file. The time limit includes reading it.

    Raises `ShardplanError` for an invalid file, and `NoPlanFitsError` if no solution is found.
    """
    started = time.monotonic()
    instance = load_instance(path)
    if time_limit is not None:
        # Expanding and scoring the solution take about a quarter of the time that reading took.
        time_limit = max(0.0, time_limit - 1.25 * (time.monotonic() - started))
    solution = solve(instance.problem, time_limit=time_limit, progress=progress)
    if not solution.fits:
        raise NoPlanFitsError(f"{path}: {_explain_infeasibility(instance, solution)}")
    choices = solution.choices.tolist()
    cost = instance.compute_exact_cost(choices)
    # Costs are integers, so the bound rounds up, after a margin for floating-point error.
    bound = min(cost, math.ceil(solution.lower_bound * (1 - 1e-12)))
    return FileSolution(choices, cost, bound, int(solution.peak), instance.limit)


def load_instance(path: str | Path) -> Instance:
    try:
        return _build_instance(*read_rows(Path(path)))
    except ShardplanError as error:
        raise ShardplanError(f"{path}: {error}") from None


def _explain_infeasibility(instance: Instance, solution: Solution) -> str:
    proven = solution.lower_bound == np.inf
    status = "infeasible" if proven else "no feasible solution was found within the time limit"
    problem = instance.problem
    min_peak = compute_peak(
        problem.live_ranges, np.array([h.usage.argmin() for h in problem.live_ranges])
    )
    if instance.limit is not None and min_peak > instance.limit:
        return (
            f"infeasible: usage_limit is {instance.limit:,}, but the lowest-usage strategy of "
            f"every node already needs {min_peak:,.0f}"
        )
    if solution.cost == np.inf:
        subject = "every solution" if proven else "every solution tried"
        return f"{status}: {subject} has a forbidden cost (10^18 or more)"
    return (
        f"{status}: usage_limit is {instance.limit:,}, and the lowest peak found without a "
        f"forbidden cost is {solution.peak:,.0f}"
    )


def _build_instance(document: Any, rows: list[np.ndarray]) -> Instance:
    costs, usages, intervals = _read_columns(document, "nodes", "costs", "usages", "intervals")
    endpoints, tables = _read_columns(document, "edges", "nodes", "costs")
    limit = document["problem"].get("usage_limit")
    if limit is not None and (type(limit) is not int or not 0 <= limit < 2**64):
        raise ShardplanError(f"usage_limit must be a non-negative 64-bit integer, not {limit!r}")

    @cache
    def to_floats(row: int, *shape: int) -> np.ndarray:
        if rows[row].min() < 0:
            raise ShardplanError(f"costs and usages cannot be negative, found {rows[row].min()}")
        return rows[row].astype(np.float64).reshape(shape)

    @cache
    def to_costs(row: int, *shape: int) -> np.ndarray:
        floats = to_floats.__wrapped__(row, *shape)
        floats[rows[row].reshape(shape) >= FORBIDDEN] = np.inf
        return floats

    sizes = [len(rows[row]) for row in costs]
    live_ranges, edges = [], []
    for node, (size, usage, interval) in enumerate(zip(sizes, usages, intervals)):
        if len(rows[usage]) != size:
            raise ShardplanError(f"node {node} has {size} costs but {len(rows[usage])} usages")
        start, end = _read_pair(rows[interval], "the interval of node", node)
        live_ranges.append(LiveRange(node, start, end, to_floats(usage, size)))
    for edge, (pair, table) in enumerate(zip(endpoints, tables)):
        a, b = _read_pair(rows[pair], "the nodes of edge", edge)
        if not (0 <= a < len(sizes) and 0 <= b < len(sizes)):
            raise ShardplanError(
                f"edge {edge} joins nodes {a} and {b}, but there are only {len(sizes)} nodes"
            )
        if len(rows[table]) != sizes[a] * sizes[b]:
            raise ShardplanError(
                f"edge {edge} has {len(rows[table])} costs, but nodes {a} and {b} have "
                f"{sizes[a]} x {sizes[b]} strategies"
            )
        edges.append(Edge(a, b, to_costs(table, sizes[a], sizes[b])))
    # Float sums above 2^53 are rounded, so a limit that large needs a margin.
    safe_limit = limit if limit is None or limit < 2**53 else limit * (1 - 1e-9)
    node_costs = [to_costs(row, size) for row, size in zip(costs, sizes)]
    problem = Problem(node_costs, edges, live_ranges, safe_limit)
    return Instance(problem, [rows[row] for row in costs], [rows[row] for row in tables], limit)


def _read_columns(document: Any, section: str, *keys: str) -> list[list[int]]:
    """The row indices in `problem.<section>.<key>` for each key. The lengths must be equal."""
    columns = []
    for key in keys:
        value, path = document, ("problem", section, key)
        for depth, part in enumerate(path, 1):
            if not isinstance(value, dict) or part not in value:
                raise ShardplanError(f"the key {'.'.join(path[:depth])!r} is missing")
            value = value[part]
        if not isinstance(value, list):
            raise ShardplanError(f"{section}.{key} must be a list of lists")
        for index, item in enumerate(value):
            if type(item) is not list or not item or type(item[0]) is not int:
                raise ShardplanError(
                    f"{section}.{key}[{index}] must be a non-empty list of integers"
                )
        if columns and len(value) != len(columns[0]):
            raise ShardplanError(
                f"{section}.{keys[0]} has {len(columns[0])} entries but {section}.{key} has "
                f"{len(value)}"
            )
        columns.append([item[0] for item in value])
    return columns


def _read_pair(row: np.ndarray, label: str, index: int) -> list[int]:
    if len(row) != 2:
        raise ShardplanError(f"{label} {index} must be 2 numbers, not {len(row)}")
    return row.tolist()
