"""Cumulative sums, products and extrema. Along a sharded axis, each shard sends one carry."""

import math
from typing import Any, ClassVar

from ...._support.lazy import jnp, lax
from ....cluster import Collective
from ....device_kernels.extrema import get_extremum_identity
from ....layouts import Array, Exchange, TensorType
from ....layouts.dtypes import to_term_dtype
from ...attributes import normalize_axis, resize_dims
from ...base import OpInfo, Shard
from ...registry import named, primitive
from ...rule import Cut, Rule, factors


@primitive("cumsum")
class CumSum(OpInfo):
    """The last element of `apply`'s result is the total, unless `params["exclusive"]`."""

    padded_cuts = (Cut.FREE,)
    lax_name: ClassVar[str] = "cumsum"  # The name of the cumulative function in `lax`.
    combiner_name: ClassVar[str] = "add"  # The name of its binary operator in `jax.numpy`.

    def neutral(self) -> Any:
        return 0

    def declare(self) -> Rule:
        dims = factors(self.inputs[0].rank, Cut.EXCHANGE, only=[self.params["axis"]])
        return Rule([dims], [dims])

    def kernel(self, shard: Shard, x: Array) -> Array:
        if not shard.communicates:
            return self.apply(x)
        # A shard's prefix sum may overflow a narrow float even if the global prefix sum does not.
        return self._accumulate_across_shards(shard, to_term_dtype(x)).astype(x.dtype)

    def _accumulate_across_shards(self, shard: Shard, x: Array) -> Array:
        running, axis, reverse = self.apply(x), self.params["axis"], self.params["reverse"]
        group, combine = shard.along(axis), getattr(jnp, self.combiner_name)
        total, last = (lax.index_in_dim(y, 0 if reverse else -1, axis) for y in (running, x))
        totals = group.all_gather(
            combine(total, last) if self.params.get("exclusive") else total, axis
        )
        previous = group.get_position() + (1 if reverse else -1)
        carry = lax.dynamic_index_in_dim(
            getattr(lax, self.lax_name)(totals, axis, reverse), previous, axis
        )
        return jnp.where(
            (previous >= 0) & (previous < group.size), combine(carry, running), running
        )

    def exchanges(self, shard: Shard) -> list[Exchange]:
        axis = self.params["axis"]
        nbytes = resize_dims(shard.inputs[0].term_type, [axis], 1).nbytes
        return [Exchange(Collective.ALL_GATHER, shard.along(axis).axes, nbytes)]


@primitive("cumprod")
class CumProd(CumSum):
    lax_name, combiner_name = "cumprod", "multiply"

    def neutral(self) -> Any:
        return 1


@primitive("cummax")
class CumMax(CumSum):
    lax_name, combiner_name = "cummax", "maximum"
    is_max: ClassVar[bool] = True

    def neutral(self) -> Any:
        dtype = self.inputs[0].dtype
        return None if dtype.kind == "c" else get_extremum_identity(dtype, self.is_max)


@primitive("cummin")
class CumMin(CumMax):
    lax_name, combiner_name = "cummin", "minimum"
    is_max = False


@primitive("cumlogsumexp")
class CumLogSumExp(CumSum):
    lax_name, combiner_name = "cumlogsumexp", "logaddexp"

    def neutral(self) -> Any:
        return -math.inf


def _register_cumulative_op(name: str, info: type[CumSum], neutral: int) -> None:
    @named(name)
    def build_op(
        x: TensorType, *, axis: int = 0, exclusive: bool = False, reverse: bool = False
    ) -> OpInfo:
        axis = normalize_axis(axis, x.rank)

        def apply_op(x: Array) -> Array:
            if exclusive:
                shift = (-1, 1, 0) if reverse else (1, -1, 0)
                config = [shift if dim == axis else (0, 0, 0) for dim in range(x.ndim)]
                x = lax.pad(x, jnp.asarray(neutral, x.dtype), config)
            return getattr(lax, info.lax_name)(x, axis, reverse)

        return info([x], [x], apply_op, {"axis": axis, "exclusive": exclusive, "reverse": reverse})


_register_cumulative_op("CumSum", CumSum, 0)
_register_cumulative_op("CumProd", CumProd, 1)
