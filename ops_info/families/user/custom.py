"""Opaque kernels, whose author declares the sharding rule in einsum notation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ....cost_model import ComputeUnit, UnitKind
from ....errors import ShardplanError
from ....layouts import Array
from ...base import OpInfo, Shard
from ...output_sums import PerOutputSums
from ...registry import primitive
from ...rule import Cut, Factor, Rule

EinsumTerms = tuple[tuple[str, ...], ...]  # For each operand, a letter for each dimension.
# A kernel with more FLOPs per operand element than this is costed as a matmul.
_MATMUL_INTENSITY = 16


class UserKernel(OpInfo):
    @property
    def effects(self) -> Any:
        """The effects in the kernel's jaxpr."""
        raise NotImplementedError

    @property
    def has_effects(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.params.get("has_effects", False)

    @property
    def is_matmul(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        element_count = sum(x.size for x in (*self.inputs, *self.outputs))
        return self.flops() > _MATMUL_INTENSITY * element_count

    @property
    def compute_unit(self) -> ComputeUnit:
        if not self.is_matmul:
            return ComputeUnit()
        largest = max(self.inputs or self.outputs, key=lambda x: x.size)
        return ComputeUnit(UnitKind.MATMUL, (largest.dtype,))


@dataclass(frozen=True, eq=False)
class CustomKernel:
    """A `custom_op` call at fixed types. `function` maps input shards to a list of results."""

    name: str
    function: Callable[..., Sequence[Any]]
    inputs: EinsumTerms
    outputs: EinsumTerms
    whole: frozenset[str]
    flops: float
    avals: tuple[Any, ...]  # The abstract values of the results.
    effects: Any

    def __repr__(self) -> str:
        return self.name


@primitive("shardplan_custom_op")
@dataclass(eq=False)
class CustomOp(PerOutputSums, UserKernel):
    """An output that lacks a sharded letter is a partial sum."""

    def __post_init__(self) -> None:
        self.name = self.params["kernel"].name

    @property
    def effects(self) -> Any:
        return self.params["kernel"].effects

    def declare(self) -> Rule:
        kernel: CustomKernel = self.params["kernel"]
        # Output-only letters are not sharded: the function could not infer their local size.
        letters = dict.fromkeys(x for term in kernel.inputs for x in term if x not in kernel.whole)
        letter_factors = {
            x: Factor(Cut.FREE if all(x in term for term in kernel.outputs) else Cut.SUM)
            for x in letters
        }
        sides = kernel.inputs, kernel.outputs
        inputs, outputs = (
            [[letter_factors.get(x) for x in term] for term in side] for side in sides
        )
        return Rule(inputs, outputs)

    def kernel(self, shard: Shard, *inputs: Array) -> Any:
        results = self.params["kernel"].function(*inputs)
        for j, (y, expected) in enumerate(zip(results, shard.outputs)):
            if y.shape != expected.shape:
                input_types = ", ".join(map(str, shard.inputs))
                raise ShardplanError(
                    f"{self.name} received the shards {input_types}, so its result {j} should be "
                    f"{expected}, but it has the shape {list(y.shape)}; derive the function's "
                    "sizes from its arguments, or name the letter in `whole`"
                )
        return results

    def flops(self) -> float:
        return self.params["kernel"].flops
