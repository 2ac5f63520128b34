"""JAX's test harnesses for its primitives match one device when their inputs are sharded.

With SHARDPLAN_ALL_STRATEGIES=1, every harness runs, and `pytest -s` prints the counts.
"""

import random
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import ALL_STRATEGIES, assert_same, make_random_plan, make_slow_cluster, sample_cases

import shardplan
from shardplan.executor.sharded import ShardedFunction

PARTS = 20 if ALL_STRATEGIES else 1
CLUSTER = make_slow_cluster(2, 2)


def compute_tolerance(arrays):
    floats = [x.dtype for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]
    return max([1e-4, *(4 * float(jnp.finfo(dtype).eps) for dtype in floats)])


def sample_shard_counts(seed, shape):
    """Returns 4 shards over one or two dimensions. Indivisible dimensions get padded."""
    rng, cuts = random.Random(seed), [1] * len(shape)
    for _ in range(2):
        cuts[rng.choice([dim for dim, size in enumerate(shape) if size > 1] or [0])] *= 2
    return tuple(cuts)


def is_split(plan):
    kernels = (kernel for kernel, _ in plan.schedule.iter_kernels())
    model_kernels = (k for k in kernels if k.node.op.name not in ("shard", "resize", "mask"))
    return any(any(kernel.shard.strategy.axes) for kernel in model_kernels)


def run_harness(harness):
    rng = random.Random(harness.fullname)
    args = harness.dyn_args_maker(np.random.RandomState(0))
    try:
        expected = jax.jit(harness.dyn_fun)(*args)
    except Exception:
        return "fails under jax.jit"

    def shard_randomly(x):
        seed = f"{harness.fullname} {x.shape}"
        return shardplan.shard(x, sample_shard_counts(seed, x.shape)) if x.ndim and x.size else x

    def run_program(*xs):
        return harness.dyn_fun(*jax.tree.map(shard_randomly, xs))

    max_error = compute_tolerance(map(jnp.asarray, jax.tree.leaves((args, expected))))
    step = shardplan.parallelize(run_program, cluster=CLUSTER)
    assert_same(step(*args), expected, max_error)
    if is_split(searched := step.plan(*args)):
        return "equal, split by the search"
    # An in-place update is so cheap that the search replicates its tiny operands.
    ops = (kernel.node.op for kernel, _ in searched.schedule.iter_kernels())
    sizes = {size for op in ops for x in (*op.inputs, *op.outputs) for size in x.shape if size > 1}
    padding = {**searched.graph.padding, **{size: size + -size % 4 for size in sizes if size % 4}}
    plans = (make_random_plan(rng, run_program, args, (2, 2), padding) for _ in range(8))
    if not (plan := next(filter(is_split, plans), None)):
        return "equal, whole"
    assert_same(jax.jit(ShardedFunction(plan))(*args), expected, max_error)
    return "equal, split by force"


@pytest.mark.parametrize("part", range(PARTS))
def test_harnesses_match_one_device(part):
    from jax._src.internal_test_util.test_harnesses import all_harnesses

    counts, failures = Counter(), []
    for number, harness in enumerate(sample_cases(all_harnesses, 20)[part::PARTS], 1):
        try:
            counts[run_harness(harness) if harness.filter("cpu") else "not for CPUs"] += 1
        except Exception as error:
            failures.append(f"{harness.fullname}: {error!r:.300}")
        if number % 100 == 0:
            jax.clear_caches()
    print(dict(counts), *failures, sep="\n")
    assert not failures
    assert counts["equal, split by the search"] > counts["equal, whole"]
