"""One-hot encoding. If the class dimension is sharded, each device encodes its local classes."""

from collections.abc import Mapping, Sequence

from ...._support.lazy import jax, jnp
from ....device_kernels.indices import to_signed
from ....layouts import Array, TensorType
from ...attributes import normalize_axis, require, to_index_type, validate_minimum
from ...base import Fusion, OpInfo, Shard
from ...registry import from_kernel, named
from ...rule import Dim, Factor, Rule, factors


class OneHot(OpInfo):
    fusion = Fusion.LOOP

    def declare(self) -> Rule:
        dims, axis = factors(self.inputs[0].rank), self.params["axis"]
        return Rule([dims, [], []], [[*dims[:axis], Factor(), *dims[axis:]]])

    @property
    def strategy_dims(self) -> Sequence[Sequence[Dim]]:
        return [self.rule.outputs[0], [], []]

    def order_mesh_axes(self, cuts: Mapping[Factor, int], repeats: Factor) -> Sequence[Factor]:
        classes = self.factors[-1]
        return [repeats, *self.factors] if cuts[classes] > 1 else [*self.factors, repeats]

    def kernel(self, shard: Shard, indices: Array, on: Array, off: Array) -> Array:
        axis = self.params["axis"]
        depth = shard.outputs[0].shape[axis]
        local = to_signed(indices) - shard.get_group(self.factors[-1]).get_position() * depth
        return jnp.where(jax.nn.one_hot(local, depth, dtype=bool, axis=axis), on, off)


@named("OneHot")
def _build_one_hot(
    indices: TensorType, on: TensorType, off: TensorType, *, depth: int, axis: int = -1
) -> OpInfo:
    """The strategy's first list shards the output. An index outside [0, depth) is all `off`."""
    require(on.rank == off.rank == 0, f"on and off must be scalars, but are {on} and {off}")
    validate_minimum(1, depth=depth)
    axis = normalize_axis(axis, indices.rank + 1)
    result = on.shaped((*indices.shape[:axis], depth, *indices.shape[axis:]))
    return from_kernel(OneHot, [to_index_type(indices), on, off], [result], axis=axis)
