"""The collectives and peak memory of the plans that the search returns."""

from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from harness import check_parallelized, make_slow_cluster, sample_normal
from jax import lax

import shardplan
from shardplan.cluster import Collective, load_cluster
from shardplan.cost_model import CostModel
from shardplan.executor.memory_limit import get_compiled_peak
from shardplan.report.parallelism import classify_axes

SLOW_LINKS = make_slow_cluster(8) | {"levels": [{"size": 8, "bandwidth": 1e7, "latency": 1e-5}]}


def make_shape(*sizes, dtype="float32"):
    return jax.ShapeDtypeStruct(sizes, dtype)


def run_mlp_step(params, x):
    def compute_loss(params):
        h = x
        for w in params:
            h = jnp.tanh(h @ w)
        return (h * h).mean()

    return [w - 0.1 * g for w, g in zip(params, jax.grad(compute_loss)(params))]


def count_collectives(plan):
    return Counter(
        {
            c.kind: sum(d.runs for d in plan.collectives if d.kind == c.kind)
            for c in plan.collectives
        }
    )


def shard_rows(x):
    return shardplan.shard(x, (8, 1))


def test_only_a_shard_leaves_the_node():
    cluster = load_cluster("h100:16")
    cost = CostModel(cluster).estimate_collective(Collective.ALL_REDUCE, 8e9, [2, 8])
    assert cost.wire_bytes == 2 * 7e9 + 2 * 1e9 * 15 / 16
    by_level = replace(cluster, levels=[replace(x, flat_rings=False) for x in cluster.levels])
    assert (
        CostModel(by_level).estimate_collective(Collective.ALL_REDUCE, 8e9, [2, 8]).wire_bytes
        == 2 * 7e9 + 1e9
    )


def test_large_batch_is_data_parallel_and_large_weights_are_tensor_parallel():
    for batch, width, kind in [(2**18, 512, "data parallel"), (64, 16384, "tensor parallel")]:
        plan = shardplan.plan(
            run_mlp_step, [make_shape(width, width)] * 4, make_shape(batch, width), cluster="h100:8"
        )
        assert all(use.kind == kind for use in classify_axes(plan).values())


def test_overlapped_traffic_is_preferred_to_less_exposed_traffic():
    def plan_mlp(overlaps):
        cluster = load_cluster("h100:8").to_dict()
        cluster["device"]["overlaps"] = overlaps
        weights, batch = [make_shape(8192, 8192)] * 4, make_shape(24576, 8192)
        return shardplan.plan(run_mlp_step, weights, batch, cluster=cluster)

    overlapped, exposed = plan_mlp(True), plan_mlp(False)
    assert overlapped.wire_bytes > exposed.wire_bytes
    assert overlapped.step_seconds < exposed.step_seconds


def test_tiny_function_is_replicated_on_real_hardware():
    assert not shardplan.plan(
        run_mlp_step, [make_shape(8, 8)], make_shape(8, 8), cluster="h100:8"
    ).collectives


def test_memory_bound_work_is_split():
    plan = shardplan.plan(lambda x: x + 1, make_shape(2**28), cluster="h100:8")
    rate = plan.cluster.device.memory_bandwidth * plan.cluster.device.memory_efficiency
    assert plan.step_seconds == pytest.approx(2 * 2**30 / 8 / rate)


def test_terms_of_a_sum_are_reduced_once():
    def run_program(x, y):
        x, y = shard_rows(x), shard_rows(y)
        return jnp.tanh(x.T @ y + 0.5 * (y.T @ x).T - x.T @ x)

    assert (
        count_collectives(
            check_parallelized(
                run_program,
                sample_normal(256, 8),
                sample_normal(256, 8, seed=1),
                cluster=SLOW_LINKS,
            )
        ).total()
        == 1
    )


def test_sum_is_carried_out_of_a_loop():
    def run_program(xs):
        return lax.scan(
            lambda total, x: (total + shard_rows(x).T @ shard_rows(x), None), jnp.zeros((8, 8)), xs
        )[0]

    assert (
        count_collectives(
            check_parallelized(run_program, sample_normal(5, 256, 8), cluster=SLOW_LINKS)
        ).total()
        == 1
    )


def test_users_of_a_value_share_one_redistribution():
    def run_program(x, ws):
        x = shard_rows(jnp.sin(x))
        return [shardplan.shard(x @ shardplan.shard(w, (1, 8)), (1, 8)) for w in ws]

    plan = check_parallelized(
        run_program,
        sample_normal(8, 64),
        [sample_normal(64, 256, seed=i) for i in range(3)],
        cluster=SLOW_LINKS,
    )
    assert count_collectives(plan) == {"all-gather": 1}


def test_small_gradients_share_a_collective():
    cluster = make_slow_cluster(8)
    cluster["device"]["memory_bandwidth"], cluster["levels"][0]["latency"] = 1e12, 1e-4
    step = shardplan.parallelize(run_mlp_step, cluster)
    params, x = [sample_normal(6, 6, seed=i) for i in range(12)], sample_normal(4096, 6)
    (collective,) = step.plan(params, x).collectives
    assert len(collective.tensors) == 12
    assert jax.tree.all(
        jax.tree.map(
            lambda a, b: jnp.allclose(a, b, atol=1e-5), step(params, x), run_mlp_step(params, x)
        )
    )


def test_embedding_moves_rows_and_not_the_table():
    def run_step(table, ids):
        return table - jax.grad(lambda table: jnp.tanh(shard_rows(table[ids])).sum())(table)

    table = make_shape(10_000_000, 64)
    plan = shardplan.plan(
        run_step, table, make_shape(4096, dtype="int32"), cluster="h100:8", donate_argnums=0
    )
    assert plan.wire_bytes < 4096 * 64 * 4
    assert plan.peak_bytes < table.size * 4 / 3


def test_gathered_weights_are_dropped_when_memory_is_short():
    # Pinning the rows leaves only data parallelism, which needs each weight replicated.
    def step(params, x):
        def compute_loss(params):
            h = x
            for w in params:
                h = shard_rows(jnp.tanh(shard_rows(shard_rows(h) @ w)))
            return (h * h).mean()

        return [w - 0.1 * g for w, g in zip(params, jax.grad(compute_loss)(params))]

    args = [make_shape(1024, 1024)] * 24, make_shape(4096, 1024)
    unlimited = shardplan.plan(step, *args, cluster="cpu:8", donate_argnums=0)
    limit = unlimited.peak_bytes * 0.6
    limited = shardplan.parallelize(step, "cpu:8", limit, donate_argnums=0)
    plan, compiled = limited.plan(*args), limited.lower(*args).compile()
    assert plan.wire_bytes > unlimited.wire_bytes
    assert any(getattr(step, "repeat", 0) for step, _ in plan.schedule.program.walk_instructions())
    assert compiled.as_text().count(" all-gather(") == count_collectives(plan)["all-gather"]
    assert max(get_compiled_peak(compiled), plan.peak_bytes) <= limit
    assert plan.peak_bytes == pytest.approx(get_compiled_peak(compiled), rel=0.25)


def test_device_format_counts_padding():
    cluster = make_slow_cluster(8)
    cluster["device"]["format"] = "TPU_8x128"
    plan = shardplan.plan(jnp.sin, make_shape(64, 128), cluster=cluster)
    assert plan.schedule.program.arguments[0].layout.get_shard_counts(plan.matrix) == (8, 1)
    assert shardplan.plan(jnp.sin, make_shape(64, 1), cluster=cluster).peak_bytes == 2 * 8 * 128 * 4


def test_when_nothing_fits_the_error_says_why_and_what_helps():
    with pytest.raises(shardplan.NoPlanFitsError) as caught:
        shardplan.plan(
            run_mlp_step,
            [make_shape(8192, 8192)],
            make_shape(8, 8192),
            cluster="h100:8",
            memory_limit="10MB",
        )
    for part in ("10 MB", "smallest found needs", "params[0]", "33.6 MB", "donate", "more devices"):
        assert part in str(caught.value)


def test_same_input_gives_the_same_plan():
    args = [make_shape(1024, 1024)] * 6, make_shape(4096, 1024)
    first, second = (
        shardplan.plan(run_mlp_step, *args, cluster="a100:16", memory_limit="24MB")
        for _ in range(2)
    )
    assert [c[:-1] for c in first.collectives] == [c[:-1] for c in second.collectives]
    assert 0 <= first.gap < 0.5
