"""`shardplan run`."""

from argparse import Namespace
from typing import Any

import jax

from .._support.files import check_writable
from ..cluster import format_seconds
from ..errors import ShardplanError
from ..executor.autodiff.gradients import get_loss_divisor, is_differentiable
from ..executor.emulation import EmulatedFunction
from ..executor.measure.timing import time_pipeline, time_step
from ..executor.measure.verify import Comparison, GradientRequest, compare_with_one_device
from ..executor.sharded import ShardedFunction
from ..frontends.roles import Role
from ..frontends.signature import Signature
from ..models.model import Model
from ..planner.pipelines.plan import PipelinePlan
from ..planner.plan import Plan
from ..report.plan_report import count_collectives, format_summary_rows
from ..report.plan_summary import summarize_plan
from ..report.terminal import render_key_values
from .archives import list_array_names, read_arrays, write_arrays
from .host_limits import check_host_memory, check_runs_on_cpu
from .planning import load_selected_model, plan_model, require_single_stage, select_cluster
from .result import CommandResult, Progress


def execute_command(options: Namespace, progress: Progress) -> CommandResult:
    if options.outputs:
        check_writable(options.outputs)
    cluster = select_cluster(options, will_run=True)
    model = load_selected_model(options)
    check_host_memory(model)
    signature, shapes = model.function.split_call(model.args, {})
    names = list_array_names(
        dict(zip(map(model.function.get_argument_name, signature.keys), shapes))
    )
    file_arrays = read_arrays(options.inputs, names, signature.leaves) if options.inputs else {}
    gradient_leaves = _select_gradient_leaves(model, signature) if options.grad else []

    device = jax.devices()[0]
    runner, emulated = select_runner(options, cluster.devices)
    uses_one_device = runner is EmulatedFunction
    if uses_one_device or gradient_leaves:
        cause = (
            "--grad differentiates"
            if gradient_leaves
            else "a mesh that is emulated on one device runs"
        )
        options = require_single_stage(options, f"{cause} one program")
    plan = plan_model(model, cluster, options, progress)
    check_runs_on_cpu(model, plan)
    location = "one device" if uses_one_device else "this machine"
    devices = f"{cluster.devices} x {device.device_kind}" + f", emulated on {location}" * emulated
    progress(f"Running on {devices}, and on one device")
    default_leaves = jax.tree.leaves(model.function.split_call(model.make_args(), {})[1])
    leaves = [file_arrays.get(i, x) for i, x in enumerate(default_leaves)]
    gradients = (
        GradientRequest(_find_first_float_result(plan), {names[i]: i for i in gradient_leaves})
        if gradient_leaves
        else None
    )
    comparison = compare_with_one_device(plan, leaves, options.steps, gradients, runner)
    if comparison.matches and comparison.all_nan:
        raise ShardplanError(
            f"nothing can be compared: {_format_names(comparison.all_nan)} is all NaN on one "
            "device too; give the model real arguments, from its factory or with --inputs"
        )
    tree = plan.traced.result_tree
    result_names = list_array_names({"result": tree.unflatten(range(tree.num_leaves))})

    summary = {**model.get_metadata(), **summarize_plan(plan)}
    seeded = [
        names[i]
        for i, leaf in enumerate(jax.tree.leaves(shapes))
        if i not in file_arrays and isinstance(leaf, jax.ShapeDtypeStruct)
    ]
    rows = [("Ran on", devices)]
    data: dict[str, Any] = summary | {
        "collectives": count_collectives(summary),
        **summarize_comparisons([comparison], emulated),
    }
    if options.inputs:
        seeded_note = f"; seeded values for {_format_names(seeded)}" if seeded else ""
        rows.append(
            ("Inputs", f"{len(file_arrays)} of {len(names)} from {options.inputs}{seeded_note}")
        )
        data["seeded"] = seeded
    if gradients:
        loss, gradient_names = result_names[gradients.output], list(gradients.argnums)
        divisor = get_loss_divisor(
            plan.schedule.program.results[gradients.output].layout, plan.matrix
        )
        rows.append(
            (
                "Gradients",
                f"of sum({loss}), loss divisor {divisor}, for {_format_names(gradient_names)}",
            )
        )
        data["gradients"] = {"of": loss, "for": gradient_names, "loss_divisor": divisor}
    verdict = (
        "matches one device"
        if comparison.matches
        else f"DIFFERS from one device at {comparison.worst_result}"
    )
    steps = f" after {options.steps} steps" if options.steps > 1 else ""
    rows.append(("Result", f"{verdict}{steps} (largest error {comparison.max_error:.1e})"))
    if options.time:
        progress("Timing")
        predicted = plan.step_seconds
        measured = (
            time_pipeline(plan, leaves)
            if isinstance(plan, PipelinePlan)
            else time_step(runner(plan), leaves)
        )
        data |= {"measured_seconds": measured, "predicted_seconds": predicted}
        times = (
            f"{format_seconds(measured)} per step measured, {format_seconds(predicted)} predicted"
        )
        rows.append(("Time", times + " for real devices (these are emulated)" * emulated))
    if options.outputs:
        results, grads = comparison.results if gradients else (comparison.results, {})
        arrays = dict(zip(result_names, jax.tree.leaves(results)))
        arrays |= {f"grad/{name}": gradient for name, gradient in grads.items()}
        write_arrays(options.outputs, arrays)
        rows.append(("Saved", f"{_format_names(list(arrays))} in {options.outputs}"))
    return CommandResult(
        data,
        render_key_values([*format_summary_rows(summary), *rows]),
        0 if comparison.matches else 1,
    )


def select_runner(options: Namespace, device_count: int) -> tuple[type[ShardedFunction], bool]:
    """Returns the class that runs a plan, and whether its devices are emulated."""
    if options.emulate == "vmap" or len(jax.devices()) < device_count:
        return EmulatedFunction, device_count > 1
    return ShardedFunction, device_count > 1 and jax.default_backend() == "cpu"


def summarize_comparisons(comparisons: list[Comparison], is_emulated: bool) -> dict[str, Any]:
    return {
        "emulated": is_emulated,
        "matches": all(x.matches for x in comparisons),
        "max_error": min(max(x.max_error for x in comparisons), 1e308),  # JSON has no infinity.
    }


def _select_gradient_leaves(model: Model, signature: Signature) -> list[int]:
    """Returns the indices of the float weights, or if there are none, of all float arguments."""
    roles = dict(enumerate(model.roles or ()))
    if Role.OPTIMIZER in roles.values():
        raise ShardplanError(
            f"{model.name} is a training step, which already computes gradients; leave out --grad"
        )
    trees = zip(signature.keys, signature.tree.children())
    keys = [key for key, tree in trees for _ in range(tree.num_leaves)]
    floats = [i for i, leaf in enumerate(signature.leaves) if is_differentiable(leaf)]
    if not floats:
        raise ShardplanError(f"--grad needs a float argument, but {model.name} has none")
    weights = [key for key, role in roles.items() if role is Role.WEIGHTS]
    return [i for i in floats if keys[i] in weights] or floats


def _find_first_float_result(plan: Plan) -> int:
    for j, buffer in enumerate(plan.schedule.program.results):
        if is_differentiable(buffer.value.type):
            return j
    raise ShardplanError("--grad needs a float output to differentiate, but the model has none")


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
