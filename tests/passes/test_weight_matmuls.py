"""Matching and replacing the matmuls by weights."""

import jax
import jax.numpy as jnp
from harness import assert_same, sample_normal

from shardplan.passes.precision.replace_matmuls import (
    ReplacedWeight,
    replace_weight_matmuls,
    trace_weight_uses,
)
from shardplan.passes.precision.weight_matmuls import select_linear_weights


@jax.custom_vjp
def multiply_with_tripled_gradient(x, w):
    return x @ w


multiply_with_tripled_gradient.defvjp(lambda x, w: (x @ w, w), lambda w, g: (3 * g @ w.T, None))


def compute_loss(weights, x):
    stacked, transposed, in_custom_call, also_added, output = weights
    x, _ = jax.lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, stacked)
    x = multiply_with_tripled_gradient(x @ transposed.T, in_custom_call)
    return ((x @ also_added + also_added.sum()) @ output).sum()


WEIGHTS, X = (
    [sample_normal(3, 4, 4), *(sample_normal(4, 4, seed=i) for i in range(4))],
    sample_normal(2, 4),
)


def test_only_weights_that_can_be_replaced_are_selected():
    selected = select_linear_weights(trace_weight_uses(compute_loss, WEIGHTS, X))
    actual = {i: (use.contracting_dim, use.flops) for i, use in selected.items()}
    assert actual == {0: (-2, 3 * 64), 1: (-1, 64)}


def test_replacement_keeps_custom_derivative_rules_and_checkpoints():
    def double_matmul(matmul, x, weight, run_original):
        return 2 * run_original(weight.array)

    replaced = replace_weight_matmuls(compute_loss, WEIGHTS, double_matmul)
    leaves = [*(ReplacedWeight(w / 2, {}) for w in WEIGHTS[:2]), *WEIGHTS[2:]]
    assert_same(jax.grad(replaced, 1)(leaves, X), jax.grad(compute_loss, 1)(WEIGHTS, X))
    (scan, *_) = jax.make_jaxpr(replaced)(leaves, X).eqns
    assert [equation.primitive.name for equation in scan.params["jaxpr"].eqns] == ["remat2"]
