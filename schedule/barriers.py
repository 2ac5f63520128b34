"""Completes a program's optimization barriers, so that XLA frees memory where the schedule does."""

from collections.abc import Iterable, Set

from ..graph import Value
from .program import (
    Buffer,
    Instruction,
    Kernel,
    OptimizationBarrier,
    is_collective,
    is_remat_barrier,
    is_view,
)


def complete_barriers(
    instructions: list[Instruction], results: list[Buffer], inlined: Set[Value], overlaps: bool
) -> list[Instruction]:
    """Adds to each optimization barrier the live buffers stored since the previous one.

    Each remat barrier gets one too, which keeps the recomputation from running early. Views and
    fused values are replaced by their operands, since a barrier would materialize them.
    """
    lazy = {
        instruction
        for instruction in instructions
        if isinstance(instruction, Kernel)
        and (
            is_view(instruction)
            or (instruction.outputs and instruction.outputs[0].value in inlined)
        )
        and not instruction.shard.exchanges()
    }
    last_use = dict.fromkeys(results, len(instructions))
    for i in reversed(range(len(instructions))):
        if not isinstance(instruction := instructions[i], OptimizationBarrier):
            use_index = last_use.get(instruction.outputs[0], i) if instruction in lazy else i
            for buffer in instruction.inputs:
                last_use[buffer] = max(last_use.get(buffer, 0), use_index)

    emitter = _LazyEmitter()
    recent: list[Buffer] = []
    anchors: list[Buffer] = []
    for i, instruction in enumerate(instructions):
        if instruction in lazy:
            emitter.pending[instruction.outputs[0]] = instruction
            continue
        if isinstance(instruction, OptimizationBarrier) or is_remat_barrier(instruction):
            sources = emitter.resolve_views(instruction.inputs)
            live_recent = [x for x in recent if last_use.get(x, 0) > i]
            anchors, recent = live_recent or [x for x in anchors if last_use.get(x, 0) > i], []
            operands = [
                x for x in dict.fromkeys(sources + anchors) if x.value.producer and x.nbytes
            ]
            if len(operands) > 1:
                emitter.instructions.append(OptimizationBarrier(operands))
        if not isinstance(instruction, OptimizationBarrier):
            emitter.emit_producers(instruction.inputs)
            emitter.instructions.append(instruction)
            if not is_remat_barrier(instruction) and not (overlaps and is_collective(instruction)):
                recent += [y for y in instruction.outputs if y.value not in inlined]
    emitter.emit_producers([*emitter.pending])
    return emitter.instructions


class _LazyEmitter:
    """Emits views and fused ops just before their first user, after any optimization barrier."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.pending: dict[Buffer, Instruction] = {}

    def emit_producers(self, buffers: Iterable[Buffer]) -> None:
        pending = [x for x in buffers if x in self.pending]
        while pending:
            instruction = self.pending.get(pending[-1])
            if instruction and (
                dependencies := [x for x in instruction.inputs if x in self.pending]
            ):
                pending += dependencies
            elif instruction := self.pending.pop(pending.pop(), None):
                self.instructions.append(instruction)

    def resolve_views(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        """Returns the underlying buffer of each view in `buffers`, and emits its producer."""
        result = []
        for buffer in buffers:
            while (instruction := self.pending.get(buffer)) and is_view(instruction):
                buffer = instruction.inputs[0]
            result.append(buffer)
        self.emit_producers(result)
        return result
