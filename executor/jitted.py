"""A plan under `jax.jit`: lowered and compiled once, with arguments resharded to its layouts."""

from functools import cached_property
from typing import Any

import jax
from jax.sharding import Mesh

from ..frontends.signature import Function, Signature, to_shape_struct
from ..jax_compat.tracing import is_outermost, is_tracer
from ..jax_compat.xla import get_compile_only_options
from ..planner.plan import Plan
from ..planner.search_options import SearchOptions
from .compiler_options import get_compiler_options
from .devices import get_device_platform
from .jobs.resharding import reshard_array
from .memory_limit import get_scheduler_memory_options
from .sharded import ShardedFunction


class JittedPlan:
    """Accepts the traced arguments by position, and returns the outputs of `plan.traced`."""

    def __init__(
        self, function: Function, signature: Signature, options: SearchOptions, plan: Plan
    ) -> None:
        self.plan, self._function, self._signature = plan, function, signature
        self._sharded = ShardedFunction(plan, options=options)
        self._in_shardings = plan.in_shardings
        self._leaf_shardings = jax.tree.leaves(self._in_shardings)

    def __call__(self, traced: tuple[Any, ...]) -> Any:
        leaves = map(_reshard_if_needed, jax.tree.leaves(traced), self._leaf_shardings)
        placed = self._signature.tree.unflatten(leaves)
        if not is_outermost():
            return self._nested_jit(*placed)
        return self._outermost_jit(*placed) if needs_jit_dispatch() else self.compiled(*placed)

    def can_accept(self, traced: tuple[Any, ...]) -> bool:
        """Returns whether `compiled` accepts these arguments without resharding."""
        return all(map(_is_accepted, jax.tree.leaves(traced), self._leaf_shardings))

    @cached_property
    def lowered(self) -> jax.stages.Lowered:
        shapes = map(to_shape_struct, self._signature.leaves, self._leaf_shardings)
        return self._outermost_jit.lower(*self._signature.tree.unflatten(shapes))

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        """Called directly, so the program whose memory was checked runs. jit would recompile."""
        return self.lowered.compile()

    @cached_property
    def _outermost_jit(self) -> Any:
        plan = self.plan
        device = plan.mesh.devices.flat[0]
        options = get_scheduler_memory_options(plan) | get_compile_only_options(device)
        return self._build_jit(
            in_shardings=self._in_shardings,
            out_shardings=plan.out_shardings,
            compiler_options=options | get_compiler_options(plan, get_device_platform(device)),
        )

    @cached_property
    def _nested_jit(self) -> Any:
        """For use under an outer trace. Only the outermost jit accepts compiler options."""
        if not self._signature.is_explicit:
            return self._build_jit(
                in_shardings=self._in_shardings, out_shardings=self.plan.out_shardings
            )
        knows_devices = isinstance(self._signature.mesh, Mesh)
        return (
            self._build_jit(out_shardings=self.plan.out_shardings)
            if knows_devices
            else self._build_jit()
        )

    def _build_jit(self, **options: Any) -> Any:
        function, signature = self._function, self._signature

        def run_step(*traced: Any) -> Any:
            if is_outermost():  # Under `jax_debug_nans`, jit reruns eagerly to locate a NaN.
                return function.call_with_traced(signature, traced)
            return self._sharded(*traced)

        run_step.__name__ = run_step.__qualname__ = getattr(function.fn, "__name__", "step")
        return jax.jit(
            run_step, donate_argnums=function.list_donated_arguments(signature), **options
        )


def needs_jit_dispatch() -> bool:
    """Returns whether an option makes jit rerun or recompile, which a `Compiled` cannot do."""
    config: Any = jax.config
    return config.jax_debug_nans or config.jax_debug_infs or config.jax_enable_pgle


def _is_accepted(leaf: Any, sharding: Any) -> bool:
    """jit rejects an array committed to another sharding, and a NumPy one sharded across hosts."""
    if is_tracer(leaf):
        return True
    if isinstance(leaf, jax.Array) and leaf.committed:
        return leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    return sharding.is_fully_addressable or sharding.is_fully_replicated


def _reshard_if_needed(leaf: Any, sharding: Any) -> Any:
    return leaf if _is_accepted(leaf, sharding) else reshard_array(leaf, sharding)
