"""JAX, imported at first use, so that `shardplan op` and `--help` do not wait for it."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["jax", "jnp", "lax"]

if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    from jax import lax
else:

    class _LazyModule:
        def __init__(self, name: str) -> None:
            self._name = name

        def __getattr__(self, attribute: str) -> Any:
            return getattr(importlib.import_module(self._name), attribute)

    jax, jnp, lax = map(_LazyModule, ("jax", "jax.numpy", "jax.lax"))
