"""An expert's computation, as a list of ops on one row."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from ..._support.lazy import jax, jnp
from ...layouts import Array, TensorType


class InputKind(Enum):
    """Whether an input of a body has one entry per row, one per expert, or is shared."""

    ROW = auto()
    EXPERT = auto()
    ALL = auto()


class RowOp(NamedTuple):
    """`op` accepts one row, as a leading dimension of 1. If `sums`, it sums an expert's rows."""

    op: Any  # An op-info.
    operands: tuple[int, ...]
    sums: bool = False


@dataclass(frozen=True)
class Body:
    """Values are indexed: first the inputs, then the outputs of each op.

    A body returns `results` per row and `sums` per expert. For the batch's rows it also returns
    `saved`, which a later body accepts as `restored` instead of recomputing them.
    """

    inputs: tuple[tuple[InputKind, TensorType], ...]
    steps: tuple[RowOp, ...]
    results: tuple[int, ...] = ()
    sums: tuple[int, ...] = ()
    saved: tuple[int, ...] = ()
    restored: tuple[int, ...] = ()

    @functools.cached_property
    def types(self) -> list[TensorType]:
        return [*(x for _, x in self.inputs), *(y for step in self.steps for y in step.op.outputs)]

    @functools.cached_property
    def output_indices(self) -> list[range]:
        """The indices of each op's outputs."""
        ranges, start = [], len(self.inputs)
        for step in self.steps:
            ranges.append(range(start, start := start + len(step.op.outputs)))
        return ranges

    def list_inputs(self, *kinds: InputKind) -> list[int]:
        return [i for i, (kind, _) in enumerate(self.inputs) if kind in kinds]

    def find_dependencies(self, is_batch: bool) -> "Dependencies":
        """The ops and inputs to evaluate. Only the batch can read restored values."""
        known = set(self.restored * is_batch)
        required, steps = {*self.results, *self.sums, *self.saved * is_batch} - known, []
        for step, outputs in zip(reversed(self.steps), reversed(self.output_indices)):
            if not required.isdisjoint(outputs):
                steps.append((step, outputs))
                required.update(set(step.operands) - known)
        return Dependencies(
            steps[::-1], [i for i in self.list_inputs(InputKind.ROW) if i in required]
        )

    def compute_values(
        self,
        known: Mapping[int, Array],
        is_valid: Array,
        is_batch: bool,
        widened_sums: Collection[int] = (),
    ) -> dict[int, Array]:
        """Computes all values for one expert. Padding rows must be zero, and add to no sum.

        The sums in `widened_sums` are returned in the dtype of partial sum terms.
        """
        values, tables = dict(known), set(self.list_inputs(InputKind.EXPERT, InputKind.ALL))
        are_zeroed = set(known) - tables
        for step, outputs in self.find_dependencies(is_batch).steps:
            for i in step.operands:
                if step.op.is_matmul and i not in are_zeroed and i not in tables:
                    values[i] = _zero_padding_rows(values[i], is_valid)
                    are_zeroed.add(i)
            operands = [values[i] for i in step.operands]
            if step.sums:
                rows = (
                    _zero_padding_rows(x, is_valid) if i in tables else x
                    for i, x in zip(step.operands, operands)
                )
                dtype = self.types[outputs[0]].dtype
                terms = (
                    self.types[outputs[0]].term_type.dtype if outputs[0] in widened_sums else dtype
                )
                values[outputs[0]] = step.op.apply(*rows, preferred_element_type=terms)
            else:
                axes = [None if i in tables else 0 for i in step.operands]
                values.update(zip(outputs, _map_over_rows(step.op, operands, axes, len(is_valid))))
                are_zeroed.update(outputs if step.op.is_matmul and axes[0] == 0 else ())
        return values

    @property
    def hidden_size(self) -> int:
        """The size of the last dimension of the first matmul's result."""
        return next(step.op.outputs[0].shape[-1] for step in self.steps if step.op.is_matmul)


class Dependencies(NamedTuple):
    steps: list[tuple[RowOp, range]]
    rows: list[int]  # The per-row inputs that must be gathered.


def _zero_padding_rows(rows: Array, is_valid: Array) -> Array:
    return jnp.where(
        jnp.expand_dims(is_valid, range(1, rows.ndim)), rows, jnp.zeros((), rows.dtype)
    )


def _map_over_rows(
    op: Any, operands: Sequence[Array], axes: Sequence[int | None], count: int
) -> list[Array]:
    def run_on_row(*xs: Array) -> list[Array]:
        return [
            y[0] for y in op.run_unsharded(*(x if a is None else x[None] for x, a in zip(xs, axes)))
        ]

    return jax.vmap(run_on_row, tuple(axes), axis_size=count)(*operands)
