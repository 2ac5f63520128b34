"""`shardplan.simulate`."""

from collections.abc import Sequence

from ..planner.pipelines.plan import PipelinePlan
from ..planner.plan import Plan
from ..schedule.events import build_timeline
from ..schedule.pipeline.events import build_pipeline_timeline
from ..schedule.pipeline.simulator import PipelineSimulation
from ..schedule.simulator import IterationTimeline
from ..schedule.timeline import Timeline


def simulate(plan: Plan, roles: Sequence[str | None] = (), overlap: bool = True) -> Timeline:
    """Simulates one device's step, event by event.

    Args:
        plan: The plan to simulate.
        roles: The role of each flat argument, such as "weights".
        overlap: If False, every collective blocks, which shows how much time overlap saves.

    Returns:
        The timeline. With `overlap`, its step time and peak memory equal the plan's. For a
        pipeline, its `stages` has the timeline of every stage.

    >>> import jax, shardplan
    >>> x = jax.ShapeDtypeStruct((8192, 8192), "float32")
    >>> plan = shardplan.plan(lambda x, w: x @ w, x, x, cluster="h100:8")
    >>> simulate(plan).step_seconds == plan.step_seconds
    True
    """
    iteration = (
        plan.iteration
        if overlap
        else IterationTimeline(plan.schedule, plan.schedule.program, overlap=False)
    )
    if isinstance(plan, PipelinePlan):
        planned = plan.simulation
        simulation = (
            planned
            if overlap
            else PipelineSimulation(planned.programs, iteration, planned.profile, planned.policy)
        )
        return build_pipeline_timeline(simulation, roles)
    return build_timeline(plan.schedule, iteration, plan.peak, roles)
