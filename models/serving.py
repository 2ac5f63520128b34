"""A decoder for serving: prompts are prefilled one at a time, and decoded as a batch."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import ShardplanError
from ..frontends.roles import Role
from ..frontends.signature import Function
from .model import Model


class Server(NamedTuple):
    """Both models accept the same weights and the same cache. Lengths are in tokens."""

    prefill: Model
    decode: Model
    batch: int
    prompt: int
    generated: int

    @property
    def calls(self) -> dict[str, tuple[Model, int]]:
        """Each step's model, and its number of calls per batch of prompts."""
        return {"prefill": (self.prefill, self.batch), "decode": (self.decode, self.generated)}


def build_server(decode: Model, prompt: int | None) -> Server:
    """By default the prompt fills half of the cache, and generated tokens the rest."""
    assert decode.decoding
    (weights, cache, decode_tokens), (prefill_prompt, length, vocab) = decode.args, decode.decoding
    prompt = prompt or max(length // 2, 1)
    if prompt >= length:
        raise ShardplanError(
            f"a prompt of {prompt} tokens leaves no slot for output in a cache of {length}; "
            "lower --prompt, or raise --seq"
        )

    def run_prefill(params: Any, cache: Any, tokens: jax.Array, row: jax.Array) -> tuple[Any, Any]:
        row_cache, logits = prefill_prompt(params, tokens)
        leaves, tree = jax.tree.flatten(cache)
        pairs = zip(leaves, jax.tree.leaves(row_cache), strict=True)
        return tree.unflatten(
            _insert_cache_row(buffer, update, row) for buffer, update in pairs
        ), logits

    def make_args() -> tuple[Any, ...]:
        text = np.random.default_rng(1).integers(vocab, size=tokens.shape, dtype=np.int32)
        return *decode.make_args()[:2], text, np.array(batch // 2, np.int32)

    batch, tokens = decode_tokens.shape[0], jax.ShapeDtypeStruct((1, prompt), jnp.int32)
    model = replace(
        decode,
        function=Function(run_prefill, donate_argnums=1),
        args=(weights, cache, tokens, jax.ShapeDtypeStruct((), jnp.int32)),
        make_args=make_args,
        roles=(Role.WEIGHTS, Role.CACHE, Role.BATCH, Role.BATCH),
        tokens=prompt,
        model_flops=None,
    )
    return Server(model, decode, batch, prompt, length - prompt)


def _insert_cache_row(cache: jax.Array, update: jax.Array, row: jax.Array) -> jax.Array:
    """The batch dimension is the first that has size 1 in `update` but not in `cache`."""
    if cache.shape == update.shape:
        return update.astype(cache.dtype)
    sizes = enumerate(zip(update.shape, cache.shape))
    batch_dim = next(
        (dim for dim, (update_size, cache_size) in sizes if update_size == 1 < cache_size), None
    )
    starts = [row if dim == batch_dim else 0 for dim in range(cache.ndim)]
    return jax.lax.dynamic_update_slice(cache, update, starts, allow_negative_indices=False)
