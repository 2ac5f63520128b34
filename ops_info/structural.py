"""Op-infos that compute nothing, and the one for primitives that have no rule."""

from functools import cached_property

from ..device_kernels.fallback_flops import estimate_fallback_flops
from .base import Fusion, OpInfo
from .registry import primitive
from .rule import Cut, Rule, factors


@primitive("copy", "stop_gradient", "name", "stage", "xla_metadata_value")
class Identity(OpInfo):
    padded_cuts = (Cut.FREE,)
    only_moves = True
    fusion = Fusion.VIEW

    def declare(self) -> Rule:
        dims = factors(self.inputs[0].rank)
        return Rule([dims], [dims], linear=[[0]])


class BlockArgument(OpInfo):
    """Constrains the tensors on both sides of a region boundary, such as a loop's, to one layout.

    The leading dimension over which a scan iterates exists on one side only, and is not sharded.
    """

    only_moves = True
    fusion = Fusion.VIEW

    def declare(self) -> Rule:
        dims = factors(min(x.rank for x in (*self.inputs, *self.outputs)))
        inputs, outputs = (
            [[None] * (x.rank - len(dims)) + dims for x in side]
            for side in (self.inputs, self.outputs)
        )
        return Rule(inputs, outputs, [range(len(inputs))] if self.params["carries_sums"] else [])


class ReplicatedOp(OpInfo):
    """Runs on replicated operands on every device."""

    @property
    def has_effects(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.params.get("has_effects", False)

    @property
    def is_fallback(self) -> bool:
        return type(self) is ReplicatedOp  # A subclass is replicated by its own rule.

    def declare(self) -> Rule:
        return Rule([[None] * x.rank for x in self.inputs], [[None] * y.rank for y in self.outputs])

    def flops(self) -> float:
        return self._estimated_flops

    @cached_property
    def _estimated_flops(self) -> float:
        return estimate_fallback_flops(self.apply, self.inputs, self.outputs)
