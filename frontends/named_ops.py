"""Named ops inside JAX functions: a primitive that carries an op-info and a strategy's pins."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..errors import ShardplanError, StrategyError
from ..graph.ir import Node, Pins
from ..graph.sources import written_at
from ..layouts import Array, TensorType
from ..ops_info import COMPOSITIONS, NAMED_OPS, Factor, OpInfo, build_named, call_composition
from ..ops_info.notation import parse_strategy, to_notation
from .jaxprs import to_tensor_type
from .op_pins import convert_strategy_to_pins, pin_inputs
from .shard_primitive import shard

_op_p = Primitive("shardplan_op")


def apply_op(
    name: str,
    inputs: Sequence[Any],
    attrs: Mapping[str, Any],
    strategy: Any = None,
    source: str | None = None,
) -> list[Array]:
    """Applies the named op. In reports, `source` replaces the caller's source line."""
    arrays = _to_arrays(inputs)
    with written_at(source):
        if name in COMPOSITIONS and name not in NAMED_OPS:
            if strategy is not None:
                arrays = pin_inputs(name, arrays, strategy)
            return jax.tree.leaves(call_composition(name, arrays, attrs))
        types = tuple(map(to_tensor_type, arrays))
        info, pins = _build_cached_op(
            name, NAMED_OPS.get(name), types, _to_cache_key(attrs), _to_cache_key(strategy)
        )
        return _op_p.bind(*arrays, info=info, pins=pins, source=source)


def check_device_count(node: Node, devices: int) -> None:
    """Checks a named op's strategy against the device count, which tracing does not know."""
    op = node.op
    if op.name in NAMED_OPS:
        dims = (*op.rule.inputs, *op.rule.outputs)
        cuts = dict.fromkeys(op.factors, 1)
        for i, pin in node.pins:
            cuts |= {
                d: cut for d, cut in zip(dims[i], pin.shard_counts) if cut and isinstance(d, Factor)
            }
        try:
            parse_strategy(op, to_notation(op, cuts), devices)
        except StrategyError as error:
            raise StrategyError(f"{node.source}: {error}") from None


def _to_arrays(inputs: Sequence[Any]) -> list[Array]:
    """A Python float gets the dtype of the first floating-point array in `inputs`."""
    dtypes = (x.dtype for x in inputs if hasattr(x, "dtype"))
    precision = next((dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)), float)
    return [jnp.asarray(x, jnp.result_type(precision if type(x) is float else x)) for x in inputs]


def _to_cache_key(value: Any) -> Any:
    """Returns a hashable key that distinguishes 1, 1.0 and True."""
    plain = jax.tree.map(lambda x: x.tolist() if isinstance(x, np.ndarray) else x, value)
    leaves, tree = jax.tree.flatten(plain)
    return tree, tuple(leaves), tuple(map(type, leaves))


@functools.lru_cache(maxsize=4096)
def _build_cached_op(
    name: str, builder: object, types: tuple[TensorType, ...], attrs: Any, strategy: Any
) -> tuple[OpInfo, Pins]:
    """Cached, so that equal ops share an op-info and the planner computes their cost once.

    `builder` is only a cache key: a user may register `name` again.
    """
    if (cuts := strategy[0].unflatten(strategy[1])) is not None:
        return convert_strategy_to_pins(
            _build_cached_op(name, builder, types, attrs, _to_cache_key(None))[0], cuts
        )
    info = build_named(name, types, attrs[0].unflatten(attrs[1]))
    for i, (actual, expected) in enumerate(zip(types, info.inputs)):
        if actual != expected:
            raise ShardplanError(
                f"{name}: input {i} is {actual}, but must be {expected}; add a Cast"
            )
    return info, ()


def _apply_op_info(*arrays: Array, info: OpInfo, **_: Any) -> list[Array]:
    return jax.tree.leaves(info.apply(*arrays))


def _inline_op(*arrays: Array, info: OpInfo, pins: Pins, source: str | None) -> list[Array]:
    """Runs the op as transformable JAX code, with `pins` as `shard` calls on its operands."""

    def pin_operands(operands: Sequence[Array], start: int) -> list[Array]:
        cuts = {i - start: pin.shard_counts for i, pin in pins}
        return [shard(x, cuts[i]) if i in cuts else x for i, x in enumerate(operands)]

    with written_at(source):
        return pin_operands(_apply_op_info(*pin_operands(arrays, 0), info=info), len(arrays))


def _apply_jvp_rule(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    perturbed = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def call_with_perturbed(values: dict[int, Array]) -> list[Array]:
        return _inline_op(*(values.get(i, x) for i, x in enumerate(primals)), **params)

    results, result_tangents = jax.jvp(
        call_with_perturbed, ({i: primals[i] for i in perturbed},), (perturbed,)
    )
    if params["pins"]:  # The strategy also applies to the forward pass of a training step.
        results = _op_p.bind(*primals, **params)
    return results, [
        tangent
        if jnp.issubdtype(y.dtype, jnp.inexact)
        else ad.Zero(jax.typeof(y).to_tangent_aval())
        for y, tangent in zip(results, result_tangents)
    ]


def _apply_batching_rule(arrays: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
    results = jax.vmap(functools.partial(_inline_op, **params), tuple(dims))(*arrays)
    return results, [0] * len(results)


_op_p.multiple_results = True
_op_p.def_impl(_apply_op_info)
_op_p.def_abstract_eval(lambda *_, info, **__: [ShapedArray(*y) for y in info.outputs])
mlir.register_lowering(_op_p, mlir.lower_fun(_apply_op_info, multiple_results=True))
ad.primitive_jvps[_op_p] = _apply_jvp_rule
batching.primitive_batchers[_op_p] = _apply_batching_rule
