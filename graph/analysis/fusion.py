"""Predicts the compiler's fusions and op order, which determine cost and memory.

The model follows XLA's GPU backend. Elementwise ops and reductions run in rounds: a value's round
is the number of reductions and other kernels on the longest path to it. The ops of one round share
a kernel, which reads each operand once.
"""

from collections import defaultdict
from typing import NamedTuple

from ...cluster import Device
from ...ops_info import Fusion
from ...ops_info.families.math.elementwise import Addition, Scaling
from ...ops_info.structural import BlockArgument
from ..ir import Block, ControlFlowNode, Graph, Node, Slot, Value

# XLA fuses no more operands than about this into one kernel.
_MAX_SOURCES = 16
# A pin on a kernel's result is delayed towards its user across at most this many matmuls.
_MAX_PIN_DELAY = 1
# A node is delayed until its first user if it reads at most this fraction of the bytes it writes.
_MAX_READ_FRACTION = {Fusion.VIEW: 0, Fusion.LOOP: 1.1, Fusion.REDUCE: 0, Fusion.ALONE: 0.1}


class MemoryPasses(NamedTuple):
    """Per operand, inputs first: how often it is read from memory or written to it.

    `with_epilogues` applies to devices whose matmuls can scale and add in an epilogue.
    """

    plain: tuple[int, ...]
    with_epilogues: tuple[int, ...]

    def get_counts(self, device: Device) -> tuple[int, ...]:
        """A device that has cuDNN has cuBLAS too."""
        return self.with_epilogues if device.fused_attention else self.plain


class FusionAnalysis:
    def __init__(self, graph: Graph) -> None:
        self.users: dict[Value, list[Slot]] = defaultdict(list)
        # Values that are never materialized, because each user computes them.
        self.inlined: set[Value] = set()
        # Views and inlined values that have one user.
        self.folded: set[Value] = set()
        self.passes: dict[Node, MemoryPasses] = {}
        self.order: dict[Block, list[Node | ControlFlowNode]] = {}
        self.operand_slots: dict[Node | ControlFlowNode, list[Slot]] = {}
        for block, _ in graph.body.walk_blocks():
            self.operand_slots.update(
                (operation, _list_operand_slots(operation)) for operation in block.ops
            )
            for slot in (
                *(s for operation in block.ops for s in self.operand_slots[operation]),
                *block.results,
            ):
                self.users[slot.operand].append(slot)
            nodes = [
                operation
                for operation in block.ops
                if isinstance(operation, Node) and operation.outputs
            ]
            rounds, matmul_counts = _compute_rounds(block)
            late = self._find_inlined_values(nodes, rounds, matmul_counts)
            eager = self._find_eager_pins(nodes, late, rounds, matmul_counts)
            self.folded.difference_update(node.outputs[0] for node in eager)
            self.order[block] = self._order_ops(block, late - eager)
            self._count_passes(nodes, rounds)

    def _find_inlined_values(
        self, nodes: list[Node], rounds: dict[Node, int], matmul_counts: dict[Node, int]
    ) -> set[Node]:
        """Returns the nodes to delay, because their results are larger than their inputs."""
        absorbing: set[Node] = set()
        absorbed: set[Node] = set()
        for node in reversed(nodes):
            users, fusion = self.users[node.outputs[0]], node.op.fusion
            if len(node.outputs) == 1 and all(slot.node in absorbing for slot in users):
                absorbed.add(node)
            if fusion in (Fusion.LOOP, Fusion.REDUCE) or (
                fusion is Fusion.VIEW and node in absorbed
            ):
                absorbing.add(node)

        late: set[Node] = set()
        # Per inlined value: the values that it is computed from, and the bytes read of each.
        sources: dict[Value, dict[Value, int]] = {}
        for node in nodes:
            value, fusion, source_bytes = node.outputs[0], node.op.fusion, {}
            for x in node.inputs:
                if x in sources:
                    source_bytes.update(sources[x])
                elif x.type.rank:
                    source_bytes[x] = (
                        min(x.type.size, value.type.size) * x.type.dtype.itemsize
                        if fusion is Fusion.LOOP
                        else x.type.nbytes
                    )
            users, nbytes, read_bytes = (
                self.users[value],
                value.type.nbytes,
                sum(source_bytes.values()),
            )
            has_one_user = len(users) == 1
            if fusion is Fusion.VIEW:
                inlined = node.inputs[0] in self.inlined
            elif inlined := fusion is Fusion.LOOP and node in absorbed:
                # Each round that uses it recomputes it, if that moves fewer bytes.
                count = len({rounds[slot.node] for slot in users})
                if not has_one_user and len({matmul_counts[slot.node] for slot in users}) > 1:
                    inlined = node.op.flops() <= value.type.size and read_bytes <= 1.1 * nbytes
                elif not has_one_user:
                    inlined = (count - 1) * read_bytes < (count + 1) * nbytes
            if inlined:
                self.inlined.add(value)
            if inlined or (fusion is Fusion.LOOP and has_one_user and not source_bytes):
                sources[value] = (
                    source_bytes if len(source_bytes) <= _MAX_SOURCES else {value: nbytes}
                )
            if has_one_user and (inlined or fusion is Fusion.VIEW):
                self.folded.add(value)
            if read_bytes <= nbytes * _MAX_READ_FRACTION[fusion] or (
                has_one_user and fusion is Fusion.VIEW
            ):
                late.add(node)
        return late

    def _find_eager_pins(
        self,
        nodes: list[Node],
        late: set[Node],
        rounds: dict[Node, int],
        matmul_counts: dict[Node, int],
    ) -> set[Node]:
        """Pins on kernel results, such as gradients, whose users run several matmuls later.

        Delaying one would keep its operand in the pinned layout, which may be replicated, although
        the user needs only a shard.
        """
        eager: set[Node] = set()
        if not any(node.pins for node in late):
            return eager
        end, times = matmul_counts[nodes[-1]], dict(matmul_counts)
        for node in (node for node in reversed(nodes) if node in late):
            users = self.users[node.outputs[0]]
            time = min((times.get(slot.node, end) for slot in users), default=end)
            if node.pins and rounds[node] and time - matmul_counts[node] > _MAX_PIN_DELAY:
                eager.add(node)
            else:
                times[node] = time
        return eager

    def _count_passes(self, nodes: list[Node], rounds: dict[Node, int]) -> None:
        """An inlined op runs in its users' rounds. Each round is charged once per operand."""
        runs_in: dict[Node, set[int]] = {}
        charged: dict[Value, set[int]] = defaultdict(set)
        for node in reversed(nodes):
            value, fusion = node.outputs[0], node.op.fusion
            written = [int(y not in self.inlined) for y in node.outputs]
            if value in self.inlined:
                node_rounds = {r for slot in self.users[value] for r in runs_in.get(slot.node, ())}
            else:
                node_rounds = {rounds[node]}
            runs_in[node] = node_rounds
            if fusion not in (Fusion.LOOP, Fusion.REDUCE):
                self.passes[node] = MemoryPasses(*[(*[1] * len(node.inputs), *written)] * 2)
                continue
            counts = []
            for x in map(_get_view_source, node.inputs):
                if x not in charged and x.producer and x.producer.node.op.fusion is Fusion.LOOP:
                    charged[x].add(rounds.get(x.producer.node, -1))  # Stays in registers.
                counts.append(0 if x in self.inlined else len(node_rounds - charged[x]))
                if fusion is Fusion.REDUCE or x.type.size <= value.type.size:  # Reads all of x.
                    charged[x] |= node_rounds
            self.passes[node] = MemoryPasses(*[(*counts, *written)] * 2)
        for node in nodes:
            if isinstance(node.op, Addition) and len(node.inputs) == 2:
                self._fuse_into_matmul(node)

    def _fuse_into_matmul(self, addition: Node) -> None:
        """cuBLAS accumulates into the other addend, which is copied first if it has other users."""
        for addend, other in (addition.inputs, addition.inputs[::-1]):
            chain = [addition]
            while addend.producer and len(self.users[addend]) == 1:
                node = addend.producer.node
                if node.op.name == "dot_general" and node.op.outputs[0].dtype == other.type.dtype:
                    is_plain = other.type == addition.outputs[0].type and other not in self.inlined
                    if is_plain and addition.outputs[0] not in self.inlined:
                        for link in chain:
                            copies = int(link is addition and len(self.users[other]) > 1)
                            counts = (*[0] * (len(link.inputs) - 1), copies, copies)
                            self.passes[link] = self.passes[link]._replace(with_epilogues=counts)
                        return
                varying = [x for x in node.inputs if x.constant is None]
                is_view = node.op.fusion is Fusion.VIEW and not isinstance(node.op, BlockArgument)
                if len(varying) != 1 or not (is_view or isinstance(node.op, Scaling)):
                    break
                chain.append(node)
                (addend,) = varying

    def _order_ops(self, block: Block, late: set[Node]) -> list[Node | ControlFlowNode]:
        """Program order, except that each of `late` is delayed until its first user."""
        order: list[Node | ControlFlowNode] = []
        waiting: dict[Node, int] = {}

        def emit_producers(slots: list[Slot]) -> None:
            pending, producers = list(slots), {}
            while pending:
                producer = pending.pop().operand.producer
                if producer and producer.node in waiting:
                    producers[waiting.pop(producer.node)] = producer.node
                    pending += self.operand_slots[producer.node]
            order.extend(producers[position] for position in sorted(producers))

        for position, operation in enumerate(block.ops):
            if isinstance(operation, Node) and operation in late:
                waiting[operation] = position
            else:
                emit_producers(self.operand_slots[operation])
                order.append(operation)
        emit_producers(block.results)
        return [*order, *waiting]


def _list_operand_slots(operation: Node | ControlFlowNode) -> list[Slot]:
    """A value that a node reads twice in the same way, as in `x * x`, is read once."""
    if isinstance(operation, ControlFlowNode):
        return operation.inputs
    accesses = list(zip(operation.inputs, operation.op.structure.inputs))
    if len(set(operation.inputs)) == len(accesses):
        return [Slot(operation, i) for i in range(len(accesses))]
    return [Slot(operation, accesses.index(access)) for access in dict.fromkeys(accesses)]


def _compute_rounds(block: Block) -> tuple[dict[Node, int], dict[Node, int]]:
    """Returns, per node, its round and the number of matmuls before it."""
    ready: dict[Value, int] = {}
    rounds, matmul_counts, count = {}, {}, 0
    for operation in block.ops:
        if isinstance(operation, ControlFlowNode):
            operands = [slot.operand for slot in operation.inputs]
            last = max([ready.get(x, 0) for x in operands], default=0)
            ready.update((y, last + 1) for y in operation.outputs)
            continue
        rounds[operation] = max([ready.get(x, 0) for x in operation.inputs], default=0)
        matmul_counts[operation], count = count, count + operation.op.is_matmul
        ends_round = operation.op.fusion in (Fusion.REDUCE, Fusion.ALONE)
        ready.update((y, rounds[operation] + ends_round) for y in operation.outputs)
    return rounds, matmul_counts


def _get_view_source(value: Value) -> Value:
    """Stops at a `BlockArgument`, whose operand is in another block or behind a barrier."""
    while value.producer and (node := value.producer.node).op.fusion is Fusion.VIEW:
        if isinstance(node.op, BlockArgument):
            break
        value = node.inputs[0]
    return value
