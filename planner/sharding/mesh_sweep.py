"""The search over meshes: starts with one axis per interconnect level, and splits axes greedily."""

import functools
import gc
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...cluster import Cluster
from ...cost_model import CostModel
from ...errors import StrategyError
from ...frontends.named_ops import check_device_count
from ...frontends.tracing import Traced
from ...graph import Graph, Node
from ...layouts import DeviceMatrix, Network
from ...passes.base import NOTABLE_GAIN, Candidate
from ...passes.manager import PassManager
from ...passes.size_padding import SizePadding
from ..plan import Plan
from .exposure import ALL_EXPOSED, Exposure
from .formulation import EdgeTables
from .mesh_search import MIN_GAIN, NO_RESULT, MeshSearch, SearchResult
from .meshes import iter_axis_splits, iter_meshes_by_rank
from .space import SearchSpace

Progress = Callable[[str], None]
_MAX_AXES = 3
_SMALL_GRAPH = 3000
_MAX_AXES_FOR_PINS = 5
# A tensor has about rank ** axes layouts, and edge tables are quadratic in that count.
_MAX_LAYOUTS = 1000
# A fourth axis is tried only if transfers along one axis take this fraction of the step time.
_MIN_AXIS_COMM_FRACTION = 0.12
# Exposed communication below this fraction of the step time does not justify solving again.
_MIN_EXPOSED_FRACTION = 0.005


class _SearchState(NamedTuple):
    """The final state of the search that found a plan, from which refinement continues."""

    space: SearchSpace
    exposure: Exposure
    cost: float


class MeshSweep:
    def __init__(self, traced: Traced, cluster: Cluster, limit: float, progress: Progress) -> None:
        self._traced, self._cluster, self._limit = traced, cluster, limit
        self._progress = progress
        self._exposure = ALL_EXPOSED
        self._paddings: list[Candidate] = []
        self._states: dict[Plan, _SearchState] = {}
        self._get_tables = functools.lru_cache(2)(
            lambda matrix: EdgeTables(Network(CostModel(cluster), matrix))
        )
        self._best, self._cutoff = NO_RESULT, math.inf

    def _create_search(self, space: SearchSpace, matrix: DeviceMatrix) -> MeshSearch:
        gc.collect(0)  # Frees the last mesh's tables.
        self._progress(f"Searching mesh {' x '.join(map(str, matrix.sizes))}")
        return MeshSearch(space, self._get_tables(matrix), self._limit)

    def search_coarsest_meshes(
        self, variant: PassManager, estimated_bytes: float, can_shrink: bool
    ) -> SearchResult:
        """The best plan on the coarsest meshes. The first variant selects the padding for all."""
        best = NO_RESULT
        for padding in self._paddings or variant.list_candidates(SizePadding):
            graph = variant.apply(SizePadding, padding).run_remaining_passes()
            space = SearchSpace(self._traced._replace(graph=graph))
            if estimated_bytes + _estimate_gathered_bytes(graph, self._cluster) > self._limit:
                space.limit_ratio = 1  # An unconstrained solution would keep all weights gathered.
            for matrix in find_coarsest_meshes(space, self._cluster):
                result = self.search_mesh(space, matrix, can_shrink)
                if result.is_better_than(best):
                    best, self._paddings = result, [padding]
        return best

    def search_mesh(
        self, space: SearchSpace, matrix: DeviceMatrix, can_shrink: bool
    ) -> SearchResult:
        return self._solve_with_reweighting(
            self._create_search(space, matrix), 2 if can_shrink else 5
        )

    def _solve_with_reweighting(self, search: MeshSearch, attempts: int) -> SearchResult:
        """Alternates solving and simulating, weighting each transfer by its exposed fraction."""
        overlaps = self._cluster.device.overlaps
        exposure = search.space.first_exposure if overlaps else ALL_EXPOSED
        best = last = search.find_plan(exposure, attempts=attempts)
        for _ in range(search.space.max_reweightings * overlaps):
            plan = last.plan
            if not (plan and plan.fits) or plan.compute_seconds >= plan.step_seconds * (
                1 - _MIN_EXPOSED_FRACTION
            ):
                break
            exposure = search.space.measure_exposure(plan, exposure)
            last = search.find_plan(exposure, attempts=attempts)
            has_gained = last.is_better_than(best, _MIN_EXPOSED_FRACTION)
            best = last if last.plan is best.plan or last.is_better_than(best, 0) else best
            if (
                not has_gained
                and last.plan
                and last.plan.step_seconds < plan.step_seconds * (1 + _MIN_EXPOSED_FRACTION)
            ):
                break
        assert best.plan
        self._states[best.plan] = _SearchState(search.space, exposure, last.cost)
        return best

    def refine_mesh(self, result: SearchResult) -> SearchResult:
        """Splits the axes of `result`'s mesh while that lowers the cost."""
        assert result.plan
        space, self._exposure, cost = self._states[result.plan]
        self._states.clear()
        self._best, self._cutoff = result, cost * (1 - MIN_GAIN) if result.fits else math.inf
        # If the arguments alone exceed memory, more meshes only change the peak in the error.
        argument_bytes = self._traced.graph.argument_bytes
        is_small = len(space.kinds) < _SMALL_GRAPH
        cannot_fit = argument_bytes > self._limit * self._cluster.devices and not is_small
        max_axes = _compute_max_axes(space)

        def can_add_axis() -> bool:
            return not cannot_fit and len(self._best_plan.matrix.sizes) < max_axes

        while (
            can_add_axis()
            and len(self._best_plan.matrix.sizes) < _MAX_AXES
            and self._split_best_axis(space)
        ):
            pass
        if is_small and space.has_repeats:
            untied = space.replace_kinds(space.kinds, tie_layers=False)
            if self._try_search(self._create_search(untied, self._best_plan.matrix), NOTABLE_GAIN):
                space = untied
        if can_add_axis() and len(self._best_plan.matrix.sizes) == _MAX_AXES:
            self._refine_busiest_axis(space)
        return self._best

    @property
    def _best_plan(self) -> Plan:
        assert self._best.plan
        return self._best.plan

    def _try_search(self, search: MeshSearch, margin: float = MIN_GAIN) -> bool:
        result = search.find_plan(self._exposure, self._cutoff * (1 + MIN_GAIN - margin))
        if is_better := result.is_better_than(self._best, margin):
            self._best = result
            self._cutoff = result.cost * (1 - MIN_GAIN) if result.fits else math.inf
        return is_better

    def _split_best_axis(self, space: SearchSpace) -> bool:
        """Tries splitting each axis, and applies the memory limit only to the fastest mesh."""
        network, improved = self._best_plan.schedule.network, False
        fastest, cutoff = None, self._cutoff
        for axis in reversed(network.matrix.axes):
            is_outer, failed = network.axis_levels[axis] < max(network.axis_levels), []
            for matrix in iter_axis_splits(network.matrix, axis):
                inner = matrix.sizes[axis + 1]
                if is_outer and any(inner % size == 0 for size in failed):
                    continue  # Between nodes, multiples of a size that did not help are skipped.
                search = self._create_search(space, matrix)
                if not self._best_plan.fits:
                    improved |= (is_better := self._try_search(search))
                    cutoff = self._cutoff
                elif (
                    is_better := (
                        cost := search.solve_unconstrained(self._exposure, cutoff)[1].cost
                    )
                    < cutoff
                ):
                    fastest, cutoff = search, cost * (1 - MIN_GAIN)
                if not is_better:
                    failed.append(inner)
        return (fastest is not None and self._try_search(fastest)) or improved

    def _refine_busiest_axis(self, space: SearchSpace) -> None:
        """A full search of four axes is too slow, so only the two new axes are searched."""
        plan, sharding = self._best_plan, self._best_plan.decisions.sharding
        axis_seconds = {
            axis: sum(
                c.cost.transfer_seconds * c.runs for c in plan.collectives if c.axes == (axis,)
            )
            for axis in plan.matrix.axes
            if any(iter_axis_splits(plan.matrix, axis))
        }
        busiest = max(axis_seconds, key=axis_seconds.__getitem__, default=None)
        if (
            busiest is not None
            and axis_seconds[busiest] > _MIN_AXIS_COMM_FRACTION * plan.step_seconds
        ):
            matrix = next(iter_axis_splits(plan.matrix, busiest))
            self._try_search(self._create_search(space.fix_other_axes(sharding, busiest), matrix))


def _estimate_gathered_bytes(graph: Graph, cluster: Cluster) -> float:
    """Estimates the 16-bit size of all weights, assuming float32 weights and Adam state."""
    return graph.argument_bytes / 6 * (cluster.devices > 1)


def _compute_max_axes(space: SearchSpace) -> int:
    shapes = {x.type.shape for x in space.liveness.definition_times}
    rank = max((sum(n > 1 for n in shape) for shape in shapes), default=0)
    return max(int(math.log(_MAX_LAYOUTS + 0.5, max(rank, 2))), 1)


def find_coarsest_meshes(space: SearchSpace, cluster: Cluster) -> list[DeviceMatrix]:
    """Returns the meshes with the fewest axes that satisfy every pin."""
    pinned = {kind: node for node, kind in space.kinds.items() if kind.pins}
    tried: list[DeviceMatrix] = []
    for matrices in iter_meshes_by_rank(cluster, _MAX_AXES_FOR_PINS, _compute_max_axes(space)):
        if feasible := [m for m in matrices if all(kind.list_strategies(m) for kind in pinned)]:
            return feasible
        tried += matrices
    impossible = [
        node for kind, node in pinned.items() if not any(map(kind.list_strategies, tried))
    ]
    for node in impossible:
        check_device_count(node, cluster.devices)
    raise StrategyError(
        f"no mesh of {cluster.devices} devices, with up to {_MAX_AXES_FOR_PINS} axes, "
        f"satisfies {_describe_pins(impossible or pinned.values())}; "
        f"use shard counts whose product divides {cluster.devices}"
    )


def _describe_pins(nodes: Iterable[Node]) -> str:
    pins = [
        f"shard counts {pin.shard_counts} at {node.source}"
        for node in nodes
        for _, pin in node.pins
    ]
    return " and ".join(pins[:4]) + (" and others" if len(pins) > 4 else "")
