"""The experts of a dropless MoE, forward or backward, as one op on rows in token order."""

import functools
import itertools
import math
import zlib
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ...._support.lazy import jax, jnp
from ....cluster import Collective
from ....cost_model import ComputeUnit, UnitKind, Work
from ....device_kernels.grouped_matmul import work_counts as costs
from ....device_kernels.grouped_matmul.batches import LocalExperts, Rows, rank_rows
from ....device_kernels.grouped_matmul.body import Body, InputKind
from ....device_kernels.grouped_matmul.capacities import (
    CAPACITY_FACTOR,
    Capacities,
    choose_capacities,
    is_later_round_likely,
)
from ....device_kernels.grouped_matmul.dispatch import dispatch_rows
from ....layouts import Array, Axes, DeviceMatrix, Exchange, Group, Layout, TensorType
from ...base import OpInfo, Shard
from ...kernel import jit_kernel
from ...registry import from_kernel
from ...rule import Cut, Dim, Factor, Rule
from ...strategy import Strategy
from .expert_bodies import shard_hidden_dim

_INDEX = np.dtype(np.int32)


class RoutedExperts(OpInfo):
    """Runs a body on each row, with the weights of the row's expert.

    The inputs are the body's inputs, each row's expert index and the restored values. The outputs
    are the results, the sums and the saved values. A negative index selects expert 0, and an index
    past the last expert yields zeros. The factors are the tokens, the experts and the hidden
    dimension. Over mesh axes that shard both experts and tokens, rows are sent to their experts.
    Over axes that shard only the experts, the results are partial sums.

    Saved values are in batch order, which depends on the strategy. They are followed by a tag that
    identifies the strategy, and an op that restores them under another strategy recomputes them.
    """

    is_matmul = True

    @property
    def body(self) -> Body:
        return self.params["body"]

    @property
    def expert_count(self) -> int:
        return self.params["experts"]

    @property
    def token_count(self) -> int:
        return self.params["tokens"]

    @property
    def row_count(self) -> int:
        return self.inputs[len(self.body.inputs)].size

    @functools.cached_property
    def _hidden_layouts(self) -> list[Layout] | None:
        size = self.body.hidden_size
        min_factor = next((n for n in range(2, size + 1) if size % n == 0), None)
        result = shard_hidden_dim(self.body, min_factor) if min_factor else None
        return result and result[1]

    def can_shard_hidden(self, shard_count: int) -> bool:
        result = shard_hidden_dim(self.body, shard_count)
        return shard_count == 1 or (result is not None and result[1] == self._hidden_layouts)

    def declare(self) -> Rule:
        body, layouts = self.body, self._hidden_layouts
        tokens = Factor(Cut.SUM if body.sums else Cut.FREE, self.token_count)
        experts = Factor(Cut.EXCHANGE, self.expert_count)
        hidden = Factor(Cut.SUM if layouts else Cut.NEVER, body.hidden_size)

        def get_dims(value: int) -> list[Dim]:
            dim_axes = layouts[value].dims if layouts else [()] * body.types[value].rank
            return [hidden if axes else None for axes in dim_axes]

        def get_operand_dims(value: int, kind: InputKind) -> list[Dim]:
            if kind is InputKind.ROW:
                return [tokens, *get_dims(value)[1:]]
            return [*[experts] * (kind is InputKind.EXPERT), *get_dims(value)]

        def list_saved_dims(values: Sequence[int]) -> list[list[Dim]]:
            result = [[experts, None, hidden if hidden in get_dims(i) else None] for i in values]
            return [*result, [tokens]] if values else []

        inputs = [get_operand_dims(i, kind) for i, (kind, _) in enumerate(body.inputs)]
        outputs = [get_operand_dims(i, InputKind.ROW) for i in body.results]
        outputs += [get_operand_dims(i, InputKind.EXPERT) for i in body.sums]
        return Rule(
            [*inputs, [tokens], *list_saved_dims(body.restored)],
            [*outputs, *list_saved_dims(body.saved)],
            grid=[tokens, experts, hidden],
        )

    def derive_strategy(self, matrix: DeviceMatrix, axes: Sequence[Axes]) -> Strategy:
        (tokens, experts, hidden), body = axes, self.body
        _, axes, inputs, outputs = super().derive_strategy(matrix, axes)
        replicas = tuple(axis for axis in tokens if axis not in experts)
        expert_only_axes = tuple(axis for axis in experts if axis not in tokens)

        def add_partial_axes(layout: Layout, value: int, partial_axes: Axes) -> Layout:
            is_term = self._hidden_layouts and self._hidden_layouts[value].partial
            return Layout(layout.dims, tuple(sorted((*partial_axes, *(hidden if is_term else ())))))

        def list_saved_layouts(layouts: Sequence[Layout]) -> list[Layout]:
            result = [Layout((experts, replicas, x.dims[-1])) for x in layouts[:-1]]
            return [*result, *(x.reduced for x in layouts[-1:])]

        input_count, output_count = len(body.inputs) + 1, len(body.results) + len(body.sums)
        partial_axes_list = [expert_only_axes] * len(body.results) + [replicas] * len(body.sums)
        results = map(add_partial_axes, outputs, (*body.results, *body.sums), partial_axes_list)
        inputs = *inputs[:input_count], *list_saved_layouts(inputs[input_count:])
        return Strategy(
            matrix, axes, inputs, (*results, *list_saved_layouts(outputs[output_count:]))
        )

    def list_strategies(
        self, matrix: DeviceMatrix, partial_inputs: Collection[int] = (), any_order: bool = False
    ) -> tuple[Strategy, ...]:
        return _list_strategies(self, matrix)

    def list_private_outputs(self) -> range:
        return range(len(self.body.results) + len(self.body.sums), len(self.outputs))

    def can_return_partial_sums(self, partial_inputs: Collection[int]) -> bool:
        return True

    def get_local_config(self, shard: Shard) -> tuple[Body, Capacities, Group]:
        """This device's body and capacities, and the group with which it exchanges rows."""
        matrix, (tokens, experts, hidden), _, _ = shard.strategy
        body, _ = shard_hidden_dim(self.body, matrix.count_devices(hidden)) or (self.body, None)
        group = Group(matrix, tuple(axis for axis in experts if axis in tokens))
        rows = shard.inputs[len(body.inputs)].size
        mean = Fraction(rows * group.size, self.expert_count)
        batch = math.floor(CAPACITY_FACTOR * mean) if body.saved or body.restored else None
        local_count = self.expert_count // matrix.count_devices(experts)
        return body, choose_capacities(rows, group.size, local_count, float(mean), batch), group

    def kernel(self, shard: Shard, *inputs: Array) -> Any:
        return jit_kernel(run_experts)(shard, *inputs)

    def run_local_experts(self, shard: Shard, *inputs: Array) -> list[Array]:
        (body, sizes, group), (matrix, axes, _, layouts) = (
            self.get_local_config(shard),
            shard.strategy,
        )
        expert_indices, *stored = inputs[len(body.inputs) :]
        rows = {
            i: Rows(inputs[i], sizes.rows // len(inputs[i]))
            for i in body.list_inputs(InputKind.ROW)
        }
        tables = {i: inputs[i] for i in body.list_inputs(InputKind.EXPERT, InputKind.ALL)}
        widened_sums = [i for i, y in zip(body.sums, layouts[len(body.results) :]) if y.partial]
        experts, count = LocalExperts(body, tables, sizes, widened_sums), sizes.experts * group.size

        expert_indices = jnp.maximum(expert_indices, 0)
        if not group.axes:
            expert_indices -= Group(matrix, axes[1]).get_position() * count
        assignments, counts = rank_rows(
            jnp.where((expert_indices < 0) | (expert_indices > count), count, expert_indices), count
        )
        tag = zlib.crc32(repr([[(a, matrix.sizes[a]) for a in x] for x in axes]).encode()) >> 1
        restored = [_unpack_saved(x, sizes, body.types[i]) for i, x in zip(body.restored, stored)]
        is_batched = stored[-1][0] == tag if stored else True
        run = functools.partial(dispatch_rows, experts, group) if group.axes else experts.run_rows
        outputs, saved = run(rows, assignments, counts, restored, is_batched)
        packed = list(map(_pack_saved, saved, shard.outputs[len(body.results) + len(body.sums) :]))
        tags = [jnp.full(shard.outputs[-1].shape, tag, _INDEX)] if saved else []
        return [*outputs.results, *outputs.sums, *packed, *tags]

    def exchanges(self, shard: Shard) -> list[Exchange]:
        body, sizes, group = self.get_local_config(shard)
        rounds = [(True, sizes.first_round)] * bool(sizes.batch)
        rounds += [(False, sizes.later_round)] * is_later_round_likely(sizes)
        sent = [
            Exchange(Collective.ALL_TO_ALL, group.axes, group.size * width * body.types[i].nbytes)
            for is_batch, width in rounds
            for i in (*body.find_dependencies(is_batch).rows, *body.results)
        ]
        return [
            Exchange(Collective.ALL_GATHER, group.axes, self.expert_count * _INDEX.itemsize),
            *sent,
        ]

    def flops(self) -> float:
        """Excludes empty rows."""
        return self.row_count * sum(
            x.op.flops() for x, _ in self.body.find_dependencies(True).steps if x.op.is_matmul
        )

    @property
    def compute_unit(self) -> ComputeUnit:
        dtypes = (x.dtype for op, *_ in self.body.steps if op.is_matmul for x in op.inputs[:2])
        return ComputeUnit(UnitKind.MATMUL, tuple(dtypes))

    def count_work(self, shard: Shard) -> Work:
        body, sizes, _ = self.get_local_config(shard)
        return costs.count_work(body, sizes)


@functools.lru_cache(maxsize=1024)
def _list_strategies(op: RoutedExperts, matrix: DeviceMatrix) -> tuple[Strategy, ...]:
    """An axis shards no factor, one, or tokens and experts. All expert axes send rows, or none."""
    result = []
    for roles in itertools.product([(), (0,), (1,), (0, 1), (2,)], repeat=len(matrix.axes)):
        axes = [tuple(a for a, role in zip(matrix.axes, roles) if i in role) for i in range(3)]
        divides = all(n % matrix.count_devices(x) == 0 for n, x in zip(op.structure.sizes, axes))
        is_mixed = (1,) in roles and (0, 1) in roles
        if divides and not is_mixed and op.can_shard_hidden(matrix.count_devices(axes[2])):
            result.append(op.derive_strategy(matrix, axes))
    return tuple(result)


def run_experts(shard: Shard, *inputs: Array) -> list[Array]:
    op: RoutedExperts = shard.op
    return op.run_local_experts(shard, *inputs)


def _list_saved_types(
    rows: Sequence[TensorType], count: int, tokens: int, rows_per_token: int
) -> list[TensorType]:
    """An expert's capacity is proportional to `tokens`, so it shards whenever the tokens do."""
    result = [
        x.shaped((count, tokens, math.ceil(CAPACITY_FACTOR * rows_per_token * x.size / count)))
        for x in rows
    ]
    return [*result, TensorType((tokens,), _INDEX)] if rows else []


def _pack_saved(batch: Array, tensor: TensorType) -> Array:
    flat = jax.lax.collapse(batch, 1)
    padding = math.prod(tensor.shape[1:]) - flat.shape[1]
    return jnp.pad(flat, [(0, 0), (0, padding)]).reshape(tensor.shape)


def _unpack_saved(stored: Array, sizes: Capacities, row: TensorType) -> Array:
    flat = jax.lax.collapse(stored, 1)[:, : sizes.batch * row.size]
    return flat.reshape(sizes.experts, sizes.batch, *row.shape[1:])


@functools.lru_cache(maxsize=1024)
def build_routed_experts(
    body: Body, inputs: tuple[TensorType, ...], count: int, tokens: int
) -> RoutedExperts:
    """The last of `inputs` has the rows' expert indices. Equal layers share one op-info."""
    rows, types = inputs[-1].size, body.types
    restored, saved = (
        _list_saved_types([types[i] for i in values], count, tokens, rows // tokens)
        for values in (body.restored, body.saved)
    )
    results = [types[i].shaped((rows, *types[i].shape[1:])) for i in body.results]
    sums = [types[i].shaped((count, *types[i].shape)) for i in body.sums]
    op = from_kernel(
        RoutedExperts,
        [*inputs, *restored],
        [*results, *sums, *saved],
        body=body,
        experts=count,
        tokens=tokens,
    )
    assert isinstance(op, RoutedExperts)
    op.name = "experts_gradient" if body.sums or body.restored else "experts"
    return op
