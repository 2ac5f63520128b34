"""JAX's explicit sharding, in which an array's type includes its sharding on the caller's mesh."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.core import eval_context
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from ..errors import ShardplanError
from ..jax_compat.tracing import get_context_mesh, is_tracer

AnyMesh = Mesh | AbstractMesh


class TypedShardings(NamedTuple):
    """The caller-visible sharding of each leaf; None for an argument whose type has none."""

    mesh: AnyMesh
    arguments: list[NamedSharding | None]
    results: list[NamedSharding]


def is_explicit(sharding: Any) -> bool:
    return isinstance(sharding, NamedSharding) and bool(sharding.mesh.explicit_axes)


def get_typed_sharding(leaf: Any, aval: Any) -> NamedSharding | None:
    """Returns the sharding in an argument's type, if any, on a concrete mesh where one is known."""
    if not is_explicit(aval.sharding):
        return None
    concrete = None if is_tracer(leaf) else getattr(leaf, "sharding", None)
    if not isinstance(concrete, NamedSharding):
        return bind_mesh(aval.sharding, get_context_mesh())
    # A type omits the Auto axes of a mesh that has both Auto and Explicit axes.
    spec = concrete.spec if concrete.mesh.auto_axes else aval.sharding.spec
    padded = spec.update(partitions=(*spec.partitions, *[None] * (aval.ndim - len(spec))))
    return bind_mesh(concrete.update(spec=padded), get_context_mesh())


def bind_mesh(sharding: NamedSharding, mesh: AnyMesh | None) -> NamedSharding:
    """Replaces the abstract mesh of `sharding` by the concrete `mesh`, if their axes are equal."""
    is_abstract = isinstance(mesh, Mesh) and sharding.mesh == mesh.abstract_mesh
    return sharding.update(mesh=mesh) if is_abstract else sharding


def find_caller_mesh(
    shardings: Iterable[NamedSharding | None], out_shardings: Any
) -> AnyMesh | None:
    """Returns the mesh of the typed arguments, else of `jax.set_mesh`, else of `out_shardings`."""
    if meshes := [sharding.mesh for sharding in shardings if sharding and is_explicit(sharding)]:
        return next((mesh for mesh in meshes if isinstance(mesh, Mesh)), meshes[0])
    if mesh := get_context_mesh():
        return mesh
    pins = jax.tree.leaves(out_shardings, lambda entry: entry is None)
    return pins[0].mesh if pins and all(map(is_explicit, pins)) else None


def get_result_sharding(aval: Any, mesh: AnyMesh) -> NamedSharding:
    """As in `jax.jit`: the sharding in `aval`, or replicated if it has none."""
    if is_explicit(aval.sharding):
        return bind_mesh(aval.sharding, mesh)
    return NamedSharding(mesh, PartitionSpec())


def to_pin_sharding(sharding: NamedSharding, location: object) -> NamedSharding:
    if sharding.spec.unreduced:
        raise ShardplanError(
            f"{location} has the unreduced type {sharding.spec}, but a plan's arguments and "
            "results must be reduced; reshard it to a type without `unreduced`"
        )
    return sharding.update(spec=PartitionSpec(*sharding.spec.partitions))


def to_auto_mesh(mesh: AnyMesh) -> AbstractMesh:
    return mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))


def to_reshard_constraint(target: NamedSharding) -> NamedSharding | None:
    """Returns the constraint of a `reshard` to `target`. Auto axes stay unconstrained."""
    if not is_explicit(target) or target.spec.unreduced:
        return None
    unnamed = PartitionSpec.UNCONSTRAINED if target.mesh.auto_axes else None
    entries = (entry or unnamed for entry in target.spec.partitions)
    return NamedSharding(to_auto_mesh(target.mesh), PartitionSpec(*entries))


def strip_explicit_mesh(constant: Any) -> Any:
    """Removes the caller's mesh from the type of a closed-over array."""
    if is_tracer(constant) or not is_explicit(jax.typeof(constant).sharding):
        return constant
    with eval_context(), jax.set_mesh(None):
        return jax.device_get(constant)
