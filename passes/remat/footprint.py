"""A fast estimate of the peak memory and the cost of a set of recomputed nodes.

It treats the graph as unsharded, on one device. The schedule's memory profile is authoritative.
"""

from collections.abc import Set
from typing import NamedTuple

import numpy as np

from ...graph.ir import Value
from ...ops_info import Fusion
from .min_cut import MinCutProblem
from .residuals import Residuals


class Footprint(NamedTuple):
    """`cost` is in bytes of memory traffic. `saved` are the values live across the boundary."""

    recomputed: Set[int]
    peak: float
    cost: float
    saved: list[Value]


class FootprintEstimator:
    def __init__(self, residuals: Residuals, min_cut: MinCutProblem) -> None:
        self._residuals, self._min_cut = residuals, min_cut
        def_use, graph = residuals.def_use, residuals.graph.graph
        self._deltas = [0.0] * (len(def_use.ops) + 1)
        self._deltas[0] = graph.argument_bytes
        self._freed: dict[Value, int] = {}  # Last uses, ignoring those across the boundary.
        donated = {residuals.graph.body.results[j] for j in graph.donated_results}
        for value, definition in reversed(def_use.definitions.items()):
            uses = residuals.early_uses[value]
            is_fused = value in residuals.inlined or def_use.get_fusion(definition) is Fusion.VIEW
            ends = [self._find_use_end(definition, use) for use in uses]
            self._freed[value] = end = max(ends, default=definition)
            if uses and definition and not is_fused and value not in donated:
                self._deltas[definition] += value.type.nbytes
                self._deltas[end + 1] -= value.type.nbytes

    def _find_use_end(self, definition: int, use: int) -> int:
        """A view or a fused op keeps its operand live until the last use of its own result."""
        residuals, end = (
            self._residuals,
            self._residuals.def_use.compute_lifetime(definition, use).end,
        )
        node = residuals.nodes.get(use)
        if node and node.outputs and end == use:
            result = node.outputs[0]
            if node.op.fusion is Fusion.VIEW or result in residuals.inlined:
                return self._freed.get(result, end)
        return end

    def estimate_footprint(self, recomputed: Set[int]) -> Footprint:
        residuals, min_cut, deltas = self._residuals, self._min_cut, self._deltas.copy()
        def_use = residuals.def_use
        use_ranges = {value: (uses[0], uses[-1]) for value, uses in residuals.late_uses.items()}
        cost = 0.0
        for i in sorted(recomputed, reverse=True):
            node = residuals.nodes[i]
            if not (
                output_ranges := [(y, *use_ranges.pop(y)) for y in node.outputs if y in use_ranges]
            ):
                continue
            cost += min_cut.recompute_cost[i]
            first = last = min(start for _, start, _ in output_ranges)
            for value, _, end in output_ranges:
                if node.op.fusion is Fusion.VIEW or value in residuals.inlined:
                    last = end
                else:
                    deltas[first] += value.type.nbytes
                    deltas[end + 1] -= value.type.nbytes
            for value in (x for x in node.inputs if x.constant is None):
                start, end = use_ranges.get(value, (first, last))
                use_ranges[value] = min(start, first), max(end, last)
        for value, (_, last) in use_ranges.items():
            definition = def_use.definitions[value]
            cost += min_cut.save_cost[value] if min_cut.save_cost[value] < np.inf else 0
            if definition and (def_use.ops[definition] or value not in residuals.argument_values):
                start, _, _, end, copies = def_use.compute_lifetime(definition, last)
                is_counted = copies == 1 and value not in residuals.inlined
                start = self._freed[value] + 1 if is_counted else start
                if start <= end:
                    deltas[start] += value.type.nbytes * copies
                    deltas[end + 1] -= value.type.nbytes * copies
        runs = def_use.count_runs(residuals.boundary)
        return Footprint(recomputed, float(np.cumsum(deltas).max()), cost * runs, [*use_ranges])
