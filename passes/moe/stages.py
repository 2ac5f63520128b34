"""Fuses a routing's matmuls, and the ops between them, into as few ops as their inputs allow.

That is usually one stage for the forward pass and one for the backward pass.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import jax.numpy as jnp

from ...device_kernels.grouped_matmul.body import Body, InputKind, RowOp
from ...graph.def_use import DefUseIndex
from ...graph.ir import Node, Value
from ...graph.mutable_graph import ControlFlowOp, create_node
from ...graph.patterns import Edit
from ...layouts import Array, TensorType
from ...ops_info.families.nn.experts import build_routed_experts
from ..traced_calls import emit_call
from .permutations import find_repeated_source
from .routings import Routing
from .rows import is_uniform
from .tables import emit_first_row, emit_per_expert

# A cotangent is a few light ops away from the values that precede the first backward matmul.
_MAX_HOISTED = 64
_KEEPS_ZEROS = "add", "add_any", "convert_element_type", "name", "reduce_precision"


@dataclass(eq=False)
class _Stage:
    """Inserted before `anchor`. `ops` precede it, and compute its hoisted inputs."""

    anchor: Node
    outputs: list[Value] = field(default_factory=list)
    ops: list[Node | ControlFlowOp] = field(default_factory=list)
    hoisted: dict[Value, Value] = field(default_factory=dict)
    saved: dict[Value, Value | None] = field(default_factory=dict)
    tag: Value | None = None
    source: "_Stage | None" = None
    restored: list[Value] = field(default_factory=list)


class Stages(Edit):
    """The edit that replaces the nodes of `routing` by fused ops.

    Dispatched rows are saved only if `saves_inputs`. On one device, dispatch is only a gather.
    """

    def __init__(self, index: DefUseIndex, routing: Routing, inner: set[Value], saves_inputs: bool):
        super().__init__()
        self._index, self._routing, self._all_expert_values = index, routing, inner
        self._get_ancestors = functools.cache(self._collect_ancestors)
        stages = self._group_outputs(self._select_outputs())
        for i, stage in enumerate(stages):
            self._reuse_saved_values(stage, stages[:i], saves_inputs)
        rows = [x for stage in stages for x in self._list_row_inputs(stage.outputs)]
        repeats = [x.type.size // (find_repeated_source(x) or x).type.size for x in rows]
        self._token_count = routing.row_count // math.lcm(*repeats)
        self.before = {stage.anchor: self._build_stage(stage) for stage in stages}

    def _collect_ancestors(self, value: Value) -> frozenset[Node]:
        """The nodes that compute `value`, starting at the first matmuls."""
        node = _get_producer(value)
        inner = (x for x in node.inputs if x in self._routing.expert_values)
        return frozenset([node]).union(*map(self._get_ancestors, inner))

    def _list_nodes(self, outputs: Iterable[Value]) -> list[Node]:
        """The order depends only on `outputs`, so that equal layers get equal bodies."""
        ordered: dict[Node, None] = {}

        def visit_node(node: Node) -> None:
            if node not in ordered:
                for x in node.inputs:
                    if x in self._routing.expert_values:
                        visit_node(_get_producer(x))
                ordered[node] = None

        for value in outputs:
            visit_node(_get_producer(value))
        return [*ordered]

    def _classify_input(self, node: Node, input_index: int) -> InputKind:
        routing, value = self._routing, node.inputs[input_index]
        routed = routing.nodes[node]
        if input_index not in routed.by_row:
            return InputKind.EXPERT if routed.is_grouped else InputKind.ALL
        if value in routing.key_values and routing.has_plain_keys:
            return InputKind.EXPERT
        is_broadcast = value not in routing.expert_values and is_uniform(
            value, self._index.get_origin
        )
        return InputKind.ALL if is_broadcast else InputKind.ROW

    def _list_row_inputs(self, outputs: Iterable[Value]) -> list[Value]:
        operands = (
            (node, i, x) for node in self._list_nodes(outputs) for i, x in enumerate(node.inputs)
        )
        inner = self._routing.expert_values
        return [
            *{
                x: 0
                for node, i, x in operands
                if x not in inner and self._classify_input(node, i) is InputKind.ROW
            }
        ]

    def _select_outputs(self) -> list[Value]:
        """The sums and the returned rows. Each op runs on the side that sends fewer bytes."""
        routing, users = self._routing, self._index.users
        results = [y for node in routing.nodes for y in node.outputs if users[y]]
        sums = [y for y in results if routing.nodes[_get_producer(y)].sums]
        matmul_results = [y for y in results if routing.nodes[_get_producer(y)].is_grouped]
        sent = {x for y in matmul_results for x in _get_producer(y).inputs}
        chosen = dict.fromkeys(sums)

        @functools.cache
        def can_send(value: Value) -> bool:
            """A row without an expert is returned as zeros, so its ops must preserve zeros."""
            node = _get_producer(value)
            if routing.routes_all or routing.nodes[node].is_grouped:
                return True
            operands = (x in routing.expert_values and can_send(x) for x in node.inputs)
            return node.op.name in _KEEPS_ZEROS and all(operands)

        def select_cheapest(value: Value, cache: dict[Value, set[Value]]) -> set[Value]:
            if value not in cache:
                node, cache[value] = _get_producer(value), {value}
                if value not in chosen and not routing.nodes[node].is_grouped:
                    inner = (
                        select_cheapest(x, cache) for x in node.inputs if x in routing.expert_values
                    )
                    if_local = set().union(*inner)
                    if_remote = {value, *self._list_row_inputs([value])} - sent
                    if not can_send(value) or _sum_bytes(if_local - {*chosen}) <= _sum_bytes(
                        if_remote | {value}
                    ):
                        cache[value] = if_local
            return cache[value]

        def is_local_user(user: Node | None) -> bool:
            routed = user and routing.nodes.get(user)
            return not (
                user and routed and (routed.sums or user.outputs[0] in routing.expert_values)
            )

        for value in results:
            if value in routing.expert_values and any(map(is_local_user, users[value])):
                chosen.update(dict.fromkeys(select_cheapest(value, {})))
        return sorted(
            chosen, key=lambda x: (self._index.get_position(x), x.producer and x.producer.index)
        )

    def _group_outputs(self, outputs: list[Value]) -> list[_Stage]:
        stages: list[_Stage] = []
        for value in outputs:
            if not (stages and self._hoist_inputs(stages[-1], value)):
                stages.append(_Stage(_get_producer(value)))
            stages[-1].outputs.append(value)
        return stages

    def _hoist_inputs(self, stage: _Stage, value: Value) -> bool:
        """Hoists the inputs of `value` before `stage` if possible, and returns whether it did."""
        index, start = self._index, self._index.get_position(stage.anchor)
        if index.get_region(value) is not index.get_region(stage.anchor):
            return False
        pending = [
            x
            for n in self._get_ancestors(value)
            for x in n.inputs
            if x not in self._routing.expert_values
        ]
        hoisted: dict[Node, None] = {}
        while pending:
            if index.get_position(operand := pending.pop()) < start or operand in stage.hoisted:
                continue
            node = operand.producer and operand.producer.node
            is_light = node and node.op.can_recompute and not node.op.is_matmul
            if (
                not node
                or not is_light
                or operand in self._all_expert_values
                or len(hoisted) > _MAX_HOISTED
            ):
                return False
            if node not in hoisted:
                hoisted[node] = None
                pending += node.inputs
        for node in sorted(hoisted, key=index.get_position):
            inputs = [stage.hoisted.get(x, x) for x in node.inputs]
            stage.ops.append(create_node(node.op, inputs, node.source, node.pins))
            stage.hoisted.update(zip(node.outputs, stage.ops[-1].outputs))
        return True

    def _reuse_saved_values(self, stage: _Stage, earlier: list[_Stage], saves_inputs: bool) -> None:
        """Reuses the matmul results or inputs of the latest earlier stage that has any."""
        routing = self._routing
        for other in (x for x in reversed(earlier) if self._index.can_use(stage.anchor, x.anchor)):
            nodes = [x for x in self._list_nodes(other.outputs) if not routing.nodes[x].sums]
            available = {x.outputs[0] for x in nodes if routing.nodes[x].is_grouped}
            available.update(self._list_row_inputs(other.outputs) * saves_inputs)
            pending, seen = stage.outputs[::-1], set()
            while pending:
                if (value := pending.pop()) in seen:
                    continue
                seen.add(value)
                if value in available:
                    stage.restored.append(value)
                elif value in routing.expert_values or value in stage.outputs:
                    pending += _get_producer(value).inputs[::-1]
            if stage.restored:
                stage.source = other
                other.saved.update(dict.fromkeys(stage.restored))
                return

    def _build_stage(self, stage: _Stage) -> list[Node | ControlFlowOp]:
        routing, nodes = self._routing, self._list_nodes(stage.outputs)
        operands = {
            (x, i in routing.nodes[node].by_row): self._classify_input(node, i)
            for node in nodes
            for i, x in enumerate(node.inputs)
            if x not in routing.expert_values
        }
        # As in any matmul, the rows come first and the weights second.
        first = [
            *[x for x in operands if operands[x] is InputKind.ROW][:1],
            *(x for x in operands if operands[x] is InputKind.EXPERT),
        ]
        order = [*dict.fromkeys([*first, *operands])]
        inputs = [self._emit_input(stage, *operand, operands[operand]) for operand in order]
        indices = {operand: i for i, operand in enumerate(order)}
        indices.update(
            ((y, True), len(order) + i)
            for i, y in enumerate(y for node in nodes for y in node.outputs)
        )

        def get_indices(values: Iterable[Value]) -> tuple[int, ...]:
            return tuple([indices[x, True] for x in values])

        def build_row_op(node: Node) -> RowOp:
            op, by_row, _, sums = routing.nodes[node]
            return RowOp(
                op, tuple(indices[x, i in by_row] for i, x in enumerate(node.inputs)), sums
            )

        sums = [y for y in stage.outputs if y not in routing.expert_values]
        results = [y for y in stage.outputs if y in routing.expert_values]
        body = Body(
            tuple(
                (operands[operand], _get_entry_type(x, operands[operand]))
                for operand, x in zip(order, inputs)
            ),
            tuple(map(build_row_op, nodes)),
            *map(get_indices, (results, sums, stage.saved, stage.restored)),
        )
        source = next(node.source for node in nodes if routing.nodes[node].is_grouped)
        expert_ids = routing.groups or routing.keys
        inputs.append(emit_call(stage.ops, _to_int32, [expert_ids], source, routing.expert_count))
        op = build_routed_experts(
            body, tuple(x.type for x in inputs), routing.expert_count, self._token_count
        )
        if other := stage.source:
            inputs += filter(None, (*map(other.saved.get, stage.restored), other.tag))
        fused_node = create_node(op, inputs, source)
        self.replacements.update(zip((*results, *sums), fused_node.outputs))
        stage.saved.update(zip(stage.saved, fused_node.outputs[len(stage.outputs) :]))
        stage.tag = fused_node.outputs[-1]
        return [*stage.ops, fused_node]

    def _emit_input(self, stage: _Stage, value: Value, is_by_row: bool, kind: InputKind) -> Value:
        def get_hoisted(value: Value) -> Value:
            return stage.hoisted.get(value, value)

        ops: list[Node | ControlFlowOp] = []
        if is_by_row and kind is InputKind.EXPERT:
            value = emit_per_expert(self._routing, value, ops, self._index.get_origin)
        elif is_by_row and kind is InputKind.ALL:
            value = emit_first_row(value, ops, self._index.get_origin)
        elif is_by_row and (tokens := find_repeated_source(value)):
            shape = (-1, *value.type.shape[1:])
            value = emit_call(ops, jnp.reshape, [tokens], _get_producer(value).source, shape)
        for operation in ops:
            operation.inputs = list(map(get_hoisted, operation.inputs))
        stage.ops += ops
        return get_hoisted(value)


def _get_producer(value: Value) -> Node:
    assert value.producer
    return value.producer.node


def _sum_bytes(values: Iterable[Value]) -> int:
    return sum(x.type.nbytes for x in values)


def _get_entry_type(value: Value, kind: InputKind) -> TensorType:
    shape = value.type.shape
    return value.type.shaped(
        {InputKind.ROW: (1, *shape[1:]), InputKind.EXPERT: shape[1:], InputKind.ALL: shape}[kind]
    )


def _to_int32(keys: Array, experts: int) -> Array:
    return (keys if jnp.can_cast(keys.dtype, "int32") else jnp.clip(keys, 0, experts)).astype(
        "int32"
    )
