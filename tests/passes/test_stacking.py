"""Equal, independent subgraphs are stacked and run on different devices, if that is faster."""

import jax
import jax.numpy as jnp
import optax
import pytest
from harness import (
    ALL_STRATEGIES,
    assert_same,
    compute_work_fraction,
    make_slow_cluster,
    sample_normal,
)
from jax import lax

import shardplan
from shardplan.cluster import load_cluster
from shardplan.frontends.signature import Function
from shardplan.frontends.tracing import trace_function
from shardplan.passes.stacking.stacks import stack_subgraphs

# The links are slow enough that a collective in every iteration is expensive.
CLUSTER = make_slow_cluster(8)
CLUSTER["levels"][0] |= {"bandwidth": 1e7, "latency": 1e-5}
MATRICES = [sample_normal(16, 32, seed=i) for i in range(11)]


def is_stacked(fn, *args, cluster=CLUSTER):
    function = Function(fn)
    graph = trace_function(function, function.split_call(args, {})[0]).graph
    return stack_subgraphs(graph, load_cluster(cluster)) is not graph


def orthogonalize_matrix(x, steps=4):
    x /= jnp.linalg.norm(x)
    for _ in range(steps):
        x = 1.5 * x - 0.5 * x @ x.T @ x
    return x


def iterate_until_converged(x):
    def is_unconverged(x):
        return abs(x @ x.T - jnp.eye(16)).max() > 1e-2

    return lax.while_loop(
        is_unconverged, lambda x: 1.5 * x - 0.5 * x @ x.T @ x, x / jnp.linalg.norm(x)
    )


def whiten_matrix(x):
    values, vectors = jnp.linalg.eigh(x @ x.T)
    return (vectors / jnp.sqrt(values)) @ vectors.T @ x, values[0]


def sum_gram_matrices(xs):
    """The subgraphs are equal for two levels, and then one sum uses all their results."""
    gram = sum(y @ y.T for y in map(orthogonalize_matrix, xs))
    return gram @ xs[0]


def orthogonalize_in_scan(xs):
    return lax.scan(
        lambda xs, a: ([a * orthogonalize_matrix(x) for x in xs], None), xs, jnp.ones(2)
    )[0]


def compute_gradients(xs):
    def compute_loss(x):
        return lax.scan(lambda x, _: (jnp.tanh(x @ x.T @ x / 32), None), x, length=3)[0].sum()

    return [jax.grad(compute_loss)(x) for x in xs]


PROGRAMS = {
    "loops of different lengths": lambda xs: [iterate_until_converged(x) for x in xs],
    "factorizations": lambda xs: [whiten_matrix(x) for x in xs],
    "work that meets after": sum_gram_matrices,
    "two kinds": lambda xs: [orthogonalize_matrix(x, 4 + i % 2) for i, x in enumerate(xs)],
    "in a loop": orthogonalize_in_scan,
    "scans and their gradients": compute_gradients,
}


@pytest.mark.parametrize("name", list(PROGRAMS)[: None if ALL_STRATEGIES else 3])
def test_subgraphs_are_stacked_and_give_the_same_results(name):
    step = shardplan.parallelize(PROGRAMS[name], CLUSTER)
    assert is_stacked(PROGRAMS[name], MATRICES)
    assert compute_work_fraction(step.plan(MATRICES)) < 0.3
    assert_same(step(MATRICES), jax.jit(PROGRAMS[name])(MATRICES), 1e-4)


def make_training_step(optimizer, layers, width, rows):
    def run_step(params, state, x):
        def compute_loss(params):
            h = x
            for up, down in params:
                h += jnp.tanh(h @ up) @ down
            return h.var()

        updates, state = optimizer.update(jax.grad(compute_loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    shapes = [(width, 4 * width), (4 * width, width), (rows, width)]
    *pair, x = (jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
    return run_step, [pair] * layers, jax.eval_shape(optimizer.init, [pair] * layers), x


def test_muon_in_a_training_step_sends_each_matrix_to_one_device(tmp_path):
    muon = optax.chain(optax.clip_by_global_norm(1.0), optax.contrib.muon(1e-2))
    step, *args = make_training_step(muon, 4, 2048, 2**14)
    plan = shardplan.plan(step, *args, cluster="h100:8", donate_argnums=(0, 1))
    iterations = [
        k for k, runs in plan.schedule.iter_kernels() if k.node.op.is_matmul and runs == 5
    ]
    assert {k.shard.outputs[0].shape[-2:] for k in iterations} == {(2048, 2048), (2048, 8192)}
    assert len(iterations) == 3 and not any(c.runs == 5 for c in plan.collectives)
    plan.save(tmp_path / "plan.json")
    restored = shardplan.parallelize(step, plan=tmp_path / "plan.json", donate_argnums=(0, 1))
    assert restored.plan(*args).step_seconds == pytest.approx(plan.step_seconds)


@pytest.mark.parametrize("cluster", ["h100:8", "h100:512", "cpu:8"])
def test_an_adam_step_is_left_as_it_is(cluster):
    assert not is_stacked(*make_training_step(optax.adamw(1e-3), 8, 512, 2048), cluster=cluster)


def test_dependent_subgraphs_and_rbg_samplers_are_not_stacked():
    def chain_results(xs):
        results = [xs[0]]
        for x in xs:
            results.append(orthogonalize_matrix(x + results[-1]))
        return results

    def add_noise(keys, xs):
        return [
            orthogonalize_matrix(orthogonalize_matrix(x) + jax.random.normal(k, x.shape) @ x.T @ x)
            for k, x in zip(keys, xs)
        ]

    assert not is_stacked(chain_results, MATRICES)
    keys = list(jax.random.split(jax.random.key(0, impl="rbg"), 3))
    actual = shardplan.parallelize(add_noise, CLUSTER)(keys, MATRICES[:3])
    assert_same(actual, jax.jit(add_noise)(keys, MATRICES[:3]), 1e-4)
