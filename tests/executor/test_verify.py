"""`step.verify` compares a plan with one device on the user's own arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from harness import compute_work_fraction, make_slow_cluster, sample_normal
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import shardplan
from shardplan.layouts import Group


def run_train_step(weights, x, key=None, learning_rate=1e-5):
    def compute_loss(weights):
        hidden = x if key is None else x * jax.random.bernoulli(key, 0.9, x.shape)
        for w in weights:
            hidden = jnp.tanh(hidden @ w)
        return jnp.square(hidden).mean()

    loss, gradients = jax.value_and_grad(compute_loss)(weights)
    return [w - learning_rate * g for w, g in zip(weights, gradients)], loss


def make_arguments():
    return [jnp.asarray(sample_normal(16, 16, seed=i) / 4) for i in range(4)], sample_normal(
        256, 16
    )


@pytest.mark.parametrize("options", [{"stages": 1}, {"stages": 2, "microbatches": 4}])
def test_correct_step_passes_and_keeps_its_donated_arguments(options):
    step = shardplan.parallelize(run_train_step, make_slow_cluster(4), donate_argnums=0, **options)
    weights, x = make_arguments()
    keywords = {"key": jax.random.key(0), "learning_rate": 0.1}
    weights = step(weights, x, **keywords)[0]
    assert step.verify(weights, x, **keywords) < 1e-5
    assert not any(w.is_deleted() for w in weights)
    assert compute_work_fraction(step.plan(weights, x, **keywords)) < 0.6


def test_wrong_gradient_is_detected_despite_a_small_learning_rate(monkeypatch):
    """Skips the gradient reduction, which changes no weight by more than a relative 1e-5."""
    monkeypatch.setattr(Group, "all_reduce", lambda self, x: x)
    monkeypatch.setattr(Group, "reduce_scatter", lambda self, x, dim: self.take_local_slice(x, dim))
    step = shardplan.parallelize(
        lambda w, x: run_train_step(w, x, None, 1e-3)[0], make_slow_cluster(4), stages=1
    )
    with pytest.raises(shardplan.VerificationError, match=r"result\[\d\] differs from one device"):
        step.verify(*make_arguments())


def test_nnx_module_is_not_updated():
    def update_model(model, x):
        model.kernel[...] -= 0.1 * nnx.grad(lambda model: model(x).var())(model).kernel[...]

    model = nnx.Linear(16, 16, rngs=nnx.Rngs(0))
    before = np.array(model.kernel[...])
    assert (
        shardplan.parallelize(update_model, make_slow_cluster(4)).verify(
            model, sample_normal(256, 16)
        )
        < 1e-5
    )
    np.testing.assert_array_equal(model.kernel[...], before)


def test_explicitly_sharded_arguments_keep_their_types():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,), devices=jax.devices()[:4])
    weights, x = make_arguments()
    with jax.set_mesh(mesh):
        x = jax.device_put(x, NamedSharding(mesh, PartitionSpec("data")))
        assert shardplan.parallelize(run_train_step, make_slow_cluster(4)).verify(weights, x) < 1e-5


def test_results_that_are_all_nan_give_a_warning():
    step = shardplan.parallelize(jnp.log, make_slow_cluster(4))
    with pytest.warns(UserWarning, match="every entry is NaN"):
        step.verify(-jnp.ones(64))


def test_shapes_are_refused_by_name():
    step = shardplan.parallelize(run_train_step, make_slow_cluster(4))
    with pytest.raises(shardplan.ShardplanError, match="argument x is a ShapeDtypeStruct"):
        step.verify(make_arguments()[0], jax.ShapeDtypeStruct((256, 16), "float32"))
