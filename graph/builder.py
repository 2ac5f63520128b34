"""Builds blocks: eliminates common subexpressions, and copies cheap ops for each user."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import StrategyError
from ..layouts import Pin, TensorType
from ..ops_info import Fusion, OpInfo
from ..ops_info.families.movement.shapes import Broadcast
from ..ops_info.structural import BlockArgument
from .ir import Block, ControlFlowNode, Graph, Node, Pins, Slot, Value

_MAX_COPIED_OPS = 12
_MIN_EXPANSION = 16


@dataclass(eq=False, slots=True)
class Deferred:
    """A broadcast, mask or table that is computed from small operands, and not yet emitted.

    Recomputing it for each user, in that user's layout, is cheaper than redistributing it.
    """

    op: OpInfo
    inputs: Sequence["Operand"]
    source: object
    op_count: int
    source_size: int  # The element count of the largest value that it is computed from.

    @property
    def type(self) -> TensorType:
        return self.op.outputs[0]


Operand = Value | Deferred


class BlockBuilder:
    def __init__(self) -> None:
        self.ops: list[Node | ControlFlowNode] = []
        self._seen: dict[Any, Sequence[Operand]] = {}

    def add_op(
        self,
        op: OpInfo,
        inputs: Sequence[Operand],
        source: object,
        pins: Pins = (),
    ) -> Sequence[Operand]:
        key = (op, pins, *inputs)
        if key not in self._seen or op.has_effects:
            deferred_op = None if pins else defer_op(op, inputs, source)
            self._seen[key] = (
                [deferred_op] if deferred_op else self._emit_node(op, inputs, source, pins)
            )
        return self._seen[key]

    def materialize_value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        return self._emit_node(operand.op, operand.inputs, operand.source, ())[0]

    def _emit_node(
        self,
        op: OpInfo,
        inputs: Sequence[Operand],
        source: object,
        pins: Pins,
    ) -> list[Value]:
        values = [self.materialize_value(operand) for operand in inputs]
        node = Node(op, values, [Value(tensor) for tensor in op.outputs], source, pins)
        self.ops.append(node)
        return node.outputs

    def build_subgraph(self, arguments: Sequence[Value], results: Sequence[Operand]) -> Graph:
        """Builds a graph without names, state or pins, for use inside another graph."""
        return self.build_graph({str(i): x for i, x in enumerate(arguments)}, results, {}, {}, {})

    def build_graph(
        self,
        arguments: Mapping[str, Value],
        results: Sequence[Operand],
        state: Mapping[int, int],
        argument_pins: Mapping[int, Pin],
        result_pins: Mapping[int, Pin],
    ) -> Graph:
        """Builds a graph. `state` maps argument indices to the results that update them."""
        values = [self.materialize_value(result) for result in results]
        slots: dict[int, Slot] = {}
        for i, (name, argument) in enumerate(arguments.items()):
            pin, j = argument_pins.get(i), state.get(i)
            if j is None or (pin and result_pins.get(j, pin) != pin):
                create_block_argument([], [argument], name, pin=pin)
            else:
                slots[j] = Slot(
                    create_block_argument(
                        [values[j]], [argument], name, pin=pin or result_pins.get(j)
                    ),
                    0,
                )
        for j, value in enumerate(values):
            if j not in slots:
                slots[j] = Slot(
                    create_block_argument([value], [], f"result {j}", pin=result_pins.get(j)), 0
                )
        body = Block(list(arguments.values()), self.ops, [slots[j] for j in range(len(values))])
        return Graph(body, list(arguments))


def defer_op(op: OpInfo, inputs: Sequence[Operand], source: object) -> Deferred | None:
    if op.fusion not in (Fusion.LOOP, Fusion.VIEW) or len(op.outputs) > 1:
        return None
    op_count = 1 + sum(x.op_count for x in inputs if isinstance(x, Deferred))
    source_size = max(map(_get_source_size, inputs), default=0)
    expands = op.is_cheap and source_size * _MIN_EXPANSION <= op.outputs[0].size
    if op_count <= _MAX_COPIED_OPS and (not source_size or expands or isinstance(op, Broadcast)):
        return Deferred(op, inputs, source, op_count, source_size)
    return None


def _get_source_size(operand: Operand) -> int:
    if isinstance(operand, Deferred):
        return operand.source_size
    return operand.type.size if operand.type.rank or operand.constant is None else 0


def create_block_argument(
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    source: object,
    carries_sums: bool = False,
    pin: Pin | None = None,
) -> Node:
    types = (tuple(value.type for value in side) for side in (inputs, outputs))
    if pin:
        _check_divisible((*inputs, *outputs)[0].type, pin, source)
    op = _get_block_argument_op(*types, carries_sums)
    return Node(op, list(inputs), list(outputs), source, ((0, pin),) if pin else ())


@functools.lru_cache(maxsize=4096)
def _get_block_argument_op(
    inputs: tuple[TensorType, ...], outputs: tuple[TensorType, ...], carries_sums: bool
) -> OpInfo:
    return BlockArgument(
        inputs, outputs, lambda *values: values, {"carries_sums": carries_sums}, "port"
    )


def _check_divisible(tensor: TensorType, pin: Pin, source: object) -> None:
    for dim, (size, shard_count) in enumerate(zip(tensor.shape, pin.shard_counts)):
        if shard_count and size % shard_count:
            raise StrategyError(
                f"{source}: dimension {dim} of {tensor} is pinned to {shard_count} slices, which "
                f"does not divide {size}, and JAX needs even shards of arguments and results; pad "
                f"it to {size + -size % shard_count}, or shard another dimension"
            )
