"""Follows sorted tensors through a graph, and builds the same tensors in token order."""

import jax.numpy as jnp
import numpy as np

from ...graph.def_use import DefUseIndex
from ...graph.ir import Node, Value
from ...graph.mutable_graph import create_node
from ...layouts import TensorType
from ...ops_info import OpInfo
from ...ops_info.families.math.ragged import RaggedDot
from ...ops_info.families.nn.expert_bodies import build_matmul
from .bounds import is_integer
from .counts import are_key_counts
from .indices import get_indexed_shape
from .permutations import Permutations, Unsorted
from .positions import SortedPositions
from .routings import RoutedOp, Routing, SortAnalysis
from .rows import clear_sorted_flag, is_uniform, match_row_wise
from .tables import emit_per_expert

_SWAPPED = (0, 2, 1)


class _PlaceholderMatmul(OpInfo):
    """A grouped matmul that a stage will replace. It has no rule, so it cannot be planned."""

    is_matmul = True


class Unsorter:
    """`reasons` says why a ragged matmul belongs to no routing."""

    def __init__(self, index: DefUseIndex) -> None:
        self._state = state = SortAnalysis(index)
        self._permutations, self._positions = Permutations(state), SortedPositions(state)
        self._routings_by_sizes: dict[Value, Routing] = {}  # Keyed by the group sizes.
        self.reasons: dict[Node, str] = {}
        for node in index.live_nodes:
            self._visit_node(node)
        for value, (routing, unsorted) in state.unsorted.items():
            if None in index.users[value] and unsorted in routing.expert_values:
                routing.unsupported_reason = (
                    "its rows leave the function, a loop or a branch still sorted"
                )
        self.routings = [x for x in self._permutations.routings.values() if x.matmuls]

    def _visit_node(self, node: Node) -> None:
        state, permutations = self._state, self._permutations
        inputs = enumerate(map(state.resolve_value, node.inputs))
        sorted_inputs = {i: state.unsorted[x] for i, x in inputs if x in state.unsorted}
        routing, *others = [*dict.fromkeys(routing for routing, _ in sorted_inputs.values())] or [
            None
        ]
        unsorted = {i: value for i, (_, value) in sorted_inputs.items()}
        if isinstance(node.op, RaggedDot):
            if reason := self._match_matmul(node, None if others else routing, unsorted):
                self.reasons[node] = reason
            is_followed = not reason
        elif node.pins or others:
            is_followed = False
        elif node.op.name == "sort":
            is_followed = permutations.match_sort(node, routing, unsorted)
        elif routing:
            matchers = permutations.match_indexing, self._match_sum_by_key, self._match_row_wise
            is_followed = any(matcher(node, routing, unsorted) for matcher in matchers)
        else:
            return permutations.match_unsorted_node(node)
        for owner, value in sorted_inputs.values():
            if not is_followed and value in owner.expert_values and not owner.unsupported_reason:
                op_name = "a pin" if node.pins else node.op.name
                owner.unsupported_reason = (
                    f"{op_name} at {node.source} depends on the order of its rows"
                )

    def _find_positional_operands(
        self, node: Node, by_row: tuple[int, ...], unsorted: Unsorted
    ) -> list[int]:
        """The operands whose rows are in sorted order only by position, as a mask's are."""
        others = (i for i in by_row if i not in unsorted)
        return [i for i in others if not is_uniform(node.inputs[i], self._state.resolve_value)]

    def _match_row_wise(self, node: Node, routing: Routing, unsorted: Unsorted) -> bool:
        op = clear_sorted_flag(node.op)
        row_op = match_row_wise(op, routing.row_count, tuple(unsorted))
        if not row_op:
            return False
        inputs = [unsorted.get(i, x) for i, x in enumerate(node.inputs)]
        by_position = self._find_positional_operands(node, row_op.by_row, unsorted)
        is_on_indices = all(
            is_integer(x) and x not in routing.expert_values for x in unsorted.values()
        )
        if by_position and (is_on_indices or not routing.is_stable):
            return False
        for i in by_position:
            inputs[i] = self._positions.unsort_value(routing, node, inputs[i])
        routing.before[node].append(new := create_node(op, inputs, node.source))
        if not row_op.op:
            self._state.replace_value(routing, node.outputs[0], new.outputs[0])
            return True
        routing.nodes[new] = RoutedOp(row_op.op, row_op.by_row)
        if not routing.expert_values.isdisjoint(unsorted.values()):
            routing.expert_values.update(new.outputs)
        if routing.key_values.issuperset(unsorted.values()) and not by_position:
            routing.key_values.update(new.outputs)
        self._state.unsorted.update((x, (routing, y)) for x, y in zip(node.outputs, new.outputs))
        return True

    def _match_matmul(self, node: Node, routing: Routing | None, unsorted: Unsorted) -> str | None:
        """Returns the reason if `node` is unsupported."""
        op, state, sizes = node.op, self._state, node.inputs[2]
        assert isinstance(op, RaggedDot)
        if not op.is_plain_ragged_dot or node.pins:
            return "it is not a matmul of a matrix's rows with one matrix per group"
        if not routing and not unsorted:
            routing = self._routings_by_sizes.get(state.find_base_value(sizes))
        by_row = (0, 1) if op.contracts_rows else (0,)
        is_sorted = (
            routing and routing.row_count == op.inputs[0].shape[0] and unsorted.keys() <= {*by_row}
        )
        if not routing or not is_sorted or self._find_positional_operands(node, by_row, unsorted):
            return "its rows are not gathered in the order of a sort by expert"
        if not self._match_group_sizes(node, sizes, routing):
            return "its groups are not those of the other matmuls on the same rows"
        inputs = [unsorted.get(i, x) for i, x in enumerate(node.inputs)]
        routing.matmuls.append(node)
        if op.contracts_rows:
            self._emit_weight_gradient(node, routing, inputs[:2])
        else:
            self._emit_weight_matmul(node, routing, *inputs[:2])
        return None

    def _match_group_sizes(self, node: Node, sizes: Value, routing: Routing) -> bool:
        state, count = self._state, sizes.type.size
        if self._routings_by_sizes.get(state.find_base_value(sizes)) is routing:
            return True
        keys = state.find_base_value(routing.keys)
        formula = state.formulas.from_value(
            sizes, state.resolve_value, lambda x: state.find_base_value(x) is keys
        )
        if routing.groups or routing.expert_count not in (0, count):
            return False
        if not formula or not are_key_counts(formula, routing.row_count, routing.key_bounds):
            if routing.expert_count:
                return False
            routing.groups = self._positions.emit_groups(routing, node, sizes)
        self._routings_by_sizes[state.find_base_value(sizes)], routing.expert_count = routing, count
        return True

    def _emit_weight_matmul(
        self, node: Node, routing: Routing, rows: Value, weights: Value
    ) -> None:
        """Folds a transpose of `weights` into the matmul, since a loop operand would be copied."""
        op, (result,) = node.op, node.outputs
        assert isinstance(op, RaggedDot)
        (summed,), group = op.contracting_dims[1], op.group_dim or 0
        if group:
            weights = routing.emit_before(node, jnp.moveaxis, [weights], group, 0)
        summed -= summed > group
        while weights.producer and _is_matrix_transpose(weights.producer.node):
            weights, summed = weights.producer.node.inputs[0], 1 - summed
        matrix = weights.type.shaped(weights.type.shape[1:])
        row_matmul = build_matmul(
            _get_row_type(rows),
            matrix,
            ((1,), (summed,)),
            result.type.dtype,
            op.params["precision"],
        )
        new_value = _emit_placeholder(
            routing, node, RoutedOp(row_matmul, (0,), True), [rows, weights], result.type
        )
        self._state.unsorted[result] = routing, new_value
        routing.expert_values.add(new_value)

    def _emit_weight_gradient(self, node: Node, routing: Routing, operands: list[Value]) -> None:
        state, (result,) = self._state, node.outputs
        swaps = [x for x in state.index.users[result] if x and _is_matrix_transpose(x)]
        left, right = operands[::-1] if swaps else operands
        new_value = _emit_row_sum(
            routing, node, left, right, result.type.dtype, node.op.params["precision"]
        )
        for swap in swaps:
            state.replace_value(routing, swap.outputs[0], new_value)
        state.replace_value(
            routing,
            result,
            routing.emit_before(node, jnp.transpose, [new_value], _SWAPPED) if swaps else new_value,
        )

    def _match_sum_by_key(self, node: Node, routing: Routing, unsorted: Unsorted) -> bool:
        """Matches a per-expert bias gradient. It is summed at the expert, so no row is sent."""
        is_by_key = unsorted.keys() == {1, 2} and unsorted[1] in routing.key_values
        if not (node.op.name == "scatter-add" and is_by_key and get_indexed_shape(node.op)):
            return False
        (table, indices, _), rows = node.inputs, unsorted[2]
        if rows not in routing.expert_values or not routing.routes_all or indices.type.rank != 2:
            return False
        ones = routing.emit_before(node, jnp.ones, [], (routing.row_count,), rows.type.dtype)
        sums = _emit_row_sum(routing, node, ones, rows, rows.type.dtype, None)
        expert_indices = emit_per_expert(
            routing, unsorted[1], routing.before[node], self._state.resolve_value
        )
        total = routing.emit_before(
            node, _scatter_sums, [table, expert_indices, sums], clear_sorted_flag(node.op)
        )
        self._state.replace_value(routing, node.outputs[0], total)
        return True


def _scatter_sums(
    table: np.ndarray, indices: np.ndarray, sums: np.ndarray, op: OpInfo
) -> np.ndarray:
    return op.apply(table, indices[:, 0], sums, unique_indices=False)


def _emit_row_sum(
    routing: Routing, anchor: Node, left: Value, right: Value, dtype: np.dtype, precision: object
) -> Value:
    row_matmul = build_matmul(
        _get_row_type(left), _get_row_type(right), ((0,), (0,)), dtype, precision
    )
    tensor = TensorType((routing.expert_count, *row_matmul.outputs[0].shape), dtype)
    return _emit_placeholder(
        routing, anchor, RoutedOp(row_matmul, (0, 1), True, True), [left, right], tensor
    )


def _emit_placeholder(
    routing: Routing, anchor: Node, routed: RoutedOp, inputs: list[Value], result: TensorType
) -> Value:
    placeholder = _PlaceholderMatmul([x.type for x in inputs], [result], routed.op.apply)
    routing.before[anchor].append(node := create_node(placeholder, inputs, anchor.source))
    routing.nodes[node] = routed
    return node.outputs[0]


def _get_row_type(value: Value) -> TensorType:
    return value.type.shaped((1, *value.type.shape[1:]))


def _is_matrix_transpose(node: Node) -> bool:
    is_transpose = node.op.name == "transpose" and not node.pins
    return is_transpose and tuple(node.op.params["permutation"]) == _SWAPPED
