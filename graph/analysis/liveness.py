"""Mesh-independent analysis of a graph: live ranges, and possible partial sums."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from ...ops_info import Fusion
from .. import Block, ControlFlowKind, ControlFlowNode, Graph, Node, Slot, Value
from .fusion import FusionAnalysis, MemoryPasses
from .partial_sums import PartialSums

# A transfer can be hidden if more than this many matmuls run between a definition and its use.
_MATMULS_TO_HIDE_TRANSFER = 4


class Use(NamedTuple):
    """A value is used at `time` and live until `until`, `runs` times per step.

    `is_late` means that the use is far enough from the definition to prefetch a transfer.
    """

    slot: Slot
    time: int
    until: int
    runs: float
    is_late: bool


class Liveness:
    """Also determines when a transfer may start, for the search, bucketing and cost weights."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        fusion = FusionAnalysis(graph)
        self.users, self.order, self._operand_slots = (
            fusion.users,
            fusion.order,
            fusion.operand_slots,
        )
        self.inlined, self.folded, self._passes = fusion.inlined, fusion.folded, fusion.passes
        self.runs: dict[Node, float] = {}  # With block arguments; producers come first.
        self.definition_times: dict[Value, int] = {}
        self.uses: dict[Value, list[Use]] = defaultdict(list)
        # Values whose buffers are owned outside their block.
        self.borrowed: set[Value] = set(graph.body.arguments)
        self.in_donated_memory = {graph.body.results[j].operand for j in graph.donated_results}
        # Values whose transfers are off the critical path, as those of weights and gradients are.
        self.deferrable: set[Value] = set()
        # The subset of `deferrable` whose transfers can overlap a matmul.
        self.hideable: set[Value] = set()
        self._matmuls_before = [0]  # Indexed by time.
        self.end = self._number_block(graph.body, 1) + 1
        self.sums = PartialSums(self.runs)
        self.partial_inputs = self.sums.inputs

    def get_end_time(self, value: Value) -> int:
        """The first time at which `value` is dead."""
        uses = self.uses[value]
        return (max([use.until for use in uses]) if uses else self.definition_times[value]) + 1

    @cached_property
    def matmul_arguments(self) -> set[Value]:
        """Arguments, and views of them, that matmuls read directly.

        A slice of one has no elementwise op to fuse with, so it is a copy.
        """
        values: set[Value] = set()
        for argument in self.graph.body.arguments:
            views, ops = [argument], []
            for value in views:
                nodes = [slot.node for slot in self.users.get(value, ())]
                ops += [node.op for node in nodes]
                view_nodes = [n for n in nodes if n.op.fusion is Fusion.VIEW and len(n.inputs) == 1]
                views += [y for node in view_nodes for y in node.outputs if y is not argument]
            if any(op.is_matmul for op in ops) and all(op.fusion is not Fusion.LOOP for op in ops):
                values.update(views)
        return values

    def get_memory_passes(self, node: Node) -> MemoryPasses:
        return self._passes.get(node) or MemoryPasses(
            *[(1,) * (len(node.inputs) + len(node.outputs))] * 2
        )

    def _advance_time(self, is_matmul: bool = False) -> int:
        self._matmuls_before.append(self._matmuls_before[-1] + is_matmul)
        return len(self._matmuls_before) - 1

    def _number_block(self, block: Block, outer_runs: float) -> int:
        """Assigns a time to each op of `block`, and returns the block's end time."""
        runs, time = outer_runs * block.iteration_count, len(self._matmuls_before) - 1
        self._record_definitions(block.arguments, time, runs)
        first_matmul = self._matmuls_before[-1]
        for operation in self.order[block]:
            start = time = self._advance_time(
                isinstance(operation, Node) and operation.op.is_matmul
            )
            if isinstance(operation, Node):
                self.runs[operation] = runs
                self._record_uses(self._operand_slots[operation], time, time, runs)
                self._record_definitions(operation.outputs, time, runs)
                continue
            for inner in operation.blocks:
                self._advance_time()
                time = self._number_block(inner, runs)
            carried = operation.carry_nodes
            for slot in operation.inputs:
                self._record_uses([slot], start, start if slot.node in carried else time, runs)
                if operation.blocks and slot.node not in carried:
                    self.borrowed.update(
                        y for y in slot.node.outputs if y.type == slot.operand.type
                    )
            for value in operation.outputs:
                stacked = (
                    operation.kind is ControlFlowKind.SCAN
                    and value.producer
                    and value.producer.node not in carried
                )
                self._record_definitions([value], start if stacked else time, runs)
        end = self._advance_time()
        self._record_uses(block.results, end, end, runs)
        self._find_slack(block, self._matmuls_before[-1] - first_matmul > 1)
        return end

    def _find_slack(self, block: Block, has_matmuls: bool) -> None:
        """A transfer is deferrable if its value exists at block entry, or no matmul needs it."""
        ready, critical = set(block.arguments), set()
        for operation in self.order[block]:
            if isinstance(operation, ControlFlowNode):
                if not operation.blocks:
                    pairs = zip(operation.inputs, operation.outputs)
                    ready.update(y for slot, y in pairs if slot.operand in ready)
            elif operation.op.fusion in (Fusion.VIEW, Fusion.LOOP):
                operands = [x for x in operation.inputs if x.producer]
                if len(operands) == 1 and operands[0] in ready:
                    ready.update(operation.outputs)
        last_matmul, idle = -1, {slot.operand for slot in block.results}
        for operation in reversed(self.order[block]):
            is_heavy = (
                bool(operation.blocks)
                if isinstance(operation, ControlFlowNode)
                else operation.op.is_matmul
            )
            if is_heavy and last_matmul < 0 and operation.outputs:
                last_matmul = self.definition_times[operation.outputs[0]]
            idle.update(
                y
                for y in operation.outputs
                if y not in critical and self.definition_times[y] <= last_matmul
            )
            if is_heavy or not critical.isdisjoint(operation.outputs):
                critical.update(slot.operand for slot in self._operand_slots[operation])
        self.deferrable.update(block.arguments, idle)
        if has_matmuls:
            self.hideable.update(ready, idle - critical)

    def _record_definitions(self, values: list[Value], time: int, runs: float) -> None:
        for value in values:
            self.definition_times[value] = time
            if value.producer:
                self.runs.setdefault(value.producer.node, runs)

    def _record_uses(self, slots: list[Slot], time: int, until: int, runs: float) -> None:
        for slot in slots:
            self.runs.setdefault(slot.node, runs)
            value, before = slot.operand, self._matmuls_before
            is_late = (
                before[time] - before[self.definition_times.get(value, time)]
                > _MATMULS_TO_HIDE_TRANSFER
            )
            self.uses[value].append(Use(slot, time, until, runs, is_late))
