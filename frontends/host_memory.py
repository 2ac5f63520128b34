"""Memory spaces of jaxpr values, and copies between host and device memory."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from ..graph.builder import BlockBuilder, Operand
from ..layouts import TensorType
from ..ops_info.host_copy import build_host_copy


def is_on_host(aval: Any, sharding: Any = None) -> bool:
    """As in `jax.jit`, the memory kind of `sharding` overrides the memory space of `aval`."""
    if kind := getattr(sharding, "memory_kind", None):
        return kind.endswith("_host")
    return getattr(aval, "memory_space", None) is jax.memory.Space.Host


def to_placed_type(aval: Any, sharding: Any = None) -> TensorType:
    return TensorType(tuple(aval.shape), aval.dtype).to_memory_space(is_on_host(aval, sharding))


def move_to_memory(operand: Operand, on_host: bool, block: BlockBuilder, source: object) -> Operand:
    """Returns `operand` in host or device memory. Its users in `block` share one copy."""
    if operand.type.on_host == on_host:
        return operand
    return block.add_op(build_host_copy(operand.type), [operand], source)[0]


def make_memory_sharding(on_host: bool) -> NamedSharding | None:
    """Returns a sharding for a `jax.ShapeDtypeStruct` that specifies only the memory kind."""
    if not on_host:
        return None
    return NamedSharding(AbstractMesh((), ()), PartitionSpec(), memory_kind="pinned_host")
