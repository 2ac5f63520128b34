"""A reduced problem as one integer program, which can close the gap of a small problem."""

import numpy as np

from .graph import ArcGraph, compute_offsets, concatenate_ranges
from .linear import LinearProgram, load_program
from .memory import ActiveConstraints, compute_memory_costs
from .worker import Worker


def solve_ilp(worker: Worker, seconds: float, max_nodes: int) -> None:
    """Submit HiGHS's solution and bound. Only the active times are constrained, so an overflow
    at another time activates that time and triggers another run."""
    state, graph = worker.state, worker.graph
    while not state.is_finished and seconds > 0:
        constraints, best = worker.constraints, state.best
        program = build_integer_program(graph, constraints)
        # HiGHS's tolerances are absolute, so costs are scaled to an optimum of about 1e6.
        scale = best.cost if best.is_feasible else float(program.costs.max())
        unit = (scale or 1.0) * 1e-6
        upper_bounds = program.upper_bounds * (program.costs <= scale)
        highs = load_program(
            program._replace(costs=program.costs * upper_bounds / unit, upper_bounds=upper_bounds)
        )
        # HiGHS's presolve removes little after ours, and takes seconds and a gigabyte.
        highs.setOptionValue("presolve", "off")
        highs.setOptionValue("mip_rel_gap", state.criteria.gap / 2)
        highs.setOptionValue("mip_feasibility_tolerance", 1e-9)
        highs.setOptionValue("mip_max_nodes", max_nodes)
        highs.setOptionValue("time_limit", min(seconds, state.criteria.get_remaining_seconds()))
        if best.is_feasible:
            start = np.zeros(len(graph.costs))
            start[graph.first_choice[:-1] + best.choices] = 1.0
            highs.setSolution(len(start), np.arange(len(start), dtype=np.int32), start)
        for callback in (highs.cbMipInterrupt, highs.cbSimplexInterrupt):
            callback.subscribe(lambda event: event.interrupt(state.is_finished))
        highs.run()
        seconds -= highs.getRunTime()
        if highs.getModelStatus().name == "kInfeasible" and not state.best.is_feasible:
            state.raise_bound(np.inf)
        solution = highs.getSolution()
        selected = np.flatnonzero(np.array(solution.col_value[: len(graph.costs)]) > 0.5)
        if not solution.value_valid or len(selected) != graph.node_count:
            return
        candidate = worker.submit_choices(selected - graph.first_choice[:-1])
        badly_scaled = candidate.is_feasible and candidate.cost < 1e-3 * scale
        if not badly_scaled:
            bound = highs.getInfo().mip_dual_bound * unit + state.core.constant
            state.raise_bound(min(bound, candidate.cost))
            if worker.constraints is constraints:
                return


def build_integer_program(graph: ArcGraph, constraints: ActiveConstraints) -> LinearProgram:
    """A binary variable per choice, and a variable per allowed pair with marginal constraints."""
    sizes, first, choices = graph.sizes, graph.first_choice, len(graph.costs)
    arcs = np.flatnonzero(graph.arc_sources < graph.neighbour)
    a, b = graph.arc_sources[arcs], graph.neighbour[arcs]
    pairs = sizes[a] * sizes[b]
    entry = concatenate_ranges(graph.table_offset[arcs], pairs)
    allowed = graph.entries[entry] < np.inf
    entry, edge = entry[allowed], np.repeat(np.arange(len(arcs)), pairs)[allowed]
    costs = np.concatenate([graph.costs, graph.entries[entry]])
    pair = np.arange(choices, len(costs))

    blocks = [(np.repeat(np.arange(graph.node_count), sizes), np.arange(choices), np.ones(choices))]
    height = graph.node_count
    for end, choice in zip(
        (a, b), np.divmod(entry - graph.table_offset[arcs][edge], sizes[b][edge])
    ):
        row_offsets, sums = (
            height + compute_offsets(sizes[end]),
            concatenate_ranges(first[end], sizes[end]),
        )
        blocks.append((row_offsets[edge] + choice, pair, np.ones(len(pair))))
        blocks.append((np.arange(height, row_offsets[-1]), sums, -np.ones(len(sums))))
        height = int(row_offsets[-1])

    scales = np.maximum(constraints.capacity, 1.0) * 1e-3
    for time, prices in enumerate(np.eye(len(scales))):
        usage = compute_memory_costs(constraints, first, prices)
        nonzero = np.flatnonzero(usage)
        blocks.append(
            (np.full(len(nonzero), height + time), nonzero, usage[nonzero] / scales[time])
        )

    rows, columns, values = map(np.concatenate, zip(*blocks))
    equal = (np.arange(height) < graph.node_count).astype(np.float64)
    lower = np.concatenate([equal, np.full(len(scales), -np.inf)])
    upper = np.concatenate([equal, constraints.capacity / scales])
    possible = costs < np.inf
    costs = np.where(possible, costs, 0.0)
    return LinearProgram(costs, possible * 1.0, rows, columns, values, lower, upper, choices)
