"""`shardplan solve`."""

import json
import time
from argparse import Namespace

from .._support.files import check_writable, write_atomically
from .._support.interrupts import raise_on_interrupt
from ..planner.solver.iopddl import solve_file
from ..report.terminal import render_key_values
from .result import CommandResult, Progress


@raise_on_interrupt()  # On Ctrl-C, the solver returns its best solution so far.
def execute_command(options: Namespace, progress: Progress) -> CommandResult:
    if options.out:
        check_writable(options.out)
    progress(f"Reading {options.file}")

    def report_progress(cost: float, bound: float) -> None:
        progress(
            f"Cost {cost:,.0f}, gap {_compute_gap(cost, bound):.2%}; Ctrl-C keeps the best so far"
        )

    startup_seconds = time.process_time()  # Python and the imports count towards the limit too.
    solution = solve_file(
        options.file, max(0, options.time_limit - startup_seconds), report_progress
    )
    gap = _compute_gap(solution.cost, solution.lower_bound)
    limit = "" if solution.limit is None else f" of {solution.limit:,}"
    rows = [
        ("Cost", f"{solution.cost:,}"),
        ("Lower bound", f"{solution.lower_bound:,} (gap {gap:.2%})"),
        ("Peak usage", f"{solution.peak:,}{limit}"),
    ]
    if options.out:
        write_atomically(options.out, f"{json.dumps(solution.choices)}\n".encode())
        rows.append(("Saved", f"{len(solution.choices):,} choices in {options.out}"))
    data = {
        "cost": solution.cost,
        "lower_bound": solution.lower_bound,
        "gap": gap,
        "peak": solution.peak,
    }
    return CommandResult(data | {"choices": solution.choices}, render_key_values(rows))


def _compute_gap(cost: float, bound: float) -> float:
    return 1 - bound / cost if 0 < cost < float("inf") else float(cost > 0)
