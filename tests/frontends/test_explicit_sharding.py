"""Programs whose arrays carry their shardings in their types."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, compute_work_fraction, make_slow_cluster, sample_normal
from jax.sharding import AxisType, Mesh, NamedSharding, auto_axes, reshard
from jax.sharding import PartitionSpec as P

import shardplan

CLUSTER = make_slow_cluster(8)
X, W = sample_normal(16, 32), sample_normal(32, 32) / 6
parallelize = functools.partial(shardplan.parallelize, cluster=CLUSTER)


def make_shuffled_mesh(*kinds):
    devices = np.array(jax.devices())[[9, 3, 12, 5, 0, 7, 2, 10]].reshape(4, 2)
    return Mesh(devices, ("data", "model"), kinds or (AxisType.Explicit,) * 2)


MESH = make_shuffled_mesh()


def place_array(x, *spec, mesh=MESH):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def assert_as_under_jit(actual, expected):
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)
    assert_same(actual, expected, 1e-4)


VOCAB, WIDTH, HEADS, HEAD_WIDTH, HIDDEN = 64, 16, 4, 4, 32
LAYER = {
    "qkv": ((3, WIDTH, HEADS, HEAD_WIDTH), P(None, "data", "model")),
    "out": ((HEADS, HEAD_WIDTH, WIDTH), P("model", None, "data")),
    "gate_up": ((2, WIDTH, HIDDEN), P(None, "data", "model")),
    "down": ((HIDDEN, WIDTH), P("model", "data")),
}


def init_llama(key):
    def sample_weight(number, shape, spec):
        return jax.random.normal(jax.random.fold_in(key, number), shape, out_sharding=spec) / 4

    layer = {name: sample_weight(i, *entry) for i, (name, entry) in enumerate(LAYER.items())}
    return {"table": sample_weight(9, (VOCAB, WIDTH), P("model", "data")), **layer}


def compute_attention(q, k, v):
    angles = jnp.arange(q.shape[1])[:, None, None] * 0.3 ** jnp.arange(HEAD_WIDTH // 2)

    def apply_rope(x):
        a, b = jnp.split(x, 2, -1)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    scores = jnp.einsum("bshd,bthd->bhst", apply_rope(q), apply_rope(k))
    weights = jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -1e9))
    return jnp.einsum("bhst,bthd->bshd", weights, v)


def compute_llama_loss(params, tokens):
    def apply_rms_norm(x):
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)

    rows, heads = P("data"), P("data", None, "model")
    x = params["table"].at[tokens].get(out_sharding=rows)
    qkv = jnp.einsum(
        "bsw,cwhd->cbshd", apply_rms_norm(x), params["qkv"], out_sharding=P(None, *heads)
    )
    attention_output = auto_axes(compute_attention, out_sharding=heads)(*qkv)
    x += jnp.einsum("bshd,hdw->bsw", attention_output, params["out"], out_sharding=rows)
    gate, up = jnp.einsum(
        "bsw,cwf->cbsf", apply_rms_norm(x), reshard(params["gate_up"], P(None, None, "model"))
    )
    x += jnp.dot(jax.nn.silu(gate) * up, params["down"], out_sharding=rows)
    logits = jnp.einsum("bsw,vw->bsv", apply_rms_norm(x), params["table"], out_sharding=rows)
    labels = jax.nn.one_hot(jnp.roll(tokens, -1, 1), VOCAB)
    return -(jax.nn.log_softmax(logits) * labels).sum(-1).mean()


def train_llama(params, tokens):
    loss, grads = jax.value_and_grad(compute_llama_loss)(params, tokens)
    return jax.tree.map(lambda p, g: p - 0.5 * g, params, grads), loss


def test_a_llama_starts_sharded_and_trains_as_under_jit():
    with jax.set_mesh(MESH):
        tokens = place_array(np.random.default_rng(0).integers(0, VOCAB, (8, 8), "int32"), "data")
        params, expected = (jit(init_llama)(jax.random.key(0)) for jit in (parallelize, jax.jit))
        assert_as_under_jit(params, expected)
        step, reference = parallelize(train_llama, donate_argnums=0), jax.jit(train_llama)
        plan = step.plan(params, tokens)
        assert compute_work_fraction(plan) < 0.3
        assert plan.in_shardings[1].is_equivalent_to(tokens.sharding, 2)
        for _ in range(2):
            (params, loss), (expected, expected_loss) = (
                step(params, tokens),
                reference(expected, tokens),
            )
        assert_as_under_jit((params, loss), (expected, expected_loss))
        assert step.plan(*plan.abstract_args) is plan is step.plan(params, tokens)


def apply_layer(w, x):
    return jnp.tanh(x @ w)


@pytest.mark.parametrize("context", [MESH, None])
def test_transformations_keep_the_types(context):
    def apply_transforms(jit):
        w, x = place_array(W, None, "model"), place_array(X, "data")
        f = jit(apply_layer)
        return (
            f(w, x),
            jax.jit(lambda x: f(w * 2, x) + 1)(x),
            jax.vmap(f, (None, 1))(w, place_array(np.stack([X, -X], 1), "data")),
            jax.jvp(f, (w, x), (w, x)),
        )

    with jax.set_mesh(context):
        assert_as_under_jit(apply_transforms(parallelize), apply_transforms(jax.jit))


def test_a_gradient_has_its_arguments_type():
    def compute_loss(w, x):
        return jnp.tanh(jnp.dot(x, w, out_sharding=P("data"))).sum()

    with jax.set_mesh(MESH):
        args = place_array(W, "model"), place_array(X, "data")
        assert_as_under_jit(
            *(jax.grad(jit(compute_loss), (0, 1))(*args) for jit in (parallelize, jax.jit))
        )


def test_numpy_arguments_and_closed_over_arrays_give_results_on_the_callers_mesh():
    with jax.set_mesh(MESH):
        w, key = place_array(W, None, "model"), jax.random.key(1)

        def add_noise(x):
            return apply_layer(w, x) + jax.random.normal(key, x.shape), x

        actual = shardplan.parallelize(add_noise)(X)  # The mesh's devices are the cluster.
        assert_as_under_jit(actual, jax.jit(add_noise)(X))
        assert_same(actual[1] + place_array(X, "data"), 2 * X)


def test_code_that_jit_finds_ambiguous_is_planned_and_keeps_its_states_types():
    def update_table(state, ids):
        return {"table": state["table"].at[ids].add(1.0)}, state["table"][ids].sum(1)

    ids = np.arange(16, dtype="int32") * 5 % 32
    expected = jax.jit(update_table)({"table": W}, ids)
    with jax.set_mesh(MESH):
        args = {"table": place_array(W, "model")}, place_array(ids, "data")
        with pytest.raises(Exception, match="out_sharding"):
            jax.jit(update_table)(*args)
        actual = parallelize(update_table)(*args)
        assert_same(actual, expected)
        assert jax.typeof(actual[0]["table"]) == jax.typeof(args[0]["table"])


def test_reshard_is_a_pin_and_the_boundary_costs_nothing():
    with jax.set_mesh(MESH):
        x = place_array(X, ("data", "model"))
        hlo_text = parallelize(jnp.sin).lower(x).compile().as_text()
        assert not any(name in hlo_text for name in ("all-", "collective-"))
        round_trip = parallelize(
            lambda x: reshard(jnp.sin(reshard(x, P(None, ("data", "model")))), x.aval.sharding)
        )
        assert [c.kind for c in round_trip.plan(x).collectives] == ["all-to-all"] * 2


def test_state_stays_split_along_the_auto_axes_of_a_mixed_mesh():
    mesh = make_shuffled_mesh(AxisType.Explicit, AxisType.Auto)
    with jax.set_mesh(mesh):
        state = {"x": place_array(X, "data", "model", mesh=mesh)}
        actual = parallelize(lambda s: {"x": apply_layer(W, s["x"])})(state)["x"]
    assert actual.sharding == state["x"].sharding
    assert_same(actual, np.tanh(X @ W))


def test_an_auto_mesh_sets_the_device_order():
    mesh = make_shuffled_mesh(AxisType.Auto, AxisType.Auto)
    with jax.set_mesh(mesh):
        x, step = place_array(X, "data", mesh=mesh), parallelize(apply_layer)
        for f in step, jax.jit(step):
            assert_same(f(W, x) + x, np.tanh(X @ W) + X)
        assert compute_work_fraction(step.plan(W, x)) < 0.2


def test_results_pinned_to_an_explicit_mesh_are_typed():
    rows = NamedSharding(MESH, P("data", None))
    result = parallelize(lambda x: x + 1, out_shardings=rows)(X)
    assert jax.typeof(result) == jax.typeof(place_array(X, "data"))
    initialized = shardplan.initialize(lambda: jnp.ones(X.shape), like=result)
    assert_same(initialized + result, X + 2)


def test_invalid_input_is_named_in_the_error():
    with pytest.raises(shardplan.ShardplanError, match=r"mesh has 8 devices, but .* has 4"):
        shardplan.parallelize(jnp.sin, make_slow_cluster(4))(place_array(X, "data"))
    with jax.set_mesh(MESH), pytest.raises(shardplan.ShardplanError, match="unreduced"):
        sums = P(unreduced={"model"})
        parallelize(lambda x: jnp.dot(x, x.T, out_sharding=sums))(place_array(X, None, "model"))
    assert (
        shardplan.plan(jnp.sin, place_array(X, "data"), cluster=make_slow_cluster(64)).wire_bytes
        == 0
    )
