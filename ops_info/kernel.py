"""An op-info's reference kernel: what one device runs, and the collectives within it."""

import functools
from collections.abc import Callable
from typing import Any

from .._support.lazy import jax
from ..layouts import Array, Exchange
from .definition import OpDefinition
from .shard import Shard


class ReferenceKernel(OpDefinition):
    def kernel(self, shard: Shard, /, *inputs: Array) -> Any:
        """Computes one device's result: an array, or a sequence of them for several outputs."""
        return self.apply(*inputs)

    def exchanges(self, shard: Shard) -> list[Exchange]:
        """The collectives in `kernel`. Called only if an EXCHANGE factor is sharded."""
        return []

    def check_support(self, shard: Shard) -> str | None:
        """The unsupported reason, if any. Called only if an EXCHANGE factor is sharded."""
        return None

    def hides_exchanges(self, shard: Shard) -> bool:
        """Whether the kernel overlaps its collectives with its computation."""
        return False

    @property
    def is_shape_polymorphic(self) -> bool:
        """Whether the op stays correct at other shapes, as the kernel reads no shard offset."""
        return type(self).kernel is ReferenceKernel.kernel


@functools.cache
def jit_kernel(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Jits `kernel(shard, *inputs)` with a static shard, so that equal layers are traced once."""
    return jax.jit(kernel, static_argnums=0)
