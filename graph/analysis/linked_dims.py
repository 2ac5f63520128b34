"""Finds the dimensions of an op's operands that are sharded together."""

import functools
import math
from collections import defaultdict

from ...ops_info import OpInfo
from ...ops_info.families.movement.shapes import Reshape
from ...ops_info.strategy import NO_FACTOR


@functools.lru_cache(maxsize=4096)
def list_factor_dims(op: OpInfo) -> list[tuple[int, int, int]]:
    """Returns (factor, operand, dimension), except for dimensions of size 1, which broadcast."""
    pairs = zip((*op.structure.inputs, *op.structure.outputs), (*op.inputs, *op.outputs))
    return [
        (factor, operand, dim)
        for operand, (factors, tensor) in enumerate(pairs)
        for dim, factor in enumerate(factors)
        if factor != NO_FACTOR and tensor.shape[dim] > 1
    ]


@functools.lru_cache(maxsize=4096)
def list_linked_dims(op: OpInfo) -> list[list[tuple[int, int]]]:
    """Returns sets of (operand, dimension). A reshape links dimensions with equal outer size."""
    linked_dims = defaultdict(list)
    if isinstance(op, Reshape):
        for operand, (shape, _) in enumerate((*op.inputs, *op.outputs)):
            for dim in (dim for dim, size in enumerate(shape) if size > 1):
                linked_dims[math.prod(shape[:dim])].append((operand, dim))
    else:
        for factor, operand, dim in list_factor_dims(op):
            linked_dims[factor].append((operand, dim))
    return list(linked_dims.values())
