"""Conversion of device matrices and layouts to and from `jax.sharding`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from ..errors import ShardplanError
from .device_matrix import DeviceMatrix
from .layout import Layout, TensorType
from .pins import Pin, compute_rank_runs


def to_mesh(matrix: DeviceMatrix, devices: Sequence[Any]) -> Mesh:
    """Rank i is `devices[i]`."""
    return Mesh(np.array(devices[: matrix.devices]).reshape(matrix.sizes), matrix.names)


def from_mesh(mesh: Mesh | AbstractMesh) -> DeviceMatrix:
    return DeviceMatrix(tuple(mesh.axis_sizes), tuple(mesh.axis_names))


def to_partition_spec(layout: Layout, matrix: DeviceMatrix) -> PartitionSpec:
    if layout.partial:
        raise ShardplanError(f"{layout.to_string(matrix)} is a partial sum; reduce it first")
    entries = [matrix.get_axis_names(axes) for axes in layout.dims]
    return PartitionSpec(*(names[0] if len(names) == 1 else names or None for names in entries))


def from_partition_spec(spec: PartitionSpec, rank: int, matrix: DeviceMatrix) -> Layout:
    if len(spec) > rank:
        raise ShardplanError(f"{spec} has {len(spec)} entries, but the array has {rank} dimensions")
    entries = [(entry,) if isinstance(entry, str) else entry or () for entry in spec]
    if unknown := [name for names in entries for name in names if name not in matrix.names]:
        raise ShardplanError(f"{spec} names {unknown[0]!r}, but the mesh is {matrix}")
    axes = [[matrix.names.index(name) for name in names] for names in entries]
    dims = [tuple(axis for axis in dim if axis in matrix.axes) for dim in axes]
    return Layout((*dims, *[()] * (rank - len(dims))))


def to_named_sharding(layout: Layout, mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, to_partition_spec(layout, from_mesh(mesh)))


def match_memory_kind(tensor: TensorType, sharding: NamedSharding) -> NamedSharding:
    return sharding.with_memory_kind("pinned_host") if tensor.on_host else sharding


def to_pin(sharding: NamedSharding, rank: int) -> Pin:
    unconstrained = [
        dim for dim, entry in enumerate(sharding.spec) if entry is PartitionSpec.UNCONSTRAINED
    ]
    spec = PartitionSpec(
        *(None if d in unconstrained else entry for d, entry in enumerate(sharding.spec))
    )
    matrix = from_mesh(sharding.mesh)
    dims = from_partition_spec(spec, rank, matrix).dims
    return Pin(
        tuple(
            None if d in unconstrained else compute_rank_runs(axes, matrix)
            for d, axes in enumerate(dims)
        )
    )
