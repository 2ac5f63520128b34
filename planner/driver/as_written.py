"""Keeps the program as written among the candidates of `recompute="auto"`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...errors import StrategyError
from ..plan import Plan
from ..search_options import SearchOptions
from ..sharding.mesh_search import SearchResult
from .variants import VariantSearch

# Up to this many nodes, a second search takes about a second.
_SMALL_GRAPH = 1000

AdjustOptions = Callable[[SearchOptions], SearchOptions]


class SearchOutcome(NamedTuple):
    """`variants` and `plans` have one entry for each function that was planned."""

    result: SearchResult
    variants: Sequence[VariantSearch]
    plans: Sequence[Plan]


def disable_recomputation(options: SearchOptions) -> SearchOptions:
    return replace(options, recompute="as-written")


def search_with_fallback(run_search: Callable[[AdjustOptions], SearchOutcome]) -> SearchOutcome:
    """The better of the search under the user's options and that under "as-written".

    `run_search` applies its argument to the options of every function.
    """
    try:
        outcome = run_search(lambda options: options)
    except StrategyError as error:
        try:
            return run_search(disable_recomputation)
        except StrategyError:
            raise error from None
    pairs = zip(outcome.variants, outcome.plans, strict=True)
    if not any(_should_search_as_written(*pair, outcome.result.fits) for pair in pairs):
        return outcome
    try:
        as_written = run_search(disable_recomputation)
    except StrategyError:
        return outcome
    return min(outcome, as_written, key=_get_rank)


def _get_rank(outcome: SearchOutcome) -> tuple[int, float]:
    plan = outcome.result.plan
    return (0, plan.step_seconds) if plan and plan.fits else outcome.result.rank


def _should_search_as_written(variants: VariantSearch, plan: Plan, fits: bool) -> bool:
    if not variants.context.may_recompute or variants.arguments_exceed_memory:
        return False
    if not fits or not variants.is_first_choice:
        return True
    # Memory did not constrain the choice, so only an error in its estimates can make it slower.
    is_rewritten = bool(plan.graph.rewrites.recomputed) or variants.has_checkpoints
    return is_rewritten and plan.node_count <= _SMALL_GRAPH
