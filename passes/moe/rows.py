"""Recognizes row-wise ops, and derives the equivalent op on a single row."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ...graph.ir import Value
from ...layouts import Layout
from ...ops_info import OpInfo
from ...ops_info.microbatch import build_microbatch_op, list_microbatch_strategies

# Their results do not depend on the order of the rows that they combine.
_COMBINING = "dot_general", "reduce_sum", "scatter-add"


class RowWise(NamedTuple):
    """`by_row` are the operands whose first dimension indexes rows. Without `op`, it sums rows."""

    by_row: tuple[int, ...]
    op: OpInfo | None


@functools.lru_cache(maxsize=4096)
def match_row_wise(op: OpInfo, row_count: int, operands: tuple[int, ...]) -> RowWise | None:
    """How `op` treats the first dimension of `operands`, or of its results if that is empty."""

    def is_by_row(layout: Layout) -> bool:
        return layout.dims[:1] == ((0,),)

    for strategy in list_microbatch_strategies(op, row_count):
        by_row = tuple(i for i, x in enumerate(strategy.inputs) if x.split_axes)
        if any(x.partial for x in strategy.inputs) or not set(operands) <= set(by_row):
            continue
        if not all(
            is_by_row(strategy.inputs[i]) and op.inputs[i].shape[0] == row_count for i in by_row
        ):
            continue
        if operands and op.name in _COMBINING and strategy.outputs[0].partial:
            return RowWise(by_row, None)
        pairs = zip(strategy.outputs, op.outputs)
        if all(is_by_row(x) and not x.partial and y.shape[0] == row_count for x, y in pairs):
            row_op = build_microbatch_op(op, strategy)
            if len(row_op.inputs) == len(op.inputs):  # Otherwise it depends on the row index.
                return RowWise(by_row, row_op)
    return None


def is_uniform(value: Value, resolve: Callable[[Value], Value]) -> bool:
    """Whether all rows of `value` are equal, as those of a broadcast are."""
    pending, row_count = [value], value.type.shape[0]
    while pending:
        node = (producer := resolve(pending.pop()).producer) and producer.node
        if not node or node.pins or node.op.is_matmul:
            return False
        if not (row_op := match_row_wise(node.op, row_count, ())):
            return False
        pending += [node.inputs[i] for i in row_op.by_row]
    return True


@functools.lru_cache(maxsize=4096)
def clear_sorted_flag(op: OpInfo) -> OpInfo:
    if not op.params.get("indices_are_sorted"):
        return op
    changed = {"indices_are_sorted": False}
    return replace(
        op, apply=functools.partial(op.apply, **changed), params={**op.params, **changed}
    )
