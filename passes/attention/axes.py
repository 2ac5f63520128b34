"""Named axes of the attention scores, and their propagation through views."""

import math
from typing import NamedTuple

from ...graph.ir import Value
from ...layouts import Shape
from ...ops_info import OpInfo
from ...ops_info.families.movement.shapes import Broadcast, Reshape, Transpose
from ...ops_info.structural import Identity

_UNKNOWN, _FEATURE = (), (-1,)


class Axis(NamedTuple):
    """A dimension of the scores, or a part of one that some reshape splits off."""

    name: tuple[int, ...]
    size: int

    @property
    def is_feature(self) -> bool:
        """Whether it is the head dimension, which the scores do not have."""
        return self.name == _FEATURE


Dim = tuple[Axis, ...]  # Slowest first. A dimension of size 1 has none.
Dims = tuple[Dim, ...]


class LabeledValue(NamedTuple):
    value: Value
    dims: Dims


class AxisSplitError(Exception):
    """A reshape splits `axis` in two. The proof restarts with both parts."""

    def __init__(self, axis: Axis, outer: int) -> None:
        self.axis = axis
        self.parts = Axis((*axis.name, 0), outer), Axis((*axis.name, 1), axis.size // outer)


def make_feature_dim(size: int) -> Dim:
    return (Axis(_FEATURE, size),)


def make_unknown_dim(size: int) -> Dim:
    """A placeholder for a dimension that a broadcast adds. Its users determine the axis."""
    return (Axis(_UNKNOWN, size),) * (size > 1)


def is_known(*dims: Dim) -> bool:
    return all(axis.name != _UNKNOWN for dim in dims for axis in dim)


def collect_axes(dims: Dims) -> frozenset[Axis]:
    return frozenset([axis for dim in dims for axis in dim])


def get_shape(dims: Dims) -> Shape:
    return tuple([math.prod([axis.size for axis in dim]) for dim in dims])


def is_view(op: OpInfo) -> bool:
    if op.name == "reduce_precision":  # jax.checkpoint marks saved values with a no-op one.
        return (
            op.params["exponent_bits"] + op.params["mantissa_bits"] + 1
            == 8 * op.inputs[0].dtype.itemsize
        )
    if op.name == "reshape" and op.params["dimensions"]:
        return False
    return isinstance(op, Identity | Transpose | Reshape | Broadcast)


def infer_result_dims(op: OpInfo, dims: Dims, splittable: frozenset[Axis]) -> Dims | None:
    shape = op.outputs[0].shape
    if isinstance(op, Transpose):
        return tuple([dims[i] for i in op.params["permutation"]])
    if isinstance(op, Broadcast):
        source_dims = dict(zip(op.params["broadcast_dimensions"], dims))
        return tuple([source_dims.get(i) or make_unknown_dim(size) for i, size in enumerate(shape)])
    return _reshape_dims(dims, op.inputs[0].shape, shape, splittable)


def infer_operand_dims(op: OpInfo, dims: Dims, splittable: frozenset[Axis]) -> Dims | None:
    shape = op.inputs[0].shape
    if isinstance(op, Transpose):
        return tuple([dim for _, dim in sorted(zip(op.params["permutation"], dims))])
    if isinstance(op, Broadcast):
        return unbroadcast_dims(shape, tuple([dims[i] for i in op.params["broadcast_dimensions"]]))
    return _reshape_dims(dims, op.outputs[0].shape, shape, splittable)


def unbroadcast_dims(shape: Shape, dims: Dims) -> Dims:
    """The dimensions of an operand of an elementwise op."""
    return tuple([dim if size > 1 else () for size, dim in zip(shape, dims)])


def _reshape_dims(dims: Dims, old: Shape, new: Shape, splittable: frozenset[Axis]) -> Dims | None:
    """Returns None if the axes do not align with the new dimensions."""
    if [n for n in old if n > 1] == [n for n in new if n > 1]:
        source_dims = iter([dim for dim, size in zip(dims, old) if size > 1])
        return tuple([next(source_dims) if size > 1 else () for size in new])
    if get_shape(dims) != old:
        return None
    remaining, new_dims = [axis for dim in reversed(dims) for axis in reversed(dim)], []
    for size in new:
        dim = []
        while size > 1:
            axis = remaining.pop()
            if size % axis.size == 0:
                dim.append(axis)
            elif axis.size % size == 0 and axis.name == _UNKNOWN:
                dim += make_unknown_dim(size)
                remaining += make_unknown_dim(axis.size // size)
            elif axis.size % size == 0 and axis in splittable:
                raise AxisSplitError(axis, size)
            else:
                return None
            size //= dim[-1].size
        new_dims.append(tuple(dim))
    return tuple(new_dims)
