"""The geometry of the HTML charts. Their size is independent of the model and the cluster."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..cluster import format_bytes, format_seconds
from ..layouts import DeviceMatrix
from ..schedule.program import Buffer
from ..schedule.timeline import COMPUTE, Timeline

WIDTH = 1000  # Of a chart, in SVG user units. Its height is 1.
_DETAIL_EVENT_COUNT = 240
_DETAIL_POSITION = 0.6  # A fraction of the step time. In training, it is in the backward pass.
_MAX_TILES = 8


class Lane(NamedTuple):
    """`outline` is the SVG path of a stream's utilization; `bars` are (x, width, kind, tooltip)."""

    name: str
    busy: float
    outline: str
    bars: list[tuple[float, float, str, str]]


def _build_outline(heights: np.ndarray) -> str:
    """Returns an SVG path around columns with `heights` from 0 to 1."""
    steps = itertools.groupby(np.round(1 - np.clip(heights, 0, 1), 3).tolist())
    return "M0 1" + "".join(f"V{y:g}h{len(list(run))}" for y, run in steps) + "V1Z"


def select_detail_interval(timeline: Timeline) -> tuple[float, float]:
    """Returns a time interval that is short enough to show every event."""
    starts = [event.start for event in timeline.events]
    middle = bisect.bisect(starts, _DETAIL_POSITION * timeline.step_seconds)
    last = max(middle + _DETAIL_EVENT_COUNT // 2, _DETAIL_EVENT_COUNT)
    first = max(min(last, len(starts)) - _DETAIL_EVENT_COUNT, 0)
    end = starts[last] if last < len(starts) else timeline.step_seconds
    return starts[first] if first else 0, end


def build_lanes(timeline: Timeline) -> Iterator[Lane]:
    """Yields a lane per stream that has events."""
    step, (begin, end) = timeline.step_seconds, select_detail_interval(timeline)
    for stream in (stream for stream, busy in timeline.busy_seconds.items() if busy):
        events = [event for event in timeline.events if event.stream == stream]
        starts, lengths = np.array([(event.start, event.seconds) for event in events]).T
        cumulative = np.cumsum(lengths)
        times, totals = (np.c_[y - lengths, y].ravel() for y in (starts + lengths, cumulative))
        utilization = (
            np.diff(np.interp(np.linspace(0, step, WIDTH + 1), times, totals)) * WIDTH / step
        )
        bars = [
            (
                round((e.start - begin) / (end - begin) * WIDTH, 2),
                round(e.seconds / (end - begin) * WIDTH, 2),
                COMPUTE if stream == COMPUTE else e.name,
                f"{e.name}, {format_seconds(e.seconds)}"
                + (f", {format_bytes(e.bytes)} sent" if e.bytes else "")
                + f", at {e.source}",
            )
            for e in events
            if e.start < end and e.start + e.seconds > begin
        ]
        yield Lane(stream, cumulative[-1] / step, _build_outline(utilization), bars)


def build_task_bars(stage: Timeline) -> dict[str, str]:
    """Returns an SVG path per task kind, covering the columns whose midpoint is in such a task."""
    tasks = [event for event in stage.events if event.stream == COMPUTE]
    starts, paths, column = [task.start for task in tasks], defaultdict(str), 0
    midpoints = (np.arange(WIDTH) + 0.5) / WIDTH * stage.step_seconds
    running = [bisect.bisect(starts, time) - 1 for time in midpoints.tolist()]
    shown = [
        i if i >= 0 and t < starts[i] + tasks[i].seconds else None
        for i, t in zip(running, midpoints)
    ]
    for i, columns in itertools.groupby(shown):
        length = len([*columns])
        if i is not None:
            width = length - 0.5 * (length > 2)  # A gap separates consecutive microbatches.
            paths[tasks[i].name.split()[0]] += f"M{column} 0h{width:g}v1h-{width:g}Z"
        column += length
    return paths


def build_memory_outline(timeline: Timeline, top: float) -> str:
    """Each column shows the peak memory of its time interval."""
    times, live_bytes = np.array(timeline.memory, float).T
    columns = np.minimum(times / (timeline.step_seconds or 1) * WIDTH, WIDTH - 1).astype(int)
    heights = live_bytes[np.maximum(np.searchsorted(columns, np.arange(WIDTH)) - 1, 0)]
    np.maximum.at(heights, columns, live_bytes)
    return _build_outline(heights / top)


def build_tiling(name: str, buffer: Buffer, matrix: DeviceMatrix) -> dict[str, Any]:
    """Returns a tensor's shards along two dimensions, each with the lowest rank that holds it.

    None marks omitted rows or columns.
    """
    tensor, layout = buffer.value.type, buffer.layout
    sorted_dims = sorted(range(tensor.rank), key=lambda d: (not layout.dims[d], -tensor.shape[d]))
    dims = sorted(sorted_dims[:2])

    def list_ranks(dim: int | None) -> list[int | None]:
        group = matrix.list_groups(() if dim is None else layout.dims[dim])[0]
        return [*group] if len(group) <= _MAX_TILES else [*group[: _MAX_TILES - 2], None, group[-1]]

    rows, columns = map(list_ranks, [None, None, *dims][-2:])
    return {
        "name": name,
        "type": str(tensor),
        "layout": layout.to_string(matrix),
        "slice": list(layout.get_shard_type(tensor, matrix).shape),
        "copies": matrix.devices
        // math.prod(layout.get_shard_counts(matrix))
        // matrix.count_devices(layout.partial),
        "tiles": [[None if None in (r, c) else (r or 0) + (c or 0) for c in columns] for r in rows],
    }
