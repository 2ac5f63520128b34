"""Lowerings of random ops, which sample from the `rng` key passed to `apply`."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, random

aten: Any = torch.ops.aten

_keys: contextvars.ContextVar[Iterator[Array] | None] = contextvars.ContextVar("keys")


class NoKeyError(Exception):
    """A random op was called without an `rng` key."""


@contextlib.contextmanager
def use_random_key(key: Array | None) -> Iterator[None]:
    # Folding in a count leaves no state that could leak out of a checkpoint or custom gradient.
    keys = None if key is None else (random.fold_in(key, i) for i in itertools.count())
    token = _keys.set(keys)
    try:
        yield
    finally:
        _keys.reset(token)


def _get_next_key() -> Array:
    if (keys := _keys.get()) is None:
        raise NoKeyError
    return next(keys)


def apply_dropout(x: Array, p: float, train: bool) -> Array:
    if not train or p == 0:
        return x
    if p == 1:
        return jnp.zeros_like(x)
    return jnp.where(random.bernoulli(_get_next_key(), 1 - p, x.shape), x / (1 - p), 0)


def _sample_uniform(shape: Any, low: float = 0.0, high: float = 1.0, **_: Any) -> Array:
    return random.uniform(_get_next_key(), shape, minval=low, maxval=high)


def _sample_normal(shape: Any, mean: Any = 0.0, std: Any = 1.0, **_: Any) -> Array:
    return mean + std * random.normal(_get_next_key(), shape)


def _sample_integers(shape: Any, *bounds: int) -> Array:
    low, high = (0, *bounds)[-2:]
    return random.randint(_get_next_key(), shape, low, high)


def _sample_multinomial(weights: Array, count: int, replacement: bool = False, **_: Any) -> Array:
    shape = count, *weights.shape[:-1]
    samples = random.categorical(
        _get_next_key(), jnp.log(weights), shape=shape, replace=replacement
    )
    return samples.T


RANDOM_LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten.dropout: apply_dropout,
    aten.bernoulli: lambda x, p=None, **_: random.bernoulli(
        _get_next_key(), x if p is None else p, x.shape
    ),
    aten.rand: _sample_uniform,
    aten.rand_like: lambda x, **_: _sample_uniform(x.shape),
    aten.uniform: lambda x, *bounds, **_: _sample_uniform(x.shape, *bounds),
    aten.randn: _sample_normal,
    aten.randn_like: lambda x, **_: _sample_normal(x.shape),
    aten.normal_functional: lambda x, *moments, **_: _sample_normal(x.shape, *moments),
    torch.ops.prims.normal: _sample_normal,
    aten.exponential: lambda x, rate=1.0, **_: random.exponential(_get_next_key(), x.shape) / rate,
    aten.randint: lambda *args, **_: _sample_integers(args[-1], *args[:-1]),
    aten.randint_like: lambda x, *bounds, **_: _sample_integers(x.shape, *bounds),
    aten.randperm: lambda count, **_: random.permutation(_get_next_key(), count),
    aten.multinomial: _sample_multinomial,
}
