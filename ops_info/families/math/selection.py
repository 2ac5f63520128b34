"""Top-k, argmax and argmin. A sharded axis all-gathers local candidates and selects again."""

from collections.abc import Callable
from typing import Any, ClassVar

from ...._support.lazy import jax, jnp, lax
from ....cluster import Collective
from ....device_kernels.extrema import get_extremum_identity
from ....layouts import Array, Exchange, TensorType
from ...attributes import INDEX, normalize_axis, require, resize_dims, validate_minimum
from ...base import OpInfo, Shard
from ...registry import named, primitive
from ...rule import Cut, Rule, Uncut, factors
from .reduce import Reduce


def _select_across_shards(
    shard: Shard, x: Array, indices: Array, axis: int, select_indices: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Returns values and global indices. Gathering in index order breaks ties as on one device."""
    group = shard.along(axis)
    values = group.all_gather(jnp.take_along_axis(x, indices, axis), axis)
    indices = group.all_gather((indices + shard.offset(axis)).astype(indices.dtype), axis)
    best = select_indices(values)
    return jnp.take_along_axis(values, best, axis), jnp.take_along_axis(indices, best, axis)


def _list_candidate_exchanges(
    shard: Shard, axis: int, count: int, index: TensorType
) -> list[Exchange]:
    values = resize_dims(shard.inputs[0], [axis], count)
    sizes = values.nbytes, values.size * index.dtype.itemsize
    return [Exchange(Collective.ALL_GATHER, shard.along(axis).axes, nbytes) for nbytes in sizes]


@primitive("top_k")
class TopK(OpInfo):
    padded_cuts = (Cut.FREE,)

    def declare(self) -> Rule:
        axis = self.params["axis"]
        dims = factors(self.inputs[0].rank, Cut.EXCHANGE if self.params["k"] else Cut.NEVER, [axis])
        result = [Uncut(dim) if i == axis else dim for i, dim in enumerate(dims)]
        return Rule([dims], [result, result])

    def kernel(self, shard: Shard, x: Array) -> Any:
        if not shard.communicates:
            return self.apply(x)
        axis = self.params["axis"]

        def select_indices(x: Array) -> Array:
            return lax.top_k(x, min(self.params["k"], x.shape[axis]), axis=axis)[1]

        return _select_across_shards(shard, x, select_indices(x), axis, select_indices)

    def exchanges(self, shard: Shard) -> list[Exchange]:
        axis = self.params["axis"]
        count = min(self.params["k"], shard.inputs[0].shape[axis])
        return _list_candidate_exchanges(shard, axis, count, self.outputs[1])


@primitive("argmax")
class ArgMax(Reduce):
    """Returns the index, and also the value if there is a second output."""

    is_max: ClassVar[bool] = True

    def neutral(self) -> Any:
        """None if the input is complex, or if padded indices might overflow the index dtype."""
        if self.outputs[0].dtype.itemsize < 4 or self.inputs[0].dtype.kind == "c":
            return None
        return get_extremum_identity(self.inputs[0].dtype, self.is_max)

    def kernel(self, shard: Shard, x: Array) -> Any:
        result = self._find_padded_extremum(shard, x)
        if not (start := self.get_padded_shape(0)[self.axes[0]].start):
            return result
        # Leading padding is selected only if it ties with every valid element.
        index, *value = jax.tree.leaves(result)
        return [jnp.maximum(index, start) - start, *value]

    def _find_padded_extremum(self, shard: Shard, x: Array) -> Any:
        if not shard.communicates:
            return self.apply(x)

        def select_indices(x: Array) -> Array:
            result = self.apply(x)
            return self.restore_dims(result[0] if len(self.outputs) > 1 else result)

        value, index = _select_across_shards(
            shard, x, select_indices(x), self.axes[0], select_indices
        )
        return [y.reshape(output.shape) for y, output in zip((index, value), shard.outputs)]

    def exchanges(self, shard: Shard) -> list[Exchange]:
        return _list_candidate_exchanges(shard, self.axes[0], 1, self.outputs[0])


@primitive("argmin")
class ArgMin(ArgMax):
    is_max = False


@named("TopK")
def _build_top_k(x: TensorType, *, k: int, sorted: bool = True) -> OpInfo:
    """Returns the values, always sorted, and their indices."""
    axis = normalize_axis(-1, x.rank)
    validate_minimum(0, k=k)
    require(k <= x.shape[axis], f"k is {k}, but the last dimension has size {x.shape[axis]}")
    values = resize_dims(x, [axis], k)
    outputs = [values, TensorType(values.shape, INDEX)]
    return TopK([x], outputs, lambda x: lax.top_k(x, k), {"k": k, "axis": axis})


def _build_arg_extremum(
    x: TensorType, function: str, axis: int, keep_dims: bool, output_count: int
) -> OpInfo:
    """The op's outputs are the first `output_count` of (index, value)."""
    axis = normalize_axis(axis, x.rank)
    require(x.shape[axis], f"axis {axis} of {x} is empty")
    value = resize_dims(x, [axis], 1 if keep_dims else None)

    def apply_op(x: Array) -> Any:
        index = getattr(jnp, function)(x, axis, keepdims=True).astype(INDEX)
        index_and_value = index, jnp.take_along_axis(x, index, axis)
        results = [y if keep_dims else y.squeeze(axis) for y in index_and_value]
        return results if output_count > 1 else results[0]

    outputs = [TensorType(value.shape, INDEX), value][:output_count]
    return (ArgMax if function == "argmax" else ArgMin)([x], outputs, apply_op, {"axes": (axis,)})


def _register_arg_extrema(name: str, name_with_value: str) -> None:
    @named(name)
    def build_index_op(x: TensorType, *, axis: int = -1) -> OpInfo:
        return _build_arg_extremum(x, name.lower(), axis, keep_dims=False, output_count=1)

    @named(name_with_value)
    def build_index_value_op(x: TensorType, *, axis: int = 0, keep_dims: bool = False) -> OpInfo:
        """Returns the index and the value."""
        return _build_arg_extremum(x, name.lower(), axis, keep_dims, output_count=2)


_register_arg_extrema("Argmax", "ArgMaxWithValue")
_register_arg_extrema("Argmin", "ArgMinWithValue")
