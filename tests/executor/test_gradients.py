"""Derivatives of planned forward functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, compute_work_fraction, make_slow_cluster, sample_normal

import shardplan
from shardplan.executor.autodiff import gradients
from shardplan.executor.sharded import ShardedFunction

W, X = sample_normal(16, 16) / 4, sample_normal(8, 16)


def parallelize_and_check(fn, *args):
    step = shardplan.parallelize(fn, cluster=make_slow_cluster(4))
    assert compute_work_fraction(step.plan(*args)) <= 0.5
    return step


def compute_smooth_loss(w, x):
    return jnp.tanh(x @ w).sum()


def compute_relu_loss(w, x):
    """At 0, relu's custom JVP is 0, whereas the derivative of the underlying `max` is 0.5."""
    return (jax.nn.relu(x @ w) + jax.nn.relu(x - jax.lax.stop_gradient(x))).sum()


@jax.custom_vjp
def reverse_gradient(x):
    return x


reverse_gradient.defvjp(lambda x: (x, None), lambda _, seed: (-3 * seed,))


def compute_reversed_loss(w, x):
    return jnp.tanh(reverse_gradient(x @ w)).sum()


def compute_stop_gradient_loss(w, x):
    return (jax.lax.stop_gradient(x @ w) * jnp.sin(x @ w)).sum()


def compute_scan_loss(w, x):
    return jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=3)[0].sum()


def reduce_sharded_axis(w, x):
    h = shardplan.shard(x @ w, (1, 4))
    return (h.max(1) * jax.lax.top_k(h, 2)[0][:, 1]).sum() + jnp.sin(h.cumsum(1)).sum()


@pytest.mark.parametrize(
    "fn",
    [
        compute_smooth_loss,
        compute_relu_loss,
        compute_reversed_loss,
        compute_stop_gradient_loss,
        compute_scan_loss,
        reduce_sharded_axis,
    ],
)
def test_grad_matches_one_device(fn):
    expected = jax.jit(jax.value_and_grad(fn, (0, 1)))(W, X)
    assert_same(jax.value_and_grad(parallelize_and_check(fn, W, X), (0, 1))(W, X), expected)


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.relu])
def test_integers_and_aux_outputs_under_jit(activation):
    def compute_loss(params, ids):
        h = activation(params["table"][ids] @ params["w"])
        # The derivative of sqrt at 0 is infinite, so even a zero cotangent would give NaN.
        return jnp.square(h).mean(), {"best": h.argmax(1), "root": jnp.sqrt(h - h)}

    args = {"table": sample_normal(32, 16), "w": W}, np.arange(16) * 5 % 32
    actual, expected = (
        jax.jit(jax.value_and_grad(fn, has_aux=True))(*args)
        for fn in (parallelize_and_check(compute_loss, *args), compute_loss)
    )
    assert np.isfinite(expected[1]["w"]).all()
    assert_same(actual, expected)


@pytest.mark.parametrize("fn", [compute_smooth_loss, compute_relu_loss])
def test_forward_runs_once_and_backward_is_split(fn):
    def list_matmul_types(fn):
        text = jax.jit(jax.value_and_grad(fn)).lower(W, X).as_text()
        return [line.split(" : ")[-1] for line in text.splitlines() if "dot_general" in line]

    planned, reference = list_matmul_types(parallelize_and_check(fn, W, X)), list_matmul_types(fn)
    assert len(planned) == len(reference) == 2
    assert not set(planned) & set(reference)


@pytest.mark.parametrize("fn", [compute_smooth_loss, compute_relu_loss])
def test_jvp_vmap_and_second_derivatives(fn):
    def apply_transforms(fn):
        batch = jnp.stack([X, X + 1])
        return (
            jax.jvp(fn, (W, X), (W, X)),
            jax.grad(lambda w: jax.vmap(fn, (None, 0))(w, batch).sum())(W),
            jax.jvp(lambda w: jax.grad(fn)(w, X), (W,), (W,)),
        )

    step = parallelize_and_check(fn, W, X)
    assert_same(jax.jit(lambda: apply_transforms(step))(), jax.jit(lambda: apply_transforms(fn))())


def test_transposes_jacobians_and_a_named_mapped_axis():
    def apply_transforms(jit):
        centred = jit(lambda x: x - jax.lax.pmean(x, "copies"))
        return (
            jax.linear_transpose(jit(lambda x: x @ W), X)(X),
            jax.jacfwd(jit(jnp.sin))(X[0]),
            jax.jacrev(jit(jnp.sin))(X[0]),
            jax.vmap(centred, axis_name="copies")(X),
            jax.jit(lambda n: jit(lambda x: x * n)(X))(3),
        )

    assert_same(
        apply_transforms(shardplan.parallelize(cluster=make_slow_cluster(4))),
        apply_transforms(jax.jit),
    )


def test_jvp_through_a_custom_vjp_is_refused():
    with pytest.raises(shardplan.ShardplanError, match="cannot pass through a custom_vjp"):
        jax.jvp(parallelize_and_check(compute_reversed_loss, W, X), (W, X), (W, X))


def test_gradient_is_too_large_without_the_loss_divisor(monkeypatch):
    sharded = ShardedFunction(parallelize_and_check(compute_smooth_loss, W, X).plan(W, X))

    def compute_gradient():
        return jax.jit(lambda *args: sharded.compute_sum_gradients(args, 0, [0]))(W, X)[1][0]

    expected = jax.grad(compute_smooth_loss)(W, X)
    assert_same(compute_gradient(), expected)
    monkeypatch.setattr(gradients, "get_loss_divisor", lambda layout, matrix: 1)
    assert_same(compute_gradient(), 4 * expected)  # All four devices hold the loss.
