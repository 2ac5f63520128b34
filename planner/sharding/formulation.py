"""Encodes a graph on one mesh as a solver problem, and decodes the solution as a sharding.

An edge's cost is the redistribution from a producer to a user. A value with several users gets an
intermediate variable for its storage layout, so that they share one redistribution.
"""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ...errors import StrategyError
from ...graph import Value
from ...graph.analysis.partial_sums import get_cost_type
from ...layouts import Network, TensorType
from ...layouts.redistribution import Redistributor
from ...schedule.sharding import Sharding
from ..solver import Edge, LiveRange, Problem
from .choices import LayoutChoices, MeshChoices
from .exposure import Exposure
from .node_classes import ValueClass
from .variables import Endpoint, Variables

# A value that is idle for more ops than this gets a storage layout variable, to save memory.
_MAX_IDLE_OPS = 8
# Copies that are live for one op are tracked only above this fraction of the limit.
_MIN_COPY_FRACTION = 1e-3


class _Traffic(NamedTuple):
    """`weight` is the number of transfers per step times their exposed fraction."""

    tensor: TensorType
    is_deferrable: bool
    weight: float
    copies: float = 0  # Local slice copies per step, which are always exposed.


class EdgeTables:
    """Edge tables on one mesh, each computed once."""

    def __init__(self, network: Network) -> None:
        self.redistributor, self.choices = Redistributor(network), MeshChoices(network)
        self._get_unweighted = functools.cache(self._compute_unweighted)
        self.get_costs = functools.cache(self._compute_costs)
        self.get_argument_costs = functools.cache(self._compute_argument_costs)

    def _compute_costs(
        self, traffic: _Traffic, source: LayoutChoices, target: LayoutChoices
    ) -> np.ndarray:
        table = (
            self._get_unweighted(traffic.tensor, traffic.is_deferrable, source, target)
            * traffic.weight
        )
        if traffic.copies:
            source_bytes, target_bytes = (
                self.choices.get_stored_bytes(traffic.tensor, x) for x in (source, target)
            )
            copy_seconds = self.choices.network.cost_model.estimate_memory_seconds(2 * target_bytes)
            table += traffic.copies * copy_seconds * np.greater.outer(source_bytes, target_bytes)
        return table

    def _compute_unweighted(
        self, tensor: TensorType, is_deferrable: bool, source: LayoutChoices, target: LayoutChoices
    ) -> np.ndarray:
        seconds = self.redistributor.compute_seconds(
            tensor, source.distinct, target.distinct, is_deferrable
        )
        return np.ascontiguousarray(seconds[source.inverse][:, target.inverse])

    def _compute_argument_costs(
        self, traffic: _Traffic, source: LayoutChoices, target: LayoutChoices
    ) -> np.ndarray:
        """The cost table for an argument, which is either copied or used in place.

        `target` lists every layout twice. The second half aliases the argument's buffer, which
        takes no extra memory but is feasible only if the argument has that layout.
        """
        table = self.get_costs(traffic, source, target).copy()
        aliases = table[:, table.shape[1] // 2 :]
        aliases[aliases > 0] = np.inf
        return table


class Formulation:
    """Memory constraints are included only if `limit` is not None."""

    def __init__(
        self, variables: Variables, tables: EdgeTables, limit: float | None, exposure: Exposure
    ) -> None:
        self._variables, self._tables, self._limit = variables, tables, limit
        self._liveness, self._classes = variables.liveness, variables.classes
        self._exposure = exposure
        self._get_storage_layouts = functools.cache(self._list_storage_layouts)
        self._costs = list(variables.costs)
        self._edges: list[Edge] = []
        self._live_ranges: list[LiveRange] = []
        self._storage_variables: list[tuple[list[Value], Endpoint]] = []
        for values in self._classes.values:
            producer = values.members[0].producer
            if producer and self._classes.representatives[producer.node] not in variables.followers:
                self._add_value_class(values)
        self._add_resident_values()
        self._add_layout_ties()
        if limit is not None:
            self._add_scratch_memory()
        self.problem = Problem(self._costs, self._edges, self._live_ranges, limit)

    def decode_sharding(self, choices: np.ndarray) -> Sharding:
        indices, sharding = choices.tolist(), Sharding({}, {})
        for representative, (variable, view) in self._variables.views.items():
            strategy = view.table.strategies[view.indices.item(indices[variable])]
            sharding.strategies.update((n, strategy) for n in self._classes.members[representative])
        for members, (variable, layouts) in self._storage_variables:
            layout = layouts.distinct[layouts.inverse[indices[variable]]]
            sharding.storage_layouts.update(dict.fromkeys(members, layout))
        return sharding

    def _add_value_class(self, values: ValueClass) -> None:
        """Adds the edges from a value's producer to its users, and its live ranges."""
        liveness, tables, value = self._liveness, self._tables, values.members[0]
        uses, start = liveness.uses[value], liveness.definition_times[value]

        def make_traffic(runs: float, is_late: bool) -> _Traffic:
            fraction = self._exposure.get_fraction(value, is_late or value in liveness.hideable)
            return _Traffic(
                get_cost_type(value, liveness.sums.disjoint),
                value in liveness.deferrable,
                runs * fraction,
                runs * (value in liveness.matmul_arguments),
            )

        source = defined = self._variables.get_producer_endpoint(value)
        users = [self._variables.get_endpoint(user.slot) for user in values.uses]
        if value.producer and value.producer.index in value.producer.node.op.list_private_outputs():
            recompute_costs = self._variables.costs[defined.variable][:, None]
            for end in users:
                self._add_edge(
                    defined, end, recompute_costs * ~_compare_layouts(defined.layouts, end.layouts)
                )
        borrowed, tracks_memory = value in liveness.borrowed, self._limit is not None
        is_idle = tracks_memory and not borrowed and uses and uses[0].time - start > _MAX_IDLE_OPS
        if len(uses) > 1 or is_idle:
            storage = self._get_storage_layouts(
                defined.layouts, tuple(end.layouts for end in users)
            )
            if len(storage.distinct) > 1 or len(defined.layouts.distinct) > 1:
                may_alias = borrowed and tracks_memory
                layouts = (
                    self._tables.choices.intern_layouts(storage.distinct * 2)
                    if may_alias
                    else storage
                )
                source = Endpoint(len(self._costs), layouts)
                self._storage_variables.append((values.members, source))
                self._costs.append(np.zeros(len(layouts.inverse)))
                table = tables.get_argument_costs if may_alias else tables.get_costs
                first = make_traffic(uses[0].runs * len(values.members), uses[0].is_late)
                self._add_edge(defined, source, table(first, defined.layouts, layouts))
        for (_, runs, is_late), end in zip(values.uses, users):
            self._add_edge(
                source,
                end,
                tables.get_costs(make_traffic(runs, is_late), source.layouts, end.layouts),
            )
        if tracks_memory and value not in liveness.folded:
            self._add_value_memory(values.members, defined, source)
        if self._limit is not None and value.type.nbytes > self._limit * _MIN_COPY_FRACTION:
            self._add_copy_memory(values.members)

    def _list_storage_layouts(
        self, defined: LayoutChoices, required: tuple[LayoutChoices, ...]
    ) -> LayoutChoices:
        """The candidates are the producer's layouts after reduction, and the users' layouts."""
        storage = [layout.reduced for layout in defined.distinct]
        storage += [layout for user in required for layout in user.distinct]
        return self._tables.choices.intern_layouts(tuple(dict.fromkeys(storage)))

    def _add_edge(self, a: Endpoint, b: Endpoint, table: np.ndarray) -> None:
        if a.variable == b.variable:
            self._costs[a.variable] = self._costs[a.variable] + table.diagonal()
        elif table.size > 1 or table[0, 0]:
            self._edges.append(Edge(a.variable, b.variable, table))

    def _add_live_ranges(
        self, variable: int, intervals: list[tuple[int, int]], nbytes: np.ndarray
    ) -> None:
        self._live_ranges += [
            LiveRange(variable, start, end, nbytes * count if count > 1 else nbytes)
            for start, end, count in self._classes.count_live_intervals(intervals)
        ]

    def _add_value_memory(self, members: list[Value], defined: Endpoint, stored: Endpoint) -> None:
        liveness, value = self._liveness, members[0]
        lifetimes = [(liveness.definition_times[x], liveness.get_end_time(x)) for x in members]
        defined_bytes, stored_bytes = (
            self._tables.choices.get_stored_bytes(value.type, end.layouts)
            for end in (defined, stored)
        )
        if value in liveness.borrowed:
            if liveness.definition_times[value] == 0:
                self._add_live_ranges(
                    defined.variable, [(0, liveness.end)] * len(members), defined_bytes
                )
            if stored is not defined:
                is_copy = np.arange(len(stored_bytes)) < len(stored_bytes) // 2
                in_use = [
                    (liveness.uses[x][0].time, end) for x, (_, end) in zip(members, lifetimes)
                ]
                self._add_live_ranges(stored.variable, in_use, stored_bytes * is_copy)
        elif value in liveness.in_donated_memory:
            pass
        elif stored is defined:
            self._add_live_ranges(defined.variable, lifetimes, defined_bytes)
        else:
            self._add_live_ranges(
                defined.variable, [(start, start + 1) for start, _ in lifetimes], defined_bytes
            )
            self._add_live_ranges(
                stored.variable, [(start + 1, end) for start, end in lifetimes], stored_bytes
            )

    def _add_copy_memory(self, members: list[Value]) -> None:
        """Adds the gathered copies of operands. The smallest layout is assumed to need no copy."""
        for uses in zip(*(self._liveness.uses[value] for value in members)):
            variable, layouts = self._variables.get_endpoint(uses[0].slot)
            nbytes = self._tables.choices.get_stored_bytes(members[0].type, layouts)
            self._add_live_ranges(
                variable, [(u.time, u.until + 1) for u in uses], nbytes - nbytes.min()
            )

    def _add_resident_values(self) -> None:
        intervals_by_value: dict[tuple[Endpoint, TensorType], list[tuple[int, int]]] = defaultdict(
            list
        )
        for value, byte_seconds, intervals, copies in self._variables.resident_values:
            end = self._variables.get_producer_endpoint(value)
            intervals_by_value[end, value.type] += intervals * copies
            if byte_seconds:
                nbytes = self._tables.choices.get_stored_bytes(value.type, end.layouts)
                self._costs[end.variable] = self._costs[end.variable] + nbytes * byte_seconds
        for (end, tensor), intervals in (
            intervals_by_value.items() if self._limit is not None else ()
        ):
            nbytes = self._tables.choices.get_stored_bytes(tensor, end.layouts)
            self._add_live_ranges(end.variable, intervals, nbytes)

    def _add_layout_ties(self) -> None:
        get_endpoint = self._variables.get_endpoint
        for (a, b), node in {
            (get_endpoint(a), get_endpoint(b)): a.node for a, b in self._variables.tied_slots
        }.items():
            if not (same := _compare_layouts(a.layouts, b.layouts)).any():
                raise StrategyError(
                    f"{node.source} is shared, but the functions pin it to different layouts; "
                    "pin it in one of them only"
                )
            self._add_edge(a, b, np.where(same, 0, np.inf))

    def _add_scratch_memory(self) -> None:
        for representative, (variable, view) in self._variables.views.items():
            if representative.outputs and (scratch := view.table.kernel.scratch_bytes).any():
                times = [
                    self._liveness.definition_times[n.outputs[0]]
                    for n in self._classes.members[representative]
                ]
                self._add_live_ranges(
                    variable, [(time, time + 1) for time in times], scratch[view.indices]
                )


def _compare_layouts(rows: LayoutChoices, columns: LayoutChoices) -> np.ndarray:
    same = np.array([[x == y for y in columns.distinct] for x in rows.distinct])
    return same[np.ix_(rows.inverse, columns.inverse)]
