"""The placement of a plan's arguments and results, as `jax.sharding` objects."""

import functools
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..cluster import Cluster, describe_devices, format_bytes, format_seconds
from ..cluster.device_discovery import order_for_torus, sort_by_rank
from ..errors import ShardplanError
from ..frontends.explicit_sharding import AnyMesh
from ..jax_compat.tracing import TreeDef
from ..layouts import DeviceMatrix, Layout, TensorType
from ..layouts.jax_sharding import match_memory_kind, to_mesh, to_partition_spec
from ..passes.pipeline.stacks import StagePlacement

Devices = tuple[Any, ...] | None  # In rank order. None selects the default devices.
STAGE_AXIS = "stage"


class JobSharding(NamedSharding):
    """The sharding of a multi-process array whose shards may all be on one process.

    Orbax treats a fully addressable array as process-local, and refuses to save it.
    """

    @property
    def is_fully_addressable(self) -> bool:
        return False


class Leaves(NamedTuple):
    """A function's flat arguments or results. In a pipeline, `layouts` are on a stage's mesh."""

    tree: TreeDef
    types: Sequence[TensorType]
    layouts: Sequence[Layout]
    placements: Sequence[StagePlacement] = ()

    def compute_specs(self, matrix: DeviceMatrix) -> list[PartitionSpec]:
        specs = [to_partition_spec(layout, matrix) for layout in self.layouts]
        for i, (_, dim) in enumerate(self.placements):
            if dim is not None:
                names = STAGE_AXIS, *matrix.get_axis_names(self.layouts[i].dims[dim])
                specs[i] = PartitionSpec(*specs[i][:dim], names, *specs[i][dim + 1 :])
        return specs


class Placement:
    """The interface that `Plan` and `SavedPlan` share. Specs and estimates need no devices.

    Argument pytrees are tuples with one entry per non-static argument.
    """

    matrix: Any  # In a pipeline, the device matrix of one stage.
    stages: Any = 1
    arguments: Any
    results: Any
    pinned_meshes: Any = ()
    typed_shardings: Any = None
    explicit_devices: Devices = None
    step_seconds: Any
    wire_bytes: Any
    peak_bytes: Any

    def set_devices(self, devices: Devices) -> Self:
        """Sets the devices of the plan's shardings in place, and returns `self`."""
        self.explicit_devices = devices
        self.__dict__.pop("mesh", None)
        return self

    @cached_property
    def mesh(self) -> Mesh:
        """Uses the device order of the pinned shardings' mesh, if there is one."""
        matrix = self.global_matrix
        orders = {tuple(mesh.devices.flat) for mesh in self.pinned_meshes if isinstance(mesh, Mesh)}
        if len(orders) > 1:
            raise ShardplanError("the pinned shardings have different device orders; use one mesh")
        devices = orders.pop() if orders else self.explicit_devices or select_devices(*matrix.sizes)
        if self.explicit_devices and set(devices) != set(self.explicit_devices):
            raise ShardplanError(
                "a pinned sharding uses other devices than those in `devices`; build its mesh "
                "from `devices`"
            )
        if len(devices) != matrix.devices:
            raise ShardplanError(
                f"a pinned sharding spans {len(devices)} devices, but the cluster has "
                f"{matrix.devices}; use a mesh of them all, or pass a cluster of that size"
            )
        return to_mesh(matrix, devices)

    @property
    def global_matrix(self) -> DeviceMatrix:
        """The matrix of all devices. In a pipeline, the first axis is the stage."""
        if self.stages == 1:
            return self.matrix
        return DeviceMatrix((self.stages, *self.matrix.sizes), (STAGE_AXIS, *self.matrix.names))

    def get_stage_mesh(self, stages: Sequence[int]) -> Mesh:
        if len(set(stages)) < len(stages):
            raise ShardplanError(
                "this placement of stacked layers on stages is not representable as a "
                "NamedSharding, so it can only be simulated; keep the layers in a list, or let the "
                "planner choose"
            )
        return Mesh(self.mesh.devices[list(stages)], self.mesh.axis_names)

    @property
    def in_specs(self) -> Any:
        return self.arguments.tree.unflatten(self.arguments.compute_specs(self.matrix))

    @property
    def out_specs(self) -> Any:
        return self.results.tree.unflatten(self.results.compute_specs(self.matrix))

    @property
    def in_shardings(self) -> Any:
        """Uses the plan's mesh, or the caller's for an argument with an explicitly sharded type."""
        return self.arguments.tree.unflatten(self._build_argument_shardings())

    @property
    def out_shardings(self) -> Any:
        typed_shardings = self.typed_shardings and self.typed_shardings.results
        return self.results.tree.unflatten(self._build_shardings(self.results, typed_shardings))

    @property
    def abstract_args(self) -> Any:
        """A sharded `jax.ShapeDtypeStruct` per argument, usable as an Orbax restore target."""
        leaves = self.arguments
        return leaves.tree.unflatten(
            jax.ShapeDtypeStruct(*tensor, sharding=sharding)
            for tensor, sharding in zip(leaves.types, self._build_argument_shardings())
        )

    def _build_argument_shardings(self) -> list[NamedSharding]:
        typed_shardings = self.typed_shardings and self.typed_shardings.arguments
        return self._build_shardings(self.arguments, typed_shardings)

    def _build_shardings(
        self, leaves: Leaves, typed_shardings: Sequence[Any] | None
    ) -> list[NamedSharding]:
        get_mesh = functools.cache(self.get_stage_mesh)
        meshes = [
            get_mesh(placement.stages) for placement in leaves.placements
        ] or itertools.repeat(self.mesh)
        sharding_class = (
            JobSharding if leaves.placements and jax.process_count() > 1 else NamedSharding
        )
        rows = zip(
            meshes, leaves.compute_specs(self.matrix), typed_shardings or itertools.repeat(None)
        )
        shardings = [
            sharding_class(mesh, spec)
            if typed_sharding is None
            else self._bind_devices(typed_sharding)
            for mesh, spec, typed_sharding in rows
        ]
        return list(map(match_memory_kind, leaves.types, shardings))

    def _bind_devices(self, sharding: NamedSharding) -> NamedSharding:
        if isinstance(mesh := sharding.mesh, Mesh):
            return sharding
        devices = self.mesh.devices.reshape(mesh.axis_sizes)
        return sharding.update(mesh=Mesh(devices, mesh.axis_names, mesh.axis_types))

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(mesh {self.global_matrix}; "
            f"step {format_seconds(self.step_seconds)}; sends {format_bytes(self.wire_bytes)}; "
            f"peak {format_bytes(self.peak_bytes)})"
        )


def validate_devices(devices: Any) -> Devices:
    """Accepts a list or array of devices, including compile-only ones."""
    if devices is None:
        return None
    flat_devices = tuple(np.asarray(devices, object).flat)
    if not flat_devices or not all(isinstance(device, jax.Device) for device in flat_devices):
        raise ShardplanError(
            f"devices is {devices!r:.80}; give a list of JAX devices, such as jax.devices()[:4]"
        )
    if (
        len(set(flat_devices)) < len(flat_devices)
        or len({device.platform for device in flat_devices}) > 1
    ):
        raise ShardplanError("devices must be distinct, and all of one platform")
    return flat_devices


def get_mesh_devices(mesh: AnyMesh | None, cluster: Cluster | None) -> Devices:
    """Returns the devices of `mesh` in order, or None if `cluster` has a different size."""
    if isinstance(mesh, Mesh) and (cluster is None or cluster.devices == mesh.size):
        return tuple(mesh.devices.flat)
    return None


def resolve_cluster(cluster: Cluster | None, devices: Devices, mesh: AnyMesh | None) -> Cluster:
    """If `cluster` is None, describes `devices`, which default to `jax.devices()`."""
    if cluster is None:
        count = len(devices) if devices else mesh.size if mesh else jax.device_count()
        return describe_devices(devices or sort_by_rank(jax.devices())[:count], count)
    if devices and cluster.devices != len(devices):
        raise ShardplanError(
            f"the cluster {cluster.name} has {cluster.devices} devices, but `devices` lists "
            f"{len(devices)}; make them agree, or leave the cluster out"
        )
    return cluster


def select_devices(*sizes: int) -> Sequence[Any]:
    """Returns the default devices if there are enough for `sizes`, otherwise CPU devices."""
    count = math.prod(sizes)
    if jax.process_count() > 1 and count != jax.device_count():
        raise ShardplanError(
            f"the plan is for {count} devices, but the {jax.process_count()} processes have "
            f"{jax.device_count()} together; plan for a cluster of {jax.device_count()}"
        )
    if len(jax.devices()) == count:
        return order_for_torus(sort_by_rank(jax.devices()), sizes)
    if len(jax.devices()) > count:
        return sort_by_rank(jax.devices())[:count]
    if jax.config.values["jax_num_cpu_devices"] >= count:
        return jax.devices("cpu")[:count]
    raise ShardplanError(
        f"the plan needs {count} devices, but JAX has {len(jax.devices())}; call "
        f"shardplan.emulate_devices({count}) before creating any array, or use shardplan.plan, "
        "which needs no devices"
    )
