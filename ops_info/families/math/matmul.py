"""Matmuls and general tensor contractions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...._support.lazy import jnp
from ....cost_model import Count, MatmulShape
from ....layouts import Array, Layout, TensorType
from ...attributes import broadcast_shapes, normalize_axes, require, resize_dims
from ...base import OpInfo, Shard
from ...registry import named, primitive
from ...rule import Cut, Factor, Rule, factors
from .elementwise import broadcast_dims


class Contraction(OpInfo):
    """Multiplies two operands, and sums over the factors that the output lacks."""

    takes_any_float = True
    is_matmul = True

    def neutral(self) -> Any:
        return 0

    def flops(self) -> float:
        pairs = zip(self.inputs[0].shape, self.rule.inputs[0])
        contracted = [size for size, dim in pairs if isinstance(dim, Factor) and dim.cut is Cut.SUM]
        return 2 * self.outputs[0].size * math.prod(contracted)

    def get_matmul_shape(self, sizes: Sequence[Count], flops: Count) -> MatmulShape | None:
        """Derives m, n and k from the operand sizes: each operand lacks exactly one of them."""
        columns, rows, depth = (flops / 2 / size for size in sizes)
        return MatmulShape(sizes[2] / rows / columns, rows, columns, depth)


@primitive("dot_general")
class DotGeneral(Contraction):
    padded_cuts = (Cut.FREE,)

    def declare(self) -> Rule:
        (a_contracted, b_contracted), (a_batch, b_batch) = self.params["dimension_numbers"]
        a, b = (
            factors(self.inputs[0].rank, Cut.SUM, only=a_contracted),
            factors(self.inputs[1].rank),
        )
        for i, j in zip((*a_contracted, *a_batch), (*b_contracted, *b_batch)):
            b[j] = a[i]
        free = [dim for dim in (*a, *b) if (dim in a) != (dim in b)]
        return Rule([a, b], [[*(a[i] for i in a_batch), *free]])

    @cached_property
    def widened(self) -> OpInfo:
        """Operands keep their narrow dtype and its FLOP rate. XLA removes the round-trip casts."""
        if "preferred_element_type" not in self.params:
            return super().widened

        def apply_op(*operands: Array) -> Array:
            narrow = (x.astype(tensor.dtype) for x, tensor in zip(operands, self.inputs))
            return self.apply(*narrow, preferred_element_type=self.outputs[0].term_type.dtype)

        return replace(super().widened, apply=apply_op)


class MatMul(Contraction):
    """Multiplies over the last two dimensions, and broadcasts the others."""

    padded_cuts = (Cut.FREE,)

    def declare(self) -> Rule:
        batch_shape = self.outputs[0].shape[:-2]
        batch, m, k, n = factors(len(batch_shape)), Factor(), Factor(Cut.SUM), Factor()
        a, b = (broadcast_dims(x.shape[:-2], batch_shape, batch) for x in self.inputs)
        a += [k, m] if self.params["transpose_a"] else [m, k]
        b += [n, k] if self.params["transpose_b"] else [k, n]
        return Rule([a, b], [[*batch, m, n]], grid=[*batch, m, k, n])

    def get_reduced_layouts(self, shard: Shard) -> Sequence[Layout]:
        (layout,), matrix = shard.strategy.outputs, shard.strategy.matrix
        if self.params["forward_reduce_scatter"] and len(layout.dims) == 2:
            scattered = Layout((layout.dims[0] + layout.partial, layout.dims[1]))
            if scattered.can_shard(self.outputs[0].shape, matrix) and not scattered.get_mirror_axes(
                matrix
            ):
                return [scattered]
        return [layout.reduced]


@named("MatMul", "BatchMatMul")
def _build_matmul(
    a: TensorType,
    b: TensorType,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_reduce_scatter: bool = False,
) -> OpInfo:
    require(min(a.rank, b.rank) >= 2, f"multiplies matrices, but the inputs are {a} and {b}")
    m, k = a.shape[:-3:-1] if transpose_a else a.shape[-2:]
    rows, n = b.shape[:-3:-1] if transpose_b else b.shape[-2:]
    require(k == rows, f"{a} has {k} columns, but {b} has {rows} rows; check the transpose flags")

    def apply_op(a: Array, b: Array) -> Array:
        return jnp.matmul(a.mT if transpose_a else a, b.mT if transpose_b else b)

    params = {
        "transpose_a": transpose_a,
        "transpose_b": transpose_b,
        "forward_reduce_scatter": forward_reduce_scatter,
    }
    result = a.shaped((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, n))
    return MatMul([a, b], [result], apply_op, params)


@named("TensorDot")
def _build_tensor_dot(a: TensorType, b: TensorType, *, axes: int | Sequence[Any]) -> OpInfo:
    """`axes` is a count (a's last dimensions, b's first), or one list of dimensions per input."""
    if isinstance(axes, int):
        require(0 <= axes <= min(a.rank, b.rank), f"cannot pair {axes} dimensions of {a} and {b}")
        axes = range(a.rank - axes, a.rank), range(axes)
    require(len(axes) == 2, f"axes is {axes}; give a count, or one list for each input")
    contracted = normalize_axes(axes[0], a.rank, "axes"), normalize_axes(axes[1], b.rank, "axes")
    left, right = ([x.shape[dim] for dim in dims] for x, dims in zip((a, b), contracted))
    require(left == right, f"axes pairs the sizes {left} of {a} with the sizes {right} of {b}")
    result = a.shaped(
        resize_dims(a, contracted[0], None).shape + resize_dims(b, contracted[1], None).shape
    )
    params = {"dimension_numbers": (contracted, ((), ()))}
    return DotGeneral([a, b], [result], lambda a, b: jnp.tensordot(a, b, contracted), params)
