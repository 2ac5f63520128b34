"""Analytic estimates that select the pipeline shapes to plan."""

import functools
import heapq
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...cluster import Cluster, Collective
from ...cluster.stages import get_stage_cluster, list_stage_counts
from ...cost_model import CostModel
from ...errors import StrategyError
from ...layouts import Network
from ...passes.base import HEADROOM
from ...passes.microbatching.selection import (
    LOOP_WEIGHT_COPIES,
    OVERFLOW_SECONDS,
    list_microbatch_counts,
)
from ...passes.remat.choice import RecomputationSearch
from ...schedule.pipeline.ordering import ScheduleKind
from ...schedule.pipeline.simulator import LAUNCH_SECONDS
from ..search_options import SearchOptions
from ..sharding.meshes import build_grouped_mesh
from .builder import MAX_CHUNKS
from .shape import PipelineShape
from .sizes import ModelSizes

# Exposed communication of searched layouts, as a fraction of plain tensor parallelism's total.
_EXPOSED_TENSOR_FRACTION = 0.6
# Deferring weight gradients stores their operands, which adds about this fraction of compute time.
_DEFERRAL_OVERHEAD = 0.01
# The smallest chunk is half a transformer block, which has about this many matmuls.
_MIN_MATMULS_PER_CHUNK = 3.5
# Recomputation budgets are rounded down to powers of this base, so that few are evaluated.
_BUDGET_BASE = 1.5
# Gathering a stage's weights and reducing their gradients takes as long as this many gathers.
_SYNC_GATHER_COUNT = 2.5
_CHUNK_COUNTS = 1, 2, 4


class ShapeCandidate(NamedTuple):
    """`tensor_degree` adjacent devices shard each row, and `replica_count` hold each weight.

    An average stage spends `busy_seconds` on microbatches, and `sync_seconds` outside the loop.
    """

    seconds: float
    shape: PipelineShape
    tensor_degree: int
    replica_count: int
    busy_seconds: float = 0
    sync_seconds: float = 0


class ShapeEstimator:
    """`ideal_seconds` is the evenly sharded compute time, without transfers or recomputation."""

    def __init__(
        self,
        analysis: RecomputationSearch,
        ideal_seconds: float,
        cluster: Cluster,
        limit: float,
        options: SearchOptions,
    ) -> None:
        self._analysis, self._ideal_seconds, self._cluster = analysis, ideal_seconds, cluster
        self._target, self._options = limit * (1 - HEADROOM), options
        self._sizes = ModelSizes.from_analysis(analysis)
        self._argument_bytes = self._sizes.argument_bytes / cluster.devices
        self._get_recomputation = functools.cache(self._estimate_recomputation)

    def rank_candidates(
        self, cutoff: float, imbalance: Callable[[PipelineShape], float]
    ) -> Iterator[ShapeCandidate]:
        """Yields the candidates estimated below `cutoff` seconds, fastest first.

        `imbalance` returns a shape's balanced step time divided by the mean stage's compute time.
        """

        def add_imbalance(candidate: ShapeCandidate) -> ShapeCandidate:
            seconds = candidate.busy_seconds * imbalance(candidate.shape) + candidate.sync_seconds
            return candidate._replace(seconds=max(seconds, candidate.seconds))

        # Each refinement is slower than the last and only adds time, so they are applied lazily.
        refinements = self._add_memory_cost, add_imbalance
        pending = [(c.seconds, 0, c) for c in self._iter_candidates() if c.seconds < cutoff]
        heapq.heapify(pending)
        seen = set()
        while pending:
            _, level, candidate = heapq.heappop(pending)
            if candidate.shape in seen:
                continue
            if level == len(refinements):
                seen.add(candidate.shape)
                yield candidate
            elif (candidate := refinements[level](candidate)).seconds < cutoff:
                heapq.heappush(pending, (candidate.seconds, level + 1, candidate))

    def compute_operand_bytes(self, shape: PipelineShape) -> float:
        """Returns the per-device bytes of one microbatch's weight gradient operands."""
        sizes = self._sizes
        return sizes.operand_bytes * sizes.is_training / shape.microbatches / self._cluster.devices

    def _iter_candidates(self) -> Iterator[ShapeCandidate]:
        options, max_chunks = self._options, int(self._sizes.matmul_count / _MIN_MATMULS_PER_CHUNK)
        max_stages = min(max(max_chunks, min(int(self._sizes.matmul_count), 4)), MAX_CHUNKS)
        for stages in (
            [options.stages] if options.stages else list_stage_counts(self._cluster, max_stages)
        ):
            # Stacked layers are stored contiguously, so interleaving would send nearly all of them.
            chunk_counts = [
                n
                for n in _CHUNK_COUNTS
                if n == 1 or (stages * n <= max_chunks and not self._sizes.is_stacked)
            ]
            counts = list_microbatch_counts(self._sizes.batch_size, self._cluster.devices // stages)
            for count in [options.microbatches] if options.microbatches else counts:
                for chunks in (n for n in chunk_counts if n == 1 or count % stages == 0):
                    for kind in ScheduleKind:
                        yield from self._iter_tensor_degrees(
                            PipelineShape(stages, count, chunks, kind)
                        )

    def _iter_tensor_degrees(self, shape: PipelineShape) -> Iterator[ShapeCandidate]:
        if not (stage := get_stage_cluster(self._cluster, shape.stages)):
            return
        min_degree = stage.devices // math.gcd(
            stage.devices, max(self._sizes.batch_size // shape.microbatches, 1)
        )
        node_size = stage.levels[-1].size
        for degree in dict.fromkeys(
            [
                min_degree,
                *(n for n in range(min_degree, node_size + 1, min_degree) if node_size % n == 0),
            ]
        ):
            try:
                yield self._estimate_candidate(shape, stage, degree)
            except StrategyError:  # Adjacent devices do not form groups of this size.
                yield self._estimate_candidate(shape, stage, stage.devices)

    def _estimate_candidate(
        self, shape: PipelineShape, stage: Cluster, degree: int
    ) -> ShapeCandidate:
        matrix, data, tensor = build_grouped_mesh(stage, degree)
        network, (stages, count, chunks, *_) = Network(CostModel(stage), matrix), shape
        weights, directions = (
            self._sizes.weight_bytes / stages / degree,
            1 + self._sizes.is_training,
        )
        collectives = count * self._sizes.matmul_count * directions / stages
        shard_bytes = self._sizes.activation_bytes / (collectives or 1) / self._cluster.devices
        busy = self._ideal_seconds * (1 + _DEFERRAL_OVERHEAD * shape.defers_weights)
        busy += (
            _EXPOSED_TENSOR_FRACTION
            * collectives
            * network.estimate_collective(Collective.ALL_GATHER, shard_bytes, tensor).seconds
        )
        # Every microbatch reads the weights and updates the gradient accumulators.
        passes = 6 if self._sizes.is_training else 1
        busy = max(busy, count * network.cost_model.estimate_memory_seconds(passes * weights))
        busy += count * network.cost_model.estimate_memory_seconds(
            weights * self._sizes.is_training
        )
        busy = max(busy, count * chunks * (directions + shape.defers_weights) * LAUNCH_SECONDS)
        send = CostModel(self._cluster).estimate_stage_send(
            stages, 0, 1, self._sizes.median_activation_bytes / count / stage.devices
        )
        is_filled = shape.defers_weights and self._sizes.is_training
        fill = busy / count / chunks / (3 if is_filled else 1) + send.seconds * (
            1 if is_filled else directions
        )
        gather = network.estimate_collective(
            Collective.ALL_GATHER, weights / matrix.count_devices(data), data
        ).seconds
        sync_seconds = _SYNC_GATHER_COUNT * gather * self._sizes.is_training
        send_seconds = count * chunks * send.transfer_seconds * min(directions, stages - 1)
        seconds = (
            max(busy, send_seconds) + (stages - 1) * fill + sync_seconds + chunks * send.seconds
        )
        return ShapeCandidate(seconds, shape, degree, stage.devices // degree, busy, sync_seconds)

    def _add_memory_cost(self, candidate: ShapeCandidate) -> ShapeCandidate:
        """Candidates estimated not to fit rank last, in order of their excess memory."""
        shape, sizes = candidate.shape, self._sizes
        loop_bytes = (
            LOOP_WEIGHT_COPIES * sizes.weight_bytes * sizes.is_training * candidate.replica_count
        )
        available_bytes = self._target - self._argument_bytes - loop_bytes / self._cluster.devices
        available_bytes = (
            shape.make_policy().compute_residual_budget(
                available_bytes, self.compute_operand_bytes(shape)
            )
            * shape.microbatches
        )
        if available_bytes <= 0:
            return candidate._replace(
                seconds=OVERFLOW_SECONDS * (2 - available_bytes / self._target)
            )
        if self._analysis.fastest.peak_bytes <= self._argument_bytes + available_bytes:
            return candidate
        recompute_seconds, excess = self._get_recomputation(
            math.floor(math.log(available_bytes, _BUDGET_BASE))
        )
        slowdown = 1 + recompute_seconds / self._ideal_seconds
        return candidate._replace(
            seconds=candidate.seconds * slowdown + OVERFLOW_SECONDS * excess,
            busy_seconds=candidate.busy_seconds * slowdown,
        )

    def _estimate_recomputation(self, power: int) -> tuple[float, float]:
        budget, analysis = self._argument_bytes + _BUDGET_BASE**power, self._analysis
        choice = (
            analysis.select_within_budget(budget)
            if self._options.recompute == "auto"
            else analysis.unchanged
        )
        return choice.seconds, max(choice.peak_bytes / budget / _BUDGET_BASE - 1, 0)
