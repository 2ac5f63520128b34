"""Builds the ops that replace a matched attention."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from ...device_kernels.attention.blockwise import Gradient, Operand, get_accumulation_dtype
from ...device_kernels.attention.formulas import SCORES, Multiplier
from ...graph.ir import Node, Value
from ...graph.mutable_graph import create_node
from ...graph.patterns import Edit
from ...layouts import TensorType
from ...ops_info.families.nn.attention import (
    AttentionConfig,
    build_attention,
    build_attention_gradient,
)
from ...ops_info.host_copy import HostCopy
from . import bands
from .axes import Axis, Dim, Dims, LabeledValue, collect_axes, get_shape
from .formula_builder import FormulaBuilder
from .matching import AttentionMatch, Proven
from .proofs import Weights
from .rearrange import emit_positions, rearrange_value
from .term_builder import UnprovenError
from .terms import POSITION, Term


class AxisRoles(NamedTuple):
    """The dimensions of the attention ops' operands, each a tuple of score axes."""

    batch: Dims
    head: Dim
    group: Dim
    query: Dim
    key: Dim

    def get_query_dims(self, vector: Term) -> Dims:
        return *self.batch, self.query, self.head, self.group, _select_features(vector.axes)

    def get_key_dims(self, vector: Term) -> Dims:
        return *self.batch, self.key, self.head, _select_features(vector.axes)

    def get_side_dims(self, axes: frozenset[Axis]) -> Dims:
        dims = *self.batch, self.head, self.group, self.query, self.key
        return tuple([() if axes.isdisjoint(dim) else dim for dim in dims]) if axes else ()


def _select_features(axes: Iterable[Axis]) -> Dim:
    return tuple([axis for axis in axes if axis.is_feature])


def _assign_roles(attention_match: AttentionMatch) -> AxisRoles:
    prover, exits = attention_match.prover, attention_match.exits.values()
    key_axes = prover.keys.axes.union(
        *(x.result.values.axes for x in exits if x.result.values),
        *(
            collect_axes(x.dims)
            for x in exits
            if x.result.operand in (Operand.KEYS, Operand.VALUES)
        ),
    )
    # The queries' axis order is kept, which avoids a transpose.
    original_axes = [
        axis for dim in (*prover.queries.setting.dims, *attention_match.dims) for axis in dim
    ]
    order = [axis for axis in dict.fromkeys(original_axes) if not axis.is_feature]
    key = tuple([axis for dim in attention_match.dims for axis in dim if axis in prover.axes])
    query_axes = [axis for axis in order if axis not in key_axes]
    if not query_axes:
        raise UnprovenError("its queries share no keys or values")
    length = get_shape((key,))[0]
    query = max(query_axes, key=lambda axis: (axis.size == length, axis.size))
    shared = [axis for axis in order if axis in key_axes and axis not in key]
    has_heads = len(shared) > 1 or (shared and order.index(shared[0]) > order.index(query))
    head = (shared.pop(),) if has_heads else ()
    group = tuple([axis for axis in query_axes if axis != query])
    return AxisRoles(tuple([(axis,) for axis in shared]), head, group, (query,), key)


class _Forward(NamedTuple):
    weights: Weights
    values: Term
    anchor: Node
    outputs: list[Value]


class Replacement:
    def __init__(self, attention_match: AttentionMatch, has_cudnn: bool, tile_scores: int) -> None:
        self._match, self._roles = attention_match, _assign_roles(attention_match)
        self._target = has_cudnn, tile_scores
        self._source = attention_match.matmuls[0].source
        self._lengths: Any = get_shape((self._roles.query, self._roles.key))
        vectors = attention_match.prover.queries, attention_match.prover.keys
        original_dtype = (
            vectors[0].dtype if attention_match.dtype is None else attention_match.dtype
        )
        self._dtype = functools.reduce(
            jnp.promote_types, [x.dtype for x in vectors], original_dtype
        )
        self._forwards: list[_Forward] = []
        self.edit = Edit()

        outputs, gradients = defaultdict(dict), defaultdict(dict)
        for value, proven in attention_match.exits.items():
            if proven.result.operand is None:
                outputs[proven.node][value] = proven
            else:
                region = attention_match.index.get_region(proven.node)
                gradients[region, proven.result.weights, proven.result.cotangent][value] = proven
        for exits in outputs.values():
            self._replace_output(exits)
        for exits in gradients.values():
            self._emit_backward(exits)

    def _replace_output(self, exits: dict[Value, Proven]) -> None:
        result, _, anchor = next(iter(exits.values()))
        assert result.values
        forward = self._emit_forward(
            result.weights, result.values, anchor, _get_widest_dtype(exits)
        )
        self._register_result(
            LabeledValue(forward.outputs[0], self._roles.get_query_dims(result.values)), anchor
        )

    def _register_result(self, result: LabeledValue, anchor: Node) -> None:
        """Also replaces views of the exits, since the next attention may use them."""
        for value, proven in self._match.proven.items():
            if proven.node is anchor:
                # Each user rearranges the result itself, so that a scan stacks it only once.
                arguments = result, proven.dims, value.type.dtype, self._source
                self.edit.builders[value] = functools.partial(rearrange_value, *arguments)

    def _emit_forward(self, weights: Weights, values: Term, anchor: Node, dtype: Any) -> _Forward:
        method, writer = self._build_method(weights)
        inputs = self._emit_inputs(values, writer, anchor)
        op = build_attention(method, _get_types(inputs), jnp.promote_types(dtype, self._dtype))
        self.edit.before[anchor].append(create_node(op, inputs, self._source))
        self._forwards.append(
            _Forward(weights, values, anchor, self.edit.before[anchor][-1].outputs)
        )
        return self._forwards[-1]

    def _emit_backward(self, exits: dict[Value, Proven]) -> None:
        """Uses the latest forward op, which is the first unless the output is recomputed."""
        attention_match, roles = self._match, self._roles
        by_node: dict[Node, dict[Value, Proven]] = defaultdict(dict)
        for value, proven in exits.items():
            by_node[proven.node][value] = proven
        nodes = sorted(by_node, key=attention_match.index.get_position)
        results = [next(iter(by_node[node].values())).result for node in nodes]
        (anchor, *_), weights, cotangent = nodes, results[0].weights, results[0].cotangent
        assert cotangent
        forward = self._find_forward(
            weights, {x.values for x in results if x.values}, cotangent, anchor
        )
        method, writer = self._build_method(weights)
        gradients, output_dims = [], []
        for node, (operand, _, _, _, chain) in zip(nodes, results):
            assert operand
            multiplier, wide = (
                writer.build_multiplier(chain) if chain else Multiplier(),
                get_accumulation_dtype(self._dtype),
            )
            if chain:
                multiplier = bands.simplify_multiplier(
                    multiplier, method.scoring, self._lengths, wide
                )
            gradients.append(Gradient(operand, multiplier))
            result_axes = frozenset().union(*(collect_axes(x.dims) for x in by_node[node].values()))
            output_dims.append(self._get_gradient_dims(operand, result_axes, cotangent))
        inputs = [*self._emit_inputs(forward.values, writer, anchor), *forward.outputs[1:]]
        inputs.append(self._get_saved_output(forward, anchor))
        inputs.append(
            self._emit_input(cotangent, roles.get_query_dims(cotangent), self._dtype, anchor)
        )
        outputs = [
            TensorType(get_shape(dims), _get_widest_dtype(by_node[x]))
            for x, dims in zip(nodes, output_dims)
        ]
        op = build_attention_gradient(method, _get_types(inputs), tuple(gradients), tuple(outputs))
        self.edit.before[anchor].append(backward := create_node(op, inputs, self._source))
        for node, value, dims in zip(nodes, backward.outputs, output_dims):
            self._register_result(LabeledValue(value, dims), node)

    def _get_saved_output(self, forward: _Forward, anchor: Node) -> Value:
        """The forward output, or its copy back from the host if a checkpoint offloads it."""
        index, output = self._match.index, forward.outputs[0]

        def list_host_copies(value: Value) -> list[Value]:
            readers = index.users[value]
            return [x.outputs[0] for x in readers if x and isinstance(x.op, HostCopy)]

        for value, proven in self._match.exits.items():
            for restored in (
                y
                for x in list_host_copies(value)
                for y in list_host_copies(x)
                if proven.node is forward.anchor
            ):
                if restored.type.dtype == output.type.dtype and index.can_use(anchor, restored):
                    dims, nodes = (
                        self._roles.get_query_dims(forward.values),
                        self.edit.before[anchor],
                    )
                    return rearrange_value(
                        LabeledValue(restored, proven.dims),
                        dims,
                        restored.type.dtype,
                        self._source,
                        nodes,
                    )
        return output

    def _get_gradient_dims(
        self, operand: Operand, result_axes: frozenset[Axis], cotangent: Term
    ) -> Dims:
        roles, keys = self._roles, self._match.prover.keys
        if operand is Operand.SIDE:
            return roles.get_side_dims(result_axes) or ((),) * (len(roles.batch) + 4)
        if operand is Operand.QUERIES:
            return roles.get_query_dims(keys)
        return roles.get_key_dims(keys if operand is Operand.KEYS else cotangent)

    def _find_forward(
        self, weights: Weights, values: set[Term], cotangent: Term, anchor: Node
    ) -> _Forward:
        index = self._match.index
        candidates = [
            x
            for x in self._forwards
            if x.weights == weights and values <= {x.values} and index.can_use(anchor, x.anchor)
            if _select_features(x.values.axes) == _select_features(cotangent.axes)
        ]
        if candidates:
            return max(candidates, key=lambda x: index.get_position(x.anchor))
        if len(values) != 1:
            raise UnprovenError("its weights multiply several sets of values, or none")
        return self._emit_forward(weights, values.pop(), anchor, self._dtype)

    def _build_method(self, weights: Weights) -> tuple[AttentionConfig, FormulaBuilder]:
        roles, wide = self._roles, get_accumulation_dtype(self._dtype)
        writer = FormulaBuilder(self._match.term_builder.terms, roles.query, roles.key, wide)
        logits = writer.build_logits(weights)
        formulas = writer.build_formula(logits), writer.build_multiplier(weights.dropout)
        scoring = bands.analyze_scoring(
            *formulas, self._lengths, wide, _may_mask(logits, roles.key)
        )
        # For 16-bit operands, a precision only selects the accumulation type.
        precision = self._match.matmuls[0].op.params["precision"] if self._dtype == wide else None
        return AttentionConfig(scoring, *self._target, precision), writer

    def _emit_inputs(self, values: Term, writer: FormulaBuilder, anchor: Node) -> list[Value]:
        roles, prover = self._roles, self._match.prover
        return [
            self._emit_input(
                prover.queries, roles.get_query_dims(prover.queries), self._dtype, anchor
            ),
            *(
                self._emit_input(x, roles.get_key_dims(x), self._dtype, anchor)
                for x in (prover.keys, values)
            ),
            *(
                self._emit_input(x, roles.get_side_dims(x.axes), x.dtype, anchor)
                for x in writer.sides
            ),
        ]

    def _emit_input(self, term: Term, dims: Dims, dtype: Any, anchor: Node) -> Value:
        """Uses the latest copy available at `anchor`, so that recomputed inputs are not saved."""
        index, nodes = self._match.index, self.edit.before[anchor]
        if term.name == POSITION:
            labeled = emit_positions(term.setting, self._source, nodes)
            return rearrange_value(labeled, dims, dtype, self._source, nodes)
        copies = {
            index.get_position(x.value): x
            for x in self._match.term_builder.copies[term]
            if index.can_use(anchor, x.value)
        }
        if not copies or not collect_axes(copies[max(copies)].dims) <= collect_axes(dims):
            raise UnprovenError("some of its inputs are not available before its first result")
        return rearrange_value(copies[max(copies)], dims, dtype, self._source, nodes)


def _get_types(values: Sequence[Value]) -> tuple[TensorType, ...]:
    return tuple([x.type for x in values])


def _get_widest_dtype(values: Iterable[Value]) -> Any:
    return functools.reduce(jnp.promote_types, [x.type.dtype for x in values])


def _may_mask(logits: Term, keys: Dim) -> bool:
    if logits.depends_on_scores:
        return logits.name != SCORES and any(_may_mask(x, keys) for x in logits.operands)
    return not logits.axes.isdisjoint(keys)
