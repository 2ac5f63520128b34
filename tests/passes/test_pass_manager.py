"""One list of passes serves the search, pipelines, joint plans and the replay of plan files."""

import logging

import jax
import jax.numpy as jnp
import pytest
from harness import assert_same, compute_work_fraction, make_slow_cluster, sample_normal

import shardplan
from shardplan.graph.patterns import rewrite_nodes
from shardplan.passes import manager
from shardplan.passes.base import Pass
from shardplan.passes.traced_calls import emit_call

ARGUMENTS = [sample_normal(16, 16, seed=i) / 4 for i in range(4)], sample_normal(64, 16)


def compute_loss(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return jnp.square(x).mean()


def compute_tanh(x):
    return 2 * jax.lax.logistic(2 * x) - 1


class TanhExpansion(Pass):
    def apply_decision(self, graph, decision):
        def expand_tanh(node, ops):
            return emit_call(ops, compute_tanh, node.inputs, node.source)

        return rewrite_nodes(graph, "tanh", expand_tanh)


@pytest.fixture
def tanh_expansion(monkeypatch):
    monkeypatch.setattr(manager, "PASSES", [TanhExpansion, *manager.PASSES])


def list_op_names(plan):
    return {kernel.node.op.name for kernel, _ in plan.schedule.iter_kernels()}


@pytest.mark.parametrize("options", [{"stages": 1}, {"stages": 2, "microbatches": 2}])
def test_listed_pass_runs_in_the_search_and_in_the_replay(tanh_expansion, options):
    fn = jax.grad(compute_loss)
    plan = shardplan.plan(fn, *ARGUMENTS, cluster=make_slow_cluster(4), **options)
    step = shardplan.parallelize(fn, plan=plan)
    for names in map(list_op_names, (plan, step.plan(*ARGUMENTS))):
        assert "logistic" in names and "tanh" not in names
    assert compute_work_fraction(plan) < 0.7
    assert_same(step(*ARGUMENTS), jax.jit(fn)(*ARGUMENTS), 1e-4)


def test_decisions_are_logged_and_graphs_are_dumped(tanh_expansion, caplog):
    with caplog.at_level(logging.DEBUG, "shardplan"):
        shardplan.plan(
            jax.grad(compute_loss), *ARGUMENTS, cluster=make_slow_cluster(4), microbatches=2
        )
    logged_names = {message.partition(":")[0] for message in caplog.messages}
    assert logged_names >= {pass_type.__name__ for pass_type in manager.PASSES}
    assert "Microbatching: 2" in caplog.messages
    assert any("Rematerialization" in x and "estimated to add" in x for x in caplog.messages)
    dump = next(x for x in caplog.messages if x.startswith("Graph after Microbatching"))
    assert "= scan(" in dump and "float32[32,16] = logistic(" in dump.replace(", ", ",")
