"""Builds the op-info of an equation that maps to one op. Equal equations share an op-info."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..graph.builder import Operand
from ..graph.ir import Value
from ..jax_compat.jaxprs import get_equation_settings, has_effects
from ..layouts import TensorType
from ..ops_info import PRIMITIVES, Fusion, OpInfo
from ..ops_info.structural import ReplicatedOp
from .host_memory import to_placed_type
from .shard_maps import needs_original_mesh, wrap_with_original_types

# XLA fuses these ops into the copy of their slice to or from the host.
_SLICING = "slice", "dynamic_slice", "dynamic_update_slice"


class PrimitiveOpCache:
    def __init__(self) -> None:
        self._ops: dict[Any, OpInfo] = {}

    def get_op(self, equation: Any, inputs: Sequence[Operand]) -> OpInfo:
        types = tuple([x.type for x in inputs])
        scalars = [
            (i, x)
            for i, x in enumerate(inputs)
            if isinstance(x, Value) and is_host_scalar(x.constant)
        ]
        settings = get_equation_settings(equation.ctx)
        key = (equation.primitive, settings, types, *scalars, *equation.params.items())
        if (op := self._ops.get(key)) is None:
            literals = {i: np.asarray(x.constant)[()] for i, x in scalars}
            op = self._ops[key] = _build_op(equation, types, literals)
        return op


def is_host_scalar(constant: Any) -> bool:
    """Returns whether `constant` is a scalar whose value is available on the host."""
    return constant is not None and not isinstance(constant, jax.Array) and np.ndim(constant) == 0


def _build_op(equation: Any, inputs: Sequence[TensorType], literals: dict[int, Any]) -> OpInfo:
    name, settings = equation.primitive.name, get_equation_settings(equation.ctx)
    # The result's sharding would name a mesh that is not the plan's.
    params = {k: None if k.endswith("sharding") else v for k, v in equation.params.items()}
    is_typed = needs_original_mesh(equation)
    apply = (
        wrap_with_original_types(equation) if is_typed else _bind_params(equation.primitive, params)
    )
    outputs = [to_placed_type(var.aval) for var in equation.outvars]
    op_params = {**params, "has_effects": True} if has_effects(equation) else params
    op = PRIMITIVES.get(name, ReplicatedOp)(inputs, outputs, apply, op_params, name, literals)
    op.context = settings
    writes_to_host = any(tensor.on_host for tensor in outputs) and name not in _SLICING
    op.computes_on_host = (settings.on_host or writes_to_host) and op.fusion is not Fusion.VIEW
    return op


def _bind_params(primitive: Any, params: dict[str, Any]) -> Callable[..., Any]:
    def bind_primitive(*arrays: Any, **overrides: Any) -> Any:
        return primitive.bind(*arrays, **primitive.get_bind_params({**params, **overrides}))

    return bind_primitive
