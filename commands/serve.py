"""`--mode serve`, for every command: prefill and decode, planned together."""

from argparse import Namespace
from typing import Any

import jax
import numpy as np

from ..cluster import Cluster, resolve_memory_limit
from ..errors import NoPlanFitsError, ShardplanError
from ..executor.compile_only import compile_only_devices, translate_compile_errors
from ..executor.jitted import JittedPlan
from ..executor.measure.verify import compare_with_one_device
from ..executor.memory_limit import compute_required_bytes
from ..models.serving import Server, build_server
from ..planner.joint.api import Call, plan_calls
from ..planner.joint.plan import JointPlan
from ..report.capacity import estimate_largest_batch, estimate_unreplicated_batch
from ..report.metrics import Workload, compute_metrics, simulate_workload
from ..report.serving import render_serving, summarize_serving
from .host_limits import check_host_memory, check_runs_on_cpu
from .planning import check_fp8_support, get_search_options, load_selected_model, select_cluster
from .result import CommandResult, Progress
from .run import select_runner, summarize_comparisons

_SINGLE_STEP_OPTIONS = """plan out code export html trace sweep recipe roles microbatches stages
grad inputs outputs time hlo""".split()
# Search again only if the unreplicated batch size exceeds the first layout's by this factor.
_MIN_BATCH_GAIN = 1.1


def execute_command(options: Namespace, progress: Progress) -> CommandResult:
    for name in (name for name in _SINGLE_STEP_OPTIONS if getattr(options, name, None)):
        raise ShardplanError(
            f"--{name} is for one step, and --mode serve plans two; leave it out, or use "
            "--mode prefill or --mode decode"
        )
    cluster = select_cluster(options, will_run=options.command == "run")
    planner = _ServingPlanner(options, cluster, progress)
    served, joint = planner.plan_requested_batch()
    summary = summarize_serving(served, joint, planner.search_largest_batch(served, joint))
    if options.command == "simulate":
        for name, (model, _) in served.calls.items():
            workload = Workload.from_model(model)
            summary[name] |= compute_metrics(
                joint[name], simulate_workload(joint[name], workload), workload
            )
    elif options.command == "run":
        summary |= _compare_steps(served, joint, options, progress)
    elif options.command == "compile":
        summary |= _compile_steps(served, joint, options, progress)
    summary["search_seconds"] = planner.search_seconds
    status = 0 if summary["fits"] and summary.get("matches", True) else 1
    return CommandResult(summary, render_serving(summary, getattr(options, "all", False)), status)


class _ServingPlanner:
    def __init__(self, options: Namespace, cluster: Cluster, progress: Progress) -> None:
        self._options, self._cluster, self._progress = options, cluster, progress
        self.search_seconds = 0.0

    def _plan_batch(self, batch: int | None) -> tuple[Server, JointPlan, str]:
        """If no plan fits, returns the one with the lowest peak memory, and the error message."""
        options = self._options
        decode = Namespace(**vars(options) | {"mode": "decode", "batch": batch, "prompt": None})
        served = build_server(load_selected_model(decode), options.prompt)
        if options.command == "run" and not self.search_seconds:
            check_host_memory(served.decode)
        check_fp8_support(options, self._cluster)
        limit, error_message = resolve_memory_limit(options.memory_limit, self._cluster), ""
        try:
            joint = plan_calls(_build_calls(served, options), self._cluster, limit, self._progress)
        except NoPlanFitsError as error:
            joint, error_message = error.leanest, str(error)
        self.search_seconds += joint.search_seconds
        return served, joint, error_message

    def plan_requested_batch(self) -> tuple[Server, JointPlan]:
        """Without --batch, reduces the default batch size until it fits."""
        served, joint, error_message = self._plan_batch(self._options.batch)
        if (
            error_message
            and not self._options.batch
            and (max_batch := estimate_largest_batch(served, joint))
        ):
            served, joint, error_message = self._plan_batch(max_batch)
        if error_message:
            max_batch = estimate_largest_batch(served, joint)
            advice = (
                f"A batch of {max_batch} fits."
                if max_batch
                else "Try --weights int8, or a lower --seq."
            )
            raise NoPlanFitsError(f"{error_message}\n{advice}")
        return served, joint

    def search_largest_batch(self, served: Server, joint: JointPlan) -> int:
        """A small batch's layout may trade memory for speed, so a larger batch is planned anew."""
        max_batch, ideal_batch = (
            estimate_largest_batch(served, joint),
            estimate_unreplicated_batch(served, joint),
        )
        if ideal_batch > max_batch * _MIN_BATCH_GAIN:
            self._progress(f"Trying a batch of {ideal_batch}")
            max_batch = max(max_batch, estimate_largest_batch(*self._plan_batch(ideal_batch)[:2]))
        return max_batch


def _build_calls(served: Server, options: Namespace) -> dict[str, Call]:
    return {
        name: Call.from_function(model.function, model.args, count, get_search_options(options))
        for name, (model, count) in served.calls.items()
    }


def _compare_steps(
    served: Server, joint: JointPlan, options: Namespace, progress: Progress
) -> dict[str, Any]:
    """Decode continues from the cache that prefill returns."""
    runner, is_emulated = select_runner(options, joint["decode"].cluster.devices)
    for plan in joint.values():
        check_runs_on_cpu(served.decode, plan)
    progress("Running prefill and decode, and both on one device")
    weights, _, prompt, _ = args = served.prefill.make_args()
    first = compare_with_one_device(joint["prefill"], jax.tree.leaves(args), runner=runner)
    leaves = jax.tree.leaves((weights, first.results[0], np.resize(prompt, (served.batch, 1))))
    rest = compare_with_one_device(joint["decode"], leaves, options.steps, runner=runner)
    return summarize_comparisons([first, rest], is_emulated)


def _compile_steps(
    served: Server, joint: JointPlan, options: Namespace, progress: Progress
) -> dict[str, Any]:
    cluster = joint["decode"].cluster
    joint.set_devices(tuple(compile_only_devices(cluster, options.gpu)))
    peak = 0
    for name, call in _build_calls(served, options).items():
        progress(f"Compiling {name}")
        jitted = JittedPlan(call.function, call.signature, call.options, joint[name])
        with translate_compile_errors(cluster):
            peak = max(peak, compute_required_bytes(jitted.compiled) + joint.get_other_bytes(name))
    fits = peak <= joint.memory_limit
    return {"fits": fits, "peak_bytes": peak, "predicted_peak_bytes": joint.peak_bytes}
