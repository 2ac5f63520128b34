"""The result of a simulation: the events of one device's step."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from .program import Buffer

COMPUTE = "compute"
ACTIVATIONS, GATHERED, SCRATCH, ARGUMENTS = "activations", "gathered copies", "scratch", "arguments"


class Event(NamedTuple):
    """`bytes` is what a collective sends over the stream's links, and 0 for a kernel."""

    name: str
    stream: str
    start: float
    seconds: float
    bytes: float
    source: object


@dataclass(eq=False, repr=False)
class Timeline:
    """`streams` has the compute stream, and then one per link level, outermost first.

    For a pipeline, `stages` has one timeline per stage, whose events are entire tasks and sends.
    """

    streams: list[str]
    events: list[Event]  # Sorted by start time.
    step_seconds: float
    comm_seconds: float  # A collective counts once, even if it occupies several levels.
    memory: list[tuple[float, int]]  # (time, live bytes from that time on)
    peak_bytes: int
    peak_buffers: list[Buffer]
    memory_by_kind: dict[str, int]  # At the peak, largest first. Adds up to `peak_bytes`.
    bubble_seconds: float = 0  # Spent waiting for other stages.
    stages: list["Timeline"] = field(default_factory=list)

    @cached_property
    def busy_seconds(self) -> dict[str, float]:
        busy = dict.fromkeys(self.streams, 0.0)
        for event in self.events:
            busy[event.stream] += event.seconds
        return busy

    @property
    def compute_seconds(self) -> float:
        return self.busy_seconds[COMPUTE]

    @property
    def exposed_comm_seconds(self) -> float:
        """The time for which the compute stream is idle, waiting for collectives."""
        return min(
            max(self.step_seconds - self.compute_seconds - self.bubble_seconds, 0),
            self.comm_seconds,
        )


def to_chrome_trace(timeline: Timeline) -> dict[str, Any]:
    """Returns `timeline` in the Trace Event Format, which Perfetto opens when saved as JSON."""
    processes = {"busiest stage's device" if timeline.stages else "device": timeline}
    processes |= {f"stage {index}": stage for index, stage in enumerate(timeline.stages)}
    records = [
        {"pid": pid, **record}
        for pid, (name, process_timeline) in enumerate(processes.items(), 1)
        for record in _build_trace_records(name, process_timeline, not process_timeline.stages)
    ]
    return {"displayTimeUnit": "ms", "traceEvents": records}


def _build_trace_records(
    process: str, timeline: Timeline, has_memory: bool
) -> list[dict[str, Any]]:
    threads = {stream: index for index, stream in enumerate(timeline.streams, 1)}

    def to_nanoseconds(seconds: float) -> int:
        """Perfetto's unit. Rounding both endpoints keeps adjacent events from overlapping."""
        return round(seconds * 1e9)

    records: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "args": {"name": process}}]
    records += [
        {"ph": "M", "name": "thread_name", "tid": index, "args": {"name": stream}}
        for stream, index in threads.items()
    ]
    records += [
        {
            "ph": "X",
            "name": name,
            "tid": threads[stream],
            "ts": to_nanoseconds(start) / 1e3,
            "dur": (to_nanoseconds(start + seconds) - to_nanoseconds(start)) / 1e3,
            "args": {"bytes": nbytes, "source": str(source)},
        }
        for name, stream, start, seconds, nbytes, source in timeline.events
        if seconds  # Fused ops have zero duration, and Perfetto would stack them.
    ]
    records += [
        {"ph": "C", "name": "memory", "ts": to_nanoseconds(time) / 1e3, "args": {"bytes": nbytes}}
        for time, nbytes in timeline.memory * has_memory
    ]
    return records
