"""Small training steps for the single-process and multi-process pipeline tests."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from harness import sample_normal
from jax import lax

ROWS, LENGTH, WIDTH, VOCAB, LAYERS = 24, 4, 16, 40, 6
TOKENS = np.random.default_rng(0).integers(VOCAB, size=(ROWS, LENGTH), dtype="int32")
# Early rows have few unmasked tokens, and late rows many.
BATCH = {"tokens": TOKENS, "mask": np.arange(LENGTH) * 6 <= np.arange(ROWS)[:, None]}


def apply_block(x, w, key):
    keep = jax.random.bernoulli(key, 0.8, x.shape)
    return x + keep * (jnp.tanh(x @ w["up"] + w["bias"]) @ w["down"])


def apply_layers(x, layers, keys):
    for w, key in zip(layers, keys):
        x = apply_block(x, w, key)
    return x


def scan_layers(x, layers, keys):
    return lax.scan(
        lambda x, layer_inputs: (jax.checkpoint(apply_block)(x, *layer_inputs), None),
        x,
        (layers, keys),
    )[0]


def apply_with_skips(x, layers, keys):
    """As in a U-Net, each of the first layers feeds one of the last."""
    skips = []
    for i, (w, key) in enumerate(zip(layers, keys)):
        if i < len(layers) // 2:
            skips.append(x := apply_block(x, w, key))
        else:
            x = apply_block(x * jnp.tanh(skips.pop()), w, key)
    return x


def init_state(body, key):
    shapes = {"up": (WIDTH, 2 * WIDTH), "bias": (2 * WIDTH,), "down": (2 * WIDTH, WIDTH)}
    keys = dict(zip(shapes, jax.random.split(key, 3)))
    layers = {name: jax.random.normal(keys[name], (LAYERS, *shapes[name])) / 6 for name in shapes}
    if body is not scan_layers:
        layers = [jax.tree.map(lambda w, i=i: w[i], layers) for i in range(LAYERS)]
    weights = {"table": jnp.asarray(sample_normal(VOCAB, WIDTH) / 2), "layers": layers}
    momentum = jax.tree.map(jnp.zeros_like, weights)
    return {"weights": weights, "momentum": momentum, "count": jnp.int32(0), "key": key}


def compute_row_losses(body, weights, batch, key):
    """The output head is tied to the embedding table."""
    x = body(weights["table"][batch["tokens"]], weights["layers"], jax.random.split(key, LAYERS))
    logs = jax.nn.log_softmax(x @ weights["table"].T)
    losses = -jnp.take_along_axis(logs, batch["tokens"][..., None], -1)[..., 0]
    return jnp.where(batch["mask"], losses, 0).sum(1)


def make_training_step(body):
    def run_step(state, batch):
        key, subkey = jax.random.split(state["key"])

        def compute_loss(weights):
            rows = compute_row_losses(body, weights, batch, subkey)
            return rows.sum() / batch["mask"].sum(), rows

        (value, rows), grads = jax.value_and_grad(compute_loss, has_aux=True)(state["weights"])
        norm = jnp.sqrt(sum(jnp.square(g).sum() for g in jax.tree.leaves(grads)))
        momentum = jax.tree.map(lambda m, g: 0.9 * m + g / norm, state["momentum"], grads)
        rate = 0.5 / (state["count"] + 1)
        weights = jax.tree.map(lambda w, m: w - rate * m, state["weights"], momentum)
        new = {"weights": weights, "momentum": momentum, "count": state["count"] + 1, "key": key}
        return new, value, rows

    return run_step


def make_low_bandwidth_cluster(nodes, size=1):
    """Slow devices on links that are too slow for anything but activations."""
    levels = [{"size": nodes, "bandwidth": 2e4, "latency": 1e-6}]
    levels += [{"size": size, "bandwidth": 5e10, "latency": 1e-9}] * (size > 1)
    return {"device": {"flops": 1e6, "memory": 8e10, "memory_bandwidth": 1e7}, "levels": levels}


@functools.cache
def run_two_steps(body):
    step = jax.jit(make_training_step(body))
    return step(step(init_state(body, jax.random.key(1)), BATCH)[0], BATCH)


def assert_stages_balanced(plan, stages):
    """Every stage runs matmuls, with less than 1.6 times the mean FLOPs."""
    flops = [
        sum(k.node.op.flops() * n for k, n in kernels if k.node.op.is_matmul)
        for kernels in (
            plan.programs.extract_stage_schedule(stage).iter_kernels() for stage in range(stages)
        )
    ]
    assert plan.stages == stages and min(flops) > 0 and max(flops) < 1.6 * sum(flops) / stages
