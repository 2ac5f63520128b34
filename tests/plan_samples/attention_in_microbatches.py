"""The model of two sample plans with which the release that wrote them gave wrong gradients."""

import jax
import jax.numpy as jnp
import numpy as np


def compute_loss(layers, x):
    for query, key, value in layers:
        scores = jnp.einsum("bqd,bkd->bqk", x @ query, x @ key) / 4
        x += jnp.einsum("bqk,bkd->bqd", jax.nn.softmax(scores), x @ value)
    return jnp.square(x).mean()


def build():
    rng = np.random.default_rng(0)
    layers = [list(rng.standard_normal((3, 16, 16), np.float32) / 4) for _ in range(2)]
    return jax.grad(compute_loss), (layers, rng.standard_normal((2, 256, 16), np.float32))
