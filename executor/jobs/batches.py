"""A batch of which each process loads only the rows that its devices hold."""

from typing import Any

import jax
import numpy as np

from ...errors import ShardplanError


def local_rows(like: Any, axis: int = 0) -> np.ndarray:
    """Lists the rows of a batch that this process must load.

    Args:
        like: The batch's entry in a plan's `abstract_args`.
        axis: The batch dimension of every array.

    Returns:
        The row indices, in ascending order.

    Raises:
        ShardplanError: `like` lacks shapes or shardings, or its arrays differ in row count.
    """
    leaves = jax.tree.leaves(like)
    if not all(hasattr(x, "shape") and getattr(x, "sharding", None) for x in leaves):
        raise ShardplanError("`like` must have shapes and shardings, as plan.abstract_args[1] has")
    sizes = {x.shape[axis] if -x.ndim <= axis < x.ndim else None for x in leaves}
    if len(sizes) != 1 or not (size := sizes.pop()):
        raise ShardplanError(
            f"the arrays of a batch need the same number of rows along axis {axis}, but their "
            f"shapes are {[x.shape for x in leaves]}; pass the others to the step as they are"
        )
    is_local = np.zeros(size, bool)
    for leaf in leaves:
        for index in leaf.sharding.addressable_devices_indices_map(leaf.shape).values():
            is_local[index[axis]] = True
    return np.flatnonzero(is_local)


def global_batch(local: Any, like: Any, axis: int = 0) -> Any:
    """Builds the global, sharded batch from this process's rows, without communication.

    Args:
        local: A pytree of arrays with the rows `local_rows(like, axis)`.
        like, axis: As for `local_rows`.

    Returns:
        A pytree like `local`, of global arrays with the shardings of `like`.

    Raises:
        ShardplanError: `like` is invalid, or `local` does not match it in count, shape or dtype.
    """
    rows, expected = local_rows(like, axis), jax.tree.leaves(like)
    actual, tree = jax.tree.flatten_with_path(local)
    if len(actual) != len(expected):
        raise ShardplanError(
            f"the batch has {len(actual)} arrays, but `like` has {len(expected)}; pass the "
            "entry of plan.abstract_args for this batch"
        )
    pairs = zip(actual, expected)
    return tree.unflatten(
        _assemble_leaf(path, local_array, global_type, rows, axis)
        for (path, local_array), global_type in pairs
    )


def _assemble_leaf(
    path: Any, local_array: Any, global_type: Any, rows: np.ndarray, axis: int
) -> jax.Array:
    local_array, shape = np.asarray(local_array), list(global_type.shape)
    shape[axis] = len(rows)
    if list(local_array.shape) != shape or not np.can_cast(
        local_array.dtype, global_type.dtype, "same_kind"
    ):
        raise ShardplanError(
            f"batch{jax.tree_util.keystr(path)} is {local_array.dtype}{list(local_array.shape)}, "
            f"but process {jax.process_index()} holds {global_type.dtype}{shape} of "
            f"{list(global_type.shape)}; load the rows that shardplan.local_rows returns"
        )

    def get_shard(index: Any) -> np.ndarray:
        local = list(index)
        local[axis] = slice(
            *np.searchsorted(rows, index[axis].indices(global_type.shape[axis])[:2])
        )
        return local_array[tuple(local)].astype(global_type.dtype, copy=False)

    return jax.make_array_from_callback(
        global_type.shape, global_type.sharding, get_shard, global_type.dtype
    )
