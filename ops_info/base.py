"""The op-info base class. Each of its jobs is defined by a base class in a module of its own."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, final

import numpy as np

from ..layouts import Array, DeviceMatrix, TensorType
from ..layouts.dtypes import get_term_dtype
from .definition import Fusion
from .kernel import ReferenceKernel
from .padded_shapes import Extents, PaddedShape, is_paddable, to_padded_type
from .padding_rule import PaddingRule
from .shard import Shard
from .strategy import Strategy, enumerate_strategies
from .work_counts import WorkCounts

__all__ = ["Fusion", "OpInfo", "Shard"]


@dataclass(eq=False)
class OpInfo(PaddingRule, WorkCounts, ReferenceKernel):
    """One op at fixed shapes. A subclass defines `declare`, and overrides other members as needed.

    Args:
        inputs: The types of the unsharded inputs.
        outputs: The types of the unsharded outputs.
        apply: Computes the op on one device.
        params: The op's attributes.
    """

    def list_strategies(
        self, matrix: DeviceMatrix, partial_inputs: Collection[int] = (), any_order: bool = False
    ) -> tuple[Strategy, ...]:
        """All supported strategies on `matrix`. Only `partial_inputs` may be partial sums."""
        structure = self._specialize_structure(matrix, self.structure.sizes, partial_inputs)
        strategies = enumerate_strategies(structure, matrix, any_order)
        if type(self).check_support is OpInfo.check_support:
            return strategies
        return tuple(s for s in strategies if not Shard(self, s).check_support())

    @final
    def make_unsharded(self) -> Shard:
        return Shard(self, self.derive_strategy(DeviceMatrix((1,)), [()] * len(self.factors)))

    @final
    def run_unsharded(self, *inputs: Array) -> list[Array]:
        return self.make_unsharded().run(*inputs)

    @property
    def original(self) -> "OpInfo":
        """The innermost op-info that this one wraps, or self."""
        return self

    def unwrap_shard(self, shard: Shard) -> Shard:
        """The shard of `original` that corresponds to `shard`."""
        return shard

    def adapt_strategy(self, strategy: Any, devices: int) -> tuple["OpInfo", Any]:
        """The op-info and the complete strategy that a user-written `strategy` denotes."""
        return self, strategy

    def apply_padding(self, extents: Extents) -> "OpInfo":
        """The op on tensors padded to `extents`, in the dimensions that support padding."""
        tensors = (*self.inputs, *self.outputs)
        has_padded_size = any(size in extents for tensor in tensors for size in tensor.shape)
        if not has_padded_size or self.computes_on_host or not all(map(is_paddable, tensors)):
            return self
        padded_shapes = self.get_padded_shapes(extents)
        if not any(extent.is_padded for padded_shape in padded_shapes for extent in padded_shape):
            return self
        types = list(map(to_padded_type, tensors, padded_shapes))
        return self._replace_types(types, self.get_padded_params(padded_shapes), padded_shapes)

    @cached_property
    def widened(self) -> "OpInfo":
        """The op with narrow floats replaced by the dtype of partial sum terms."""
        dtypes = {k: v for k, v in self.params.items() if isinstance(v, np.dtype)}
        overrides = {k: get_term_dtype(v) for k, v in dtypes.items() if get_term_dtype(v) != v}
        return self._replace_types(
            [x.term_type for x in (*self.inputs, *self.outputs)], overrides, self.padded_shapes
        )

    def _replace_types(
        self,
        types: Sequence[TensorType],
        overrides: Mapping[str, Any],
        padded_shapes: Sequence[PaddedShape],
    ) -> "OpInfo":
        return replace(
            self,
            inputs=types[: len(self.inputs)],
            outputs=types[len(self.inputs) :],
            apply=partial(self.apply, **overrides),
            params={**self.params, **overrides},
            padded_shapes=padded_shapes,
        )
