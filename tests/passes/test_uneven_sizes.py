"""Sizes that the device count does not divide are padded if that is faster, with equal results."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_same,
    assert_same_bits,
    check_parallelized,
    make_random_plan,
    sample_bits,
    sample_cases,
    sample_normal,
)
from jax import lax
from random_programs import compute_laplacian

import shardplan
from shardplan.executor.sharded import ShardedFunction
from shardplan.frontends.signature import Function
from shardplan.frontends.tracing import trace_function
from shardplan.passes.uneven_sizes import list_padding_candidates


def make_shape(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def make_padded_step(mode, width=1):
    inner = slice(width - 1, 1 - width or None)
    return lambda u: u + 0.1 * compute_laplacian(jnp.pad(u, width, mode)[inner, inner])


def step_with_ghost_rows(u):
    u = u.at[0].set(u[-2]).at[-1].set(u[1])
    return u.at[1:-1, 1:-1].add(0.1 * compute_laplacian(u))


def concatenate_ghost_cells(u):
    p = jnp.concatenate([u[-1:], u, u[:1]])
    return u + 0.1 * (p[2:] - 2 * u + p[:-2])


def step_in_flux_form(u):
    return u.at[1:-1].add(0.1 * jnp.diff(jnp.diff(u, axis=0) ** 3, axis=0))


# Name: (step, the maximum number of collectives per step when the rows are sharded).
STENCILS = {
    "interior": (lambda u: u.at[1:-1, 1:-1].set(u[1:-1, 1:-1] + 0.1 * compute_laplacian(u)), 2),
    "slice update": (lambda u: lax.dynamic_update_slice(u, compute_laplacian(u) / 9, (1, 1)), 2),
    "padded back": (lambda u: u + 0.1 * jnp.pad(compute_laplacian(u), 1), 2),
    "zeros": (make_padded_step("constant"), 2),
    "wrap": (make_padded_step("wrap"), 2),
    "edge": (make_padded_step("edge", 2), 2),
    "reflect": (make_padded_step("reflect", 2), 2),
    "symmetric": (make_padded_step("symmetric"), 2),
    "ghost rows": (step_with_ghost_rows, 2),
    "concatenated": (concatenate_ghost_cells, 2),
    "flux": (step_in_flux_form, 2),
    "gradient": (lambda u: u + 0.1 * sum(jnp.gradient(u)), 6),
    "convolution": (
        lambda u: u.at[1:-1, 1:-1].set(jax.scipy.signal.convolve(u, np.eye(3) / 3, "valid")),
        2,
    ),
}


def repeat_step(step, iteration_count):
    return lambda u: lax.fori_loop(0, iteration_count, lambda _, u: step(u), u)


@pytest.mark.parametrize("name", STENCILS)
def test_stencil_sends_only_halos(name):
    step, rounds = STENCILS[name]
    for devices, size in sample_cases([(8, 32768), (8, 32770), (64, 32768)], 1, seed=name):
        plan = shardplan.plan(
            repeat_step(step, 1000), make_shape(size, size), cluster=f"h100:{devices}"
        )
        each_step = [c for c in plan.collectives if c.runs > 1]
        assert len(each_step) <= rounds
        assert all(c.nbytes < 3 * 4 * size for c in each_step)
        loop_kernels = (k for k, runs in plan.schedule.iter_kernels() if runs > 1)
        assert max(k.outputs[0].nbytes for k in loop_kernels) < 1.01 * 4 * size**2 / devices


@pytest.mark.parametrize("name", sample_cases(STENCILS, 2))
def test_stencil_and_its_gradient_match_one_device(name):
    steps = repeat_step(STENCILS[name][0], 3)
    fn = jax.value_and_grad(lambda u: jnp.sin(steps(u)).sum())
    check_parallelized(fn, sample_normal(66, 62) / 2, sizes=(8,), max_fraction=0.4, tolerance=1e-4)


def test_one_field_of_several_is_updated_in_place():
    def run_step(q):
        return q.at[1, 1:-1, 1:-1].add(compute_laplacian(q[0]))

    plan = check_parallelized(
        repeat_step(run_step, 2), sample_normal(3, 64, 64), sizes=(8,), max_fraction=0.2
    )
    assert all(c.kind == "permute" for c in plan.collectives if c.runs > 1)


def run_training_step(weights, x):
    def compute_loss(weights):
        h = jnp.tanh(x.reshape(-1, x.shape[-1]) @ weights[0]).reshape(x.shape)
        h = h * jax.random.bernoulli(jax.random.key(0), 0.9, h.shape)
        heads = h.reshape(*x.shape[:2], 1, -1)
        h = jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(x.shape)
        return jnp.log(jnp.square((h - h.mean((0, 1))) @ weights[1]).sum((1, 2))).mean()

    return jax.value_and_grad(compute_loss)(weights)


def test_odd_batch_is_no_slower_than_the_next_even_one():
    def estimate_seconds(batch):
        args = [make_shape(129, 129)] * 2, make_shape(batch, 8191, 129)
        return shardplan.plan(run_training_step, *args, cluster="h100:8").step_seconds

    assert estimate_seconds(19) < 1.02 * estimate_seconds(24)


def test_odd_batch_matches_one_device():
    plan = check_parallelized(
        run_training_step, [sample_normal(3, 3)] * 2, sample_normal(7, 129, 3), sizes=(8,)
    )
    assert plan.graph.padding[7] == 8


def list_candidates(fn, *args, devices=8):
    function = Function(fn)
    return list_padding_candidates(
        trace_function(function, function.split_call(args, {})[0]).graph, devices
    )


def test_few_paddings_are_tried():
    assert list_candidates(jnp.matmul, make_shape(24, 12), make_shape(12, 64)) == [{}]
    assert list_candidates(jnp.matmul, make_shape(19, 4), make_shape(4, 64)) == [{}, {19: 24}]
    assert list_candidates(jnp.tanh, make_shape(19, 64), devices=64) == [{}, {19: 32}, {19: 24}]
    assert list_candidates(compute_laplacian, make_shape(256, 256)) == [{}, {254: 256, 256: 256}]


X = sample_bits(13, 13, dtype="float8_e4m3fn")
EDGES = np.array([[0], [9], [10], [11], [12], [13], [200]], np.uint8)
WINDOWS = lax.ScatterDimensionNumbers((1, 2), (), (0,))
FINITE = np.where(np.isnan(X), X.dtype.type(-448), X)
PADDED_CASES = {
    "no infinity": (lambda x: (x.argmax(0), x.argmin(1), x.max(0), x.min(1)), FINITE),
    "all lowest": (lambda x: x.argmax(0), np.full((13, 13), -448, X.dtype)),
    "no zero": (lambda x: x[EDGES[:, 0]], sample_bits(13, 13, dtype="float8_e8m0fnu")),
    "overhanging windows": (
        lambda x: lax.scatter_add(x, EDGES, np.ones((7, 3, 13), "i1"), WINDOWS),
        sample_bits(13, 13, dtype="int8"),
    ),
    "updates in the padding": (
        lambda x: x.at[x[0] % 5].mul(x),
        sample_bits(13, 13, dtype="uint32"),
    ),
    "bits": (
        lambda x: (lax.reduce_and(x, (0,)), lax.reduce_xor(x, (1,))),
        sample_bits(13, 13, dtype="uint8"),
    ),
    "draws": (lambda key: jax.random.bits(key, (13, 13)), jax.random.key(0)),
    "keys": (lambda key: jax.random.split(key, 13)[::-1], jax.random.key(0)),
}


@pytest.mark.parametrize("name", PADDED_CASES)
def test_padding_does_not_change_results(name):
    fn, x = PADDED_CASES[name]
    for seed in sample_cases(range(8), 1):
        plan = make_random_plan(random.Random(seed), fn, [x], (2, 2), {13: 20, 17: 20})
        assert any(kernel.node.op.padded_shapes for kernel, _ in plan.schedule.iter_kernels())
        assert_same_bits(jax.jit(ShardedFunction(plan))(x), jax.jit(fn)(x))


def test_padded_batch_of_factorizations():
    def run_program(a):
        return jnp.linalg.eigvalsh(jnp.log(a)), jnp.linalg.solve(a, a[..., :1] + 1)

    a = np.exp(sample_normal(13, 3, 3)) + 9 * np.eye(3, dtype="float32")
    plan = make_random_plan(random.Random(0), run_program, [a], (4,), {13: 16})
    assert_same(jax.jit(ShardedFunction(plan))(a), run_program(a), 1e-4)


def test_pin_on_a_dimension_of_size_one():
    def run_program(x):
        return (shardplan.shard(x, (8, None, None)) * sample_normal(5, 1))[0]

    assert check_parallelized(
        run_program, sample_normal(1, 1, 16), max_fraction=1
    ).graph.padding == {1: 8}
