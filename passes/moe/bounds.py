"""Range analysis: the minimum and maximum element of an integer tensor."""

import itertools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from ...graph.ir import Node, Value
from .formulas import is_local_constant

Bounds = tuple[int, int]
_MAX_DEPTH = 40
_DATA_MOVEMENT_OPS = """
    broadcast_in_dim concatenate convert_element_type copy name reshape rev shard slice split
    squeeze stack stop_gradient transpose unstack
""".split()
_MONOTONIC = {"add": int.__add__, "sub": int.__sub__, "mul": int.__mul__, "max": max, "min": min}


def get_dtype_bounds(dtype: np.dtype) -> Bounds:
    return (0, 1) if dtype.kind == "b" else (int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max))


def is_integer(value: Value) -> bool:
    return getattr(value.type.dtype, "kind", "") in ("b", "i", "u")


def compute_bounds(value: Value, resolve: Callable[[Value], Value]) -> Bounds:
    cache: dict[Value, Bounds] = {}

    def get_bounds(value: Value, depth: int) -> Bounds:
        if (value := resolve(value)) not in cache:
            minimum, maximum = cache[value] = get_dtype_bounds(value.type.dtype)
            inferred = None
            if is_local_constant(value.constant) and value.type.size:
                inferred = int(np.min(value.constant)), int(np.max(value.constant))
            elif value.producer and depth < _MAX_DEPTH:
                inferred = _infer_result_bounds(*value.producer, lambda x: get_bounds(x, depth + 1))
            if (
                inferred and minimum <= inferred[0] and inferred[1] <= maximum
            ):  # Otherwise it may overflow.
                cache[value] = inferred
        return cache[value]

    return get_bounds(value, 0)


def _infer_result_bounds(
    node: Node, output_index: int, get_bounds: Callable[[Value], Bounds]
) -> Bounds | None:
    name, params, inputs = node.op.name, node.op.params, node.inputs
    if name == "iota":
        return 0, node.outputs[0].type.shape[params["dimension"]] - 1
    if name in ("argmax", "argmin"):
        return 0, inputs[0].type.shape[params["axes"][0]] - 1
    if name == "top_k" and output_index:
        return 0, inputs[0].type.shape[params.get("axis", -1)] - 1
    if name == "sort":
        return get_bounds(inputs[output_index])
    if not all(map(is_integer, inputs)):
        return None
    input_bounds = list(map(get_bounds, inputs))
    if name in _DATA_MOVEMENT_OPS:
        return _merge_bounds(input_bounds)
    if name in _MONOTONIC:
        return _merge_bounds(
            [(x, x) for x in itertools.starmap(_MONOTONIC[name], itertools.product(*input_bounds))]
        )
    if name == "select_n":
        return _merge_bounds(
            input_bounds[1:][max(input_bounds[0][0], 0) : input_bounds[0][1] + 1]
            or input_bounds[1:]
        )
    if name in ("lt", "eq"):
        (a, b), (c, d) = input_bounds
        is_never = a >= d if name == "lt" else b < c or a > d
        return (0, 0) if is_never else None
    if name == "gather":
        max_start = min(
            inputs[0].type.shape[d] - params["slice_sizes"][d]
            for d in params["dimension_numbers"].start_index_map or [0]
        )
        is_in_bounds = input_bounds[1][0] >= 0 and input_bounds[1][1] <= max_start
        return input_bounds[0] if is_in_bounds or params["mode"].name != "FILL_OR_DROP" else None
    return None


def _merge_bounds(intervals: list[Bounds]) -> Bounds:
    return min(minimum for minimum, _ in intervals), max(maximum for _, maximum in intervals)
