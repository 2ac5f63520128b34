"""`shardplan.parallelize`: `jax.jit` with automatic sharding."""

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast, overload

import jax
from jax.extend.core import Jaxpr, jaxpr_as_fun

from .._support.interrupts import resend_dropped_interrupts
from ..cluster import ClusterLike
from ..errors import ShardplanError
from ..frontends.nnx_objects import list_nnx_objects, replace_aliases, restore_aliases
from ..frontends.shard_primitive import pin_to_sharding
from ..frontends.signature import Arguments, Function, Signature
from ..frontends.staging import IS_PLANNING, Staged, broadcast_shardings, stage_function
from ..frontends.tracing import trace_function
from ..jax_compat.tracing import get_trace_settings, is_outermost, is_tracer, register_jax_cache
from ..planner.api import HasPlanRequest, PlanRequest
from ..planner.placement import validate_devices
from ..planner.plan import Plan
from ..planner.search_options import Recompute, SearchOptions
from .jitted import JittedPlan, needs_jit_dispatch
from .measure.verify import verify_call
from .memory_limit import count_emulated_host_bytes, get_compiled_peak
from .pipelines.jitted import Jitted, jit_plan
from .plan_source import PlanLike, PlanSource


class _Specialization:
    """The function for one signature. Its jaxpr, plan and executable are built lazily, once."""

    def __init__(self, function: Function, signature: Signature, source: PlanSource) -> None:
        self._function, self._signature, self._source = function, signature, source
        self._traced = functools.cache(lambda: trace_function(function, signature, self.staged))
        self._jit = functools.partial(jit_plan, function, signature, source.options)

    @functools.cached_property
    @resend_dropped_interrupts()
    def staged(self) -> Staged:
        return stage_function(self._function, self._signature)

    @property
    def jitted(self) -> Jitted:
        """Under an outer trace nothing is compiled, so the memory check is deferred."""
        if is_outermost():
            return self._fitting_jit
        cached = vars(self).get("_fitting_jit")
        return cached if isinstance(cached, JittedPlan) else self._nested_jit

    @functools.cached_property
    @resend_dropped_interrupts()
    def _nested_jit(self) -> Jitted:
        """Never a pipeline, which consists of several programs and cannot be nested in one."""
        return self._jit(
            self._source.get_initial_plan(self._traced, self._signature.mesh, is_nested=True)
        )

    @functools.cached_property
    @resend_dropped_interrupts()
    def _fitting_jit(self) -> Jitted:
        first = self._jit(self._source.get_initial_plan(self._traced, self._signature.mesh))
        jitted = functools.cache(lambda plan: first if plan is first.plan else self._jit(plan))

        def measure_peak(plan: Plan) -> int:
            return get_compiled_peak(jitted(plan).compiled) - count_emulated_host_bytes(plan)

        return jitted(
            self._source.get_fitting_plan(
                first.plan, self._traced, self._signature.mesh, measure_peak
            )
        )


class _NnxUpdatingWrapper:
    """A lowered or compiled function whose calls update the NNX objects among their arguments."""

    def __init__(self, wrapped: Any, staged: Staged) -> None:
        self._wrapped, self._staged = wrapped, staged

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def compile(self, *args: Any, **kwargs: Any) -> "_NnxUpdatingWrapper":
        return _NnxUpdatingWrapper(self._wrapped.compile(*args, **kwargs), self._staged)

    def __call__(self, *traced: Any) -> Any:
        return self._staged.build_result(
            list_nnx_objects(traced), self._wrapped(*replace_aliases(traced))
        )


class Parallelized(HasPlanRequest):
    """The result of `parallelize`: a function that is planned once per input signature."""

    def __init__(self, function: Function, source: PlanSource) -> None:
        functools.update_wrapper(self, function.fn, updated=())
        self.function, self._source = function, source
        self._specializations: dict[Signature, _Specialization] = {}
        # A second cache, whose key is cheaper to compute than a signature.
        self._compiled: dict[Any, Jitted] = {}
        register_jax_cache(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
            return self.function.fn(*args, **kwargs)
        arguments = self.function.bind_arguments(args, kwargs)
        if not is_outermost():
            return self._call_while_tracing(arguments)
        key, traced = _compute_dispatch_key(arguments), arguments.traced
        if (jitted := self._compiled.get(key)) and not needs_jit_dispatch():
            try:
                return jitted.plan.traced.staged.build_result(
                    arguments.objects, jitted.compiled(*traced)
                )
            except ValueError:
                if jitted.can_accept(traced):
                    raise
        specialization = self._get_specialization(self.function.build_signature(arguments))
        self._compiled[key] = specialization.jitted
        return specialization.staged.build_result(arguments.objects, specialization.jitted(traced))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """Plans and compiles the function for these arguments, without running it.

        Args:
            *args, **kwargs: The function's arguments. Arrays may be `jax.ShapeDtypeStruct`s.

        Returns:
            The plan that a call with this signature runs.

        Raises:
            NoPlanFitsError: No plan fits in the memory limit.
            ShardplanError: The function, its arguments or its pins cannot be planned.
        """
        return self._get_specialization(self.function.split_call(args, kwargs)[0]).jitted.plan

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Lowers the planned function, like `jax.jit(fn).lower`.

        Args:
            *args, **kwargs: As for `plan`.

        Returns:
            The lowered function. Once compiled, it accepts the non-static arguments by position.

        Raises:
            ShardplanError: As for `plan`.
        """
        specialization = self._get_specialization(self.function.split_call(args, kwargs)[0])
        lowered: Any = specialization.jitted.lowered
        return (
            cast(Any, _NnxUpdatingWrapper(lowered, specialization.staged))
            if specialization.staged.updates
            else lowered
        )

    def verify(self, *args: Any, **kwargs: Any) -> float:
        """Runs the plan and the unsharded function on these arguments, and compares the results.

        Args:
            *args, **kwargs: The function's arguments. None is donated or mutated. The unsharded
                function must fit on one device. In a multi-process job, every process must call.

        Returns:
            The largest absolute difference between any two results.

        Raises:
            VerificationError: A result differs by more than rounding. The message names it.
            ShardplanError: An argument is a shape or a tracer, and so has no values.
        """
        signature, traced = self.function.split_call(args, kwargs)
        leaves = jax.tree.leaves(traced)
        names = self.function.list_leaf_names(signature.keys, signature.tree)
        for name, leaf in zip(names, leaves):
            if is_tracer(leaf) or isinstance(leaf, jax.ShapeDtypeStruct):
                raise ShardplanError(
                    f"verify runs the function, but the argument {name} is a "
                    f"{type(leaf).__name__}; pass arrays, outside any JAX transformation"
                )
        return verify_call(self._get_specialization(signature).jitted, leaves)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """Traces the function without planning it.

        Args:
            *args, **kwargs: As for `plan`.

        Returns:
            The results, as a pytree of `jax.ShapeDtypeStruct`s.

        Raises:
            ShardplanError: A non-static argument is not an array, or a static one is unhashable.
        """
        signature, traced = self.function.split_call(args, kwargs)
        return jax.eval_shape(
            lambda xs: self.function.call_with_traced(signature, restore_aliases(xs)), traced
        )

    def build_request(self) -> PlanRequest:
        return self._source.build_request(self.function)

    def set_plan_source(self, signature: Signature, source: PlanSource) -> None:
        """Makes calls with `signature` get their plan from `source`."""
        self._specializations[signature] = _Specialization(self.function, signature, source)

    def cache_clear(self) -> None:
        """Discards this function's plans, as `jax.clear_caches()` does for all functions."""
        self._specializations.clear()
        self._compiled.clear()

    clear_cache = cache_clear  # jit's name for it.

    def _get_specialization(self, signature: Signature) -> _Specialization:
        if signature not in self._specializations:
            specialization = _Specialization(self.function, signature, self._source)
            self._specializations[signature] = specialization
        return self._specializations[signature]

    def _call_while_tracing(self, arguments: Arguments) -> Any:
        signature = self.function.build_signature(arguments)
        specialization, leaves = (
            self._get_specialization(signature),
            jax.tree.leaves(arguments.traced),
        )
        staged = specialization.staged
        captured = [x for x in staged.jaxpr.consts if is_tracer(x)]
        if not captured and not IS_PLANNING.value:
            return staged.build_result(arguments.objects, specialization.jitted(arguments.traced))
        if captured:  # The tracers are valid only in the current trace.
            del self._specializations[signature]
        in_shardings = broadcast_shardings(
            self.function.in_shardings, signature.tree, "in_shardings"
        )
        out_shardings = broadcast_shardings(
            staged.out_shardings, staged.output_tree, "out_shardings"
        )
        if IS_PLANNING.value:  # The outer function's search covers this one too.
            outputs = map(
                pin_to_sharding,
                jaxpr_as_fun(staged.jaxpr)(*map(pin_to_sharding, leaves, in_shardings)),
                out_shardings,
            )
        else:
            pins = tuple(in_shardings), None
            function = Function(
                _convert_closure(staged.jaxpr), in_shardings=pins, out_shardings=out_shardings
            )
            outputs = Parallelized(function, self._source)(tuple(leaves), captured)
        return staged.build_result(arguments.objects, staged.output_tree.unflatten(outputs))


def _compute_dispatch_key(arguments: Arguments) -> Any:
    """Equal for calls of one signature. JAX interns avals, so comparing them is fast."""
    leaves, tree = jax.tree.flatten(arguments.traced)
    try:
        avals = tuple([getattr(x, "aval", None) or jax.typeof(x) for x in leaves])
    except TypeError:  # `Function.build_signature` reports which leaf is not an array.
        return None
    return arguments.keys, arguments.static, tree, avals, get_trace_settings()


def _convert_closure(jaxpr: Jaxpr) -> Callable[..., list[Any]]:
    """Closure conversion: the outer tracers among the jaxpr's constants become an argument."""

    def call_jaxpr(leaves: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        tracers = iter(captured)
        constants = [next(tracers) if is_tracer(x) else x for x in jaxpr.consts]
        return jaxpr_as_fun(jaxpr.with_consts(constants))(*leaves)

    return call_jaxpr


@overload
def parallelize(
    fn: None = None, **options: Any
) -> Callable[[Callable[..., Any]], Parallelized]: ...
@overload
def parallelize(
    fn: Callable[..., Any],
    cluster: ClusterLike = None,
    memory_limit: float | str | None = None,
    plan: PlanLike = None,
    **options: Any,
) -> Parallelized: ...
def parallelize(  # pyright: ignore[reportInconsistentOverload]
    fn: Callable[..., Any] | None = None,
    cluster: ClusterLike = None,
    memory_limit: float | str | None = None,
    plan: PlanLike = None,
    *,
    devices: Sequence[Any] | None = None,
    recompute: Recompute = "auto",
    microbatches: int | None = None,
    stages: int | None = None,
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Iterable[str] = (),
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Iterable[str] = (),
    in_shardings: Any = None,
    out_shardings: Any = None,
) -> Any:
    """Like `jax.jit`, but runs `fn` on many devices, under a searched sharding that fits.

    Args:
        fn: The function. If omitted, returns a decorator.
        cluster: A preset with a count (`"h100:64"`), a file or a dict. Defaults to `jax.devices()`.
        memory_limit: Per device, in bytes or as text (`"16GiB"`). Defaults to the allocator limit.
        plan: A `Plan`, `SavedPlan` or plan file for this function and these shapes. Skips the
            search.
        devices: The JAX devices in rank order. Compile-only devices support `lower` and `plan`.
        recompute: `"auto"` searches for what to recompute. `"as-written"` keeps the checkpoints.
        microbatches, stages: The microbatch and pipeline stage counts. None lets the search choose.
        donate_argnums, donate_argnames, static_argnums, static_argnames: As in `jax.jit`.
        in_shardings, out_shardings: Pytree prefixes of NamedShardings that pin the arguments and
            results. None lets the search choose.

    Returns:
        A `Parallelized` function, which plans on the first call with each signature.

    Raises:
        ShardplanError: An option is invalid. Calls raise the errors of `Parallelized.plan`.

    >>> import jax.numpy as jnp
    >>> step = parallelize(lambda w, x: jnp.tanh(x @ w).sum())
    >>> float(step(jnp.zeros((64, 64)), jnp.ones((8, 64))))
    0.0
    """

    def wrap_function(fn: Callable[..., Any]) -> Parallelized:
        function = Function(
            fn,
            static_argnums,
            static_argnames,
            donate_argnums,
            donate_argnames,
            in_shardings,
            out_shardings,
        )
        options = SearchOptions(recompute, microbatches, stages)
        source = PlanSource(cluster, memory_limit, plan, validate_devices(devices), options)
        return Parallelized(function, source)

    return wrap_function if fn is None else wrap_function(fn)
