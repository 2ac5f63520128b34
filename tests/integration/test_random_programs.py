"""Random programs under random valid plans give one device's results."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    ALL_STRATEGIES,
    assert_same,
    assert_same_bits,
    compute_work_fraction,
    count_declared_collectives,
    count_lowered_collectives,
    make_random_plan,
    sample_cases,
)
from random_programs import DTYPES, INDEX_TYPES, sample_arithmetic_program, sample_movement_program
from random_rewrites import draw_rewritten_graph

from shardplan.executor.sharded import ShardedFunction

MESHES = [(2, 2), (4,), (2, 3), (3, 4)]


def sample_padding(rng, size):
    """Pads `size`, the nearby sizes of slices and ghost cells, or the square of `size`."""
    nearby_sizes = range(max(size - 2, 1), size + 5)
    paddings = [
        {n: n + -n % 12 for n in nearby_sizes},
        dict.fromkeys(nearby_sizes, 24),
        {size: 24, size * size: 24 * size},
        dict.fromkeys(rng.sample(nearby_sizes, 2), 24),
    ]
    return rng.choice(paddings + [{}] * 4 * (size == 12)) if size else {1: 12}


def run_under_a_random_plan(rng, fn, args):
    mesh, padding = rng.choice(MESHES), sample_padding(rng, len(args[0]))
    plan = make_random_plan(rng, fn, args, mesh, padding, draw_rewritten_graph)
    lowered = jax.jit(ShardedFunction(plan)).lower(*args)
    sent, declared = (
        count_lowered_collectives(lowered),
        count_declared_collectives(plan.collectives, plan.matrix),
    )
    # JAX eliminates ops whose only user is an empty slice.
    has_empty = any(not y.size for k, _ in plan.schedule.iter_kernels() for y in k.node.op.outputs)
    assert sent == declared or (has_empty and sent <= declared)
    return plan, lowered.compile()(*args)


@pytest.mark.parametrize("seed", range(400 if ALL_STRATEGIES else 10))
def test_arithmetic_matches_one_device(seed):
    rng = random.Random(seed)
    fn, args = sample_arithmetic_program(rng, rng.choice([12, 11, 13]))
    plan, actual = run_under_a_random_plan(rng, fn, args)
    assert compute_work_fraction(plan) < 1 or len(args[0]) != 12
    assert_same(actual, jax.jit(fn)(*args), 1e-3)


def canonicalize_floats(x):
    """XLA's CPU backend runs even a select or scatter of these types in a wider one.

    That resets the payloads of NaNs, and at some shapes flushes subnormals, on one device too.
    """
    if x.dtype not in (jnp.bfloat16, jnp.float8_e5m2):
        return x
    x = np.asarray(x, "float32")
    return np.where(
        np.isnan(x), np.nan, np.where(abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)
    )


def check_moves(seed, dtype):
    """Returns whether any op was sharded."""
    rng = random.Random(f"{seed} {dtype}")
    index_type, size = rng.choice(INDEX_TYPES), rng.choice([0, 1, 7, 11, 11, 12, 12, 13, 13, 13])
    with jax.enable_x64("64" in dtype.replace("complex64", "") + index_type):
        fn, args = sample_movement_program(rng, size, dtype, index_type)
        plan, actual = run_under_a_random_plan(rng, fn, args)
        assert_same_bits(canonicalize_floats(actual), canonicalize_floats(jax.jit(fn)(*args)))
    return any(any(kernel.shard.strategy.axes) for kernel, _ in plan.schedule.iter_kernels())


@pytest.mark.parametrize("dtype", sample_cases(DTYPES, 10))
def test_moves_keep_every_bit(dtype):
    seeds = iter(range(1000))
    for _ in range(50 if ALL_STRATEGIES else 1):
        while not check_moves(next(seeds), dtype):
            pass
