"""Which dimensions of an op-info may be padded, and what the padding must contain."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar, final

import numpy as np

from .padded_shapes import Extent, Extents, PaddedShape, compute_padded_shape
from .rule import Cut, Factor
from .sharding_rule import ShardingRule


class PaddingRule(ShardingRule):
    # The factor kinds along which the kernel accepts any size, and arbitrary padding values.
    padded_cuts: ClassVar[Collection[Cut]] = ()

    def neutral(self) -> Any:
        """The value that padding must contain along the factors that the op reduces, if any."""
        return None

    def can_pad(self, factor: Factor) -> bool:
        if factor.size or not self.padded_cuts:
            return False
        if factor.cut in self.padded_cuts or (neutral := self.neutral()) is None:
            return factor.cut in self.padded_cuts
        return all(np.asarray(neutral).astype(x.dtype) == neutral for x in self.inputs)

    def get_padded_shapes(self, extents: Extents) -> Sequence[PaddedShape]:
        """The padded shape in which the op accepts or returns each operand."""
        return [
            tuple(
                extent
                if isinstance(dim, Factor) and self.can_pad(dim)
                else Extent.make_unpadded(extent.size)
                for extent, dim in zip(compute_padded_shape(tensor, extents), dims)
            )
            for tensor, dims in zip(
                (*self.inputs, *self.outputs), (*self.rule.inputs, *self.rule.outputs)
            )
        ]

    def get_padded_params(self, padded_shapes: Sequence[PaddedShape]) -> dict[str, Any]:
        """The `params` that change with these padded shapes. `apply` receives them as keywords."""
        return {}

    def list_masked_dims(self, operand: int) -> list[int]:
        """The dimensions of an input whose padding must first be filled with `neutral`."""
        if not self.padded_shapes or self.neutral() is None:
            return []
        pairs = enumerate(zip(self.get_padded_shape(operand), self.rule.inputs[operand]))
        padded = [(dim, factor) for dim, (extent, factor) in pairs if extent.is_padded]
        return [dim for dim, f in padded if isinstance(f, Factor) and f.cut not in self.padded_cuts]

    @final
    def get_padded_shape(self, operand: int) -> PaddedShape:
        tensors = (*self.inputs, *self.outputs)
        return (
            self.padded_shapes[operand]
            if self.padded_shapes
            else compute_padded_shape(tensors[operand], {})
        )
