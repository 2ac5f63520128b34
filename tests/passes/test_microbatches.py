"""Microbatching matches the full batch, or raises an error."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, check_parallelized, make_slow_cluster, sample_normal
from jax import lax

import shardplan
from shardplan.executor.memory_limit import get_compiled_peak

ROWS, LENGTH, WIDTH, VOCAB = 24, 6, 16, 40
WEIGHTS = {"table": sample_normal(VOCAB, WIDTH) / 2, "layers": sample_normal(3, WIDTH, WIDTH) / 4}
TOKENS = np.random.default_rng(0).integers(VOCAB, size=(ROWS, LENGTH), dtype="int32")
# Early rows have few unmasked tokens, and late rows many.
BATCH = {"tokens": TOKENS, "mask": np.arange(LENGTH) * 4 <= np.arange(ROWS)[:, None]}


def apply_layer(x, w):
    return x + jnp.tanh(x @ w)


def apply_layers(x, layers):
    for w in layers:
        x = apply_layer(x, w)
    return x


def scan_layers(x, layers):
    return lax.scan(lambda x, w: (jax.checkpoint(apply_layer)(x, w), None), x, layers)[0]


def apply_in_branch(x, layers):
    return lax.cond(layers[0, 0, 0] > 0, apply_layers, scan_layers, x, layers)


def apply_with_dropout(x, layers):
    return apply_layers(x * jax.random.bernoulli(jax.random.key(3), 0.7, x.shape), layers)


def scale_by_position(x, layers):
    return apply_layers(x, layers) * jnp.linspace(1, 2, ROWS)[:, None, None]


def apply_flattened(x, layers):
    return apply_layers(x.reshape(-1, WIDTH), layers).reshape(x.shape)


def compute_masked_loss(body, weights, batch):
    logits = body(weights["table"][batch["tokens"]], weights["layers"]) @ weights["table"].T
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), batch["tokens"][..., None], -1)[
        ..., 0
    ]
    return jnp.where(batch["mask"], losses, 0).sum() / batch["mask"].sum(), losses.sum(1)


def make_clipped_step(body):
    def run_step(weights, batch):
        (loss, rows), grads = jax.value_and_grad(compute_masked_loss, 1, has_aux=True)(
            body, weights, batch
        )
        norm = jnp.sqrt(sum((g**2).sum() for g in jax.tree.leaves(grads)))
        new = jax.tree.map(lambda w, g: w - g / jnp.maximum(norm, 0.01), weights, grads)
        return new, loss, rows / rows.max()

    return run_step


def has_matmuls_in_loop(plan, iteration_count):
    matmuls = [runs for kernel, runs in plan.schedule.iter_kernels() if kernel.node.op.is_matmul]
    return all(runs % iteration_count == 0 or runs * 2 % iteration_count == 0 for runs in matmuls)


@pytest.mark.parametrize(
    "body",
    [
        apply_layers,
        scan_layers,
        apply_in_branch,
        apply_with_dropout,
        scale_by_position,
        apply_flattened,
    ],
)
def test_masked_mean_clipping_and_rows_match_the_full_batch(body):
    plan = check_parallelized(
        make_clipped_step(body), WEIGHTS, BATCH, microbatches=3, tolerance=1e-4
    )
    assert plan.microbatches == 3 and has_matmuls_in_loop(plan, 3)


def test_gradients_of_a_function_with_no_state():
    def compute_loss(w, x):
        return jnp.sin(x @ w).sum()

    plan = check_parallelized(
        jax.grad(compute_loss), sample_normal(16, 16), sample_normal(64, 16), microbatches=4
    )
    assert has_matmuls_in_loop(plan, 4)


def apply_batch_norm(x, layers):
    x = apply_layer(x, layers[0])
    return apply_layers(x - x.mean(0), layers)  # couples


def apply_contrastive(x, layers):
    x = apply_layers(x, layers)
    return jnp.einsum("ab,bsd->asd", jnp.einsum("asd,bsd->ab", x, x) / 99, x)  # couples


@pytest.mark.parametrize(
    "body, op", [(apply_batch_norm, "reduce_sum"), (apply_contrastive, "dot_general")]
)
def test_coupled_rows_are_refused_with_their_line(body, op):
    line = body.__code__.co_firstlineno + 2
    with pytest.raises(
        shardplan.StrategyError, match=rf"{op} at test_microbatches.py:{line} couples"
    ):
        shardplan.plan(make_clipped_step(body), WEIGHTS, BATCH, cluster="cpu:4", microbatches=2)


def test_a_count_that_does_not_divide_is_refused():
    with pytest.raises(shardplan.StrategyError, match=r"microbatches is 5.*\(24\)"):
        shardplan.plan(
            make_clipped_step(apply_layers), WEIGHTS, BATCH, cluster="cpu:4", microbatches=5
        )


def run_half_precision_step(weights, x):
    def compute_loss(weights):
        return apply_layers(x, [w.astype(x.dtype) for w in weights]).astype("float32").mean()

    return jax.tree.map(jnp.subtract, weights, jax.grad(compute_loss)(weights))


def accumulate_manually(weights, x):
    def add_gradient(total, x):
        return jax.tree.map(jnp.add, total, compute_half_precision_gradient(weights, x)), None

    parts = x.reshape(4, -1, x.shape[1])
    return lax.scan(add_gradient, jax.tree.map(jnp.zeros_like, weights), parts)[0]


def compute_half_precision_gradient(weights, x):
    return jax.grad(lambda ws: apply_layers(x, [w.astype(x.dtype) for w in ws]).sum())(weights)


@pytest.mark.parametrize("step, count", [(run_half_precision_step, 4), (accumulate_manually, 1)])
def test_weights_are_cast_once_and_gradients_reduced_once(step, count):
    weights = [jax.ShapeDtypeStruct((2048, 2048), "float32")] * 3
    cluster = shardplan.cluster.load_cluster("h100:8").to_dict()
    cluster["levels"][0]["bandwidth"] = 1e9
    x = jax.ShapeDtypeStruct((2**20, 2048), "bfloat16")
    plan = shardplan.plan(step, weights, x, cluster=cluster, microbatches=count)
    weight_collectives = [c for c in plan.collectives if c.tensors[0].shape == (2048, 2048)]
    assert weight_collectives and {c.runs for c in weight_collectives} == {1}
    casts = [
        n
        for k, n in plan.schedule.iter_kernels()
        if k.node.op.outputs[:1] == [((2048, 2048), "bfloat16")]
        and k.node.op.name == "convert_element_type"
    ]
    assert casts == [1] * 3


def test_the_search_microbatches_when_nothing_else_fits():
    weights, x = [sample_normal(32, 32, seed=i) / 6 for i in range(4)], sample_normal(8192, 32)
    limit = 2.2 * x.nbytes / 4
    step = shardplan.parallelize(run_half_precision_step, make_slow_cluster(4), limit)
    assert step.plan(weights, x).microbatches > 1
    assert get_compiled_peak(step.lower(weights, x).compile()) <= limit
    assert_same(step(weights, x), jax.jit(run_half_precision_step)(weights, x))
    with pytest.raises(shardplan.NoPlanFitsError):
        shardplan.plan(
            run_half_precision_step,
            weights,
            x,
            cluster=make_slow_cluster(4),
            memory_limit=limit,
            microbatches=1,
        )


def test_logits_are_computed_in_chunks():
    weights = {"table": sample_normal(2048, WIDTH) / 2, "layers": WEIGHTS["layers"]}
    batch = jax.tree.map(lambda x: np.tile(x[:2], (1, 128)), BATCH)
    logits = batch["tokens"].size * 2048 * 4
    step = shardplan.parallelize(
        make_clipped_step(apply_layers), make_slow_cluster(2), logits / 4, microbatches=1
    )
    assert step.plan(weights, batch).graph.rewrites.loss_chunks > 1
    assert get_compiled_peak(step.lower(weights, batch).compile()) <= logits / 4
    assert_same(
        step(weights, batch), jax.jit(make_clipped_step(apply_layers))(weights, batch), 1e-4
    )


@pytest.mark.parametrize("order", ["wxt", "xtw", "txw"])
def test_the_batch_is_detected_at_any_argument_position(order):
    shapes = {"w": [(256, 256)] * 4, "x": [(8192, 256)], "t": [(7,)]}

    def compute_gradient(*args):
        arguments = dict(zip(order, args))

        def compute_loss(weights):
            y = functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, arguments["x"][0])
            return y.sum() * arguments["t"][0].sum()

        return jax.grad(compute_loss)(arguments["w"])

    args = ([jax.ShapeDtypeStruct(shape, "float32") for shape in shapes[key]] for key in order)
    plan = shardplan.plan(compute_gradient, *args, cluster="h100:1", memory_limit="20MB")
    assert 1 < plan.microbatches <= 32
