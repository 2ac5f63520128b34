"""Selects the cheapest recomputation that fits a memory budget."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...cluster import Cluster, format_bytes
from ...cost_model import CostModel, KernelWork
from ...graph.analysis.batch_size import list_batch_sizes
from ...graph.ir import Graph, Node, Value
from ...graph.mutable_graph import MutableGraph
from ...ops_info import Fusion
from .footprint import Footprint, FootprintEstimator
from .min_cut import MinCutProblem
from .residuals import Residuals

# Penalties per saved byte, in bytes of traffic. The last outweighs any recomputation cost.
_MEMORY_PENALTIES = 0, *(2 ** (n / 2) for n in range(0, 15)), 2**9, 2**11, 2**14, 2**20
# A segment may end early by this fraction of its memory, at a point where fewer bytes are live.
_SEGMENT_SLACK = 0.35
_SEGMENTATION_COUNT = 4


class Recomputation(NamedTuple):
    """The positions, in the mutable graph, of the boundary and of the nodes recomputed after it.

    The estimates are per device, assuming that the graph is sharded evenly.
    """

    boundary: int
    positions: frozenset[int]
    peak_bytes: float = 0
    seconds: float = 0  # In excess of the fastest choice.

    def __str__(self) -> str:
        return f"{len(self.positions)} ops, for a peak of {format_bytes(self.peak_bytes)}"


class RecomputationSearch:
    """Raises the memory penalty until the minimum cut fits the budget.

    That cut is applied only to as many layers as necessary. In a deep chain the recomputed values
    may themselves exceed the budget. Checkpoints then divide the chain into segments, which shrink
    as the checkpoints accumulate.
    """

    def __init__(self, graph: Graph, cluster: Cluster) -> None:
        self.residuals, self._cluster = Residuals(MutableGraph(graph)), cluster
        self._min_cut = MinCutProblem(self.residuals, cluster)
        self._estimator = FootprintEstimator(self.residuals, self._min_cut)
        self._get_footprint = functools.cache(self._estimator.estimate_footprint)
        self._solve_cut = functools.cache(self._min_cut.find_recomputed_nodes)
        self._fastest = self._get_footprint(self._solve_cut(0, frozenset()))

    @property
    def fastest(self) -> Recomputation:
        return self._to_recomputation(self._fastest)

    @property
    def unchanged(self) -> Recomputation:
        return self._to_recomputation(self._get_footprint(frozenset(self._views)))

    @functools.cached_property
    def batch_size(self) -> int:
        return (*list_batch_sizes(self.residuals.graph.graph), 1)[0]

    def find_weight(self, matmul: Node) -> Value | None:
        """Returns the operand that is an argument or its cast, preferring one without the batch."""
        weights = [x for x in matmul.inputs[:2] if x in self.residuals.weights]
        return max(
            weights[::-1], key=lambda x: x.type.shape[:1] != (self.batch_size,), default=None
        )

    @functools.cached_property
    def _weights(self) -> list[Value]:
        """The weights of the forward pass. An MoE op has several."""
        residuals, weights = self.residuals, set[Value | None]()
        for node in (residuals.nodes[i] for i in residuals.matmuls if i < residuals.boundary):
            weights.update(
                {self.find_weight(node), *residuals.argument_values & {*node.inputs[2:]}}
            )
        return [x for x in weights if x]

    @property
    def weight_bytes(self) -> int:
        return sum(x.type.nbytes for x in self._weights)

    @property
    def dequantized_bytes(self) -> int:
        """The part of `weight_bytes` that is computed from quantized, and so frozen, arguments."""
        return sum(x.type.nbytes for x in self._weights if x in self.residuals.dequantized)

    @property
    def max_weight_bytes(self) -> int:
        return max((x.type.nbytes for x in self._weights), default=0)

    @functools.cached_property
    def matmul_seconds(self) -> float:
        residuals, estimate = self.residuals, CostModel(self._cluster).estimate_arithmetic_seconds
        seconds = functools.cache(lambda op: estimate(KernelWork(op.flops(), unit=op.compute_unit)))
        runs = residuals.def_use.count_runs
        return (
            sum(seconds(residuals.nodes[i].op) * runs(i) for i in residuals.matmuls)
            / self._cluster.devices
        )

    def select_within_budget(self, budget: float) -> Recomputation:
        """Returns the cheapest choice within `budget` bytes per device, else the smallest."""
        budget *= self._cluster.devices

        def get_rank(footprint: Footprint) -> tuple[float, float]:
            return max(footprint.peak, budget), footprint.cost

        best = self._fastest
        if best.peak > budget:
            best = self._find_cheapest(budget, frozenset())
            for checkpoints in (
                self._iter_checkpoint_sets(budget)
                if self._should_try_checkpoints(best, budget)
                else ()
            ):
                best = min(best, self._find_cheapest(budget, checkpoints), key=get_rank)
        return self._to_recomputation(best)

    def _to_recomputation(self, footprint: Footprint) -> Recomputation:
        cost_model, count = CostModel(self._cluster), self._cluster.devices
        seconds = cost_model.estimate_memory_seconds(footprint.cost - self._fastest.cost)
        return Recomputation(
            self.residuals.boundary,
            frozenset(footprint.recomputed),
            footprint.peak / count,
            max(seconds, 0) / count,
        )

    def _should_try_checkpoints(self, footprint: Footprint, budget: float) -> bool:
        """True if nothing fits, or if the graph is small enough that trying is cheap."""
        return footprint.peak > budget or len(self._min_cut.recompute_cost) < 2000

    def _find_cheapest(self, budget: float, checkpoints: frozenset[Value]) -> Footprint:
        lower = smallest = self._fastest
        for penalty in _MEMORY_PENALTIES[1:]:
            upper = self._get_footprint(self._solve_cut(penalty, checkpoints))
            if upper.peak <= budget:
                return self._bisect_layers(lower, upper, budget)
            lower, smallest = upper, min(smallest, upper, key=lambda footprint: footprint.peak)
        return smallest

    def _bisect_layers(self, lower: Footprint, upper: Footprint, budget: float) -> Footprint:
        """Bisects for the number of leading layers that use `upper`. The rest use `lower`."""
        added = sorted(upper.recomputed - lower.recomputed)
        ends = [i for i in added if self.residuals.def_use.get_fusion(i) is not Fusion.VIEW]
        low, high, best = -1, len(ends) - 1, upper
        while high - low > 1:
            middle = (low + high) // 2
            first = {i for i in upper.recomputed if i <= ends[middle] or i in lower.recomputed}
            footprint = self._estimator.estimate_footprint(first | self._views)
            if footprint.peak <= budget:
                high, best = middle, min(best, footprint, key=lambda x: x.cost)
            else:
                low = middle
        return best

    @functools.cached_property
    def _views(self) -> set[int]:
        fusion = self.residuals.def_use.get_fusion
        return {i for i in self._min_cut.recompute_cost if fusion(i) is Fusion.VIEW}

    @functools.cached_property
    def _profiles(self) -> tuple[np.ndarray, np.ndarray, dict[Value, tuple[int, int]]]:
        """Per position: the cumulative saved bytes, and the live bytes of the forward pass."""
        residuals, min_cut = self.residuals, self._min_cut
        saved, live = np.zeros((2, len(residuals.def_use.ops) + 1))
        for value in self._fastest.saved:
            saved[residuals.def_use.definitions[value]] += min_cut.saved_bytes[value]
        live_ranges = {}
        for value in min_cut.saved_bytes:
            definition, uses = residuals.def_use.definitions[value], residuals.early_uses[value]
            if uses and value not in residuals.argument_values:
                live_ranges[value] = definition, uses[-1]
                # An inlined value would first have to be written to memory.
                nbytes = value.type.nbytes * (2 if value in residuals.inlined else 1)
                live[definition] += nbytes
                live[uses[-1]] -= nbytes
        return (
            saved.cumsum()[: residuals.boundary],
            live.cumsum()[: residuals.boundary],
            live_ranges,
        )

    def _iter_checkpoint_sets(self, budget: float) -> Iterator[frozenset[Value]]:
        """Yields checkpoints for decreasing segment budgets, since that budget is an estimate."""
        saved, live, live_ranges = self._profiles
        if not saved.size or not saved[-1]:
            return
        segment_bytes = budget - (self._fastest.peak - saved[-1])
        # At this budget, the checkpoints and the longest segment use about the same memory.
        balanced_bytes = (
            np.sqrt(2 * saved[-1] * np.quantile(live[live > 0], 0.2)) if live.any() else 0
        )
        segment_budgets = [
            max(segment_bytes, balanced_bytes) * 0.85**n for n in range(_SEGMENTATION_COUNT)
        ]
        for segment_budget in [
            *segment_budgets,
            *([1.3 * balanced_bytes, 2 * balanced_bytes] if segment_bytes < balanced_bytes else []),
        ]:
            if ends := _find_segment_ends(saved, live, segment_budget):
                end_positions = np.array(ends)
                yield frozenset(
                    value
                    for value, (definition, last) in live_ranges.items()
                    if end_positions.searchsorted(definition) < end_positions.searchsorted(last)
                )


def _find_segment_ends(saved: np.ndarray, live: np.ndarray, segment_bytes: float) -> list[int]:
    """Each segment is the longest that fits in `segment_bytes` with the earlier checkpoints."""
    ends, start, min_bytes = [], 0, segment_bytes / 8
    while saved[-1] - saved[start] > segment_bytes:
        first, last = saved.searchsorted(
            saved[start] + segment_bytes * np.array([1 - _SEGMENT_SLACK, 1]), "right"
        )
        first = min(max(first - 1, start + 1), len(saved) - 1)
        window = live[first : max(last, first + 1)]
        start = int(first + len(window) - 1 - window[::-1].argmin())
        ends.append(start)
        segment_bytes = max(segment_bytes - live[start], min_bytes)
    return ends
