"""The mesh-independent state of a graph's sharding search."""

import contextlib
import copy
import functools
from collections.abc import Sequence
from typing import NamedTuple

from ...frontends.tracing import Traced
from ...graph import Node, Slot, Value
from ...graph.analysis.liveness import Liveness
from ...layouts.redistribution import Redistributor
from ...ops_info import Strategy
from ...schedule.sharding import Sharding
from ..plan import Plan
from ..scheduled_plan import Decisions
from .exposure import ALL_OVERLAPPED, Exposure, compute_exposure
from .node_classes import NodeClasses
from .strategy_table import NodeKind


class ResidentValue(NamedTuple):
    """A value that stays live between programs: `copies` per interval, and a send cost per byte."""

    value: Value
    byte_seconds: float
    intervals: list[tuple[int, int]]
    copies: int


class SearchSpace:
    """With `tie_layers`, equal layers get equal strategies."""

    resident_values: Sequence[ResidentValue] = ()
    first_exposure = ALL_OVERLAPPED
    # The maximum number of simulate-and-solve rounds. Exposure seldom changes after the second.
    max_reweightings = 2
    tied_slots: Sequence[tuple[Slot, Slot]] = ()  # Pairs of slots that must have equal layouts.

    def __init__(self, traced: Traced, tie_layers: bool = True) -> None:
        self.traced, self.liveness, self._tie_layers = traced, Liveness(traced.graph), tie_layers
        self.kinds = {node: NodeKind.from_node(node, self.liveness) for node in self.liveness.runs}
        # The solver limit that gave the best plan, divided by the target. None until memory binds.
        self.limit_ratio: float | None = None

    @functools.cached_property
    def classes(self) -> NodeClasses:
        return NodeClasses(self.liveness, self.kinds if self._tie_layers else None)

    def build_plan(self, redistributor: Redistributor, decisions: Decisions, limit: float) -> Plan:
        return Plan.from_decisions(self.traced, self.liveness, redistributor, decisions, limit)

    def measure_exposure(self, plan: Plan, previous: Exposure) -> Exposure:
        return compute_exposure(plan, self.liveness, previous)

    @property
    def has_repeats(self) -> bool:
        return len(self.classes.members) < len(self.kinds)

    def replace_kinds(self, kinds: dict[Node, NodeKind], tie_layers: bool = True) -> "SearchSpace":
        space = copy.copy(self)
        with contextlib.suppress(AttributeError):
            del space.classes  # Invalidates the cached property.
        space.kinds, space._tie_layers = kinds, tie_layers
        return space

    def fix_other_axes(self, sharding: Sharding, split_axis: int) -> "SearchSpace":
        """For the mesh with `split_axis` split in two. The other axes keep their roles."""

        @functools.cache
        def fix_roles(kind: NodeKind, strategy: Strategy) -> NodeKind:
            others = [axis for axis in strategy.matrix.axes if axis != split_axis]
            roles = tuple(
                (axis + (axis > split_axis), strategy.get_axis_role(axis)) for axis in others
            )
            return kind._replace(fixed_roles=roles)

        space = copy.copy(self)
        space.kinds = {
            n: fix_roles(self.kinds[n], sharding.strategies[n]) for n in self.classes.members
        }
        return space
