"""The search for one layout that serves several functions."""

import functools
import time
from collections.abc import Mapping

from ..._support.garbage_collection import pause_garbage_collection
from ...cluster import Cluster
from ...errors import NoPlanFitsError, StrategyError
from ...frontends.tracing import Traced
from ...passes.base import Candidate
from ...passes.manager import PassManager
from ...passes.size_padding import SizePadding
from ..driver.as_written import AdjustOptions, SearchOutcome, search_with_fallback
from ..driver.variants import VariantSearch
from ..memory_error import format_memory_error
from ..search_options import SearchOptions
from ..sharding.mesh_search import NO_RESULT, SearchResult
from ..sharding.mesh_sweep import MeshSweep, Progress, find_coarsest_meshes
from .plan import JointPlan
from .shared_arguments import SharedArguments
from .space import CombinedPlan, JointSpace


@pause_garbage_collection()
def search_joint_plan(
    traces: Mapping[str, Traced],
    calls: Mapping[str, float],
    sharing: SharedArguments,
    cluster: Cluster,
    limit: float,
    options: Mapping[str, SearchOptions],
    progress: Progress | None = None,
) -> JointPlan:
    """Raises NoPlanFitsError, whose `leanest` is a joint plan, if the limit cannot be met."""
    start = time.perf_counter()
    for name, fn_options in options.items():
        if (fn_options.stages or 1) > 1:
            raise StrategyError(
                f"{name} asks for {fn_options.stages} stages, but functions that share a layout "
                "cannot be pipelines; leave the stages out"
            )

    def run_search(adjust_options: AdjustOptions) -> SearchOutcome:
        adjusted = {name: adjust_options(fn_options) for name, fn_options in options.items()}
        search = _JointSearch(traces, calls, sharing, cluster, limit, adjusted, progress)
        result = search.find_best()
        assert isinstance(result.plan, CombinedPlan)
        return SearchOutcome(result, [*search.variants.values()], [*result.plan.plans.values()])

    result, variants, _ = search_with_fallback(run_search)
    assert isinstance(result.plan, CombinedPlan)
    joint = JointPlan(result.plan.plans, calls, sharing, limit, time.perf_counter() - start)
    for name, plan in joint.items():
        plan.options, plan.gap, plan.search_seconds = (
            options[name],
            result.gap,
            joint.search_seconds,
        )
    if not joint.fits:
        name = min(joint, key=lambda name: joint[name].memory_limit - joint[name].peak_bytes)
        unsupported_reason = dict(zip(traces, variants))[name].unsupported_reason
        message = format_memory_error(joint[name], unsupported_reason, joint.get_other_bytes(name))
        raise NoPlanFitsError(f"for {name}, {message}", joint)
    return joint


class _JointSearch:
    """Selects microbatches and recomputation per function, and layouts for all at once."""

    def __init__(
        self,
        traces: Mapping[str, Traced],
        calls: Mapping[str, float],
        sharing: SharedArguments,
        cluster: Cluster,
        limit: float,
        options: Mapping[str, SearchOptions],
        progress: Progress | None,
    ) -> None:
        self._traces, self._calls, self._sharing, self._cluster = traces, calls, sharing, cluster
        self._sweep = MeshSweep(
            next(iter(traces.values())), cluster, limit, progress or (lambda _: None)
        )
        self.variants = {}
        for name, traced in traces.items():
            other_types = (
                traces[f].graph.body.arguments[i].type
                for f, i in sharing.list_other_arguments(name)
            )
            available_bytes = max(limit - sum(x.nbytes for x in other_types) / cluster.devices, 1)
            self.variants[name] = VariantSearch(
                traced.graph, cluster, available_bytes, options[name]
            )
        self._selected = {name: x.select_initial_variant() for name, x in self.variants.items()}
        self._paddings: list[dict[str, Candidate]] = []
        self._shard_all = functools.cache(self._shard_on_first_mesh)
        self._best = NO_RESULT

    def find_best(self) -> SearchResult:
        for name, variants in self.variants.items():
            if variants.pinned_count or not variants.has_ample_memory:
                variants.find_best(functools.partial(self._shard_variant, name))
        self._shard_all(*self._selected.values())
        for name, variants in self.variants.items():
            assert isinstance(self._best.plan, CombinedPlan)
            if not self._best.plan.plans[name].fits:  # The other functions reduced its memory.
                variants.find_best(functools.partial(self._shard_variant, name))
        return self._sweep.refine_mesh(self._best)

    def _shard_variant(self, name: str, variant: PassManager, *_: object) -> SearchResult:
        """The result for one function, sharded with the others' best variants so far."""
        selected = self._selected | {name: variant.advance_to(SizePadding)}
        result = self._shard_all(*selected.values())
        assert isinstance(result.plan, CombinedPlan)
        penalty = result.memory_penalty / self._calls[name]
        return result._replace(plan=result.plan.plans[name], memory_penalty=penalty)

    def _shard_on_first_mesh(self, *variants: PassManager) -> SearchResult:
        """The first variants select the padding for all."""
        selected, best = dict(zip(self._traces, variants)), NO_RESULT
        for padding in self._paddings or _list_paddings(selected):
            padded = {
                name: self._traces[name]._replace(
                    graph=x.apply(SizePadding, padding[name]).run_remaining_passes()
                )
                for name, x in selected.items()
            }
            space = JointSpace(padded, self._calls, self._sharing)
            for matrix in find_coarsest_meshes(space, self._cluster):
                if (result := self._sweep.search_mesh(space, matrix, False)).is_better_than(best):
                    best, self._paddings = result, [padding]
        if best.is_better_than(self._best):
            self._best, self._selected = best, selected
        return best


def _list_paddings(variants: Mapping[str, PassManager]) -> list[dict[str, Candidate]]:
    """Entry i has each function's candidate i, or its last one."""
    candidates = {name: x.list_candidates(SizePadding) for name, x in variants.items()}
    return [
        {name: paddings[min(i, len(paddings) - 1)] for name, paddings in candidates.items()}
        for i in range(max(map(len, candidates.values())))
    ]
