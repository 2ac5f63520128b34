"""The FLOPs of an op that has no rule."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from .._support.lazy import jax
from ..layouts import TensorType

# Below this operand size, even the upper estimate is less than a launch, so XLA is not queried.
_MIN_QUERY_SIZE = 2**12


def estimate_fallback_flops(
    apply: Callable[..., Any], inputs: Sequence[TensorType], outputs: Sequence[TensorType]
) -> float:
    """XLA's FLOP count or, for an opaque custom call, a conservative estimate.

    The estimate is a matmul of square matrices with the size of the largest operand, since custom
    kernels mostly do work of that kind, such as attention.
    """
    largest = max((tensor.size for tensor in (*inputs, *outputs)), default=0)
    if largest >= _MIN_QUERY_SIZE:
        # Lowering can raise any exception: the op may need a mesh, or an unavailable platform.
        with contextlib.suppress(Exception):
            lowered = jax.jit(apply).lower(*(jax.ShapeDtypeStruct(*x) for x in inputs))
            if "custom_call" not in lowered.as_text():
                return max(largest, lowered.cost_analysis()["flops"])  # pyright: ignore
    return 2 * largest**1.5
