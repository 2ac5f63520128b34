"""Common implementations of a dropless MoE layer. Each maps (params, tokens) to tokens."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import sample_normal
from jax import lax
from jax.ad_checkpoint import checkpoint_name

EXPERTS, TOP_K, WIDTH, HIDDEN = 8, 2, 16, 24


def make_weights(seed=0, dtype="float32"):
    shapes = {
        "router": (WIDTH, EXPERTS),
        "gate": (EXPERTS, WIDTH, HIDDEN),
        "up": (EXPERTS, WIDTH, HIDDEN),
        "down": (EXPERTS, HIDDEN, WIDTH),
        "up_bias": (EXPERTS, HIDDEN),
        "down_bias": (EXPERTS, WIDTH),
    }
    return {
        name: (0.3 * sample_normal(*shape, seed=seed * 10 + i)).astype(dtype)
        for i, (name, shape) in enumerate(shapes.items())
    }


def skew_routing(params, x):
    """Biases the router so that nearly every token selects experts 2 and 3."""
    return {**params, "router": params["router"] + np.isin(np.arange(EXPERTS), (2, 3))}, x / 4 + 1


def route_tokens(params, x, top_k=TOP_K):
    gates, experts = lax.top_k(jax.nn.softmax((x @ params["router"]).astype("float32")), top_k)
    return gates, experts.ravel()


def apply_swiglu(params, rows, sizes):
    gate, up = (lax.ragged_dot(rows, params[name], sizes) for name in ("gate", "up"))
    return lax.ragged_dot(jax.nn.silu(checkpoint_name(gate, "gate")) * up, params["down"], sizes)


def combine_rows(rows, gates):
    return (rows.reshape(*gates.shape, -1) * gates[..., None].astype(rows.dtype)).sum(1)


def count_keys(keys):
    return jnp.bincount(keys, length=EXPERTS)


def apply_moe(params, x, experts=apply_swiglu, sizes=count_keys):
    gates, keys = route_tokens(params, x)
    order = jnp.argsort(keys)
    return combine_rows(experts(params, x[order // TOP_K], sizes(keys))[jnp.argsort(order)], gates)


def dispatch_by_take(params, x):
    gates, keys = route_tokens(params, x)
    order = jnp.argsort(keys)
    rows = jnp.take(jnp.repeat(x, TOP_K, axis=0), order, axis=0)
    sizes = jax.nn.one_hot(keys.reshape(-1, TOP_K), EXPERTS, dtype="int32").sum(1).sum(0)
    rows = jnp.take(
        apply_swiglu(params, rows, sizes), jnp.argsort(order).reshape(-1, TOP_K), axis=0
    )
    return jnp.einsum("tkd,tk->td", rows, gates)


def combine_by_scatter_add(params, x):
    gates, keys = route_tokens(params, x)
    tokens = jnp.repeat(jnp.arange(len(x)), TOP_K)
    keys, tokens, gates = lax.sort((keys, tokens, gates.ravel()), num_keys=1)
    sizes = jax.ops.segment_sum(jnp.ones_like(keys), keys, EXPERTS, indices_are_sorted=True)
    return x.at[tokens].add(apply_swiglu(params, x[tokens], sizes) * gates[:, None])


def combine_by_scatter_set(params, x):
    gates, keys = route_tokens(params, x)
    order = jnp.argsort(keys)
    sizes = (keys[:, None] == jnp.arange(EXPERTS)).sum(0)
    rows = apply_swiglu(params, x[order // TOP_K], sizes)
    return combine_rows(jnp.zeros_like(rows).at[order].set(rows), gates)


def apply_moe_with_biases(params, x):
    """Stores gate and up as one transposed matrix, as PyTorch models do."""
    gates, keys = route_tokens(params, x)
    order = jnp.argsort(keys)
    keys = keys[order]
    sizes = jnp.diff(jnp.cumsum(count_keys(keys).astype("float32")).astype("int32"), prepend=0)
    gate_up = jnp.concatenate([params["gate"].mT, params["up"].mT], 1)
    gate, up = jnp.split(lax.ragged_dot(x[order // TOP_K], gate_up.mT, sizes), 2, axis=-1)
    hidden = jax.nn.gelu(gate) * (up + params["up_bias"][keys])
    rows = lax.ragged_dot(hidden, params["down"], sizes) + params["down_bias"][keys]
    inverse = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
    return (rows * gates.ravel()[order, None])[inverse].reshape(len(x), TOP_K, -1).sum(1)


def gate_hidden_units(params, x):
    """The gates scale the hidden units, which are normalized."""
    gates, keys = route_tokens(params, x)
    order, sizes = jnp.argsort(keys), count_keys(keys)
    hidden = jax.nn.standardize(lax.ragged_dot(x[order // TOP_K], params["up"], sizes))
    hidden = hidden * params["up_bias"][0] * gates[order // TOP_K, order % TOP_K][:, None]
    rows = lax.ragged_dot(hidden, params["down"], sizes)
    return jax.ops.segment_sum(rows, order // TOP_K, len(x))


def apply_top1_moe(params, x):
    keys = (x @ params["router"]).argmax(-1)
    order = jnp.argsort(keys)
    return apply_swiglu(params, x[order], count_keys(keys))[jnp.argsort(order)]


def route_out_of_range(params, x):
    """Some expert indices are too large, as those of padding tokens are, and some are negative."""
    gates, keys = route_tokens(params, x)
    keys = jnp.where(gates.ravel() < 0.17, (gates.ravel() * 300).astype("int32") - 40, keys)
    order = jnp.argsort(keys)
    return combine_rows(
        1 + apply_swiglu(params, x[order // TOP_K], count_keys(keys))[jnp.argsort(order)], gates
    )


def apply_moe_twice(params, x):
    """The second layer sorts by the first one's keys."""
    keys = (x @ params["router"]).argmax(-1)
    order = jnp.argsort(keys)
    for _ in range(2):
        x = apply_swiglu(params, jnp.tanh(x[order]), count_keys(keys))[jnp.argsort(order)]
    return x


@jax.custom_vjp
def _permute_rows(rows, order):
    return rows[order]


_permute_rows.defvjp(
    lambda x, order: (x[order], order), lambda order, y: (y[jnp.argsort(order)], None)
)


def dispatch_by_custom_vjp(params, x):
    """The gradient of each permutation is also a gather, as in MaxText."""
    gates, keys = route_tokens(params, x)
    order = jnp.lexsort((jnp.arange(len(keys)), keys))
    rows = apply_swiglu(
        params, _permute_rows(jnp.repeat(x, TOP_K, axis=0), order), count_keys(keys)
    )
    return combine_rows(_permute_rows(rows, jnp.argsort(order)), gates)


def dispatch_by_scatter(params, x):
    gates, keys = route_tokens(params, x)
    order = jnp.argsort(keys)
    rows = jnp.zeros((len(keys), WIDTH)).at[jnp.argsort(order)].set(jnp.repeat(x, TOP_K, axis=0))
    zeros = jnp.zeros((len(x), TOP_K, WIDTH))
    rows = zeros.at[order // TOP_K, order % TOP_K].set(apply_swiglu(params, rows, count_keys(keys)))
    return combine_rows(rows, gates)


MATCHED = [
    apply_moe,
    dispatch_by_take,
    combine_by_scatter_add,
    combine_by_scatter_set,
    apply_moe_with_biases,
    gate_hidden_units,
    apply_top1_moe,
    route_out_of_range,
    apply_moe_twice,
    dispatch_by_custom_vjp,
    dispatch_by_scatter,
]


def _mask_by_position(params, rows, sizes):
    bias = jnp.repeat(params["down_bias"], sizes, axis=0, total_repeat_length=len(rows))
    keep_mask = jax.random.bernoulli(jax.random.key(0), 0.9, rows.shape)
    return jnp.where(
        jnp.arange(len(rows))[:, None] < 200, apply_swiglu(params, rows * keep_mask, sizes), bias
    )


def _count_by_searchsorted(keys):
    return jnp.diff(jnp.searchsorted(jnp.sort(keys), jnp.arange(EXPERTS + 1)))


def _use_other_groups(params, rows, sizes):
    return apply_swiglu(params, apply_swiglu(params, rows, sizes), sizes[::-1])


def _unsort_wrongly(params, x):
    gates, keys = route_tokens(params, x)
    order = jnp.argsort(keys)
    return combine_rows(apply_swiglu(params, x[order // TOP_K], count_keys(keys))[order], gates)


def _sort_descending(params, x):
    gates, keys = route_tokens(params, x)
    order = jnp.argsort(-keys)
    return combine_rows(
        apply_swiglu(params, x[order // TOP_K], count_keys(keys))[jnp.argsort(order)], gates
    )


def _route_negative_keys(params, x):
    gates, keys = route_tokens(params, x)
    order, sizes = jnp.argsort(keys := keys - 1), jax.nn.one_hot(keys, EXPERTS, dtype=int).sum(0)
    return combine_rows(apply_swiglu(params, x[order // TOP_K], sizes)[jnp.argsort(order)], gates)


def _make_variant(**changes):
    return lambda params, x: apply_moe(params, x, **changes)


# These depend on each row's index in the sorted order, so the sort of their keys remains.
BY_POSITION = {
    "searched sizes": _make_variant(sizes=_count_by_searchsorted),
    "capped sizes": _make_variant(sizes=lambda keys: jnp.minimum(count_keys(keys), 30)),
    "shifted sizes": _make_variant(sizes=lambda keys: count_keys((keys + 1) % EXPERTS)),
    "reversed sizes": _make_variant(sizes=lambda keys: count_keys(keys)[::-1]),
    "some keys counted": _make_variant(sizes=lambda keys: count_keys(keys[1:])),
    "masks and a repeated bias": _make_variant(experts=_mask_by_position),
    "descending": _sort_descending,
    "negative and uncounted": _route_negative_keys,
}
UNMATCHED = {
    "unsorted wrongly": _unsort_wrongly,
    "other groups": _make_variant(experts=_use_other_groups),
}
