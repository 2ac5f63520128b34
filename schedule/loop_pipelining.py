"""Software pipelining of scans: each iteration prefetches the first gathers of the next one.

The gathered slices join the carry, and those of the first iteration are gathered in a prologue.
The last iteration gathers its own slices again, so that all iterations are identical.
"""

from dataclasses import replace

import numpy as np

from ..graph import ControlFlowKind, Node, Value
from ..layouts import Layout, TensorType
from ..ops_info import Fusion, Shard
from ..ops_info.families.movement.unrolled_scan import build_iteration_slice
from .program import (
    Buffer,
    Instruction,
    Kernel,
    NestedInstruction,
    Program,
    Schedule,
    Transfer,
    is_collective,
)

# A gather is prefetched only if it is exposed for more than this fraction of an iteration.
_MIN_EXPOSED_FRACTION = 0.01
_MIN_ITERATIONS = 4


def pipeline_scans(schedule: Schedule, program: Program) -> None:
    instructions: list[Instruction] = []
    for instruction in program.instructions:
        if isinstance(instruction, NestedInstruction):
            for inner in instruction.programs:
                pipeline_scans(schedule, inner)
            if (
                instruction.control.kind is ControlFlowKind.SCAN
                and instruction.control.params["length"] >= _MIN_ITERATIONS
            ):
                instructions += _ScanPipeliner(schedule, instruction).rewrite_scan(program)
        instructions.append(instruction)
    program.instructions = instructions


class _ScanPipeliner:
    def __init__(self, schedule: Schedule, scan: NestedInstruction) -> None:
        self._schedule, self._scan, (self._body,) = schedule, scan, scan.programs
        self._constant_count, self._carry_count = (
            scan.control.params[k] for k in ("constants", "carried")
        )
        start = self._constant_count + self._carry_count
        self._stacks = dict(zip(self._body.arguments[start:], scan.inputs[start:]))

    def _find_exposed_gathers(self) -> tuple[list[Instruction], list[Buffer]]:
        """Returns the instructions that compute the exposed gathers of slices, and the results."""
        get_cost, ready = (
            self._schedule.get_cost,
            {x for x in self._stacks if not x.value.type.on_host},
        )
        candidates, exposed = [], []
        clock = link_clock = 0.0
        min_seconds = _MIN_EXPOSED_FRACTION * sum(
            get_cost(instruction).seconds for instruction in self._body.instructions
        )
        for instruction in self._body.instructions:
            is_movable = isinstance(instruction, Transfer) or (
                isinstance(instruction, Kernel)
                and instruction.node.op.fusion in (Fusion.VIEW, Fusion.LOOP)
                and not instruction.node.op.has_effects
            )
            if not (is_movable and instruction.inputs and ready.issuperset(instruction.inputs)):
                clock += get_cost(instruction).seconds
                continue
            candidates.append(instruction)
            ready.update(instruction.outputs)
            if is_collective(instruction):
                # The carry is copied once per iteration, so the exposed time must exceed that.
                copy_seconds = self._schedule.cost_model.estimate_memory_seconds(
                    2 * instruction.outputs[0].nbytes
                )
                if link_clock + get_cost(instruction).link_seconds - clock > max(
                    min_seconds, copy_seconds
                ):
                    exposed += instruction.outputs
                else:
                    link_clock += get_cost(instruction).link_seconds
        required, chain = set(exposed), []
        for instruction in reversed(candidates):
            if not required.isdisjoint(instruction.outputs):
                required.update(instruction.inputs)
                chain.append(instruction)
        return chain[::-1], exposed

    def rewrite_scan(self, outer: Program) -> list[Instruction]:
        """Rewrites the scan in place, and returns the instructions that must precede it."""
        scan, body, (chain, exposed) = self._scan, self._body, self._find_exposed_gathers()
        if not exposed:
            return []
        length, is_reversed = (scan.control.params[key] for key in ("length", "reverse"))
        next_indices = np.clip(np.arange(length) + (-1 if is_reversed else 1), 0, length - 1)
        first, indices = (
            _create_constant((length - 1) * is_reversed),
            _create_constant(next_indices),
        )
        index = replace(first)
        outer.constants += [first, indices]
        slices = [x for x in self._stacks if any(x in instruction.inputs for instruction in chain)]
        stacks = [self._stacks[x] for x in slices]
        inner_stacks = [replace(stack) for stack in stacks]
        prologue, initial_carry = self._clone_chain(chain, slices, stacks, first, exposed)
        prefetch, fetched = self._clone_chain(chain, slices, inner_stacks, index, exposed)

        needed, remaining = set(body.results), []
        for instruction in reversed(body.instructions):
            if instruction not in chain or any(
                y in needed and y not in exposed for y in instruction.outputs
            ):
                needed.update(instruction.inputs)
                remaining.append(instruction)
        body.instructions = [*prefetch, *reversed(remaining)]
        body.arguments = [
            *inner_stacks,
            *_insert_buffers(body.arguments, self._constant_count, exposed),
            index,
        ]
        body.results = [*fetched, *body.results]
        scan.inputs = [
            *stacks,
            *_insert_buffers(scan.inputs, self._constant_count, initial_carry),
            indices,
        ]
        scan.outputs = [*map(replace, fetched), *scan.outputs]
        counts = {
            "constants": self._constant_count + len(stacks),
            "carried": self._carry_count + len(exposed),
        }
        scan.control = replace(scan.control, params={**scan.control.params, **counts})
        return prologue

    def _clone_chain(
        self,
        chain: list[Instruction],
        slices: list[Buffer],
        stacks: list[Buffer],
        index: Buffer,
        exposed: list[Buffer],
    ) -> tuple[list[Instruction], list[Buffer]]:
        """Returns a clone of `chain` on the slices at `index`, and its clones of `exposed`."""
        network, copies, instructions = self._schedule.network, {}, []
        for stack_slice, stack in zip(slices, stacks):
            op, copies[stack_slice] = build_iteration_slice(stack.value.type), replace(stack_slice)
            shard = Shard(op, op.derive_strategy(network.matrix, stack_slice.layout.dims))
            node = Node(op, [stack.value, index.value], [], self._scan.source)
            seconds = network.cost_model.estimate_memory_seconds(2 * stack_slice.nbytes)
            instructions.append(
                Kernel(node, shard, [stack, index], [copies[stack_slice]], seconds, 0)
            )
        for instruction in chain:
            copies.update((y, replace(y)) for y in instruction.outputs)
            inputs, outputs = (
                [copies[x] for x in side] for side in (instruction.inputs, instruction.outputs)
            )
            instructions.append(replace(instruction, inputs=inputs, outputs=outputs))
        return instructions, [copies[y] for y in exposed]


def _create_constant(values: object) -> Buffer:
    array = np.asarray(values, np.int32)
    value = Value(TensorType(array.shape, array.dtype), constant=array)
    return Buffer(value, Layout.make_replicated(array.ndim), array.nbytes)


def _insert_buffers(buffers: list[Buffer], index: int, inserted: list[Buffer]) -> list[Buffer]:
    return [*buffers[:index], *inserted, *buffers[index:]]
