"""What an op computes, independently of its sharding."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar, final

import numpy as np

from ..layouts import TensorType
from .index_maps import IndexMap
from .padded_shapes import PaddedShape


class Fusion(Enum):
    """How the compiler fuses an op, which determines its memory traffic."""

    VIEW = auto()  # Aliases its input: no work and no memory.
    LOOP = auto()  # Elementwise. Fused into a user that is a loop or a reduction.
    REDUCE = auto()  # The loops that produce its operands are fused into it.
    ALONE = auto()


@dataclass(eq=False)
class OpDefinition:
    """An op at fixed shapes.

    `apply` computes the op on one device. `literals` maps input indices to known scalars.
    `context` restores the JAX settings under which the op was traced.
    An op on padded tensors has one padded shape per operand, inputs first.
    """

    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType]
    apply: Callable[..., Any]
    params: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""
    literals: Mapping[int, Any] = field(default_factory=dict)
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    computes_on_host: bool = False
    padded_shapes: Sequence[PaddedShape] = field(default=(), kw_only=True)

    fusion: ClassVar[Fusion] = Fusion.ALONE
    has_effects: ClassVar[bool] = False  # Must run exactly once: never merged or recomputed.
    takes_any_float: ClassVar[bool] = False  # Accepts and returns float32 for narrower floats.
    only_moves: ClassVar[bool] = False  # Each output element is an input element or zero.

    @property
    def can_recompute(self) -> bool:
        return not self.has_effects

    @cached_property
    @final
    def has_narrow_floats(self) -> bool:
        return any(x.term_type is not x for x in (*self.inputs, *self.outputs))

    def list_index_maps(self, constants: Mapping[int, np.ndarray]) -> Sequence[IndexMap] | None:
        """One index map per output, if the op is a static copy given these constant inputs."""
        return None

    def fold_constants(self, *inputs: np.ndarray) -> np.ndarray | None:
        """The result in NumPy, for the ops from which JAX builds constant indices."""
        return None
