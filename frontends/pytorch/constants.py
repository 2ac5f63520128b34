"""Tensors that depend only on shapes and constants, such as position indices.

They are traced like other tensors, so that a mask of any size remains a few ops. A module may also
branch on them, so each records the PyTorch call that computes it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from .arrays import to_numpy
from .torch_internals import disable_dispatch, pytree


class Constant:
    """A lazily evaluated call. Its arguments may be other `Constant`s."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, size: int) -> None:
        self._function, self._arguments, self._result = function, (args, kwargs), None
        self._inputs = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Constant)]
        self.max_size = max([size, *(x.max_size for x in self._inputs)])  # Includes intermediates.

    def compute_value(self) -> Any:
        pending: list[Constant] = [self]  # Iterative: long chains would exceed the recursion limit.
        with disable_dispatch():
            while pending:
                if missing := [x for x in pending[-1]._inputs if x._result is None]:
                    pending += missing
                elif (ready := pending.pop())._result is None:
                    args, kwargs = pytree.tree_map_only(
                        Constant, lambda x: x._result, ready._arguments
                    )
                    ready._result = ready._function(*args, **kwargs)
        return self._result


def fold_constant(tensor: torch.Tensor) -> jax.Array:
    """Converts `tensor` to a broadcast, storing one slice of each dimension that is constant."""
    with disable_dispatch():
        values = to_numpy(tensor)
    for axis in range(values.ndim):
        first = values[(slice(None),) * axis + (slice(1),)]
        values = first if np.all(values == first) else values
    return jnp.broadcast_to(values, tuple(tensor.shape))
