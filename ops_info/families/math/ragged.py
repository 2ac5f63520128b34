"""Ragged matmuls, which multiply each consecutive group of rows by a different matrix."""

import functools

from ...._support.lazy import jax, jnp, lax
from ....cost_model import KernelWork, Work
from ....device_kernels.grouped_matmul import work_counts as costs
from ....device_kernels.grouped_matmul.batches import (
    Assignments,
    LocalExperts,
    Rows,
    compute_offsets,
    gather_or_zero,
)
from ....device_kernels.grouped_matmul.body import Body, InputKind, RowOp
from ....device_kernels.grouped_matmul.capacities import Capacities, choose_capacities
from ....layouts import Array
from ...attributes import resize_dims
from ...base import Shard
from ...registry import primitive
from ...rule import Cut, Dim, Rule, factors
from ..nn.expert_bodies import build_matmul
from .matmul import Contraction


@primitive("ragged_dot_general")
class RaggedDot(Contraction):
    """If the ragged dimension is sharded, each device clips the group sizes to its local rows."""

    takes_any_float = False  # The kernel widens its own results.

    @property
    def _ragged_dim(self) -> int:
        return self.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions[0]

    def declare(self) -> Rule:
        numbers, (left, right, sizes) = self.params["ragged_dot_dimension_numbers"], self.inputs
        (a_contracted, b_contracted), (a_batch, b_batch) = numbers.dot_dimension_numbers
        a = factors(left.rank, Cut.SUM, only=a_contracted)
        groups = numbers.rhs_group_dimensions
        b: list[Dim] = [None if i in groups else f for i, f in enumerate(factors(right.rank))]
        for i, j in zip((*a_contracted, *a_batch), (*b_contracted, *b_batch)):
            b[j] = a[i]
        free = [dim for dim in (*a, *b) if dim and (dim in a) != (dim in b)]
        result = [*[None] * (self._ragged_dim in a_contracted), *(a[i] for i in a_batch), *free]
        # The sizes of the groups may differ along the dimensions before the ragged one.
        if sizes.rank > 1:
            for factor in a:
                factor.cut = Cut.NEVER
        return Rule([a, b, [None] * sizes.rank], [result])

    @property
    def contracts_rows(self) -> bool:
        """Whether the ragged dimension is contracted, as in the gradient of the matrices."""
        (contracted, _), _ = self.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
        return self._ragged_dim in contracted

    @property
    def group_dim(self) -> int | None:
        """The group dimension of the right operand; None if the ragged dimension is contracted."""
        return next(iter(self.params["ragged_dot_dimension_numbers"].rhs_group_dimensions), None)

    @property
    def contracting_dims(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        (left, right), _ = self.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
        return tuple(left), tuple(right)

    @property
    def uses_grouped_kernel(self) -> bool:
        """Whether the grouped kernel supports it. If not, XLA multiplies each row by all groups."""
        _, (batch, _) = self.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
        is_empty = not all(x.size for x in (*self.inputs, *self.outputs))
        return not batch and self.inputs[2].rank == 1 and not is_empty

    @property
    def is_plain_ragged_dot(self) -> bool:
        """Whether it is `lax.ragged_dot` or one of its gradients."""
        ranks = [x.rank for x in (*self.inputs[:2], *self.outputs)]
        if self.contracts_rows:
            return (
                self.uses_grouped_kernel
                and ranks == [2, 2, 3]
                and self.contracting_dims == ((0,), (0,))
            )
        return self.uses_grouped_kernel and ranks == [2, 3, 2] and self.contracting_dims[0] == (1,)

    def _build_local_body(self, shard: Shard) -> tuple[Body, Capacities]:
        """Returns the per-group matmul, row and group dimensions leading, and its capacities."""
        (left, right, sizes), (lhs_dims, rhs_dims) = shard.inputs, self.contracting_dims
        rows, group_count = left.shape[self._ragged_dim], sizes.size
        row = left.shaped((1, *resize_dims(left, [self._ragged_dim], None).shape))
        lhs_dims = tuple(
            0 if d == self._ragged_dim else d + (d < self._ragged_dim) for d in lhs_dims
        )
        other = resize_dims(right, [self._rhs_leading_dim], None)
        if self.contracts_rows:
            other = other.shaped((1, *other.shape))
            rhs_dims = tuple(
                0 if d == self._rhs_leading_dim else d + (d < self._rhs_leading_dim)
                for d in rhs_dims
            )
        else:
            rhs_dims = tuple(d - (d > self._rhs_leading_dim) for d in rhs_dims)
        is_partial = shard.strategy.outputs[0].partial and not self.contracts_rows
        dtype = (self.outputs[0].term_type if is_partial else self.outputs[0]).dtype
        op = build_matmul(row, other, (lhs_dims, rhs_dims), dtype, self.params["precision"])
        inputs = (
            (InputKind.ROW, row),
            (InputKind.ROW if self.contracts_rows else InputKind.EXPERT, other),
        )
        outputs = {"sums" if self.contracts_rows else "results": (2,)}
        body = Body(inputs, (RowOp(op, (0, 1), self.contracts_rows),), **outputs)
        # A row shard contains few of the groups, so a batch over all groups would be nearly empty.
        batch = 0 if shard.along(self._ragged_dim).axes else None
        return body, choose_capacities(
            rows, 1, group_count, rows / group_count, batch, self._row_count / group_count
        )

    @property
    def _row_count(self) -> int:
        return self.inputs[0].shape[self._ragged_dim]

    @property
    def _rhs_leading_dim(self) -> int:
        """The group dimension of the right operand or, if it has none, its ragged dimension."""
        lhs_dims, rhs_dims = self.contracting_dims
        return (
            rhs_dims[lhs_dims.index(self._ragged_dim)] if self.group_dim is None else self.group_dim
        )

    def kernel(self, shard: Shard, a: Array, b: Array, sizes: Array) -> Array:
        if self.uses_grouped_kernel or shard.along(self._ragged_dim).axes:
            ends = jnp.cumsum(sizes, dtype="int32") - shard.offset(self._ragged_dim)
            sizes = jnp.diff(jnp.clip(ends, 0, a.shape[self._ragged_dim]), prepend=0)
        if not self.uses_grouped_kernel:
            return self.apply(a, b, sizes)
        grouped = functools.partial(self._run_grouped_kernel, shard)

        def run_native(*inputs: Array) -> Array:
            dtype = jax.eval_shape(grouped, *inputs).dtype
            return self.apply(*inputs, preferred_element_type=dtype)

        return lax.platform_dependent(a, b, sizes, tpu=run_native, default=grouped)

    def _run_grouped_kernel(self, shard: Shard, a: Array, b: Array, sizes: Array) -> Array:
        (body, capacity), position = (
            self._build_local_body(shard),
            jnp.arange(a.shape[self._ragged_dim], dtype="int32"),
        )
        a, b = jnp.moveaxis(a, self._ragged_dim, 0), jnp.moveaxis(b, self._rhs_leading_dim, 0)
        group = jnp.sum(jnp.cumsum(sizes) <= position[:, None], 1, dtype="int32")
        assignments = Assignments(group, position - gather_or_zero(compute_offsets(sizes), group))
        rows, tables = (
            ({0: Rows(a), 1: Rows(b)}, {}) if self.contracts_rows else ({0: Rows(a)}, {1: b})
        )
        widened_sums = body.sums * bool(shard.strategy.outputs[0].partial)
        (results, sums), _ = LocalExperts(body, tables, capacity, widened_sums).run_rows(
            rows, assignments, sizes
        )
        if self.contracts_rows:
            return sums[0]
        row_dim = sum(dim not in self.contracting_dims[0] for dim in range(self._ragged_dim))
        return jnp.moveaxis(results[0], 0, row_dim)

    def count_work(self, shard: Shard) -> Work:
        if self.uses_grouped_kernel:
            return costs.count_work(*self._build_local_body(shard))
        # XLA materializes a masked copy of the rows for each group.
        group_count, (left, right, _) = self.inputs[2].shape[-1], shard.inputs
        flops = group_count * self.flops() / shard.get_group(*self.factors).size
        traffic = (1 + 2 * group_count) * left.nbytes + right.nbytes + shard.outputs[0].nbytes
        kernel = KernelWork(flops, traffic, self.compute_unit, launch_count=0)
        return Work([kernel], group_count * left.nbytes)

    def flops(self) -> float:
        return super().flops() / (max(self.outputs[0].shape[0], 1) if self.contracts_rows else 1)
