"""The model of the sample plans. Neither may ever change: users hold files like these."""

import jax
import jax.numpy as jnp
import numpy as np

import shardplan


def loss(params, x):
    hidden, _ = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, params["layers"])
    logits = shardplan.shard(hidden @ params["out"][0], (1, 8))  # This needs padding.
    return jnp.square(logits + params["out"][1]).mean()


def step(params, x):
    value, grads = jax.value_and_grad(loss)(params, x)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), value


def build():
    rng = np.random.default_rng(0)
    layers, w, b, x = (
        rng.standard_normal(shape, np.float32) / 4
        for shape in [(2, 32, 32), (32, 255), (255,), (8, 32)]
    )
    return step, ({"layers": layers, "out": [w, b]}, x)
