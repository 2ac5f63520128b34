"""A third-party primitive whose lowering is JAX code is planned as that code."""

import jax
import jax.numpy as jnp
import lineax
from harness import (
    assert_same,
    check_parallelized,
    compute_work_fraction,
    make_slow_cluster,
    sample_normal,
)
from jax.experimental import sparse
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir

import shardplan

X, W = sample_normal(16, 32), sample_normal(32, 32) / 6


def make_matmul_primitive():
    primitive = jax.extend.core.Primitive("product")
    primitive.def_abstract_eval(lambda x, w, scale: x)
    lowering = mlir.lower_fun(lambda x, w, scale: scale * x @ w, multiple_results=False)
    mlir.register_lowering(primitive, lowering)
    return primitive, lowering


def test_a_primitive_that_lowers_through_jax_code_is_split():
    primitive, _ = make_matmul_primitive()
    plan = check_parallelized(lambda x, w: primitive.bind(x, w, scale=2), X, W, max_fraction=0.2)
    assert not plan.fallbacks


def test_a_kernel_for_some_platform_is_not_replaced_by_the_generic_code():
    primitive, lowering = make_matmul_primitive()
    mlir.register_lowering(primitive, lowering, platform="cpu")
    plan = shardplan.plan(lambda x, w: primitive.bind(x, w, scale=2), X, W, cluster="cpu:8")
    assert plan.fallbacks == {"product": 1}


def test_custom_partitioning_is_inlined():
    matmul = custom_partitioning(lambda x, w: x @ w)
    matmul.def_partition(partition=None, sharding_rule="i j, j k -> i k")
    step = shardplan.parallelize(matmul, cluster=make_slow_cluster(8))
    assert compute_work_fraction(step.plan(X, W)) < 0.2
    assert_same(step(X, W), jnp.dot(X, W))


def test_sparse_matmuls_and_their_gradients():
    matrix = sparse.BCOO.fromdense(W * (W > 0.1))

    def compute_loss(data, x):
        return jnp.tanh(sparse.BCOO((data, matrix.indices), shape=W.shape) @ x).sum()

    assert not check_parallelized(
        jax.grad(compute_loss, (0, 1)), matrix.data, X.T, max_fraction=0.3
    ).fallbacks


def test_an_ensemble_of_lineax_solves():
    def solve_system(a, b):
        return lineax.linear_solve(lineax.MatrixLinearOperator(a + 9 * jnp.eye(4)), b).value

    args = sample_normal(64, 4, 4), sample_normal(64, 4)
    step = shardplan.parallelize(jax.vmap(solve_system), cluster=make_slow_cluster(8))
    assert compute_work_fraction(step.plan(*args)) < 0.3 and not step.plan(*args).fallbacks
    assert_same(step(*args), jax.jit(jax.vmap(solve_system))(*args))
