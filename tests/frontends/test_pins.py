"""The planner obeys `shard`, sharding constraints, `in_shardings` and `out_shardings`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, check_parallelized, make_slow_cluster, sample_normal
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import shardplan

X, W = sample_normal(16, 32), sample_normal(32, 32)


def make_sharding(*spec, order=range(8)):
    devices = np.array([jax.devices()[i] for i in order])
    return NamedSharding(Mesh(devices.reshape(4, 2), ("data", "model")), PartitionSpec(*spec))


def list_pinned_shard_counts(plan):
    kernels = [kernel for kernel, _ in plan.schedule.iter_kernels() if kernel.node.pins]
    return [kernel.inputs[0].layout.get_shard_counts(plan.matrix) for kernel in kernels]


def test_shard_pins_a_value_and_its_gradient():
    fn = jax.grad(lambda w, x: jnp.tanh(shardplan.shard(x @ w, (2, 4))).sum())
    assert list_pinned_shard_counts(check_parallelized(fn, W, X, sizes=(8,))) == [(2, 4)] * 2


def test_none_is_left_to_the_planner():
    fn = jax.vmap(lambda x: shardplan.shard(jnp.exp(x), (2,)))
    assert list_pinned_shard_counts(check_parallelized(fn, X, sizes=(8,))) == [(4, 2)]


def test_sharding_constraint_is_obeyed():
    constraint = make_sharding(PartitionSpec.UNCONSTRAINED, "data")
    plan = check_parallelized(
        lambda x, w: jax.lax.with_sharding_constraint(x @ w, constraint) @ w, X, W
    )
    assert list_pinned_shard_counts(plan)[0][1] == 4


@pytest.mark.parametrize("order", [range(8), [3, 1, 7, 5, 0, 2, 4, 6]])
def test_in_and_out_shardings_hold_on_every_device(order):
    in_sharding, out_sharding = (
        make_sharding("model", "data", order=order),
        make_sharding(("model", "data"), order=order),
    )
    step = shardplan.parallelize(
        jnp.matmul,
        make_slow_cluster(2, 4),
        in_shardings=(in_sharding, None),
        out_shardings=out_sharding,
    )
    assert step.lower(X, W).compile().input_shardings[0][0].is_equivalent_to(in_sharding, 2)
    result = step(jax.device_put(X, in_sharding), W)
    assert result.sharding.is_equivalent_to(out_sharding, 2)
    assert_same(result, X @ W)


def test_a_mesh_axis_may_cross_node_boundaries():
    mesh = Mesh(np.array(jax.devices()[:12]).reshape(3, 4), ("a", "b"))
    in_sharding = NamedSharding(mesh, PartitionSpec("a", "b"))
    plan = check_parallelized(
        lambda x: x @ x, sample_normal(12, 12), sizes=(2, 6), in_shardings=in_sharding
    )
    assert plan.matrix.sizes[0] == 3


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda x: shardplan.shard(x, (2,)), {}, r"shape \(18, 32\); give 2 entries"),
        (lambda x: shardplan.shard(x, 2), {}, r"given 2 for .* give 2 entries"),
        (
            lambda x: shardplan.shard(x, (3, 1)),
            {},
            r"shard counts \(3, 1\) at test_pins.py:\d+.*divides 8",
        ),
        (
            lambda x: x,
            {"in_shardings": make_sharding("data")},
            r"x: dimension 0 .* 4 slices.*pad it to 20",
        ),
    ],
)
def test_impossible_pins_are_named(fn, options, message):
    with pytest.raises(shardplan.StrategyError, match=message):
        shardplan.plan(fn, sample_normal(18, 32), cluster="h100:8", **options)
