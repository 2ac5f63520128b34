"""The search for a pipeline that beats the best plan without one."""

import functools
import math
from collections.abc import Callable

from ...cluster import Cluster
from ...errors import StrategyError
from ...frontends.tracing import Traced
from ..driver.variants import VariantSearch
from ..plan import Plan
from ..search_options import SearchOptions
from ..sharding.mesh_search import NO_RESULT, SearchResult
from ..sharding.mesh_sweep import MeshSweep
from ..sharding.meshes import build_grouped_mesh
from .builder import PipelineBuilder, validate_stage_cluster
from .estimates import ShapeCandidate, ShapeEstimator
from .shape import PipelineShape, find_unsupported_reason
from .space import PipelineSpace

# A pipeline places state on submeshes, so it must save at least this fraction of the step time.
MIN_PIPELINE_GAIN = 0.02
# It must also save this much time, which is the uncertainty of the host overhead.
_MIN_GAIN_SECONDS = 2e-3
# Memory-bound op time as a fraction of matmul time, assumed when there is no unpipelined plan.
_MEMORY_BOUND_FRACTION = 0.15
# The total node count of all planned shapes. Planning this many takes seconds.
_NODE_BUDGET = 30_000
_MAX_SHAPES = 4
# Refining the estimated stage mesh seldom helps, so only graphs with fewer nodes try it.
_MAX_NODES_TO_REFINE = 5000
# Mesh refinement removes at most about this fraction of exposed communication. A large graph skips
# refinement if a pipeline saves more.
_REFINABLE_FRACTION = 0.55


class PipelineSearch:
    """Shapes may be searched twice, with different cutoffs. Both searches share one budget."""

    def __init__(
        self,
        traced: Traced,
        variants: VariantSearch,
        options: SearchOptions,
        get_sweep: Callable[[Cluster], MeshSweep],
    ) -> None:
        self._traced, self._get_sweep = traced, functools.cache(get_sweep)
        cluster, limit = variants.context.cluster, variants.context.memory_limit
        self._variants, self._cluster, self._options = variants, cluster, options
        self._pipelines = PipelineBuilder(traced, variants.manager)
        self._make_estimator = lambda ideal_seconds: ShapeEstimator(
            variants.analysis, ideal_seconds, cluster, limit, options
        )
        self._best, self._tried = NO_RESULT, set[PipelineShape]()

    def find_best(
        self, unpipelined: SearchResult, refine: Callable[[SearchResult], SearchResult]
    ) -> SearchResult:
        """Returns the better of the best pipeline and `refine(unpipelined)`.

        `unpipelined` is on the coarsest mesh, and has no plan if the stage count is pinned.
        """
        variants, cluster, options = self._variants, self._cluster, self._options
        if not unpipelined.plan:
            try:
                shape = PipelineShape(options.stages or 2, options.microbatches or 2)
                validate_stage_cluster(self._traced, cluster, shape)
                return self._search_shapes(
                    variants.analysis.matmul_seconds * (1 + _MEMORY_BOUND_FRACTION), math.inf
                )
            except StrategyError as error:
                raise StrategyError(
                    f"stages is {options.stages}, but {error}; leave the count to the planner, "
                    "or give another"
                ) from None
        if (
            1 in (options.stages, options.microbatches, cluster.devices)
            or variants.arguments_exceed_memory
        ):
            return refine(unpipelined)
        if unpipelined.fits and unpipelined.plan.node_count > _MAX_NODES_TO_REFINE:
            exposed_seconds = unpipelined.plan.step_seconds - unpipelined.plan.compute_seconds
            if result := self._find_improvement(
                unpipelined, unpipelined.plan.step_seconds - _REFINABLE_FRACTION * exposed_seconds
            ):
                return result
        unpipelined = refine(unpipelined)
        assert unpipelined.plan
        return (
            self._find_improvement(
                unpipelined, unpipelined.plan.step_seconds if unpipelined.fits else math.inf
            )
            or unpipelined
        )

    def _find_improvement(self, unpipelined: SearchResult, seconds: float) -> SearchResult | None:
        """Finds a pipeline significantly faster than `seconds`, or one that fits if none did."""
        assert unpipelined.plan
        ideal_seconds = _compute_ideal_seconds(unpipelined.plan)
        cutoff = min(seconds * (1 - MIN_PIPELINE_GAIN), seconds - _MIN_GAIN_SECONDS)
        if ideal_seconds >= cutoff or find_unsupported_reason(self._traced):
            return None
        try:
            result = self._search_shapes(ideal_seconds, cutoff)
        except StrategyError:
            return None
        assert result.plan
        is_fast = not result.fits or result.plan.step_seconds < cutoff
        return result if is_fast and result.is_better_than(unpipelined, 0) else None

    def _search_shapes(self, ideal_seconds: float, cutoff: float) -> SearchResult:
        """Raises StrategyError, with the last shape's reason, if none could be planned."""
        pipelines, estimator = self._pipelines, self._make_estimator(ideal_seconds)
        error = StrategyError("no argument has a batch dimension to split into microbatches")
        previous_best = self._best
        for candidate in estimator.rank_candidates(cutoff, pipelines.estimate_imbalance):
            if candidate.shape in self._tried:
                continue
            if self._best.plan and self._best.fits:
                cutoff = min(cutoff, self._best.plan.step_seconds)
            if candidate.seconds >= cutoff or self._is_budget_exhausted():
                break
            self._tried.add(candidate.shape)
            try:
                result = pipelines.plan_shape(
                    candidate.shape,
                    functools.partial(_shard_stages, self._get_sweep, candidate),
                    candidate.replica_count,
                    cutoff=cutoff,
                    operand_bytes=estimator.compute_operand_bytes(candidate.shape),
                )
            except StrategyError as shape_error:
                error = shape_error
                continue
            self._best = result if result.is_better_than(self._best) else self._best
        if not (plan := self._best.plan):
            raise error
        if self._best is not previous_best and pipelines.node_count < _MAX_NODES_TO_REFINE:
            self._best = self._get_sweep(plan.schedule.network.cluster).refine_mesh(self._best)
        return self._best

    def _is_budget_exhausted(self) -> bool:
        count, budget = len(self._tried), _NODE_BUDGET * (2 - self._best.fits)
        return count == _MAX_SHAPES or (count > 0 and count * self._pipelines.node_count > budget)


def _shard_stages(
    get_sweep: Callable[[Cluster], MeshSweep],
    candidate: ShapeCandidate,
    space: PipelineSpace,
    stage: Cluster,
    can_shrink: bool,
) -> SearchResult:
    return get_sweep(stage).search_mesh(
        space, build_grouped_mesh(stage, candidate.tensor_degree)[0], can_shrink
    )


def _compute_ideal_seconds(plan: Plan) -> float:
    """Returns the kernel time per device, if no computation were replicated."""
    kernels = plan.schedule.iter_kernels()
    seconds = sum(k.seconds * runs * k.shard.strategy.shard_count for k, runs in kernels)
    seconds /= plan.matrix.devices
    rewrites = plan.graph.rewrites
    recomputes = rewrites.undoes_checkpoints and rewrites.recomputed
    return max(seconds - (plan.recomputed_seconds if recomputes else 0), seconds / 2)
