"""Elementwise ops, with broadcasting."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...._support.lazy import jax, jnp, lax
from ....layouts import Array, TensorType
from ....layouts.dtypes import is_float
from ...attributes import BOOL, broadcast_shapes, require, to_dtype, validate_choice
from ...base import Fusion, OpInfo
from ...registry import named, primitive
from ...rule import Cut, Dim, Disjoint, Factor, Rule, Uncut, factors

_EXPENSIVE_PRIMITIVES = """
    acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt
    ceil clz complex conj cos cosh cospi digamma eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor
    fma fmuladd igamma igamma_grad_a igammac imag is_finite le_to lgamma log log1p log2 log2p1
    logistic lt_to mulhi nextafter philox2x32 philox4x32 polygamma polynomial
    population_count pow random_clone random_seed real reduce_precision regularized_incomplete_beta
    rem round rsqrt shift_left shift_right_arithmetic shift_right_logical sin sinh sinpi sqrt tan
    tanh tanpi threefry2x32 threefry4x32 zeta
"""


def broadcast_dims(
    shape: Sequence[int], result: Sequence[int], dims: Sequence[Factor]
) -> list[Dim]:
    """Returns the factors of an operand of `shape` that broadcasts, right-aligned, to `result`."""
    start = len(result) - len(shape)
    return [f if n == m else Uncut(f) for n, m, f in zip(shape, result[start:], dims[start:])]


@primitive(*_EXPENSIVE_PRIMITIVES.split())
class Elementwise(OpInfo):
    padded_cuts = (Cut.FREE,)
    fusion = Fusion.LOOP
    is_cheap = False

    def declare(self) -> Rule:
        shape = self.outputs[0].shape
        dims = factors(len(shape))
        inputs = [broadcast_dims(x.shape, shape, dims) for x in self.inputs]
        return Rule(inputs, [dims] * len(self.outputs), self._list_linear_groups(), grid=dims)

    def _list_linear_groups(self) -> list[list[int]]:
        return []


@primitive(
    *"abs and clamp eq ge gt integer_pow le lt max min ne not or select_n sign square xor".split(),
    "one_minus_square",
)
class Cheap(Elementwise):
    is_cheap = True
    takes_any_float = True


@primitive("convert_element_type")
class Cast(Cheap):
    def _list_linear_groups(self) -> list[list[int]]:
        """Widening is exact, so a 16-bit partial sum can be added to a float32 one unreduced."""
        names = self.inputs[0].dtype.name, self.outputs[0].dtype.name
        return [[0]] if names in (("bfloat16", "float32"), ("float16", "float32")) else []

    def get_disjoint_handling(self) -> Disjoint:
        return Disjoint.PRESERVED

    def fold_constants(self, x: np.ndarray) -> np.ndarray | None:
        return x.astype(self.outputs[0].dtype)


@primitive("add", "add_any", "sub")
class Addition(Cheap):
    def _list_linear_groups(self) -> list[list[int]]:
        is_uniform = all(x.dtype == self.outputs[0].dtype for x in self.inputs)
        return [list(range(len(self.inputs)))] if is_uniform else []


@primitive("neg")
class Negation(Addition):
    def get_disjoint_handling(self) -> Disjoint:
        return Disjoint.UNSUPPORTED


@primitive("mul")
class Scaling(Cheap):
    def _list_scale_inputs(self) -> list[int]:
        """Returns the inputs that are finite nonzero literals: a zero term times inf is NaN."""
        return [i for i, value in self.literals.items() if np.isfinite(value) and value != 0]

    def _list_linear_groups(self) -> list[list[int]]:
        is_uniform = self.inputs[0].dtype == self.outputs[0].dtype
        return [[1 - i] for i in self._list_scale_inputs()] if is_uniform else []

    def get_disjoint_handling(self) -> Disjoint:
        is_real = self.outputs[0].dtype.kind != "c"
        keeps_signs = is_real and all(value > 0 for value in self.literals.values())
        return Disjoint.PRESERVED if keeps_signs else Disjoint.UNSUPPORTED


@primitive("div")
class Divide(Scaling):
    def _list_linear_groups(self) -> list[list[int]]:
        dtype = self.outputs[0].dtype
        return (
            [[0]]
            if 1 in self._list_scale_inputs() and (is_float(dtype) or dtype.kind == "c")
            else []
        )


@primitive("bitcast_convert_type", "random_unwrap", "random_wrap")
class Bitcast(OpInfo):
    """If the dtype widths differ, the narrower operand has an extra trailing dimension."""

    padded_cuts = (Cut.FREE,)
    fusion = Fusion.LOOP

    def declare(self) -> Rule:
        (x,), (y,) = self.inputs, self.outputs
        dims = [*factors(min(x.rank, y.rank)), None]
        return Rule([dims[: x.rank]], [dims[: y.rank]])


class PerChannel(Elementwise):
    """Input 1 has one element per channel (dimension 1 of input 0), or a single element."""

    def declare(self) -> Rule:
        x, vector = self.inputs
        dims = factors(x.rank)
        return Rule([dims, broadcast_dims(vector.shape, x.shape[1:2], dims[1:2])], [dims])


class ReLUV2(OpInfo):
    """The mask packs 16 or 32 channels into a row of bits, so shards must align with rows."""

    def declare(self) -> Rule:
        channels, row = self.inputs[0].shape[1], 8 * self.outputs[1].shape[-1]
        dims = factors(4, Cut.NEVER if channels % row else Cut.FREE, only=[1])
        return Rule([dims], [dims, [*dims, None]])


def _build_elementwise(
    inputs: Sequence[TensorType],
    fn: Callable[..., Array],
    dtype: Any,
    info: type[OpInfo] = Elementwise,
) -> OpInfo:
    """The output has `dtype`, or the dtype of the last input if `dtype` is None."""
    shape = broadcast_shapes(*(x.shape for x in inputs))
    result = TensorType(shape, inputs[-1].dtype if dtype is None else dtype)
    return info(inputs, [result], fn)


def _register_unary(name: str, fn: Callable[[Array], Array], dtype: Any = None) -> None:
    named(name)(lambda x: _build_elementwise([x], fn, dtype))


def _register_binary(name: str, fn: Callable[[Array, Array], Array], dtype: Any = None) -> None:
    named(name)(lambda x, y: _build_elementwise([x, y], fn, dtype))


def _wrap_jnp_function(function: str) -> Callable[..., Array]:
    return lambda *inputs: getattr(jnp, function)(*inputs)


_UNARY: dict[str, Callable[[Array], Array]] = {
    **{
        name: _wrap_jnp_function(name.lower())
        for name in """Abs ACos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Log Log1p
        Reciprocal Round Sign Sin Sinh Sqrt Square Tan Tanh""".split()
    },
    "BesselI0e": lambda x: lax.bessel_i0e(x),
    "BesselI1e": lambda x: lax.bessel_i1e(x),
    "Erf": lambda x: lax.erf(x),
    "Erfc": lambda x: lax.erfc(x),
    "FastGeLU": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "GeLU": lambda x: jax.nn.gelu(x),
    "Inv": _wrap_jnp_function("reciprocal"),
    "OnesLike": _wrap_jnp_function("ones_like"),
    "ReLU": lambda x: jax.nn.relu(x),
    "ReLU6": lambda x: jax.nn.relu6(x),
    "Rsqrt": lambda x: lax.rsqrt(x),
    "Sigmoid": lambda x: jax.nn.sigmoid(x),
    "Softplus": lambda x: jax.nn.softplus(x),
    "Softsign": lambda x: jax.nn.soft_sign(x),
    "TmpIdentity": lambda x: x,
    "ZerosLike": _wrap_jnp_function("zeros_like"),
}
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "Assign": lambda x, y: jnp.broadcast_arrays(x, y)[1].astype(x.dtype),
    "AssignAdd": lambda x, y: (x + y).astype(x.dtype),
    "AssignSub": lambda x, y: (x - y).astype(x.dtype),
    "Atan2": _wrap_jnp_function("arctan2"),
    "Div": _wrap_jnp_function("divide"),
    "DivNoNan": lambda x, y: jnp.where(y == 0, 0, x / jnp.where(y == 0, 1, y)),
    "FloorDiv": _wrap_jnp_function("floor_divide"),
    "FloorMod": _wrap_jnp_function("mod"),
    "Maximum": _wrap_jnp_function("maximum"),
    "Minimum": _wrap_jnp_function("minimum"),
    "Mod": _wrap_jnp_function("fmod"),
    "Mul": _wrap_jnp_function("multiply"),
    "Pow": _wrap_jnp_function("power"),
    "RealDiv": _wrap_jnp_function("divide"),
    "SigmoidCrossEntropyWithLogits": lambda logits, y: jax.nn.softplus(logits) - logits * y,
}
_PREDICATES = {
    "Equal": "equal",
    "Greater": "greater",
    "GreaterEqual": "greater_equal",
    "Less": "less",
    "LessEqual": "less_equal",
    "LogicalAnd": "logical_and",
    "LogicalOr": "logical_or",
    "NotEqual": "not_equal",
}
for _name, _fn in _UNARY.items():
    _register_unary(_name, _fn)
for _name, _fn in _BINARY.items():
    _register_binary(_name, _fn)
for _name, _function in _PREDICATES.items():
    _register_binary(_name, _wrap_jnp_function(_function), BOOL)
_register_unary("LogicalNot", _wrap_jnp_function("logical_not"), BOOL)
named("Add")(lambda x, y: _build_elementwise([x, y], _wrap_jnp_function("add"), None, Addition))
named("Sub")(
    lambda x, y: _build_elementwise([x, y], _wrap_jnp_function("subtract"), None, Addition)
)
named("Neg")(lambda x: _build_elementwise([x], _wrap_jnp_function("negative"), None, Negation))


@named("Activation")
def _build_activation(x: TensorType, *, activation_type: str) -> OpInfo:
    activations = {name.lower(): _UNARY[name] for name in ("ReLU", "ReLU6", "Sigmoid")}
    return _build_elementwise(
        [x], activations[validate_choice(activation_type, activations, "activation_type")], None
    )


@named("Elu")
def _build_elu(x: TensorType, *, alpha: float = 1.0) -> OpInfo:
    return _build_elementwise([x], lambda x: jax.nn.elu(x, alpha), None)


@named("Cast")
def _build_cast(x: TensorType, *, dtype: str = "float32") -> OpInfo:
    result = to_dtype(dtype)
    return _build_elementwise([x], lambda x: jnp.astype(x, result), result)


@named("ApproximateEqual")
def _build_approximate_equal(x: TensorType, y: TensorType, *, tolerance: float = 1e-5) -> OpInfo:
    return _build_elementwise([x, y], lambda x, y: abs(x - y) < tolerance, BOOL)


@named("Select")
def _build_select(condition: TensorType, x: TensorType, y: TensorType) -> OpInfo:
    return _build_elementwise([condition, x, y], _wrap_jnp_function("where"), None)


@named("Range")
def _build_range(
    x: TensorType, *, start: float = 0.0, limit: float | None = None, delta: float = 1.0
) -> OpInfo:
    """Returns `x * delta + start`, with the shape of x. `limit` is ignored."""
    return _build_elementwise([x], lambda x: x * delta + start, None)


def _build_per_channel(
    x: TensorType, vector: TensorType, fn: Callable[[Array, Array], Array]
) -> OpInfo:
    require(x.rank >= 2, f"the channels are dimension 1, but the input is {x}")
    require(
        vector.shape in ((1,), x.shape[1:2]),
        f"{x} has {x.shape[1]} channels, but input 1 is {vector}; give one entry per channel",
    )
    return PerChannel([x, vector], [x], lambda x, v: fn(x, v.reshape(-1, *[1] * (x.ndim - 2))))


@named("BiasAdd")
def _build_bias_add(x: TensorType, bias: TensorType) -> OpInfo:
    return _build_per_channel(x, bias, _wrap_jnp_function("add"))


@named("PReLU")
def _build_prelu(x: TensorType, weight: TensorType) -> OpInfo:
    return _build_per_channel(x, weight, lambda x, weight: jnp.where(x > 0, x, weight * x))


@named("ReLUV2")
def _build_relu_v2(x: TensorType) -> OpInfo:
    """Returns y and a mask with one bit per element; the lowest bit is the first channel."""
    require(x.rank == 4, f"expects an NCHW tensor, but the input is {x}")
    row = 32 if x.dtype.itemsize == 1 else 16

    def apply_op(x: Array) -> list[Array]:
        n, c, h, w = x.shape
        bits = jnp.pad(x > 0, [(0, 0), (0, -c % row), (0, 0), (0, 0)]).reshape(n, -1, row, h, w)
        return [jax.nn.relu(x), jnp.packbits(jnp.moveaxis(bits, 2, -1), -1, bitorder="little")]

    n, c, h, w = x.shape
    mask = TensorType((n, -(-c // row), h, w, row // 8), np.dtype(np.uint8))
    return ReLUV2([x], [x, mask], apply_op)
