"""`shardplan.initialize`: creates state directly in its sharded layout."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from ...cluster import describe_devices
from ...errors import ShardplanError
from ...frontends.nnx_objects import replace_aliases, restore_aliases
from ..parallelized import parallelize


def initialize(
    init: Callable[..., Any], *args: Any, like: Any, memory_limit: float | str | None = None
) -> Any:
    """Computes `init(*args)` so that each device creates only its own shards.

    Args:
        init: A function that returns a pytree of arrays.
        *args: The arguments of `init`.
        like: The result's entry in a plan's `abstract_args` or `in_shardings`.
        memory_limit: As for `parallelize`.

    Returns:
        The result, sharded as `like`. Its values, including random ones, equal one device's.

    Raises:
        ShardplanError: `like` lacks a NamedSharding for an array, or does not match the result.
        NoPlanFitsError: No plan for `init` fits in the memory limit.

    >>> import shardplan
    >>> w = jax.ShapeDtypeStruct((1024, 1024), "float32")
    >>> like = shardplan.plan(lambda w: 2 * w, w).abstract_args[0]
    >>> initialize(lambda key: jax.random.normal(key, w.shape), jax.random.key(0), like=like).shape
    (1024, 1024)
    """
    expected = jax.tree.leaves(like)
    shardings = [getattr(leaf, "sharding", leaf) for leaf in expected]
    if not shardings or not all(isinstance(sharding, NamedSharding) for sharding in shardings):
        raise ShardplanError(
            "`like` must give each array a sharding, as plan.abstract_args[0] does"
        )
    tree: Any = None

    def init_leaves(indices: list[int], *args: Any) -> list[Any]:
        nonlocal tree
        actual, tree = jax.tree.flatten_with_path(replace_aliases(init(*args)))
        _check_types_match(actual, expected)
        return [actual[i][1] for i in indices]

    # Pipeline stages have disjoint devices, so each stage creates its arrays separately.
    by_devices, arrays = defaultdict(list), {}
    for i, sharding in enumerate(shardings):
        by_devices[frozenset(sharding.device_set)].append(i)
    for indices in by_devices.values():
        stage_shardings = [shardings[i] for i in indices]
        cluster = describe_devices(list(stage_shardings[0].mesh.devices.flat))
        init_stage = parallelize(
            functools.partial(init_leaves, indices),
            cluster,
            memory_limit,
            out_shardings=stage_shardings,
        )
        arrays.update(zip(indices, map(_relabel_sharding, init_stage(*args), stage_shardings)))
    return restore_aliases(tree.unflatten(arrays[i] for i in range(len(shardings))))


def _check_types_match(actual: list[tuple[Any, Any]], expected: list[Any]) -> None:
    fix = "pass the matching entry of plan.abstract_args"
    if len(actual) != len(expected):
        raise ShardplanError(
            f"init returns {len(actual)} arrays, but `like` has {len(expected)}; {fix}"
        )
    for (path, leaf), other in zip(actual, expected):
        aval = jax.typeof(leaf)
        if hasattr(other, "shape") and (aval.shape, aval.dtype) != (other.shape, other.dtype):
            raise ShardplanError(
                f"init returns result{jax.tree_util.keystr(path)} as "
                f"{aval.dtype}{list(aval.shape)}, but `like` has "
                f"{other.dtype}{list(other.shape)}; {fix}"
            )


def _relabel_sharding(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Relabels `array` without a copy: equal shards may be planned on a mesh with other axes."""
    if array.sharding == sharding and type(array.sharding) is type(sharding):
        return array
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(
        array.shape, sharding, shards, dtype=array.dtype
    )
