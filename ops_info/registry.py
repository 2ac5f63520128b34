"""Maps JAX primitives and named ops to their op-info classes."""

import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, TypeVar

from .._support.lazy import jax, jnp
from ..errors import ShardplanError, create_unknown_name_error
from ..layouts import Array, TensorType
from ..layouts.layout import MAX_TENSOR_BYTES
from .attributes import FLOAT, require
from .base import OpInfo

Builder = Callable[..., OpInfo]
_Registered = TypeVar("_Registered", bound=Callable[..., Any])

PRIMITIVES: dict[str, Builder] = {}
NAMED_OPS: dict[str, Builder] = {}
COMPOSITIONS: dict[str, Callable[..., Any]] = {}


def primitive(*names: str) -> Callable[[_Registered], _Registered]:
    """Returns a decorator that registers an op-info class for the JAX primitives `names`."""
    return _make_registrar(PRIMITIVES, names)


def named(*names: str) -> Callable[[_Registered], _Registered]:
    """Returns a decorator that registers `build(*input_types, **attributes)` for ops `names`."""
    return _make_registrar(NAMED_OPS, names)


def composition(*names: str) -> Callable[[_Registered], _Registered]:
    """Returns a decorator that registers a JAX function, to be traced and planned op by op."""
    return _make_registrar(COMPOSITIONS, names)


def _make_registrar(table: dict[str, Any], names: Sequence[str]) -> Callable[[Any], Any]:
    def register_function(function: Any) -> Any:
        table.update(dict.fromkeys(names, function))
        return function

    return register_function


def from_kernel(
    info: type[OpInfo], inputs: Sequence[TensorType], outputs: Sequence[TensorType], **params: Any
) -> OpInfo:
    """Builds an op-info whose `apply` runs its own kernel unsharded."""

    def apply_kernel(*arrays: Array) -> Any:
        results = op.run_unsharded(*map(jnp.asarray, arrays))
        return results if len(results) > 1 else results[0]

    op = info(inputs, outputs, apply_kernel, params)
    return op


def list_op_names() -> list[str]:
    return sorted({*NAMED_OPS, *COMPOSITIONS}, key=str.lower)


def get_op_summaries() -> dict[str, str]:
    """Per op, its inputs and then its attributes, as in `x; k, sorted=True`."""
    return {
        name: _format_signature(NAMED_OPS.get(name) or COMPOSITIONS[name])
        for name in list_op_names()
    }


def _format_signature(function: Callable[..., Any]) -> str:
    inputs, attributes = _split_parameters(function)
    formatted = [p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in attributes]
    return "; ".join(filter(None, [", ".join(inputs) or "no inputs", ", ".join(formatted)]))


def _split_parameters(function: Callable[..., Any]) -> tuple[list[str], list[inspect.Parameter]]:
    """The inputs' names, and the attributes."""
    parameters = inspect.signature(function).parameters.values()
    inputs = [
        f"{p.name}..." if p.kind is p.VAR_POSITIONAL else p.name + "?" * (p.default is not p.empty)
        for p in parameters
        if p.kind is not p.KEYWORD_ONLY
    ]
    return inputs, [p for p in parameters if p.kind is p.KEYWORD_ONLY]


def build_named(name: str, inputs: Sequence[TensorType], attrs: Mapping[str, Any]) -> OpInfo:
    if name not in NAMED_OPS and name in COMPOSITIONS:
        raise ShardplanError(
            f"{name} is a composition of simpler ops and is planned op by op, so it has no "
            "strategy of its own; put it in a graph file and run `shardplan plan FILE` to see "
            "how it is sharded"
        )
    with _guard_call(NAMED_OPS, name, inputs, attrs) as build:
        op = build(*inputs, **attrs)
        _check_tensor_sizes("output", op.outputs)
        op.name, op.outputs = name, _infer_output_types(op, inputs)
    return op


def _infer_output_types(op: OpInfo, arguments: Sequence[TensorType]) -> Sequence[TensorType]:
    """Builders state dtypes for float32 inputs, so that `infer` needs JAX only for other dtypes."""
    if all(x.dtype == FLOAT for x in arguments) and all(y.dtype.itemsize <= 4 for y in op.outputs):
        return op.outputs
    results = jax.eval_shape(op.apply, *(jax.ShapeDtypeStruct(*x) for x in op.inputs))
    return [TensorType(y.shape, r.dtype) for y, r in zip(op.outputs, jax.tree.leaves(results))]


def call_composition(name: str, arrays: Sequence[Array], attrs: Mapping[str, Any]) -> Any:
    """Returns an array, or a sequence of them for several outputs."""
    inputs = [TensorType(x.shape, x.dtype) for x in arrays]
    with _guard_call(COMPOSITIONS, name, inputs, attrs) as function:
        return function(*map(jnp.asarray, arrays), **attrs)


@contextmanager
def _guard_call(
    table: Mapping[str, Any], name: str, inputs: Sequence[TensorType], attrs: Mapping[str, Any]
) -> Generator[Any, None, None]:
    """Yields the registered function, and adds the op's name to any error from the call."""
    if name not in table:
        raise create_unknown_name_error("op", str(name), list_op_names())
    try:
        _check_call(table[name], len(inputs), attrs)
        _check_tensor_sizes("input", inputs)
        yield table[name]
    except ShardplanError as error:
        raise type(error)(f"{name}: {error}") from None
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        arguments = ", ".join([*map(str, inputs), *(f"{k}={v!r}" for k, v in attrs.items())])
        raise ShardplanError(f"{name} does not accept {arguments}: {error}") from error


def _check_tensor_sizes(role: str, tensors: Sequence[TensorType]) -> None:
    for index, tensor in enumerate(tensors):
        if tensor.is_oversized:
            raise ShardplanError(
                f"{role} {index} is {tensor}, which exceeds the limit of {MAX_TENSOR_BYTES} bytes "
                "per tensor; give a smaller shape or attribute"
            )


def _check_call(function: Callable[..., Any], count: int, attrs: Mapping[str, Any]) -> None:
    inputs, attributes = _split_parameters(function)
    attribute_names = [parameter.name for parameter in attributes]
    for key in attrs:
        if key not in attribute_names:
            raise create_unknown_name_error("attribute", str(key), attribute_names)
    for parameter in attributes:
        if parameter.default is parameter.empty and parameter.name not in attrs:
            raise ShardplanError(f"the attribute {parameter.name!r} is required")
        if parameter.name in attrs:
            _check_attribute_type(parameter, attrs[parameter.name])
    try:
        inspect.signature(function).bind(*range(count), **attrs)
    except TypeError:
        expected = ", ".join(inputs)
        raise ShardplanError(f"expects the inputs ({expected}), but received {count}") from None


def _check_attribute_type(attribute: inspect.Parameter, value: Any) -> None:
    if isinstance(attribute.default, bool) or attribute.annotation is bool:
        is_valid, expected = value in (True, False), "true or false"
    elif attribute.annotation is int:
        is_valid, expected = isinstance(value, Integral), "an integer"
    else:
        is_valid, expected = (
            attribute.annotation is not float or isinstance(value, Real),
            "a number",
        )
    require(is_valid, f"{attribute.name} is {value!r}; give {expected}")
