"""The entry point of the search for one function."""

import functools
import time

from ..._support.garbage_collection import pause_garbage_collection
from ...cluster import Cluster
from ...errors import NoPlanFitsError
from ...frontends.tracing import Traced
from ..memory_error import format_memory_error
from ..pipelines.search import PipelineSearch
from ..plan import Plan
from ..search_options import DEFAULT_OPTIONS, SearchOptions
from ..sharding.mesh_search import NO_RESULT
from ..sharding.mesh_sweep import MeshSweep, Progress
from .as_written import AdjustOptions, SearchOutcome, search_with_fallback
from .variants import VariantSearch


@pause_garbage_collection()
def search_plan(
    traced: Traced,
    cluster: Cluster,
    limit: float,
    options: SearchOptions = DEFAULT_OPTIONS,
    progress: Progress | None = None,
) -> Plan:
    """Raises NoPlanFitsError if no plan has a peak of at most `limit` bytes per device."""
    start = time.perf_counter()
    make_sweep = functools.partial(
        MeshSweep, traced, limit=limit, progress=progress or (lambda _: None)
    )

    def run_search(adjust_options: AdjustOptions) -> SearchOutcome:
        adjusted = adjust_options(options)
        sweep, variants = make_sweep(cluster), VariantSearch(traced.graph, cluster, limit, adjusted)
        result = (
            NO_RESULT
            if (options.stages or 1) > 1
            else variants.find_best(sweep.search_coarsest_meshes)
        )
        result = PipelineSearch(traced, variants, adjusted, make_sweep).find_best(
            result, sweep.refine_mesh
        )
        assert result.plan
        return SearchOutcome(result, [variants], [result.plan])

    result, (variants,), (plan,) = search_with_fallback(run_search)
    plan.options = options
    if not result.fits:
        raise NoPlanFitsError(format_memory_error(plan, variants.unsupported_reason), plan)
    plan.gap, plan.search_seconds = result.gap, time.perf_counter() - start
    return plan
