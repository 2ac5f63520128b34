"""Several functions as one search problem, whose cost is the weighted total of their times."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ...frontends.tracing import Traced
from ...graph import Block, ControlFlowKind, ControlFlowNode, Graph, Slot, Value
from ...graph.analysis.liveness import Liveness
from ...layouts.redistribution import Redistributor
from ...schedule.program import ScheduledCollective
from ...schedule.sharding import Sharding
from ..plan import Plan
from ..scheduled_plan import Decisions
from ..sharding.exposure import Exposure, compute_exposure
from ..sharding.space import ResidentValue, SearchSpace
from .shared_arguments import SharedArguments, SharedLeaf


@dataclass(eq=False, repr=False)
class CombinedPlan(Plan):
    """Totals the plans for ranking. Inherited fields are from the one with least free memory."""

    plans: Mapping[str, Plan] = field(default_factory=dict)
    calls: Mapping[str, float] = field(default_factory=dict)

    def _sum_attribute(self, attribute: str) -> float:
        return sum(getattr(plan, attribute) * self.calls[name] for name, plan in self.plans.items())

    @property
    def step_seconds(self) -> float:
        return self._sum_attribute("step_seconds")

    @cached_property
    def compute_seconds(self) -> float:
        return self._sum_attribute("compute_seconds")

    @cached_property
    def comm_seconds(self) -> float:
        return self._sum_attribute("comm_seconds")

    @cached_property
    def collectives(self) -> list[ScheduledCollective]:
        return [
            collective._replace(runs=collective.runs * self.calls[name])
            for name, plan in self.plans.items()
            for collective in plan.collectives
        ]


class JointSpace(SearchSpace):
    """The graph runs the functions in sequence, and all arguments are live throughout."""

    def __init__(
        self, traces: Mapping[str, Traced], calls: Mapping[str, float], sharing: SharedArguments
    ) -> None:
        self._traces, self._calls, self._sharing = traces, calls, sharing
        super().__init__(
            next(iter(traces.values()))._replace(graph=_concatenate_graphs(traces, calls))
        )
        self._get_liveness = functools.cache(lambda name: Liveness(traces[name].graph))
        self._latest: dict[str, Plan] = {}
        for graph in (traced.graph for traced in traces.values()):
            replaced = (graph.body.results[j].operand for j in graph.donated_results)
            self.liveness.in_donated_memory.update(replaced)
        owners = dict.fromkeys(sharing.owners.values())
        self.resident_values = [
            ResidentValue(self._get_value(x), 0, [(0, self.liveness.end)], 1) for x in owners
        ]
        self.tied_slots = [
            (self._get_slot(a), self._get_slot(b)) for a, b in sharing.owners.items() if a != b
        ]
        self.tied_slots += [
            (traces[name].graph.body.results[j], self._get_slot(argument))
            for (name, j), argument in sharing.forwarded.items()
        ]

    def _get_value(self, argument: SharedLeaf) -> Value:
        return self._traces[argument.function].graph.body.arguments[argument.leaf_index]

    def _get_slot(self, argument: SharedLeaf) -> Slot:
        producer = self._get_value(argument).producer
        assert producer
        return Slot(producer.node, len(producer.node.inputs) + producer.index)

    def build_plan(self, redistributor: Redistributor, decisions: Decisions, limit: float) -> Plan:
        plans = {
            name: self._build_function_plan(name, redistributor, decisions, limit)
            for name in self._traces
        }
        tightest = min(plans.values(), key=lambda plan: plan.memory_limit - plan.peak_bytes)
        peak = tightest.peak._replace(
            nbytes=round(tightest.peak_bytes + limit - tightest.memory_limit)
        )
        return CombinedPlan(
            tightest.traced,
            tightest.schedule,
            peak,
            limit,
            decisions,
            plans=plans,
            calls=self._calls,
        )

    def _build_function_plan(
        self, name: str, redistributor: Redistributor, decisions: Decisions, limit: float
    ) -> Plan:
        """The function's limit is `limit` minus the other functions' arguments."""
        liveness, (strategies, storage_layouts) = self._get_liveness(name), decisions.sharding
        other_bytes = sum(
            redistributor.network.compute_stored_bytes(
                value.type, decisions.sharding.get_output_layout(value)
            )
            for value in map(self._get_value, self._sharing.list_other_arguments(name))
        )
        sharding = Sharding(
            {node: strategies[node] for node in liveness.runs},
            {
                value: layout
                for value, layout in storage_layouts.items()
                if value in liveness.definition_times
            },
        )
        fn_decisions = decisions._replace(
            sharding=sharding, memory_target=decisions.memory_target - other_bytes
        )
        if name not in self._latest or self._latest[name].decisions != fn_decisions:
            self._latest[name] = Plan.from_decisions(
                self._traces[name], liveness, redistributor, fn_decisions, limit - other_bytes
            )
        return self._latest[name]

    def measure_exposure(self, plan: Plan, previous: Exposure) -> Exposure:
        """Measures per function: prefill can hide a weight's gather that is exposed in decode."""
        assert isinstance(plan, CombinedPlan)
        exposures, previous_parts = {}, previous.by_function
        for name, fn_plan in plan.plans.items():
            liveness = self._get_liveness(name)
            exposures[liveness] = compute_exposure(
                fn_plan, liveness, previous_parts.get(liveness, previous)
            )
        return Exposure(by_function=exposures)


def _concatenate_graphs(traces: Mapping[str, Traced], calls: Mapping[str, float]) -> Graph:
    """Reuses the functions' nodes, so a sharding of the result applies to each function."""
    arguments, names, ops = [], [], []
    for name, traced in traces.items():
        graph = traced.graph
        arguments += graph.body.arguments
        names += [f"{name} {argument}" for argument in graph.argument_names]
        ops.append(
            ControlFlowNode(
                ControlFlowKind.TASK, [], [], [replace(graph.body, iteration_count=calls[name])]
            )
        )
    return Graph(Block(arguments, ops, []), names)
