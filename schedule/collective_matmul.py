"""Fuses an exposed all-gather or reduce-scatter with its matmul, as a ring collective matmul."""

from collections.abc import Mapping
from dataclasses import replace

from ..cluster import Collective
from ..cost_model import CostModel
from ..graph import Value
from ..graph.def_use import DefUseChains
from ..layouts import Group
from ..ops_info.collective_matmul import AllGatherMatmul, CollectiveMatmul, MatmulReduceScatter
from ..ops_info.families.math.matmul import DotGeneral
from .program import (
    Instruction,
    Kernel,
    NestedInstruction,
    OptimizationBarrier,
    Program,
    Schedule,
    Transfer,
)

# A ring's smaller matmuls are less efficient, so it must save this fraction of the exposed time.
_MIN_SAVED_FRACTION = 0.3
# Each ring step is a separate matmul in the compiled program.
_MAX_RING_SIZE = 16


def fuse_collective_matmuls(
    schedule: Schedule, program: Program, exposed_seconds: Mapping[Value, float], runs: float = 1
) -> None:
    """Rewrites `program` in place. `exposed_seconds` comes from simulating `schedule`."""
    runs, instructions = runs * program.iteration_count, program.instructions
    for instruction in instructions:
        for inner in instruction.programs if isinstance(instruction, NestedInstruction) else ():
            fuse_collective_matmuls(schedule, inner, exposed_seconds, runs)
    ops = [
        (
            [] if isinstance(instruction, OptimizationBarrier) else instruction.inputs,
            instruction.outputs,
        )
        for instruction in instructions
    ]
    chains = DefUseChains([*ops, (program.results, [])])
    rewritten: list[Instruction | None] = list(instructions)
    for i, transfer in enumerate(instructions):
        if not isinstance(transfer, Transfer) or len(transfer.steps) > 1:
            continue
        (before,), (after,) = transfer.inputs, transfer.outputs
        is_gather = transfer.kind is Collective.ALL_GATHER
        if is_gather:
            matmul_index = min(chains.uses.get(after, [len(instructions)]))
        elif transfer.kind is Collective.REDUCE_SCATTER and chains.uses[before] == [i]:
            matmul_index = chains.definitions.get(before, len(instructions))
        else:
            continue
        exposed = min(
            exposed_seconds.get(before.value, 0) / runs, schedule.get_cost(transfer).link_seconds
        )
        matmul = rewritten[matmul_index] if matmul_index < len(instructions) and exposed else None
        if isinstance(matmul, Kernel) and (
            ring := _build_ring_kernel(schedule, matmul, transfer, exposed)
        ):
            rewritten[i], rewritten[matmul_index] = None, ring
            removed, replacement = (after, before) if is_gather else (before, after)
            for barrier in (
                instructions[i:matmul_index] if is_gather else instructions[matmul_index:]
            ):
                if isinstance(barrier, OptimizationBarrier) and removed in barrier.inputs:
                    barrier.inputs = [
                        *dict.fromkeys(replacement if x is removed else x for x in barrier.inputs)
                    ]
    program.instructions = [instruction for instruction in rewritten if instruction]


def _estimate_chunked_seconds(
    matmul: Kernel, operand: int, count: int, cost_model: CostModel
) -> float:
    """Returns the arithmetic time of `count` matmuls, each on one slice of input `operand`."""
    op, shard = matmul.node.op, matmul.shard
    sizes: list[float] = [x.size for x in (*shard.inputs, *shard.outputs)]
    sizes[operand], sizes[2] = sizes[operand] / count, sizes[2] / count
    flops = op.flops() / shard.get_group(*op.factors).size / count
    return count * float(cost_model.estimate_arithmetic_seconds(op.count_arithmetic(sizes, flops)))


def _build_ring_kernel(
    schedule: Schedule, matmul: Kernel, transfer: Transfer, exposed: float
) -> Kernel | None:
    op, (step,), (before,), (after,) = (
        matmul.node.op,
        transfer.steps,
        transfer.inputs,
        transfer.outputs,
    )
    ring = Group(schedule.network.matrix, step.axes)
    if not isinstance(op, DotGeneral) or isinstance(matmul.shard, CollectiveMatmul):
        return None
    if matmul.shard.implementation:  # It was selected for the shard's shape, not a chunk's.
        return None
    if op.has_narrow_floats or ring.size > _MAX_RING_SIZE or matmul.inputs[0] is matmul.inputs[1]:
        return None
    dim = next(
        d for d, (old, new) in enumerate(zip(step.before.dims, step.after.dims)) if old != new
    )
    (result,), strategy = op.rule.outputs, matmul.shard.strategy
    is_gather = transfer.kind is Collective.ALL_GATHER
    factor = op.rule.inputs[matmul.inputs.index(after)][dim] if is_gather else result[dim]
    operands = [i for i, dims in enumerate(op.rule.inputs) if factor in dims]
    if len(operands) > 1:  # A batch or contracting dimension.
        return None
    (operand,), shard_class = operands, AllGatherMatmul if is_gather else MatmulReduceScatter
    shard = shard_class(
        op, strategy, ring, operand, op.rule.inputs[operand].index(factor), result.index(factor)
    )
    if is_gather:
        inputs, outputs = (
            [before if x is after else x for x in matmul.inputs],
            [*matmul.outputs, after],
        )
        copied_bytes = 2 * (matmul.outputs[0].nbytes + after.nbytes)
    else:
        inputs, outputs = matmul.inputs, [after]
        copied_bytes = 2 * matmul.inputs[operand].nbytes + 3 * before.nbytes
    cost_model = schedule.cost_model
    chunked_seconds = max(
        matmul.seconds, _estimate_chunked_seconds(matmul, operand, ring.size, cost_model)
    )
    seconds = chunked_seconds + cost_model.estimate_memory_seconds(copied_bytes)
    seconds += cost_model.estimate_launch_seconds(ring.size)
    link_seconds = schedule.get_cost(replace(matmul, shard=shard)).link_seconds
    # One chunk's matmul overlaps no transfer.
    seconds = max(seconds, link_seconds + chunked_seconds / ring.size)
    if seconds - matmul.seconds > exposed * (1 - _MIN_SAVED_FRACTION):
        return None
    scratch = 2 * max(before.nbytes, after.nbytes, matmul.outputs[0].nbytes) / ring.size
    return Kernel(matmul.node, shard, inputs, outputs, seconds, scratch)
