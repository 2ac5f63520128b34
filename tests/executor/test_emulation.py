"""A mesh emulated on one device runs the same schedule and matches the unsharded results."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_same,
    compute_work_fraction,
    count_lowered_collectives,
    make_slow_cluster,
    sample_normal,
)
from jax import lax
from jax.sharding import PartitionSpec
from paths import ROOT

import shardplan
from shardplan import shard
from shardplan.cli import main
from shardplan.executor.emulation import EmulatedFunction
from shardplan.executor.measure.timing import time_first_device
from shardplan.executor.measure.verify import GradientRequest, compare_with_one_device
from shardplan.layouts import DeviceMatrix, Group
from shardplan.layouts.jax_sharding import to_mesh

MATRIX = DeviceMatrix((2, 3, 2))


@pytest.mark.parametrize("axes", [(1,), (2, 0), (0, 1, 2)])
def test_collectives_under_vmap_equal_the_real_ones(axes):
    group, x = Group(MATRIX, axes), sample_normal(*MATRIX.sizes, 12, 24)
    shift = [(i, i + 1) for i in range(group.size - 1)]

    def run_collectives(x):
        return [
            group.all_gather(x, 1),
            group.reduce_scatter(x, 1),
            group.all_reduce(x),
            group.all_reduce_extremum(x, largest=True),
            group.all_to_all(x, 0, 1),
            group.all_to_all(x, 1, 1),
            group.permute(x, shift),
            group.mask_to_first(x),
        ]

    emulated = run_collectives
    for name in reversed(MATRIX.names):
        emulated = jax.vmap(emulated, axis_name=name)
    real = jax.shard_map(
        lambda x: [y[None, None, None] for y in run_collectives(x[0, 0, 0])],
        mesh=to_mesh(MATRIX, jax.devices("cpu")[:12]),
        in_specs=PartitionSpec(*MATRIX.names),
        out_specs=PartitionSpec(*MATRIX.names),
        check_vma=False,
    )
    assert_same(jax.jit(emulated)(x), jax.jit(real)(x))


def run_loops(x, w):
    def apply_layer(x, w):
        y = jnp.tanh(shard(x, (2, 4)) @ w)
        return lax.cond(y.sum() > 0, lambda: y + x, lambda: y * 2), y.max()

    x, maxima = lax.scan(apply_layer, x, w)
    return lax.while_loop(lambda x: abs(x).sum() < 1e4, lambda x: x * 2, x), maxima


def convolve_with_halos(x, w):
    return shard(lax.conv(shard(x, (1, 1, 4, 2)), w, (1, 1), "SAME"), (1, 1, 4, 2))


def reshard_and_cumsum(x):
    return shard(jnp.sin(shard(x, (8, 1))), (1, 8)).cumsum(0)


@pytest.mark.parametrize(
    ("fn", "shapes", "kind"),
    [
        (run_loops, [(16, 16), (3, 16, 16)], "all-reduce"),
        (convolve_with_halos, [(1, 1, 32, 32), (1, 1, 3, 3)], "permute"),
        (reshard_and_cumsum, [(16, 16)], "all-to-all"),
    ],
)
def test_a_plan_matches_one_device(fn, shapes, kind):
    args = [sample_normal(*shape) for shape in shapes]
    plan = shardplan.plan(fn, *args, cluster=make_slow_cluster(2, 4))
    assert compute_work_fraction(plan) < 0.3
    assert kind in {collective.kind for collective in plan.collectives}
    step = jax.jit(EmulatedFunction(plan))
    assert not count_lowered_collectives(step.lower(*args))
    assert_same(step(*args), jax.jit(fn)(*args), 1e-4)
    if (
        fn is not run_loops
    ):  # A while loop has no gradient, and may not end without its collectives.
        gradients = GradientRequest(0, {"x": 0})
        assert compare_with_one_device(plan, args, 1, gradients, EmulatedFunction).matches
        assert time_first_device(plan, args, runs=1) > 0


def test_a_callback_is_refused():
    def run_program(x):
        return jax.pure_callback(np.sin, x.aval, x)

    with pytest.raises(shardplan.ShardplanError, match="--emulate cpu"):
        EmulatedFunction(shardplan.plan(run_program, sample_normal(8), cluster="h100:2"))


def run_command(tmp_path, capsys, *argv):
    cluster = tmp_path / "slow.json"
    cluster.write_text(json.dumps(make_slow_cluster(8)))
    assert main(["run", *argv, "--cluster", str(cluster), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_run_emulates_a_transformer(tmp_path, capsys):
    argv = "gpt2-tiny --layers 1 --batch 8 --seq 8 --emulate vmap"
    data = run_command(tmp_path, capsys, *argv.split())
    assert data["matches"] and data["emulated"] and data["collectives"] > 0


def test_run_prints_measured_and_predicted_time(tmp_path, capsys):
    graph = ROOT / "examples/graphs/mlp.json"
    data = run_command(tmp_path, capsys, str(graph), "--time")
    assert 0 < data["predicted_seconds"] <= data["step_seconds"] * 1.001
    assert data["measured_seconds"] > 0
