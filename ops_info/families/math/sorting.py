"""Sorting. The sort axis is unsharded; an all-to-all moves its sharding to another dimension."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from ...._support.lazy import jnp
from ....cluster import Collective
from ....cost_model import Count
from ....layouts import Array, Exchange, TensorType
from ...attributes import INDEX, normalize_axis
from ...base import Fusion, OpInfo, Shard
from ...dimwise import DimwiseOp
from ...notation import get_shard_count
from ...registry import named, primitive
from ...rule import Cut, Dim, Rule


@primitive("sort")
class Sort(DimwiseOp):
    fusion = Fusion.ALONE
    cut = Cut.NEVER

    def list_modified_dims(self) -> Collection[int]:
        return [self.params["dimension"]]

    def list_linear_groups(self) -> list[list[int]]:
        return []

    def flops(self) -> float:
        (dim,) = self.list_modified_dims()
        return self.inputs[0].size * math.log2(max(self.inputs[0].shape[dim], 2))

    def scratch(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return sum(inputs)  # Merge sort and radix sort alternate between two buffers.


@primitive("approx_top_k")
class ApproximateTopK(Sort):
    def list_modified_dims(self) -> Collection[int]:
        return [self.params["reduction_dimension"] % self.inputs[0].rank]


class NamedSort(Sort):
    def adapt_strategy(self, strategy: Any, devices: int) -> tuple[OpInfo, Any]:
        """Accepts a sharded sort axis if its shard count divides an unsharded dimension."""
        shape, axis = self.inputs[0].shape, self.params["dimension"]
        shard_count = get_shard_count(strategy, 0, axis)
        for dim, size in enumerate(shape):
            if (
                shard_count > 1
                and get_shard_count(strategy, 0, dim) == 1
                and size % shard_count == 0
            ):
                params = {**self.params, "target_dim": dim}
                return AllToAllSort(
                    self.inputs, self.outputs, self.apply, params, self.name
                ), strategy
        return self, strategy


class AllToAllSort(Sort):
    """Moves the sharding of the sort axis to dimension `params["target_dim"]`, then sorts."""

    cut = Cut.EXCHANGE

    def declare(self) -> Rule:
        axis, target_dim = self.params["dimension"], self.params["target_dim"]
        source: list[Dim] = list(super().declare().inputs[0])
        source[target_dim] = None
        result = list(source)
        result[axis], result[target_dim] = None, source[axis]
        return Rule([source], [result] * len(self.outputs))

    def kernel(self, shard: Shard, x: Array) -> Any:
        axis = self.params["dimension"]
        return self.apply(shard.along(axis).all_to_all(x, self.params["target_dim"], axis))

    def exchanges(self, shard: Shard) -> list[Exchange]:
        axes = shard.along(self.params["dimension"]).axes
        return [Exchange(Collective.ALL_TO_ALL, axes, shard.inputs[0].nbytes)]


@named("Sort")
def _build_sort(x: TensorType, *, axis: int = -1, descending: bool = False) -> OpInfo:
    axis = normalize_axis(axis, x.rank)

    def apply_op(x: Array) -> list[Array]:
        order = jnp.argsort(x, axis, descending=descending).astype(INDEX)
        return [jnp.take_along_axis(x, order, axis), order]

    return NamedSort([x], [x, TensorType(x.shape, INDEX)], apply_op, {"dimension": axis})
