"""Measures the solver.

    python benchmarks/solver.py instances DIR      # IOPDDL files, each in a separate process
    python benchmarks/solver.py baseline           # the planner's problems, against one ILP

If DIR contains a `best-known.json`, costs are also shown relative to its entries.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from shardplan.cluster import load_cluster
from shardplan.errors import NoPlanFitsError
from shardplan.frontends.tracing import trace_function
from shardplan.models.builtin import build_named_model
from shardplan.planner.driver.search import search_plan
from shardplan.planner.sharding import mesh_search
from shardplan.planner.solver import Problem, solve
from shardplan.planner.solver.exact import build_integer_program
from shardplan.planner.solver.iopddl import load_instance
from shardplan.planner.solver.linear import load_program
from shardplan.planner.solver.memory import MemoryModel, compute_peak
from shardplan.planner.solver.presolve import ReducibleProblem

# Few layers, so that the ILP can finish.
MODELS = [
    ("gpt2", {"layers": 4}, "h100:8"),
    ("llama3-8b", {"layers": 2}, "h100:64"),
    ("mixtral-8x7b", {"layers": 2}, "h100:64"),
    ("resnet50", {}, "h100:16"),
    ("dlrm", {}, "h100:16"),
]

SOLVE_SCRIPT = """
import time
started = time.monotonic()
import json, resource, sys
from shardplan.planner.solver.iopddl import solve_file
history = []
result = solve_file(
    sys.argv[1], float(sys.argv[2]) - (time.monotonic() - started),
    lambda cost, bound: history.append((time.monotonic() - started, cost)),
)
resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
resident *= 1 if sys.platform == "darwin" else 1024
json.dump([result.choices, result.lower_bound, history, resident], sys.stdout)
"""


class IlpResult(NamedTuple):
    cost: float
    seconds: float
    finished: bool


def solve_single_ilp(problem: Problem, unit: float, time_limit: float) -> IlpResult:
    """Solves the unreduced problem as one integer program with linearised edges, as Alpa does.

    Costs are passed to HiGHS as multiples of `unit`. Only the HiGHS run is timed.
    """
    reducible = ReducibleProblem(problem)
    core = reducible.build_core()
    limit = np.inf if problem.limit is None else problem.limit
    memory = MemoryModel(reducible.remap_live_ranges(problem.live_ranges), core, limit)
    constraints = memory.build_constraints(
        np.arange(len(memory.start_times) if memory.can_overflow else 0)
    )
    program = build_integer_program(core.graph, constraints)
    highs = load_program(program._replace(costs=program.costs / unit))
    highs.setOptionValue("time_limit", time_limit)
    started = time.perf_counter()
    highs.run()
    seconds = time.perf_counter() - started
    cost = highs.getInfo().objective_function_value * unit
    return IlpResult(cost, seconds, highs.getModelStatus().name in ("kOptimal", "kInfeasible"))


def collect_planner_problems() -> dict[str, Problem]:
    """Returns each model's first solver problem without a memory limit, and its first with one.

    The limit is 95% of the peak memory of the unconstrained plan.
    """
    problems = {}
    for name, options, preset in MODELS:
        model, cluster = build_named_model(name, **options), load_cluster(preset)
        traced = trace_function(model.function, model.function.split_call(model.args, {})[0])
        limit = 0.95 * search_plan(traced, cluster, 1e18).peak_bytes
        spy = mock.patch.object(mesh_search, "solve", wraps=solve)
        with spy as calls, contextlib.suppress(NoPlanFitsError):
            search_plan(traced, cluster, limit)
        for call in calls.call_args_list:
            problem = call.args[0]
            problems.setdefault(name + ", limited" * (problem.limit is not None), problem)
    return problems


def compare_with_ilp(problems: dict[str, Problem], time_limit: float) -> None:
    print("| Problem | Nodes | Solver, s | Gap | ILP, s | Speed-up | Cost / ILP |\n|-|-|-|-|-|-|-|")
    for name, problem in problems.items():
        solve(problem)  # loads the kernels
        started = time.perf_counter()
        result = solve(problem)
        seconds = time.perf_counter() - started
        ilp = solve_single_ilp(problem, 1e-6 * result.cost, time_limit)
        prefix = "" if ilp.finished else "> "
        ratio = f"{result.cost / ilp.cost:.4f}" if ilp.finished else "unfinished"
        ratio = "infeasible" if ilp.finished and ilp.cost == np.inf else ratio
        gap = f"{1 - result.lower_bound / result.cost:.2%}" if result.fits else "no fit"
        print(
            f"| {name} | {len(problem.costs):,} | {seconds:.3f} | {gap} | "
            f"{prefix}{ilp.seconds:.2f} | {prefix}{ilp.seconds / seconds:.0f}x | {ratio} |",
            flush=True,
        )


def run_instances(directory: Path, time_limit: float) -> None:
    table = directory / "best-known.json"
    best_known = json.loads(table.read_text()) if table.exists() else {}
    print("| Instance | Cost | Cost / best | Gap | Within 1% at, s | Process, s | Memory, MB |")
    print("|-|-|-|-|-|-|-|")
    ratios = []
    for path in sorted({*directory.glob("*.json"), *directory.glob("*.json.gz")} - {table}):
        name = path.name.split(".")[0].split("-")[-1]
        started = time.perf_counter()
        command = [sys.executable, "-c", SOLVE_SCRIPT, str(path), str(time_limit)]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        seconds = time.perf_counter() - started
        choices, bound, history, resident = json.loads(output)
        instance = load_instance(path)
        cost, peak = (
            instance.compute_exact_cost(choices),
            compute_peak(instance.problem.live_ranges, np.array(choices)),
        )
        if instance.limit is not None and peak > instance.limit:
            sys.exit(f"{name}: the solution's peak {peak} exceeds the limit of {instance.limit}")
        best = best_known.get(name, {}).get("best", cost)
        ratios.append(cost / best)
        reached = next(
            (f"{elapsed:.1f}" for elapsed, incumbent in history if incumbent <= 1.01 * best),
            "never",
        )
        print(
            f"| {name} | {cost} | {cost / best:.4f} | {1 - bound / cost:.2%} | {reached} "
            f"| {seconds:.1f} | {resident / 1e6:.0f} |",
            flush=True,
        )
    print(f"\nGeometric mean of cost / best: {statistics.geometric_mean(ratios):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=["instances", "baseline"])
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--time-limit", type=float, default=20.0, help="seconds for each problem")
    args = parser.parse_args()
    if args.benchmark == "baseline":
        compare_with_ilp(collect_planner_problems(), args.time_limit)
    elif args.directory and any(args.directory.glob("*.json*")):
        run_instances(args.directory, args.time_limit)
    else:
        parser.error("specify a directory with .json or .json.gz instances")


if __name__ == "__main__":
    main()
