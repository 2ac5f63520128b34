"""Reductions over some dimensions."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from ...._support.lazy import jax, jnp, lax
from ....cluster import Collective
from ....device_kernels.extrema import check_extremum_support, get_extremum_identity
from ....layouts import Array, Exchange, TensorType
from ....layouts.dtypes import to_term_dtype
from ...attributes import BOOL, normalize_axes, resize_dims
from ...base import Fusion, OpInfo, Shard
from ...registry import named, primitive
from ...rule import Cut, Rule, factors


class Reduce(OpInfo):
    """Reduces `params["axes"]`, which the outputs drop or keep with size 1."""

    padded_cuts = (Cut.FREE,)
    takes_any_float = True
    fusion = Fusion.REDUCE
    cut: ClassVar[Cut] = Cut.EXCHANGE

    @property
    def axes(self) -> Sequence[int]:
        return self.params["axes"]

    @property
    def keeps_dims(self) -> bool:
        return self.outputs[0].rank == self.inputs[0].rank

    def declare(self) -> Rule:
        dims = factors(self.inputs[0].rank, self.cut, only=self.axes)
        keepdims_factors = [None if i in self.axes else dim for i, dim in enumerate(dims)]
        result = keepdims_factors if self.keeps_dims else [dim for dim in keepdims_factors if dim]
        linear = self.cut is Cut.SUM and self.inputs[0].dtype == self.outputs[0].dtype
        return Rule([dims], [result] * len(self.outputs), [[0]] if linear else [])

    def restore_dims(self, reduced: Array) -> Array:
        return reduced if self.keeps_dims else jnp.expand_dims(reduced, tuple(self.axes))


@primitive("reduce_sum")
class ReduceSum(Reduce):
    cut = Cut.SUM

    def neutral(self) -> Any:
        return 0


class ReduceMean(ReduceSum):
    def neutral(self) -> Any:
        return None

    def kernel(self, shard: Shard, x: Array) -> Array:
        return self.apply(x) / shard.along(*self.axes).size


@primitive("reduce_or", "reduce_xor")
class ReduceTwice(Reduce):
    """For combiners that all-reduce lacks: all-gathers the local results and reduces them again."""

    def neutral(self) -> Any:
        return 0

    def kernel(self, shard: Shard, x: Array) -> Array:
        if not shard.communicates:
            return self.apply(x)
        results = self.restore_dims(self.apply(to_term_dtype(x)))
        gathered = shard.along(*self.axes).all_gather(results, self.axes[0])
        return self.apply(gathered).astype(self.outputs[0].dtype)

    def exchanges(self, shard: Shard) -> list[Exchange]:
        group = shard.along(*self.axes)
        return [Exchange(Collective.ALL_GATHER, group.axes, shard.outputs[0].term_type.nbytes)]


@primitive("reduce_prod")
class ReduceProduct(ReduceTwice):
    def neutral(self) -> Any:
        return 1


@primitive("reduce_and")
class ReduceAnd(ReduceTwice):
    def neutral(self) -> Any:
        return np.array(-1).astype(self.inputs[0].dtype)


@primitive("reduce_max")
class ReduceMax(Reduce):
    is_max: ClassVar[bool] = True

    def neutral(self) -> Any:
        dtype = self.outputs[0].dtype
        return None if dtype.kind == "c" else get_extremum_identity(dtype, self.is_max)

    def kernel(self, shard: Shard, x: Array) -> Array:
        if not shard.communicates:
            return self.apply(x)
        group = shard.along(*self.axes)

        @jax.custom_jvp
        def reduce_extremum(x: Array) -> Array:
            return group.all_reduce_extremum(self.apply(x), self.is_max)

        @reduce_extremum.defjvp
        def average_tied_tangents(primals: Any, tangents: Any) -> tuple[Array, Array]:
            result = reduce_extremum(*primals)
            ties = (primals[0] == self.restore_dims(result)).astype(result.dtype)
            total, count = (
                group.all_reduce(lax.reduce_sum(terms, self.axes)).reshape(result.shape)
                for terms in (tangents[0] * ties, ties)
            )
            return result, total / count

        return reduce_extremum(lax.stop_gradient(x) if self.outputs[0].dtype == BOOL else x)

    def exchanges(self, shard: Shard) -> list[Exchange]:
        group = shard.along(*self.axes)
        return [Exchange(Collective.ALL_REDUCE, group.axes, shard.outputs[0].nbytes)]

    def check_support(self, shard: Shard) -> str | None:
        return check_extremum_support(self.inputs[0].dtype)


@primitive("reduce_min")
class ReduceMin(ReduceMax):
    is_max = False


def _register_reduction(
    name: str, info: type[Reduce], fn: Callable[[], Any], dtype: Any = None
) -> None:
    @named(name)
    def build_op(
        x: TensorType,
        *,
        axis: int | Sequence[int] = (),
        keep_dims: bool = False,
        cross_batch: bool = False,
    ) -> OpInfo:
        """An empty `axis` means all. The reduction is always global; `cross_batch` is ignored."""
        axes = normalize_axes(axis, x.rank) or tuple(range(x.rank))
        shape = resize_dims(x, axes, 1 if keep_dims else None).shape
        result = TensorType(shape, x.dtype if dtype is None else dtype)
        return info([x], [result], lambda x: fn()(x, axes, keepdims=keep_dims), {"axes": axes})


_register_reduction("ReduceSum", ReduceSum, lambda: jnp.sum)
_register_reduction("ReduceMean", ReduceMean, lambda: jnp.mean)
_register_reduction("ReduceMax", ReduceMax, lambda: jnp.max)
_register_reduction("ReduceMin", ReduceMin, lambda: jnp.min)
_register_reduction("ReduceProd", ReduceProduct, lambda: jnp.prod)
_register_reduction("ReduceAny", ReduceMax, lambda: jnp.any, BOOL)
_register_reduction("ReduceAll", ReduceMin, lambda: jnp.all, BOOL)
