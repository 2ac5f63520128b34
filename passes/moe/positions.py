"""Values that depend on a row's position in the sorted order. Only the keys are sorted."""

from collections.abc import Hashable

import jax.numpy as jnp

from ...graph.ir import Node, Value
from ...graph.mutable_graph import create_node
from ...layouts import Array
from .routings import Routing, SortAnalysis
from .rows import clear_sorted_flag, is_uniform, match_row_wise

_MAX_DEPTH = 16  # A mask or a bias is a few ops away from its indices.


class SortedPositions:
    """Inserts values before the node `anchor`, and shares them within the same loops."""

    def __init__(self, state: SortAnalysis) -> None:
        self._state = state
        self._cache: dict[Hashable, Value] = {}

    def _emit_positions(self, routing: Routing, anchor: Node) -> Value:
        if (key := (routing, self._state.index.get_loop_keys(anchor))) not in self._cache:
            self._cache[key] = routing.emit_before(anchor, _compute_positions, [routing.keys])
        return self._cache[key]

    def emit_groups(self, routing: Routing, anchor: Node, sizes: Value) -> Value:
        """The group index of each row, for arbitrary `sizes`."""
        return routing.emit_before(
            anchor, _compute_groups, [self._emit_positions(routing, anchor), sizes]
        )

    def unsort_value(self, routing: Routing, anchor: Node, value: Value, depth: int = 0) -> Value:
        """The rows of `value` in token order. Permutes indices rather than gathered data."""
        state, value = self._state, self._state.resolve_value(value)
        owner, unsorted = state.unsorted.get(value, (None, value))
        if (owner is routing and unsorted not in routing.expert_values) or is_uniform(
            value, state.resolve_value
        ):
            return unsorted if owner is routing else value
        if (key := (routing, state.index.get_loop_keys(anchor), value)) in self._cache:
            return self._cache[key]
        node, output_index = value.producer or (None, 0)
        is_light = node and depth < _MAX_DEPTH and not node.pins and not node.op.is_matmul
        if (
            node
            and is_light
            and (row_op := match_row_wise(clear_sorted_flag(node.op), routing.row_count, ()))
        ):
            inputs = [
                self.unsort_value(routing, anchor, x, depth + 1) if i in row_op.by_row else x
                for i, x in enumerate(node.inputs)
            ]
            routing.before[anchor].append(
                new := create_node(clear_sorted_flag(node.op), inputs, node.source)
            )
            self._cache[key] = new.outputs[output_index]
        else:
            self._cache[key] = routing.emit_before(
                anchor, _gather_rows, [value, self._emit_positions(routing, anchor)]
            )
        return self._cache[key]


def _compute_positions(keys: Array) -> Array:
    rows = jnp.arange(len(keys), dtype="int32")
    return jnp.zeros_like(rows).at[jnp.argsort(keys)].set(rows, unique_indices=True)


def _compute_groups(positions: Array, sizes: Array) -> Array:
    return jnp.sum(jnp.cumsum(sizes, dtype="int32") <= positions[:, None], 1, dtype="int32")


def _gather_rows(table: Array, positions: Array) -> Array:
    return table.at[positions].get(mode="promise_in_bounds", wrap_negative_indices=False)
