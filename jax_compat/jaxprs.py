"""The private structure of jaxprs: equation contexts, effects, parameters and lowerings."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax._src import config
from jax._src.core import JaxprEqnContext, NamedAxisEffect
from jax._src.interpreters import mlir
from jax._src.literals import TypedNdArray
from jax._src.mesh import empty_abstract_mesh
from jax.core import ShapedArray
from jax.interpreters import partial_eval

# Maps each call primitive to the parameter that contains its callee.
CALLEE_PARAMS = {
    "jit": "jaxpr",
    "composite": "jaxpr",
    "compute_on": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_partitioning": "call",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "eval_jaxpr": "call_jaxpr",
    "remat2": "jaxpr",
    "xla_metadata_call": "jaxpr",
}
# The primitives in `jnp.roll`, and those in its transpose.
_ROLL_PRIMITIVES = {"slice", "concatenate"}, {"split", "pad", "add_any"}


@dataclass(frozen=True)
class EquationSettings:
    """The context managers around an equation that affect its result or its placement."""

    context: Any  # A JaxprEqnContext, without its mesh and its metadata.
    on_host: bool

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """Re-enters those contexts on the current mesh."""
        mesh = jax.sharding.get_abstract_mesh()
        with self.context.manager, jax.sharding.use_abstract_mesh(mesh):
            yield


@functools.lru_cache(maxsize=256)
def get_equation_settings(context: Any) -> EquationSettings:
    """`context` is an equation's `ctx`."""
    with (
        context.manager,
        jax.sharding.use_abstract_mesh(empty_abstract_mesh),
        _override_option(config.xla_metadata_context_manager, None),
    ):
        return EquationSettings(
            JaxprEqnContext(), config.compute_on_context_manager.value == "device_host"
        )


@contextlib.contextmanager
def _override_option(option: Any, value: Any) -> Iterator[None]:
    previous = option.swap_local(value)
    try:
        yield
    finally:
        option.set_local(previous)


def find_lowering_function(primitive: Any) -> Callable[..., Any] | None:
    """Returns the JAX function through which a library's primitive lowers, if any.

    Returns None for a primitive with a platform-specific kernel, except those of
    `jax.experimental.sparse`, whose kernels are disabled by default.
    """
    rule = getattr(mlir._lowerings.get(primitive), "rule", None)
    if rule is None or getattr(rule, "__qualname__", "") != "lower_fun.<locals>.f_lowered":
        return None
    function = inner = inspect.getclosurevars(rule).nonlocals["fun"]
    while isinstance(inner, functools.partial):
        inner = inner.func
    module = getattr(inner, "__module__", None) or ""
    has_kernel = any(primitive in rules for rules in mlir._platform_specific_lowerings.values())
    is_kept = has_kernel or module.startswith("jax._src")
    return None if is_kept and not module.startswith("jax.experimental.sparse") else function


def find_roll_shifts(equation: Any, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Returns each dimension's shift if the `jit` equation is `jnp.roll` or its transpose."""
    if "_roll_static" not in equation.params["name"]:
        return None
    jaxpr = equation.params["jaxpr"]
    names = {inner.primitive.name for inner in jaxpr.eqns}
    shapes = [var.aval.shape for var in (*jaxpr.invars, *jaxpr.outvars)]
    if shapes != [shape] * 2 or names not in _ROLL_PRIMITIVES:
        return None
    shifts = [0] * len(shape)
    for inner in jaxpr.eqns:
        if inner.primitive.name == "concatenate":
            dim = inner.params["dimension"]
            shifts[dim] += inner.invars[0].aval.shape[dim]
        elif inner.primitive.name == "split":
            shifts[inner.params["axis"]] -= inner.params["sizes"][0]
    return tuple(int(shift % size) for shift, size in zip(shifts, shape))


def is_equinox_error_callback(equation: Any) -> bool:
    """Returns whether a `pure_callback` equation comes from Equinox's `error_if`."""
    function = getattr(equation.params["callback"], "callback_func", None)
    return getattr(function, "__module__", None) == "equinox._errors"


def strip_manual_mesh(constant: Any) -> Any:
    """Removes the manual mesh from the type of a constant inside a `jax.shard_map`."""
    if not isinstance(constant, TypedNdArray) or not constant.aval.sharding.mesh.manual_axes:
        return constant
    aval = ShapedArray(constant.shape, constant.dtype, weak_type=constant.weak_type)
    return TypedNdArray(constant, aval)


def collect_named_axes(effects: Any) -> set[Any]:
    return {effect.name for effect in effects if isinstance(effect, NamedAxisEffect)}


def has_effects(equation: Any) -> bool:
    """Ignores named-axis effects, which only record that a mesh axis is used."""
    return any(not isinstance(effect, NamedAxisEffect) for effect in equation.effects)


def eliminate_dead_code(jaxpr: Any) -> Any:
    """Keeps every argument, constant and result."""
    return partial_eval.dce_jaxpr(jaxpr, True, instantiate=True)[0].with_consts(jaxpr.consts)


def count_scan_operands(equation: Any) -> tuple[int, int]:
    """Returns the numbers of constant operands and of carry operands."""
    constants, carried, _ = equation.params["ft_in"].update(equation.invars).unpack()
    return len(list(constants)), len(list(carried))


def is_ordered(equation: Any) -> bool:
    return bool(equation.params.get("ordered"))
