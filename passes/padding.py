"""Pads sizes that the device count does not divide. Arguments and results keep their shapes."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..graph.ir import ControlFlowKind, Graph, Node, Value
from ..graph.mutable_graph import ControlFlowOp, MutableGraph, Region, create_node
from ..layouts import TensorType
from ..layouts.dtypes import is_all_zero_bits
from ..ops_info import Cut, Factor, Fusion, OpInfo
from ..ops_info.families.movement.remapping import Remap, build_mask, build_resize
from ..ops_info.padded_shapes import Extent, PaddedShape, compute_padded_shape, to_padded_type
from ..ops_info.structural import Identity
from .ghost_cells import rewrite_as_shifts


def apply_padding(graph: Graph, sizes: Mapping[int, int]) -> Graph:
    """Returns a copy in which dimensions of size n have size `sizes[n]`, where the op allows it.

    Sizes with the same padded size are centred on the largest, like a grid's interior on the grid.
    """
    if not sizes:
        return graph
    padder, mutable_graph = _Padder(compute_extents(sizes)), MutableGraph(graph)
    rewrite_as_shifts(mutable_graph, padder.moves_along_padding)
    padder.pad_body(mutable_graph.body)
    return replace(mutable_graph.build_graph(), padding=dict(sizes))


def compute_extents(sizes: Mapping[int, int]) -> dict[int, Extent]:
    largest: dict[int, int] = defaultdict(int)
    for size, padded in sizes.items():
        largest[padded] = max(largest[padded], size)
    return {
        n: Extent(n, target, (largest[target] - n) // 2)
        for n, target in sizes.items()
        if n != target
    }


class _PaddedValue(NamedTuple):
    """The replacement for a value of the old graph. `ops` are those of its defining region."""

    value: Value
    shape: PaddedShape
    ops: list[Node | ControlFlowOp]
    holds_zeros: bool = False  # In all of its padding.


class _Padder:
    def __init__(self, extents: Mapping[int, Extent]) -> None:
        # A dimension of size 1 may broadcast to any size, so it is padded only at a pin.
        self._pinned_extents = extents
        self._extents = {size: extent for size, extent in extents.items() if size > 1}
        self._pad_op = functools.cache(lambda op: op.apply_padding(self._extents))
        self._resize, self._mask = (
            functools.cache(build_resize),
            functools.cache(self._build_mask_op),
        )
        self._values: dict[Value, _PaddedValue] = {}
        self._converted: dict[tuple[OpInfo, Value, int], _PaddedValue] = {}
        self._open_regions: list[
            list[Node | ControlFlowOp]
        ] = []  # The ops of each enclosing region.
        self._masked_at_producer: set[Value] = set()

    def moves_along_padding(self, op: OpInfo) -> bool:
        operands = zip((*op.inputs, *op.outputs), (*op.rule.inputs, *op.rule.outputs))
        return any(
            size in self._extents and isinstance(dim, Factor) and dim.cut is Cut.EXCHANGE
            for tensor, dims in operands
            for size, dim in zip(tensor.shape, dims)
        )

    def pad_body(self, body: Region) -> None:
        self._find_values_to_mask(body)
        plain = [
            [compute_padded_shape(x.type, {}) for x in side]
            for side in (body.arguments, body.results)
        ]
        self._pad_region(body, *plain)

    def _find_values_to_mask(self, body: Region) -> None:
        """Masking before a matmul costs a copy, whereas masking at the producer fuses."""
        for operation, _ in reversed(list(body.walk_ops())):
            if isinstance(operation, ControlFlowOp):
                continue
            op = self._pad_op(operation.op)
            if op.fusion is Fusion.ALONE and op.padded_shapes and _is_zero(op.neutral()):
                masked = (x for i, x in enumerate(operation.inputs) if op.list_masked_dims(i))
                self._masked_at_producer.update(masked)
            elif _is_view(operation) and operation.outputs[0] in self._masked_at_producer:
                self._masked_at_producer.update(operation.inputs)

    def _pad_region(
        self, region: Region, arguments: list[PaddedShape], results: list[PaddedShape]
    ) -> None:
        ops, region.ops = region.ops, []
        self._open_regions.append(region.ops)
        region.arguments = list(map(self._define_value, region.arguments, arguments))
        for operation in ops:
            if isinstance(operation, Node):
                self._pad_node(operation)
            else:
                self._pad_control_flow(operation)
        region.results = [
            self._convert_value(y, shape).value for y, shape in zip(region.results, results)
        ]
        self._open_regions.pop()

    def _define_value(self, old: Value, shape: PaddedShape) -> Value:
        self._values[old] = _PaddedValue(
            Value(to_padded_type(old.type, shape)), shape, self._open_regions[-1]
        )
        return self._values[old].value

    def _pad_control_flow(self, control_op: ControlFlowOp) -> None:
        def get_shapes(values: list[Value]) -> list[PaddedShape]:
            return [compute_padded_shape(x.type, self._extents) for x in values]

        inputs, outputs = get_shapes(control_op.inputs), get_shapes(control_op.outputs)
        if control_op.kind is ControlFlowKind.SCAN:  # The scanned dimension is not padded.
            for side in inputs, outputs:
                side[control_op.carry_count :] = [
                    (Extent.make_unpadded(x[0].size), *x[1:])
                    for x in side[control_op.carry_count :]
                ]
        control_op.inputs = [
            self._convert_value(x, shape).value for x, shape in zip(control_op.inputs, inputs)
        ]
        for region in control_op.regions:
            self._pad_region(region, get_shapes(region.arguments), get_shapes(region.results))
        control_op.outputs = list(map(self._define_value, control_op.outputs, outputs))
        self._open_regions[-1].append(control_op)

    def _pad_node(self, node: Node) -> None:
        op, count = self._pad_op(node.op), len(node.inputs)
        if node.pins and isinstance(op, Identity) and 1 in self._pinned_extents:
            op = node.op.apply_padding(self._pinned_extents)
        inputs = [
            self._convert_value(x, op.get_padded_shape(i), node.source)
            for i, x in enumerate(node.inputs)
        ]
        if isinstance(op, Remap) and op.is_identity:
            self._values[node.outputs[0]] = inputs[0]._replace(
                shape=op.get_padded_shape(-1), holds_zeros=False
            )
            return
        for i, operand in enumerate(inputs):
            if dims := op.list_masked_dims(i):
                inputs[i] = self._mask_padding(
                    node.inputs[i].type, operand, dims, op.neutral(), node.source
                )
        padded_node = create_node(op, [x.value for x in inputs], node.source, node.pins)
        self._open_regions[-1].append(padded_node)
        holds_zeros = _is_view(node) and inputs[0].holds_zeros
        for j, (old, new) in enumerate(zip(node.outputs, padded_node.outputs)):
            padded = _PaddedValue(
                new, op.get_padded_shape(count + j), self._open_regions[-1], holds_zeros
            )
            dims = [dim for dim, extent in enumerate(padded.shape) if extent.is_padded]
            if dims and old in self._masked_at_producer and op.fusion is not Fusion.VIEW:
                padded = self._mask_padding(old.type, padded, dims, 0, node.source)
            self._values[old] = padded

    def _convert_value(self, old: Value, shape: PaddedShape, source: object = "") -> _PaddedValue:
        padded = self._values.get(old) or _PaddedValue(
            old, compute_padded_shape(old.type, {}), self._open_regions[-1]
        )
        if padded.shape == shape:
            return padded
        source = source or (old.producer.node.source if old.producer else "padding")
        op = self._resize(old.type, padded.shape, shape)
        return self._apply_op(op, padded, source)._replace(shape=shape, holds_zeros=True)

    def _mask_padding(
        self,
        tensor: TensorType,
        padded: _PaddedValue,
        dims: list[int],
        fill: object,
        source: object,
    ) -> _PaddedValue:
        if padded.holds_zeros and _is_zero(fill):
            return padded
        bits = np.asarray(fill).astype(tensor.dtype).tobytes()
        op = self._mask(tensor, padded.shape, tuple(dims), bits)
        is_all = len(dims) == sum(extent.is_padded for extent in padded.shape)
        return self._apply_op(op, padded, source)._replace(holds_zeros=is_all and _is_zero(fill))

    @staticmethod
    def _build_mask_op(
        tensor: TensorType, shape: PaddedShape, dims: tuple[int, ...], bits: bytes
    ) -> OpInfo:
        return build_mask(tensor, shape, dims, np.frombuffer(bits, tensor.dtype)[0])

    def _apply_op(self, op: OpInfo, padded: _PaddedValue, source: object) -> _PaddedValue:
        """Applies `op` once per value, outside any loop that only uses the value."""
        is_open = any(ops is padded.ops for ops in self._open_regions)
        ops = padded.ops if is_open else self._open_regions[-1]
        if (key := (op, padded.value, id(ops))) not in self._converted:
            ops.append(node := create_node(op, [padded.value], source))
            self._converted[key] = padded._replace(value=node.outputs[0], ops=ops)
        return self._converted[key]


def _is_zero(fill: object) -> bool:
    return fill is not None and is_all_zero_bits(fill)


def _is_view(node: Node) -> bool:
    return node.op.fusion is Fusion.VIEW and node.op.only_moves and len(node.inputs) == 1
