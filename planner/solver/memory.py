"""The memory usage of a reduced problem over time, as a function of the choices."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .graph import compute_offsets, concatenate_ranges
from .jit import add_row, compile_kernel
from .presolve import CoreProblem
from .problem import LiveRange


class ActiveConstraints(NamedTuple):
    """The memory constraints at the active `times`. A live range covers `times[start:end]`."""

    times: np.ndarray
    capacity: np.ndarray  # by time: the limit minus the minimum usage
    first_range: np.ndarray  # by node, into the arrays below
    start: np.ndarray
    end: np.ndarray
    usage_offset: np.ndarray  # into `usages`
    usages: np.ndarray


class MemoryModel:
    """Times are indices into the distinct starts of live ranges, where any peak must occur."""

    def __init__(self, live_ranges: Sequence[LiveRange], core: CoreProblem, limit: float) -> None:
        intervals = np.array([(h.start, h.end) for h in live_ranges], np.int64).reshape(-1, 2)
        self.start_times = np.unique(intervals[:, 0]) if live_ranges else np.zeros(1, np.int64)
        start, end = np.searchsorted(self.start_times, intervals.T)
        position = {node: i for i, node in enumerate(core.nodes.tolist())}
        node = np.array([position.get(live_range.node, -1) for live_range in live_ranges], np.int64)
        rows = [live_range.usage for live_range in live_ranges]
        usages = np.concatenate([np.zeros(0), *rows])
        first = compute_offsets([len(row) for row in rows])
        min_usage, max_usage = (
            reduction.reduceat(usages, first[:-1]) for reduction in (np.minimum, np.maximum)
        )
        varies = max_usage > min_usage
        self.limit = limit
        self.min_profile = _accumulate_profile(start, end, min_usage, len(self.start_times))
        self.can_overflow = (
            _accumulate_profile(start, end, max_usage, len(self.start_times)).max() > limit
        )
        self._sizes = core.graph.sizes
        self._node, self._start, self._end = node[varies], start[varies], end[varies]
        self._usage_offset = first[:-1][varies]
        self._usages = usages - np.repeat(min_usage, np.diff(first))

    def fold_nodes(self, folded_node: np.ndarray, sizes: np.ndarray) -> "MemoryModel":
        """The same live ranges, with node `i` replaced by `folded_node[i]`."""
        folded = copy.copy(self)
        folded._node, folded._sizes = folded_node[self._node], sizes
        return folded

    def compute_profile(self, choices: np.ndarray) -> np.ndarray:
        usage = self._usages[self._usage_offset + choices[self._node]]
        return self.min_profile + _accumulate_profile(
            self._start, self._end, usage, len(self.start_times)
        )

    def build_constraints(self, times: np.ndarray) -> ActiveConstraints:
        """The constraints at the sorted `times`. A node's ranges with equal cover are summed."""
        start, end = np.searchsorted(times, self._start), np.searchsorted(times, self._end)
        is_active = start < end
        shape = (len(self._sizes) + 1, len(times) + 1, len(times) + 1)
        keys = np.ravel_multi_index(
            (self._node[is_active], start[is_active], end[is_active]), shape
        )
        keys, group = np.unique(keys, return_inverse=True)
        node, start, end = map(np.array, np.unravel_index(keys, shape))
        usage_offset, sizes = compute_offsets(self._sizes[node]), self._sizes[self._node[is_active]]
        usages = np.bincount(
            concatenate_ranges(usage_offset[group], sizes),
            self._usages[concatenate_ranges(self._usage_offset[is_active], sizes)],
        ).astype(np.float64)
        first_range = np.searchsorted(node, np.arange(shape[0]))
        capacity = self.limit - self.min_profile[times]
        return ActiveConstraints(times, capacity, first_range, start, end, usage_offset, usages)

    def find_oversized_choices(self, time: int) -> np.ndarray:
        """A mask of the choices that exceed the limit at `time` whatever other nodes choose."""
        usage = self._sum_usage((self._start <= time) & (time < self._end))
        return usage + self.min_profile[time] > self.limit

    def compute_total_usage(self) -> np.ndarray:
        """By choice: the total usage of its live ranges, each in excess of its minimum."""
        return self._sum_usage(np.ones(len(self._node), bool))

    def _sum_usage(self, mask: np.ndarray) -> np.ndarray:
        nodes, first = self._node[mask], compute_offsets(self._sizes)
        usages = self._usages[concatenate_ranges(self._usage_offset[mask], self._sizes[nodes])]
        return np.bincount(concatenate_ranges(first[nodes], self._sizes[nodes]), usages, first[-1])


def _accumulate_profile(
    start: np.ndarray, end: np.ndarray, usage: np.ndarray, length: int
) -> np.ndarray:
    change = np.bincount(start, usage, length + 1) - np.bincount(end, usage, length + 1)
    return np.cumsum(change[:length], dtype=np.float64)


def compute_peak(live_ranges: Sequence[LiveRange], choices: np.ndarray) -> float:
    """The peak memory of `choices` in the unreduced problem."""
    choice_list = choices.tolist()
    live = [(h.start, h.end, h.usage[choice_list[h.node]]) for h in live_ranges if h.start < h.end]
    if not live:
        return 0.0
    start, end, usage = map(np.array, zip(*live))
    start_times = np.unique(start)
    start, end = np.searchsorted(start_times, [start, end])
    return float(_accumulate_profile(start, end, usage, len(start_times)).max())


def compute_memory_costs(
    constraints: ActiveConstraints, first_choice: np.ndarray, prices: np.ndarray
) -> np.ndarray:
    """The memory cost of each choice, given a price per byte for each active time."""
    out = np.zeros(first_choice[-1])
    _add_memory_costs(constraints, first_choice, np.concatenate([[0.0], np.cumsum(prices)]), out)
    return out


@compile_kernel
def _add_memory_costs(
    constraints: ActiveConstraints,
    first_choice: np.ndarray,
    cumulative_prices: np.ndarray,
    out: np.ndarray,
) -> None:
    for node in range(len(first_choice) - 1):
        size = first_choice[node + 1] - first_choice[node]
        for live_range in range(constraints.first_range[node], constraints.first_range[node + 1]):
            price = (
                cumulative_prices[constraints.end[live_range]]
                - cumulative_prices[constraints.start[live_range]]
            )
            if price > 0:
                add_row(
                    out,
                    first_choice[node],
                    constraints.usages,
                    constraints.usage_offset[live_range],
                    size,
                    price,
                )
