"""A schedule's memory usage at each instruction."""

import functools
from collections import Counter
from collections.abc import Collection, Set
from typing import NamedTuple

import numpy as np

from ..cluster import Collective
from ..graph import ControlFlowKind, Value
from ..graph.analysis.liveness import Liveness
from ..layouts import LocalStepKind
from ..ops_info import Fusion, OpInfo
from ..ops_info.families.math.matmul import DotGeneral
from .program import (
    Buffer,
    Instruction,
    Kernel,
    NestedInstruction,
    OptimizationBarrier,
    Program,
    Schedule,
    Transfer,
    is_matmul,
    is_remat_barrier,
    is_view,
)


class LiveRange(NamedTuple):
    """`buffer` is live from instruction `first` to instruction `last`, inclusive."""

    buffer: Buffer
    first: int
    last: int


class MemoryProfile(NamedTuple):
    """A program's memory. `live_bytes` has one entry per instruction, and one for the end.

    An entry includes a kernel's scratch, or the highest peak among a loop's or branch's `inner`.
    """

    live_ranges: list[LiveRange]
    live_bytes: np.ndarray
    inner: dict[int, list["MemoryProfile"]]

    @property
    def peak_bytes(self) -> int:
        return int(self.live_bytes.max())

    def list_live_buffers(self, index: int) -> list[Buffer]:
        """Excludes the buffers of nested programs."""
        return [buffer for buffer, first, last in self.live_ranges if first <= index <= last]

    def list_peak_buffers(self) -> list[Buffer]:
        index = int(self.live_bytes.argmax())
        inner = max(self.inner.get(index, ()), key=lambda profile: profile.peak_bytes, default=None)
        return self.list_live_buffers(index) + (inner.list_peak_buffers() if inner else [])


class PeakMemory(NamedTuple):
    nbytes: int
    buffers: list[Buffer]
    profile: MemoryProfile


def compute_peak_memory(schedule: Schedule, liveness: Liveness) -> PeakMemory:
    """Arguments and constants are always live. A donated argument also stores its new value."""
    program = schedule.program
    instructions = [instruction for instruction, _ in program.walk_instructions()]
    nested = [
        p
        for instruction in instructions
        if isinstance(instruction, NestedInstruction)
        for p in instruction.programs
    ]
    constants = {buffer.value: buffer for p in (program, *nested) for buffer in p.constants}
    donated = [program.results[j] for j in liveness.graph.donated_results]
    profile = _compute_profile(
        program, liveness.inlined, donated, [*program.arguments, *constants.values()]
    )
    return PeakMemory(profile.peak_bytes, profile.list_peak_buffers(), profile)


def _compute_profile(
    program: Program, inlined: Set[Value], preallocated: Collection[Buffer], resident: list[Buffer]
) -> MemoryProfile:
    """Counts `resident` and the instructions' outputs, except those that are `preallocated`."""
    end = len(program.instructions)
    live_ranges = _apply_buffer_reuse(
        program, _compute_live_ranges(program, inlined, set(preallocated))
    )
    live_ranges = [*(LiveRange(b, 0, end) for b in resident), *live_ranges]
    deltas = [0.0] * (end + 2)
    for buffer, first, last in live_ranges:
        deltas[first] += buffer.nbytes
        deltas[last + 1] -= buffer.nbytes
    live_bytes, inner = np.cumsum(deltas[:-1]), {}
    for index, instruction in enumerate(program.instructions):
        if isinstance(instruction, NestedInstruction) and instruction.programs:
            inner[index] = [
                _compute_inner_profile(instruction, p, inlined) for p in instruction.programs
            ]
            live_bytes[index] += max(profile.peak_bytes for profile in inner[index])
        elif isinstance(instruction, Kernel) and instruction.scratch_bytes:
            live_bytes[index] += instruction.scratch_bytes
    return MemoryProfile(live_ranges, live_bytes, inner)


def _apply_buffer_reuse(program: Program, live_ranges: list[LiveRange]) -> list[LiveRange]:
    """Ends a live range just before an instruction whose output reuses the buffer's memory."""
    instructions = program.instructions
    reusing_outputs = Counter(
        (first, buffer.nbytes)
        for buffer, first, last in live_ranges
        if last > first and _can_run_in_place(instructions[first])
    )
    for i, (buffer, first, last) in enumerate(live_ranges):
        # XLA never writes a loop fusion's output over the result of a library call.
        forbids_reuse = is_matmul(instructions[first]) and isinstance(
            instructions[last % len(instructions)], Kernel
        )
        if last > first and reusing_outputs.get((last, buffer.nbytes)) and not forbids_reuse:
            reusing_outputs[last, buffer.nbytes] -= 1
            live_ranges[i] = LiveRange(buffer, first, last - 1)
    return live_ranges


def _compute_live_ranges(
    program: Program, inlined: Set[Value], preallocated: set[Buffer]
) -> list[LiveRange]:
    """A loop fusion recomputes an inlined operand, so it extends the ranges of that op's inputs."""
    # Each buffer's last use that reads memory, and its last use that could fuse its producer.
    last_load = dict.fromkeys(program.results, len(program.instructions))
    last_fused_use: dict[Buffer, int] = {}
    first_use = dict(last_load)
    live_ranges: list[LiveRange] = []

    def record_use(table: dict[Buffer, int], buffer: Buffer, index: int) -> None:
        if table.get(buffer, -1) < index:
            table[buffer] = index

    for index in reversed(range(len(program.instructions))):
        instruction = program.instructions[index]
        for buffer in instruction.inputs:
            first_use[buffer] = index
            if isinstance(instruction, OptimizationBarrier):  # No later user can fuse across it.
                record_use(last_load, buffer, last_fused_use.pop(buffer, -1))
        if is_remat_barrier(instruction) or (
            is_view(instruction) and instruction.outputs[0].nbytes == instruction.inputs[0].nbytes
        ):
            for source, alias in zip(instruction.inputs, instruction.outputs):
                record_use(last_load, source, last_load.get(alias, -1))
                record_use(
                    last_load if is_remat_barrier(instruction) else last_fused_use,
                    source,
                    last_fused_use.get(alias, -1),
                )
                if alias in preallocated:
                    preallocated.add(source)
            continue
        op = instruction.node.op if isinstance(instruction, Kernel) else None
        is_slice = isinstance(instruction, Transfer) and isinstance(instruction.kind, LocalStepKind)
        operand_end = index
        for buffer in instruction.outputs:
            last = last_load.get(buffer, -1)
            if is_slice or (op and buffer.value in inlined):
                operand_end = max(operand_end, last_fused_use.get(buffer, -1))
            else:
                last = max(last, last_fused_use.get(buffer, index), index)
            if last >= 0 and buffer not in preallocated:
                live_ranges.append(LiveRange(buffer, index, last))
        if (
            isinstance(instruction, Transfer)
            and not is_slice
            and not _can_run_in_place(instruction)
        ):
            # A collective's operands are live until the first use of its results.
            operand_end = max(index, min(first_use.get(y, index) for y in instruction.outputs) - 1)
        is_fusion = is_slice or (op and op.fusion in (Fusion.LOOP, Fusion.REDUCE))
        transposed = _find_transposed_operands(op) if op and op.is_matmul else ()
        for i, buffer in enumerate(instruction.inputs):
            record_use(
                last_fused_use if is_fusion or i in transposed else last_load, buffer, operand_end
            )
            if i in transposed:
                live_ranges.append(LiveRange(buffer, index, index))
    return live_ranges


@functools.lru_cache(maxsize=4096)
def _find_transposed_operands(op: OpInfo) -> tuple[int, ...]:
    """Returns the operands that a batched matmul first copies into (batch, rows, columns) order."""
    if not isinstance(op, DotGeneral):
        return ()
    contracting, batch = op.params["dimension_numbers"]
    result = []
    for i, tensor in enumerate(op.inputs):
        dims = [dim for dim, size in enumerate(tensor.shape) if size > 1]
        roles = [
            "batch" if d in batch[i] else "summed" if d in contracting[i] else "free" for d in dims
        ]
        orders = [("batch", "free", "summed"), ("batch", "summed", "free")][: i + 1]
        if batch[i] and all(roles != sorted(roles, key=order.index) for order in orders):
            result.append(i)
    return tuple(result)


def _compute_inner_profile(
    nested: NestedInstruction, program: Program, inlined: Set[Value]
) -> MemoryProfile:
    """A block's results alias the outputs of its loop or branch. A scan copies its input slices."""
    params, is_scan = nested.control.params, nested.control.kind is ControlFlowKind.SCAN
    slices = program.arguments[params["constants"] + params["carried"] :] if is_scan else []
    return _compute_profile(program, inlined, program.results, slices)


def _can_run_in_place(instruction: Instruction) -> bool:
    """Whether an output can reuse the memory of an equally large input whose last use is here."""
    if isinstance(instruction, Kernel):
        return instruction.node.op.updates_in_place or instruction.node.op.fusion is Fusion.LOOP
    return not isinstance(instruction, Transfer) or instruction.kind is Collective.ALL_REDUCE
