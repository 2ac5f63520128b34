"""Sparse optimizer steps. Tables are never sent: each device updates its local rows."""

from collections.abc import Callable, Sequence

from ...._support.lazy import jax, jnp
from ....cost_model import Count
from ....device_kernels.indices import wrap_negative_indices
from ....layouts import Array, TensorType
from ...attributes import require, to_float_type, to_index_type
from ...base import OpInfo, Shard
from ...registry import from_kernel, named
from ...rule import Rule, factors


class SparseStep(OpInfo):
    """Inputs: a variable, two state tables, scalars, the gradient rows and their indices.

    `params["step"]` maps the rows of the three tables, the scalars and the gradient to new rows.
    """

    updates_in_place = True

    def declare(self) -> Rule:
        dims = factors(self.inputs[0].rank)
        scalars = [[] for _ in self.inputs[3:-2]]
        return Rule([dims, dims, dims, *scalars, [None, *dims[1:]], [None]], [dims] * 3)

    def to_local_rows(self, shard: Shard, indices: Array) -> Array:
        """Returns local row indices. Rows on other devices map to the local row count."""
        row_count = shard.inputs[0].shape[0]
        local = wrap_negative_indices(indices, self.inputs[0].shape[0]) - shard.offset(0)
        return jnp.where((local >= 0) & (local < row_count), local, row_count)

    def kernel(self, shard: Shard, *inputs: Array) -> list[Array]:
        tables, (*scalars, gradient, indices) = inputs[:3], inputs[3:]
        count, past_end = len(indices), len(tables[0])
        rows, inverse = jnp.unique(
            self.to_local_rows(shard, indices), return_inverse=True, size=count, fill_value=past_end
        )
        old = [table.at[rows].get(mode="fill", fill_value=1) for table in tables]
        new = self.params["step"](*old, *scalars, jax.ops.segment_sum(gradient, inverse, count))
        return [x.at[rows].set(y.astype(x.dtype), mode="drop") for x, y in zip(tables, new)]

    def flops(self) -> float:
        return 12 * self.inputs[-2].size

    def count_traffic_bytes(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return 7 * inputs[-2] + inputs[-1]

    def scratch(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return 2 * (inputs[-2] + inputs[-1])


class DecayingStep(SparseStep):
    """Updates every row. Rows absent from `indices` have a zero gradient."""

    def kernel(self, shard: Shard, *inputs: Array) -> list[Array]:
        *operands, gradient, indices = inputs
        dense = jax.ops.segment_sum(gradient, self.to_local_rows(shard, indices), len(inputs[0]))
        return [y.astype(x.dtype) for x, y in zip(inputs, self.params["step"](*operands, dense))]

    def flops(self) -> float:
        return 12 * self.inputs[0].size

    def count_traffic_bytes(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return sum(inputs) + sum(outputs)

    def scratch(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return super().scratch(inputs, outputs) + inputs[0]


def _build_sparse_step(
    info: type[SparseStep], inputs: Sequence[TensorType], step: Callable[..., Sequence[Array]]
) -> OpInfo:
    tables, (*scalars, gradient, indices) = inputs[:3], inputs[3:]
    require(
        tables[0].rank and all(x == to_float_type(x).shaped(tables[0].shape) for x in tables),
        f"the three tables must be floats of one shape, but are {', '.join(map(str, tables))}",
    )
    require(not any(x.rank for x in scalars), "the powers of beta must be scalars")
    require(
        indices.rank == 1 and gradient.shape == (*indices.shape, *tables[0].shape[1:]),
        f"grad is {gradient} and the indices {indices}; give one row of {tables[0]} per index",
    )
    return from_kernel(info, [*inputs[:-1], to_index_type(indices)], tables, step=step)


def _register_adam(name: str, info: type[SparseStep]) -> None:
    @named(name)
    def build_op(
        var: TensorType,
        m: TensorType,
        v: TensorType,
        beta1_power: TensorType,
        beta2_power: TensorType,
        grad: TensorType,
        indices: TensorType,
        *,
        lr: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        use_nesterov: bool = False,
    ) -> OpInfo:
        """Returns var, m and v. Duplicate indices are summed. Lazy updates only indexed rows."""

        def update_rows(
            var: Array, m: Array, v: Array, power1: Array, power2: Array, g: Array
        ) -> list[Array]:
            m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
            direction = beta1 * m + (1 - beta1) * g if use_nesterov else m
            rate = lr * jnp.sqrt(1 - power2) / (1 - power1)
            return [var - rate * direction / (jnp.sqrt(v) + epsilon), m, v]

        return _build_sparse_step(
            info, [var, m, v, beta1_power, beta2_power, grad, indices], update_rows
        )


_register_adam("SparseApplyAdam", DecayingStep)
_register_adam("SparseApplyLazyAdam", SparseStep)


@named("SparseApplyFtrl")
def _build_ftrl(
    var: TensorType,
    accum: TensorType,
    linear: TensorType,
    grad: TensorType,
    indices: TensorType,
    *,
    lr: float = 1e-3,
    l1: float = 0.0,
    l2: float = 0.0,
    lr_power: float = -0.5,
) -> OpInfo:
    """Returns var, accum and linear. Duplicate indices are summed; only indexed rows change."""
    require(lr > 0, f"lr is {lr}, but must be above 0")

    def update_rows(var: Array, accum: Array, linear: Array, g: Array) -> list[Array]:
        new_accum = accum + g * g
        linear = linear + g - (new_accum**-lr_power - accum**-lr_power) / lr * var
        numerator, denominator = (
            jnp.clip(linear, -l1, l1) - linear,
            new_accum**-lr_power / lr + 2 * l2,
        )
        return [numerator / jnp.where(denominator == 0, 1, denominator), new_accum, linear]

    return _build_sparse_step(SparseStep, [var, accum, linear, grad, indices], update_rows)
