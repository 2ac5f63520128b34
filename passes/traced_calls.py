"""Lets a pass write its ops as a small JAX function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..frontends.jaxprs import JaxprReader
from ..graph.builder import BlockBuilder
from ..graph.ir import Node, Value
from ..graph.mutable_graph import ControlFlowOp, copy_ops
from ..layouts import TensorType


def emit_call(
    ops: list[Node | ControlFlowOp],
    fn: Callable[..., Any],
    inputs: Sequence[Value],
    source: object,
    *static: Any,
) -> Value:
    """Appends the nodes of `fn(*inputs, *static)` to `ops`, and returns its single result."""
    arguments, nodes, result = _trace_function(fn, tuple(x.type for x in inputs), static)
    copies = dict(zip(arguments, inputs))
    for node in copy_ops(nodes, copies):
        node.source = source
        ops.append(node)
    return copies.get(result, result)


@functools.lru_cache(maxsize=4096)
def _trace_function(
    fn: Callable[..., Any], types: tuple[TensorType, ...], static: tuple[Any, ...]
) -> tuple[list[Value], list[Any], Value]:
    jaxpr = jax.make_jaxpr(lambda *xs: fn(*xs, *static))(*(jax.ShapeDtypeStruct(*x) for x in types))
    arguments, block = [Value(tensor) for tensor in types], BlockBuilder()
    result = block.materialize_value(*JaxprReader().read_jaxpr(jaxpr, arguments, block, None))
    return arguments, block.ops, result
