"""The def-use index, and matching and splicing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from shardplan.frontends.signature import Function
from shardplan.frontends.tracing import trace_function
from shardplan.graph.def_use import DefUseIndex
from shardplan.graph.evaluation import run_block
from shardplan.graph.mutable_graph import MutableGraph
from shardplan.graph.patterns import match_producer, rewrite_nodes
from shardplan.graph.verifier import InvariantError, verify_graph
from shardplan.passes.traced_calls import emit_call

ROWS = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


def trace_graph(fn):
    function = Function(fn)
    return trace_function(function, function.split_call((ROWS,), {})[0]).graph


def multiply_by_rsqrt(x, y):
    return x * lax.rsqrt(y)


def fuse_rsqrt(graph):
    def rewrite_division(node, steps):
        if sqrt := match_producer(node.inputs[1], "sqrt"):
            operands = [node.inputs[0], *sqrt.inputs]
            return emit_call(steps, multiply_by_rsqrt, operands, node.source)

    return rewrite_nodes(graph, "div", rewrite_division)


def test_a_peephole_pass_replaces_chained_matches_and_those_in_loops():
    def normalize_rows(x):
        x = x / jnp.sqrt(x + 1) / jnp.sqrt(x + 2)
        return lax.map(lambda row: row / jnp.sqrt(row), x)

    graph = fuse_rsqrt(trace_graph(normalize_rows))
    verify_graph(graph)
    names = [node.op.name for node in graph.body.list_nodes()]
    assert names.count("rsqrt") == 3 and {"div", "sqrt"}.isdisjoint(names)
    np.testing.assert_allclose(run_block(graph.body, [ROWS])[0], normalize_rows(ROWS), rtol=1e-5)


def test_a_graph_without_a_match_is_returned_unchanged():
    graph = trace_graph(lambda x: x / jnp.exp(x))
    assert fuse_rsqrt(graph) is graph


def test_a_replacement_of_another_type_is_rejected():
    def rewrite_to_sum(node, steps):
        return emit_call(steps, jnp.sum, node.inputs, node.source)

    with pytest.raises(InvariantError, match="cannot replace"):
        rewrite_nodes(trace_graph(lambda x: jnp.exp(x)), "exp", rewrite_to_sum)


def test_users_are_found_through_checkpoint_barriers():
    loss = jax.checkpoint(lambda x: jnp.sin(x).sum())
    draft = MutableGraph(trace_graph(jax.value_and_grad(loss)))
    index = DefUseIndex(draft)
    sin, cos = index.users[draft.body.arguments[0]]
    assert (sin.op.name, cos.op.name) == ("sin", "cos")
    assert index.can_use(cos, sin) and not index.can_use(sin, cos)
    assert all(index.users[result] == [None] for result in draft.body.results)
