"""Which values may be partial sums, and which of those are proven disjoint.

A lookup in a sharded table produces a *disjoint* sum: one device has each element, and the others
have zero bits. It is reduced as integers, which is bit-exact, at the tensor's own width.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set

import numpy as np

from ...layouts import TensorType
from ...ops_info import Disjoint, Fusion, Strategy
from ...ops_info.rule import Cut
from ...ops_info.structural import BlockArgument
from .. import Node, Value


class PartialSums:
    """`nodes` are all nodes of a graph, including block arguments, with producers first."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._nodes = list(nodes)  # Narrowed to those that may produce sums.
        # Per node, the inputs that may arrive as partial sums.
        self.inputs: dict[Node, tuple[int, ...]] = dict.fromkeys(self._nodes, ())
        self._possible = {y for node in self._nodes for y in node.outputs}
        self._rejecting: set[Node] = set()
        while True:
            self._propagate_sums()
            # The values that are disjoint under every strategy. Any other is reduced as floats.
            self.disjoint = _find_disjoint_values(
                self.inputs, {n: self.inputs[n] for n in self._nodes}, _is_disjoint_preserving
            )
            if not (lossy_nodes := [node for node in self._nodes if self._would_lose_bits(node)]):
                return
            self._rejecting.update(lossy_nodes)

    def may_be_partial(self, value: Value) -> bool:
        """Whether some strategy of its producer leaves `value` as a partial sum."""
        return value in self._possible

    def find_disjoint_values(self, strategies: Mapping[Node, Strategy]) -> set[Value]:
        """The values whose partial sums are disjoint under `strategies`.

        It reads the layouts of every node, and does not rely on `can_return_partial_sums`.
        """
        partial_inputs = {
            node: [i for i, x in enumerate(strategy.inputs) if x.partial]
            for node, strategy in strategies.items()
            if any(y.partial for y in strategy.outputs)
        }
        return _find_disjoint_values(
            strategies,
            partial_inputs,
            lambda node: (
                _is_disjoint_preserving(node)
                and not (_widens_sums(node) and _has_partial_inputs(strategies[node]))
            ),
        )

    def _propagate_sums(self) -> None:
        """Iterates to a fixed point, starting from the assumption that each carry is a sum."""
        while True:
            count = len(self._nodes)
            self._nodes = list(filter(self._can_produce_sums, self._nodes))
            if len(self._nodes) == count:
                return

    def _can_produce_sums(self, node: Node) -> bool:
        sums: Sequence[int] = [i for i, x in enumerate(node.inputs) if x in self._possible]
        if _is_carry(node):  # Its initial value is masked if necessary.
            sums = range(len(node.inputs)) if len(node.inputs) - 1 in sums else ()
        accepts_sums = sums and not node.pins and node not in self._rejecting
        groups = node.op.list_partial_groups(sums) if accepts_sums else ()
        self.inputs[node] = carried = tuple(i for group in groups for i in group)
        if not (produces_sums := node.op.can_return_partial_sums(carried)):
            self._possible.difference_update(node.outputs)
        return produces_sums

    def _would_lose_bits(self, node: Node) -> bool:
        """Whether data that is only moved would be reduced as floats, which can change bits."""
        operands = [node.inputs[i] for i in self.inputs[node]]
        operands = operands[-1:] if _is_carry(node) else operands
        if not any(is_disjoint(x, self.disjoint) and _is_float_type(x.type) for x in operands):
            return False
        if node.op.get_disjoint_handling() is Disjoint.ADDED:
            return False
        return node.outputs[0] not in self.disjoint or _widens_sums(node)


def _find_disjoint_values(
    nodes: Iterable[Node],
    partial_inputs: Mapping[Node, Sequence[int]],
    keeps_disjoint: Callable[[Node], bool],
) -> set[Value]:
    """The keys of `partial_inputs` are those of `nodes` that leave partial sums.

    The output of any other node becomes a partial sum only by masking, which is disjoint.
    """
    disjoint = {y for node in nodes for y in node.outputs}
    pending = {
        node: [node.inputs[i] for i in operands] for node, operands in partial_inputs.items()
    }
    while True:
        count = len(pending)
        for node, operands in list(pending.items()):
            if not keeps_disjoint(node) or not all(is_disjoint(x, disjoint) for x in operands):
                disjoint.difference_update(node.outputs)
                del pending[node]
        if len(pending) == count:
            return disjoint


def is_disjoint(value: Value, disjoint_values: Set[Value]) -> bool:
    """False for a value that the analysis has not seen. A constant is only ever masked."""
    return value in disjoint_values or value.constant is not None


def get_cost_type(value: Value, disjoint_values: Set[Value]) -> TensorType:
    """The type for costing the layouts of `value`. A disjoint sum is not widened."""
    tensor = value.type
    if tensor.term_type is tensor or not is_disjoint(value, disjoint_values):
        return tensor
    return TensorType(tensor.shape, np.dtype(f"uint{8 * tensor.dtype.itemsize}"))


def _is_float_type(tensor: TensorType) -> bool:
    return tensor.dtype.name.startswith(("float", "bfloat", "complex"))


def _is_carry(node: Node) -> bool:
    return isinstance(node.op, BlockArgument) and len(node.inputs) > 1 and len(node.outputs) > 1


def _is_disjoint_preserving(node: Node) -> bool:
    return node.op.get_disjoint_handling() is Disjoint.PRESERVED


def _has_partial_inputs(strategy: Strategy) -> bool:
    return any(layout.partial for layout in strategy.inputs)


def _widens_sums(node: Node) -> bool:
    """Loops and in-kernel exchanges accept a partial sum of narrow floats only in float32."""
    op = node.op
    exchanges = op.fusion is not Fusion.VIEW and Cut.EXCHANGE in op.structure.kinds
    return op.has_narrow_floats and (exchanges or isinstance(op, BlockArgument))
