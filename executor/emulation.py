"""Emulates a mesh on one device: runs the local program under one `jax.vmap` per mesh axis."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from ..errors import ShardplanError
from ..layouts import Array, DeviceMatrix, Group
from ..layouts.jax_sharding import from_partition_spec, to_mesh
from ..ops_info.effects import Callback, Print
from ..ops_info.families.math.ragged import RaggedDot
from ..planner.plan import Plan
from ..planner.search_options import DEFAULT_OPTIONS, SearchOptions
from .sharded import ShardedFunction


def make_single_device_mesh(matrix: DeviceMatrix) -> Mesh:
    """Returns a mesh with the axis names of `matrix`, each of size 1."""
    return to_mesh(DeviceMatrix((1,) * len(matrix.sizes), matrix.names), jax.devices()[:1])


def emulate_shard_map(
    local: Callable[..., Any],
    matrix: DeviceMatrix,
    in_specs: Sequence[PartitionSpec],
    out_specs: Any,
) -> Callable[..., Any]:
    """Like an unchecked `jax.shard_map` of a function of arrays, but on the default device."""

    def apply_per_dim(collective: Callable[..., Array], x: Array, spec: PartitionSpec) -> Array:
        for dim, axes in enumerate(from_partition_spec(spec, len(spec), matrix).dims):
            x = collective(Group(matrix, axes), x, dim)
        return x

    def run_global(*arrays: Array) -> Any:
        shards = map(partial(apply_per_dim, Group.take_local_slice), arrays, in_specs)
        return jax.tree.map(partial(apply_per_dim, Group.all_gather), local(*shards), out_specs)

    mapped, first = run_global, (0,) * len(matrix.sizes)
    for name, size in reversed(list(zip(matrix.names, matrix.sizes))):
        mapped = jax.vmap(mapped, in_axes=None, axis_name=name, axis_size=size)
    return lambda *arrays: jax.tree.map(lambda y: y[first], mapped(*arrays))


class EmulatedFunction(ShardedFunction):
    """Computes every shard on the default device. Arguments and results are global arrays."""

    def __init__(self, plan: Plan, options: SearchOptions = DEFAULT_OPTIONS) -> None:
        for node in (kernel.node for kernel, _ in plan.schedule.iter_kernels()):
            if isinstance(node.op, Callback | Print | RaggedDot):
                raise ShardplanError(
                    f"{node.source}: {node.op.name} cannot run under vmap, which emulates a mesh "
                    "on one device; use --emulate cpu"
                )
        super().__init__(plan, make_single_device_mesh(plan.matrix), options)

    def _map_over_devices(self, local: Callable[..., Any], results: Any) -> Callable[..., Any]:
        specs = jax.tree.map(lambda sharding: sharding.spec, (self.inputs, results))
        return jax.jit(emulate_shard_map(local, self.plan.matrix, *specs))
