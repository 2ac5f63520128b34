"""Simulates a schedule in its given order, on one compute stream and one stream per link level."""

from collections import defaultdict

from ..graph import Value
from .program import (
    Buffer,
    Instruction,
    Kernel,
    NestedInstruction,
    OptimizationBarrier,
    Program,
    Schedule,
    Transfer,
)

# At most this many collectives start at one optimization barrier.
_REORDER_WINDOW = 16
# XLA starts a collective by its own estimates, and may be late. In programs compiled for H100s,
# that left busy links idle for about this fraction of each collective's time.
_LINK_IDLE_FRACTION = 0.06


def get_link_busy_seconds(collective_seconds: float, overlap: bool) -> float:
    """Returns the time from a collective's start until its links can start the next one."""
    return collective_seconds * (1 + _LINK_IDLE_FRACTION * overlap)


class StreamSimulator:
    """The clock of a device that issues instructions in order.

    A kernel waits for its inputs. A collective waits for the links, occupies every level that it
    crosses, and with `overlap` leaves the compute stream free. XLA may start the collectives
    between two barriers in any order, so those that share a level complete with the last one.
    """

    def __init__(self, schedule: Schedule, overlap: bool) -> None:
        self._get_cost, self._overlap = schedule.get_cost, overlap
        self.clock = 0.0
        self.link_free = [0.0] * len(schedule.network.cluster.levels)
        self.in_flight: dict[Buffer, float] = {}  # Arrival times.
        self._unordered: list[tuple[tuple[int, ...], list[Buffer]]] = []
        self.exposed_seconds: dict[Value, float] = defaultdict(float)

    def wait_for_buffers(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            if (arrival := self.in_flight.pop(buffer, 0)) > self.clock:
                self.exposed_seconds[buffer.value] += arrival - self.clock
                self.clock = arrival

    def issue_instruction(self, instruction: Instruction) -> tuple[float, float]:
        """Returns the start times of the instruction's computation and of its communication."""
        if self.in_flight:
            self.wait_for_buffers(instruction.inputs)
        start, (seconds, link_seconds, levels) = self.clock, self._get_cost(instruction)
        self.clock += seconds
        if not levels:
            if self._unordered and isinstance(instruction, OptimizationBarrier):
                self._unordered = []
            return start, start
        is_overlapped = (
            self._overlap and isinstance(instruction, Kernel) and instruction.hides_exchanges
        )
        send_time = max(
            start if is_overlapped else self.clock, *(self.link_free[i] for i in levels)
        )
        for level in levels:
            self.link_free[level] = send_time + get_link_busy_seconds(link_seconds, self._overlap)
        if isinstance(instruction, Transfer):
            self.in_flight.update(dict.fromkeys(instruction.outputs, send_time + link_seconds))
            self._unordered = [
                x for x in self._unordered[-_REORDER_WINDOW:] if x[1][0] in self.in_flight
            ]
            for other_levels, buffers in self._unordered:
                if not set(levels).isdisjoint(other_levels):
                    self.in_flight.update(dict.fromkeys(buffers, send_time + link_seconds))
            self._unordered.append((levels, instruction.outputs))
            if not self._overlap:
                self.wait_for_buffers(instruction.outputs)
        else:
            self.clock = max(self.clock, send_time + link_seconds)
        return start, send_time


class IterationTimeline:
    """One run of `program`, from time 0. All iterations of a loop are identical.

    `starts` has each instruction's computation and communication start times. `exposed_seconds`
    has the time spent waiting for the transfers of each value.
    """

    def __init__(self, schedule: Schedule, program: Program, overlap: bool) -> None:
        self.program, streams = program, StreamSimulator(schedule, overlap)
        self.starts: list[tuple[float, float]] = []
        self.inner: dict[int, list[IterationTimeline]] = {}
        for i, instruction in enumerate(program.instructions):
            if isinstance(instruction, NestedInstruction) and instruction.programs:
                streams.wait_for_buffers([*streams.in_flight])
                self.inner[i] = [
                    IterationTimeline(schedule, inner, overlap) for inner in instruction.programs
                ]
            self.starts.append(streams.issue_instruction(instruction))
            for iteration in self.inner.get(i, ()):
                streams.clock += iteration.seconds * iteration.program.iteration_count
                for value, seconds in iteration.exposed_seconds.items():
                    streams.exposed_seconds[value] += seconds * iteration.program.iteration_count
        streams.wait_for_buffers([*streams.in_flight])
        self.seconds, self.exposed_seconds = streams.clock, streams.exposed_seconds
