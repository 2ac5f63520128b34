"""Selects the split points between chunks: few crossing bytes, and equal time per chunk."""

import functools
import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np

from ...graph.ir import Node
from ...graph.mutable_graph import is_heavy
from .depths import Depths
from .stacks import find_weight_origins

# The search is quadratic in the candidate points. A deep model has about this many narrow ones.
_MAX_POINTS = 320
# The point with the fewest crossing bytes in each of this many intervals is always a candidate.
_INTERVAL_COUNT = 48
# The factors by which a split may slow the slowest stage in return for sending less.
_SLOWDOWN_FACTORS = 1, 1.01, 1.03, 1.06, 1.12, 1.25, 1.5, 2, 4
# The fraction of an overlapped send that counts as exposed: it uses memory, and delays tasks.
_EXPOSED_SEND_FRACTION = 0.05
# Stage times omit launches, tile quantization and the collectives within a stage. Imbalance is
# weighted by this factor against the cost of the splits.
_IMBALANCE_WEIGHT = 1.2
# A table has at most 1 MB. With more chunks than this, tables are recomputed on demand.
_MAX_CACHED_TABLES = 64


class BalanceConfig(NamedTuple):
    """The pipeline parameters that balancing needs. Times are per stage, not per device."""

    stages: int
    chunks: int  # Per stage.
    microbatches: int
    devices: int  # Per stage.
    byte_seconds: float  # The time to send one byte to the next stage.
    fills_bubbles: bool  # Whether a stage that starts early can use that time.
    equal_layers: bool  # Whether ops outside the repeated layers are excluded from the balance.


class DepthProfile:
    """Entry i of each array describes a split before depth i, for one microbatch on one device."""

    def __init__(self, depths: Depths) -> None:
        loop, size = depths.loop, depths.end + 1
        work, forward, repeated, stacked, crossing, shared = np.zeros((6, size + 1))
        heavy = [s for s in loop.body if is_heavy(s) and s not in depths.backward]
        kinds = Counter(s.op for s in heavy if isinstance(s, Node))
        for operation, depth in depths.by_op.items():
            seconds = loop.seconds.get(operation, 0)
            work[depth + 1] += seconds
            forward[depth + 1] += seconds * (operation not in depths.backward)
            for value in operation.outputs:
                ends = [depth, *(depths.by_op[user] for user in depths.list_users(value))]
                crossing[min(ends) + 1] += value.type.nbytes
                crossing[max(ends) + 1] -= value.type.nbytes
        for operation in heavy:
            if isinstance(operation, Node) and kinds[operation.op] > 1:
                repeated[depths.by_op[operation] + 1] += loop.seconds[operation]
        layers = {x for x, (_, layer) in find_weight_origins(loop).items() if layer is not None}
        for x in (
            *loop.mutable_graph.body.arguments,
            *(y for operation in loop.before for y in operation.outputs),
        ):
            if ends := [depths.by_op[user] for user in depths.list_users(x)]:
                shared[min(ends) + 1] += x.type.nbytes
                shared[max(ends) + 1] -= x.type.nbytes
                stacked[min(ends) + 1] += x.type.nbytes * (x in layers)
        self.work, self.forward, self.repeated, self.stacked, self.crossing, self.shared = (
            x.cumsum()[:size] for x in (work, forward, repeated, stacked, crossing, shared)
        )
        self.depths, self._heavy = depths, sorted({depths.by_op[operation] for operation in heavy})

    @property
    def has_backward_pass(self) -> bool:
        """Whether about half of the work or more is backward, and no depth dominates."""
        is_spread = np.diff(self.work).max() < self.work[-1] / 3
        return bool(is_spread and self.forward[-1] < 0.55 * self.work[-1])

    @functools.cached_property
    def candidate_points(self) -> np.ndarray:
        """Both ends, and the depth with the fewest crossing bytes between consecutive matmuls."""
        width = self.crossing + self.shared / self.depths.loop.iteration_count
        gaps = zip(self._heavy, self._heavy[1:])
        points = np.array([a + 1 + width[a + 1 : b + 1].argmin() for a, b in gaps], int)
        narrowest_first = points[np.argsort(width[points], kind="stable")]
        intervals = (self.work[narrowest_first] / (self.work[-1] or 1) * _INTERVAL_COUNT).astype(
            int
        )
        spread = narrowest_first[np.unique(intervals, return_index=True)[1]]
        return np.unique([0, *spread, *narrowest_first[:_MAX_POINTS], self.depths.end])


class Balance(NamedTuple):
    """`split_depths` has the start of each chunk but the first. The other fields are estimates."""

    split_depths: tuple[int, ...]
    seconds: float
    even_seconds: float  # With perfectly balanced stages and no idle time.


def balance_chunks(profile: DepthProfile, config: BalanceConfig) -> Balance:
    """Minimizes the end time of the slowest chunk plus the cost of the splits."""
    chunks, count = _ChunkCosts(profile, config), config.stages * config.chunks
    start = np.r_[0, np.full(len(profile.candidate_points) - 1, np.inf)]
    slowest = start
    for k in range(count):
        slowest = np.maximum(slowest[:, None], chunks.get_end_times(k)).min(axis=0)
    min_seconds = slowest[-1] or 1
    # Breaks ties in favour of equal work on the stages other than the slowest.
    evenness = chunks.busy_seconds**2 / (min_seconds * count * 100)

    def solve_with_cap(cap: float) -> tuple[float, float, list[int]]:
        best, predecessors = start, []
        for k in range(count):
            table = np.where(chunks.get_end_times(k) <= cap, best[:, None] + evenness, np.inf)
            predecessors.append(table.argmin(axis=0))
            best = table.min(axis=0) + chunks.split_costs
        path = [len(start) - 1]
        for choices in reversed(predecessors):
            path.insert(0, choices[path[0]])
        last = max(
            chunks.get_end_times(k)[i, j] for k, (i, j) in enumerate(itertools.pairwise(path))
        )
        seconds = last + chunks.split_costs[path[1:-1]].sum()
        return seconds + (_IMBALANCE_WEIGHT - 1) * last, seconds, path

    score, seconds, path = solve_with_cap(min_seconds)
    for slowdown in _SLOWDOWN_FACTORS[1:]:
        if min_seconds * slowdown < seconds:
            score, seconds, path = min(
                (score, seconds, path), solve_with_cap(min_seconds * slowdown)
            )
    even = chunks.work[-1] * config.microbatches / config.stages
    return Balance(
        tuple(profile.candidate_points[path[1:-1]].tolist()), float(seconds), float(even)
    )


class _ChunkCosts:
    """Entry (i, j) of a table describes a chunk from candidate point i to candidate point j."""

    def __init__(self, profile: DepthProfile, config: BalanceConfig) -> None:
        self._config, points, microbatch_count = (
            config,
            profile.candidate_points,
            config.microbatches,
        )
        scale, count = (
            profile.depths.loop.iteration_count / microbatch_count,
            config.stages * config.chunks,
        )
        self.work, self._forward, repeated = (
            x[points] * scale / config.devices
            for x in (profile.work, profile.forward, profile.repeated)
        )
        weight = repeated + self.work / 100 if config.equal_layers else self.work
        sends = profile.crossing[points] * scale * config.byte_seconds
        direction_count = 2 if profile.depths.backward else 1
        self.busy_seconds = (
            microbatch_count
            * config.chunks
            * np.maximum(_compute_range_sums(weight), sends * config.chunks / direction_count)
        )
        self.busy_seconds[np.tril_indices(len(points))] = np.inf
        self._send = sends[1:-1].min() / direction_count
        self.split_costs = direction_count * profile.shared[points] * config.byte_seconds
        self.split_costs += (sends - direction_count * self._send) / config.chunks
        self.split_costs += sends * microbatch_count * _EXPOSED_SEND_FRACTION / count
        self._fill = (
            (config.stages - 1) * self._send * (1 if config.fills_bubbles else direction_count)
        )
        filled = self._forward if config.fills_bubbles else self.work
        self._fill += filled[-1] * (1 - 1 / config.stages) / config.chunks
        is_even = config.equal_layers or config.chunks > 1
        self._stacked = profile.stacked[points] * config.byte_seconds * (not is_even)
        self.get_end_times = functools.lru_cache(_MAX_CACHED_TABLES)(self._compute_end_times)

    def _compute_end_times(self, k: int) -> np.ndarray:
        """Returns the lower bound that chunk `k` imposes on the step's end time."""
        config = self._config
        ends = (
            self._compute_zero_bubble_ends(k)
            if config.fills_bubbles and config.chunks == 1
            else self.busy_seconds + self._fill
        )
        # A stack is partitioned evenly, so a layer that runs on another stage is sent every step.
        stage_share = self._stacked[-1] / config.stages
        return ends + np.maximum(
            np.maximum(k * stage_share - self._stacked, 0)[:, None],
            self._stacked - (k + 1) * stage_share,
        )

    def _compute_zero_bubble_ends(self, k: int) -> np.ndarray:
        """Returns the longest of three paths. Half of the backward work can be deferred."""
        config, forward, critical = self._config, self._forward, (self.work - self._forward) / 2
        first = (forward + k * self._send)[:, None]
        first_gradient = (
            forward[-1] + critical[-1] - critical + (2 * (config.stages - 1) - k) * self._send
        )
        returning = (critical + k * self._send)[:, None] * bool(critical[-1])
        critical_seconds = config.microbatches * _compute_range_sums(critical)
        # The paths: all its work from its first input; its backward work from its first gradient;
        # and its non-deferrable work, plus the last gradient's way back to the first stage.
        ends = np.maximum(
            first + self.busy_seconds, first + self.busy_seconds - critical_seconds + returning
        )
        return np.maximum(ends, first_gradient + 2 * critical_seconds) if critical[-1] else ends


def _compute_range_sums(totals: np.ndarray) -> np.ndarray:
    return totals - totals[:, None]
