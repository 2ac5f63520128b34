"""MoE routing: into slots of a fixed capacity, or dropless, by a sort."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from .weights import Params

CAPACITY_FACTOR = 1.25

Layer = Callable[[Params, jax.Array], jax.Array]


def select_experts(scores: jax.Array, top_k: int, normalized: bool) -> tuple[jax.Array, jax.Array]:
    """Returns gates and expert indices. If `normalized`, the softmax covers only the top k."""
    scores = scores.astype(jnp.float32)
    top_scores, indices = jax.lax.top_k(scores if normalized else jax.nn.softmax(scores), top_k)
    return jax.nn.softmax(top_scores) if normalized else top_scores, indices


def apply_dropless_moe(
    x: jax.Array,
    gates: jax.Array,
    indices: jax.Array,
    expert_count: int,
    experts: Callable[[Layer, jax.Array], jax.Array],
) -> jax.Array:
    """Routes each token to all its selected experts, and sums their gated outputs.

    `experts` maps rows to rows. Its first argument is a layer that applies each row's expert.
    """
    order, sizes = jnp.argsort(indices.ravel()), jnp.bincount(indices.ravel(), length=expert_count)

    def apply_grouped(params: Params, rows: jax.Array) -> jax.Array:
        return jax.lax.ragged_dot(rows, params["w"].astype(rows.dtype), sizes)

    rows = experts(apply_grouped, x.reshape(-1, x.shape[-1])[order // indices.shape[-1]])
    results = rows[jnp.argsort(order)].reshape(*indices.shape, -1)
    return (results * gates[..., None].astype(x.dtype)).sum(axis=-2)


def apply_capacity_moe(
    x: jax.Array, scores: jax.Array, top_k: int, experts: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Routes each token to its `top_k` experts, and sums their gated outputs.

    Each expert has a fixed number of slots per sequence, and drops the tokens beyond them.
    `experts` maps an array of [expert, sequence, slot, width] to another.
    """
    _, length, expert_count = scores.shape
    capacity = min(length, math.ceil(CAPACITY_FACTOR * top_k * length / expert_count))
    top_scores, indices = jax.lax.top_k(scores.astype(jnp.float32), top_k)
    one_hot = jax.nn.one_hot(indices, expert_count, dtype=jnp.int32)
    gates = (one_hot * jax.nn.softmax(top_scores)[..., None]).sum(axis=2).astype(x.dtype)
    assignments = one_hot.sum(axis=2)
    slots = jax.nn.one_hot(assignments * assignments.cumsum(axis=1) - 1, capacity, dtype=x.dtype)
    results = experts(jnp.einsum("btec,btw->ebcw", slots, x))
    return jnp.einsum("btec,ebcw->btw", slots * gates[..., None], results)
