"""Dropless MoE layers: pattern matching, and exactness under any routing and sharding."""

import functools
import random

import expert_spellings as spellings
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expert_spellings import (
    BY_POSITION,
    HIDDEN,
    MATCHED,
    UNMATCHED,
    WIDTH,
    apply_moe,
    make_weights,
    skew_routing,
)
from harness import (
    ALL_STRATEGIES,
    assert_same,
    compute_work_fraction,
    make_random_plan,
    make_slow_cluster,
    sample_cases,
    sample_normal,
)
from jax import lax

import shardplan
from shardplan.cluster import load_cluster
from shardplan.executor.sharded import ShardedFunction
from shardplan.frontends.signature import Function
from shardplan.frontends.tracing import trace_function
from shardplan.graph.evaluation import run_block
from shardplan.ops_info.families.math.ragged import RaggedDot
from shardplan.ops_info.families.nn.experts import RoutedExperts
from shardplan.passes.manager import fuse_ops
from shardplan.report.plan_summary import summarize_plan

CLUSTER = make_slow_cluster(2, 4)
X = sample_normal(128, WIDTH)


def make_gradient_fn(layer):
    return jax.value_and_grad(lambda params, x: jnp.sin(layer(params, x)).sum(), (0, 1))


def shard_by_expert(layer):
    def apply_pinned(params, x):
        sharded = {k: shardplan.shard(params[k], (8, 1, 1)) for k in ("gate", "up", "down")}
        return layer({**params, **sharded}, x)

    return apply_pinned


def scan_layers(layer, policy=None):
    def apply_layers(params, x):
        body = jax.checkpoint(layer, policy=policy) if policy else layer
        return lax.scan(lambda x, layer_params: (x + body(layer_params, x), None), x, params)[0]

    return apply_layers


def make_stacked_weights():
    return jax.tree.map(lambda *xs: np.stack(xs), make_weights(1), make_weights(2))


def trace_and_fuse(fn, *args):
    function = Function(fn)
    return fuse_ops(
        trace_function(function, function.split_call(args, {})[0]).graph, load_cluster(CLUSTER)
    )


def find_ops(graph, kind):
    return [x.op.original for x in graph.body.list_nodes() if isinstance(x.op.original, kind)]


def check_rewritten(fn, *args):
    graph = trace_and_fuse(fn, *args)
    actual = jax.jit(functools.partial(run_block, graph.body))(jax.tree.leaves(args))
    assert_same(actual, jax.tree.leaves(jax.jit(fn)(*args)), 2e-4)
    return graph


@pytest.mark.parametrize("layer", MATCHED)
def test_a_spelling_becomes_one_forward_and_one_backward_op(layer):
    graph = check_rewritten(make_gradient_fn(layer), make_weights(), X)
    assert not find_ops(graph, RaggedDot)
    routed_ops = find_ops(graph, RoutedExperts)
    assert len(routed_ops) == 2 + (
        layer is spellings.apply_moe_twice
    )  # Its two gradients are one op.
    assert routed_ops[-1].body.restored
    for op in routed_ops:  # No hidden units are sent, and only one row of size WIDTH per direction.
        rows = [
            op.body.types[i].size for i in (*op.body.find_dependencies(True).rows, *op.body.results)
        ]
        assert HIDDEN not in rows or layer is spellings.gate_hidden_units
        assert rows.count(WIDTH) <= 2 or layer is spellings.apply_moe_twice


@pytest.mark.parametrize("name", BY_POSITION)
def test_groups_that_are_not_the_keys_counts_are_routed_as_written(name):
    graph = check_rewritten(make_gradient_fn(BY_POSITION[name]), make_weights(), X)
    assert find_ops(graph, RoutedExperts) and not find_ops(graph, RaggedDot)


@pytest.mark.parametrize("name", UNMATCHED)
def test_what_is_not_an_moe_stays_as_written(name):
    graph = trace_and_fuse(UNMATCHED[name], make_weights(), X)
    assert not find_ops(graph, RoutedExperts)
    assert all(op.params["unrouted"] for op in find_ops(graph, RaggedDot))


def test_an_unmatched_moe_is_still_correct_and_split():
    fn, args = make_gradient_fn(UNMATCHED["other groups"]), (make_weights(), X)
    step = shardplan.parallelize(fn, CLUSTER)
    assert_same(step(*args), jax.jit(fn)(*args))
    assert compute_work_fraction(step.plan(*args)) < 0.3


@pytest.mark.parametrize("layer", sample_cases(MATCHED[:6], 2))
def test_all_to_all_dispatch_drops_no_row(layer, monkeypatch):
    def force_all_to_all(op, matrix, *_, **__):  # So few tokens would be gathered instead.
        return [op.derive_strategy(matrix, (matrix.axes, matrix.axes, ()))]

    monkeypatch.setattr(RoutedExperts, "list_strategies", force_all_to_all)
    fn = make_gradient_fn(shard_by_expert(layer))
    step, reference = shardplan.parallelize(fn, CLUSTER), jax.jit(make_gradient_fn(layer))
    for args in (make_weights(), X), skew_routing(make_weights(), X):
        assert_same(step(*args), reference(*args))
    plan = step.plan(*args)
    assert compute_work_fraction(plan) < 0.2
    assert "all-to-all" in {c.kind for c in plan.collectives}
    assert all(
        row["per_device"] == 1 and row["all_to_all"] for row in summarize_plan(plan)["experts"]
    )


def test_both_passes_get_one_split_so_that_what_is_saved_is_used():
    plan = shardplan.plan(
        make_gradient_fn(shard_by_expert(apply_moe)), make_weights(), X, cluster=CLUSTER
    )
    summary = summarize_plan(plan)
    assert len(summary["experts"]) == 1
    assert sum(summary["bottleneck"]["seconds"].values()) == pytest.approx(plan.step_seconds)


@pytest.mark.parametrize("seed", range(40 if ALL_STRATEGIES else 3))
def test_any_strategies_are_right_even_if_the_two_passes_disagree(seed):
    rng = random.Random(seed)
    fn, args = make_gradient_fn(MATCHED[seed % len(MATCHED)]), (make_weights(), X)
    rewrite = lambda graph, _: fuse_ops(graph, load_cluster(CLUSTER))  # noqa: E731
    plan = make_random_plan(rng, fn, args, (2, 4), {}, rewrite)
    run, reference = jax.jit(ShardedFunction(plan)), jax.jit(fn)
    for inputs in args, skew_routing(*args):
        assert_same(run(*inputs), reference(*inputs), 1e-4)


_POLICIES = jax.checkpoint_policies
SAVED = {
    "all": None,
    "nothing": _POLICIES.nothing_saveable,
    "one product": _POLICIES.save_only_these_names("gate"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_in_a_scan_under_a_checkpoint(saved):
    graph = check_rewritten(
        make_gradient_fn(scan_layers(apply_moe, SAVED[saved])), make_stacked_weights(), X
    )
    assert not find_ops(graph, RaggedDot) and len(find_ops(graph, RoutedExperts)) == 2


@pytest.mark.parametrize("is_scanned", [False, True])
def test_microbatches_are_exact(is_scanned):
    layer, params = (
        (scan_layers(apply_moe), make_stacked_weights())
        if is_scanned
        else (shard_by_expert(apply_moe), make_weights())
    )

    def run_train_step(params, x):
        grads = jax.grad(lambda params: jnp.sin(layer(params, x)).mean())(params)
        return jax.tree.map(lambda p, g: p - 10 * g, params, grads)

    step, x = (
        shardplan.parallelize(run_train_step, CLUSTER, microbatches=2),
        sample_normal(256, WIDTH),
    )
    assert_same(step(params, x), jax.jit(run_train_step)(params, x))
    plan = step.plan(params, x)
    assert plan.microbatches == 2 and compute_work_fraction(plan) < 0.3
    assert find_ops(plan.graph, RoutedExperts)
