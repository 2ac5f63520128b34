"""Lowers a sharded graph to a schedule: inserts redistributions, and shares them between users."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from ..graph import Block, ControlFlowKind, Node, Value
from ..graph.analysis.fusion import MemoryPasses
from ..graph.analysis.liveness import Liveness
from ..graph.analysis.partial_sums import get_cost_type, is_disjoint
from ..layouts import Layout, Network, Step
from ..layouts.redistribution import Redistributor
from ..ops_info import OpInfo, Shard, Strategy
from ..ops_info.kernel_costs import KernelCosts
from .bucketing import merge_small_transfers
from .program import Buffer, Instruction, Kernel, NestedInstruction, Program, Schedule, Transfer
from .sharding import Sharding

# A copy is idle once it is unused for this many instructions, about one layer.
_IDLE_INSTRUCTION_COUNT = 32
_BUCKET_BYTES = 32 * 2**20
_MIN_BUCKETS_PER_LIMIT = 64
# The search lowers many shardings with one redistributor, and they share most of their kernels.
_KERNEL_COST_CACHES: WeakKeyDictionary[Redistributor, Callable[..., Any]] = WeakKeyDictionary()


def _estimate_kernel(
    network: Network, op: OpInfo, strategy: Strategy, passes: MemoryPasses
) -> tuple[Shard, float, float]:
    costs = KernelCosts(op, passes.get_counts(network.cluster.device), [strategy], network)
    return costs.make_shard(0), costs.seconds.item(), costs.scratch_bytes.item()


class Lowering:
    """Idle copies are evicted and transferred again, except for `retained_bytes` of them."""

    def __init__(
        self,
        liveness: Liveness,
        sharding: Sharding,
        redistributor: Redistributor,
        limit: float,
        retained_bytes: float,
    ) -> None:
        self.liveness, self.sharding = liveness, sharding
        self.redistributor, self.retainable_bytes = redistributor, retained_bytes
        self._bucket_bytes = min(_BUCKET_BYTES, limit / _MIN_BUCKETS_PER_LIMIT)
        self.disjoint = liveness.sums.find_disjoint_values(sharding.strategies)
        self._get_kernel_cost = _KERNEL_COST_CACHES.setdefault(
            redistributor,
            functools.cache(functools.partial(_estimate_kernel, redistributor.network)),
        )
        self.get_stored_bytes = functools.cache(redistributor.network.compute_stored_bytes)

    def lower_graph(self) -> Schedule:
        program = self._lower_block(self.liveness.graph.body)
        return Schedule(self.redistributor.network, program, self.liveness.matmul_arguments)

    def get_input_layout(self, node: Node, index: int) -> Layout:
        return self.sharding.strategies[node].inputs[index]

    def create_buffer(self, value: Value, layout: Layout) -> Buffer:
        nbytes = self.get_stored_bytes(get_cost_type(value, self.disjoint), layout)
        is_disjoint_sum = bool(layout.partial) and is_disjoint(value, self.disjoint)
        return Buffer(value, layout, nbytes, is_disjoint_sum)

    def _create_output_buffers(self, values: list[Value]) -> list[Buffer]:
        return [
            self.create_buffer(value, self.sharding.get_output_layout(value)) for value in values
        ]

    def _lower_block(self, block: Block) -> Program:
        copies = _CopyCache(self)
        arguments = self._create_output_buffers(block.arguments)
        copies.define_buffers(arguments)
        for step in self.liveness.order[block]:
            outputs = self._create_output_buffers(step.outputs)
            if isinstance(step, Node):
                inputs = [copies.fetch_operand(step, i) for i in range(len(step.inputs))]
                strategy, passes = (
                    self.sharding.strategies[step],
                    self.liveness.get_memory_passes(step),
                )
                shard, seconds, scratch = self._get_kernel_cost(step.op, strategy, passes)
                instruction = Kernel(step, shard, inputs, outputs, seconds, scratch)
            else:
                inputs = [copies.fetch_operand(*slot) for slot in step.inputs]
                instruction = NestedInstruction(
                    step, inputs, outputs, list(map(self._lower_block, step.blocks))
                )
                if step.kind is ControlFlowKind.BARRIER:
                    copies.originals.update(zip(step.outputs, (x.value for x in inputs)))
            copies.instructions.append(instruction)
            copies.define_buffers(outputs)
        results = [copies.fetch_operand(*slot) for slot in block.results]
        instructions = _remove_dead_transfers(copies.instructions, results)
        program = Program(arguments, copies.constants, instructions, results, block.iteration_count)
        merge_small_transfers(program, self.redistributor.network, self._bucket_bytes)
        return program


class _CopyCache:
    """The buffers that a block has so far for each value, one per layout."""

    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering
        self.instructions: list[Instruction] = []
        self.constants: list[Buffer] = []
        self.originals: dict[Value, Value] = {}  # From a barrier's output to its input.
        self._copies: dict[Value, dict[Layout, Buffer]] = defaultdict(dict)
        self._last_use: dict[Buffer, int] = {}  # Only for evictable copies.
        self._pending_layouts: dict[Value, Layout] = {}
        self._repeats: Counter[tuple[Value, Step]] = Counter()

    def define_buffers(self, buffers: list[Buffer]) -> None:
        """Converts to the storage layout now if that is no larger, otherwise at the first use."""
        lowering, liveness = self.lowering, self.lowering.liveness
        for buffer in buffers:
            value, users = buffer.value, liveness.users[buffer.value]
            self._copies[value][buffer.layout] = buffer
            if not users:
                continue
            storage_layout = lowering.sharding.storage_layouts.get(
                value
            ) or lowering.get_input_layout(*users[0])
            if storage_layout == buffer.layout:
                continue
            if (
                value not in liveness.borrowed
                and lowering.get_stored_bytes(value.type, storage_layout) <= buffer.nbytes
            ):
                self._store_copy(value, storage_layout, users[0].node.source)
                self._last_use[buffer] = len(self.instructions)
            else:
                self._pending_layouts[value] = storage_layout

    def fetch_operand(self, node: Node, index: int) -> Buffer:
        value, layout = node.inputs[index], self.lowering.get_input_layout(node, index)
        if not (copies := self._copies[value]):
            self.constants.append(
                self.lowering.create_buffer(value, Layout.make_replicated(value.type.rank))
            )
            copies[self.constants[-1].layout] = self.constants[-1]
        if layout not in copies and (storage_layout := self._pending_layouts.pop(value, None)):
            self._store_copy(value, storage_layout, node.source)
        return self._convert_layout(value, layout, node.source)

    def _store_copy(self, value: Value, layout: Layout, source: object) -> None:
        self._last_use.pop(self._convert_layout(value, layout, source), None)

    def _convert_layout(self, value: Value, layout: Layout, source: object) -> Buffer:
        """Returns `value` in `layout`, redistributed from the cheapest existing copy."""
        lowering, copies, now = self.lowering, self._copies[value], len(self.instructions)
        for copy in [
            c for c in copies.values() if now - self._last_use.get(c, now) > _IDLE_INSTRUCTION_COUNT
        ]:
            if copy.nbytes > lowering.retainable_bytes:
                del copies[copy.layout]
            elif copy.layout == layout:
                lowering.retainable_bytes -= copy.nbytes
        if layout not in copies:
            route, is_deferrable = (
                lowering.redistributor.find_route,
                value in lowering.liveness.deferrable,
            )
            tensor = get_cost_type(value, lowering.disjoint)
            routes = [route(tensor, start, layout, is_deferrable) for start in reversed(copies)]
            for step in min(routes, key=lambda route: route.seconds).steps:
                if step.after not in copies:
                    self._emit_transfer(value, step, source)
        if copies[layout] in self._last_use:
            self._last_use[copies[layout]] = now
        return copies[layout]

    def _emit_transfer(self, value: Value, step: Step, source: object) -> None:
        if step.before.partial and value.producer:  # A reduction is attributed to the producer.
            source = value.producer.node.source
        copies, transfer_key = self._copies[value], (self.originals.get(value, value), step)
        copies[step.after] = output = self.lowering.create_buffer(value, step.after)
        self._last_use[output] = len(self.instructions)
        self.instructions.append(
            Transfer([step], [copies[step.before]], [output], source, self._repeats[transfer_key])
        )
        self._repeats[transfer_key] += 1


def _remove_dead_transfers(
    instructions: list[Instruction], results: list[Buffer]
) -> list[Instruction]:
    used, live = set(results), []
    for instruction in reversed(instructions):
        if not isinstance(instruction, Transfer) or instruction.outputs[0] in used:
            used.update(instruction.inputs)
            live.append(instruction)
    return live[::-1]
