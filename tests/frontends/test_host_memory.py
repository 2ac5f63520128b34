"""The user's host offloading is preserved: it frees device memory, and its copies take time."""

import jax
import jax.numpy as jnp
import pytest
from harness import assert_same, check_parallelized, make_slow_cluster, sample_normal
from jax import lax
from jax.experimental import compute_on
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import shardplan

Space = jax.memory.Space
X, W = sample_normal(16, 32), sample_normal(32, 32) / 6
# The host bandwidth equals the memory bandwidth, so that sharding the copies also saves time.
CLUSTER = make_slow_cluster(8)
CLUSTER["device"]["host_bandwidth"] = 1e8


def make_host_sharding(*spec):
    mesh = Mesh(jax.devices()[:8], ("d",))
    return NamedSharding(mesh, PartitionSpec(*spec), memory_kind="pinned_host")


def apply_momentum(w, m, x):
    m = 0.9 * jax.device_put(m, Space.Device) + jax.grad(lambda w: jnp.tanh(x @ w).var())(w)
    return w - m, jax.device_put(m, Space.Host)


def list_host_copies(plan):
    return [k for k, _ in plan.schedule.iter_kernels() if "host" in k.node.op.name]


@pytest.mark.parametrize("pinned", [False, True])
def test_state_stays_on_the_host(pinned):
    step = shardplan.parallelize(
        apply_momentum,
        CLUSTER,
        in_shardings=(None, make_host_sharding("d") if pinned else None, None),
    )
    actual = step(W, W if pinned else jax.device_put(W, make_host_sharding("d")), X)
    assert [y.sharding.memory_kind for y in actual] == ["device", "pinned_host"]
    assert_same(step(*actual, X), apply_momentum(*apply_momentum(W, W, X), X))
    plan = step.plan(*actual, X)
    assert plan.in_shardings[1].memory_kind == "pinned_host"
    assert plan.schedule.program.arguments[1].nbytes == 0
    assert [k.seconds for k in list_host_copies(plan)] == pytest.approx(
        [W.nbytes / 8 / 1e8 + 2e-6] * 2
    )


def test_shardings_alone_offload_and_hosts_exchange_through_their_devices():
    options = {
        "in_shardings": (make_host_sharding("d"), make_host_sharding("d")),
        "out_shardings": make_host_sharding(None, "d"),
    }
    step = shardplan.parallelize(lambda x, w: (x @ w, x), CLUSTER, **options)
    actual = step(X, W)
    assert_same(actual, (X @ W, X))
    assert all(y.sharding.is_equivalent_to(make_host_sharding(None, "d"), 2) for y in actual)
    # x is copied in once for the matmul, and in and out again to change its layout.
    assert step.plan(X, W).compute_seconds > (4 * X.nbytes + W.nbytes) / 8 / 1e8


def make_gradient_fn(policy):
    layer = jax.checkpoint(lambda h, w: (h + jnp.sin(h @ w), None), policy=policy)
    return jax.grad(lambda ws, x: (lax.scan(layer, x, ws)[0] ** 2).mean())


def test_an_offloading_policy_trades_memory_for_time():
    offload = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    assert (
        len(
            list_host_copies(
                check_parallelized(make_gradient_fn(offload), sample_normal(3, 32, 32) / 6, X)
            )
        )
        == 2
    )
    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(32, 512, 512), (2**18, 512)]]
    offloaded, saved = (
        shardplan.plan(make_gradient_fn(policy), *shapes, cluster="h100:8", recompute="as-written")
        for policy in (offload, jax.checkpoint_policies.dots_saveable)
    )
    stacked = 32 * 2**18 * 512 * 4 / 8
    assert saved.peak_bytes - offloaded.peak_bytes == pytest.approx(stacked, rel=0.1)
    assert offloaded.step_seconds > stacked / 50e9


def test_emulated_devices_are_not_charged_for_host_memory():
    offload = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(32, 64, 64), (8192, 64)]]
    step = shardplan.parallelize(
        make_gradient_fn(offload), "cpu:8", memory_limit="14MB", microbatches=1
    )
    assert step.lower(*shapes).compile().memory_analysis().temp_size_in_bytes > 14e6


def test_only_the_slice_of_a_host_array_is_copied_to_the_device():
    def run_program(ws, x):
        return lax.fori_loop(0, 4, lambda i, h: h @ jax.device_put(ws[i], Space.Device), x)

    ws = jnp.asarray(sample_normal(4, 32, 32) / 6)
    step = shardplan.parallelize(run_program, CLUSTER)
    assert_same(step(jax.device_put(ws, make_host_sharding()), X), run_program(ws, X))
    assert step.plan(jax.device_put(ws, make_host_sharding()), X).peak_bytes < ws.nbytes / 2


def test_host_computation_stays_on_the_host_and_has_a_transfer_cost():
    sine = compute_on.compute_on(
        jnp.sin, compute_type="device_host", out_memory_spaces=Space.Device
    )
    step = shardplan.parallelize(lambda x, w: jnp.sin(x @ w) + sine(x @ w), "h100:8")
    args = jax.ShapeDtypeStruct((2**16, 32), "float32"), W
    assert step.lower(*args).as_text().count('_xla_compute_type = "host"') == 1
    assert step.plan(*args).step_seconds > 2 * 2**16 * 32 * 4 / 8 / 50e9
