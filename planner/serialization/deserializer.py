"""Rebuilds a schedule from a saved plan and its function, without searching."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..._support.garbage_collection import pause_garbage_collection
from ...cluster import Cluster, format_bytes, format_seconds, resolve_memory_limit
from ...cost_model import CostModel
from ...errors import NoPlanFitsError, ShardplanError, StrategyError
from ...frontends.fingerprint import compute_fingerprint
from ...frontends.tracing import Traced
from ...graph import Node, Value
from ...graph.ir import Graph, Rewrites
from ...layouts import Layout, Network, Pin
from ...layouts.pins import compute_rank_runs
from ...layouts.redistribution import Redistributor
from ...passes.base import PassContext, StoredDecisions
from ...passes.manager import start_passes
from ...schedule.sharding import Sharding
from ..plan import Plan
from ..scheduled_plan import Decisions
from ..sharding.exposure import ALL_EXPOSED
from ..sharding.formulation import EdgeTables
from ..sharding.mesh_search import MeshSearch
from ..sharding.space import SearchSpace
from ..sharding.strategy_table import NodeKind, StrategyTable
from .compatibility import check_ops, check_signature
from .file_format import OpRecord
from .pipelines import restore_pipeline
from .saved_plan import SavedPlan
from .serializer import compute_identity, format_type, list_inner_nodes, list_result_names

Operands = tuple[Layout, ...]  # Inputs first.


@pause_garbage_collection()
def restore_plan(
    saved: SavedPlan,
    traced: Traced,
    cluster: Cluster | None = None,
    memory_limit: float | str | None = None,
) -> Plan:
    """Validates each stored layout. `cluster` and `memory_limit` override the saved values."""
    document, cluster = saved.document, cluster or saved.cluster
    check_device_count(saved, cluster.devices)
    keeps_limit = memory_limit is None and cluster.device.memory == saved.cluster.device.memory
    limit = saved.memory_limit if keeps_limit else resolve_memory_limit(memory_limit, cluster)
    check_signature(saved, traced)
    if any(padded < size for size, padded in document.padding):
        raise ShardplanError(
            f"{saved.source_name}: padding cannot shrink a size: {document.padding}; restore the "
            "file"
        )
    graph, stage_cluster = _replay_passes(saved, traced), cluster
    if document.pipeline:
        space, stage_cluster = restore_pipeline(saved, traced, graph, cluster)
    else:
        check_ops(saved, traced, graph)
        space = SearchSpace(traced._replace(graph=graph))
    plan = _PlanRestorer(saved, space, Network(CostModel(stage_cluster), saved.matrix)).build_plan()
    if not keeps_limit and plan.peak_bytes > limit:
        raise NoPlanFitsError(
            f"{saved.source_name} needs {format_bytes(plan.peak_bytes)} per device, but the limit "
            f"is {format_bytes(limit)}; plan again under that limit"
        )
    return replace(plan, memory_limit=limit, gap=saved.gap)


def _replay_passes(saved: SavedPlan, traced: Traced) -> Graph:
    stored = saved.document.rewrites
    positions = frozenset(
        i for first, count in stored.recomputed for i in range(first, first + count)
    )
    rewrites = Rewrites(**stored.model_dump())._replace(recomputed=positions)
    is_same = compute_fingerprint(traced.jaxpr) == saved.document.fingerprint
    context = PassContext(
        saved.cluster, saved.memory_limit, rewrites.undoes_checkpoints, saved.stages > 1
    )
    try:
        manager = start_passes(traced.graph, context, rewrites.simplified)
        return manager.replay_decisions(
            StoredDecisions(rewrites, tuple(saved.document.padding), is_same)
        )
    except (StrategyError, IndexError) as error:
        raise ShardplanError(
            f"{saved.source_name} rewrites the function in a way that does not apply to this one: "
            f"{error}. Plan again, or use the function that it was made for."
        ) from None


def check_device_count(saved: SavedPlan, count: int) -> None:
    if count != saved.cluster.devices:
        raise ShardplanError(
            f"{saved.source_name} was made for {saved.cluster.devices} devices, not {count}; "
            f"plan again for {count}"
        )


class _PlanRestorer:
    def __init__(self, saved: SavedPlan, space: SearchSpace, network: Network) -> None:
        self._saved, self._space, self._network = saved, space, network
        self._selections: dict[Node, tuple[StrategyTable, int]] = {}
        self._storage_layouts: dict[Value, Layout] = {}
        self._get_strategy = functools.cache(self._find_strategy)
        self._get_operands = functools.cache(self._read_operands)

    def build_plan(self) -> Plan:
        space, document = self._space, self._saved.document
        self._restore_boundary()
        nodes = list_inner_nodes(space.traced.graph)
        for node, op in self._match_ops(nodes):
            self._restore_op(node, op)
        if unassigned := [node for node in nodes if node not in self._selections]:
            return self._search_missing_ops(unassigned, len(nodes))
        strategies = {node: table.strategies[i] for node, (table, i) in self._selections.items()}
        sharding = Sharding(strategies, self._storage_layouts)
        decisions = Decisions(
            sharding, document.retained_bytes, document.memory_target, document.may_use_rings
        )
        return space.build_plan(Redistributor(self._network), decisions, document.memory_limit)

    def _match_ops(self, nodes: Sequence[Node]) -> list[tuple[Node, OpRecord]]:
        """Pairs ops of equal identity in order, if the graph and the file have equally many."""
        stored, current = defaultdict(list), defaultdict(list)
        for index in self._saved.document.order:
            op = self._saved.document.ops[index]
            stored[op.identity].append(op)
        for node in nodes:
            current[compute_identity(node)].append(node)
        matches = (
            zip(current[key], stored[key])
            for key in current
            if len(current[key]) == len(stored[key])
        )
        return [pair for pairs in matches for pair in pairs]

    def _restore_boundary(self) -> None:
        saved, traced = self._saved, self._space.traced
        body = traced.graph.body
        slots = [*(value.producer for value in body.arguments), *body.results]
        names = [*traced.graph.argument_names, *list_result_names(traced)]
        assigned: dict[Node, tuple[str, Layout]] = {}
        for slot, name, layout in zip(
            slots, names, [*saved.arguments.layouts, *saved.results.layouts]
        ):
            assert slot
            other, first = assigned.setdefault(slot.node, (name, layout))
            if first != layout:
                raise ShardplanError(
                    f"{saved.source_name} has {other} as {self._format_layouts([first])} and "
                    f"{name} as {self._format_layouts([layout])}, but one is the new value of the "
                    "other; use the donate_argnums that the plan was made with"
                )
            operands = (layout,) * (len(slot.node.inputs) + len(slot.node.outputs))
            if not self._assign_strategy(slot.node, operands, name):
                raise self._create_strategy_error(name, [layout])
        for value, leaf in zip(body.arguments, saved.document.arguments):
            self._restore_storage_layout(value, leaf.kept, leaf.name)

    def _restore_op(self, node: Node, op: OpRecord) -> None:
        if self._assign_strategy(node, self._get_operands(op), None):
            for value, storage_text in zip(node.outputs, op.kept):
                self._restore_storage_layout(value, storage_text, op.op)
        elif self._saved.is_edited:
            raise self._create_strategy_error(f"{op.op} at {node.source}", self._get_operands(op))

    def _read_operands(self, op: OpRecord) -> Operands:
        if (len(op.inputs), len(op.outputs)) != (len(op.takes), len(op.gives)):
            raise ShardplanError(
                f"{self._saved.source_name}: {op.op} needs one layout for each type; restore the "
                "file"
            )
        pairs = zip((*op.inputs, *op.outputs), (*op.takes, *op.gives))
        return tuple(self._saved.load_layout(text, tensor, op.op) for text, tensor in pairs)

    def _assign_strategy(self, node: Node, operands: Operands, name: str | None) -> bool:
        for index, pin in node.pins:
            if not pin.allows_layout(operands[index], self._network.matrix):
                raise ShardplanError(
                    f"{self._saved.source_name} has {name or f'the value at {node.source}'} as "
                    f"{self._format_layouts([operands[index]])}, but it is now pinned to the "
                    f"shard counts {pin.shard_counts}; plan again, or remove the pin"
                )
        if selection := self._get_strategy(self._space.kinds[node], operands):
            self._selections[node] = selection
        return selection is not None

    def _find_strategy(
        self, kind: NodeKind, operands: Operands
    ) -> tuple[StrategyTable, int] | None:
        matrix = self._network.matrix
        pins = [
            (index, Pin(tuple(compute_rank_runs(axes, matrix) for axes in layout.dims)))
            for index, layout in enumerate(operands)
            if not layout.partial
        ]
        table = StrategyTable(kind._replace(pins=tuple(pins)), self._network)
        layouts = [(*strategy.inputs, *strategy.outputs) for strategy in table.strategies]
        return (table, layouts.index(operands)) if operands in layouts else None

    def _restore_storage_layout(self, value: Value, text: str | None, owner: str) -> None:
        if text is None:
            return
        layout, liveness = (
            self._saved.load_layout(text, format_type(value.type), owner),
            self._space.liveness,
        )
        accepts_partial = (
            slot.index in liveness.partial_inputs[slot.node] for slot in liveness.users[value]
        )
        is_valid = value.type.is_shardable or not layout.split_axes
        if is_valid and (not layout.partial or any(accepts_partial)):
            self._storage_layouts[value] = layout
        elif self._saved.is_edited:
            raise self._create_strategy_error(f"storing the result of {owner}", [layout])

    def _search_missing_ops(self, unassigned: Sequence[Node], count: int) -> Plan:
        """Searches for the ops that have no stored layouts, on the stored mesh."""
        saved, space, first = self._saved, self._space, unassigned[0]
        example = f"{first.op.name} at {first.source}"
        if self._saved.is_edited:
            raise ShardplanError(
                f"{saved.source_name} was edited, and has no layouts for {example}; restore the "
                "file, or plan again"
            )
        kinds = space.kinds | {node: table.kind for node, (table, _) in self._selections.items()}
        search = MeshSearch(
            space.replace_kinds(kinds), EdgeTables(self._network), saved.memory_limit
        )
        plan = search.find_plan(ALL_EXPOSED).plan
        assert plan
        writers = " and ".join(map(" ".join, saved.document.written_by.items()))
        warnings.warn(
            f"{saved.source_name} (written by {writers}) has no layouts for {len(unassigned)} of "
            f"the {count} ops that the function now traces to, such as {example}. Those were "
            "replanned; the other ops, the arguments and the results keep their layouts. A step "
            f"is modelled at {format_seconds(plan.step_seconds)}, and was at "
            f"{format_seconds(saved.step_seconds)}. Save the plan again to keep this.",
            stacklevel=2,
        )
        return plan

    def _format_layouts(self, layouts: Sequence[Layout]) -> str:
        return " ".join(layout.to_string(self._network.matrix) for layout in layouts)

    def _create_strategy_error(self, owner: str, layouts: Sequence[Layout]) -> ShardplanError:
        return ShardplanError(
            f"{self._saved.source_name}: {self._format_layouts(layouts)} is not a valid strategy "
            f"for {owner}; restore the file, or plan again"
        )
