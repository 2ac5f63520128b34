"""Sends arrays from the devices of one stage to the corresponding devices of another."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ...jax_compat.runtime import assemble_array, can_copy_across_processes, use_stream
from ...planner.placement import STAGE_AXIS
from ..jobs.resharding import get_local_shards
from .programs import BoundaryType


def list_local_devices(mesh: Mesh) -> list[Any]:
    """A single process owns all devices, since compile-only ones name nonexistent processes."""
    process, is_single_process = jax.process_index(), jax.process_count() == 1
    return [
        device
        for device in mesh.devices.flat
        if is_single_process or device.process_index == process
    ]


class Link:
    """Every process for which `involves_this_process` makes the same sends, in the same order.

    A send is a `jax.device_put` where JAX can copy between the two meshes. Otherwise, as between
    CPU processes with no transfer server, `is_collective` is set and it is a blocking `ppermute`.
    """

    def __init__(self, source: Mesh, target: Mesh, pipeline_mesh: Mesh, stream: int) -> None:
        self._source, self._target, self._stream = source, target, stream
        senders, receivers = ({d.process_index for d in m.devices.flat} for m in (source, target))
        device = source.devices.flat[0]
        self.is_cross_process_copy = senders.isdisjoint(receivers) and can_copy_across_processes(
            device
        )
        self.is_collective = len(senders | receivers) > 1 and not self.is_cross_process_copy
        self._union_mesh = Mesh(np.concatenate([source.devices, target.devices]), source.axis_names)
        # With several devices per process, the runtime starts one collective at a time. A blocked
        # send would then delay the stage's collectives, so all must be issued in one order.
        processes = {d.process_index for d in pipeline_mesh.devices.flat}
        self._can_send_async = device.platform == "cpu" and len(processes) == pipeline_mesh.size
        self._queue: SimpleQueue[Any] | None = None

    @property
    def involves_this_process(self) -> bool:
        """JAX pairs the two sides of a cross-process copy by a counter that each process keeps.

        So a process with no device on either side must issue the copy too, to advance its counter.
        """
        return self.is_cross_process_copy or bool(list_local_devices(self._union_mesh))

    def send_arrays(self, arrays: Sequence[Any], types: Sequence[BoundaryType]) -> Any:
        """`arrays` are all None in a process that is not a sender. May return a future."""
        if not self.is_collective:
            sources = [
                assemble_array(boundary_type.to_struct(self._source), []) if x is None else x
                for x, boundary_type in zip(arrays, types)
            ]
            return jax.device_put(sources, [NamedSharding(self._target, c.spec) for c in types])
        if self._queue:
            self._queue.put((future := Future(), arrays, types))
            return future
        # The first send connects the processes, which they must do in the same order everywhere.
        received = jax.block_until_ready(self._send_by_permute(arrays, types))
        if self._can_send_async:
            self._queue = SimpleQueue()
            Thread(target=self._process_queue, args=[self._queue], daemon=True).start()
        return received

    def close(self) -> None:
        if self._queue:
            self._queue.put(None)

    def _process_queue(self, queue: "SimpleQueue[Any]") -> None:
        """A collective blocks its thread and its stream until the peer arrives."""
        with use_stream(self._stream):
            for future, arrays, types in iter(queue.get, None):
                try:
                    future.set_result(self._send_by_permute(jax.block_until_ready(arrays), types))
                except Exception as error:
                    future.set_exception(error)
                del future, arrays

    def _send_by_permute(self, arrays: Sequence[Any], types: Sequence[BoundaryType]) -> list[Any]:
        """Senders pass their shards unchanged, and receivers pass zeros."""
        receivers, operands = list_local_devices(self._target), []
        for array, boundary_type in zip(arrays, types):
            like = boundary_type.to_struct(self._source)
            shape = like.sharding.shard_shape(like.shape)
            shards = [] if array is None else [*get_local_shards(array).values()]
            shards += [jax.device_put(np.zeros(shape, like.dtype), device) for device in receivers]
            replicated = NamedSharding(self._union_mesh, PartitionSpec())
            operands.append(
                assemble_array(jax.ShapeDtypeStruct(shape, like.dtype, sharding=replicated), shards)
            )
        permuted = jax.block_until_ready(self._permute(operands))
        return [
            assemble_array(c.to_struct(self._target), [get_local_shards(x)[d] for d in receivers])
            for x, c in zip(permuted, types)
        ]

    @functools.cached_property
    def _permute(self) -> Any:
        def permute_shards(shards: list[Any]) -> list[Any]:
            return jax.lax.ppermute(shards, STAGE_AXIS, [(0, 1)])

        replicated = PartitionSpec()
        return jax.jit(
            jax.shard_map(
                permute_shards,
                mesh=self._union_mesh,
                in_specs=replicated,
                out_specs=replicated,
                check_vma=False,
            )
        )
