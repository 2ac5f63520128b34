"""The derivative of a planned function.

Tracing inlines custom_jvp, custom_vjp and checkpoint calls, so the schedule lacks their derivative
rules. The original function is therefore differentiated, and its derivative is planned in two
parts: a forward pass that produces residuals, and a linear map that uses them.

JAX differentiates in reverse by transposing the tangent computation. The linear map is therefore a
primitive, `linear_p`, that stays unplanned until JAX runs it (a JVP) or transposes it (a VJP).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from ...frontends.signature import Function
from ...layouts import Array
from .gradients import is_differentiable


def compute_planned_jvp(
    call: Any, primals: Sequence[Array], tangents: Sequence[Any]
) -> tuple[list[Array], list[Any]]:
    """Returns a ShardedFunction's results and their tangents, both in its result layouts."""
    perturbed = [
        i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero) and is_differentiable(t)
    ]
    linearized = _Linearized(call, primals, perturbed)
    types = [jax.typeof(y).to_tangent_aval() for y in linearized.results]
    floats, residuals = linearized.float_results, linearized.residuals
    linear_map = _LinearMap(
        linearized.compute_jvp,
        linearized.compute_vjp,
        len(residuals),
        tuple(types[j] for j in floats),
    )
    nonzero = linear_p.bind(*residuals, *(tangents[i] for i in perturbed), map=linear_map)
    result_tangents = dict(zip(floats, nonzero))
    return linearized.results, [
        result_tangents[j] if j in result_tangents else ad.Zero(t) for j, t in enumerate(types)
    ]


class _Linearized:
    """Runs the forward pass of `call` at `primals`, and plans its JVP or VJP on demand.

    `perturbed` lists the indices of the arguments that have a tangent.
    """

    def __init__(self, call: Any, primals: Sequence[Array], perturbed: list[int]) -> None:
        self._call, self._perturbed = call, perturbed
        self._tangent_types = [jax.typeof(primals[i]).to_tangent_aval() for i in perturbed]
        self._argument_shardings = [call.inputs[i] for i in perturbed]
        function = Function(
            self._run_forward,
            in_shardings=tuple(call.inputs),
            out_shardings=(list(call.outputs), None),
        )
        forward = call.plan_transformed(function, primals)
        self.results, self.residuals = forward(*primals)
        self.float_results = [j for j, y in enumerate(self.results) if is_differentiable(y)]
        self._residual_shardings = forward.outputs[len(self.results) :]

    def _run_forward(self, *args: Array) -> tuple[list[Array], list[Array]]:
        def call_with_perturbed(*values: Array) -> list[Array]:
            replaced = dict(zip(self._perturbed, values))
            return self._call.plan.traced.unsharded_function(
                *(replaced.get(i, x) for i, x in enumerate(args))
            )

        results, linear = jax.linearize(call_with_perturbed, *(args[i] for i in self._perturbed))
        # The linear function is a pytree whose leaves are the residuals.
        residuals, self._linear_tree = jax.tree.flatten(linear)
        return results, residuals

    def _apply_linear(
        self, residuals: Any, tangents: Any, result_indices: Sequence[int]
    ) -> list[Array]:
        """Returns the tangents of the results at `result_indices`."""
        result_tangents = self._linear_tree.unflatten(residuals)(*tangents)
        return [result_tangents[j] for j in result_indices]

    def compute_jvp(self, residuals: list[Array], tangents: list[Array]) -> list[Array]:
        linear = functools.partial(self._apply_linear, result_indices=self.float_results)
        out_shardings = [self._call.outputs[j] for j in self.float_results]
        return self._plan_and_run(
            linear, residuals, tangents, self._argument_shardings, out_shardings
        )

    def compute_vjp(self, residuals: list[Array], cotangents: list[Array | None]) -> list[Array]:
        # Results without a cotangent are omitted, since zero cotangents could produce 0 * inf.
        nonzero = {j: x for j, x in zip(self.float_results, cotangents) if x is not None}

        def run_backward(residuals: Any, cotangents: Any) -> list[Array]:
            transposed = jax.linear_transpose(
                lambda *tangents: self._apply_linear(residuals, tangents, [*nonzero]),
                *self._tangent_types,
            )
            return list(transposed(list(cotangents)))

        in_shardings = [self._call.outputs[j] for j in nonzero]
        return self._plan_and_run(
            run_backward, residuals, [*nonzero.values()], in_shardings, self._argument_shardings
        )

    def _plan_and_run(
        self,
        fn: Any,
        residuals: list[Array],
        vectors: list[Array],
        in_shardings: Any,
        out_shardings: Any,
    ) -> list[Array]:
        """Plans and runs `fn(residuals, vectors)`. The residuals keep their shardings."""
        count, args = len(residuals), [*residuals, *vectors]
        function = Function(
            lambda *args: fn(args[:count], args[count:]),
            in_shardings=(*self._residual_shardings, *in_shardings),
            out_shardings=out_shardings,
        )
        return self._call.plan_transformed(function, args)(*args)


class _LinearMap(NamedTuple):
    """The parameter of `linear_p`, whose operands are the residuals and then the tangents."""

    jvp: Callable[..., list[Array]]
    vjp: Callable[..., list[Array]]
    residual_count: int
    result_types: tuple[Any, ...]  # Of the results.


def apply_jvp(*args: Array, map: _LinearMap) -> list[Array]:
    return map.jvp(list(args[: map.residual_count]), list(args[map.residual_count :]))


def _apply_transpose_rule(
    cotangents: Sequence[Any], *args: Any, map: _LinearMap
) -> list[Array | None]:
    nonzero = [None if isinstance(x, ad.Zero) else x for x in cotangents]
    gradients = [None] * map.residual_count + map.vjp(list(args[: map.residual_count]), nonzero)
    return [g if ad.is_undefined_primal(x) else None for x, g in zip(args, gradients)]


def _apply_jvp_rule(primals: Sequence[Array], tangents: Sequence[Any], *, map: _LinearMap) -> Any:
    """A second derivative also perturbs the residuals, so it differentiates the planned JVP."""
    dense = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return jax.jvp(lambda *args: apply_jvp(*args, map=map), list(primals), dense)


def _apply_batching_rule(
    args: Sequence[Array], dims: Sequence[int | None], *, map: _LinearMap
) -> Any:
    """Binds another linear map, so that `jacrev` can still transpose it."""
    size = next(x.shape[dim] for x, dim in zip(args, dims) if dim is not None)
    tangents = [
        jnp.broadcast_to(x, (size, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(args[map.residual_count :], dims[map.residual_count :])
    ]
    jvp, vjp = (
        jax.vmap(direction, (list(dims[: map.residual_count]), 0), axis_size=size)
        for direction in map[:2]
    )
    # Under explicit sharding, the batch dimension has the same sharding in all batched operands.
    leading = next(jax.typeof(x).sharding.spec[d] for x, d in zip(args, dims) if d is not None)
    types = tuple(
        y.update(
            shape=(size, *y.shape),
            sharding=y.sharding.update(spec=PartitionSpec(leading, *y.sharding.spec)),
        )
        for y in map.result_types
    )
    batched = _LinearMap(jvp, vjp, map.residual_count, types)
    return linear_p.bind(*args[: map.residual_count], *tangents, map=batched), [0] * len(types)


linear_p = Primitive("shardplan_linear")
linear_p.multiple_results = True
linear_p.def_impl(apply_jvp)
linear_p.def_abstract_eval(lambda *args, map: list(map.result_types))
mlir.register_lowering(linear_p, mlir.lower_fun(apply_jvp, multiple_results=True))
ad.primitive_jvps[linear_p] = _apply_jvp_rule
ad.primitive_transposes[linear_p] = _apply_transpose_rule
batching.primitive_batchers[linear_p] = _apply_batching_rule
