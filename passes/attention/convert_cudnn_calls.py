"""Converts `implementation="cudnn"` calls to the attention ops, which have sharding rules."""

from functools import partial
from typing import NamedTuple

from ...device_kernels.attention import cudnn
from ...graph.ir import Node
from ...graph.mutable_graph import create_node
from ...graph.patterns import Edit, OpList
from ...layouts import TensorType
from ...ops_info import OpInfo
from ...ops_info.families.nn.attention import (
    AttentionConfig,
    build_attention,
    build_attention_gradient,
    list_standard_gradients,
)
from ...ops_info.families.nn.attention_cudnn import CudnnAttention, CudnnAttentionGradient
from .axes import Axis, Dims, LabeledValue, get_shape, make_feature_dim
from .rearrange import rearrange_value


class _OperandDims(NamedTuple):
    """An operand's dimensions in the cuDNN primitive, and in the attention op."""

    cudnn_dims: Dims
    op_dims: Dims


def convert_cudnn_call(node: Node, tile_scores: int) -> Edit | None:
    """Returns None unless the attention op would run the same kernel as `node`."""
    old = node.op
    if not isinstance(old, CudnnAttention) or node.pins or not (scoring := old.scoring):
        return None
    rows, columns, log_sum = _get_operand_dims(old)
    dtype, is_backward = old.inputs[0].dtype, isinstance(old, CudnnAttentionGradient)
    queries, keys = (TensorType(get_shape(x.op_dims), dtype) for x in (rows, columns))
    if old.inputs[1] != old.inputs[2] or cudnn.check_support(scoring, queries, keys):
        return None
    operands = [*zip(node.inputs, (rows, columns, columns))]
    operands += zip(node.inputs[-3:], (log_sum, rows, rows)) if is_backward else ()
    nodes: OpList = []
    inputs = [
        rearrange_value(
            LabeledValue(x, dims.cudnn_dims), dims.op_dims, x.type.dtype, node.source, nodes
        )
        for x, dims in operands
    ]
    method, types = AttentionConfig(scoring, True, tile_scores), tuple([x.type for x in inputs])
    op: OpInfo = build_attention(method, types, dtype)
    if is_backward:
        gradients = list_standard_gradients(scoring, dtype)
        op = build_attention_gradient(method, types, gradients, (queries, keys, keys))
    nodes.append(create_node(op, inputs, node.source))
    edit = Edit(before={node: nodes})
    result_dims = (rows, columns, columns) if is_backward else (rows, log_sum)
    for x, y, dims in zip(node.outputs, nodes[-1].outputs, result_dims):
        result = LabeledValue(y, dims.op_dims)
        edit.builders[x] = partial(
            rearrange_value, result, dims.cudnn_dims, x.type.dtype, node.source
        )
    return edit


def _get_operand_dims(op: CudnnAttention) -> tuple[_OperandDims, _OperandDims, _OperandDims]:
    heads, kv_heads = (x.shape[1 if op.heads_first else 2] for x in op.inputs[:2])
    sizes = op.inputs[0].shape[0], kv_heads, heads // kv_heads, *op.lengths
    batch, head, group, query, key = ((Axis((i,), n),) * (n > 1) for i, n in enumerate(sizes))
    width = make_feature_dim(op.inputs[0].shape[-1])
    order = -1 if op.heads_first else 1
    return (
        _OperandDims(
            (batch, *(query, head + group)[::order], width), (batch, query, head, group, width)
        ),
        _OperandDims((batch, *(key, head)[::order], width), (batch, key, head, width)),
        _OperandDims((batch, head + group, query), (batch, head, group, query)),
    )
