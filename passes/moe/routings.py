"""The analysis state of each sort by expert, and of the values around it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...graph.def_use import DefUseIndex
from ...graph.ir import Node, Value
from ...graph.patterns import Edit
from ...ops_info import OpInfo
from ..traced_calls import emit_call
from .bounds import Bounds, compute_bounds, get_dtype_bounds, is_integer
from .counts import is_view
from .formulas import Formula, FormulaFactory


class RoutedOp(NamedTuple):
    """A node's op on one row. A grouped op uses an expert's weights, or `sums` its rows."""

    op: OpInfo
    by_row: tuple[int, ...]
    is_grouped: bool = False
    sums: bool = False


@dataclass(eq=False)
class Routing(Edit):
    """One sort by expert, and the edit that eliminates it unless `unsupported_reason` is set.

    `nodes` operate on rows in token order. The grouped ones are placeholders that cannot run.
    """

    keys: Value
    key_bounds: Bounds
    is_stable: bool = True
    expert_count: int = 0
    groups: Value | None = None  # Each row's group, unless that is proven to be its key.
    matmuls: list[Node] = field(default_factory=list)  # The original ragged matmuls.
    nodes: dict[Node, RoutedOp] = field(default_factory=dict)
    expert_values: set[Value] = field(default_factory=set)  # Values derived from a matmul's rows.
    key_values: set[Value] = field(default_factory=set)  # Values that depend only on a row's key.
    unsupported_reason: str | None = None

    @property
    def row_count(self) -> int:
        return self.keys.type.size

    @property
    def routes_all(self) -> bool:
        """Whether every key is a valid expert index."""
        return self.has_plain_keys and self.key_bounds[1] < self.expert_count

    @property
    def has_plain_keys(self) -> bool:
        """Whether the key of each expert's rows is that expert's index."""
        return not self.groups and self.key_bounds[0] >= 0

    def emit_before(
        self, anchor: Node, fn: Callable[..., Any], values: list[Value], *static: Any
    ) -> Value:
        return emit_call(self.before[anchor], fn, values, anchor.source, *static)


class SortAnalysis:
    """`unsorted` maps each sorted value to its routing and its rows in token order."""

    def __init__(self, index: DefUseIndex) -> None:
        self.index, self.formulas = index, FormulaFactory()
        self.unsorted: dict[Value, tuple[Routing, Value]] = {}
        self.equals: dict[Value, Value] = {}
        self.shuffled: dict[Value, tuple[Routing, Value]] = {}  # Scattered by the permutation.

    def resolve_value(self, value: Value) -> Value:
        value = self.index.get_origin(value)
        return self.equals.get(value, value)

    def get_formula(self, value: Value) -> Formula | None:
        """Returns None unless `value` is constant."""
        return self.formulas.from_value(value, self.resolve_value)

    def get_bounds(self, value: Value) -> Bounds:
        def unshuffle_value(value: Value) -> Value:
            value = self.resolve_value(value)
            return self.shuffled[value][1] if value in self.shuffled else value

        return compute_bounds(value, unshuffle_value)

    def find_base_value(self, value: Value) -> Value:
        """The earliest value that has the same elements in the same order."""
        while True:
            value = self.resolve_value(value)
            value = self.index.duplicates.get(value, value)
            node = value.producer and value.producer.node
            if not node or not (is_view(node.op) or self._is_exact_cast(node)):
                return value
            value = node.inputs[0]

    def _is_exact_cast(self, node: Node) -> bool:
        operands = *node.inputs, *node.outputs
        if node.op.name != "convert_element_type" or not all(map(is_integer, operands)):
            return False
        (minimum, maximum), (low, high) = (
            self.get_bounds(operands[0]),
            get_dtype_bounds(operands[1].type.dtype),
        )
        return low <= minimum and maximum <= high

    def record_unsorted(self, routing: Routing, value: Value, unsorted: Value) -> None:
        self.unsorted[value] = routing, unsorted
        if is_integer(unsorted) and self.find_base_value(unsorted) is self.find_base_value(
            routing.keys
        ):
            routing.key_values.add(unsorted)

    def replace_value(self, routing: Routing, old: Value, new: Value) -> None:
        routing.replacements[old] = self.equals[old] = new
