"""The passes that build loops over the batch and over the loss, and their estimates."""

import functools
import math
from collections.abc import Hashable, Sequence

from ...cluster import Collective
from ...cost_model import CostModel
from ...errors import StrategyError
from ...graph.ir import Graph
from ..base import UNCHANGED, Candidate, Pass, PassContext, StoredDecisions
from ..remat.choice import RecomputationSearch
from .transforms import apply_loss_chunking, apply_microbatching, find_logits

# Added to an estimate per multiple by which it exceeds the memory. It outweighs any step time.
OVERFLOW_SECONDS = 1e6
# A loop holds each weight's 16-bit cast and its float32 gradient accumulator: 3 x its cast's bytes.
LOOP_WEIGHT_COPIES = 3
# An iteration gathers each weight twice, and reduces its gradient.
_COLLECTIVES_PER_ITERATION = 3
# Across nodes, about this fraction of those is exposed even with enough compute to overlap them.
_EXPOSED_FRACTION = 0.2
# Accumulating a 16-bit gradient reads it, and reads and writes a float32 accumulator.
_ACCUMULATION_PASSES = 5
# With more microbatches than this, each is too short to keep a device busy.
_MAX_MICROBATCHES = 4096
# The fraction of the compute time that halving a device's part of one row adds in communication.
_ROW_SPLIT_FRACTION = 0.04
_MAX_LOSS_CHUNKS = 64


class Microbatching(Pass):
    """The decision is the microbatch count."""

    def list_candidates(self, graph: Graph) -> Sequence[Candidate]:
        """Counts that are estimated not to fit come last, by ascending memory."""
        context, device_count = self.context, self.context.cluster.devices
        if context.has_ample_memory(graph):
            return [Candidate(1, 0), Candidate(2, math.inf)]  # 2 is tried only if 1 does not fit.
        analysis, budget = context.analyze_memory(graph), context.compute_budget(graph)
        counts = [1, *list_microbatch_counts(analysis.batch_size, device_count)]
        argument_bytes = context.compute_argument_bytes(graph)
        if argument_bytes > context.memory_limit:  # One small plan suffices for the error message.
            largest = max(n for n in counts if n == 1 or n * device_count <= analysis.batch_size)
            return [Candidate(largest, 0), Candidate(1, math.inf)]
        trainable_bytes = (analysis.weight_bytes - analysis.dequantized_bytes) / device_count
        available_bytes = budget - argument_bytes - LOOP_WEIGHT_COPIES * trainable_bytes
        estimates = []
        for count in counts:
            limit = argument_bytes + available_bytes * count if count > 1 else budget
            choice = (
                analysis.select_within_budget(limit)
                if context.may_recompute
                else analysis.unchanged
            )
            overflow = OVERFLOW_SECONDS / count
            if limit > argument_bytes:
                overflow = max(choice.peak_bytes / limit - 1, 0)
            overhead = self._estimate_loop_seconds(analysis, count) if count > 1 else 0
            estimates.append((choice.seconds + overhead + OVERFLOW_SECONDS * overflow, count))
            if choice.peak_bytes * 2 < limit + argument_bytes:
                break  # Half of the available memory is unused, so larger counts only add time.
        return [Candidate(count, seconds) for seconds, count in sorted(estimates)]

    def apply_decision(self, graph: Graph, decision: int) -> Graph:
        if decision == 1:
            return graph
        return apply_microbatching(graph, decision, self.context.is_pipeline)

    def restore_decision(self, graph: Graph, stored: StoredDecisions) -> Hashable:
        return stored.rewrites.microbatches

    def _estimate_loop_seconds(self, analysis: RecomputationSearch, count: int) -> float:
        """The time that `count` microbatches add in accumulation and in exposed communication."""
        cluster = self.context.cluster
        shard_bytes, compute = analysis.weight_bytes / cluster.devices, analysis.matmul_seconds
        sizes = [level.size for level in cluster.levels]
        gather = (
            CostModel(cluster)
            .estimate_collective(Collective.ALL_GATHER, shard_bytes, sizes)
            .seconds
        )
        communication = _COLLECTIVES_PER_ITERATION * gather
        hidden = compute * cluster.device.overlaps
        exposed = max(count * communication - hidden, 0) - max(communication - hidden, 0)
        if sum(size > 1 for size in sizes) > 1:
            exposed = max(exposed, _EXPOSED_FRACTION * (count - 1) * communication)
        # Replicated weights that take under half of the memory are gathered and reduced only once.
        if LOOP_WEIGHT_COPIES * analysis.weight_bytes < self.context.memory_limit / 2:
            exposed, shard_bytes = min(exposed, communication), analysis.weight_bytes
        halvings = [
            max(math.log2(cluster.devices * n / analysis.batch_size), 0) for n in (count, 1)
        ]
        accumulation = CostModel(cluster).estimate_memory_seconds(
            _ACCUMULATION_PASSES * shard_bytes
        )
        row_splitting = compute * _ROW_SPLIT_FRACTION * (halvings[0] - halvings[1])
        return count * accumulation + exposed + row_splitting


class LossChunking(Pass):
    """The decision is the chunk count. It is preferred where it fits faster than recomputation."""

    def __init__(self, context: PassContext) -> None:
        super().__init__(context)
        self._chunk_loss = functools.cache(apply_loss_chunking)

    def list_candidates(self, graph: Graph) -> Sequence[Candidate]:
        context, cluster = self.context, self.context.cluster
        if context.is_pipeline or not context.may_recompute:
            return [UNCHANGED]
        analysis, budget = context.analyze_memory(graph), context.compute_budget(graph)
        if analysis.fastest.peak_bytes <= budget or not (logits := find_logits(graph)):
            return [UNCHANGED]
        tensor, table_size = logits.outputs[0].type, max(x.type.size for x in logits.inputs)
        nbytes, limit = tensor.nbytes / cluster.devices, context.memory_limit
        if nbytes < max(limit / 25, 4 * table_size * (cluster.devices > 1)):
            return [UNCHANGED]
        divisors = _list_spaced_divisors(tensor.size // tensor.shape[-1])
        counts = [n for n in divisors if n <= _MAX_LOSS_CHUNKS]
        count = next((n for n in counts if nbytes / n < limit / 50), max(counts, default=1))
        try:
            chunked = context.analyze_memory(self._chunk_loss(graph, count)).select_within_budget(
                budget
            )
        except StrategyError:
            return [UNCHANGED]
        accumulation = count * CostModel(cluster).estimate_memory_seconds(10 * table_size)
        unchunked = analysis.select_within_budget(budget)
        peaks = {
            Candidate(None, unchunked.seconds): max(unchunked.peak_bytes, budget),
            Candidate(count, chunked.seconds + accumulation): max(chunked.peak_bytes, budget),
        }
        return sorted(peaks, key=lambda candidate: (peaks[candidate], candidate.seconds))

    def apply_decision(self, graph: Graph, decision: int) -> Graph:
        return self._chunk_loss(graph, decision)

    def restore_decision(self, graph: Graph, stored: StoredDecisions) -> Hashable:
        return count if (count := stored.rewrites.loss_chunks) > 1 else None


def list_microbatch_counts(batch_size: int, device_count: int) -> list[int]:
    """Counts that leave each device entire rows, and multiples of the largest of those."""
    row_count = batch_size // math.gcd(batch_size, device_count)
    multiples = (n * row_count for n in (1, *_list_spaced_divisors(batch_size // row_count)))
    counts = {*_list_spaced_divisors(row_count), *multiples}
    return sorted(n for n in counts if 1 < n <= _MAX_MICROBATCHES)


def _list_spaced_divisors(size: int) -> list[int]:
    """Divisors from 2 up, each at least 1.5 times the previous one."""
    divisors = [1]
    for n in range(2, min(size, _MAX_MICROBATCHES) + 1):
        if size % n == 0 and n >= 1.5 * divisors[-1]:
            divisors.append(n)
    return divisors[1:]
