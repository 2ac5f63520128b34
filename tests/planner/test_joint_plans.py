"""Joint plans: several functions use one layout for their shared arguments."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from harness import assert_same, compute_work_fraction, make_slow_cluster, sample_normal
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan
from shardplan.executor import jitted

CLUSTER = make_slow_cluster(2, 4)


def make_shape(*sizes):
    return jax.ShapeDtypeStruct(sizes, "bfloat16")


def run_forward(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return x


def compute_loss(params, x):
    return (run_forward(params, x) ** 2).mean()


def run_train_step(state, x):
    grads = jax.grad(compute_loss)(state["params"], x)
    velocity = [0.9 * v + g for v, g in zip(state["speed"], grads)]
    return {"params": [w - v for w, v in zip(state["params"], velocity)], "speed": velocity}


@pytest.fixture
def forbid_resharding(monkeypatch):
    monkeypatch.setattr(
        jitted, "reshard_array", lambda x, _: pytest.fail(f"{x.shape} was resharded")
    )


def test_training_and_evaluation_run_on_the_same_arrays(forbid_resharding):
    state = {
        key: [sample_normal(32, 32, seed=i) / 6 for i in range(2)] for key in ("params", "speed")
    }
    x, row = sample_normal(64, 32), sample_normal(1, 32)
    step = shardplan.parallelize(run_train_step, donate_argnums=0)
    functions = {"train": (step, (state, x)), "score": (run_forward, (state["params"], row))}
    joint_steps = shardplan.parallelize_together(functions, CLUSTER, calls={"score": 100})
    assert max(map(compute_work_fraction, joint_steps.plan.values())) <= 0.25
    assert joint_steps["train"].plan(state, x) is joint_steps.plan["train"]
    velocities = joint_steps.plan["train"].schedule.program.arguments[2:]
    assert joint_steps.plan.get_other_bytes("score") == sum(buffer.nbytes for buffer in velocities)

    placed, expected = jax.device_put(state, joint_steps.plan["train"].in_shardings[0]), state
    for rows in (
        row,
        sample_normal(16, 32),
    ):  # A new shape is planned on first use, with the same layout.
        placed, expected = joint_steps["train"](placed, x), jax.jit(run_train_step)(expected, x)
        assert_same(
            joint_steps["score"](placed["params"], rows), run_forward(expected["params"], rows)
        )


def test_a_result_is_produced_in_the_layout_of_its_consumer(forbid_resharding):
    def fill_cache(w, x):
        return {"rows": x @ w}

    def read_cache(w, cache):
        return jnp.sort(cache["rows"] @ w, axis=0)

    w, x = sample_normal(16, 16), sample_normal(64, 16)
    functions = {"fill": (fill_cache, (w, x)), "read": (read_cache, (w, {"rows": x.copy()}))}
    joint_steps = shardplan.parallelize_together(functions, CLUSTER)
    assert joint_steps.plan["fill"].out_specs == joint_steps.plan["read"].in_specs[1]
    assert max(map(compute_work_fraction, joint_steps.plan.values())) <= 0.25
    assert_same(joint_steps["read"](w, joint_steps["fill"](w, x)), read_cache(w, fill_cache(w, x)))


def test_the_layout_follows_the_calls_and_not_the_order():
    w = make_shape(8192, 8192)
    functions = {
        "columns": (lambda w: jnp.sort(w, axis=0), (w,)),
        "rows": (lambda w: jnp.sort(w, axis=1), (w,)),
    }
    for frequent, spec in ("columns", P(None, "x")), ("rows", P("x", None)):
        joint = shardplan.plan_together(functions, "h100:8", "130MB", calls={frequent: 10})
        assert [plan.in_specs for plan in joint.values()] == [(spec,)] * 2
        assert joint[frequent].wire_bytes == 0
        assert joint.total_seconds == sum(
            plan.step_seconds * (10 if name == frequent else 1) for name, plan in joint.items()
        )


def test_one_functions_state_counts_towards_the_others_peak():
    params, x, cache = (
        [make_shape(4096, 4096)] * 4,
        make_shape(2**17, 4096),
        make_shape(2**18, 4096),
    )
    update = shardplan.parallelize(lambda params, cache: cache + params[0][0], donate_argnums=1)
    functions = {"long": (run_forward, (params, x)), "bump": (update, (params, cache))}
    unlimited = shardplan.plan_together(functions, "h100:8")
    assert unlimited.get_other_bytes("long") == 2**18 * 4096 * 2 / 8
    limited = shardplan.plan_together(functions, "h100:8", unlimited.peak_bytes * 0.9)
    assert (
        limited["long"].peak_bytes + limited.get_other_bytes("long") <= unlimited.peak_bytes * 0.9
    )
    with pytest.raises(shardplan.NoPlanFitsError, match="other functions' arguments take"):
        shardplan.plan_together(functions, "h100:8", "400MB")


def test_training_recomputes_or_accumulates_to_fit_the_limit():
    state = {key: [make_shape(512, 512)] * 6 for key in ("params", "speed")}
    step = shardplan.parallelize(run_train_step, donate_argnums=0)
    functions = {
        "score": (compute_loss, (state["params"], make_shape(2**15, 512))),
        "train": (step, (state, make_shape(2**16, 512))),
    }
    unlimited = shardplan.plan_together(functions, "h100:8")
    limited = shardplan.plan_together(functions, "h100:8", unlimited.peak_bytes * 0.6)
    assert limited.fits and (
        limited["train"].microbatches > 1 or limited["train"].recomputed_kernels
    )


def test_slicing_a_stored_weight_for_a_matmul_costs_a_copy():
    w, x = make_shape(16384, 16384), make_shape(8, 16384)
    mesh = jax.sharding.Mesh(jax.devices()[:8], ("d",))

    def estimate_seconds(spec):
        pins = NamedSharding(mesh, spec), None
        return shardplan.plan(
            lambda w, x: x @ w, w, x, cluster="h100:8", in_shardings=pins
        ).step_seconds

    assert estimate_seconds(P()) > 2.5 * estimate_seconds(P(None, "d"))


def test_nnx_modules_are_shared_and_updated(forbid_resharding):
    def halve_kernel(model, x):
        model.kernel[...] = model.kernel[...] * 0.5
        return model(x).sum()

    model, x = nnx.Linear(32, 32, rngs=nnx.Rngs(0)), sample_normal(64, 32)
    expected = model(x[:1]) * 0.5
    functions = {"shrink": (halve_kernel, (model, x)), "apply": (lambda m, x: m(x), (model, x[:1]))}
    joint_steps = shardplan.parallelize_together(functions, CLUSTER)
    assert max(map(compute_work_fraction, joint_steps.plan.values())) <= 0.25
    joint_steps["shrink"](model, x)
    assert_same(joint_steps["apply"](model, x[:1]), expected)


def test_invalid_input_is_named_in_the_error():
    w, mesh = make_shape(64, 64), jax.sharding.Mesh(jax.devices()[:8], ("d",))
    pair = {"a": (jnp.sin, (w,)), "b": (jnp.cos, (w,))}

    def make_entry(**options):
        return shardplan.parallelize(lambda w: w * 2, **options), (w,)

    pinned = {
        name: make_entry(in_shardings=NamedSharding(mesh, spec))
        for name, spec in (("a", P("d")), ("b", P(None, "d")))
    }
    for functions, calls, message in [
        ([jnp.sin], None, "by name"),
        ({"a": jnp.sin}, None, "a function and a tuple"),
        (pair, {"c": 1}, "unknown function in `calls` 'c'"),
        (pair, {"a": 0}, "above 0"),
        (pair | {"b": (jnp.cos, (make_shape(64, 64),))}, None, "share no argument"),
        (pair | {"b": make_entry(stages=2)}, None, "cannot be pipelines"),
        (pinned, None, "different layouts"),
    ]:
        with pytest.raises(shardplan.ShardplanError, match=message):
            shardplan.plan_together(functions, "h100:8", calls=calls)
