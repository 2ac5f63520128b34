"""JAX's tracing state, configuration and transformation rules."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import checkify, config, util
from jax._src.core import trace_state_clean
from jax._src.interpreters import batching
from jax._src.mesh import get_concrete_mesh
from jax.core import Tracer
from jax.extend.core import Primitive

TreeDef = Any  # A PyTreeDef, which JAX does not export as a type.


def is_tracer(x: Any) -> bool:
    return isinstance(x, Tracer)


def is_outermost() -> bool:
    """Returns whether no JAX transformation is tracing."""
    return trace_state_clean()


def get_trace_settings() -> tuple[Any, ...]:
    """Returns the configuration values that are part of `jax.jit`'s cache key."""
    return config.trace_context()


def get_context_mesh() -> Any:
    """Returns the mesh of `jax.set_mesh`, with its devices even while tracing, or None."""
    abstract, concrete = jax.sharding.get_abstract_mesh(), get_concrete_mesh()
    if abstract.empty:
        return None
    has_devices = not concrete.empty and concrete.abstract_mesh == abstract
    return concrete if has_devices else abstract


def batch_jaxpr(jaxpr: Any, axis: Any, dims: Sequence[int | None]) -> tuple[Any, Any]:
    """Returns `jaxpr` under `jax.vmap`, and each result's batch dimension or None."""
    return batching.batch_jaxpr2(jaxpr, axis, tuple(dims))


def register_jax_cache(cache: Any) -> None:
    """Makes `jax.clear_caches()` call `cache.cache_clear()`, through a weak reference."""
    util.register_cache(cache, "shardplan")


def register_checkify_rule(primitive: Primitive, checked: Callable[..., tuple[Any, Any]]) -> None:
    """`checked(enabled_errors, *operands, **params)` returns an error and the results."""

    def apply_rule(
        context: Any, previous_error: Any, enabled_errors: Any, *operands: Any, **params: Any
    ) -> tuple[Any, Any]:
        error, results = checked(enabled_errors, *operands, **params)
        leaves, tree = jax.tree.flatten(error)
        merge = checkify.error_checks[checkify.check_p]
        error, _ = merge(
            context, previous_error, enabled_errors, *leaves, err_tree=tree, debug=False
        )
        return error, results

    checkify.error_checks[primitive] = apply_rule


def bind_thread_config[T](function: Callable[[], T]) -> Callable[[], T]:
    """Binds `function` to this thread's JAX configuration, such as `jax.enable_x64`."""
    settings = {state: state.get_local() for state in config.config_states.values()}

    def run_with_config() -> T:
        for state, value in settings.items():
            state.set_local(value)
        return function()

    return run_with_config
