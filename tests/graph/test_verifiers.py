"""The verifiers reject malformed graphs and schedules, and wrappers cannot omit a member."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import make_slow_cluster, sample_normal
from jax import lax

import shardplan
from shardplan.frontends.signature import Function
from shardplan.frontends.tracing import trace_function
from shardplan.graph import ControlFlowNode, Value
from shardplan.graph.analysis.partial_sums import is_disjoint
from shardplan.graph.verifier import InvariantError, verify_graph
from shardplan.layouts import TensorType
from shardplan.ops_info import OpInfo
from shardplan.ops_info.wrapper import OpWrapper, list_delegated_members
from shardplan.schedule.verifier import verify_program


@pytest.fixture
def graph():
    def apply_layers(weights, x):
        return jnp.exp(lax.scan(lambda x, w: (jnp.tanh(x @ w), None), jnp.sin(x), weights)[0])

    function = Function(apply_layers)
    return trace_function(
        function, function.split_call((sample_normal(3, 8, 8), sample_normal(4, 8)), {})[0]
    ).graph


def get_scan(graph):
    return next(step for step in graph.body.ops if isinstance(step, ControlFlowNode))


def test_use_before_definition_is_rejected(graph):
    graph.body.ops.reverse()
    with pytest.raises(InvariantError, match="after its use"):
        verify_graph(graph)


def test_use_across_a_region_boundary_is_rejected(graph):
    get_scan(graph).blocks[0].ops[-1].inputs[0] = graph.body.arguments[1]
    with pytest.raises(InvariantError, match="in another region"):
        verify_graph(graph)


def test_operand_of_another_type_is_rejected(graph):
    graph.body.ops[-1].inputs[0] = graph.body.arguments[0]
    with pytest.raises(InvariantError, match="exp has operands"):
        verify_graph(graph)


def test_scan_of_another_length_is_rejected(graph):
    get_scan(graph).params = {**get_scan(graph).params, "length": 4}
    with pytest.raises(InvariantError, match="lengths"):
        verify_graph(graph)


def test_user_scan_does_not_count_as_the_microbatch_loop(graph):
    with pytest.raises(InvariantError, match="marked loops"):
        replace(graph, rewrites=graph.rewrites._replace(microbatches=3))


def test_overlapping_sum_that_is_declared_disjoint_is_rejected():
    def multiply_matrices(x, y):
        return shardplan.shard(x, (1, 4)) @ shardplan.shard(y, (4, 1))

    plan = shardplan.plan(
        multiply_matrices,
        sample_normal(4, 512),
        sample_normal(512, 4),
        cluster=make_slow_cluster(4),
    )
    (matmul,) = (kernel for kernel, _ in plan.schedule.iter_kernels() if kernel.node.op.is_matmul)
    assert matmul.outputs[0].layout.partial
    matmul.outputs[0].is_disjoint = True
    with pytest.raises(InvariantError, match="declared disjoint"):
        verify_program(plan.schedule.program)


def test_value_that_the_analysis_omits_is_not_disjoint():
    assert not is_disjoint(Value(TensorType((4,), np.dtype("float32"))), set())


def test_wrapper_delegates_every_member_that_it_does_not_override():
    class Recorder:
        def __getattr__(self, name):
            return (lambda: name) if callable(getattr(OpInfo, name)) else name

    class Wrapper(OpWrapper):
        wrapped_op = Recorder()

    wrapper, names = Wrapper([], [], jax.tree.leaves), list_delegated_members()
    assert {
        "can_return_partial_sums",
        "only_moves",
        "is_fallback",
        "structure",
        "neutral",
        "flops",
        "kernel",
    } <= set(names)
    members = [getattr(wrapper, name) for name in names]
    assert [member() if callable(member) else member for member in members] == names
