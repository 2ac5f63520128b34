"""The sorts, gathers and scatters that enter or leave the order of a sort by expert."""

import math
from collections.abc import Hashable

import jax.numpy as jnp

from ...graph.ir import Node, Value
from ...layouts import Array, Shape
from ...ops_info.families.math.elementwise import Elementwise
from ..microbatching.labels import is_zero
from .bounds import is_integer
from .counts import is_view
from .formulas import Formula
from .indices import count_repeats, get_indexed_shape
from .routings import Routing, SortAnalysis
from .rows import is_uniform

Unsorted = dict[int, Value]  # A node's sorted operands in token order, by operand index.


class Permutations:
    def __init__(self, state: SortAnalysis) -> None:
        self._state = state
        self.routings: dict[Hashable, Routing] = {}
        self._inverses: dict[Value, tuple[Routing, Formula]] = {}  # c for each `c[argsort(order)]`.
        self._gathered_back: dict[Value, Routing] = {}

    def match_sort(self, node: Node, routing: Routing | None, unsorted: Unsorted) -> bool:
        state, keys = self._state, node.inputs[0]
        if keys.type.rank != 1 or not is_integer(keys):
            return False
        tie_breaks = node.inputs[1 : node.op.params["num_keys"]]
        if not all(
            is_integer(x) and self._count_repeats(x, keys.type.shape) == 1 for x in tie_breaks
        ):
            return False
        if not routing and (routing := self._find_inverse_routing(keys, keys.type.shape)):
            for x, y in zip(node.inputs, node.outputs):  # Sorting the inverse gives the order.
                state.record_unsorted(routing, y, x)
            return True
        if not routing and keys.type.size > 1:
            name = state.find_base_value(keys), state.index.get_loop_keys(node)
            if name not in self.routings:
                self.routings[name] = Routing(keys, state.get_bounds(keys))
            is_stable = node.op.params["is_stable"] or tie_breaks or len(node.inputs) == 1
            self.routings[name].is_stable &= bool(is_stable)
            for x, y in zip(node.inputs, node.outputs):
                state.record_unsorted(self.routings[name], y, x)
            return True
        if (
            not routing
            or 0 not in unsorted
            or self._count_repeats(unsorted[0], keys.type.shape) != 1
        ):
            return False
        for i, (x, y) in enumerate(zip(node.inputs, node.outputs)):  # Sorting the order undoes it.
            if i in unsorted:
                state.replace_value(routing, y, unsorted[i])
            elif formula := state.get_formula(x):
                self._inverses[y] = routing, formula
        return True

    def _count_repeats(self, indices: Value, shape: Shape) -> int | None:
        formula = self._state.get_formula(indices)
        return formula and count_repeats(formula, shape)

    def _find_inverse_indexing(self, node: Node) -> Routing | None:
        """The routing whose inverse permutation is the index operand of this gather or scatter."""
        shape = get_indexed_shape(node.op)
        return self._find_inverse_routing(node.inputs[1], shape) if shape else None

    def _find_inverse_routing(self, indices: Value, shape: Shape) -> Routing | None:
        entry = self._inverses.get(self._state.resolve_value(indices))
        is_inverse = (
            entry and shape == (entry[0].row_count,) and count_repeats(entry[1], shape) == 1
        )
        return entry[0] if entry and is_inverse else None

    def match_indexing(self, node: Node, routing: Routing, unsorted: Unsorted) -> bool:
        """Handles a gather or scatter with a sorted operand. Returns whether it matched."""
        if not (shape := get_indexed_shape(node.op)):
            return False
        state, (table, indices, *updates), (result,) = self._state, node.inputs, node.outputs
        if 0 in unsorted:
            if self._find_inverse_indexing(node) is not routing:
                return False
            if updates:  # The gradient of `.at[inverse].set` adds to a masked table.
                if len(unsorted) > 1 or unsorted[0] in routing.expert_values:
                    return False
                rows = routing.emit_before(node, jnp.reshape, updates, table.type.shape)
                if node.op.name == "scatter-add":
                    rows = routing.emit_before(node, jnp.add, [unsorted[0], rows])
                state.record_unsorted(routing, result, rows)
                return True
            rows = routing.emit_before(node, jnp.reshape, [unsorted[0]], result.type.shape)
            state.replace_value(routing, result, rows)
            return True
        is_flat = 1 in unsorted and indices.type.rank == 2
        if not (repeats := is_flat and self._count_repeats(unsorted[1], shape)):
            return False
        if updates:
            return self._match_scatter(node, routing, unsorted.get(2), repeats)
        owner, source = state.shuffled.get(state.resolve_value(table), (None, table))
        if owner is routing and source.type == result.type:
            state.equals[result], self._gathered_back[result] = source, routing
        else:
            rows = routing.emit_before(node, _repeat_rows, [table], result.type.shape, repeats)
            state.record_unsorted(routing, result, rows)
        return True

    def _match_scatter(
        self, node: Node, routing: Routing, rows: Value | None, repeats: int
    ) -> bool:
        state, (table, _, updates), (result,) = self._state, node.inputs, node.outputs
        adds_table = node.op.name == "scatter-add" and not is_zero(table)
        if node.op.name == "scatter" and repeats > 1:
            return False
        if rows or is_uniform(updates, state.resolve_value):
            total = routing.emit_before(
                node, _sum_repeated_rows, [rows or updates], table.type.shape, repeats
            )
            total = routing.emit_before(node, jnp.add, [table, total]) if adds_table else total
            state.replace_value(routing, result, total)
        elif repeats == 1 and not adds_table:
            state.shuffled[result] = routing, state.resolve_value(updates)
            if result.type.rank == 1 and (formula := state.get_formula(updates)):
                self._inverses[result] = routing, formula
        return True

    def match_unsorted_node(self, node: Node) -> None:
        """Handles a node without sorted operands."""
        state, name = self._state, node.op.name
        if name.startswith("scatter") and (routing := self._find_inverse_indexing(node)):
            table, _, updates = node.inputs  # It sorts, as the gradient of unsorting does.
            if name == "scatter" or is_zero(table):
                rows = routing.emit_before(node, jnp.reshape, [updates], table.type.shape)
                state.record_unsorted(routing, node.outputs[0], rows)
        elif name == "eq" and is_integer(node.inputs[0]):
            self._fold_duplicate_test(node)
        if is_view(node.op) or isinstance(node.op, Elementwise):
            self._follow_inverse(node)

    def _fold_duplicate_test(self, node: Node) -> None:
        """The gradient of `.at[order].set` tests for duplicate indices. A permutation has none."""
        state, (result,) = self._state, node.outputs
        for x, y in (node.inputs, node.inputs[::-1]):
            routing = self._gathered_back.get(state.index.get_origin(x))
            is_equal = (
                bool(routing)
                and x.type == y.type
                and state.find_base_value(x) is state.find_base_value(y)
            )
            if (entry := state.shuffled.get(state.resolve_value(x))) and state.get_bounds(
                result
            ) == (0, 0):
                routing = entry[0]
            elif not is_equal:
                continue
            assert routing
            mask = routing.emit_before(node, jnp.full, [], result.type.shape, is_equal)
            return state.replace_value(routing, result, mask)

    def _follow_inverse(self, node: Node) -> None:
        state, inputs = self._state, list(map(self._state.resolve_value, node.inputs))
        owners = {self._inverses[x][0] for x in inputs if x in self._inverses}
        if len(owners) != 1:
            return
        operands = []
        for x in inputs:
            if x in self._inverses and x.type.size == node.outputs[0].type.size:
                operands.append(self._inverses[x][1])
            elif x.type.size == 1 and (formula := state.get_formula(x)):
                operands.append(formula)
            else:
                return
        formula = state.formulas.make_call(node.op, tuple(operands))
        self._inverses[node.outputs[0]] = owners.pop(), formula


def _repeat_rows(table: Array, shape: Shape, repeats: int) -> Array:
    rows = table.reshape(-1, *shape[1:])
    return jnp.repeat(rows, repeats, axis=0) if repeats > 1 else rows


def _sum_repeated_rows(rows: Array, shape: Shape, repeats: int) -> Array:
    if repeats > 1:
        rows = rows.reshape(-1, repeats, *rows.shape[1:]).sum(1).astype(rows.dtype)
    return rows.reshape(shape)


def find_repeated_source(rows: Value) -> Value | None:
    """The value that `rows` repeats, as `jnp.repeat` does, or None."""
    value, width = rows, math.prod(rows.type.shape[1:])
    while value.producer and is_view(value.producer.node.op):
        if value.producer.node.pins:
            return None
        value = value.producer.node.inputs[0]
    if not value.producer or (node := value.producer.node).op.name != "broadcast_in_dim":
        return None
    (source,), shape = node.inputs, value.type.shape
    sizes = dict(zip(node.op.params["broadcast_dimensions"], source.type.shape))
    broadcast_dims = [dim for dim, size in enumerate(shape) if sizes.get(dim, 1) != size]
    return (
        source
        if len(broadcast_dims) == 1 and math.prod(shape[broadcast_dims[0] + 1 :]) == width
        else None
    )
