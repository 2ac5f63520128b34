"""Converts graph values to terms, given the score axes of their dimensions."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from ...device_kernels.attention.formulas import BITCAST, CAST, RANDOM_BITS, SCORES, SIDE
from ...graph.def_use import DefUseIndex
from ...graph.ir import Node, Value
from ...ops_info import Cut, OpInfo
from ...ops_info.families.math.elementwise import Elementwise
from .axes import (
    Axis,
    Dims,
    LabeledValue,
    collect_axes,
    infer_operand_dims,
    is_known,
    is_view,
    make_feature_dim,
    unbroadcast_dims,
)
from .constants import ConstantPatterns
from .polynomials import is_rounding_dtype
from .terms import BOOL, MAX, SUM, VECTOR, Term, TermFactory

_RENAMED = {"add_any": "add", **{name: f"bitwise_{name}" for name in ("and", "or", "not", "xor")}}
_SETTINGS = {"y", "rounding_method"}
_IGNORED_PARAMS = {"accuracy", "new_dtype", "out_dtype", "sharding", "weak_type"}
# The maximum depth to which a side input is expanded: twice that of a mask with dropout.
_MAX_DEPTH = 48


class UnprovenError(Exception):
    """The attention stays unfused. The message gives the reason, for the report."""


@functools.lru_cache(maxsize=4096)
def to_lax_function(op: OpInfo) -> tuple[str, Any] | None:
    """For an elementwise op, the name of its `jax.lax` function and its static argument."""
    name = _RENAMED.get(op.name, op.name)
    is_elementwise = isinstance(op, Elementwise) or name == BITCAST
    if not is_elementwise or len(op.outputs) > 1 or not hasattr(lax, name):
        return None
    (first, *_), (result,) = op.inputs, op.outputs
    if op.params.keys() - _SETTINGS - _IGNORED_PARAMS or not result.is_shardable:
        return None
    if (name == BITCAST and first.rank != result.rank) or op.params.get("out_dtype") is not None:
        return None
    return name, next((op.params[key] for key in _SETTINGS & op.params.keys()), None)


def get_matmul_dims(op: OpInfo) -> list[tuple[Sequence[int], Sequence[int], list[int]]]:
    """For each operand of a `dot_general`: its contracting, batch and free dimensions."""
    return [
        (summed, batch, [i for i in range(x.rank) if i not in summed and i not in batch])
        for x, summed, batch in zip(op.inputs, *op.params["dimension_numbers"])
    ]


def infer_matmul_operand_dims(op: OpInfo, result: Dims, summed: Dims) -> list[Dims]:
    """The operand dimensions of a `dot_general`, from its result and contracting dimensions."""
    result_dims, start = [], len(op.params["dimension_numbers"][1][0])
    for contracting, batch, free in get_matmul_dims(op):
        dims = dict(zip((*contracting, *batch), (*summed, *result))) | dict(
            zip(free, result[start:])
        )
        result_dims.append(tuple([dims[i] for i in range(len(dims))]))
        start += len(free)
    return result_dims


def get_feature_dims(op: OpInfo) -> Dims | None:
    """The contracting dimensions of a `dot_general`, if they can be a head dimension."""
    sizes = [op.inputs[0].shape[i] for i in op.params["dimension_numbers"][0][0]]
    if math.prod(sizes) != max(sizes, default=0) or max(sizes) == 1:
        return None
    return tuple([make_feature_dim(size) if size > 1 else () for size in sizes])


class TermBuilder:
    """`score_values` has the values derived from the scores, which each of `matmuls` computes."""

    def __init__(
        self,
        index: DefUseIndex,
        patterns: ConstantPatterns,
        matmuls: Sequence[Node],
        dims: Dims,
        score_values: Mapping[Value, Dims],
    ) -> None:
        self.terms = TermFactory()
        self._index, self._patterns, self._score_values = index, patterns, score_values
        self._matmuls, self._dims = matmuls, dims
        # The values that hold each input: the original, and recomputations by `jax.checkpoint`.
        self.copies: dict[Term, list[LabeledValue]] = defaultdict(list)
        # A quotient's gradient may be written in terms of the quotient, here the attention output.
        self.outputs: dict[tuple[Value, Dims], Term] = {}
        self._cache: dict[tuple[Value, Dims], Term] = {}
        op = matmuls[0].op
        self._shared = collect_axes(dims[: len(op.params["dimension_numbers"][1][0])])
        self._operands = infer_matmul_operand_dims(op, dims, get_feature_dims(op) or ())
        self.free_axes = [
            collect_axes(dims) & collect_axes(x) - self._shared for x in self._operands
        ]
        for node in matmuls:
            self.vectors = [*map(self._make_leaf, node.inputs, self._operands)]

    def get_term(self, value: Value, dims: Dims, depth: int = 0) -> Term:
        if (value, dims) not in self._cache:
            self._cache[value, dims] = self._build_term(value, dims, depth)
        return self._cache[value, dims]

    def forget_term(self, value: Value, dims: Dims) -> None:
        """Makes a proven result an ordinary input, since it may be its own cotangent."""
        del self._cache[value, dims]

    def _build_term(self, value: Value, dims: Dims, depth: int) -> Term:
        origin = self._index.get_origin(value)
        node = origin.producer and origin.producer.node
        if node and origin in self._score_values:
            if term := self._expand_node(node, dims, 0):
                return term
            raise UnprovenError(f"{node.op.name} at {node.source} has unsupported dimensions")
        if not any(axis.is_feature for dim in dims for axis in dim):
            if origin.constant is not None:
                return self._patterns.build_term(origin, dims, self.terms) or self._make_leaf(
                    value, dims
                )
            if node and not node.pins and depth < _MAX_DEPTH:
                term = self._expand_node(node, dims, depth + 1)
                # A boolean mask is smaller than the score-sized numbers that it is computed from.
                if term and not (term.dtype == BOOL and self._has_score_sized_input(term)):
                    return term
        return self._make_leaf(value, dims)

    def _expand_node(self, node: Node, dims: Dims, depth: int) -> Term | None:
        op, terms, dtype = node.op, self.terms, node.outputs[0].type.dtype
        is_from_scores = node.outputs[0] in self._score_values
        if is_view(op):
            before = infer_operand_dims(
                op, dims, collect_axes(self._dims) if is_from_scores else self._shared
            )
            return None if before is None else self.get_term(node.inputs[0], before, depth)
        if function := to_lax_function(op):
            labeled = [(x, unbroadcast_dims(x.type.shape, dims)) for x in node.inputs]
            outputs = self.outputs if is_from_scores else {}
            operands = [
                outputs.get((self._index.get_origin(x), operand_axes))
                or self.get_term(x, operand_axes, depth)
                for x, operand_axes in labeled
            ]
            return terms.apply_function(function[0], *operands, dtype=dtype, setting=function[1])
        if op.name == "dot_general":
            return self._expand_matmul(node, dims)
        if op.name in (SUM, MAX) and is_from_scores:
            source, remaining = (
                self._score_values[self._index.get_origin(node.inputs[0])],
                iter(dims),
            )
            before = tuple(
                [x if i in op.params["axes"] else next(remaining) for i, x in enumerate(source)]
            )
            summed = collect_axes(tuple([source[i] for i in op.params["axes"]]))
            if not summed.isdisjoint(collect_axes(dims)):
                return None
            return terms.make_reduction(op.name, self.get_term(node.inputs[0], before), summed)
        if op.name == "iota":
            return terms.apply_function(
                CAST, terms.make_position(dims[op.params["dimension"]]), dtype=dtype
            )
        if op.name == RANDOM_BITS and len(op.outputs) == 1:
            return self._expand_random_bits(node, dims)
        if op.name == "slice" and not any(op.params["start_indices"]) and not op.params["strides"]:
            term = self.get_term(node.inputs[0], dims, depth)  # A prefix of a precomputed mask.
            return term if _is_from_positions(term) else None
        return None

    def _expand_random_bits(self, node: Node, dims: Dims) -> Term | None:
        """Under vmap, the first dimensions are those of an array of keys."""
        (keys,), (shape, dtype), terms = node.inputs, node.outputs[0].type, self.terms
        if any(factor.cut is Cut.NEVER for factor in node.op.factors):
            return None
        counter_dtype, rank = np.dtype(np.uint32), keys.type.rank
        positions = [
            terms.apply_function(CAST, terms.make_position(dim), dtype=counter_dtype)
            for dim in dims[rank:]
        ]
        operands = self._make_leaf(keys, dims[:rank]), *positions
        return terms.apply_function(RANDOM_BITS, *operands, dtype=dtype, setting=shape[rank:])

    def _expand_matmul(self, node: Node, dims: Dims) -> Term | None:
        op, dtype = node.op, node.outputs[0].type.dtype
        if node in self._matmuls:
            has_score_dims = dims == self._dims
            return (
                self.terms.make_leaf(SCORES, dtype, None, collect_axes(dims))
                if has_score_dims
                else None
            )
        summed = self.find_contracting_dims(node) or get_feature_dims(op)
        if summed is None or not collect_axes(summed).isdisjoint(collect_axes(dims)):
            return None
        operands = infer_matmul_operand_dims(op, dims, summed)
        # Of the matmuls that do not derive from the scores, only the weights' cotangent is
        # expanded.
        is_like_scores = self._spans_queries_and_keys(collect_axes(dims)) and not any(
            self._spans_queries_and_keys(collect_axes(x)) for x in operands
        )
        if node.outputs[0] not in self._score_values and not is_like_scores:
            return None
        pair = self.terms.apply_function(
            "mul", *map(self.get_term, node.inputs, operands), dtype=dtype
        )
        return self.terms.make_reduction(SUM, pair, collect_axes(summed))

    def find_contracting_dims(self, matmul: Node) -> Dims | None:
        """The contracting dimensions, if an operand derived from the scores names them."""
        for value, (summed, _, _) in zip(matmul.inputs, get_matmul_dims(matmul.op)):
            dims = self._score_values.get(self._index.get_origin(value))
            if dims is not None and is_known(*(dims[i] for i in summed)):
                return tuple([dims[i] for i in summed])
        return None

    def _spans_queries_and_keys(self, axes: frozenset[Axis]) -> bool:
        return all(free_axes & axes for free_axes in self.free_axes)

    def _has_score_sized_input(self, term: Term) -> bool:
        if term.name == SIDE:
            return term.dtype != BOOL and self._spans_queries_and_keys(term.axes)
        return any(self._has_score_sized_input(x) for x in term.operands if x.dtype != BOOL)

    def _make_leaf(self, value: Value, dims: Dims) -> Term:
        """The term varies only along the axes of the viewed value, so repeated keys are shared."""
        all_axes, is_vector = (
            collect_axes(dims),
            any(axis.is_feature for axis in collect_axes(dims)),
        )
        first = copy = self._skip_views(LabeledValue(value, dims), is_vector)
        while first.value in self._index.duplicates:
            first = self._skip_views(
                first._replace(value=self._index.duplicates[first.value]), is_vector
            )
        axes = collect_axes(first.dims)
        varying = axes | (all_axes - self._shared) if is_vector else axes
        term = self.terms.make_leaf(
            VECTOR if is_vector else SIDE, first.value.type.dtype, first, varying
        )
        self.copies[term].append(copy if collect_axes(copy.dims) == axes else first)
        return term

    def _skip_views(self, labeled: LabeledValue, may_widen: bool) -> LabeledValue:
        while (producer := labeled.value.producer) and not producer.node.pins:
            op, dims = producer.node.op, labeled.dims
            if is_view(op):
                dims = infer_operand_dims(op, dims, self._shared)
            elif not (may_widen and op.name == CAST and is_widening(op)):
                break
            if dims is None:
                break
            labeled = LabeledValue(producer.node.inputs[0], dims)
        return labeled


def is_widening(cast: OpInfo) -> bool:
    before, after = cast.inputs[0].dtype, cast.outputs[0].dtype
    return (
        is_rounding_dtype(before)
        and is_rounding_dtype(after)
        and (before == after or before.itemsize < after.itemsize)
    )


def _is_from_positions(term: Term) -> bool:
    return term.is_local and term.name != SIDE and all(map(_is_from_positions, term.operands))
