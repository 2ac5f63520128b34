"""The distinct values of a vector. The op is replicated on every device."""

from collections.abc import Sequence

from ...._support.lazy import jnp
from ....cost_model import Count
from ....layouts import Array, TensorType
from ...attributes import INDEX, require
from ...base import OpInfo
from ...registry import named
from ...structural import ReplicatedOp


class Unique(ReplicatedOp):
    def scratch(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return inputs[0] + 2 * outputs[1]  # The sorted values, their order and their ranks.

    def flops(self) -> float:
        return self.inputs[0].size * self.inputs[0].size.bit_length()


@named("Unique")
def _build_unique(x: TensorType) -> OpInfo:
    """Returns the sorted distinct values, padded with the minimum, and the inverse indices."""
    require(x.rank == 1, f"expects a vector, but the input is {x}")

    def apply_op(x: Array) -> list[Array]:
        values, inverse = jnp.unique(x, return_inverse=True, size=x.size)
        return [values, inverse.astype(INDEX)]

    return Unique([x], [x, TensorType(x.shape, INDEX)], apply_op)
