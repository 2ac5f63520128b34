"""Converts a simulated pipeline to the events and the memory curves that reports show."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...passes.pipeline.tasks import Task, TaskKind
from ..events import build_timeline, group_memory_by_kind, summarize_events
from ..memory import PeakMemory
from ..program import Schedule
from ..timeline import COMPUTE, Event, Timeline
from .ordering import Send
from .simulator import PipelineSimulation

SENDS = "sends"
# A stage's kernels are listed up to this many events. Each later task is one event per stream.
_MAX_EVENTS = 60_000


def build_pipeline_timeline(
    simulation: PipelineSimulation, roles: Sequence[str | None]
) -> Timeline:
    """Shows the kernels of the busiest stage, and the memory of the stage with the highest peak."""
    stage_count = simulation.policy.stages
    stages = [_build_stage_timeline(simulation, stage, roles) for stage in range(stage_count)]
    peak_stage, busiest = max(stages, key=lambda stage: stage.peak_bytes), simulation.busiest_stage
    network, tasks = simulation.programs.schedule.network, simulation.programs.list_tasks(busiest)
    inner = {
        task: build_timeline(
            Schedule(network, simulation.programs.by_task[task]),
            simulation.task_iterations[task],
            PeakMemory(0, [], simulation.task_profiles[task]),
            (),
        )
        for task in tasks
    }
    events = [event for event in stages[busiest].events if event.stream == SENDS]
    for start, _, task, microbatch in simulation.executions:
        if isinstance(task, Task) and task in inner:
            task_events = inner[task].events
            if len(events) < _MAX_EVENTS:
                events += [event._replace(start=start + event.start) for event in task_events]
            else:
                events += summarize_events(
                    task_events, str(task.kind), start, 1, _format_label(task, microbatch)
                )
    return replace(
        peak_stage,
        streams=[*inner[tasks[0]].streams, SENDS],
        events=sorted(events, key=lambda event: event.start),
        comm_seconds=simulation.sum_comm_seconds(busiest),
        bubble_seconds=stages[busiest].bubble_seconds,
        stages=stages,
    )


def _build_stage_timeline(
    simulation: PipelineSimulation, stage: int, roles: Sequence[str | None]
) -> Timeline:
    live_bytes, peak = (
        simulation.compute_live_bytes(stage).tolist(),
        simulation.compute_peak_memory(stage),
    )
    changes = zip(simulation.executions, live_bytes, [None, *live_bytes])
    return Timeline(
        streams=[COMPUTE, SENDS],
        events=[*_iter_stage_events(simulation, stage)],
        step_seconds=simulation.seconds,
        comm_seconds=simulation.sum_comm_seconds(stage),
        memory=[
            (execution.start, int(current))
            for execution, current, previous in changes
            if current != previous
        ],
        peak_bytes=peak.nbytes,
        peak_buffers=peak.buffers,
        memory_by_kind=group_memory_by_kind(simulation.programs.schedule.program, roles, peak),
        bubble_seconds=simulation.compute_bubble_seconds(stage),
    )


def _iter_stage_events(simulation: PipelineSimulation, stage: int) -> Iterator[Event]:
    for start, end, work, microbatch in simulation.executions:
        if isinstance(work, Send):
            if work.task.stage == stage:
                label = f"{_format_label(work.task, microbatch)}, to stage {work.stage}"
                yield Event("send", SENDS, start, work.transfer_seconds, work.nbytes, label)
        elif work.stage == stage and end > start:
            yield Event(
                str(work.kind), COMPUTE, start, end - start, 0, _format_label(work, microbatch)
            )


def _format_label(task: Task, microbatch: int) -> str:
    if task.is_repeated:
        return f"microbatch {microbatch} of chunk {task.index}"
    return "the start of the step" if task.kind is TaskKind.BEFORE else "the end of the step"
