"""Recomputation in the backward pass: which ops are recomputed, and that results match."""

import jax
import jax.numpy as jnp
import pytest
from harness import assert_same, compute_work_fraction, make_slow_cluster, sample_normal
from jax import lax

import shardplan
from shardplan.executor.memory_limit import get_compiled_peak

LAYERS = 16
WEIGHTS, X = sample_normal(LAYERS, 32, 32) / 6, sample_normal(1024, 32)
CLUSTER = make_slow_cluster(2)
CLUSTER["device"]["memory_bandwidth"] = 1e9


def apply_layer(x, w):
    return jnp.tanh(jnp.sin(x @ w) @ w.T)


def make_unrolled_model(layer):
    def compute_loss(weights, x):
        for w in weights:
            x = layer(x, w)
        return x.var()  # It couples the rows, so microbatches cannot help.

    return jax.value_and_grad(compute_loss)


def make_scanned_model(layer):
    return jax.value_and_grad(
        lambda ws, x: lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0].var()
    )


def count_matmuls(plan):
    return sum(runs for kernel, runs in plan.schedule.iter_kernels() if kernel.node.op.is_matmul)


@pytest.mark.parametrize("model", [make_unrolled_model, make_scanned_model])
def test_less_memory_costs_more_matmuls_and_gives_the_same_results(model):
    fn = model(apply_layer)
    unlimited, counts = (
        shardplan.plan(make_unrolled_model(apply_layer), WEIGHTS, X, cluster=CLUSTER),
        [],
    )
    for fraction in 0.7, 0.4:
        step = shardplan.parallelize(fn, CLUSTER, unlimited.peak_bytes * fraction)
        plan = step.plan(WEIGHTS, X)
        assert (
            get_compiled_peak(step.lower(WEIGHTS, X).compile()) <= unlimited.peak_bytes * fraction
        )
        assert_same(step(WEIGHTS, X), jax.jit(fn)(WEIGHTS, X), 1e-4)
        assert (
            compute_work_fraction(plan) < 0.6
            and plan.recomputed_seconds > unlimited.recomputed_seconds
        )
        counts.append(count_matmuls(plan) - count_matmuls(unlimited))
    assert 0 < counts[0] < counts[1] <= 2 * LAYERS  # Some layers and not others.


@pytest.mark.parametrize("model", [make_unrolled_model, make_scanned_model])
def test_a_checkpoint_is_a_hint_unless_it_is_to_stay_as_written(model):
    def plan_and_count(apply_layer, **options):
        return count_matmuls(
            shardplan.plan(model(apply_layer), WEIGHTS, X, cluster=CLUSTER, **options)
        )

    plain = plan_and_count(apply_layer)
    assert (
        plan_and_count(jax.checkpoint(apply_layer))
        == plain
        == plan_and_count(apply_layer, recompute="as-written")
    )
    assert plan_and_count(jax.checkpoint(apply_layer), recompute="as-written") == plain + 2 * LAYERS


def test_a_scan_stacks_no_elementwise_intermediate_that_is_cheaper_to_recompute():
    def apply_gated_layer(x, w):
        return jax.nn.gelu(x @ w) * x

    auto, written = (
        shardplan.plan(
            make_scanned_model(apply_gated_layer),
            WEIGHTS,
            X,
            cluster=make_slow_cluster(2) | {"device": CLUSTER["device"] | {"flops": 2e9}},
            recompute=mode,
        )
        for mode in ("auto", "as-written")
    )
    assert count_matmuls(auto) == count_matmuls(written)
    assert auto.peak_bytes < written.peak_bytes / 2 and auto.step_seconds < written.step_seconds


def test_random_bits_repeat_and_effects_do_not():
    calls = []

    def apply_noisy_layer(x, w):
        jax.debug.callback(calls.append, x[0, 0])
        return apply_layer(x, w) * jax.random.bernoulli(jax.random.key(1), 0.9, x.shape)

    fn = make_unrolled_model(apply_noisy_layer)
    expected = jax.block_until_ready(jax.jit(fn)(WEIGHTS, X))
    limit = shardplan.plan(fn, WEIGHTS, X, cluster=CLUSTER).peak_bytes * 0.6
    step = shardplan.parallelize(fn, CLUSTER, limit)
    assert step.plan(WEIGHTS, X).recomputed_seconds > 0
    assert_same(step(WEIGHTS, X), expected, 1e-4)
    jax.effects_barrier()
    assert len(calls) == 2 * LAYERS


def test_a_rewritten_plan_is_restored_from_its_file(tmp_path):
    def run_step(weights, x):
        loss = lambda ws: lax.scan(lambda x, w: (apply_layer(x, w), None), x, ws)[0].mean()  # noqa: E731
        return weights - jax.grad(loss)(weights)

    plan = shardplan.plan(run_step, WEIGHTS, X, cluster=CLUSTER, memory_limit=7e5, microbatches=2)
    assert plan.graph.rewrites.unrolled and plan.recomputed_seconds > 0
    plan.save(tmp_path / "plan.json")
    saved = shardplan.load_plan(tmp_path / "plan.json")
    restored = shardplan.parallelize(run_step, plan=saved)
    for name in "step_seconds", "peak_bytes", "microbatches", "recomputed_seconds":
        assert (
            getattr(restored.plan(WEIGHTS, X), name) == getattr(plan, name) == getattr(saved, name)
        )
    assert_same(restored(WEIGHTS, X), jax.jit(run_step)(WEIGHTS, X), 1e-4)
