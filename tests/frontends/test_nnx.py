"""Flax NNX steps that mutate their arguments, compared with `nnx.jit`."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from harness import assert_same, compute_work_fraction, make_slow_cluster, sample_normal

import shardplan

X, SGD = sample_normal(32, 16), optax.sgd(0.1, 0.9)
parallelize = functools.partial(shardplan.parallelize, cluster=make_slow_cluster(4))


class Tied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.Linear(16, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)
        self.last.kernel = self.first.kernel
        self.again = self.first
        self.norm, self.drop = nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.frozen = nnx.Variable(jnp.ones(16))

    def __call__(self, x):
        return self.last(self.drop(jnp.tanh(self.again(self.norm(self.first(x)))))) * self.frozen


def init_state():
    model = Tied()
    return model, nnx.Optimizer(model, SGD, wrt=nnx.Param)


def run_train_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda m: jnp.square(m(x) - x).mean())(model)
    optimizer.update(model, grads)
    return loss


def run_three_steps(step):
    model, optimizer = init_state()
    losses = [step(model, optimizer, X) for _ in range(3)]
    assert model.last.kernel is model.first.kernel and model.again is model.first
    return losses, nnx.state((model, optimizer))


@functools.cache
def compute_expected():
    return run_three_steps(nnx.jit(run_train_step))


@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_a_model_with_tied_weights_trains_in_place(donated):
    step = parallelize(run_train_step, donate_argnums=donated)
    assert_same(run_three_steps(step), compute_expected(), 1e-4)
    plan = step.plan(*init_state(), X)
    assert compute_work_fraction(plan) < 0.5
    changed = {plan.graph.argument_names[i] for i in plan.graph.state}
    assert "model.again.kernel.value" in changed
    assert ("model.frozen.value" in changed) == bool(donated)


def test_a_model_is_initialized_sharded_with_its_tied_weights():
    step = parallelize(run_train_step)
    like = step.plan(*nnx.eval_shape(init_state), X).abstract_args[:2]
    model, optimizer = shardplan.initialize(init_state, like=like)
    assert model.last.kernel is model.first.kernel
    assert_same(step(model, optimizer, X), compute_expected()[0][0], 1e-4)


def test_compiled_ahead_and_inside_other_steps():
    step = parallelize(run_train_step)
    for outer in (
        step.lower(*init_state(), X).compile(),
        nnx.jit(step),
        parallelize(lambda *a: step(*a)),
    ):
        assert_same(run_three_steps(outer), compute_expected(), 1e-4)


def test_new_and_removed_attributes_and_returned_objects():
    def mutate_model(model, x):
        model.first.seen = nnx.Intermediate(model.first(x))
        model.drop.deterministic = True
        del model.frozen
        new_module = nnx.Linear(2, 2, rngs=nnx.Rngs(1))
        return model, new_module, new_module

    model, reference = Tied(), Tied()
    (returned, new_module, alias), expected = (
        parallelize(mutate_model)(model, X),
        nnx.jit(mutate_model)(reference, X),
    )
    assert returned is model and new_module is alias
    assert model.drop.deterministic and not hasattr(model, "frozen")
    assert_same(nnx.state((model, new_module)), nnx.state(expected[:2]))


def test_split_state_stays_a_value():
    graphdef, state = nnx.split(Tied())
    before = jax.tree.map(lambda x: x, state)

    def run_forward(state, x):
        model = nnx.merge(graphdef, state)
        return model(x), nnx.state(model)

    assert_same(parallelize(run_forward)(state, X), jax.jit(run_forward)(state, X))
    assert_same(state, before)
