"""Named ops that update rows or reduce segments. Each is a scatter with its inputs rearranged."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...._support.lazy import jnp, lax
from ....cost_model import Count
from ....device_kernels.extrema import get_extremum_identity
from ....device_kernels.indices import to_signed, wrap_negative_indices
from ....layouts import Array, Exchange, TensorType
from ...attributes import require, to_index_type
from ...base import OpInfo, Shard
from ...registry import named
from ...rule import Rule
from .gather import GatherDims
from .scatter import Scatter, ScatterAdd, ScatterMax, ScatterMin, ScatterSub


class RowScatterOp(OpInfo):
    """Runs `params["scatter"]` on the result of `params["operands"](*inputs)`."""

    takes_any_float = True

    @property
    def scatter(self) -> Scatter:
        return self.params["scatter"]

    @cached_property
    def widened(self) -> OpInfo:
        return replace(super().widened, params={**self.params, "scatter": self.scatter.widened})

    def _make_scatter_shard(self, shard: Shard) -> Shard:
        axes = [shard.get_group(f).axes if f in self.factors else () for f in self.scatter.factors]
        return Shard(self.scatter, self.scatter.derive_strategy(shard.strategy.matrix, axes))

    def kernel(self, shard: Shard, *inputs: Array) -> Any:
        return self._make_scatter_shard(shard).run(*self.params["operands"](*inputs))

    def exchanges(self, shard: Shard) -> list[Exchange]:
        return self._make_scatter_shard(shard).exchanges()

    def check_support(self, shard: Shard) -> str | None:
        return self._make_scatter_shard(shard).check_support()

    def flops(self) -> float:
        return self.scatter.flops()


class RowUpdate(RowScatterOp):
    updates_in_place = True

    def declare(self) -> Rule:
        table, indices, updates = self.scatter.rule.inputs
        return Rule([table, indices[:-1], updates], [table])

    def count_traffic_bytes(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return self.scatter.count_traffic_bytes(inputs, outputs)


class SegmentReduce(RowScatterOp):
    def declare(self) -> Rule:
        table, indices, updates = self.scatter.rule.inputs
        return Rule([updates, indices[:-1]], [[None, *table[1:]]])


def _build_row_scatter(info: type[Scatter], table: TensorType, rows: TensorType) -> Scatter:
    updates = table.shaped((*rows.shape, *table.shape[1:]))
    numbers = GatherDims(tuple(range(rows.rank, updates.rank)), (0,), (0,))
    params = {"dimension_numbers": numbers, "mode": "drop"}

    def apply_op(*operands: Array, **overrides: Any) -> Array:
        local = params | {"dimension_numbers": lax.ScatterDimensionNumbers(*numbers)} | overrides
        return getattr(lax, info.lax_name)(*operands, **local)

    return info([table, rows.shaped((*rows.shape, 1)), updates], [table], apply_op, params)


def _wrap_row_scatter(
    info: type[RowScatterOp],
    inputs: list[TensorType],
    scatter: Scatter,
    make_operands: Callable[..., Any],
) -> OpInfo:
    params = {"scatter": scatter, "operands": make_operands}
    return info(inputs, scatter.outputs, lambda *xs: scatter.apply(*make_operands(*xs)), params)


def _register_row_update(name: str, info: type[Scatter]) -> None:
    @named(name)
    def build_op(x: TensorType, indices: TensorType, updates: TensorType) -> OpInfo:
        require(x.rank, "updates rows, but input 0 is a scalar")
        indices = to_index_type(indices)
        scatter = _build_row_scatter(info, x, indices)
        require(
            updates.shape == scatter.inputs[2].shape,
            f"{indices} rows of {x} need updates of {scatter.inputs[2]}, but they are {updates}",
        )

        def make_operands(table: Array, rows: Array, updates: Array) -> tuple[Array, ...]:
            return (
                table,
                wrap_negative_indices(rows, x.shape[0])[..., None],
                updates.astype(table.dtype),
            )

        return _wrap_row_scatter(RowUpdate, [x, indices, updates], scatter, make_operands)


def _register_segment_reduction(name: str, info: type[Scatter]) -> None:
    @named(name)
    def build_op(x: TensorType, segment_ids: TensorType, *, num_segments: int) -> OpInfo:
        ids = to_index_type(segment_ids)
        require(x.shape[: ids.rank] == ids.shape, f"the ids {ids} must match the start of {x}")
        require(num_segments >= 1, f"num_segments is {num_segments}, but must be 1 or more")
        scatter = _build_row_scatter(info, x.shaped((num_segments, *x.shape[ids.rank :])), ids)

        def make_operands(x: Array, rows: Array) -> tuple[Array, ...]:
            identity = (
                get_extremum_identity(x.dtype, info.is_max) if issubclass(info, ScatterMax) else 0
            )
            table = jnp.full((num_segments, *x.shape[ids.rank :]), identity, x.dtype)
            return table, to_signed(rows)[..., None], x

        return _wrap_row_scatter(SegmentReduce, [x, ids], scatter, make_operands)


_register_row_update("ScatterUpdate", Scatter)
_register_row_update("ScatterAdd", ScatterAdd)
_register_row_update("ScatterSub", ScatterSub)
_register_segment_reduction("UnsortedSegmentSum", ScatterAdd)
_register_segment_reduction("UnsortedSegmentMin", ScatterMin)
_register_segment_reduction("UnsortedSegmentMax", ScatterMax)
