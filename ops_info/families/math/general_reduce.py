"""`lax.reduce`: any combiner, over several operands at once."""

from collections.abc import Sequence
from typing import Any

from ...._support.lazy import jnp, lax
from ....cluster import Collective
from ....layouts import Array, Exchange
from ...base import Fusion, OpInfo, Shard
from ...registry import primitive
from ...rule import Cut, Rule, factors


@primitive("reduce")
class GeneralReduce(OpInfo):
    """All-gathers the local results and reduces again, applying the initial values only then."""

    padded_cuts = (Cut.FREE,)
    fusion = Fusion.REDUCE

    def declare(self) -> Rule:
        axes, count = self.params["dimensions"], len(self.outputs)
        dims = factors(self.inputs[0].rank, Cut.EXCHANGE, only=axes)
        output_dims = [dim for i, dim in enumerate(dims) if i not in axes]
        return Rule([dims] * count + [[]] * count, [output_dims] * count)

    def kernel(self, shard: Shard, *inputs: Array) -> Any:
        if not shard.communicates:
            return self.apply(*inputs)
        results, axes = self._reduce_local_elements(inputs), self.params["dimensions"]
        group = shard.along(*sorted(axes))
        gathered = [group.all_gather(jnp.expand_dims(y, axes), axes[0]) for y in results]
        return self.apply(*gathered, *inputs[len(results) :])

    def _reduce_local_elements(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Pairs each element with a validity flag, so that the combiner skips initial values."""
        from jax.extend.core import jaxpr_as_fun  # This package imports JAX lazily.

        combine, count = jaxpr_as_fun(self.params["jaxpr"]), len(self.outputs)

        def combine_valid(left: Sequence[Array], right: Sequence[Array]) -> tuple[Array, ...]:
            (*xs, has_left), (*ys, has_right) = left, right
            triples = zip(combine(*xs, *ys), xs, ys)
            selected = (jnp.where(has_left, jnp.where(has_right, z, x), y) for z, x, y in triples)
            return *selected, has_left | has_right

        flagged = (*inputs[:count], jnp.ones(jnp.shape(inputs[0]), bool))
        return lax.reduce(
            flagged, (*inputs[count:], False), combine_valid, self.params["dimensions"]
        )[:-1]

    def exchanges(self, shard: Shard) -> list[Exchange]:
        axes = shard.along(*self.params["dimensions"]).axes
        return [Exchange(Collective.ALL_GATHER, axes, y.nbytes) for y in shard.outputs]
