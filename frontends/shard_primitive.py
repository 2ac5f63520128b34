"""`shardplan.shard`: an identity primitive that pins a value's layout."""

from collections.abc import Sequence, Sized
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..errors import StrategyError
from ..layouts.jax_sharding import to_pin

Cuts = tuple[int | None, ...]
shard_p = Primitive("shardplan_shard")


def shard(x: Any, cuts: Sequence[int | None]) -> jax.Array:
    """Pins the shard count of each dimension of `x`, and of its gradient.

    Args:
        x: An array.
        cuts: One shard count per dimension. None lets the planner choose.

    Returns:
        `x`, unchanged. The pin has no effect outside a planned function.

    Raises:
        StrategyError: `x` is not one array, or `cuts` lacks a valid entry for each dimension.

    >>> hidden = shard(jnp.ones((8, 512)), (2, None))
    """
    if not jax.tree_util.all_leaves([x]):
        raise StrategyError(f"shard takes one array, not a {type(x).__name__}; use jax.tree.map")
    if isinstance(cuts, jax.sharding.PartitionSpec):
        raise StrategyError(f"shard takes shard counts; for {cuts}, use with_sharding_constraint")
    x = jnp.asarray(x)
    has_right_length = isinstance(cuts, Sized) and len(cuts) == x.ndim
    if not has_right_length or not all(
        c is None or (isinstance(c, Integral) and c > 0) for c in cuts
    ):
        raise StrategyError(
            f"shard was given {cuts} for an array of shape {x.shape}; give {x.ndim} entries, "
            f"each a positive shard count or None, as in {(2, *[None] * x.ndim)[: x.ndim]}"
        )
    return shard_p.bind(x, cuts=tuple(cut and int(cut) for cut in cuts))


def pin_to_sharding(x: Any, sharding: jax.sharding.NamedSharding | None) -> jax.Array:
    """Like `with_sharding_constraint` in a planned function, but ignores the context mesh."""
    return x if sharding is None else shard_p.bind(x, cuts=to_pin(sharding, jnp.ndim(x)).dims)


def _apply_batching_rule(
    args: Sequence[Any], dims: Sequence[int], *, cuts: Cuts
) -> tuple[Any, int]:
    (dim,) = dims
    return shard_p.bind(*args, cuts=(*cuts[:dim], None, *cuts[dim:])), dim


shard_p.def_impl(lambda x, cuts: x)
shard_p.def_abstract_eval(lambda x, cuts: x)
mlir.register_lowering(shard_p, lambda context, x, cuts: [x])
ad.deflinear2(shard_p, lambda cotangent, _, cuts: [shard_p.bind(cotangent, cuts=cuts)])
batching.primitive_batchers[shard_p] = _apply_batching_rule
