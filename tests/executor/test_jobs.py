"""Sharded initialization, per-process batches, checkpoint resharding and multi-process jobs."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from harness import assert_same, compute_work_fraction, make_slow_cluster, sample_normal
from jax.extend.random import threefry2x32_p
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from processes import run_job

import shardplan
from shardplan.device_kernels.threefry import multiply_high
from shardplan.executor.memory_limit import get_compiled_peak

KEY, X = jax.random.key(7), sample_normal(16, 32)
HUGE_SHAPE = 32768, 262144


def init_state(key):
    first, second = jax.random.split(key)
    w = jax.nn.initializers.lecun_normal()(first, (32, 64))
    return {"w": w, "momentum": jnp.zeros_like(w), "count": jnp.zeros((), int), "key": second}


def compute_loss(w, x):
    return jnp.tanh(x @ w).mean()


def run_train_step(state, x):
    key, subkey = jax.random.split(state["key"])
    loss, grad = jax.value_and_grad(compute_loss)(
        state["w"], x + jax.random.normal(subkey, x.shape)
    )
    momentum = 0.9 * state["momentum"] + grad
    new = {"w": state["w"] - momentum, "momentum": momentum, "count": state["count"] + 1}
    return new | {"key": key}, loss


SHAPES = jax.eval_shape(init_state, KEY), X


@pytest.fixture(scope="module")
def step():
    return shardplan.parallelize(run_train_step, make_slow_cluster(2, 4), donate_argnums=0)


def make_sharding(*spec):
    return NamedSharding(Mesh(jax.devices()[:8], "x"), PartitionSpec(*spec))


def test_initialize_gives_one_devices_values_in_the_plans_layouts(step):
    plan = step.plan(*SHAPES)
    for like in plan.abstract_args[0], plan.in_shardings[0]:
        state = shardplan.initialize(init_state, KEY, like=like)
        assert jax.tree.map(lambda x: x.sharding, state) == plan.in_shardings[0]
        assert state["w"].addressable_shards[0].data.size == 32 * 64 // 8
        assert_same(state, init_state(KEY))


def test_evaluation_shares_the_weights_layout(step):
    plan = step.plan(*SHAPES)
    layout = plan.in_shardings[0]["w"]
    other = shardplan.parallelize(compute_loss, plan.cluster, in_shardings=(layout, None))
    state, _ = step(init_state(KEY), X)
    assert other.plan(state["w"], X).in_shardings[0].is_equivalent_to(layout, 2)
    assert compute_work_fraction(other.plan(state["w"], X)) < 0.2
    assert_same(other(state["w"], X), compute_loss(np.asarray(state["w"]), X))


@pytest.mark.parametrize("spec", [("x",), (None, "x")])
def test_a_huge_weight_is_initialized_in_little_more_than_its_shard(spec):
    initializer = shardplan.parallelize(
        lambda key: jax.nn.initializers.lecun_normal()(key, HUGE_SHAPE),
        "h100:8",
        out_shardings=make_sharding(*spec),
    )
    assert (
        get_compiled_peak(initializer.lower(KEY).compile())
        < 1.1 * HUGE_SHAPE[0] * HUGE_SHAPE[1] * 4 / 8
    )


def test_bits_beyond_two_to_the_32_are_the_hashes_of_their_positions():
    """The compiler computes only the entries that are read."""
    shape, rows, columns = (32768, 262152), slice(4095, None, 4096), slice(-3, None)
    sampler = shardplan.parallelize(
        lambda key: jax.random.bits(key, shape), "h100:8", out_shardings=make_sharding("x")
    )
    corner = jax.shard_map(
        lambda bits: bits[rows, columns],
        mesh=make_sharding().mesh,
        in_specs=PartitionSpec("x"),
        out_specs=PartitionSpec("x"),
    )
    compiled = jax.jit(lambda key: corner(sampler(key))).lower(KEY).compile()
    assert get_compiled_peak(compiled) < 2**20

    def hash_positions(positions):
        argv = (np.uint32(positions >> 32), np.uint32(positions & 0xFFFFFFFF))
        return jnp.bitwise_xor(*threefry2x32_p.bind(*jax.random.key_data(KEY), *argv))

    assert_same(hash_positions(np.arange(6).reshape(2, 3)), jax.random.bits(KEY, (2, 3)))
    positions = np.arange(shape[0])[rows, None] * shape[1] + np.arange(shape[1])[columns]
    assert positions.max() > 2**33
    assert_same(compiled(KEY), hash_positions(positions))


@pytest.mark.parametrize("factor", [0, 1, 262152, 0x89ABCDEF, 2**32 - 1])
def test_high_word(factor):
    x = np.append(np.random.default_rng(0).integers(0, 2**32, 999), 2**32 - 1).astype("uint64")
    actual = multiply_high(x.astype("uint32"), np.uint32(factor))
    np.testing.assert_array_equal(actual, x * np.uint64(factor) >> 32)


def test_checkpoint_from_eight_devices_resumes_on_two(step, tmp_path):
    state = shardplan.initialize(init_state, KEY, like=step.plan(*SHAPES).abstract_args[0])
    state, _ = step(state, X)
    smaller = shardplan.parallelize(run_train_step, make_slow_cluster(2), donate_argnums=0)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        resumed = checkpointer.restore(tmp_path / "state", smaller.plan(*SHAPES).abstract_args[0])
    assert [shard.data.size for shard in resumed["w"].addressable_shards] == [32 * 32] * 2
    expected = jax.jit(run_train_step)(jax.jit(run_train_step)(init_state(KEY), X)[0], X)
    assert_same(smaller(resumed, X), expected)
    assert_same(step(state, X), expected)


def test_batch_along_another_axis():
    like = {"x": jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=make_sharding(None, "x"))}
    assert shardplan.local_rows(like, axis=1).tolist() == list(range(32))
    batch = shardplan.global_batch({"x": X.astype("float64")}, like, axis=1)
    assert batch["x"].sharding == like["x"].sharding
    assert_same(batch, {"x": X})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda s, x: shardplan.initialize(init_state, KEY, like=x),
            "returns 4 arrays, but `like` has 1",
        ),
        (lambda s, x: shardplan.initialize(lambda: X.T, like=x), r"\[32, 16\], but .*\[16, 32\]"),
        (
            lambda s, x: shardplan.initialize(init_state, KEY, like=SHAPES[0]),
            "each array a sharding",
        ),
        (lambda s, x: shardplan.local_rows(s), "same number of rows"),
        (lambda s, x: shardplan.local_rows(x.sharding), "shapes and shardings"),
        (lambda s, x: shardplan.global_batch(X[:8], x), r"\[8, 32\], but process 0 holds"),
    ],
)
def test_invalid_input_is_named_in_the_error(step, call, message):
    with pytest.raises(shardplan.ShardplanError, match=message):
        call(*step.plan(*SHAPES).abstract_args)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    first, second = run_job("two_hosts.py", 2, tmp_path_factory.mktemp("hosts"), timeout=180)
    return {key: (first[key], second.get(key)) for key in first}


def test_a_callback_that_fails_in_one_process_raises_in_both(reports):
    assert all("ZeroDivisionError" in message for message in reports["callback"])


def test_two_processes_feed_their_own_rows_and_match_one_device(reports):
    assert reports["rows"] == (list(range(32)), list(range(32, 64)))
    assert reports["levels"] == ([2, 4], [2, 4])
    expected = jnp.tanh(
        sample_normal(64, 16) @ jax.random.normal(jax.random.key(0), (16, 16))
    ).sum()
    np.testing.assert_allclose(reports["losses"], expected, rtol=1e-4)
    w = jax.random.normal(jax.random.key(0), (16, 16))
    gradients = jax.grad(lambda w: jnp.tanh(sample_normal(64, 16) @ w).sum())(w)
    np.testing.assert_allclose(reports["slope"], jnp.abs(gradients).sum(), rtol=1e-4)


def test_the_first_process_breaks_a_tie(reports):
    assert reports["ties"][0] == reports["ties"][1]
    assert reports["ties"][1][0] == reports["own plan"][0]


def test_all_search_again_if_one_compiles_too_large(reports):
    assert reports["compiled"][0] == reports["compiled"][1]
    assert reports["limits"][0] == reports["limits"][1] and len(reports["limits"][0]) == 2


@pytest.mark.parametrize(
    ("case", "messages"),
    [
        ("shape", ["x is float32[32,16] in process 0, but float32[64,16] in process 1"] * 2),
        ("function", ["disagree on the plan: the function's fingerprint"] * 2),
        ("limit", ["disagree on the plan: the memory limit"] * 2),
        ("option", ["the option microbatches is None in process 0, but 1 in"] * 2),
        ("raises", ["process 1 could not plan: ZeroDivisionError", "ZeroDivisionError"]),
        ("file", ["process 1 could not plan: ShardplanError: cannot read", "cannot read"]),
        ("nothing fits", ["NoPlanFitsError: no plan fits"] * 2),
        ("few devices", ["for 4 devices, but the 2 processes have 8"] * 2),
        ("alone", ["waiting for the other processes to plan"]),
    ],
)
def test_processes_stop_with_a_message(reports, case, messages):
    for message, outcome in zip(messages, reports[case]):
        assert message in outcome
