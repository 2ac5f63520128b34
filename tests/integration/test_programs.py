"""Functions of every kind, planned and run against one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, check_parallelized, make_slow_cluster, sample_normal
from jax import lax
from jax.extend.mlir.dialects import stablehlo

import shardplan
from shardplan.executor import segments

X, W = sample_normal(16, 32), sample_normal(32, 32) / 6
CONSTANT = sample_normal(32, 32, seed=3)


@jax.custom_vjp
def reverse_gradient(x):
    return x


reverse_gradient.defvjp(lambda x: (x, None), lambda _, seed: (-seed,))


def scan_layers(x, ws):
    layer = jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), h.mean()))
    h, means = lax.scan(layer, x, ws, reverse=True)
    return h.sum() + means.sum()


def compute_attention(q):
    return jax.nn.dot_product_attention(q, q[:, :, :2], q[:, :, 2:], is_causal=True).sum()


def select_branch(i, x, w):
    return lax.switch(i, [lambda: x @ w, lambda: jnp.tanh(x @ w @ w), lambda: x])


def iterate_until_small(x, w):
    return lax.while_loop(lambda h: jnp.abs(h).max() > 0.5, lambda h: h @ w / 2, x)


PROGRAMS = {
    "scan of checkpoints": (jax.grad(scan_layers, 1), X, sample_normal(3, 32, 32) / 6),
    "while": (iterate_until_small, X, W),
    "while under vmap": (jax.vmap(iterate_until_small, (0, None)), X, W),
    "switch": (select_branch, 1, X, W),
    "custom_vjp": (jax.grad(lambda w, x: jax.nn.relu(reverse_gradient(x @ w)).sum()), W, X),
    "closed-over array": (lambda x: x @ CONSTANT + jnp.asarray(CONSTANT[0]), X),
    "odd results": (lambda x, unused: (x @ x.T, 3.0, jnp.zeros((0, 4)), x, x, None, x[:0]), X, W),
    "integers": (
        lambda x, w: (x @ w).argmax(0) % 5,
        (9 * X).astype("int32"),
        (9 * W).astype("int32"),
    ),
    "complex": (lambda x, w: (x * 1j + 1) @ w.astype("complex64"), X, W),
    "attention": (jax.grad(compute_attention), sample_normal(2, 16, 4, 8)),
    "platform-dependent": (lambda x: jnp.linalg.inv(x + 9 * jnp.eye(4)), sample_normal(64, 4, 4)),
    "dropout": (
        lambda key, x: (x * jax.random.bernoulli(key, 0.5, x.shape), jax.random.split(key)),
        jax.random.key(0),
        X,
    ),
    "raw key": (lambda key: jax.random.normal(key, (16, 32)), jax.random.PRNGKey(5)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_is_split_and_matches_one_device(name):
    check_parallelized(*PROGRAMS[name])


@pytest.mark.parametrize("sizes", [(6,), (3, 4), (2, 3, 4)])
def test_any_device_count(sizes):
    loss = jax.grad(lambda w, x: jnp.tanh(x @ w).mean())
    check_parallelized(
        loss, sample_normal(12, 24), sample_normal(48, 12), sizes=sizes, max_fraction=0.2
    )


def test_one_device_sends_nothing():
    assert not check_parallelized(iterate_until_small, X, W, sizes=(1,), max_fraction=1).collectives


def test_bfloat16():
    x, w = jnp.asarray(X, jnp.bfloat16), jnp.asarray(W, jnp.bfloat16)
    check_parallelized(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()), w, x, tolerance=3e-2)


def test_each_device_generates_only_its_own_random_bits():
    plan = check_parallelized(
        lambda key: jax.random.bits(key, (64, 64)), jax.random.key(3), max_fraction=0.13
    )
    assert not plan.collectives


def test_flax_linen_and_equinox():
    import equinox
    from flax import linen

    model = linen.Sequential([linen.Dense(32), linen.LayerNorm(), linen.gelu, linen.Dense(8)])
    params = model.init(jax.random.key(0), X)
    check_parallelized(jax.grad(lambda p, x: (model.apply(p, x) ** 2).mean()), params, X)
    mlp = equinox.nn.MLP(32, 8, 32, 1, key=jax.random.key(0))
    arrays, rest = equinox.partition(mlp, equinox.is_array)
    check_parallelized(
        jax.grad(lambda p, x: jax.vmap(equinox.combine(p, rest))(x).var()), arrays, X
    )


def test_primitive_without_a_rule_is_replicated_and_reported():
    primitive = jax.extend.core.Primitive("mirror")
    primitive.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(primitive, lambda _, x: [stablehlo.reverse(x, [0])])
    plan = check_parallelized(lambda x, w: primitive.bind(x @ w) @ w, X, W)
    assert plan.fallbacks == {"mirror": 1}


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jax.debug.print("{}", x, ordered=True),
        lambda x: jax.new_ref(x)[...],
    ],
)
def test_what_cannot_be_planned_is_refused_with_its_line(fn):
    with pytest.raises(shardplan.ShardplanError, match=r"test_programs\.py:\d+: "):
        shardplan.plan(fn, X, cluster="h100:8")


def compute_language_loss(table, tokens):
    logits = jnp.tanh(table[tokens]) @ table.T
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], 1)
    return -picked.mean(), logits.argmax(1)


def test_vocabulary_that_does_not_divide_is_padded_and_split():
    fn = jax.value_and_grad(compute_language_loss, has_aux=True)
    plan = check_parallelized(
        fn, sample_normal(1001, 5) - 3, np.array([0, 1000, -1], "int32"), max_fraction=0.3
    )
    assert plan.graph.padding == {1001: 1008}


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_indices_never_reach_the_padding(mode):
    def run_program(x, rows):
        return shardplan.shard(jnp.log(x), (8, None)).at[rows].get(mode=mode)

    rows = np.array([0, 60, 61, 63, 99, -1], "int32")
    check_parallelized(run_program, np.exp(sample_normal(61, 3)), rows, max_fraction=0.9)


def test_gradient_of_a_padded_plan_ignores_the_padding():
    def run_program(x, w):
        return jnp.log(jnp.abs(shardplan.shard(x, (8, None))) @ w).sum()

    args = sample_normal(61, 3), np.exp(sample_normal(3, 3))
    step = shardplan.parallelize(run_program, cluster=make_slow_cluster(8))
    assert step.plan(*args).graph.padding == {61: 64}
    assert_same(jax.grad(step, (0, 1))(*args), jax.grad(run_program, (0, 1))(*args))


def test_a_program_with_many_operands_runs_in_segments(monkeypatch):
    monkeypatch.setattr(segments, "MAX_UNSEGMENTED_OPERANDS", 4)
    monkeypatch.setattr(segments, "_OPERANDS_PER_SEGMENT", 4)

    def run_program(key, ws, x):
        key, other = jax.random.split(key)
        gradient = jax.grad(lambda ws: scan_layers(jnp.tanh(x @ ws[0]) @ CONSTANT, jnp.stack(ws)))(
            ws
        )
        return gradient, x, 3.0, gradient[0], key, jax.random.normal(other, x.shape) + x

    args = jax.random.key(0), [W, W.T], X
    check_parallelized(run_program, *args)
    text = shardplan.parallelize(run_program, make_slow_cluster(8)).lower(*args).as_text()
    assert text.count("sdy.manual_computation") > 3
