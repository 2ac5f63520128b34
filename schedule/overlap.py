"""Orders a program so that collectives overlap matmuls, and enforces that order with barriers.

XLA would otherwise choose its own order, with a different time and peak memory. The optimization
barrier before a matmul ties the results that must be complete by then to the matmul's operands,
and to the operands of the collectives that start there.
"""

import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence, Set

import numpy as np

from ..graph import Value
from .barriers import complete_barriers
from .memory import MemoryProfile
from .prefetch import START_MARGIN, compute_prefetch_order
from .program import (
    Buffer,
    Instruction,
    NestedInstruction,
    OptimizationBarrier,
    Program,
    Schedule,
    Transfer,
    is_collective,
    is_loop_or_branch,
    is_matmul,
)
from .simulator import StreamSimulator

# XLA is configured to allow this many in-flight collectives of each kind.
MAX_IN_FLIGHT = 16
# Overlap uses at most this multiple of the largest collective's bytes. More gains nothing.
_BUFFERS_IN_FLIGHT = 4
# A layer's backward pass has about this many weight gradients between two of its collectives.
_MAX_FILLERS = 3
# The embedding and the loss cause about this many critical collectives. More implies one per layer.
_FEW_CRITICAL_COLLECTIVES = 8
# Without overlap, and below this fraction of the memory limit, matmuls need no barriers.
_LOW_MEMORY_FRACTION = 0.25
# A collective that would stall the next matmul is deferred to the next barrier, if that idles the
# links for at most this fraction of the stall. Idle links lengthen a communication-bound step.
_MAX_IDLE_PER_STALL = 0.1


def schedule_overlap(
    schedule: Schedule, program: Program, profile: MemoryProfile, inlined: Set[Value], limit: float
) -> None:
    """Reorders `program`, whose memory profile is `profile`, within `limit` bytes."""
    instructions = program.instructions
    for i, profiles in profile.inner.items():
        nested, outer_bytes = (
            instructions[i],
            profile.live_bytes[i] - max(inner.peak_bytes for inner in profiles),
        )
        assert isinstance(nested, NestedInstruction)
        for inner, inner_profile in zip(nested.programs, profiles):
            schedule_overlap(schedule, inner, inner_profile, inlined, limit - outer_bytes)
    largest = max(
        (instruction.nbytes for instruction in instructions if isinstance(instruction, Transfer)),
        default=0,
    )
    available_bytes = np.clip(limit - profile.live_bytes, 0, _BUFFERS_IN_FLIGHT * largest)
    overlaps = schedule.network.cluster.device.overlaps
    order = (
        compute_prefetch_order(instructions, schedule.get_cost, available_bytes)
        if overlaps
        else range(len(instructions))
    )
    scheduler = _ListScheduler(
        schedule, program, overlaps or profile.peak_bytes > limit * _LOW_MEMORY_FRACTION
    )
    for i in order:
        scheduler.add_instruction(instructions[i], available_bytes.item(i))
    program.instructions = complete_barriers(
        scheduler.finish_order(), program.results, inlined, overlaps
    )


class _ListScheduler:
    """Matmuls keep their order, and cheap ops are deferred until their operands are ready.

    A filler is a matmul on which no other matmul depends, such as a weight gradient. It is delayed
    until the next matmul would stall on a collective.
    """

    def __init__(self, schedule: Schedule, program: Program, needs_barriers: bool) -> None:
        self._needs_barriers = needs_barriers
        self._get_cost, self._overlaps = schedule.get_cost, schedule.network.cluster.device.overlaps
        self._streams = StreamSimulator(schedule, self._overlaps)
        self._order: list[Instruction] = []
        self._deferred: list[Instruction] = []
        self._undefined: set[Buffer] = set()  # The outputs of deferred instructions and fillers.
        self._active_collectives: list[Instruction] = []
        self._fillers: deque[Instruction] = deque()
        self._deadlines = _compute_deadlines(program.instructions) if self._overlaps else {}
        self._critical = (
            _find_critical_collectives(program.instructions, self._deadlines)
            if self._overlaps
            else set()
        )
        matmuls = [
            (i, instruction)
            for i, instruction in enumerate(program.instructions)
            if is_matmul(instruction)
        ]
        self._next_matmul_index = {
            instruction: i for (_, instruction), (i, _) in itertools.pairwise(matmuls)
        }
        self._remaining_matmuls = len(matmuls)
        self._available_bytes = 0.0

    def add_instruction(self, instruction: Instruction, available_bytes: float) -> None:
        self._available_bytes = available_bytes
        is_filler = (
            self._critical
            and is_matmul(instruction)
            and self._deadlines.keys().isdisjoint(instruction.outputs)
        )
        if is_filler and available_bytes >= sum(x.nbytes for x in instruction.inputs):
            self._fillers.append(instruction)
            self._undefined.update(instruction.outputs)
            if len(self._fillers) > _MAX_FILLERS:
                self._emit_with_barrier(self._fillers.popleft())
        elif is_loop_or_branch(instruction):
            self._flush_deferred()
            self._emit_with_barrier(instruction)
        elif is_matmul(instruction):
            while self._fillers and self._would_stall(instruction):
                self._emit_with_barrier(self._fillers.popleft())
            self._emit_with_barrier(instruction)
        elif self._is_blocked(instruction) or (
            self._overlaps and is_collective(instruction) and self._remaining_matmuls
        ):
            self._deferred.append(instruction)
            self._undefined.update(instruction.outputs)
        else:
            self._emit_instruction(instruction)

    def finish_order(self) -> list[Instruction]:
        self._flush_deferred()
        return self._order

    def _flush_deferred(self) -> None:
        while self._fillers:
            self._emit_with_barrier(self._fillers.popleft())
        self._emit_unblocked(include_collectives=True)
        while self._deferred:
            self._emit_instruction(self._deferred.pop(0))

    def _is_blocked(self, instruction: Instruction) -> bool:
        undefined, in_flight = self._undefined, self._streams.in_flight
        return any(x in undefined or x in in_flight for x in instruction.inputs)

    def _emit_instruction(self, instruction: Instruction) -> None:
        self._order.append(instruction)
        self._undefined.difference_update(instruction.outputs)
        self._streams.issue_instruction(instruction)
        if self._overlaps and is_collective(instruction):
            self._active_collectives.append(instruction)

    def _emit_unblocked(self, include_collectives: bool) -> None:
        waiting, self._deferred = self._deferred, []
        for instruction in waiting:
            if self._is_blocked(instruction) or (
                not include_collectives and is_collective(instruction)
            ):
                self._deferred.append(instruction)
            else:
                self._emit_instruction(instruction)

    def _find_dependencies(self, instruction: Instruction) -> list[Instruction]:
        """Returns the deferred instructions on which `instruction` depends, in order."""
        required, result = {x for x in instruction.inputs if x in self._undefined}, []
        for other in reversed(self._deferred) if required else ():
            if not required.isdisjoint(other.outputs):
                required.update(other.inputs)
                result.append(other)
        return result[::-1]

    def _would_stall(self, matmul: Instruction) -> bool:
        """Also emits the deferred dependencies of `matmul`, up to the first that would stall."""
        in_flight = self._streams.in_flight
        for instruction in (*self._find_dependencies(matmul), matmul):
            if any(in_flight.get(x, 0) > self._streams.clock for x in instruction.inputs):
                return True
            if is_collective(instruction):
                self._streams.wait_for_buffers(
                    instruction.inputs
                )  # They are ready: the next barrier starts it.
                return True
            if instruction is not matmul:
                self._deferred.remove(instruction)
                self._emit_instruction(instruction)
        return False

    def _emit_with_barrier(self, instruction: Instruction) -> None:
        """Emits a barrier, the collectives that are ready, and then the matmul, loop or branch."""
        self._remaining_matmuls -= is_matmul(instruction)
        for dependency in self._find_dependencies(instruction):
            self._deferred.remove(dependency)
            self._emit_instruction(dependency)
        self._streams.wait_for_buffers(instruction.inputs)
        is_loop = is_loop_or_branch(instruction)
        if self._needs_barriers or is_loop:
            completed = self._retire_collectives(is_loop)
            starting = self._select_collectives(instruction, completed)
            self._emit_instruction(
                OptimizationBarrier(
                    [*completed, *(x for s in starting for x in s.inputs), *instruction.inputs]
                )
            )
            for transfer in starting:
                self._deferred.remove(transfer)
                self._emit_instruction(transfer)
            self._emit_unblocked(include_collectives=not self._remaining_matmuls)
        self._emit_instruction(instruction)

    def _select_collectives(
        self, matmul: Instruction, completed: list[Buffer]
    ) -> list[Instruction]:
        """Returns the collectives that keep the links busy during `matmul`, by deadline.

        The others wait for a later barrier, since only barriers order collectives.
        """
        ready = [s for s in self._deferred if is_collective(s) and not self._is_blocked(s)]
        if sum(map(_get_freed_bytes, ready)) <= self._available_bytes:
            ready.sort(key=lambda transfer: self._deadlines.get(transfer.outputs[0], math.inf))
        in_flight, link_free = self._streams.in_flight, self._streams.link_free.copy()
        now = max([self._streams.clock, *(in_flight.get(x, 0) for x in completed)])
        horizon, selected = now + self._get_cost(matmul).seconds * (1 + START_MARGIN), []
        matmul_end = now + self._get_cost(matmul).seconds
        awaited_levels: set[int] = set()  # Those that carry an operand of the next matmul.
        for transfer in ready:
            _, seconds, levels = self._get_cost(transfer)
            start = max(now, *(link_free[level] for level in levels))
            deadline = self._deadlines.get(transfer.outputs[0], math.inf)
            is_awaited = deadline <= self._next_matmul_index.get(matmul, -1)
            # Collectives after one barrier complete in any order, so each delays all the others.
            if not is_awaited and not awaited_levels.isdisjoint(levels):
                idle, stall = max(matmul_end - start, 0), start + seconds - max(matmul_end, start)
                if stall > 0 and idle <= _MAX_IDLE_PER_STALL * stall:
                    continue
            # With few critical collectives to delay, queueing a second one absorbs a late start.
            slack = 0 if len(self._critical) > _FEW_CRITICAL_COLLECTIVES else seconds
            if (
                start - slack <= horizon
                and len(selected) + len(self._active_collectives) < MAX_IN_FLIGHT
            ):
                selected.append(transfer)
                awaited_levels.update(levels if is_awaited else ())
                # A critical collective shares its links with no other at this barrier.
                is_critical = transfer in self._critical
                for level in levels:
                    link_free[level] = math.inf if is_critical else start + seconds
        return selected

    def _retire_collectives(self, retire_all: bool) -> list[Buffer]:
        """Returns the results of the collectives that are complete, or must be to free memory."""
        in_flight, clock = self._streams.in_flight, self._streams.clock
        active = [
            transfer for transfer in self._active_collectives if transfer.outputs[0] in in_flight
        ]
        waiting = (instruction for instruction in self._deferred if is_collective(instruction))
        pending_bytes, count = sum(map(_get_freed_bytes, (*active, *waiting))), len(active)
        completed, self._active_collectives = [], []
        for transfer in active:
            end_time = (
                in_flight[transfer.outputs[0]]
                + START_MARGIN * self._get_cost(transfer).link_seconds
            )
            must_complete = (
                _get_freed_bytes(transfer) and pending_bytes > self._available_bytes
            ) or count > MAX_IN_FLIGHT // 2
            if retire_all or end_time <= clock or must_complete:
                completed += transfer.outputs
                pending_bytes, count = pending_bytes - _get_freed_bytes(transfer), count - 1
            else:
                self._active_collectives.append(transfer)
        return completed


def _get_freed_bytes(transfer: Instruction) -> int:
    """Returns the input bytes that completion frees, or 0 if the output is larger (a gather)."""
    before, after = (sum(x.nbytes for x in side) for side in (transfer.inputs, transfer.outputs))
    return before if before >= after else 0


def _compute_deadlines(instructions: Sequence[Instruction]) -> dict[Buffer, int]:
    """Maps each buffer to the index of the first matmul, loop or branch that depends on it."""
    deadlines: dict[Buffer, int] = {}
    for i in reversed(range(len(instructions))):
        instruction = instructions[i]
        if is_matmul(instruction) or is_loop_or_branch(instruction):
            deadlines.update(dict.fromkeys(instruction.inputs, i))
        elif output_deadlines := [deadlines[y] for y in instruction.outputs if y in deadlines]:
            for buffer in instruction.inputs:
                deadlines[buffer] = min(deadlines.get(buffer, len(instructions)), *output_deadlines)
    return deadlines


def _find_critical_collectives(
    instructions: Sequence[Instruction], deadlines: Mapping[Buffer, int]
) -> set[Instruction]:
    """Returns the collectives on a dependency path from one matmul to a later one."""
    result: set[Instruction] = set()
    dependent: set[Buffer] = set()  # The buffers that depend on the latest matmul.
    for instruction in instructions:
        if is_matmul(instruction):
            dependent = set(instruction.outputs)
        elif not dependent.isdisjoint(instruction.inputs):
            if is_collective(instruction) and instruction.outputs[0] in deadlines:
                result.add(instruction)
            dependent.update(instruction.outputs)
    return result
