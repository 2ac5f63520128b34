"""Reshards an array, including onto devices of processes that have none of its shards."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ...frontends.signature import to_shape_struct
from ...jax_compat.runtime import assemble_array
from ...layouts.dtypes import is_key


def get_local_shards(array: jax.Array) -> dict[Any, jax.Array]:
    """Returns this process's shards by device."""
    if len(devices := array.sharding.addressable_devices) == 1:
        # `addressable_shards` fails on an array that `device_put` copied to one device per process.
        return dict.fromkeys(devices, array.addressable_data(0))
    return {shard.device: shard.data for shard in array.addressable_shards}


def commit_array(leaf: Any, sharding: NamedSharding) -> jax.Array:
    is_committed = isinstance(leaf, jax.Array) and leaf.committed and leaf.sharding == sharding
    return leaf if is_committed else reshard_array(leaf, sharding)


def reshard_array(leaf: Any, sharding: NamedSharding) -> jax.Array:
    """Across processes, `jax.device_put` can reshard only within an array's own device set."""
    if jax.process_count() == 1 or not hasattr(leaf, "committed"):
        return jax.device_put(leaf, sharding)
    if is_key(leaf.dtype):
        bits = reshard_array(jax.random.key_data(leaf), sharding)
        return jax.random.wrap_key_data(bits, dtype=leaf.dtype)
    if not leaf.committed or leaf.sharding.device_set == sharding.device_set:
        return jax.device_put(leaf, sharding)
    # One program on all devices gathers a row from each: the device's shard, or zeros.
    uses_all_devices = sharding.num_devices == jax.device_count()
    devices = list(np.asarray(sharding.mesh.devices).flat) if uses_all_devices else jax.devices()
    mesh, shape = Mesh(devices, "devices"), leaf.sharding.shard_shape(leaf.shape)
    local_shards = get_local_shards(leaf)
    rows = [
        (local_shards[d] if d in local_shards else jnp.zeros(shape, leaf.dtype, device=d))[None]
        for d in mesh.local_devices
    ]
    by_device = NamedSharding(mesh, PartitionSpec("devices"))
    like = jax.ShapeDtypeStruct((len(devices), *shape), leaf.dtype, sharding=by_device)
    owners = np.zeros(
        [n // (shard_size or 1) for n, shard_size in zip(leaf.shape, shape)], np.int32
    )
    for device, index in leaf.sharding.devices_indices_map(leaf.shape).items() if leaf.size else ():
        owners[tuple((s.start or 0) // n for s, n in zip(index, shape))] = devices.index(device)
    target = sharding if uses_all_devices else NamedSharding(mesh, PartitionSpec())
    joined = _build_join(target)(assemble_array(like, rows), owners)
    shards = get_local_shards(joined)
    indices = sharding.addressable_devices_indices_map(leaf.shape).items()
    like = to_shape_struct(leaf, sharding)
    return assemble_array(
        like, [shards[d] if uses_all_devices else shards[d][index] for d, index in indices]
    )


@functools.lru_cache(maxsize=256)
def _build_join(sharding: NamedSharding) -> Any:
    def join_rows(rows: jax.Array, owners: jax.Array) -> jax.Array:
        """Gathers floats as integers, since XLA may select rows by adding zeros to them."""
        is_float, rank = jnp.issubdtype(rows.dtype, jnp.floating), owners.ndim
        bits = rows.view(f"uint{jnp.finfo(rows.dtype).bits}") if is_float else rows
        tiles = bits[owners].transpose([d for dim in range(rank) for d in (dim, rank + dim)])
        return tiles.reshape(np.multiply(owners.shape, rows.shape[1:])).view(rows.dtype)

    return jax.jit(join_rows, out_shardings=sharding)
