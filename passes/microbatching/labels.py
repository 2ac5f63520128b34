"""Propagates the microbatch axis through a region: each op runs before, in or after the loop."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum, auto

import jax
import numpy as np

from ...errors import StrategyError
from ...graph.ir import ControlFlowKind, Node, Value
from ...graph.mutable_graph import (
    ControlFlowOp,
    Region,
    has_effects,
    is_heavy,
    list_inner_values,
    list_op_nodes,
    list_operands,
)
from ...layouts import Layout
from ...ops_info import Fusion, OpInfo, Strategy
from ...ops_info.microbatch import list_microbatch_strategies
from ...ops_info.structural import ReplicatedOp
from .fission import Fission, find_fission

_COUPLES_ROWS = "couples the rows of the batch"


class CouplingError(StrategyError):
    """An op cannot run on one microbatch, and a later matmul depends on that op.

    `labelled_count` is the number of the region's ops before that matmul. If there is a
    `fission`, applying it removes the dependency.
    """

    def __init__(self, reason: str, labelled_count: int, fission: Fission | None = None) -> None:
        super().__init__(reason)
        self.labelled_count, self.fission = labelled_count, fission


class LinkedScanError(StrategyError):
    """A scan uses another's body across the loop boundary. Retry with unlinked scans."""

    def __init__(self, scan: Node | ControlFlowOp) -> None:
        super().__init__(_format_reason(scan, "reads a scan on the other side of the loop"))


def _format_reason(operation: Node | ControlFlowOp, predicate: str) -> str:
    name = operation.op.name if isinstance(operation, Node) else operation.kind.name.lower()
    return f"{name} at {operation.source} {predicate}"


class Phase(Enum):
    BEFORE = auto()
    INSIDE = auto()
    AFTER = auto()


def _find_large_dependents(region: Region, loop_nodes: Collection[Node]) -> set[Value]:
    size = next(node for node in region.ops if node in loop_nodes).outputs[0].type.size
    result: set[Value] = set()
    for operation in region.ops:
        is_cheap = (
            isinstance(operation, Node)
            and not operation.op.is_matmul
            and operation not in loop_nodes
        )
        if is_cheap and any(
            x in result or x.type.size == size for x in (*operation.inputs, *operation.outputs)
        ):
            result.update(operation.outputs)
    return result


def is_zero(value: Value) -> bool:
    while value.producer and value.producer.node.op.name in (
        "broadcast_in_dim",
        "convert_element_type",
    ):
        value = value.producer.node.inputs[0]
    constant = value.constant
    is_known = constant is not None and not isinstance(constant, jax.Array)
    return is_known and not np.any(constant)


class LoopLabels:
    """`layouts` has each value's layout along the microbatch axis: sharded, or a partial sum.

    The loop starts at the first matmul. Cheap ops before it, such as a token count, stay unsplit,
    and the loop slices their results. If `loop_nodes` is given, only those may enter the loop.
    With `separate_sums`, each partial sum term has its own accumulator.
    """

    def __init__(
        self,
        region: Region,
        seeds: Mapping[Value, int],
        count: int,
        loop_nodes: Collection[Node] | None = None,
        separate_sums: bool = False,
    ) -> None:
        self._separate_sums = separate_sums
        self._list_strategies = functools.cache(lambda op: list_microbatch_strategies(op, count))
        self.match_strategy = functools.cache(self._match_strategy)
        self.layouts = {x: make_split_layout(x, dim) for x, dim in seeds.items()}
        self.strategies: dict[Node, Strategy] = {}
        self.phases: dict[Node | ControlFlowOp, Phase] = {}
        self.inside: set[Value] = set()
        self._loop_nodes, self._nested_ops = loop_nodes, set()
        # The values that, if unsplit, would materialize a tensor as large as those of `loop_nodes`.
        self._large_dependents = _find_large_dependents(region, loop_nodes) if loop_nodes else set()
        # The values defined after the loop, each with the reason if it needs the full batch.
        self._after: dict[Value, str | None] = {}
        self._reasons: dict[
            Node | ControlFlowOp, str
        ] = {}  # Why an op cannot run on one microbatch.
        self._rejected: dict[
            ControlFlowOp, list[Node | ControlFlowOp]
        ] = {}  # Such ops in each control-flow op.
        # The values in control-flow regions, which a later scan can use only in the same phase.
        self._inner_values: dict[Phase, set[Value]] = {phase: set() for phase in Phase}
        for operation in region.ops:
            self.phases[operation] = phase = self._assign_phase(operation)
            self._inner_values[phase].update(list_inner_values(operation))

    def can_recompute_slice(self, node: Node) -> bool:
        """Whether the loop may recompute a slice of the result of `node` from operand slices."""
        if len(node.outputs) > 1 or node.pins:
            return False
        if self._loop_nodes is None:
            return True
        size = node.outputs[0].type.size
        expands = node.op.fusion is Fusion.LOOP and all(x.type.size < size for x in node.inputs)
        return expands or node.outputs[0] in self._large_dependents

    def _match_strategy(
        self,
        op: OpInfo,
        input_layouts: tuple[Layout | None, ...],
        output_layout: Layout | None = None,
    ) -> Strategy | None:
        """An input whose layout is None accepts any sharding, but not a partial sum."""
        for strategy in self._list_strategies(op):
            is_match = all(
                actual == expected if actual else not expected.partial
                for actual, expected in zip(input_layouts, strategy.inputs)
            )
            if is_match and output_layout in (None, *strategy.outputs[:1]):
                is_summed = any(y.partial for y in strategy.outputs)
                is_exact = not op.only_moves and all(y.dtype != bool for y in op.outputs)
                if is_exact or not is_summed or any(x.partial for x in strategy.inputs):
                    return strategy
        return None

    def _select_strategy(self, node: Node) -> Strategy | None:
        input_layouts = tuple([self.layouts.get(x) for x in node.inputs])
        strategy = self.match_strategy(node.op, input_layouts)
        if strategy and any(x.partial for x in strategy.inputs):
            grows = node.outputs[0].type.nbytes > max(x.type.nbytes for x in node.inputs)
            # A sum cannot be reduced inside control flow: its terms propagate, float16 as float32.
            must_reduce = grows or self._separate_sums or node.op.has_narrow_floats
            if must_reduce and node not in self._nested_ops:
                return None
        for operand, pin in node.pins if strategy else ():
            assert strategy
            tensor = (*node.op.inputs, *node.op.outputs)[operand]
            shard = (*strategy.inputs, *strategy.outputs)[operand].get_shard_type(
                tensor, strategy.matrix
            )
            if any(
                size % (shard_count or 1)
                for size, shard_count in zip(shard.shape, pin.shard_counts)
            ):
                self._record_reason(
                    node,
                    f"is pinned to the shard counts {pin.shard_counts}, which do not divide one "
                    f"microbatch's shape {shard.shape}",
                )
                return None
        return strategy

    def _assign_phase(self, operation: Node | ControlFlowOp) -> Phase:
        operands = list_operands(operation)
        follows_loop = not self.inside.isdisjoint(operands)
        is_labelled = any(x in self.layouts for x in operands)
        is_eligible = follows_loop or is_heavy(operation)
        has_matmuls = any(node.op.is_matmul for node in list_op_nodes(operation))
        if self._loop_nodes is not None:
            is_eligible, has_matmuls = operation in self._loop_nodes, False
        crosses_loop = not self._inner_values[Phase.BEFORE].isdisjoint(operands)
        if not any(x in self._after for x in operands):
            may_label = is_labelled and (is_eligible or not follows_loop)
            if may_label and crosses_loop and is_eligible:
                raise LinkedScanError(operation)
            if may_label and not crosses_loop:
                if self._label_op(operation, is_eligible):
                    return Phase.INSIDE if is_eligible else Phase.BEFORE
                if has_matmuls and (fission := self._find_fission(operation)):
                    raise CouplingError(self._find_reason(operation), len(self.phases), fission)
                self._discard_labels(operation)
            if not follows_loop and not (has_matmuls and is_labelled):
                return Phase.BEFORE
            if (
                is_eligible
                and not is_labelled
                and isinstance(operation, Node)
                and not operation.op.has_effects
            ):
                self.inside.update(operation.outputs)
                return Phase.INSIDE
        if not self._inner_values[Phase.INSIDE].isdisjoint(operands):
            raise LinkedScanError(operation)
        # The op needs a complete sum, or the full batch.
        reason = next(filter(None, map(self._after.get, operands)), None)
        rows = (x for x in operands if x in self.layouts and (has_matmuls or x in self.inside))
        if reason is None and not all(map(self._is_partial_sum, rows)):
            reason = self._find_reason(operation)
        if reason and has_matmuls:
            raise CouplingError(reason, len(self.phases))
        self._after.update(
            dict.fromkeys((*operation.outputs, *list_inner_values(operation)), reason)
        )
        return Phase.AFTER

    def _find_fission(self, operation: Node | ControlFlowOp) -> Fission | None:
        """A scan that uses no batch rows needs no fission: all of it can run after the loop."""
        uses_rows = any(
            x in self.layouts and not self._is_partial_sum(x) for x in list_operands(operation)
        )
        if (
            isinstance(operation, ControlFlowOp)
            and operation.kind is ControlFlowKind.SCAN
            and uses_rows
        ):
            return find_fission(operation, self._rejected.get(operation, ()), self.layouts)
        return None

    def _discard_labels(self, operation: Node | ControlFlowOp) -> None:
        """Undoes what a failed attempt to label a control-flow op recorded about its regions."""
        for value in list_inner_values(operation):
            self.layouts.pop(value, None)
            self.inside.discard(value)
        for node in list_op_nodes(operation):
            self.strategies.pop(node, None)

    def _record_reason(self, operation: Node | ControlFlowOp, predicate: str) -> None:
        self._reasons[operation] = _format_reason(operation, predicate)

    def _find_reason(self, operation: Node | ControlFlowOp) -> str:
        """Explains why `operation`, which uses batch rows or a sum over them, has no label."""
        if operation in self._reasons:
            return self._reasons[operation]
        operands = list_operands(operation)
        if first_sum := self._find_first_sum(operands):
            uses_only_sums = all(self._is_partial_sum(x) for x in operands if x in self.layouts)
            if operation in self._nested_ops and uses_only_sums:
                total = _format_reason(first_sum, "summed over all microbatches")
                return _format_reason(operation, f"is in a loop or branch, and needs {total}")
            return _format_reason(first_sum, _COUPLES_ROWS)
        if has_effects(operation):
            return _format_reason(
                operation, "has a side effect, which each microbatch would repeat"
            )
        if isinstance(operation, Node) and isinstance(operation.op, ReplicatedOp):
            return _format_reason(operation, "has no sharding rule that splits the batch")
        return _format_reason(operation, _COUPLES_ROWS)

    def _is_partial_sum(self, value: Value) -> bool:
        return value in self.layouts and bool(self.layouts[value].partial)

    def _find_first_sum(self, operands: list[Value]) -> Node | None:
        """Returns the op that starts the sum over the batch on which `operands` depend."""
        pending = [x for x in operands if x in self._after or self._is_partial_sum(x)]
        seen = set(pending)
        while pending:
            if producer := pending.pop().producer:
                node = producer.node
                sum_inputs = [x for x in node.inputs if x in self._after or self._is_partial_sum(x)]
                if not sum_inputs:
                    return node
                pending += [x for x in sum_inputs if x not in seen]
                seen.update(sum_inputs)
        return None

    def _label_op(self, operation: Node | ControlFlowOp, is_inside: bool) -> bool:
        if isinstance(operation, ControlFlowOp):
            layouts = self._label_control_flow(operation)
        elif strategy := self._select_strategy(operation):
            layouts = strategy.outputs
            self.strategies[operation] = strategy
        else:
            layouts = None
        if not is_inside and any(y and y.partial for y in layouts or ()):
            return False  # Before the loop, a sum is already complete.
        for value, layout in zip(operation.outputs, layouts or ()):
            if layout and (layout.partial or layout.split_axes):
                self.layouts[value] = layout
            if is_inside:
                self.inside.add(value)
        return layouts is not None

    def _label_control_flow(self, control_op: ControlFlowOp) -> list[Layout | None] | None:
        """Returns the output layouts. No inner op can run after the loop, so all must be split."""
        input_layouts = [self.layouts.get(x) for x in control_op.inputs]
        if control_op.kind is ControlFlowKind.BARRIER:
            ends_sum = control_op not in self._nested_ops and any(
                x and x.partial for x in input_layouts
            )
            return None if ends_sum else input_layouts
        if control_op.kind is ControlFlowKind.COND:
            if input_layouts[0] or not self._label_regions(control_op):
                return None
            return self._unify_layouts(zip(*(region.results for region in control_op.regions)))
        body, count = control_op.regions[-1], control_op.carry_count
        if any(x and x.partial for x in input_layouts[count:]):
            return None
        if any(x and x.dims[0] for x in input_layouts[count:]):
            self._record_reason(control_op, "iterates over the rows of the batch")
            return None
        self._assume_layouts(
            body.arguments[count:], [x and Layout(x.dims[1:]) for x in input_layouts[count:]]
        )
        carry = input_layouts[:count]
        while True:
            for region in control_op.regions:
                self._assume_layouts(region.arguments[:count], carry)
            is_split = self._label_regions(control_op)
            if (
                result := self._unify_layouts(zip(control_op.inputs[:count], body.results))
            ) is None:
                return None
            if (new_carry := [new or old for new, old in zip(result, carry)]) == carry:
                break
            carry = new_carry
        if not is_split or (
            control_op.kind is ControlFlowKind.WHILE
            and control_op.regions[0].results[0] in self.layouts
        ):
            return None
        stacked = [self.layouts.get(y) for y in body.results[count:]]
        return [*carry, *(y and Layout(((), *y.dims), y.partial) for y in stacked)]

    def _assume_layouts(self, values: list[Value], layouts: list[Layout | None]) -> None:
        self.layouts.update((x, layout) for x, layout in zip(values, layouts) if layout)
        self.inside.update(values)

    def _unify_layouts(self, groups: Iterable[Sequence[Value]]) -> list[Layout | None] | None:
        """Returns the common layout of each group of values, or None if a group has a conflict."""
        result = []
        for values in groups:
            layouts = {self.layouts[x] for x in values if x in self.layouts}
            others = [x for x in values if x not in self.layouts]
            # An unlabelled value is a valid partial sum term only if it is zero.
            if len(layouts) > 1 or (
                any(x.partial for x in layouts) and not all(map(is_zero, others))
            ):
                return None
            result.append(next(iter(layouts), None))
        return result

    def _label_regions(self, control_op: ControlFlowOp) -> bool:
        """Records the reason of the first op that cannot be labelled as that of `control_op`."""
        self._rejected[control_op] = rejected = [
            s for r in control_op.regions for s in self._label_region(r)
        ]
        self._reasons.pop(control_op, None)
        if rejected:
            self._reasons[control_op] = self._find_reason(rejected[0])
        return not rejected

    def _label_region(self, region: Region) -> list[Node | ControlFlowOp]:
        """Labels the ops of `region`, and returns those that cannot run on one microbatch.

        An accumulator's first iteration adds to zeros, so a partial sum is assumed until confirmed.
        """
        rejected: list[Node | ControlFlowOp] = []
        self._nested_ops.update(region.ops)
        for operation in region.ops:
            self.inside.update(operation.outputs)
            if any(x in self.layouts for x in list_operands(operation)):
                if not self._label_op(operation, True):
                    rejected.append(operation)
                    terms = [x for x in operation.inputs if self._is_partial_sum(x)]
                    if (
                        isinstance(operation, Node)
                        and len(terms) == 1
                        and operation.op.structure.linear
                    ):
                        self.layouts[operation.outputs[0]] = Layout.make_replicated(
                            operation.outputs[0].type.rank
                        )._replace(partial=(0,))
            elif has_effects(operation):
                rejected.append(operation)
        return rejected


def make_split_layout(value: Value, dim: int) -> Layout:
    return Layout(tuple((0,) if i == dim else () for i in range(value.type.rank)))
