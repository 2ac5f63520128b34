"""The JAX primitive of a planned function, with the types of the unsharded function.

Transformations never see the per-device program, with its padding and collectives. They apply to
the original function, and the transformed function is planned.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from ..frontends.signature import Function
from ..jax_compat.tracing import batch_jaxpr, register_checkify_rule
from ..layouts import Array
from .autodiff.derivatives import apply_jvp, compute_planned_jvp, linear_p

# `call` is a ShardedFunction. `jaxpr` is its program, from which an outer jit infers the devices.
planned_call_p = Primitive("shardplan_call")
planned_call_p.multiple_results = True


def _run_jaxpr(*args: Array, call: Any, jaxpr: Any) -> Sequence[Array]:
    with jax.sharding.use_abstract_mesh(call.mesh.abstract_mesh):  # The caller's may differ.
        return jaxpr_as_fun(jaxpr)(*args)


def _infer_result_types(*avals: Any, call: Any, jaxpr: Any) -> tuple[list[Any], Any]:
    return call.plan.traced.staged.jaxpr.out_avals, jaxpr.effects


def _lower_call(context: Any, *args: Any, call: Any, jaxpr: Any) -> Any:
    """Lowers `jaxpr` with argument types that omit the caller's mesh."""
    untyped = context.replace(avals_in=jaxpr.in_avals, avals_out=jaxpr.out_avals)
    results = mlir.lower_fun(_run_jaxpr, multiple_results=True)(
        untyped, *args, call=call, jaxpr=jaxpr
    )
    context.set_tokens_out(untyped.tokens_out)
    return results


def _apply_jvp_rule(primals: Sequence[Array], tangents: Sequence[Any], *, call: Any, jaxpr: Any):
    return compute_planned_jvp(call, primals, tangents)


def _apply_transpose_rule(
    cotangents: Sequence[Any], *args: Any, call: Any, jaxpr: Any
) -> list[Array | None]:
    """The Jacobian of a linear function is constant, so its transpose is its VJP at zero."""
    zeros = {i: jnp.zeros_like(x.aval) for i, x in enumerate(args) if ad.is_undefined_primal(x)}
    pull_back = jax.vjp(
        lambda values: call.call_flat(*(values.get(i, x) for i, x in enumerate(args))), zeros
    )[1]
    (gradients,) = pull_back([ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    return [gradients.get(i) for i in range(len(args))]


def _apply_batching_rule(
    axis: Any, args: Sequence[Array], dims: Sequence[Any], *, call: Any, jaxpr: Any
):
    unsharded = call.plan.traced.staged.jaxpr
    names_axis = any(getattr(effect, "name", None) == axis.name for effect in unsharded.effects)
    if all(dim is None for dim in dims) and not names_axis:
        return call.call_flat(*args), [None] * len(unsharded.out_avals)
    mapped, result_dims = batch_jaxpr(unsharded, axis, dims)
    return call.plan_transformed(Function(jaxpr_as_fun(mapped)), args)(*args), result_dims


def _checkify_call(
    enabled_errors: Any, *args: Array, call: Any, jaxpr: Any
) -> tuple[Any, Sequence[Array]]:
    function = Function(
        checkify.checkify(call.plan.traced.unsharded_function, enabled_errors),
        in_shardings=tuple(call.inputs),
        out_shardings=(None, list(call.outputs)),
    )
    return call.plan_transformed(function, args)(*args)


def _checkify_linear_map(
    enabled_errors: Any, *args: Array, **params: Any
) -> tuple[Any, Sequence[Array]]:
    return checkify.checkify(apply_jvp, enabled_errors)(*args, **params)


planned_call_p.def_impl(_run_jaxpr)
# The lowering rule expands any high-level JAX primitives in the program.
planned_call_p.is_high = lambda *_, **__: False
planned_call_p.def_effectful_abstract_eval(_infer_result_types)
mlir.register_lowering(planned_call_p, _lower_call)
ad.primitive_jvps[planned_call_p] = _apply_jvp_rule
ad.primitive_transposes[planned_call_p] = _apply_transpose_rule
batching.fancy_primitive_batchers[planned_call_p] = _apply_batching_rule
register_checkify_rule(planned_call_p, _checkify_call)
register_checkify_rule(linear_p, _checkify_linear_map)
