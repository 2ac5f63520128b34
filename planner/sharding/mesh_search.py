"""The search on one mesh, constrained by the schedule's peak memory."""

import math
from dataclasses import replace
from typing import NamedTuple

from ...passes.base import HEADROOM, NOTABLE_GAIN
from ...schedule.sharding import Sharding
from ..plan import Plan
from ..scheduled_plan import Decisions
from ..solver import Solution, solve
from .exposure import Exposure
from .formulation import EdgeTables, Formulation
from .space import SearchSpace
from .variables import Variables

_GAP = 2e-4
# The fraction of the step time that another search or another axis must save.
MIN_GAIN = 0.001
# An overlapped collective takes cores from the concurrent kernel, which the simulator ignores.
# Adding this fraction of its time breaks near ties in favor of less communication.
_OVERLAP_COST_FRACTION = 0.03
# Above this many nodes each plan takes seconds, so fewer are tried.
LARGE_GRAPH = 20_000


class SearchResult(NamedTuple):
    """`cost` and `bound` are objective values. `plan` is None if no plan beat the cutoff.

    `memory_penalty` is the part of `cost` that the memory limit causes.
    """

    plan: Plan | None
    cost: float
    bound: float
    memory_penalty: float = 0

    @property
    def fits(self) -> bool:
        return self.plan is not None and self.plan.fits

    @property
    def gap(self) -> float:
        return max(0, 1 - self.bound / self.cost) if self.cost else 0

    @property
    def rank(self) -> tuple[int, float]:
        """Plans that fit sort first, by simulated time. The others follow, by peak memory."""
        if self.plan is None:
            return 2, 0
        if not self.plan.fits:
            return 1, self.plan.peak_bytes
        is_full = self.plan.peak_bytes > self.plan.memory_limit * (1 - HEADROOM / 2)
        seconds = self.plan.step_seconds + _OVERLAP_COST_FRACTION * self.plan.comm_seconds
        return 0, seconds * (1 + NOTABLE_GAIN * is_full)

    def is_better_than(self, other: "SearchResult", margin: float = MIN_GAIN) -> bool:
        tier, value = self.rank
        return (tier, value * (1 + margin)) < other.rank


NO_RESULT = SearchResult(None, math.inf, math.inf)


class MeshSearch:
    def __init__(self, space: SearchSpace, tables: EdgeTables, limit: float) -> None:
        self.space, self._tables, self._limit = space, tables, limit
        self.target = limit * (1 - HEADROOM)
        self._variables = Variables(space, tables.choices)
        self._unconstrained: tuple[Exposure, Formulation, Solution] | None = None
        self._plans: list[Plan] = []

    def solve_unconstrained(
        self, exposure: Exposure, cutoff: float
    ) -> tuple[Formulation, Solution]:
        """Solves without a memory limit, cached. Stops once the lower bound reaches `cutoff`."""
        if self._unconstrained is None or self._unconstrained[0] != exposure:
            formulation = self.build_formulation(None, exposure)
            solution = solve(formulation.problem, gap=_GAP, cutoff=cutoff)
            self._unconstrained = exposure, formulation, solution
        return self._unconstrained[1:]

    def find_plan(
        self, exposure: Exposure, cutoff: float = math.inf, attempts: int = 5
    ) -> SearchResult:
        """Returns no plan if the cost on this mesh cannot be below `cutoff`."""
        formulation, unconstrained = self.solve_unconstrained(exposure, cutoff)
        if unconstrained.cost >= cutoff:
            return NO_RESULT
        best = NO_RESULT
        if self.space.limit_ratio is None:
            best = SearchResult(
                self.build_plan(formulation.decode_sharding(unconstrained.choices)),
                unconstrained.cost,
                unconstrained.lower_bound,
            )
            if best.plan and best.plan.peak_bytes <= self.target:
                return best
        # The solver's memory model only approximates the schedule's, so its limit is adjusted
        # until the schedule's peak is just under the target.
        solver_limit = self.target * (self.space.limit_ratio or 1)
        formulation = self.build_formulation(solver_limit, exposure)
        for _ in range(attempts):
            solution = solve(
                replace(formulation.problem, limit=solver_limit), gap=_GAP, cutoff=cutoff
            )
            if solution.fits and solution.cost >= cutoff:
                break
            plan = self.build_low_memory_plan(formulation.decode_sharding(solution.choices))
            bound = max(solution.lower_bound, unconstrained.lower_bound)
            result = SearchResult(plan, solution.cost, bound, solution.cost - unconstrained.cost)
            if has_gained := result.is_better_than(best):
                best = result
                self.space.limit_ratio = solver_limit / self.target
            target_ratio = self.target / plan.peak_bytes
            if target_ratio >= 1 - HEADROOM / 2:
                if (
                    target_ratio < 1.05
                    or not has_gained
                    or result.memory_penalty < NOTABLE_GAIN * result.cost
                ):
                    break
                solver_limit *= target_ratio
            elif solution.fits:
                solver_limit = solution.peak * target_ratio * 0.99
            else:
                break
        return best

    def build_formulation(self, limit: float | None, exposure: Exposure) -> Formulation:
        return Formulation(self._variables, self._tables, limit, exposure)

    def build_plan(
        self, sharding: Sharding, retained_bytes: float = math.inf, may_use_rings: bool = True
    ) -> Plan:
        decisions = Decisions(sharding, retained_bytes, self.target, may_use_rings)
        if cached := next((plan for plan in self._plans if plan.decisions == decisions), None):
            return cached
        plan = self.space.build_plan(self._tables.redistributor, decisions, self._limit)
        self._plans = [*self._plans[-1:], plan]
        return plan

    def build_low_memory_plan(self, sharding: Sharding) -> Plan:
        """Frees and regathers idle copies, unless that is exposed and retaining them fits."""
        smallest = self.build_plan(sharding, 0)
        available_bytes, exposed_seconds = (
            self.target - smallest.peak_bytes,
            smallest.step_seconds - smallest.compute_seconds,
        )
        if (
            available_bytes <= 0
            or exposed_seconds < MIN_GAIN * smallest.step_seconds * 5
            or not smallest.schedule.has_repeats
        ):
            return smallest
        retaining = self.build_plan(sharding, available_bytes)
        return (
            retaining
            if retaining.fits and retaining.step_seconds <= smallest.step_seconds
            else smallest
        )
