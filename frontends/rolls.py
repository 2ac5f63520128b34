"""Converts `jnp.roll` to one op, since a shard count seldom divides the sizes of its two slices."""

import functools
from typing import Any

from ..jax_compat.jaxprs import find_roll_shifts
from ..layouts import TensorType
from ..ops_info import OpInfo
from ..ops_info.families.movement.remapping import build_remap
from ..ops_info.index_maps import Run


def match_roll(equation: Any, tensor: TensorType) -> OpInfo | None:
    """Returns the op-info of a `jit` equation that is `jnp.roll` or its transpose, else None."""
    shifts = find_roll_shifts(equation, tensor.shape) if tensor.is_shardable else None
    return None if shifts is None else _build_roll(tensor, shifts)


@functools.lru_cache(maxsize=1024)
def _build_roll(tensor: TensorType, shifts: tuple[int, ...]) -> OpInfo:
    runs = {
        dim: (Run(0, shift, size - shift), Run(shift, size - shift, 0))
        for dim, (shift, size) in enumerate(zip(shifts, tensor.shape))
        if shift
    }
    return build_remap("roll", [tensor], tensor.shape, runs)
