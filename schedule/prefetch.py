"""Moves collectives ahead of the kernels that need them."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from ..layouts import LocalStepKind
from ..ops_info import Fusion
from .program import (
    Buffer,
    Instruction,
    InstructionCost,
    Kernel,
    Transfer,
    is_loop_or_branch,
    is_remat_barrier,
)

# A collective starts early by this fraction of its duration, since real link speeds vary.
START_MARGIN = 0.5


def compute_prefetch_order(
    instructions: Sequence[Instruction],
    get_cost: Callable[[Instruction], InstructionCost],
    available_bytes: np.ndarray,
) -> list[int]:
    """Returns an order of `instructions` that starts each collective as late as still hides it.

    Prefetched results use at most `available_bytes[i]` at index i, and are subtracted from it.
    """
    issue_indices = list(
        range(len(instructions))
    )  # The index before which each instruction is issued.
    producer_indices: dict[Buffer, int] = {}
    latest_starts, last_loop = _compute_latest_starts(list(map(get_cost, instructions))), -1
    for i, instruction in enumerate(instructions):
        if is_loop_or_branch(instruction):
            last_loop = i
        elif i in latest_starts and isinstance(instruction, Transfer):
            movable, sources = _find_movable_producers(instruction, instructions, producer_indices)
            lower_bounds = [
                issue_indices[source] + (issue_indices[source] == source) for source in sources
            ]
            issue_index = max([latest_starts[i], last_loop + 1, *lower_bounds])
            nbytes = sum(buffer.nbytes for buffer in instruction.outputs)
            if (exhausted := np.flatnonzero(available_bytes[issue_index:i] < nbytes)).size:
                issue_index += int(exhausted[-1]) + 1
            while (
                issue_index in movable and issue_indices[issue_index] == issue_index
            ):  # It must follow its feeders.
                issue_index += 1
            available_bytes[issue_index:i] -= nbytes
            for moved in (*movable, i):
                issue_indices[moved] = min(issue_indices[moved], issue_index)
        for buffer in instruction.outputs:
            producer_indices[buffer] = i
    return sorted(range(len(instructions)), key=lambda i: (issue_indices[i], issue_indices[i] == i))


def _compute_latest_starts(costs: Sequence[InstructionCost]) -> dict[int, int]:
    """Iterates in reverse, so that collectives on the same links queue in order of first use."""
    clock = [0, *itertools.accumulate(cost.seconds for cost in costs)]
    link_deadlines: dict[int, float] = defaultdict(lambda: clock[-1])
    starts = {}
    for i in reversed(range(len(costs))):
        _, seconds, levels = costs[i]
        if levels:
            time = (
                min(clock[i] - START_MARGIN * seconds, *(link_deadlines[level] for level in levels))
                - seconds
            )
            link_deadlines.update(dict.fromkeys(levels, time))
            starts[i] = max(bisect.bisect_right(clock, time, hi=i) - 1, 0)
    return starts


def _find_movable_producers(
    transfer: Transfer, instructions: Sequence[Instruction], producer_indices: dict[Buffer, int]
) -> tuple[list[int], list[int]]:
    """Returns the casts, views and slices that move with `transfer`, and their producers."""
    movable, sources = [], []
    for buffer in transfer.inputs:
        while buffer in producer_indices:
            instruction = instructions[producer_indices[buffer]]
            operands = [x for x in instruction.inputs if x.value.producer]
            if isinstance(instruction, Kernel):
                op = instruction.node.op
                is_movable = (
                    op.fusion in (Fusion.VIEW, Fusion.LOOP) and not instruction.shard.communicates
                )
            else:
                is_movable = is_remat_barrier(instruction) or (
                    isinstance(instruction, Transfer)
                    and isinstance(instruction.kind, LocalStepKind)
                )
            if not is_movable or len(operands) != 1:
                sources.append(producer_indices[buffer])
                break
            movable.append(producer_indices[buffer])
            (buffer,) = operands
    return movable, sources
