"""Matches the matmuls by a graph's arguments, through casts, transposes and scans."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...graph.def_use import DefUseIndex
from ...graph.ir import ControlFlowKind, Node, Value
from ...layouts import TensorType

_CAST_OPS = "convert_element_type", "copy", "stop_gradient"
_WEIGHT_OPERANDS = {"dot_general": (0, 1), "ragged_dot_general": (1,)}


class WeightMatmul(NamedTuple):
    """A matmul with these primitive `params`, whose operand `weight_index` is a weight."""

    params: Mapping[str, Any]
    weight_index: int
    weight_type: TensorType
    result_type: TensorType

    @property
    def is_ragged(self) -> bool:
        return "dimension_numbers" not in self.params

    @property
    def dimension_numbers(self) -> Any:
        """As in `lax.dot_general`, with the weight as the right operand."""
        ragged = self.params.get("ragged_dot_dimension_numbers")
        pairs = ragged.dot_dimension_numbers if ragged else self.params["dimension_numbers"]
        return [pair if self.weight_index else pair[::-1] for pair in pairs]

    @property
    def contracting_dim(self) -> int:
        """-1 or -2, or 0 unless the weight is a matrix after its leading batch dimensions."""
        (_, contracting), (_, batch) = self.dimension_numbers
        rank, batch_rank = self.weight_type.rank, 1 if self.is_ragged else len(batch)
        is_matrix = rank == batch_rank + 2 and tuple(batch) == (*range(len(batch)),)
        if is_matrix and len(contracting) == 1 and contracting[0] >= batch_rank:
            return contracting[0] - rank
        return 0

    def multiply_by(self, x: jax.Array, weight: jax.Array, dtype: Any) -> jax.Array:
        """`weight` is [..., outputs, inputs]. The result has the outputs last."""
        (contracting, _), batch = self.dimension_numbers
        dimensions = (contracting, (weight.ndim - 1,)), batch
        return lax.dot_general(x, weight, dimensions, preferred_element_type=dtype)

    def to_result_type(self, y: jax.Array) -> jax.Array:
        """Gives a result of `multiply_by` the original's dimension order and dtype."""
        y = y if self.weight_index else jnp.moveaxis(y, -1, self.weight_type.rank - 2)
        return y.astype(self.result_type.dtype)


class WeightUse(NamedTuple):
    """A use of `argument` by the op at `position`. Only a matmul has the remaining fields."""

    position: int
    argument: int
    contracting_dim: int = 0  # -1 or -2, of the argument before any transpose.
    is_batched: bool = False  # Whether the operand is a batch of matrices, as experts are.
    flops: int = 0


def list_weight_uses(index: DefUseIndex, weights: Sequence[Value]) -> list[WeightUse]:
    """Returns the uses in execution order. `WeightUse.argument` is an index into `weights`."""

    def find_uses(argument: int, value: Value, is_transposed: bool) -> Iterator[WeightUse]:
        for position in dict.fromkeys(index.uses[value]):
            step, use = index.ops[position], WeightUse(position, argument)
            if step is None:  # The result of a region.
                yield use
                continue
            for i in (i for i, operand in enumerate(step.inputs) if operand is value):
                if not isinstance(step, Node):
                    if step.kind is ControlFlowKind.SCAN and i >= step.carry_count:
                        yield from find_uses(argument, step.regions[0].arguments[i], is_transposed)
                    else:
                        yield use
                elif (transposes := _is_matrix_transpose(step)) or step.op.name in _CAST_OPS:
                    yield from find_uses(argument, step.outputs[0], is_transposed ^ transposes)
                elif (matmul := match_matmul(step, i)) and (dim := matmul.contracting_dim):
                    flops = 2 * matmul.result_type.size * value.type.shape[dim]
                    yield use._replace(
                        contracting_dim=-3 - dim if is_transposed else dim,
                        is_batched=value.type.rank > 2,
                        flops=flops * int(index.count_runs(position)),
                    )
                else:
                    yield use

    return sorted(use for i, weight in enumerate(weights) for use in find_uses(i, weight, False))


def match_matmul(node: Node, weight_index: int) -> WeightMatmul | None:
    if weight_index not in _WEIGHT_OPERANDS.get(node.op.name, ()):
        return None
    return WeightMatmul(
        node.op.params, weight_index, node.op.inputs[weight_index], *node.op.outputs
    )


def select_linear_weights(uses: Sequence[WeightUse]) -> dict[int, WeightUse]:
    """Maps each argument that only matmuls of one form use to a use with their total FLOPs.

    The last matmul is the output layer, whose weight is excluded.
    """
    uses_by_argument = defaultdict(list)
    for use in uses:
        uses_by_argument[use.argument].append(use)
    output_weight = next((use.argument for use in reversed(uses) if use.contracting_dim), None)
    return {
        argument: group[0]._replace(flops=sum(use.flops for use in group))
        for argument, group in uses_by_argument.items()
        if argument != output_weight
        and group[0].contracting_dim
        and len({(use.contracting_dim, use.is_batched) for use in group}) == 1
    }


def _is_matrix_transpose(node: Node) -> bool:
    order = tuple(node.op.params["permutation"]) if node.op.name == "transpose" else ()
    return order == (*range(len(order) - 2), len(order) - 1, len(order) - 2)
