"""Fits a plan into memory: by recomputation during the search, and again after compilation."""

import logging
from collections.abc import Callable
from dataclasses import replace

from ...cluster import format_bytes
from ...cluster.memory import suggest_higher_limit
from ...errors import NoPlanFitsError
from ...passes.base import HEADROOM, NOTABLE_GAIN, Candidate
from ...passes.manager import PassManager
from ...passes.remat.choice import Recomputation, RecomputationSearch
from ...passes.remat.selection import Rematerialization
from ..plan import Plan
from ..sharding.mesh_search import LARGE_GRAPH, NO_RESULT, SearchResult

# Pads and shards a variant. Also receives its estimated bytes per device, and `can_shrink`: whether
# a variant with less memory may follow, in which case fewer attempts to fit are needed.
Sharder = Callable[[PassManager, float, bool], SearchResult]
# Each attempt shards the entire graph, or compiles it, and further ones seldom help.
_MAX_ATTEMPTS = 4
# Estimates overstate the gain, so graphs above LARGE_GRAPH nodes need a 4% margin.
_LARGE_GRAPH_GAIN = 0.04
# The fraction of the limit that is taken from activations if the sharding uses it better.
_FREED_FRACTION = 1 / 8
# Each search after a compilation lowers the limit by this fraction more than XLA's excess.
_COMPILED_MARGIN = 0.02

_logger = logging.getLogger(__name__)


def fit_recomputation(
    variant: PassManager,
    shard: Sharder,
    budget: float | None = None,
    in_flight_count: float = 1,
    repeat_count: int = 1,
) -> SearchResult:
    """Adjusts the recomputation budget until the plan's peak is just under the memory target.

    In a pipeline, `budget` and the estimates are those of one microbatch: `in_flight_count`
    microbatches hold activations at once, and recomputation runs `repeat_count` times.
    """
    variant, context = variant.advance_to(Rematerialization), variant.context
    if not context.may_recompute:
        return shard(variant, 0, False)
    analysis, limit = context.analyze_memory(variant.graph), context.memory_limit
    budget = context.compute_budget(variant.graph) if budget is None else budget
    best, tried = NO_RESULT, set()
    for attempt in range(_MAX_ATTEMPTS):
        choice = analysis.select_within_budget(budget)
        if choice in tried and best.fits:
            break
        tried.add(choice)
        can_shrink = choice.peak_bytes <= budget and attempt + 1 < _MAX_ATTEMPTS
        recomputed = variant.apply(Rematerialization, Candidate(choice, choice.seconds))
        result = shard(recomputed, choice.peak_bytes, can_shrink)
        had_fit, is_better = best.fits, result.is_better_than(best)
        best = result if is_better else best
        if not (plan := result.plan):
            break
        _logger.info("Simulated %.4g s and %s", plan.step_seconds, format_bytes(plan.peak_bytes))
        if had_fit and not is_better:
            break
        min_gain, is_large = get_min_improvement(plan) / 2, is_large_plan(plan)
        unused_bytes = (context.memory_target - plan.peak_bytes) / in_flight_count
        freed_bytes = limit * _FREED_FRACTION / in_flight_count
        penalty = (result.memory_penalty - min_gain) / repeat_count
        if not result.fits:  # An attempt on a large graph is expensive, so it frees more.
            budget = choice.peak_bytes + unused_bytes * (1 + (attempt + is_large) / 2)
        elif not is_large and _should_recompute_more(analysis, choice, freed_bytes, penalty):
            budget = choice.peak_bytes - freed_bytes
        elif not is_large and unused_bytes * in_flight_count < -limit * HEADROOM / 2:
            budget = choice.peak_bytes + unused_bytes
        else:
            budget = choice.peak_bytes + max(unused_bytes, 0)
            if (
                choice.seconds - analysis.select_within_budget(budget).seconds
            ) * repeat_count < min_gain:
                break
        if not can_shrink and budget < choice.peak_bytes:
            break
    return best


def _should_recompute_more(
    analysis: RecomputationSearch, choice: Recomputation, freed_bytes: float, memory_penalty: float
) -> bool:
    """Whether `freed_bytes` save the sharding more seconds than their recomputation takes."""
    gain = memory_penalty * min(1, 2 * freed_bytes / max(analysis.weight_bytes, 1))
    return (
        gain > 0
        and gain
        > analysis.select_within_budget(choice.peak_bytes - freed_bytes).seconds - choice.seconds
    )


def is_large_plan(plan: Plan) -> bool:
    return plan.node_count > LARGE_GRAPH


def get_min_improvement(plan: Plan) -> float:
    """The estimated gain in seconds that justifies sharding another variant."""
    return plan.step_seconds * (_LARGE_GRAPH_GAIN if is_large_plan(plan) else NOTABLE_GAIN)


def fit_compiled_memory(
    plan: Plan, compile_peak: Callable[[Plan], int], search: Callable[[float], Plan]
) -> Plan:
    """While a plan compiles to more than its limit, searches again under a lower one."""
    limit, peaks = plan.memory_limit, []
    for _ in range(_MAX_ATTEMPTS):
        peaks.append(compile_peak(plan))
        _logger.info("XLA needs %s of %s", format_bytes(peaks[-1]), format_bytes(limit))
        if peaks[-1] <= limit:
            return plan
        try:
            lower_limit = plan.peak_bytes * limit / peaks[-1] * (1 - _COMPILED_MARGIN * len(peaks))
            plan = replace(search(lower_limit), memory_limit=limit)
        except NoPlanFitsError as error:
            if error.leanest is None or error.leanest.peak_bytes >= plan.peak_bytes:
                break
            plan = replace(error.leanest, memory_limit=limit)
    message = (
        f"no plan fits in {format_bytes(limit)} per device once compiled; the smallest needs "
        f"{format_bytes(min(peaks))}. Raise the limit, use more devices or use a smaller batch. "
        + suggest_higher_limit(limit, plan.cluster)
    )
    raise NoPlanFitsError(message.rstrip())
