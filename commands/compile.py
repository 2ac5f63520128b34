"""`shardplan compile`."""

import time
from argparse import Namespace
from dataclasses import replace
from typing import Any

import jax

from .._support.files import check_writable, write_atomically
from ..cluster import format_bytes, format_seconds
from ..errors import NoPlanFitsError
from ..executor.compile_only import compile_only_devices, translate_compile_errors
from ..executor.memory_limit import compute_required_bytes, get_compiled_peak
from ..executor.pipelines.jitted import jit_plan
from ..jax_compat.xla import estimate_cudnn_workspace
from ..planner.driver.memory_fitting import fit_compiled_memory
from ..planner.plan import Plan
from ..report.plan_report import format_summary_rows
from ..report.plan_summary import summarize_plan
from ..report.terminal import render_key_values
from .planning import get_search_options, load_selected_model, plan_model, select_cluster
from .result import CommandResult, Progress


def execute_command(options: Namespace, progress: Progress) -> CommandResult:
    """Plans and compiles as `parallelize` would, searching again while XLA's peak is too high."""
    for path in filter(None, (options.out, options.hlo)):
        check_writable(path)
    cluster = select_cluster(options, will_run=False)
    devices = tuple(compile_only_devices(cluster, options.gpu))
    model = load_selected_model(options)
    signature = model.function.split_call(model.args, {})[0]
    compiled: dict[Plan, Any] = {}
    seconds, error_message = 0, None

    def compile_peak_bytes(plan: Plan) -> int:
        nonlocal seconds
        progress(f"Compiling for {cluster.name}")
        start = time.perf_counter()
        # The model's meshes hold local devices, so drop them. The plan has their layouts.
        untied = plan.traced._replace(graph=replace(plan.graph, meshes=()), typed_shardings=None)
        placed = replace(plan, traced=untied).set_devices(devices)
        with jax.set_mesh(None), translate_compile_errors(cluster):
            jitted = jit_plan(model.function, signature, get_search_options(options), placed)
            compiled[plan] = jitted.compiled
        seconds += time.perf_counter() - start
        return compute_required_bytes(compiled[plan])

    def plan_with_limit(limit: float) -> Plan:
        new_options = Namespace(**{**vars(options), "memory_limit": limit})
        return plan_model(model, cluster, new_options, progress)

    try:
        first = plan_model(model, cluster, options, progress)
        if options.plan:
            compile_peak_bytes(first)
        else:
            fit_compiled_memory(first, compile_peak_bytes, plan_with_limit)
    except NoPlanFitsError as error:
        error_message = str(error)
        if not compiled:
            if error.leanest is None:
                raise
            compile_peak_bytes(error.leanest)
    plan = min(compiled, key=lambda plan: compute_required_bytes(compiled[plan]))
    summary = {**model.get_metadata(), **summarize_plan(plan)}
    result = _summarize_memory(plan, compiled[plan], error_message)
    result |= {"compile_seconds": seconds, "compiles": len(compiled)}
    if options.hlo:
        write_atomically(options.hlo, (compiled[plan].as_text() or "").encode())
    if options.out and result["fits"]:
        plan.save(options.out)
    report = render_key_values(
        [*format_summary_rows(summary), *_format_rows(result, plan.memory_limit)]
    )
    return CommandResult(summary | result, report, 0 if result["fits"] else 1)


def _summarize_memory(
    plan: Plan, compiled: jax.stages.Compiled, error_message: str | None
) -> dict[str, Any]:
    memory: Any = compiled.memory_analysis()
    return {
        "fits": compute_required_bytes(compiled) <= plan.memory_limit and not error_message,
        "peak_bytes": get_compiled_peak(compiled),
        "cudnn_workspace_bytes": estimate_cudnn_workspace(compiled),
        "predicted_peak_bytes": plan.peak_bytes,
        "argument_bytes": memory.argument_size_in_bytes,
        "result_bytes": memory.output_size_in_bytes - memory.alias_size_in_bytes,
        "temporary_bytes": memory.temp_size_in_bytes,
    } | ({"error": error_message} if error_message else {})


def _format_rows(result: dict[str, Any], limit: float) -> list[tuple[str, str]]:
    peak, predicted, arguments, results, temporaries = (
        format_bytes(result[f"{key}_bytes"])
        for key in ("peak", "predicted_peak", "argument", "result", "temporary")
    )
    parts = f"{arguments} of arguments, {results} of new results, {temporaries} of temporaries"
    if workspace_bytes := result["cudnn_workspace_bytes"]:
        parts += f"\nplus an estimated {format_bytes(workspace_bytes)} of cuDNN workspace"
    compiles = f" in {result['compiles']} attempts" * (result["compiles"] > 1)
    outcome = f"{'fits' if result['fits'] else 'DOES NOT FIT'} in {format_bytes(limit)}"
    return [
        (
            "Compiled",
            f"for these GPUs, by XLA; {format_seconds(result['compile_seconds'])}{compiles}",
        ),
        ("XLA's peak", f"{peak} per device, against {predicted} modelled\n{parts}"),
        ("Verdict", "\n".join(filter(None, [outcome, result.get("error")]))),
    ]
