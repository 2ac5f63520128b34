"""Partial sums keep data movement bit-exact, and overflow only where one device does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_same,
    assert_same_bits,
    check_parallelized,
    check_primitive,
    make_slow_cluster,
    sample_bits,
    sample_cases,
    sample_normal,
)
from jax import lax

import shardplan
from shardplan.cluster import load_cluster
from shardplan.cost_model import CostModel
from shardplan.layouts import DeviceMatrix, Group, Layout, Network, TensorType
from shardplan.layouts.redistribution import Redistributor

IDS = np.arange(0, 96, 5)
# At this bandwidth, a table keeps its pinned layout and only the gathered rows are sent.
LOW_BANDWIDTH = make_slow_cluster(8) | {"levels": [{"size": 8, "bandwidth": 1e6, "latency": 1e-9}]}
FLOATS = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]


def shard_rows(x):
    return shardplan.shard(x, (8, *[1] * (x.ndim - 1)))


def count_sent_bytes(plan):
    return sum(c.nbytes for c in plan.collectives)


@pytest.mark.parametrize("dtype", ["float32", "complex64", *FLOATS])
def test_lookup_keeps_every_bit_and_sends_only_its_result(dtype):
    def run_program(table, ids):
        return shardplan.shard(shard_rows(table)[ids], (1, 1))

    table = sample_bits(4096, 3, dtype=dtype)
    step = shardplan.parallelize(run_program, cluster=LOW_BANDWIDTH)
    assert_same_bits(step(table, IDS), table[IDS])
    assert 0 < count_sent_bytes(step.plan(table, IDS)) <= 2 * table[IDS].nbytes


MOVES = {
    "negated": lambda t, i: -t[i],
    "scaled": lambda t, i: (t[i] * 2, t[i + 1] / -3),
    "short slice": lambda t, i: t[5:8],
    "dynamic slice": lambda t, i: lax.dynamic_slice_in_dim(t, i[3], 9),
    "beside a sum": lambda t, i: jnp.concatenate([t[i], (t > 0).sum(0, t.dtype, keepdims=True)]),
    "in a branch": lambda t, i: lax.cond(i[0] == 0, lambda: t[i][1], lambda: t.sum(0)),
    "stacked by a loop": lambda t, i: lax.map(lambda j: t[j], i),
    "beside -0.0": lambda t, i: jnp.pad(
        t.at[i * 999].get(fill_value=-0.0), 1, constant_values=-0.0
    ),
}


@pytest.mark.parametrize("name", MOVES)
def test_moved_data_is_never_added_as_floats(name):
    table = sample_bits(4096, 4)
    table = np.where(np.isnan(table), np.float32(0), table)  # Arithmetic may reset a payload.
    plan = check_parallelized(
        lambda t, i: MOVES[name](shard_rows(t), i),
        table,
        IDS,
        cluster=LOW_BANDWIDTH,
        max_fraction=1,
        tolerance=None,
    )
    assert 0 < count_sent_bytes(plan) < table.nbytes / 8


def test_embedding_bags_are_summed_before_they_are_sent():
    ids = np.arange(256).reshape(4, 64)
    plan = check_parallelized(
        lambda t, i: shard_rows(t)[i].sum(1), sample_normal(4096, 3), ids, cluster=LOW_BANDWIDTH
    )
    assert 0 < count_sent_bytes(plan) <= 2 * 4 * 3 * 4


def test_gradient_passes_through_a_split_lookup():
    def run_program(table):
        return jnp.sin(shard_rows(table)[IDS].astype("float32")).sum()

    table = sample_normal(4096, 2, dtype=jnp.bfloat16)
    step = shardplan.parallelize(run_program, cluster=LOW_BANDWIDTH)
    assert step.plan(table).collectives
    assert_same(jax.grad(step)(table), jax.grad(run_program)(table), 1e-2)


SUMS = {
    "product": lambda a, b: a @ b,
    "scaled and added": lambda a, b: 2 * (a @ b) - b @ a[::-1],
    "accumulated": lambda a, b: lax.fori_loop(0, 3, lambda _, c: c + a @ b, a.dtype.type(0)),
    "convolution": lambda a, b: lax.conv(a[None, :, None], b[None, :, None], [1], "VALID"),
}


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_terms_that_cancel_do_not_overflow(name, dtype):
    a = np.repeat([96, -96], 512).astype(jnp.dtype(dtype))
    b = np.full(1024, 10 if dtype == "float16" else 0.25, a.dtype)
    plan = check_parallelized(
        lambda a, b: SUMS[name](shard_rows(a), b), a, b, cluster=LOW_BANDWIDTH
    )
    assert {c.nbytes for c in plan.collectives if c.kind == "all-reduce"} == {4}


def test_running_sum_of_one_slice_may_exceed_float16():
    x = np.array([0, -6e4, 6e4, 6e4], "float16")
    check_primitive(lax.cumsum, x, sizes=(2,), tolerance=0)


def test_only_narrow_range_dtypes_are_sent_as_float32():
    def estimate_seconds(dtype):
        redistributor = Redistributor(
            Network(CostModel(load_cluster(LOW_BANDWIDTH)), DeviceMatrix((8,)))
        )
        tensor, summed = TensorType((8192,), jnp.dtype(dtype)), Layout(((),), (0,))
        return redistributor.find_route(tensor, summed, Layout.make_replicated(1)).seconds

    # Terms are scattered as float32, and the sums gathered as float16.
    assert estimate_seconds("float16") == pytest.approx(
        1.5 * estimate_seconds("bfloat16"), rel=1e-3
    )


@pytest.mark.parametrize("dtype", sample_cases([*FLOATS, "float4_e2m1fn"], 3))
def test_extremes_of_narrow_floats(dtype):
    for fn in lax.reduce_max, lax.reduce_min:
        check_primitive(lambda x, fn=fn: fn(x, (0,)), sample_bits(4, 64, dtype=dtype), sizes=(4,))


@pytest.mark.parametrize("devices", [255, 256, 512])
def test_booleans_reduce_on_hundreds_of_devices(devices):
    group = Group(DeviceMatrix((devices,)), (0,))
    terms = np.ones((devices, devices), bool)
    terms[:, 1] = terms[1:, 2] = False
    reduced, scattered = jax.jit(
        jax.vmap(lambda x: (group.all_reduce(x), group.reduce_scatter(x, 0)), axis_name="x")
    )(terms)
    assert_same([reduced[-1], scattered[:, 0]], [terms.any(0)] * 2)
