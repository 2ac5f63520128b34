"""`shardplan.custom_op`: declares how a user-defined kernel can be sharded."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..errors import ShardplanError
from ..jax_compat.tracing import TreeDef, get_trace_settings, is_tracer
from ..layouts import Array
from ..ops_info.families.user.custom import CustomKernel
from .einsum_specs import EinsumSpec
from .staging import IS_PLANNING

# A derivative reruns the kernel for its residuals, and then takes about twice its FLOPs.
_DERIVATIVE_COST = 3
_custom_op_p = Primitive("shardplan_custom_op")


def custom_op(
    fn: Callable[..., Any],
    spec: str,
    *,
    whole: str = "",
    flops: float | Callable[..., float] | None = None,
) -> Callable[..., Any]:
    """Wraps `fn` so that a plan may call it on shards of its arguments.

    Args:
        fn: A function of arrays, which also supplies the gradients. Keyword arguments are static.
        spec: Einsum notation for the arguments and results, with spaces between the letters.
            `...` matches any number of dimensions. If a result lacks a sharded letter, the
            devices' results are summed.
        whole: The letters that must not be sharded.
        flops: The FLOPs of an unsharded call, or a function from the letters' sizes to them.
            The default is that of the einsum.

    Returns:
        The wrapped function. Outside a planned function it calls `fn` directly.

    Raises:
        ShardplanError: `spec` or `whole` is malformed. The wrapped function raises it if its
            arguments or results do not match `spec`.

    >>> norm = custom_op(lambda x, w: w * x / jnp.linalg.norm(x, axis=-1, keepdims=True),
    ...                  "... d, d -> ... d", whole="d")
    >>> norm(jnp.ones((2, 4)), jnp.ones(4)).shape
    (2, 4)
    """
    name = getattr(fn, "__name__", type(fn).__name__)
    einsum = EinsumSpec.from_text(spec, whole, f"custom_op of {name}")

    @functools.lru_cache(maxsize=256)
    def specialize_kernel(avals: Any, options: Any, settings: Any) -> tuple[CustomKernel, TreeDef]:
        """Cached, so that equal calls share a kernel and an op-info."""
        bound = functools.partial(fn, **{key: value for key, _, value in options})
        jaxpr, results = jax.make_jaxpr(bound, return_shape=True)(*avals)
        if any(map(is_tracer, jaxpr.consts)):
            raise ShardplanError(
                f"{einsum.location} closes over a traced array; pass that as an argument, and add "
                "its dimensions to the spec"
            )
        inputs, outputs, unsharded, sizes = einsum.bind_shapes(avals, jaxpr.out_avals)
        kernel = CustomKernel(
            name,
            lambda *xs: jax.tree.leaves(bound(*xs)),
            inputs,
            outputs,
            unsharded,
            _count_flops(flops, sizes, [*inputs, *outputs], einsum.location),
            tuple(jaxpr.out_avals),
            jaxpr.effects,
        )
        return kernel, jax.tree.structure(results)

    @functools.wraps(fn, updated=())
    def call_op(*args: Any, **kwargs: Any) -> Any:
        if not IS_PLANNING.value:
            return fn(*args, **kwargs)
        if not jax.tree_util.all_leaves(args):
            raise ShardplanError(f"{einsum.location} takes one array for each term of {spec!r}")
        options = tuple((key, type(kwargs[key]), kwargs[key]) for key in sorted(kwargs))
        try:
            hash(options)
        except TypeError:
            raise ShardplanError(
                f"{einsum.location} has a keyword argument that cannot be hashed; pass arrays by "
                "position, and add their dimensions to the spec"
            ) from None
        kernel, tree = specialize_kernel(
            tuple(map(jax.typeof, args)), options, get_trace_settings()
        )
        return tree.unflatten(_custom_op_p.bind(*args, kernel=kernel))

    return call_op


def _count_flops(flops: Any, sizes: dict[str, int], terms: Sequence[Any], location: str) -> float:
    if flops is None:  # As for an einsum: one multiply-add per index combination.
        return 2 * math.prod(sizes[x] for x in {x for term in terms for x in term})
    if not callable(flops):
        return flops
    letters = list(inspect.signature(flops).parameters)
    if unknown := [x for x in letters if x not in sizes]:
        known = ", ".join(x for x in sizes if x.isidentifier())
        raise ShardplanError(f"{location}: flops takes {unknown[0]!r}, but the letters are {known}")
    # The dimensions of `...` are batch dimensions, which `flops` does not receive.
    repeats = math.prod(size for x, size in sizes.items() if not x.isidentifier())
    count: Any = flops(**{x: sizes[x] for x in letters})
    return count * repeats


def _replace_at(
    operands: Sequence[Any], indices: Sequence[int], values: Sequence[Any]
) -> list[Any]:
    replaced = dict(zip(indices, values, strict=True))
    return [replaced.get(i, x) for i, x in enumerate(operands)]


def _find_float_indices(avals: Sequence[Any]) -> list[int]:
    return [j for j, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, jnp.inexact)]


@functools.lru_cache(maxsize=1024)
def _linearize_kernel(kernel: CustomKernel, perturbed: tuple[int, ...]) -> CustomKernel:
    """Returns a kernel from the inputs and the `perturbed` ones' tangents to result tangents."""
    count, floats = len(kernel.inputs), _find_float_indices(kernel.avals)

    def compute_jvp(*operands: Array) -> list[Array]:
        def call_with_perturbed(*values: Array) -> list[Array]:
            results = kernel.function(*_replace_at(operands[:count], perturbed, values))
            return [results[j] for j in floats]

        return jax.jvp(
            call_with_perturbed, [operands[i] for i in perturbed], list(operands[count:])
        )[1]

    return replace(
        kernel,
        name=f"jvp({kernel.name})",
        function=compute_jvp,
        inputs=(*kernel.inputs, *(kernel.inputs[i] for i in perturbed)),
        outputs=tuple(kernel.outputs[j] for j in floats),
        whole=kernel.whole | _collect_letters(kernel.outputs) - _collect_letters(kernel.inputs),
        flops=_DERIVATIVE_COST * kernel.flops,
        avals=tuple(kernel.avals[j].to_tangent_aval() for j in floats),
    )


def _collect_letters(terms: Sequence[Sequence[str]]) -> frozenset[str]:
    return frozenset(x for term in terms for x in term)


@functools.lru_cache(maxsize=1024)
def _transpose_kernel(
    kernel: CustomKernel, linear: tuple[int, ...], avals: tuple[Any, ...]
) -> CustomKernel:
    """Returns a kernel from the nonlinear inputs and result cotangents to `linear` cotangents."""
    others = [i for i in range(len(kernel.inputs)) if i not in linear]
    inputs = (*(kernel.inputs[i] for i in others), *kernel.outputs)

    def compute_transpose(*operands: Array) -> list[Array]:
        sizes = {x: n for term, y in zip(inputs, operands) for x, n in zip(term, jnp.shape(y))}
        shapes = [
            jax.ShapeDtypeStruct(list(map(sizes.get, kernel.inputs[i], aval.shape)), aval.dtype)
            for i, aval in zip(linear, avals)
        ]
        fixed = _replace_at(kernel.inputs, others, operands[: len(others)])
        transposed = jax.linear_transpose(
            lambda *values: list(kernel.function(*_replace_at(fixed, linear, values))), *shapes
        )
        return list(transposed(list(operands[len(others) :])))

    outputs = tuple(kernel.inputs[i] for i in linear)
    name = f"transpose({kernel.name})"
    return replace(
        kernel, name=name, function=compute_transpose, inputs=inputs, outputs=outputs, avals=avals
    )


@functools.lru_cache(maxsize=1024)
def _batch_kernel(
    kernel: CustomKernel, dims: tuple[int | None, ...], avals: tuple[Any, ...]
) -> CustomKernel:
    letter = f"vmap {kernel.name}"  # Unique per nested vmap, since each extends the name.
    function = jax.vmap(kernel.function, dims)
    size = next(aval.shape[dim] for aval, dim in zip(avals, dims) if dim is not None)
    return replace(
        kernel,
        name=f"vmap({kernel.name})",
        function=function,
        inputs=tuple(
            term if dim is None else (*term[:dim], letter, *term[dim:])
            for term, dim in zip(kernel.inputs, dims)
        ),
        outputs=tuple((letter, *term) for term in kernel.outputs),
        flops=size * kernel.flops,
        avals=tuple(jax.make_jaxpr(function)(*avals).out_avals),
    )


def _call_kernel(*operands: Array, kernel: CustomKernel) -> Sequence[Array]:
    return kernel.function(*operands)


def _apply_jvp_rule(
    primals: Sequence[Array], tangents: Sequence[Any], *, kernel: CustomKernel
) -> Any:
    results = _custom_op_p.bind(*primals, kernel=kernel)
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in kernel.avals]
    perturbed = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    values = [*primals, *(tangents[i] for i in perturbed)]
    result_tangents = _custom_op_p.bind(*values, kernel=_linearize_kernel(kernel, perturbed))
    return results, _replace_at(zeros, _find_float_indices(kernel.avals), result_tangents)


def _apply_transpose_rule(
    cotangents: Sequence[Any], *operands: Any, kernel: CustomKernel
) -> list[Any]:
    linear = tuple(i for i, x in enumerate(operands) if ad.is_undefined_primal(x))
    others = [x for x in operands if not ad.is_undefined_primal(x)]
    transposed = _transpose_kernel(kernel, linear, tuple(operands[i].aval for i in linear))
    gradients = _custom_op_p.bind(
        *others, *map(ad.instantiate_zeros, cotangents), kernel=transposed
    )
    return _replace_at([None] * len(operands), linear, gradients)


def _apply_batching_rule(
    operands: Sequence[Array], dims: Sequence[int | None], *, kernel: CustomKernel
) -> Any:
    mapped = _batch_kernel(kernel, tuple(dims), tuple(map(jax.typeof, operands)))
    return _custom_op_p.bind(*operands, kernel=mapped), [0] * len(mapped.outputs)


_custom_op_p.multiple_results = True
_custom_op_p.def_impl(_call_kernel)
_custom_op_p.def_effectful_abstract_eval(lambda *_, kernel: (kernel.avals, kernel.effects))
mlir.register_lowering(_custom_op_p, mlir.lower_fun(_call_kernel, multiple_results=True))
ad.primitive_jvps[_custom_op_p] = _apply_jvp_rule
ad.primitive_transposes[_custom_op_p] = _apply_transpose_rule
batching.primitive_batchers[_custom_op_p] = _apply_batching_rule
