"""Exact reductions that shrink a problem before the search, and their inverse (postsolve)."""

import copy
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .graph import ArcGraph, pack_graph
from .problem import LiveRange, Problem
from .tables import InternedTables, transpose_table

# The maximum additions to eliminate one node. It also bounds the size of the resulting table.
_MAX_ELIMINATION = 2**25


class ContradictionError(Exception):
    """Every choice of some node leads to a forbidden entry."""


class _Substitution(NamedTuple):
    """Postsolve sets `node` to `choice_map[choice of leader]`. `leader` may be `node` itself."""

    node: int
    leader: int
    choice_map: np.ndarray


class _Elimination(NamedTuple):
    """Postsolve selects the cheapest choice of `node`, given its neighbours' choices."""

    node: int
    costs: np.ndarray
    neighbours: dict[int, int]


class CoreProblem(NamedTuple):
    """The problem after presolve. `nodes` maps the nodes of `graph` to their original indices."""

    graph: ArcGraph
    nodes: np.ndarray
    constant: float
    reducible: "ReducibleProblem"


class ReducibleProblem:
    """A problem's nodes and edges in a form that can be rewritten. It ignores memory."""

    def __init__(self, problem: Problem) -> None:
        self.tables = InternedTables()
        self.node_count = len(problem.costs)
        self.costs = {node: np.asarray(row, np.float64) for node, row in enumerate(problem.costs)}
        # The rows of table `neighbours[a][b]` are the choices of a.
        self.neighbours: dict[int, dict[int, int]] = {node: {} for node in self.costs}
        self.constant = 0.0
        self._steps: list[_Substitution | _Elimination] = []
        interned: dict[int, tuple[int, np.ndarray]] = {}
        for a, b, table in problem.edges:
            if id(table) not in interned:
                # Keeping the array keeps its id from being reused.
                interned[id(table)] = self.tables.intern_array(table), table
            self._add_edge(a, b, interned[id(table)][0])

    def replace_costs(self, costs: dict[int, np.ndarray]) -> "ReducibleProblem":
        """A copy with new node `costs`, whose `expand_choices` undoes only later reductions."""
        clone = copy.copy(self)
        clone.costs, clone.tables, clone._steps = costs, self.tables.copy(), []
        clone.neighbours = {node: dict(others) for node, others in self.neighbours.items()}
        return clone

    def merge_determined(self) -> None:
        """Drop impossible choices, and merge each node into a neighbour that determines it."""
        supports: dict[int, tuple[np.ndarray | None, np.ndarray | None]] = {}
        queue, queued = deque(self.costs), set(self.costs)
        has_forbidden = self.tables.has_forbidden

        def enqueue_nodes(nodes: list[int]) -> None:
            unqueued = [node for node in nodes if node not in queued]
            queue.extend(unqueued)
            queued.update(unqueued)

        while queue:
            node = queue.popleft()
            queued.remove(node)
            if node not in self.costs:
                continue
            costs, followers = self.costs[node], []
            for other, table in self.neighbours[node].items():
                if has_forbidden[table]:
                    if table not in supports:
                        supports[table] = _compute_support(self.tables[table])
                    forbidden_rows, partner = supports[table]
                    if forbidden_rows is not None:
                        costs = costs + forbidden_rows
                    elif partner is not None:
                        followers.append(other)
            if np.inf in costs.tolist():
                enqueue_nodes(
                    [o for o, table in self.neighbours[node].items() if has_forbidden[table]]
                )
                self._restrict_choices(node, np.flatnonzero(costs < np.inf))
                enqueue_nodes([node])
            elif len(costs) == 1:
                enqueue_nodes(list(self.neighbours[node]))
                self._fix_node(node)
            else:
                for follower in followers:
                    # An earlier merge may have changed this table; the next visit handles it.
                    _, partner = supports.get(self.neighbours[node][follower], (None, None))
                    if partner is None:
                        continue
                    # Of two nodes that determine each other, keep the one of higher degree.
                    # Otherwise a hub's edges would be moved once for every node of a chain.
                    has_higher_degree = len(self.neighbours[follower]) > len(self.neighbours[node])
                    if has_higher_degree and sorted(partner.tolist()) == [
                        *range(len(self.costs[follower]))
                    ]:
                        enqueue_nodes([follower])
                    else:
                        enqueue_nodes(list(self.neighbours[follower]))
                        self._merge_node(follower, node, partner)

    def eliminate_chains(self) -> None:
        """Repeatedly eliminate nodes with at most two neighbours, by minimizing over them."""
        queue = deque(self.costs)
        while queue:
            node = queue.popleft()
            if node not in self.costs or len(self.neighbours[node]) > 2:
                continue
            sizes = [len(self.costs[other]) for other in self.neighbours[node]]
            if math.prod(sizes) * max(len(self.costs[node]), 256) > _MAX_ELIMINATION:
                continue
            costs, neighbours = self._remove_node(node)
            self._steps.append(_Elimination(node, costs, neighbours))
            queue.extend(neighbours)
            match list(neighbours.items()):
                case [(a, to_a), (b, to_b)]:
                    self._add_edge(
                        a, b, self.tables.compose_tables(transpose_table(to_a), costs, to_b)
                    )
                case [(a, to_a)]:
                    self.costs[a] = self.costs[a] + (self.tables[to_a] + costs[:, None]).min(axis=0)
                case _:
                    self.constant += float(costs.min())

    def build_core(self) -> CoreProblem:
        # Long chains follow program order, so one sweep in that order propagates along them.
        nodes = sorted(self.costs)
        graph = pack_graph(nodes, self.costs, self.neighbours, self.tables)
        return CoreProblem(graph, np.array(nodes, np.int64), self.constant, self)

    def remap_live_ranges(self, live_ranges: Sequence[LiveRange]) -> list[LiveRange]:
        """`live_ranges` in terms of the remaining nodes, with node -1 for a fixed node.

        Must be called before `eliminate_chains`.
        """
        leaders = {node: (node, np.arange(len(costs))) for node, costs in self.costs.items()}
        fixed = (-1, np.zeros(1, np.int64))
        for step in reversed(self._steps):
            assert isinstance(step, _Substitution)
            leader, choice_map = leaders.get(step.leader, fixed)
            leaders[step.node] = leader, step.choice_map[choice_map]
        return [
            LiveRange(leaders[node][0], start, end, usage[leaders[node][1]])
            for node, start, end, usage in live_ranges
            if start < end
        ]

    def drop_dominated(self, live_ranges: Sequence[LiveRange]) -> None:
        """From isolated nodes, drop each choice that is dominated in cost and in every usage."""
        criteria = {
            node: [costs] for node, costs in self.costs.items() if not self.neighbours[node]
        }
        if not criteria:
            return
        for live_range in self.remap_live_ranges(live_ranges):
            if live_range.node in criteria:
                criteria[live_range.node].append(live_range.usage)
        fronts: dict[tuple[bytes, ...], np.ndarray] = {}
        for node, rows in criteria.items():
            key = tuple(row.tobytes() for row in rows)
            if key not in fronts:
                fronts[key] = _find_pareto_front(np.array(rows))
            self._restrict_choices(node, fronts[key])
            if len(fronts[key]) == 1:
                self._fix_node(node)

    def expand_choices(self, core: CoreProblem, choices: np.ndarray) -> np.ndarray:
        """Every node's choice, given those of the core."""
        all_choices = np.zeros(self.node_count, np.int64)
        all_choices[core.nodes] = choices
        for step in reversed(self._steps):
            if isinstance(step, _Substitution):
                all_choices[step.node] = step.choice_map[all_choices[step.leader]]
            else:
                costs = step.costs
                for other, table in step.neighbours.items():
                    costs = costs + self.tables[table][:, all_choices[other]]
                all_choices[step.node] = costs.argmin()
        return all_choices

    def _add_edge(self, a: int, b: int, table: int) -> None:
        if a == b:
            self.costs[a] = self.costs[a] + self.tables[table].diagonal()
            return
        if b in self.neighbours[a]:
            table = self.tables.add_tables(self.neighbours[a][b], table)
        self.neighbours[a][b], self.neighbours[b][a] = table, transpose_table(table)

    def _remove_node(self, node: int) -> tuple[np.ndarray, dict[int, int]]:
        for other in self.neighbours[node]:
            del self.neighbours[other][node]
        return self.costs.pop(node), self.neighbours.pop(node)

    def _restrict_choices(self, node: int, allowed: np.ndarray) -> None:
        if not len(allowed):
            raise ContradictionError
        self._steps.append(_Substitution(node, node, allowed))
        self.costs[node] = self.costs[node][allowed]
        for other, table in self.neighbours[node].items():
            table = self.tables.select_rows(table, allowed)
            self.neighbours[node][other], self.neighbours[other][node] = (
                table,
                transpose_table(table),
            )

    def _fix_node(self, node: int) -> None:
        costs, neighbours = self._remove_node(node)
        self._steps.append(_Substitution(node, node, np.zeros(1, np.int64)))
        self.constant += float(costs[0])
        for other, table in neighbours.items():
            self.costs[other] = self.costs[other] + self.tables[table][0]

    def _merge_node(self, node: int, leader: int, choice_map: np.ndarray) -> None:
        costs, neighbours = self._remove_node(node)
        self._steps.append(_Substitution(node, leader, choice_map))
        self.costs[leader] = self.costs[leader] + costs[choice_map]
        for other, table in neighbours.items():
            self._add_edge(leader, other, self.tables.select_rows(table, choice_map))


def _compute_support(table: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
    """A cost vector that forbids rows with no finite entry, if there are any. Otherwise, each
    row's finite column, if every row has exactly one."""
    allowed = table < np.inf
    counts = allowed.sum(axis=1)
    if not counts.all():
        return np.where(counts, 0.0, np.inf), None
    return None, allowed.argmax(axis=1) if counts.max() == 1 else None


def _find_pareto_front(criteria: np.ndarray) -> np.ndarray:
    """The indices of the non-dominated columns (smaller is better), without duplicates."""
    remaining, front = np.lexsort(criteria), []
    while len(remaining):
        front.append(remaining[0])
        remaining = remaining[(criteria[:, remaining] < criteria[:, remaining[:1]]).any(axis=0)]
    return np.array(front)
