"""The ops of an unrolled scan: slicing one iteration's input, and stacking the results."""

import functools
from collections.abc import Sequence

import numpy as np

from ...._support.lazy import jnp, lax
from ....cost_model import Count
from ....layouts import Array, TensorType
from ...base import Fusion, OpInfo
from ...rule import Cut, Rule, factors


class IterationSlice(OpInfo):
    """The index is an input, not a parameter, so that all iterations share one op-info."""

    only_moves = True
    padded_cuts = (Cut.FREE,)
    fusion = Fusion.LOOP

    def declare(self) -> Rule:
        dims = factors(self.outputs[0].rank)
        return Rule([[None, *dims], []], [dims], linear=[[0]])

    def flops(self) -> float:
        return 0

    def count_traffic_bytes(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return inputs[0] / self.inputs[0].shape[0] + outputs[0]


class IterationStack(OpInfo):
    only_moves = True
    padded_cuts = (Cut.FREE,)
    fusion = Fusion.LOOP

    def declare(self) -> Rule:
        dims, count = factors(self.inputs[0].rank), len(self.inputs)
        return Rule([dims] * count, [[None, *dims]], linear=[range(count)])


@functools.lru_cache(maxsize=4096)
def build_iteration_slice(stack: TensorType) -> OpInfo:
    def apply_op(x: Array, index: Array) -> Array:
        if isinstance(index, np.generic):  # A static slice fuses more freely.
            return lax.index_in_dim(x, int(index), keepdims=False)
        return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)

    index = TensorType((), np.dtype(np.int32))
    return IterationSlice(
        [stack, index], [stack.shaped(stack.shape[1:])], apply_op, name="trip_slice"
    )


@functools.lru_cache(maxsize=4096)
def build_iteration_stack(stack: TensorType) -> OpInfo:
    slices = [stack.shaped(stack.shape[1:])] * stack.shape[0]
    return IterationStack(slices, [stack], lambda *xs: jnp.stack(xs), name="trip_stack")
