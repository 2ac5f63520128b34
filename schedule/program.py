"""The schedule: one device's kernels and collectives, in order. All devices run the same one."""

import functools
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import NamedTuple

from ..cluster import Collective
from ..cost_model import CollectiveCost, CostModel
from ..graph import ControlFlowKind, ControlFlowNode, Node, Value
from ..layouts import Axes, Exchange, Layout, LocalStepKind, Network, Step, TensorType
from ..layouts.steps import is_strided
from ..ops_info import Fusion, Shard


@dataclass(eq=False, slots=True)
class Buffer:
    """One device's shard of `value` in `layout`. `nbytes` includes device format padding."""

    value: Value
    layout: Layout
    nbytes: int
    is_disjoint: bool = False  # A partial sum in which each element is nonzero on one device only.

    @property
    def type(self) -> TensorType:
        """The global type of the value, with this buffer's dtype."""
        is_overlapping_sum = self.layout.partial and not self.is_disjoint
        return self.value.type.term_type if is_overlapping_sum else self.value.type


@dataclass(eq=False, slots=True)
class Kernel:
    node: Node
    shard: Shard
    inputs: list[Buffer]
    outputs: list[Buffer]
    seconds: float
    scratch_bytes: float

    @property
    def source(self) -> object:
        return self.node.source

    @property
    def hides_exchanges(self) -> bool:
        return self.shard.hides_exchanges


@dataclass(eq=False, slots=True)
class Transfer:
    """One redistribution step per input, combined into one collective.

    `source` is the op that needs it. `repeat` counts the identical transfers that precede it.
    """

    steps: list[Step]
    inputs: list[Buffer]
    outputs: list[Buffer]
    source: object
    repeat: int = 0

    @property
    def kind(self) -> Collective | LocalStepKind:
        return self.steps[0].kind

    @property
    def nbytes(self) -> int:
        """The larger of the total input bytes and the total output bytes."""
        return max(sum(buffer.nbytes for buffer in side) for side in (self.inputs, self.outputs))


@dataclass(eq=False, slots=True)
class NestedInstruction:
    """A loop, branch or remat barrier, with one program per block."""

    control: ControlFlowNode
    inputs: list[Buffer]
    outputs: list[Buffer]
    programs: list["Program"]

    @property
    def source(self) -> object:
        return self.control.source


@dataclass(eq=False, slots=True)
class OptimizationBarrier:
    """Later users of any of `inputs` wait for all of them, which enforces the order in XLA."""

    inputs: list[Buffer]
    outputs: tuple[Buffer, ...] = ()
    source: object = ""


Instruction = Kernel | Transfer | NestedInstruction | OptimizationBarrier


def is_remat_barrier(instruction: Instruction) -> bool:
    """Whether it is a barrier op of the graph, whose outputs alias its inputs."""
    return (
        isinstance(instruction, NestedInstruction)
        and instruction.control.kind is ControlFlowKind.BARRIER
    )


def is_loop_or_branch(instruction: Instruction) -> bool:
    return isinstance(instruction, NestedInstruction) and bool(instruction.programs)


def is_matmul(instruction: Instruction) -> bool:
    return isinstance(instruction, Kernel) and instruction.node.op.is_matmul


def is_collective(instruction: Instruction) -> bool:
    return isinstance(instruction, Transfer) and not isinstance(instruction.kind, LocalStepKind)


def is_view(instruction: Instruction) -> bool:
    return isinstance(instruction, Kernel) and instruction.node.op.fusion is Fusion.VIEW


class InstructionCost(NamedTuple):
    """An instruction's time on the compute stream, and on the link `levels` that it occupies."""

    seconds: float = 0
    link_seconds: float = 0
    levels: tuple[int, ...] = ()


@dataclass(eq=False)
class Program:
    arguments: list[Buffer]
    constants: list[Buffer]
    instructions: list[Instruction]
    results: list[Buffer]
    iteration_count: float

    def walk_instructions(self, outer_runs: float = 1) -> Iterator[tuple[Instruction, float]]:
        """Yields every instruction, nested ones included, with its run count per step."""
        runs = outer_runs * self.iteration_count
        for instruction in self.instructions:
            yield instruction, runs
            if isinstance(instruction, NestedInstruction):
                for program in instruction.programs:
                    yield from program.walk_instructions(runs)


class ScheduledCollective(NamedTuple):
    """`nbytes` is each device's input from `tensors`. `cost` is per run."""

    kind: Collective
    axes: Axes
    nbytes: int
    runs: float
    cost: CollectiveCost
    tensors: tuple[TensorType, ...]
    source: object


@dataclass(eq=False)
class Schedule:
    network: Network
    program: Program
    matmul_operands: Set[Value] = frozenset()  # As in `Liveness`.

    def __post_init__(self) -> None:
        self.cost_model = CostModel(self.network.cluster)
        self.get_cost = functools.cache(self._compute_cost)
        self._get_link_cost = functools.cache(self._compute_link_cost)

    def list_exchanges(self, instruction: Instruction) -> list[Exchange]:
        if isinstance(instruction, Kernel):
            return instruction.shard.exchanges()
        if not isinstance(instruction, Transfer) or isinstance(instruction.kind, LocalStepKind):
            return []
        matrix, axes = self.network.matrix, tuple(sorted(instruction.steps[0].axes))
        nbytes = sum(
            b.type.nbytes // matrix.count_devices(b.layout.split_axes) for b in instruction.inputs
        )
        return [Exchange(instruction.kind, axes, nbytes)]

    def _compute_cost(self, instruction: Instruction) -> InstructionCost:
        seconds = instruction.seconds if isinstance(instruction, Kernel) else 0
        if isinstance(instruction, Transfer) and len(instruction.steps) > 1:
            seconds = self.cost_model.estimate_packing_seconds(instruction.nbytes)
        elif isinstance(instruction, Transfer) and self._is_strided(instruction):
            seconds = self.cost_model.estimate_memory_seconds(2 * instruction.nbytes)
        elif isinstance(instruction, Transfer) and self._is_copied_slice(instruction):
            seconds = self.cost_model.estimate_memory_seconds(2 * instruction.outputs[0].nbytes)
        if isinstance(instruction, Transfer) and instruction.inputs[0].value.type.on_host:
            buffers = (*instruction.inputs, *instruction.outputs)
            seconds += sum(
                self.network.estimate_host_copy_seconds(b.value.type, b.layout) for b in buffers
            )
        exchanges = self.list_exchanges(instruction)
        return (
            InstructionCost(seconds, *self._get_link_cost(*exchanges))
            if exchanges
            else InstructionCost(seconds)
        )

    def _is_copied_slice(self, transfer: Transfer) -> bool:
        return (
            transfer.kind is LocalStepKind.SLICE
            and transfer.inputs[0].value in self.matmul_operands
        )

    def _is_strided(self, transfer: Transfer) -> bool:
        (step,), shape = transfer.steps, transfer.inputs[0].value.type.shape
        if isinstance(step.kind, LocalStepKind) or not self.network.cluster.device.overlaps:
            return False
        pairs = enumerate(zip(step.before.dims, step.after.dims))
        return any(old != new and is_strided(shape, dim) for dim, (old, new) in pairs)

    def _compute_link_cost(self, *exchanges: Exchange) -> tuple[float, tuple[int, ...]]:
        network = self.network
        levels = {network.axis_levels[axis] for exchange in exchanges for axis in exchange.axes}
        seconds = sum(
            network.estimate_collective(kind, nbytes, axes).seconds
            for kind, axes, nbytes in exchanges
        )
        return seconds, tuple(sorted(levels))

    @property
    def has_repeats(self) -> bool:
        """Whether any redistributed copy is evicted and transferred again."""
        return any(
            isinstance(step, Transfer) and step.repeat
            for step, _ in self.program.walk_instructions()
        )

    def sum_compute_seconds(self) -> float:
        return sum(
            self.get_cost(step).seconds * runs for step, runs in self.program.walk_instructions()
        )

    def sum_comm_seconds(self) -> float:
        return sum(
            self.get_cost(step).link_seconds * runs
            for step, runs in self.program.walk_instructions()
        )

    def iter_collectives(self) -> Iterator[ScheduledCollective]:
        for step, runs in self.program.walk_instructions():
            for kind, axes, nbytes in self.list_exchanges(step):
                buffers = (
                    step.inputs if isinstance(step, Transfer) else step.inputs[:1] or step.outputs
                )
                tensors = tuple(buffer.value.type for buffer in buffers)
                cost = self.network.estimate_collective(kind, nbytes, axes)
                yield ScheduledCollective(kind, axes, nbytes, runs, cost, tensors, step.source)

    def iter_kernels(self) -> Iterator[tuple[Kernel, float]]:
        return (
            (step, runs)
            for step, runs in self.program.walk_instructions()
            if isinstance(step, Kernel)
        )
