"""The def-use index: where each value is defined, and where it is used."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import NamedTuple

from ..ops_info import Fusion
from .analysis.value_numbering import find_duplicate_values
from .ir import ControlFlowKind, Node, Value
from .mutable_graph import ControlFlowOp, MutableGraph, Region


class DefUseChains[T]:
    """The positions of definitions and uses in a sequence of ops, given as (operands, results)."""

    def __init__(self, ops: Iterable[tuple[Iterable[T], Iterable[T]]]) -> None:
        self.definitions: dict[T, int] = {}
        self.uses: dict[T, list[int]] = defaultdict(list)
        for position, (operands, results) in enumerate(ops):
            for value in operands:
                self.uses[value].append(position)
            for value in results:
                self.definitions[value] = position


class Lifetime(NamedTuple):
    """A value is idle from `defined` to `used`, and occupies memory from `start` to `end`.

    The two intervals differ if a loop defines or uses it. Scans stack it `copy_count` times.
    """

    start: int
    defined: int
    used: int
    end: int
    copy_count: float


class DefUseIndex(DefUseChains[Value]):
    """Numbers the ops of `graph` in execution order. It is stale once `graph` is edited.

    A control-flow op precedes its regions. A region's arguments have one position, and so do its
    results; `ops` has None there. Plan files store these positions.
    """

    def __init__(self, graph: MutableGraph) -> None:
        self._graph = graph
        self.ops: list[Node | ControlFlowOp | None] = []
        self.regions: list[Region] = []
        # Per region: the positions of the enclosing control-flow ops, outermost first.
        self.enclosing: dict[Region, tuple[int, ...]] = {}
        # Per region and enclosing op: a scan's length, or else that op's region.
        self._loop_keys: dict[Region, tuple[Hashable, ...]] = {}
        self.ends: dict[int, int] = {}  # The last position inside each control-flow op.
        super().__init__(self._number_region(graph.body, (), ()))

    def _number_region(
        self, region: Region, enclosing: tuple[int, ...], loop_keys: tuple[Hashable, ...]
    ) -> Iterable[tuple[list[Value], list[Value]]]:
        self.enclosing[region], self._loop_keys[region] = enclosing, loop_keys
        self._add_position(None, region)
        yield [], region.arguments
        for operation in region.ops:
            position = self._add_position(operation, region)
            yield operation.inputs, operation.outputs
            if isinstance(operation, ControlFlowOp):
                for inner in operation.regions:
                    keys = (
                        *loop_keys,
                        operation.params["length"]
                        if operation.kind is ControlFlowKind.SCAN
                        else inner,
                    )
                    yield from self._number_region(inner, (*enclosing, position), keys)
                self.ends[position] = len(self.ops) - 1
        self._add_position(None, region)
        yield region.results, []

    def _add_position(self, operation: Node | ControlFlowOp | None, region: Region) -> int:
        self.ops.append(operation)
        self.regions.append(region)
        return len(self.ops) - 1

    def get_position(self, item: Node | Value) -> int:
        """The position after which `item` is available, or -1 for a constant."""
        position = self.definitions.get(_to_value(item), -1)
        return self.ends.get(position, position)

    def get_region(self, item: Node | Value) -> Region:
        return self.regions[self.definitions[_to_value(item)]]

    def get_loop_keys(self, item: Node | Value) -> tuple[Hashable, ...]:
        """Equal for regions that may use each other's values, as scans of one length may."""
        return self._loop_keys[self.get_region(item)]

    def can_use(self, user: Node, item: Node | Value) -> bool:
        """Whether `item` is available to a new node just before `user`."""
        if (position := self.get_position(item)) < 0:
            return True
        keys = self.get_loop_keys(item)
        return position < self.get_position(user) and keys == self.get_loop_keys(user)[: len(keys)]

    @cached_property
    def duplicates(self) -> dict[Value, Value]:
        """Maps each value that equals an earlier one to the earliest."""
        return find_duplicate_values(self._graph)

    @cached_property
    def origins(self) -> dict[Value, Value]:
        """Maps each result of a checkpoint barrier to the value before all such barriers."""
        origins: dict[Value, Value] = {}
        for barrier in (self.ops[position] for position in self.ends):
            if barrier and _is_checkpoint(barrier):
                origins.update(zip(barrier.outputs, [origins.get(x, x) for x in barrier.inputs]))
        return origins

    def get_origin(self, value: Value) -> Value:
        return self.origins.get(value, value)

    @cached_property
    def _live_values(self) -> set[Value]:
        return self._graph.find_live_values()

    @cached_property
    def live_nodes(self) -> list[Node]:
        """The nodes that have a live result and no side effects."""
        nodes = (
            operation
            for operation in self.ops
            if isinstance(operation, Node) and not operation.op.has_effects
        )
        return [node for node in nodes if not self._live_values.isdisjoint(node.outputs)]

    @cached_property
    def users(self) -> dict[Value, list[Node | None]]:
        """The `live_nodes` that use each value, directly or through checkpoint barriers.

        None is a use that a matcher cannot follow: a side effect, control flow or a region result.
        """
        users: dict[Value, list[Node | None]] = defaultdict(list)
        live_nodes, last = set(self.live_nodes), {x: i for i, x in enumerate(self.regions)}
        for position, (operation, region) in enumerate(zip(self.ops, self.regions)):
            user = None
            if operation is None:
                operands = self._list_live_results(region) if last[region] == position else []
            elif isinstance(operation, ControlFlowOp):
                operands = [] if _is_checkpoint(operation) else operation.inputs
            elif operation in live_nodes:
                user, operands = operation, operation.inputs
            else:
                operands = operation.inputs if operation.op.has_effects else []
            for value in operands:
                users[self.get_origin(value)].append(user)
        return users

    def _list_live_results(self, region: Region) -> list[Value]:
        """A stacked output is dead if only a later scan needs it, since that uses the slice."""
        parent = self.ops[self.enclosing[region][-1]] if self.enclosing[region] else None
        if not isinstance(parent, ControlFlowOp) or parent.kind is not ControlFlowKind.SCAN:
            return region.results
        pairs = enumerate(zip(region.results, parent.outputs))
        return [x for i, (x, y) in pairs if i < parent.carry_count or y in self._live_values]

    def count_iterations(self, enclosing: tuple[int, ...]) -> float:
        ops = (self.ops[position] for position in enclosing)
        return math.prod(
            s.params["length"]
            for s in ops
            if isinstance(s, ControlFlowOp) and s.kind is ControlFlowKind.SCAN
        )

    def count_runs(self, position: int) -> float:
        enclosing = self.enclosing[self.regions[position]]
        return self.count_iterations(enclosing) if enclosing else 1

    def compute_lifetime(self, definition: int, use: int) -> Lifetime:
        if self.regions[definition] is self.regions[use]:
            return Lifetime(
                definition, self.ends.get(definition, definition), use, self.ends.get(use, use), 1
            )
        exited, entered = (
            self.enclosing[self.regions[definition]],
            self.enclosing[self.regions[use]],
        )
        shared = sum(a == b for a, b in zip(exited, entered))
        start, used = (*exited[shared:], definition)[0], (*entered[shared:], use)[0]
        ends = self.ends.get(start, start), self.ends.get(used, used)
        return Lifetime(start, ends[0], used, ends[1], self.count_iterations(exited[shared:]))

    def get_fusion(self, position: int) -> Fusion:
        operation = self.ops[position]
        return operation.op.fusion if isinstance(operation, Node) else Fusion.ALONE


def _to_value(item: Node | Value) -> Value:
    return item.outputs[0] if isinstance(item, Node) else item


def _is_checkpoint(operation: Node | ControlFlowOp) -> bool:
    return (
        isinstance(operation, ControlFlowOp)
        and operation.kind is ControlFlowKind.BARRIER
        and "checkpoint" in operation.params
    )
