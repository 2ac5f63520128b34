"""Merges small independent collectives into buckets, each of which incurs one latency."""

import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence

from ..cluster import Collective
from ..layouts import LocalStepKind, Network
from ..ops_info import Fusion
from .program import Buffer, Instruction, Kernel, Program, Transfer, is_matmul

# The number of instructions searched for more members of a bucket. It spans a normalization's
# gradient, and bounds the extra lifetime of the results of hoisted kernels.
_LOOKAHEAD = 16


def merge_small_transfers(program: Program, network: Network, capacity: float) -> None:
    """A bucket has at most `capacity` bytes, which bounds the memory of delayed transfers."""

    def is_small(transfer: Transfer) -> bool:
        if isinstance(transfer.kind, LocalStepKind):
            return transfer.nbytes < capacity
        if transfer.kind is Collective.PERMUTE or transfer.nbytes > capacity / 2:
            return False
        latency = network.estimate_collective(transfer.kind, 1, transfer.steps[0].axes).latency
        return network.cost_model.estimate_packing_seconds(transfer.nbytes) < latency

    small: list[Transfer | Kernel] = []
    waiting: set[Buffer] = set()
    for instruction in program.instructions:
        # A view or cast of a small result is delayed too, or it would force the transfer at once.
        is_delayed = (
            isinstance(instruction, Kernel)
            and waiting.issuperset(instruction.inputs)
            and _is_cheap_unary(instruction)
        )
        if isinstance(instruction, Kernel | Transfer) and (
            is_delayed or (isinstance(instruction, Transfer) and is_small(instruction))
        ):
            small.append(instruction)
            waiting.update(instruction.outputs)
    if len(small) > 1:
        critical = _find_matmul_dependencies(program) if network.cluster.device.overlaps else set()
        program.instructions = _BucketMerger(small, capacity, critical).reorder_instructions(
            program
        )


def _is_cheap_unary(kernel: Kernel) -> bool:
    op = kernel.node.op
    if op.fusion is Fusion.ALONE or not len(op.inputs) == len(op.outputs) == 1:
        return False
    is_local = not kernel.shard.exchanges()
    return is_local and not op.has_effects and op.outputs[0].size == op.inputs[0].size


def _find_matmul_dependencies(program: Program) -> set[Buffer]:
    """Returns the buffers on which some matmul depends."""
    result: set[Buffer] = set()
    for instruction in reversed(program.instructions):
        if is_matmul(instruction) or not result.isdisjoint(instruction.outputs):
            result.update(instruction.inputs)
    return result


class _BucketMerger:
    """Delays a small transfer until its first use, and merges it with those that are ready then."""

    def __init__(
        self, small: list[Transfer | Kernel], capacity: float, critical: set[Buffer]
    ) -> None:
        self._small, self._capacity, self._critical = small, capacity, critical
        self._undefined = {transfer.outputs[0]: transfer for transfer in small}
        self._waiting: dict[Buffer, list[int]] = defaultdict(list)
        for position, transfer in enumerate(small):
            self._waiting[transfer.inputs[0]].append(position)
        self._ready: dict[Hashable, list[tuple[int, Transfer]]] = defaultdict(list)
        self._delayed_bytes: Counter[Hashable] = Counter()
        self._order: list[Instruction] = []
        self._defined: set[Buffer] = set()
        self._pending: deque[Instruction] = deque()

    def _get_bucket_key(self, transfer: Transfer) -> Hashable:
        """Critical all-reduces have their own bucket, so that weight gradients can overlap them."""
        (operand,), kind = transfer.inputs, transfer.kind
        is_critical = kind is Collective.ALL_REDUCE and transfer.outputs[0] in self._critical
        return (
            kind,
            frozenset(transfer.steps[0].axes),
            operand.type.dtype,
            operand.is_disjoint,
            is_critical,
        )

    def reorder_instructions(self, program: Program) -> list[Instruction]:
        small = set(self._small)
        self._mark_defined([*program.arguments, *program.constants])
        self._pending.extend(program.instructions)
        while self._pending:
            if (instruction := self._pending.popleft()) not in small:
                self._emit_producers(instruction.inputs)
                self._emit_instruction(instruction)
            elif isinstance(instruction, Transfer) and instruction.outputs[0] in self._undefined:
                self._delayed_bytes[self._get_bucket_key(instruction)] += instruction.nbytes
                if self._delayed_bytes[self._get_bucket_key(instruction)] > self._capacity:
                    self._emit_producers(instruction.outputs)
        self._emit_producers(program.results)
        return self._order

    def _emit_instruction(self, instruction: Instruction) -> None:
        self._order.append(instruction)
        for buffer in instruction.outputs:
            self._undefined.pop(buffer, None)
        self._mark_defined(instruction.outputs)

    def _mark_defined(self, buffers: Sequence[Buffer]) -> None:
        self._defined.update(buffers)
        for position in [p for buffer in buffers for p in self._waiting.pop(buffer, ())]:
            transfer = self._small[position]
            if isinstance(transfer, Kernel) or isinstance(transfer.kind, LocalStepKind):
                self._emit_instruction(transfer)
            else:
                heapq.heappush(self._ready[self._get_bucket_key(transfer)], (position, transfer))

    def _emit_producers(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if transfer := self._undefined.get(buffer):
                self._emit_producers(transfer.inputs)
                if isinstance(transfer, Transfer) and buffer in self._undefined:
                    self._hoist_kernels(transfer)
                    self._emit_instruction(self._fill_bucket(transfer))

    def _hoist_kernels(self, first: Transfer) -> None:
        """Hoists the fusible kernels that alone keep another all-reduce out of this bucket."""
        if first.kind is not Collective.ALL_REDUCE:
            return
        runnable, reached = [], set[Buffer]()
        for instruction in itertools.islice(self._pending, _LOOKAHEAD):
            is_fusible = (
                isinstance(instruction, Kernel) and instruction.node.op.fusion is not Fusion.ALONE
            )
            is_pending = is_fusible and instruction.outputs[0] not in self._defined
            if is_pending and all(x in self._defined or x in reached for x in instruction.inputs):
                runnable.append(instruction)
                reached.update(instruction.outputs)
        waiting = (self._small[i] for x in reached for i in self._waiting.get(x, ()))
        transfers = (x for x in waiting if isinstance(x, Transfer))
        required = {
            x.inputs[0] for x in transfers if self._get_bucket_key(x) == self._get_bucket_key(first)
        }
        hoisted = []
        for instruction in reversed(runnable):
            if not required.isdisjoint(instruction.outputs):
                required.update(instruction.inputs)
                hoisted.append(instruction)
        for instruction in reversed(hoisted):
            self._pending.remove(instruction)
            self._emit_instruction(instruction)

    def _fill_bucket(self, first: Transfer) -> Transfer:
        ready, members, nbytes = self._ready[self._get_bucket_key(first)], [first], first.nbytes
        while ready and nbytes + ready[0][1].nbytes <= self._capacity:
            _, transfer = heapq.heappop(ready)
            if transfer is not first and transfer.outputs[0] in self._undefined:
                members.append(transfer)
                nbytes += transfer.nbytes
        self._delayed_bytes[self._get_bucket_key(first)] = 0
        steps, inputs, outputs = (
            list(column) for column in zip(*((*t.steps, *t.inputs, *t.outputs) for t in members))
        )
        largest = max(members, key=lambda transfer: transfer.nbytes)
        return Transfer(steps, inputs, outputs, largest.source, max(t.repeat for t in members))
