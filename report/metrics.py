"""A plan's simulated metrics, as JSON data."""

from collections import Counter
from typing import Any, NamedTuple

from ..cost_model import CostModel
from ..executor.simulation import simulate
from ..frontends.roles import Roles, assign_leaf_roles
from ..models.model import Model
from ..planner.plan import Plan
from ..schedule.timeline import Timeline


class Workload(NamedTuple):
    """Model properties that the graph lacks. Counts are per step, over all devices."""

    roles: Roles = None
    flops: float | None = None
    tokens: int | None = None
    unit: str = "tokens"

    @classmethod
    def from_model(cls, model: Model) -> "Workload":
        return cls(model.roles, model.model_flops, model.tokens, model.unit)


def simulate_workload(plan: Plan, workload: Workload) -> Timeline:
    return simulate(plan, assign_leaf_roles(plan.traced, workload.roles))


def compute_metrics(plan: Plan, timeline: Timeline, workload: Workload) -> dict[str, Any]:
    seconds, tokens = timeline.step_seconds, workload.tokens
    by_kind: Counter[str] = Counter()
    for collective in plan.collectives:
        by_kind[str(collective.kind)] += collective.cost.seconds * collective.runs  # pyright: ignore[reportArgumentType]
    return {
        "devices": plan.cluster.devices,
        "mesh": dict(zip(plan.global_matrix.names, plan.global_matrix.sizes)),
        "fits": plan.fits,
        "step_seconds": seconds,
        "serial_seconds": plan.compute_seconds + plan.comm_seconds,
        "compute_seconds": timeline.compute_seconds,
        "comm_seconds": timeline.comm_seconds,
        "exposed_comm_seconds": timeline.exposed_comm_seconds,
        "bubble_seconds": timeline.bubble_seconds,
        "comm_seconds_by_kind": dict(by_kind.most_common()),
        "mfu": _compute_ideal_seconds(plan, workload) / seconds if seconds else 0,
        "tokens_per_second": tokens / seconds if tokens and seconds else None,
        "unit": workload.unit,
        "peak_bytes": timeline.peak_bytes,
        "memory_by_kind": timeline.memory_by_kind,
    }


def _compute_ideal_seconds(plan: Plan, workload: Workload) -> float:
    """Returns the step time at the peak FLOP rate of the dtype with the most matmul FLOPs."""
    flops: Counter[Any] = Counter()
    for kernel, runs in plan.schedule.iter_kernels():
        if (op := kernel.node.op).is_matmul:
            flops[op.inputs[0].dtype] += op.flops() * runs  # pyright: ignore[reportArgumentType]
    dtype = max(flops, key=flops.__getitem__, default=None)
    device_flops = (workload.flops or flops.total()) / plan.cluster.devices
    return CostModel(plan.cluster).estimate_ideal_arithmetic_seconds(device_flops, dtype)
