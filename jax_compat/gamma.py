"""The per-element sampler behind `jax.random.gamma`."""

import functools
from typing import Any

import jax
from jax._src.random.core import _gamma_grad, _gamma_one


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def sample_gamma_per_key(keys: Any, alphas: jax.Array, log_space: bool) -> jax.Array:
    """Samples as `random_gamma` does after it has split its key into one key per element."""
    sample = jax.vmap(functools.partial(_gamma_one, log_space=log_space))
    return sample(keys.ravel(), alphas.ravel()).reshape(alphas.shape)


@sample_gamma_per_key.defjvp
def _compute_gamma_jvp(log_space: bool, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    samples = sample_gamma_per_key(*primals, log_space)
    return samples, tangents[1] * _gamma_grad(samples, primals[1], log_space=log_space)
