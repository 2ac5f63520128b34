"""Follows the users of one attention's scores, and proves what they compute."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ...device_kernels.attention.blockwise import Operand
from ...device_kernels.attention.formulas import CAST
from ...graph.def_use import DefUseIndex
from ...graph.ir import Node, Value
from ...ops_info import OpInfo
from .axes import (
    Axis,
    AxisSplitError,
    Dim,
    Dims,
    collect_axes,
    infer_result_dims,
    is_known,
    is_view,
    make_feature_dim,
    make_unknown_dim,
)
from .constants import ConstantPatterns
from .polynomials import NormalForms, is_rounding_dtype
from .proofs import Prover, Result
from .term_builder import (
    TermBuilder,
    UnprovenError,
    get_feature_dims,
    get_matmul_dims,
    is_widening,
    to_lax_function,
)
from .terms import MAX, SUM

# Attention with its gradients, recomputed twice over, has a third of this many ops.
_MAX_OPS = 500


def find_score_matmuls(nodes: Iterable[Node], origin: Callable[[Value], Value]) -> list[Node]:
    """A quick filter: the matmuls whose result reaches another matmul through an exponential."""
    scores: dict[Value, tuple[Node, ...]] = {}
    weights: dict[Value, tuple[Node, ...]] = {}
    matmuls: dict[Node, None] = {}
    for node in nodes:
        op = node.op
        if op.name == "dot_general":
            for value, other in zip(node.inputs, reversed(node.inputs)):
                candidates = weights.get(origin(value), ())
                matmuls.update(
                    (x, None) for x in candidates if not _is_classifier_gradient(x, other)
                )
            if get_feature_dims(op) and all(
                is_rounding_dtype(x.dtype) for x in (*op.inputs, *op.outputs)
            ):
                scores[node.outputs[0]] = (node,)
        elif to_lax_function(op) or is_view(op):
            inputs, (result,) = [origin(x) for x in node.inputs], node.outputs
            for source in (scores, weights):
                producers = [y for x in inputs if x in source for y in source[x]]
                if producers := [
                    x for x in producers if x.outputs[0].type.size == result.type.size
                ]:
                    (weights if op.name == "exp" else source)[result] = (
                        producers[0],
                        producers[-1],
                    )
    return [*matmuls]


def _is_classifier_gradient(matmul: Node, values: Value) -> bool:
    """A classifier's softmax gradient also matches, but multiplies the matmul's own operands."""
    has_heads = bool(matmul.op.params["dimension_numbers"][1][0])
    return not has_heads and len(set(matmul.inputs)) == 2 and values in matmul.inputs


class Proven(NamedTuple):
    """An attention output or gradient, and the node at which it was proven."""

    result: Result
    dims: Dims
    node: Node


class AttentionMatch:
    """All nodes derived from the scores of `matmuls`, which are equal.

    Raises UnprovenError unless every value used outside is the attention output or a gradient.
    """

    def __init__(
        self, index: DefUseIndex, patterns: ConstantPatterns, matmuls: Sequence[Node], dims: Dims
    ) -> None:
        self.index, self.matmuls, self.dims = index, matmuls, dims
        self._score_values: dict[Value, Dims] = {node.outputs[0]: dims for node in matmuls}
        self.term_builder = TermBuilder(index, patterns, matmuls, dims, self._score_values)
        self._forms = NormalForms(self.term_builder.terms)
        self._prover: Prover | None = None
        self.proven: dict[Value, Proven] = {}
        self.nodes = set(matmuls)
        self.exits: dict[Value, Proven] = {}  # The values that are used outside `nodes`.
        self.dtype: Any = None  # The operand dtype of the matmuls after the softmax.
        self._follow_users()

    @classmethod
    def from_matmuls(
        cls, index: DefUseIndex, patterns: ConstantPatterns, matmuls: Sequence[Node]
    ) -> "AttentionMatch":
        shape = matmuls[0].outputs[0].type.shape
        dims = tuple([(Axis((i,), size),) * (size > 1) for i, size in enumerate(shape)])
        while True:
            try:
                return cls(index, patterns, matmuls, dims)
            except AxisSplitError as split:
                parts = {split.axis: split.parts}
                dims = tuple([sum((parts.get(x, (x,)) for x in dim), ()) for dim in dims])

    @property
    def prover(self) -> Prover:
        if not self._prover:
            raise UnprovenError("its weights are not a plain softmax over the keys")
        return self._prover

    def _follow_users(self) -> None:
        index, pending, uses = self.index, [], []

        def enqueue_users(value: Value) -> None:
            for user in index.users[value]:
                uses.append((value, user))
                if user:
                    heapq.heappush(pending, (index.get_position(user), user))

        for node in self.matmuls:
            enqueue_users(node.outputs[0])
        last = None
        while pending and len(self.nodes) < _MAX_OPS:
            node = heapq.heappop(pending)[1]
            if node is not last and not node.pins and self._absorb_node(node):
                self.nodes.add(node)
                enqueue_users(node.outputs[0])
            last = node
        for value, user in uses:
            if user not in self.nodes:
                self.exits[value] = self._prove_exit(value, user)

    def _prove_exit(self, value: Value, user: Node | None) -> Proven:
        if value not in self.proven and (result := self._prove_gradient(value)):
            assert value.producer  # It is the gradient of a bias as large as the scores.
            self.proven[value] = Proven(result, self._score_values[value], value.producer.node)
        if value in self.proven:
            return self.proven[value]
        has_output = any(x.result.operand is None for x in self.proven.values())
        if self.dtype is not None and not has_output:
            raise UnprovenError("its weights are not a plain softmax over the keys")
        if any(axis.is_feature for axis in collect_axes(self._score_values[value])):
            raise UnprovenError("its gradient is not the softmax's own")
        user_name = f"{user.op.name} at {user.source}" if user else "a result, loop or branch"
        raise UnprovenError(f"its scores or weights are also needed by {user_name}")

    def _prove_gradient(self, value: Value) -> Result | None:
        dims = self._score_values[value]
        if not self._prover or not is_known(*dims):
            return None
        return self._prover.prove_gradient(self.term_builder.get_term(value, dims))

    def _absorb_node(self, node: Node) -> bool:
        op, inputs = node.op, [self.index.get_origin(x) for x in node.inputs]
        input_dims = [self._score_values.get(x) for x in inputs]
        if all(x is None for x in input_dims):
            return self._extend_proof(node, self.proven[inputs[0]]) if len(inputs) == 1 else False
        if to_lax_function(op):
            input_dims = [
                self.proven[x].dims if x in self.proven else y for x, y in zip(inputs, input_dims)
            ]
        if (dims := self._infer_result_dims(node, input_dims)) is None:
            return False
        (value,) = node.outputs
        self._score_values[value] = dims
        if is_known(*dims) and (result := self._prove_result(node, dims)):
            self.proven[value] = Proven(result, dims, node)
            if result.operand is None:
                self.term_builder.outputs[value, dims] = self.term_builder.get_term(value, dims)
            self.term_builder.forget_term(value, self._score_values.pop(value))
            return True
        # A large bias's gradient flows on to that bias's weights, or to other layers' gradients.
        is_propagated = op.name in ("dot_general", "add_any") and None in input_dims
        if is_propagated and self._prove_gradient(
            next(x for x in inputs if x in self._score_values)
        ):
            del self._score_values[value]
        return value in self._score_values

    def _prove_result(self, node: Node, dims: Dims) -> Result | None:
        name, has_feature = node.op.name, any(axis.is_feature for axis in collect_axes(dims))
        is_sum = name in ("dot_general", SUM)
        if not self._prover or not (is_sum or (has_feature and name in ("div", "mul"))):
            return None
        term = self.term_builder.get_term(node.outputs[0], dims)
        is_output = has_feature and not self._prover.axes & collect_axes(dims)
        output = self._prover.prove_output(term, is_sum) if is_output else None
        return output or (self._prover.prove_gradient(term) if is_sum else None)

    def _extend_proof(self, node: Node, proven: Proven) -> bool:
        """Extends a proof through views and rounding casts, and for a gradient through sums."""
        op, dims = node.op, proven.dims
        if is_view(op):
            dims = infer_result_dims(op, dims, frozenset())
        elif op.name == SUM and proven.result.operand:
            summed = collect_axes(tuple([dims[i] for i in op.params["axes"]]))
            is_vector = proven.result.operand is not Operand.SIDE
            if is_vector and any(x.is_feature or x in self.prover.axes for x in summed):
                return False
            dims = tuple([dim for i, dim in enumerate(dims) if i not in op.params["axes"]])
        elif op.name != CAST or not _is_rounding_cast(op):
            return False
        if dims is None or not is_known(*dims):
            return False
        self.proven[node.outputs[0]] = proven._replace(dims=dims)
        return True

    def _infer_result_dims(self, node: Node, input_dims: list[Dims | None]) -> Dims | None:
        op, known = node.op, [dims for dims in input_dims if dims is not None]
        if is_view(op):
            return infer_result_dims(op, known[0], collect_axes(self.dims))
        if to_lax_function(op):
            ranked = [dims for dims in known if dims]
            return tuple(
                _select_known_dim([dims[i] for dims in ranked], size)
                for i, size in enumerate(op.outputs[0].shape)
            )
        if op.name in (SUM, MAX):
            summed = tuple([known[0][i] for i in op.params["axes"]])
            if is_known(*summed) and self._can_sum(collect_axes(summed)):
                return tuple([dim for i, dim in enumerate(known[0]) if i not in op.params["axes"]])
        return self._infer_matmul_dims(node, input_dims) if op.name == "dot_general" else None

    def _infer_matmul_dims(self, node: Node, input_dims: list[Dims | None]) -> Dims | None:
        """A matmul that contracts score axes keeps the other operand's feature axis."""
        side = int(
            input_dims[0] is None or (input_dims[1] is not None and not is_known(*input_dims[0]))
        )
        op, summed, parts = (
            node.op,
            self.term_builder.find_contracting_dims(node),
            get_matmul_dims(node.op),
        )
        score_dims, opposite = input_dims[side], input_dims[1 - side]
        if score_dims is None or (opposite is not None and is_known(*opposite)):
            return None
        sizes = [op.inputs[1 - side].shape[i] for i in parts[1 - side][2]]
        if summed is not None:
            is_flat = any(axis.is_feature for axis in collect_axes(score_dims))
            if is_flat or not math.prod(sizes) == max(sizes, default=0) > 1:
                return None
            if not self._can_sum(collect_axes(summed)):
                return None
            self.dtype = op.inputs[1 - side].dtype if self.dtype is None else self.dtype
        elif not get_feature_dims(op):
            return None
        other = [
            make_unknown_dim(n) if summed is None or n == 1 else make_feature_dim(n) for n in sizes
        ]
        batch, free = ([score_dims[i] for i in part] for part in parts[side][1:])
        return (*batch, *other, *free) if side else (*batch, *free, *other)

    def _can_sum(self, axes: frozenset[Axis]) -> bool:
        """The first sum or maximum determines which operand of the matmul holds the keys."""
        if self._prover or not axes:
            return True
        for side, free_axes in enumerate(self.term_builder.free_axes):
            if axes <= free_axes:
                keys, queries = self.term_builder.vectors[side], self.term_builder.vectors[1 - side]
                self.term_builder.free_axes[side] = axes  # Its other axes only repeat the queries.
                self._prover = Prover(self._forms, queries, keys, axes)
        return bool(self._prover)


def _is_rounding_cast(cast: OpInfo) -> bool:
    result = cast.outputs[0].dtype
    return is_rounding_dtype(result) and (result == cast.inputs[0].dtype or not is_widening(cast))


def _select_known_dim(dims: Sequence[Dim], size: int) -> Dim:
    return next((dim for dim in dims if dim and is_known(dim)), make_unknown_dim(size))
