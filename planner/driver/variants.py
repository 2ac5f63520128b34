"""The search over the decisions of the passes, for a plan without pipeline stages."""

import math

from ...cluster import Cluster
from ...errors import StrategyError
from ...graph import Graph
from ...graph.sources import is_in_checkpoint
from ...passes.base import Candidate, PassContext
from ...passes.manager import PassManager, start_passes
from ...passes.microbatching.selection import Microbatching, list_microbatch_counts
from ...passes.pipeline.preparation import LayerUnrolling
from ...passes.remat.choice import RecomputationSearch
from ...passes.size_padding import SizePadding
from ..search_options import SearchOptions
from ..sharding.mesh_search import NO_RESULT, SearchResult
from .memory_fitting import Sharder, fit_recomputation, get_min_improvement, is_large_plan

# Each microbatch count shards the entire graph, and further ones seldom gain anything.
_MAX_COUNTS_TRIED = 3
# While no count fits, the next one is at least this many times as large.
_COUNT_GROWTH = 4


class VariantSearch:
    """Estimates select the variants to shard, and simulated schedules rank them.

    `manager` is at the last pass that pipelines share with this search.
    `unsupported_reason` says why the step cannot run in microbatches, once that is known.
    """

    def __init__(
        self, graph: Graph, cluster: Cluster, limit: float, options: SearchOptions
    ) -> None:
        self.context = PassContext(cluster, limit, may_recompute=options.recompute == "auto")
        self.manager = start_passes(graph, self.context).advance_to(LayerUnrolling)
        self.pinned_count = options.microbatches
        self.unsupported_reason: str | None = None
        self._original, self._sharded_count = graph.original or graph, 0

    def find_best(self, shard: Sharder) -> SearchResult:
        """The result may not fit. Raises StrategyError if the pinned count cannot be applied."""

        def count_and_shard(variant: PassManager, nbytes: float, can_shrink: bool) -> SearchResult:
            self._sharded_count += 1
            return shard(variant, nbytes, can_shrink)

        if self.pinned_count:
            if not (variant := self._split_batch(Candidate(self.pinned_count))):
                raise StrategyError(
                    f"microbatches is {self.pinned_count}, but {self.unsupported_reason}; leave "
                    "the count to the planner, or give another"
                )
            return fit_recomputation(variant, count_and_shard)
        best, best_seconds, tried_count = NO_RESULT, math.inf, 0
        for candidate in self.manager.list_candidates(Microbatching):
            seconds = candidate.seconds or 0
            if best.plan and best.fits and seconds >= best_seconds - get_min_improvement(best.plan):
                break
            if variant := self._split_batch(candidate):
                if (result := fit_recomputation(variant, count_and_shard)).is_better_than(best):
                    best, best_seconds = result, seconds + _get_unestimated_seconds(result)
                tried_count += 1
                if tried_count == _MAX_COUNTS_TRIED or self.arguments_exceed_memory:
                    break
        if best.fits or self.arguments_exceed_memory:
            return best
        return self._increase_count(best, count_and_shard)

    def _increase_count(self, best: SearchResult, shard: Sharder) -> SearchResult:
        """For when memory was underestimated: tries larger counts while they lower the peak."""
        for count in list_microbatch_counts(self.analysis.batch_size, self.context.cluster.devices):
            if not (plan := best.plan) or best.fits or plan.microbatches == 1:
                break
            if count < _COUNT_GROWTH * plan.microbatches:
                continue
            if variant := self._split_batch(Candidate(count)):
                result = fit_recomputation(variant, shard)
                if not (
                    result.fits or (result.plan and result.plan.peak_bytes < 0.99 * plan.peak_bytes)
                ):
                    break
                best = result
        return best

    def select_initial_variant(self) -> PassManager:
        """Approximately the variant that `find_best` shards first."""
        count = self.pinned_count or self.manager.list_candidates(Microbatching)[0].decision
        variant = self._split_batch(Candidate(count)) or self._split_batch(Candidate(1))
        assert variant
        return variant.advance_to(SizePadding)

    def _split_batch(self, candidate: Candidate) -> PassManager | None:
        try:
            return self.manager.apply(Microbatching, candidate)
        except StrategyError as error:
            self.unsupported_reason = str(error)
            return None

    @property
    def analysis(self) -> RecomputationSearch:
        return self.context.analyze_memory(self.manager.graph)

    @property
    def has_ample_memory(self) -> bool:
        return self.context.has_ample_memory(self.manager.graph)

    @property
    def arguments_exceed_memory(self) -> bool:
        return self.context.compute_argument_bytes(self._original) > self.context.memory_limit

    @property
    def has_checkpoints(self) -> bool:
        blocks = (block for block, _ in self._original.body.walk_blocks())
        return any(is_in_checkpoint(op.source) for block in blocks for op in block.ops)

    @property
    def is_first_choice(self) -> bool:
        """Whether no variant was rejected, and none of the user's checkpoints could be needed."""
        if self.has_ample_memory:
            return self._sharded_count <= 1
        return self._sharded_count == 1 and not self.has_checkpoints


def _get_unestimated_seconds(result: SearchResult) -> float:
    """The time that the estimate for `result`'s count omits, which another count may avoid."""
    plan = result.plan
    assert plan
    if plan.microbatches == 1:
        return result.memory_penalty
    return max(plan.step_seconds - plan.compute_seconds, 0) / (1 + is_large_plan(plan))
