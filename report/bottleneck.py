"""Breaks down a step's time, and finds the change with the largest potential saving."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..cluster import format_seconds
from ..cost_model import CostModel
from ..ops_info import Fusion
from ..planner.pipelines.plan import PipelinePlan
from ..planner.plan import Plan
from ..schedule.program import Kernel
from ..schedule.simulator import get_link_busy_seconds

_NARROWER_DTYPES = {"float64": "float32", "float32": "bfloat16"}
_NARROWER_DTYPES |= dict.fromkeys(("bfloat16", "float16"), "float8_e4m3fn")
_BETWEEN_STAGES = "the links between stages"
# A smaller fraction of the step time is well within the prediction error.
_MIN_SAVING_FRACTION = 0.02


class _TimeComponent(NamedTuple):
    """A part of the step time, and a `change` that would save at most `saving` seconds of it."""

    name: str
    seconds: float
    change: str = ""
    saving: float = 0


def summarize_bottleneck(plan: Plan) -> dict[str, Any]:
    """The parts sum to the step time. A saving is an upper bound, computed without a new search."""
    seconds: dict[str, float] = defaultdict(float)
    savings: dict[str, float] = defaultdict(float)
    for part in (*_split_kernel_time(plan), *_split_waiting_time(plan)):
        seconds[part.name] += part.seconds
        savings[part.change] += part.saving
    change = max(savings, key=savings.__getitem__)
    is_significant = savings[change] > _MIN_SAVING_FRACTION * plan.step_seconds
    return {
        "seconds": {k: v for k, v in sorted(seconds.items(), key=lambda kv: -kv[1]) if v > 0},
        "change": change if is_significant else None,
        "saves_up_to_seconds": savings[change] if is_significant else 0,
    }


def format_bottleneck_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    bottleneck, step = summary["bottleneck"], summary["step_seconds"]
    fractions = [(name, seconds / step) for name, seconds in bottleneck["seconds"].items()]
    labels = [f"{name} {fraction:.0%}" for name, fraction in fractions[:3] if fraction >= 0.005]
    rows = [("Limited by", ", then ".join(filter(None, [*labels[:1], ", ".join(labels[1:])])))]
    if change := bottleneck["change"]:
        rows.append(
            (
                "Best change",
                f"{change}: up to {format_seconds(bottleneck['saves_up_to_seconds'])} less",
            )
        )
    return rows if labels else []


def _split_kernel_time(plan: Plan) -> Iterator[_TimeComponent]:
    recomputed = {
        kernel for kernel, _ in plan.recomputed_kernels if kernel.node.op.fusion is Fusion.ALONE
    }
    devices, kernel_seconds = plan.matrix.count_devices(plan.matrix.axes), 0
    for kernel, runs in plan.device_schedule.iter_kernels():
        shard_count = kernel.shard.strategy.shard_count
        seconds = kernel.seconds * runs
        kernel_seconds += seconds
        # The time of a matmul if it were sharded across all devices.
        ideal_seconds = seconds * shard_count / devices if kernel.node.op.is_matmul else seconds
        if kernel.node.op.is_fallback:
            change = f"a rule for {kernel.node.op.name}, through shardplan.custom_op"
            yield _TimeComponent("ops with no rule", seconds, change, seconds * (1 - 1 / devices))
        elif kernel in recomputed:
            yield _TimeComponent(
                "recomputation", seconds, "more memory, to reduce recomputation", seconds
            )
        else:
            yield _classify_kernel_time(kernel, ideal_seconds, shard_count, CostModel(plan.cluster))
            redundant_seconds = seconds - ideal_seconds
            change = "a larger batch, so that sharding every matmul is profitable"
            yield _TimeComponent(
                "work that devices repeat", redundant_seconds, change, redundant_seconds
            )
    yield _TimeComponent(
        "memory traffic", plan.compute_seconds - kernel_seconds
    )  # Packing for collectives.


def _classify_kernel_time(
    kernel: Kernel, seconds: float, shard_count: int, cost_model: CostModel
) -> _TimeComponent:
    op = kernel.node.op
    if not op.is_matmul:
        return _TimeComponent("memory traffic", seconds)
    dtype = str(op.inputs[0].dtype)
    narrower = _NARROWER_DTYPES.get(dtype, dtype)
    nbytes = sum(buffer.nbytes for buffer in (*kernel.inputs, *kernel.outputs))
    arithmetic = functools.partial(
        cost_model.estimate_ideal_arithmetic_seconds, op.flops() / shard_count
    )
    if cost_model.estimate_ideal_memory_seconds(nbytes) >= arithmetic(dtype):
        saving = seconds / 2 * (narrower != dtype)
        return _TimeComponent(
            "memory traffic", seconds, f"weights in {_abbreviate_dtype(narrower)}", saving
        )
    saving = seconds * (1 - arithmetic(narrower) / arithmetic(dtype))
    return _TimeComponent("matmuls", seconds, f"matmuls in {_abbreviate_dtype(narrower)}", saving)


def _abbreviate_dtype(dtype: str) -> str:
    return "fp8" if dtype.startswith("float8") else dtype


def _split_waiting_time(plan: Plan) -> Iterator[_TimeComponent]:
    # A collective is charged to the outermost links that it crosses, which are the slowest.
    network, busy, transfer_times = plan.schedule.network, defaultdict(float), defaultdict(float)
    for c in plan.collectives:
        level = min(network.axis_levels[axis] for axis in c.axes)
        links = network.cluster.levels[level].name or f"level {level}"
        busy[links] += c.cost.seconds * c.runs
        transfer_seconds = c.cost.transfer_seconds * c.runs
        transfer_times[links] += get_link_busy_seconds(
            transfer_seconds, plan.cluster.device.overlaps
        )
    waiting = max(plan.step_seconds - plan.compute_seconds, 0)
    if isinstance(plan, PipelinePlan):
        sends = max(plan.comm_seconds - sum(busy.values()), 0)
        if sends < plan.compute_seconds:  # Otherwise stages idle because links are saturated.
            bubble, change = plan.bubble_seconds, "twice the batch, for the same work"
            yield _TimeComponent("the pipeline's bubble", bubble, change, bubble / 2)
            waiting = max(waiting - bubble, 0)
        busy[_BETWEEN_STAGES] = transfer_times[_BETWEEN_STAGES] = sends
    for links, seconds in busy.items():
        link_wait = waiting * seconds / (sum(busy.values()) or 1)
        change = f"twice the bandwidth on {links}"
        yield _TimeComponent(
            f"waiting for {links}", link_wait, change, min(link_wait, transfer_times[links] / 2)
        )
