"""`parallelize` behaves like `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, make_slow_cluster, sample_normal
from jax.experimental import checkify
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import shardplan
from shardplan.executor import parallelized, plan_source
from shardplan.planner.search_options import SearchOptions

CLUSTER = make_slow_cluster(8)
X, W = sample_normal(16, 32), sample_normal(32, 32)


def train(state, batch, rate=0.1):
    grads = jax.grad(lambda p: jnp.tanh(batch["x"] @ p["w"] + p["b"]).mean())(state)
    return batch["x"].sum(), jax.tree.map(lambda p, g: p - rate * g, state, grads)


@pytest.fixture
def searches(monkeypatch):
    calls, search = [], plan_source.search_plan
    monkeypatch.setattr(
        plan_source, "search_plan", lambda *args: calls.append(args) or search(*args)
    )
    return calls


@pytest.mark.parametrize("donated", [(), (0,)])
def test_state_keeps_its_layout_and_is_planned_once(searches, donated):
    step = shardplan.parallelize(train, cluster=CLUSTER, donate_argnums=donated)
    state = expected = {"w": W, "b": W[0]}
    for _ in range(3):
        before = state
        _, state = step(state, {"x": X})
        _, expected = train(expected, {"x": X})
    assert_same(state, expected)
    assert len(searches) == 1
    assert before["w"].is_deleted() == bool(donated)
    assert before["w"].sharding == state["w"].sharding
    assert not state["w"].sharding.is_fully_replicated


def test_one_search_per_signature(searches):
    step = shardplan.parallelize(lambda x, power: (x @ x.T) ** power, CLUSTER, static_argnums=1)
    for x, power in [(X, 1), (X, 1), (W, 1), (X, 2), (X.astype("float64"), 1), (W, 1), (X, 2)]:
        assert_same(step(x, power), ((x @ x.T) ** power).astype("float32"))
    assert len(searches) == 3


def test_keywords_defaults_and_python_scalars():
    @shardplan.parallelize(cluster=CLUSTER, static_argnames="mode")
    def scaled(x, scale=2.0, *, shift=0, mode="sin"):
        """Kept."""
        return getattr(jnp, mode)(x) * scale + shift

    assert_same(scaled(X), np.sin(X) * 2)
    assert_same(scaled(X, 3), np.sin(X) * 3)
    assert_same(scaled(x=X, shift=1.0, mode="cos"), np.cos(X) * 2 + 1)
    assert_same(scaled(X, 4.0), np.sin(X) * 4)
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Kept.")


def test_arrays_committed_elsewhere_are_moved():
    step = shardplan.parallelize(jnp.matmul, cluster=CLUSTER)
    other_sharding = NamedSharding(Mesh(jax.devices()[8:12], "a"), PartitionSpec(None, "a"))
    for destination in (None, jax.devices()[20], other_sharding):
        result = step(jax.device_put(X, destination), W)
        assert_same(result, X @ W)
    assert len(result.sharding.device_set) == 8


def test_lower_and_compile_from_shapes():
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (X, W)]
    compiled = shardplan.parallelize(jnp.matmul, cluster=CLUSTER).lower(*shapes).compile()
    assert_same(compiled(X, W), X @ W)
    assert not compiled.output_shardings.is_fully_replicated


def test_inside_jit_and_with_a_context_mesh():
    step = shardplan.parallelize(jnp.matmul, cluster=CLUSTER)
    assert_same(step(X, W), X @ W)
    assert_same(jax.jit(lambda x: step(x, W) + 1)(X), X @ W + 1)
    with jax.set_mesh(Mesh(np.array(jax.devices()[:8]).reshape(4, 2), ("a", "b"))):
        pinned = shardplan.parallelize(
            lambda x: jax.lax.with_sharding_constraint(x * 2, PartitionSpec("b", "a")), CLUSTER
        )
        for _ in range(2):
            assert_same(step(X, W), X @ W)
            assert pinned(X).addressable_shards[0].data.shape == (8, 8)


def test_gradient_for_a_closed_over_value():
    def compute_loss(w, transform):
        return transform(lambda x: jax.nn.relu(x @ w).sum())(X)

    assert_same(
        jax.grad(compute_loss)(W, shardplan.parallelize(cluster=CLUSTER)),
        jax.grad(compute_loss)(W, jax.jit),
    )


def test_settings_of_a_with_block_give_another_plan():
    def sample_and_multiply(key):
        return jax.random.normal(key, (16, 16)) @ X

    step, key = shardplan.parallelize(sample_and_multiply, CLUSTER), jax.random.key(0)
    assert_same(step(key), sample_and_multiply(key))
    with jax.threefry_partitionable(False):
        assert_same(step(key), sample_and_multiply(key))
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in step.lower(key).as_text()


def test_strict_settings_hold_for_the_users_code_only():
    def look_up_rows(table, ids):
        return jnp.sort(table[ids], 0).cumsum(0).argmax(0), table + table[0]

    args = sample_normal(33, 8), np.arange(16, dtype="int32")
    step = shardplan.parallelize(look_up_rows, CLUSTER)
    with jax.numpy_dtype_promotion("strict"):
        assert_same(step(*args), jax.jit(look_up_rows)(*args))
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        step(*args)


def test_debugging_settings():
    step = shardplan.parallelize(lambda x: jnp.log(x) if x.ndim else float(x), CLUSTER)
    assert np.isnan(step(X)).any()
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        step(X)
    with jax.disable_jit():
        assert step(jnp.ones(())) == 1


def test_cleared_caches_see_a_changed_closure():
    scale = 2
    step = shardplan.parallelize(lambda x: x * scale, CLUSTER)
    assert_same(step(X), 2 * X)
    scale = 3
    assert_same(step(X), 2 * X)
    jax.clear_caches()
    assert_same(step(X), 3 * X)


def test_weak_types_are_preserved():
    def scale_and_sum(x, scale):
        return x * scale, jnp.where(x > 0, 1.0, 0.0).cumsum(0)[1:], scale

    step, x = shardplan.parallelize(scale_and_sum, CLUSTER), X.astype("bfloat16")
    for scale in 2.0, np.float32(2), jnp.asarray(2.0):
        for actual, expected in zip(step(x, scale), jax.jit(scale_and_sum)(x, scale)):
            assert (actual.dtype, actual.weak_type) == (expected.dtype, expected.weak_type)


def test_nested_parallelize_is_planned_with_the_outer_function(searches):
    columns = NamedSharding(Mesh(jax.devices()[:8], "a"), PartitionSpec(None, "a"))
    inner = shardplan.parallelize(jnp.matmul, "h100:512", out_shardings=columns)
    outer = shardplan.parallelize(jax.jit(lambda x: inner(x, W) + 1), CLUSTER)
    result = outer(X)
    assert_same(result, X @ W + 1)
    assert len(searches) == 1 and result.sharding.is_equivalent_to(columns, 2)


def test_checkify_finds_one_devices_errors_and_no_others():
    def sum_checked_logs(x, ids):
        checkify.check((x < 9).all(), "too large: {}", x.max())
        return jnp.log(shardplan.shard(x, (8,)))[ids].sum()  # The padding's logarithm is no error.

    step, x, ids = (
        shardplan.parallelize(sum_checked_logs, CLUSTER),
        np.ones(61, "float32"),
        np.arange(8),
    )
    checks = checkify.all_checks
    parallel, reference = (jax.jit(checkify.checkify(f, checks)) for f in (step, sum_checked_logs))
    recorded = set()
    for args in (x, ids), (-x, ids), (x, ids + 60), (10 * x, ids):
        (error, actual), (expected_error, expected) = parallel(*args), reference(*args)
        assert error.get() == expected_error.get()
        assert_same(actual, expected)
        recorded.add(error.get())
    assert len(recorded) == 4 and None in recorded
    root = shardplan.parallelize(lambda x: jnp.sqrt(x).sum(), CLUSTER)
    assert "nan" in checkify.checkify(jax.grad(root), checks)(-X)[0].get()


def test_an_empty_array_obeys_any_pin():
    rows = NamedSharding(Mesh(jax.devices()[:8], "a"), PartitionSpec("a"))
    step = shardplan.parallelize(
        lambda x: shardplan.shard(x + 1, (8, None)), CLUSTER, in_shardings=rows, out_shardings=rows
    )
    assert step(jax.device_put(X[:, :0], rows)).shape == (16, 0)


@pytest.fixture
def compiles():
    recorded = []

    def record_compile(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            recorded.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_compile)
    yield recorded
    jax.monitoring.unregister_event_duration_listener(record_compile)


def test_one_compile_serves_the_check_and_every_call(compiles):
    step = shardplan.parallelize(train, CLUSTER, donate_argnums=0)
    state = {"w": W, "b": W[0]}
    jax.eval_shape(step, state, {"x": X})
    assert not compiles
    step.plan(state, {"x": X})
    for _ in range(2):
        _, state = step(state, batch={"x": X})
    step.lower(state, {"x": X}).compile()
    assert compiles == ["jit(train)"]


@pytest.mark.parametrize("outer", [jax.eval_shape, lambda f, x: jax.jit(f).lower(x)])
def test_the_compiled_memory_is_checked_even_after_a_traced_call(monkeypatch, outer):
    monkeypatch.setattr(parallelized, "get_compiled_peak", lambda compiled: 2**30)
    step = shardplan.parallelize(jnp.sin, CLUSTER, "16MiB")
    outer(step, X)
    for _ in range(2):
        with pytest.raises(shardplan.NoPlanFitsError, match=r"once compiled.*1.07 GB"):
            step(X)


def test_plan_keeps_a_parallelized_functions_options(searches):
    step = shardplan.parallelize(lambda x, n: x**n, CLUSTER, "1MB", static_argnums=1)
    plan = shardplan.plan(step, X, 2, donate_argnums=0)
    assert (plan.cluster, plan.memory_limit) == (step.plan(X, 2).cluster, 1e6)
    assert plan.graph.donated == {0}
    assert (
        shardplan.plan(
            shardplan.parallelize(jnp.sin, plan=shardplan.plan(jnp.sin, X, cluster="a100:2")), X
        ).cluster.name
        == "a100:2"
    )


def test_a_parallelized_function_can_be_planned_for_another_cluster(capsys):
    step = shardplan.parallelize(lambda x, n: x**n, CLUSTER, static_argnums=1)
    shardplan.explain(shardplan.plan(step, X, 2, cluster="h100:64"))
    assert "h100:64" in capsys.readouterr().out
    assert step.eval_shape(X, 2).shape == X.shape


def test_errors_of_tracing_name_the_users_argument():
    def signed(x, is_positive):
        return x if is_positive else -x

    with pytest.raises(TypeError, match=r"(?s)signed at .*test_parallelize.*argument is_positive"):
        shardplan.parallelize(signed, CLUSTER)(X, True)
    with pytest.raises(shardplan.ShardplanError, match="static_argnums"):
        shardplan.parallelize(jax.jit(signed, static_argnums=1), CLUSTER)(X, True)


def test_default_cluster_is_the_available_devices():
    assert len(shardplan.parallelize(jnp.sin)(sample_normal(240, 999)).sharding.device_set) == 24


def test_given_devices_are_used_in_their_order():
    devices = jax.devices()[15:7:-1]
    step = shardplan.parallelize(lambda x, w: jax.nn.relu(x @ w), CLUSTER, devices=devices)
    result = step(X, W)
    assert_same(result, np.maximum(X @ W, 0))
    assert list(result.sharding.mesh.devices.flat) == devices
    assert not result.sharding.is_fully_replicated
    assert jax.grad(lambda w: step(X, w).sum())(W).sharding.device_set == set(devices)
    assert shardplan.plan(jnp.sin, X, devices=devices[:2]).mesh.size == 2


def test_options_reach_the_search(searches):
    shardplan.parallelize(jnp.sin, CLUSTER, recompute="as-written", stages=np.int8(1))(X)
    assert searches[0][3] == SearchOptions("as-written", None, 1)


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({"cluster": "h100:64"}, (X,), "needs 64 devices, but JAX has 24.*emulate_devices"),
        ({"cluster": "h10:8"}, (X,), "did you mean 'h100'"),
        ({"memory_limit": "lots"}, (X,), "'lots'.*16GiB"),
        ({"devices": 4}, (X,), "devices is 4; give a list"),
        ({"devices": jax.devices()[:1] * 2}, (X,), "distinct"),
        ({"devices": jax.devices()[:2], "cluster": "h100:8"}, (X,), "has 8 devices, .* lists 2"),
        ({"recompute": "full"}, (X,), "recompute is 'full'; give 'auto'"),
        ({"microbatches": 0}, (X,), "microbatches is 0; give a whole number"),
        ({"stages": True}, (X,), "stages is True"),
        ({}, ({"name": "text"},), r"x\['name'\] is a str.*static_argnums"),
        ({"static_argnums": 0}, ([1],), "x is a list, which cannot be hashed"),
        ({"static_argnums": 3}, (X,), "static_argnums names argument 3"),
        ({"donate_argnames": "y"}, (X,), "donate_argnames names 'y'"),
        ({"in_shardings": (None, None)}, (X,), "in_shardings does not match"),
    ],
)
def test_invalid_input_is_named_in_the_error(options, args, message):
    with pytest.raises(shardplan.ShardplanError, match=message):
        shardplan.parallelize(lambda x: x, **options)(*args)
