"""Attention implementations. Each accepts `q`, `k` and `v` of [batch, position, head, width].

The last argument is a dict of weights and data that only some implementations read.
"""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
from harness import sample_normal
from jax import lax

BATCH, HEADS, WIDTH = 2, 4, 8


def make_arguments(queries, keys=None, kv_heads=2, dtype="float32"):
    keys = keys or queries
    q = sample_normal(BATCH, queries, HEADS, WIDTH, dtype=dtype)
    k, v = (sample_normal(BATCH, keys, kv_heads, WIDTH, seed=seed, dtype=dtype) for seed in (1, 2))
    weights = {
        "scale": np.float32(0.4),
        "head_scales": sample_normal(HEADS),
        "bias": sample_normal(1, HEADS, queries, keys),
        "full_bias": sample_normal(BATCH, HEADS, queries, keys),
    }
    data = {
        # The first sequence is left-padded, so its first queries attend to no key.
        "real": np.arange(keys) >= np.array([[keys // 3], [0]]),
        "segments": np.arange(keys) // np.array([[keys // 3], [keys // 2 + 1]], np.int32),
        "lengths": np.array([keys // 2, keys - 1], np.int32),
        "key": jax.random.key(3),
    }
    return q, k, v, weights, data


def add_gradients(attend):
    def compute_loss(q, k, v, weights, data):
        output = attend(q, k, v, weights | data)
        return jnp.nansum(jnp.sin(output.astype("float32"))), output

    def run_step(*args):
        gradients, output = jax.grad(compute_loss, (0, 1, 2, 3), has_aux=True)(*args)
        return output, gradients

    return run_step


def compute_distances(scores):
    return jnp.arange(scores.shape[-2])[:, None] - jnp.arange(scores.shape[-1])


def apply_causal_mask(scores, _=None, fill=-1e30):
    return jnp.where(compute_distances(scores) >= 0, scores, fill)


def repeat_kv_heads(q, x):
    return jnp.repeat(x, q.shape[2] // x.shape[2], axis=2)


def make_manual_attention(
    logits=apply_causal_mask, softmax=jax.nn.softmax, dropout=lambda weights, _: weights
):
    def compute_attention(q, k, v, more):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, repeat_kv_heads(q, k)).astype("float32")
        weights = dropout(softmax(logits(scores / np.sqrt(WIDTH), more)), more)
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), repeat_kv_heads(q, v))

    return compute_attention


def make_jax_attention(**options):
    def compute_attention(q, k, v, more):
        keywords = {name: x(more) if callable(x) else x for name, x in options.items()}
        return jax.nn.dot_product_attention(q, k, v, **keywords)

    return compute_attention


def make_manual_softmax(shift):
    def apply_softmax(x):
        exponentials = jnp.exp(x - shift(x))
        return exponentials / exponentials.sum(-1, keepdims=True)

    return apply_softmax


def compute_row_max(x):
    return x.max(-1, keepdims=True)


def attend_heads_first(q, k, v, _):
    """Folds the heads into the batch, as ports of PyTorch models do."""
    q, k, v = (
        repeat_kv_heads(q, x).swapaxes(1, 2).reshape(BATCH * HEADS, -1, WIDTH) for x in (q, k, v)
    )
    scores = (q @ k.mT * WIDTH**-0.5).reshape(BATCH, HEADS, q.shape[1], -1)
    table = jnp.tril(jnp.ones((1000, 1000))).reshape(1, 1, 1000, 1000)
    scores = jnp.where(table[:, :, : q.shape[1], : k.shape[1]] == 0, -jnp.inf, scores)
    weights = jax.nn.softmax(scores).reshape(len(q), q.shape[1], -1)
    return (weights @ v).reshape(BATCH, HEADS, -1, WIDTH).swapaxes(1, 2)


def attend_grouped(q, k, v, _):
    """Grouped-query attention whose scores have the key axis before the query axis."""
    scores = jnp.einsum("bkhd,bqhgd->bhgkq", k, q.reshape(*q.shape[:2], k.shape[2], -1, WIDTH))
    mask = np.triu(np.ones(scores.shape[-2:], bool))
    weights = jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(q.dtype).min), axis=-2)
    return jnp.einsum("bhgkq,bkhd->bqhgd", weights, v).reshape(q.shape)


def attend_then_normalize(q, k, v, _):
    scores = apply_causal_mask(jnp.einsum("bqhd,bkhd->bhqk", q, repeat_kv_heads(q, k)))
    exponentials = jnp.exp(scores - compute_row_max(scores))
    output = jnp.einsum("bhqk,bkhd->bhqd", exponentials, repeat_kv_heads(q, v))
    return (output / exponentials.sum(-1, keepdims=True)).swapaxes(1, 2)


def apply_custom_jvp_softmax(x):
    with jax.softmax_custom_jvp(True):
        return jax.nn.softmax(x)


def attend_per_head(q, k, v, _):
    def attend_head(q, k, v):
        return jax.nn.softmax(apply_causal_mask(q @ k.T / jnp.sqrt(q.shape[-1]))) @ v

    return jax.vmap(jax.vmap(attend_head, 1, 1))(q, repeat_kv_heads(q, k), repeat_kv_heads(q, v))


def make_flax_attention(name, **options):
    def compute_attention(q, k, v, more):
        module = importlib.import_module(f"flax.{name}")
        k, v = (repeat_kv_heads(q, x) if name == "linen" else x for x in (k, v))
        mask = jnp.tri(q.shape[1], k.shape[1], dtype=bool)[None, None]
        return module.dot_product_attention(q, k, v, mask=mask, dropout_rng=more["key"], **options)

    return compute_attention


def make_padding_mask(fill):
    return lambda s, more: jnp.where(
        more["real"][:, None, None] & (compute_distances(s) >= 0), s, fill
    )


def apply_segment_mask(scores, more):
    segments = more["segments"][:, None]
    is_same_segment = segments[..., : scores.shape[-2], None] == segments[..., None, :]
    return jnp.where(is_same_segment & (compute_distances(scores) >= 0), scores, -1e30)


def apply_alibi(scores, _):
    return apply_causal_mask(
        scores - 2.0 ** -jnp.arange(HEADS)[:, None, None] * compute_distances(scores)
    )


def apply_dropout(weights, more):
    return jnp.where(jax.random.bernoulli(more["key"], 0.8, weights.shape), weights / 0.8, 0)


def apply_dropout_per_head(weights, more):
    """Uses an array of keys, one per head, as Equinox does."""
    keys = jax.random.split(more["key"], HEADS)
    return jax.vmap(lambda x, key: apply_dropout(x, {"key": key}), (1, 0), 1)(weights, keys)


def attend_with_masked_softmax(q, k, v, more):
    def apply_softmax(x):
        return jax.nn.softmax(x, where=more["real"][:, None, None] & (compute_distances(x) >= 0))

    return make_manual_attention(lambda s, _: s, apply_softmax)(q, k, v, more)


def make_gradient_hook(transform):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (transform(cotangent),))
    return identity


# A constant scale and a position-based mask, which cuDNN supports.
PLAIN = {
    "library": make_jax_attention(is_causal=True),
    "no mask": make_jax_attention(),
    "window": make_jax_attention(is_causal=True, local_window_size=(9, 0)),
    "where": make_manual_attention(),
    "added mask": make_manual_attention(lambda s, _: s + (1 - jnp.tri(*s.shape[-2:])) * -1e9),
    "added NumPy mask": make_manual_attention(
        lambda s, _: s + np.triu(np.full(s.shape[-2:], -np.inf), 1)
    ),
    "differentiated maximum": make_manual_attention(softmax=make_manual_softmax(compute_row_max)),
    "no maximum": make_manual_attention(softmax=make_manual_softmax(lambda _: 0)),
    "log_softmax": make_manual_attention(softmax=lambda x: jnp.exp(jax.nn.log_softmax(x))),
    "logsumexp": make_manual_attention(
        softmax=lambda x: jnp.exp(x - jax.nn.logsumexp(x, -1, keepdims=True))
    ),
    "custom_jvp": make_manual_attention(softmax=apply_custom_jvp_softmax),
    "softmax where": make_manual_attention(
        lambda s, _: s, lambda x: jax.nn.softmax(x, where=compute_distances(x) >= 0)
    ),
    "heads first": attend_heads_first,
    "grouped": attend_grouped,
    "divided late": attend_then_normalize,
    "vmap": attend_per_head,
    "linen": make_flax_attention("linen"),
    "stopped keys": lambda q, k, v, more: make_manual_attention()(q, lax.stop_gradient(k), v, more),
    "stopped weights": make_manual_attention(dropout=lambda weights, _: lax.stop_gradient(weights)),
    "stopped values": lambda q, k, v, more: make_manual_attention()(
        q, k, lax.stop_gradient(v), more
    ),
}
BLOCKWISE = {
    "two-sided window": make_jax_attention(local_window_size=(9, 20)),
    "soft cap": make_manual_attention(lambda s, _: apply_causal_mask(2 * jnp.tanh(s / 2))),
    "ALiBi": make_manual_attention(apply_alibi),
    "packed": make_manual_attention(apply_segment_mask),
    "mild mask": make_manual_attention(lambda s, _: apply_causal_mask(s, fill=-3.0)),
    "strictly causal": make_manual_attention(
        lambda s, _: jnp.where(compute_distances(s) > 0, s, -1e30)
    ),
    "empty rows, finite": make_manual_attention(make_padding_mask(-1e30)),
    "empty rows, -inf": make_manual_attention(make_padding_mask(-np.inf)),
    "empty rows, added": make_manual_attention(
        lambda s, more: apply_causal_mask(s, fill=-1e9) - 1e9 * ~more["real"][:, None, None]
    ),
    "empty rows, zeroed": attend_with_masked_softmax,
    "lengths": make_jax_attention(key_value_seq_lengths=lambda more: more["lengths"]),
    "learned scale": make_manual_attention(lambda s, more: apply_causal_mask(s * more["scale"])),
    "learned scales": make_manual_attention(
        lambda s, more: apply_causal_mask(s * jnp.exp(more["head_scales"])[:, None, None])
    ),
    "learned bias": make_jax_attention(bias=lambda more: more["bias"], is_causal=True),
    "full bias": make_manual_attention(lambda s, more: s + more["full_bias"]),
    "dropout": make_manual_attention(dropout=apply_dropout),
    "dropout per head": make_manual_attention(dropout=apply_dropout_per_head),
    "linen dropout": make_flax_attention("linen", dropout_rate=0.25),
    "nnx dropout": make_flax_attention("nnx", dropout_rate=0.25, broadcast_dropout=False),
    "halved gradient": make_manual_attention(
        lambda s, _: apply_causal_mask(make_gradient_hook(lambda g: g / 2)(s))
    ),
}
NOT_ATTENTION = {
    "clipped gradient": make_manual_attention(
        lambda s, _: make_gradient_hook(lambda g: g.clip(-0.01, 0.01))(s)
    ),
    "stopped sum": make_manual_attention(
        softmax=lambda x: jnp.exp(x) / lax.stop_gradient(jnp.exp(x).sum(-1, keepdims=True))
    ),
    "over the queries": make_manual_attention(softmax=lambda x: jax.nn.softmax(x, axis=-2)),
    "plus one": make_manual_attention(
        softmax=lambda x: jnp.exp(x) / (1 + jnp.exp(x).sum(-1, keepdims=True))
    ),
    "transposed sum": make_manual_attention(
        softmax=lambda x: jnp.exp(x) / jnp.exp(x).sum(-1)[..., None, :]
    ),
    "symmetric": make_manual_attention(lambda s, _: s + s.mT),
    "squared weights": make_manual_attention(dropout=lambda weights, _: weights**2),
    "quantized weights": make_manual_attention(
        dropout=lambda w, _: w.astype("float8_e4m3fn").astype(w.dtype)
    ),
    "weights read": make_manual_attention(dropout=lambda weights, _: weights * weights.var()),
}
