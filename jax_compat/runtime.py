"""Arrays, execution streams and cross-process communication in JAX's runtime."""

from collections.abc import Sequence
from typing import Any

import jax
from jax._src import array, core, distributed, xla_bridge
from jaxlib import xla_client


def get_distributed_client() -> Any:
    """Returns the `jax.distributed` client, which has the key-value store and barriers."""
    return distributed.global_state.client


def assemble_array(like: jax.ShapeDtypeStruct, shards: Sequence[Any]) -> jax.Array:
    """Builds an array from zero or more local `shards`. Unlike JAX's API, keeps a weak type."""
    aval = core.ShapedArray(like.shape, like.dtype, weak_type=like.weak_type)
    aval = core.update_aval_with_sharding(aval, like.sharding)
    return array.ArrayImpl(aval, like.sharding, list(shards), committed=True)


def use_stream(stream_id: int) -> Any:
    """Returns a context in which this thread's programs do not queue behind other streams'."""
    return xla_client.execution_stream_id(stream_id)


def can_copy_across_processes(device: Any) -> bool:
    """Returns whether `jax.device_put` can copy to another process's devices."""
    has_transfer_server = bool(xla_bridge.CROSS_HOST_TRANSFER_SOCKET_ADDRESS.value)
    is_native = getattr(device.client, "supports_cross_host_transfers", False)
    return has_transfer_server or (
        is_native and not xla_bridge.FORCE_DCN_CROSS_HOST_TRANSFERS.value
    )
