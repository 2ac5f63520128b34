"""Attribute validation and type arithmetic for the builders of named ops."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..errors import ShardplanError, StrategyError, create_unknown_name_error
from ..layouts import Shape, TensorType

INDEX = np.dtype(np.int32)
BOOL = np.dtype(np.bool_)
FLOAT = np.dtype(np.float32)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ShardplanError(problem)


def validate_choice(value: str, choices: Collection[str], attribute: str) -> str:
    if value not in choices:
        raise create_unknown_name_error(attribute, str(value), choices)
    return value


def validate_minimum(minimum: int, **attributes: int) -> None:
    for name, value in attributes.items():
        require(
            operator.index(value) >= minimum, f"{name} is {value}, but must be {minimum} or more"
        )


def validate_shape(shape: Sequence[int]) -> Shape:
    sizes = tuple(map(operator.index, shape))
    require(min(sizes, default=0) >= 0, f"the shape {list(shape)} has a negative size")
    return sizes


def to_dtype(name: Any) -> np.dtype:
    """Also parses bfloat16 and the other `ml_dtypes` names, without importing JAX."""
    if str(name) in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes  # Slower to import than everything else that `shardplan op` needs.

    return np.dtype(getattr(ml_dtypes, str(name), name))


def normalize_axis(axis: int, rank: int, attribute: str = "axis") -> int:
    """Validates `axis`, and wraps it if it is negative."""
    if not -rank <= operator.index(axis) < rank:
        advice = f"use {-rank} to {rank - 1}" if rank else "a scalar has no axes"
        raise StrategyError(f"{attribute} {axis} is out of range for {rank} dimensions; {advice}")
    return int(axis) % rank


def normalize_axes(
    axes: int | Sequence[int], rank: int, attribute: str = "axis"
) -> tuple[int, ...]:
    axis_list = [axes] if isinstance(axes, int | np.integer) else axes
    normalized = tuple(normalize_axis(axis, rank, attribute) for axis in axis_list)
    require(len(set(normalized)) == len(normalized), f"{attribute} {axes} names a dimension twice")
    return normalized


def resize_dims(tensor: TensorType, axes: Sequence[int], size: int | None) -> TensorType:
    """Sets the dimensions `axes` to `size`, or removes them if `size` is None."""
    shape = [size if dim in axes else n for dim, n in enumerate(tensor.shape)]
    return tensor.shaped([n for n in shape if n is not None])


def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise ShardplanError(
            f"the shapes {listed} do not broadcast; from the right, sizes must be equal or 1"
        ) from None


def to_index_type(tensor: TensorType) -> TensorType:
    """An integer type is unchanged. Any other, such as the default float32, becomes int32."""
    return tensor if tensor.dtype.kind in "iu" else TensorType(tensor.shape, INDEX)


def to_float_type(tensor: TensorType) -> TensorType:
    """The result type of true division."""
    return TensorType(tensor.shape, FLOAT) if tensor.dtype.kind in "iub" else tensor
