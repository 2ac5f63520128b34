"""The model of version2_merged_scans.json, whose two scans compute the same scores."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def compute_loss(weights, chunks):
    def add_scores(total, chunk):
        return total + jnp.exp(chunk @ weights[0]).sum(0), None

    def normalize_scores(_, chunk):
        return None, jnp.exp(chunk @ weights[0]) / total

    total, _ = lax.scan(add_scores, jnp.zeros(32), chunks)
    x = lax.scan(normalize_scores, None, chunks)[1] * 1000
    for w in weights[1:]:
        x = jnp.tanh(jnp.sin(x @ w) @ w.T)
    return x.var()


step = jax.value_and_grad(compute_loss)


def build_arguments():
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal((32, 32), np.float32) / 6 for _ in range(7)]
    return weights, rng.standard_normal((4, 256, 32), np.float32)
