"""The operator graph: ops, the values between them, and control flow."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from ..layouts import Pin, TensorType
from ..ops_info import OpInfo

Pins = tuple[tuple[int, Pin], ...]  # By operand index: the inputs, then the outputs.


@dataclass(eq=False, slots=True)
class Value:
    """A tensor. A value without a producer is a constant, replicated on every device."""

    type: TensorType
    producer: "Slot | None" = None
    constant: Any = None


@dataclass(eq=False, slots=True)
class Node:
    """One application of `op`. `str(source)` is its location in the user's code."""

    op: OpInfo
    inputs: list[Value]
    outputs: list[Value]
    source: object = ""
    pins: Pins = ()

    def __post_init__(self) -> None:
        for index, value in enumerate(self.outputs):
            value.producer = Slot(self, index)


class Slot(NamedTuple):
    """One input, or one output, of a node."""

    node: Node
    index: int

    @property
    def operand(self) -> Value:
        return self.node.inputs[self.index]


class ControlFlowKind(Enum):
    SCAN = auto()
    WHILE = auto()
    COND = auto()
    BARRIER = auto()  # Keeps XLA from merging a recomputation with its original.
    TASK = auto()  # One program of a pipeline. Its block arguments link directly to other tasks.


class LoopKind(Enum):
    """Marks a scan that a pass built. It is the scan's `params["kind"]`, which every pass keeps.

    The user's scans have no kind, and may have the same length, position and source line.
    """

    MICROBATCHES = auto()
    LOSS_CHUNKS = auto()


@dataclass(eq=False)
class Block:
    """Ops in execution order. Runs `iteration_count` times per run of the enclosing block.

    Values enter and leave only through `BlockArgument` nodes, which give both sides one layout.
    Such a node is not in `ops`; it is the producer of an argument or the user of a result.
    """

    arguments: list[Value]
    ops: list["Node | ControlFlowNode"]
    results: list[Slot]
    iteration_count: float = 1

    def walk_blocks(self) -> Iterator[tuple["Block", float]]:
        """Yields this block and all nested blocks, each with its execution count."""
        yield self, self.iteration_count
        for operation in self.ops:
            if isinstance(operation, ControlFlowNode):
                for block in operation.blocks:
                    yield from (
                        (inner, self.iteration_count * runs) for inner, runs in block.walk_blocks()
                    )

    def list_nodes(self) -> list[Node]:
        """The nodes at any depth in execution order, excluding `BlockArgument` nodes."""
        nodes: list[Node] = []
        for operation in self.ops:
            if isinstance(operation, Node):
                nodes.append(operation)
            else:
                nodes += (node for block in operation.blocks for node in block.list_nodes())
        return nodes


@dataclass(eq=False)
class ControlFlowNode:
    """A loop, branch or barrier. Its inputs and outputs belong to `BlockArgument` nodes."""

    kind: ControlFlowKind
    inputs: list[Slot]
    outputs: list[Value]
    blocks: list[Block] = field(default_factory=list)
    params: Mapping[str, Any] = field(default_factory=dict)
    source: object = ""

    @property
    def carry_nodes(self) -> set[Node]:
        """The `BlockArgument` nodes of a loop's carry."""
        input_nodes = {slot.node for slot in self.inputs}
        return {slot.node for block in self.blocks for slot in block.results} & input_nodes


class Rewrites(NamedTuple):
    """The decisions of the passes, in pass order. They suffice to replay the passes."""

    simplified: bool = False
    undoes_checkpoints: bool = False
    keeps_duplicates: bool = False  # Equal ops of different loops exist, and were not merged.
    unrolled: tuple[int, ...] = ()  # Indices of the groups of linked scans.
    microbatches: int = 1
    sinks_weights: bool = False  # Weights are dequantized or gathered in the microbatch loop.
    loss_chunks: int = 1
    turn: int = 0  # The forward/backward boundary. It and `recomputed` are `DefUseIndex` positions.
    recomputed: frozenset[int] = frozenset()
    even_bytes: float = 0  # The estimated peak memory with this recomputation.


@dataclass(eq=False)
class Graph:
    """A function. A state argument shares one `BlockArgument` node with its result."""

    body: Block
    argument_names: list[str]
    donated: frozenset[int] = frozenset()
    meshes: tuple[Any, ...] = ()  # The user's meshes, which pins refer to.
    # Whether an op replaces a call with a custom derivative rule, such as a custom_vjp.
    hides_derivative_rules: bool = False
    padding: Mapping[int, int] = field(default_factory=dict)  # Original size to padded size.
    unfused_attention: tuple[tuple[object, str], ...] = ()  # (source location, reason) pairs.
    original: "Graph | None" = None  # The graph before any rewrite.
    rewrites: Rewrites = field(default_factory=Rewrites)

    @property
    def is_differentiable(self) -> bool:
        """Whether its ops' derivatives equal the function's. Padding values would corrupt them."""
        return not self.hides_derivative_rules and not self.padding

    @cached_property
    def state(self) -> dict[int, int]:
        """Maps the index of each state argument to the index of the result that updates it."""
        results = {slot.node: j for j, slot in enumerate(self.body.results)}
        boundary_nodes = [value.producer and value.producer.node for value in self.body.arguments]
        return {
            i: results[boundary_node]
            for i, boundary_node in enumerate(boundary_nodes)
            if boundary_node in results
        }

    def get_next_arguments(self, arguments: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """The arguments of the next call, with each state argument taken from `results`."""
        return [results[self.state[i]] if i in self.state else x for i, x in enumerate(arguments)]

    @property
    def argument_bytes(self) -> int:
        return sum(x.type.nbytes for x in self.body.arguments)

    @property
    def donated_results(self) -> list[int]:
        """The results that are written into a donated argument's memory."""
        return [j for i, j in self.state.items() if i in self.donated]
