"""Global value numbering of a mutable graph: finds equal values, across recomputations."""

from collections.abc import Hashable

from ..ir import ControlFlowKind, Node, Value
from ..mutable_graph import ControlFlowOp, MutableGraph, Region


def find_duplicate_values(graph: MutableGraph) -> dict[Value, Value]:
    """Maps each value that repeats an earlier one to the earliest, which its users could use.

    Looks through checkpoint barriers, and from a scan's body into an earlier scan of the same
    length. A value that `jax.checkpoint` recomputes in the backward pass thus maps to its original.
    """
    numbering = _Numbering()
    numbering.visit_region(graph.body, ())
    return numbering.duplicates


class _Numbering:
    def __init__(self) -> None:
        self.duplicates: dict[Value, Value] = {}
        self._seen: dict[Hashable, list[Value]] = {}

    def _get_original(self, value: Value) -> Value:
        return self.duplicates.get(value, value)

    def _number_values(self, values: list[Value], *key: Hashable) -> None:
        if (earlier := self._seen.setdefault(key, values)) is not values:
            self.duplicates.update(zip(values, earlier))

    def _number_results(
        self, values: list[Value], loops: tuple[Hashable, ...], *key: Hashable
    ) -> None:
        """JAX hoists loop invariants out of a scan, but not out of a checkpoint."""
        prefixes = (loops[:depth] for depth in range(len(loops)))
        self._number_values(
            values, next((x for x in prefixes if (x, *key) in self._seen), loops), *key
        )

    def visit_region(self, region: Region, loops: tuple[Hashable, ...]) -> None:
        """`loops` has one key per enclosing op: a scan's length, or else that op's region."""
        for operation in region.ops:
            inputs = [self._get_original(x) for x in operation.inputs]
            if isinstance(operation, Node):
                if not operation.op.has_effects:
                    self._number_results(
                        operation.outputs, loops, operation.op, operation.pins, *inputs
                    )
            elif operation.kind is ControlFlowKind.BARRIER:
                if operation.params.get("checkpoint"):
                    self.duplicates.update(zip(operation.outputs, inputs))
            elif operation.kind is ControlFlowKind.SCAN:
                self._visit_scan(operation, inputs, (*loops, operation.params["length"]))
            else:
                for inner in operation.regions:
                    self.visit_region(inner, (*loops, inner))

    def _visit_scan(
        self, scan: ControlFlowOp, inputs: list[Value], loops: tuple[Hashable, ...]
    ) -> None:
        (body,) = scan.regions
        for inner, outer in [*zip(body.arguments, inputs)][scan.carry_count :]:
            self._number_values([inner], loops, outer)
        self.visit_region(body, loops)
        for inner, outer in [*zip(body.results, scan.outputs)][scan.carry_count :]:
            self._seen.setdefault((loops, outer), [self._get_original(inner)])
