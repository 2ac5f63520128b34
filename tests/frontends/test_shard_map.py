"""A `jax.shard_map` in the function is a pinned region whose collectives have a cost."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    ALL_STRATEGIES,
    assert_same,
    check_parallelized,
    make_slow_cluster,
    sample_normal,
)
from jax import P, lax
from jax.sharding import Mesh

import shardplan

X, W = sample_normal(16, 32), sample_normal(32, 32) / 6


def make_mesh(*sizes, names="yx", reverse=False):
    """Uses the axis names of a plan's mesh, in a different order."""
    devices = jax.devices()[:8][:: -1 if reverse else 1]
    return Mesh(np.reshape(devices, sizes), tuple(names[: len(sizes)]))


def run_every_collective(x, w):
    h = lax.psum(x @ w, "x") + lax.axis_index("y")
    h = lax.psum_scatter(jnp.sin(lax.all_gather(h, "y", tiled=True)), "y", tiled=True)
    h = lax.all_to_all(h, "y", 0, 1, tiled=True)
    count = lax.axis_size("y")
    h = lax.ppermute(h, "y", [(i, (i + 1) % count) for i in range(count)])
    return h - lax.pmax(lax.stop_gradient(h.max()), "y")


CASES = [
    ((4, 2), (2, 4), True),  # One axis of the user's mesh spans two network levels.
    ((1, 8), (8,), False),
    ((2, 4), (8,), False),
    ((4, 2), (2, 2, 2), True),
]


@pytest.mark.parametrize(("sizes", "levels", "check_vma"), CASES if ALL_STRATEGIES else CASES[:2])
def test_collectives_and_their_gradients_run_and_are_listed(sizes, levels, check_vma):
    region = jax.shard_map(
        run_every_collective,
        mesh=make_mesh(*sizes),
        in_specs=(P("y", "x"), P("x")),
        out_specs=P("y"),
        check_vma=check_vma,
    )
    fn = jax.value_and_grad(lambda w, x: jnp.tanh(region(x @ w, w)).sum())
    check_parallelized(fn, W, X, sizes=levels, max_fraction=0.3)


def test_a_ring_in_a_loop_has_a_cost_per_iteration_and_keeps_the_users_device_order():
    @functools.partial(
        jax.shard_map, mesh=make_mesh(8, reverse=True), in_specs=P("y"), out_specs=P("y")
    )
    def run_ring_matmul(x, w):
        def run_ring_step(carry, i):
            total, rows = carry
            start = (lax.axis_index("y") + i) % 8 * len(rows)
            total += lax.dynamic_slice_in_dim(x, start, len(rows), 1) @ rows
            return (total, lax.ppermute(rows, "y", [(j, (j - 1) % 8) for j in range(8)])), None

        return lax.scan(run_ring_step, (jnp.zeros_like(x), w), jnp.arange(8))[0][0]

    step = shardplan.parallelize(run_ring_matmul, make_slow_cluster(8))
    assert_same(step(X, W), X @ W)
    plan = step.plan(X, W)
    assert plan.wire_bytes == W.nbytes and {c.kind for c in plan.collectives} == {"permute"}
    assert plan.compute_seconds > 2 * X.size * 32 / 8 / 1e8
    assert "permute" in shardplan.to_html(plan)
    assert plan.mesh.devices.flat[0] == jax.devices()[7]


def test_regions_over_some_axes_nest_and_branch_on_their_position():
    def run_inner(x):
        return lax.cond(lax.axis_index("x") == 1, jnp.sin, jnp.cos, x)

    def run_outer(x):
        return jax.shard_map(
            run_inner, in_specs=P(None, "x"), out_specs=P(None, "x"), axis_names={"x"}
        )(x)

    region = jax.shard_map(
        run_outer, mesh=make_mesh(4, 2), in_specs=P("y"), out_specs=P("y"), axis_names={"y"}
    )
    check_parallelized(lambda x, w: region(x @ w), X, W)


def test_a_regions_temporary_values_count_and_its_effects_run_on_each_device():
    indices = []

    def run_body(x):
        jax.debug.callback(indices.append, lax.axis_index("y"))
        return jnp.tile(x, (1, 64)) @ jnp.tile(x.T, (64, 1))

    region = jax.shard_map(run_body, mesh=make_mesh(8), in_specs=P("y"), out_specs=P("y"))
    step = shardplan.parallelize(lambda x: (region(x), x)[1], make_slow_cluster(8))
    jax.block_until_ready(step(X))
    jax.effects_barrier()
    assert sorted(map(int, indices)) == list(range(8))
    assert (
        shardplan.plan(region, X, cluster=make_slow_cluster(8)).peak_bytes > 2 * 64 * X.nbytes / 8
    )


def test_a_mesh_that_does_not_span_the_cluster_is_refused():
    region = jax.shard_map(
        jnp.sin, mesh=Mesh(jax.devices()[:2], "a"), in_specs=P("a"), out_specs=P("a")
    )
    with pytest.raises(shardplan.ShardplanError, match="spans 2 devices, but the cluster has 8"):
        shardplan.parallelize(region, make_slow_cluster(8))(X)


def test_a_mean_over_the_axis_of_a_vmap_is_split():
    centred = jax.vmap(
        lambda x: x - lax.pmean(x, "batch") + lax.pmax(x, "batch"), axis_name="batch"
    )
    assert not check_parallelized(centred, X, max_fraction=0.2).fallbacks
