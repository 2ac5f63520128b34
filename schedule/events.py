"""Converts a simulated schedule to the events and the memory curve that reports show."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ..cluster import Collective
from .memory import MemoryProfile, PeakMemory
from .program import Instruction, Kernel, NestedInstruction, Program, Schedule, Transfer
from .simulator import IterationTimeline
from .timeline import ACTIVATIONS, ARGUMENTS, COMPUTE, GATHERED, SCRATCH, Event, Timeline

# A loop's iterations are expanded up to this many events. The rest become one event per stream.
_MAX_EVENTS_PER_LOOP = 20_000
_MemoryCurve = list[tuple[float, int]]


def build_timeline(
    schedule: Schedule, iteration: IterationTimeline, peak: PeakMemory, roles: Sequence[str | None]
) -> Timeline:
    levels = schedule.network.cluster.levels
    links = [f"{level.name or 'links'} (level {depth})" for depth, level in enumerate(levels)]
    events, memory = _expand_iteration(schedule, links, iteration, peak.profile)
    return Timeline(
        streams=[COMPUTE, *links],
        events=sorted(events, key=lambda event: event.start),
        step_seconds=iteration.seconds,
        comm_seconds=schedule.sum_comm_seconds(),
        memory=memory,
        peak_bytes=peak.nbytes,
        peak_buffers=peak.buffers,
        memory_by_kind=group_memory_by_kind(schedule.program, roles, peak),
    )


def _expand_iteration(
    schedule: Schedule, links: list[str], iteration: IterationTimeline, profile: MemoryProfile
) -> tuple[list[Event], _MemoryCurve]:
    events: list[Event] = []
    memory: _MemoryCurve = []

    def record_memory(time: float, nbytes: float) -> None:
        if not memory or memory[-1][1] != int(nbytes):
            memory.append((time, int(nbytes)))

    for i, (instruction, (start, send_time)) in enumerate(
        zip(iteration.program.instructions, iteration.starts)
    ):
        if i not in iteration.inner:
            record_memory(start, profile.live_bytes[i])
            events += _iter_instruction_events(schedule, links, instruction, start, send_time)
            continue
        assert isinstance(instruction, NestedInstruction)
        outer_bytes = profile.live_bytes[i] - max(inner.peak_bytes for inner in profile.inner[i])
        for inner, inner_profile in zip(iteration.inner[i], profile.inner[i]):
            body_events, curve = _expand_iteration(schedule, links, inner, inner_profile)
            expanded_count = min(
                int(inner.program.iteration_count),
                max(_MAX_EVENTS_PER_LOOP // len([*body_events, *curve]), 1),
            )
            for _ in range(expanded_count):
                events += [event._replace(start=start + event.start) for event in body_events]
                for time, nbytes in curve:
                    record_memory(start + time, outer_bytes + nbytes)
                start += inner.seconds
            if remaining_count := inner.program.iteration_count - expanded_count:
                name = f"{instruction.control.kind.name.lower()} x {remaining_count:g}"
                events += summarize_events(
                    body_events, name, start, remaining_count, instruction.source
                )
                record_memory(start, outer_bytes + inner_profile.peak_bytes)
                start += inner.seconds * remaining_count
    record_memory(iteration.seconds, profile.live_bytes[-1])
    return events, memory


def _iter_instruction_events(
    schedule: Schedule, links: list[str], instruction: Instruction, start: float, send_time: float
) -> Iterable[Event]:
    network, cost = schedule.network, schedule.get_cost(instruction)
    if cost.seconds:
        name = instruction.node.op.name if isinstance(instruction, Kernel) else "pack"
        yield Event(name, COMPUTE, start, cost.seconds, 0, instruction.source)
    for kind, axes, nbytes in schedule.list_exchanges(instruction) if cost.levels else ():
        seconds = network.estimate_collective(kind, nbytes, axes).seconds
        costs = schedule.cost_model.estimate_level_costs(
            kind, nbytes, network.count_level_members(axes)
        )
        for depth, part in costs.items():
            yield Event(
                str(kind), links[depth], send_time, seconds, part.wire_bytes, instruction.source
            )
        send_time += seconds


def summarize_events(
    events: list[Event], name: str, start: float, iteration_count: float, source: object
) -> Iterable[Event]:
    by_stream = defaultdict(list)
    for event in events:
        by_stream[event.stream].append(event)
    for stream, stream_events in by_stream.items():
        seconds, nbytes = sum(e.seconds for e in stream_events), sum(e.bytes for e in stream_events)
        yield Event(
            name, stream, start, seconds * iteration_count, nbytes * iteration_count, source
        )


def group_memory_by_kind(
    program: Program, roles: Sequence[str | None], peak: PeakMemory
) -> dict[str, int]:
    """Gradients count as activations, and bytes that belong to no buffer count as scratch."""
    kinds = {
        buffer: GATHERED
        for instruction, _ in program.walk_instructions()
        if isinstance(instruction, Transfer) and instruction.kind is Collective.ALL_GATHER
        for buffer in instruction.outputs
    }
    kinds.update(dict.fromkeys(program.arguments, ARGUMENTS))
    kinds.update((buffer, str(role)) for buffer, role in zip(program.arguments, roles) if role)
    nbytes = Counter({SCRATCH: peak.nbytes - sum(buffer.nbytes for buffer in peak.buffers)})
    for buffer in peak.buffers:
        nbytes[kinds.get(buffer, ACTIVATIONS)] += buffer.nbytes
    return dict((+nbytes).most_common())
