"""Callbacks and stateful RNG ops run once, and a failing callback stops every device."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_replicas_agree, assert_same, make_slow_cluster, sample_normal
from jax import lax
from jax.experimental import io_callback

import shardplan

X, W = sample_normal(16, 32), sample_normal(32, 32) / 6


@pytest.fixture(autouse=True)
def clear_runtime_tokens():
    """Otherwise JAX raises the last callback error again at the next `effects_barrier`."""
    yield
    jax._src.dispatch.runtime_tokens.clear()


def test_callbacks_fire_once():
    calls = []

    def double_input(x):
        calls.append("pure")
        return 2 * x

    def run_program(x, w):
        h = x @ w
        jax.debug.callback(lambda h: calls.append(h.shape), h)
        return jax.pure_callback(double_input, jax.ShapeDtypeStruct(h.shape, h.dtype), h) @ w

    step = shardplan.parallelize(run_program, cluster=make_slow_cluster(8))
    assert_same(jax.block_until_ready(step(X, W)), 2 * (X @ W) @ W)
    jax.effects_barrier()
    assert sorted(calls, key=str) == [(16, 32), "pure"]
    assert step.plan(X, W).collectives


def test_equal_stateful_rng_ops_differ_and_agree_across_devices():
    def run_program():
        return [lax.rng_uniform(0.0, 1.0, (7,)) for _ in range(2)]

    first, second = shardplan.parallelize(run_program, cluster=make_slow_cluster(8))()
    assert not np.array_equal(first, second) and first.min() >= 0 and first.max() < 1
    assert_replicas_agree(first)


def test_a_foreign_call_with_side_effects_is_neither_merged_nor_dropped():
    call = jax.ffi.ffi_call("log", jax.ShapeDtypeStruct((), "int32"), has_side_effect=True)
    plan = shardplan.plan(lambda x: (call(x), call(x), x)[2], X, cluster="h100:8")
    assert plan.fallbacks == {"ffi_call": 2}


def reject_negative(x):
    if (x < 0).any():
        raise ValueError("negative input")
    return x


CHECKS = {
    "error_if": lambda x: equinox.error_if(x, (x < 0).any(), "negative input"),
    "pure": lambda x: jax.pure_callback(reject_negative, jax.typeof(x), x),
    "io": lambda x: (io_callback(reject_negative, jax.typeof(x), x), x)[1],
    "debug": lambda x: (jax.debug.callback(reject_negative, x.min()), x)[1],
}


@pytest.mark.parametrize("name", CHECKS)
def test_a_failed_check_raises_and_the_function_still_works_after(name):
    def run_program(w, x):
        def run_step(w, _):
            checked = CHECKS[name](x + 0 * w[0, 0])
            return w - jax.grad(lambda w: jnp.tanh(checked @ w).var())(w), None

        return lax.scan(run_step, w, length=2)[0]

    step = shardplan.parallelize(run_program, cluster=make_slow_cluster(2, 4))
    assert step.plan(W, X).collectives
    for _ in range(3):
        with pytest.raises(Exception, match="negative input"):
            jax.block_until_ready(step(W, X))
    assert_same(step(W, abs(X)), jax.jit(run_program)(W, abs(X)))


def test_a_callback_that_returns_another_shape_raises():
    def run_program(x, w):
        return jax.pure_callback(lambda h: h[0], jax.typeof(x), x @ w) @ w

    with pytest.raises(Exception, match=r"returned \(float32\[32\]\), but was declared"):
        jax.block_until_ready(
            shardplan.parallelize(run_program, cluster=make_slow_cluster(8))(X, W)
        )


def test_a_function_with_callbacks_can_be_mapped_and_differentiated():
    def run_program(w, x):
        return jnp.tanh(CHECKS["debug"](abs(x @ w))).sum()

    step = shardplan.parallelize(run_program, cluster=make_slow_cluster(8))
    assert_same(jax.grad(step)(W, X), jax.grad(run_program)(W, X))
    xs = np.stack([X, 2 * X])
    assert_same(jax.vmap(step, (None, 0))(W, xs), jax.vmap(run_program, (None, 0))(W, xs))


def test_a_check_costs_neither_time_nor_memory():
    def plan_with_check(check):
        shapes = (jax.ShapeDtypeStruct((n, 4096), "float32") for n in (4096, 2**18))
        loss = jax.grad(lambda w, x: jnp.tanh(check(shardplan.shard(x, (8, 1))) @ w).var())
        return shardplan.plan(loss, *shapes, cluster="h100:8")

    checked, plain = plan_with_check(CHECKS["error_if"]), plan_with_check(lambda x: x)
    assert checked.step_seconds < 1.1 * plain.step_seconds
    assert checked.peak_bytes < 1.5 * plain.peak_bytes
