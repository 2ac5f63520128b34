"""Runs a schedule as one device's program."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ..graph.evaluation import run_control_flow
from ..graph.sources import named_as, restore_source_context
from ..layouts import Array, DisjointGroup, Group, Network
from ..layouts.dtypes import to_term_dtype
from ..layouts.transfers import run_steps
from ..schedule.program import (
    Buffer,
    Kernel,
    NestedInstruction,
    OptimizationBarrier,
    Program,
    Transfer,
)


def run_program(program: Program, network: Network, *arguments: Array) -> list[Array]:
    """Accepts and returns this device's shards. The mesh's axis names must be bound."""
    # The user's promotion checks already ran on the user's code, and do not apply to kernels.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return _run_instructions(program, network, arguments)


def _run_instructions(
    program: Program, network: Network, arguments: Sequence[Array]
) -> list[Array]:
    arrays = dict(zip(program.arguments, arguments, strict=True))
    arrays.update((buffer, buffer.value.constant) for buffer in program.constants)
    for instruction in program.instructions:
        inputs = [arrays[buffer] for buffer in instruction.inputs]
        match instruction:
            case Kernel():
                with restore_source_context(instruction.source):
                    outputs = instruction.shard.run(*inputs)
            case Transfer():
                group = DisjointGroup if instruction.inputs[0].is_disjoint else Group
                with named_as(instruction.source):
                    outputs = run_steps(
                        instruction.steps, inputs, network, instruction.repeat, group
                    )
            case NestedInstruction():
                outputs = _run_control_flow(instruction, network, inputs)
            case OptimizationBarrier():
                arrays.update(zip(instruction.inputs, lax.optimization_barrier(inputs)))
                continue
        for buffer, array in zip(instruction.outputs, outputs, strict=True):
            arrays[buffer] = _cast_to_buffer_type(buffer, array)
    return [arrays[buffer] for buffer in program.results]


def _cast_to_buffer_type(buffer: Buffer, x: Array) -> Array:
    """Narrow floats are float32 while they are partial sums, and are rounded once reduced."""
    tensor = buffer.value.type
    return x if tensor.term_type is tensor else jnp.astype(x, buffer.type.dtype)


def _cast_at_boundary(buffers: Sequence[Buffer], arrays: Sequence[Array]) -> list[Array]:
    """A partial sum crosses a block boundary in its accumulation dtype, even if it is disjoint."""
    return [to_term_dtype(x) if buffer.layout.partial else x for buffer, x in zip(buffers, arrays)]


def _run_control_flow(
    nested: NestedInstruction, network: Network, inputs: list[Array]
) -> Sequence[Array]:
    def run_block(program: Program, *arguments: Array) -> list[Array]:
        return _cast_at_boundary(program.results, run_program(program, network, *arguments))

    blocks = [functools.partial(run_block, program) for program in nested.programs]
    return run_control_flow(nested.control, _cast_at_boundary(nested.inputs, inputs), blocks)
