"""The executed program overlaps collectives with compute as the schedule predicts."""

import jax
import jax.numpy as jnp
from harness import assert_same, check_parallelized, make_slow_cluster, sample_normal

import shardplan
from shardplan.ops_info.collective_matmul import AllGatherMatmul, MatmulReduceScatter
from shardplan.schedule.program import OptimizationBarrier, is_collective, is_matmul

OVERLAPPING = make_slow_cluster(4)
OVERLAPPING["device"] |= {"overlaps": True, "memory_bandwidth": 1e11, "kernel_latency": 1e-9}
OVERLAPPING["levels"][0]["bandwidth"] = 5e6


def gather_weight(w):
    return shardplan.shard(shardplan.shard(w, (4, 1)), (1, 1))


def test_a_matmul_overlaps_its_own_gather_and_reduce_scatter():
    def apply_block(x, up, down):
        x = shardplan.shard(jnp.sin(x), (1, 4, 1))
        hidden = shardplan.shard(x @ shardplan.shard(up, (1, 4)), (1, 1, 4))
        return shardplan.shard(jnp.tanh(hidden) @ shardplan.shard(down, (4, 1)), (1, 4, 1))

    args = sample_normal(2, 256, 32), sample_normal(32, 256) / 6, sample_normal(256, 32)
    plan = check_parallelized(apply_block, *args, cluster=OVERLAPPING)
    rings = [type(kernel.shard) for kernel, _ in plan.schedule.iter_kernels() if is_matmul(kernel)]
    assert rings == [AllGatherMatmul, MatmulReduceScatter]
    assert plan.step_seconds < plan.compute_seconds + plan.comm_seconds / 10


def test_a_weight_is_prefetched_with_a_barrier_before_the_previous_matmul():
    def apply_layers(x, weights):
        for w in weights:
            x = shardplan.shard(jnp.tanh(shardplan.shard(x, (4, 1)) @ gather_weight(w)), (4, 1))
        return x

    weights = [sample_normal(32, 32, seed=i) / 6 for i in range(6)]
    plan = check_parallelized(apply_layers, sample_normal(128, 32), weights, cluster=OVERLAPPING)
    steps = plan.schedule.program.instructions
    matmuls = [i for i, step in enumerate(steps) if is_matmul(step)]
    gathers = [i for i, step in enumerate(steps) if is_collective(step)]
    assert len(gathers) == 6 and all(a < b for a, b in zip(gathers[1:], matmuls))
    lowered = (
        shardplan.parallelize(apply_layers, OVERLAPPING)
        .lower(sample_normal(128, 32), weights)
        .as_text()
    )
    assert (
        lowered.count("optimization_barrier")
        == sum(isinstance(s, OptimizationBarrier) for s in steps)
        == 6
    )
    assert plan.step_seconds < plan.compute_seconds + plan.comm_seconds / 4


def test_a_scan_prefetches_the_next_iterations_weights():
    def apply_layers(x, weights, reverse):
        def apply_layer(x, w):
            return shardplan.shard(
                jnp.tanh(shardplan.shard(x, (4, 1)) @ gather_weight(w)), (4, 1)
            ), x[0]

        return jax.lax.scan(apply_layer, x, weights, reverse=reverse)

    args = sample_normal(128, 32), sample_normal(12, 32, 32) / 6
    for reverse in False, True:
        step = shardplan.parallelize(apply_layers, OVERLAPPING, static_argnums=2)
        plan = step.plan(*args, reverse)
        assert plan.step_seconds < plan.compute_seconds + plan.comm_seconds / 2
        assert_same(step(*args, reverse), apply_layers(*args, reverse), 1e-4)
