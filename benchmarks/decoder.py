"""A Llama-like training step in plain JAX, and a manually sharded and tuned version of it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

_HEAD_DIM = 128
_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1), optax.adamw(3e-4))
_CAUSAL = functools.partial(jax.nn.dot_product_attention, is_causal=True)
_ROW_PARALLEL = "out", "down", "embed"  # Megatron shards the other weights by columns.
# From the least memory to the least recomputation.
SAVED = {
    "layer inputs": (),
    "attention": ("qkv", "attended", "residual"),
    "attention and one matmul": ("qkv", "attended", "residual", "up"),
    "matmuls": ("qkv", "attended", "residual", "up", "gate"),
}


class Shape(NamedTuple):
    layers: int
    width: int
    hidden: int
    kv_heads: int
    vocabulary: int


class Tuning(NamedTuple):
    """FSDP, with `tensor` and sequence parallelism inside it. `saved` is a key of SAVED."""

    tensor: int
    saved: str
    microbatches: int = 1


def make_arguments(shape: Shape, batch: int, length: int) -> tuple[Any, ...]:
    layers, width, hidden, kv_heads, vocabulary = shape
    per_layer = dict.fromkeys(("query", "out"), (width, width))
    per_layer |= dict.fromkeys(("key", "value"), (width, kv_heads * _HEAD_DIM))
    per_layer |= {"up": (width, hidden), "gate": (width, hidden), "down": (hidden, width)}
    per_layer |= {"first_norm": (width,), "second_norm": (width,)}
    weight = functools.partial(jax.ShapeDtypeStruct, dtype="float32")
    params = {"layers": {name: weight((layers, *dims)) for name, dims in per_layer.items()}}
    params |= {"embed": weight((vocabulary, width)), "head": weight((width, vocabulary))}
    tokens = jax.ShapeDtypeStruct((batch, length), "int32")
    return params, jax.eval_shape(_OPTIMIZER.init, params), tokens


def _apply_rms_norm(x: Any) -> Any:
    promoted = x.astype("float32")
    return (promoted * jax.lax.rsqrt(jnp.square(promoted).mean(-1, keepdims=True) + 1e-5)).astype(
        x.dtype
    )


def _apply_rotary(x: Any) -> Any:
    angles = jnp.arange(x.shape[1])[:, None, None] * 5e5 ** (
        -jnp.arange(0, _HEAD_DIM, 2) / _HEAD_DIM
    )
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _compute_loss(
    params: Any,
    tokens: Any,
    hint: Callable[..., Any] = lambda x, *_: x,
    attention: Any = _CAUSAL,
    wrap_layer: Callable[[Any], Any] = lambda layer: layer,
) -> Any:
    """`hint` accepts a value, the mesh axes of its last two dimensions, and an optional name."""

    def apply_layer(x: Any, w: Any) -> tuple[Any, None]:
        y = hint(_apply_rms_norm(x) * w["first_norm"], None, None)
        q, k, v = (
            hint(y @ w[name], None, "tensor", "qkv").reshape(*x.shape[:2], -1, _HEAD_DIM)
            for name in ("query", "key", "value")
        )
        y = hint(
            attention(_apply_rotary(q), _apply_rotary(k), v).reshape(x.shape),
            None,
            "tensor",
            "attended",
        )
        x = hint(x + y @ w["out"], "tensor", None, "residual")
        y = hint(_apply_rms_norm(x) * w["second_norm"], None, None)
        gate, up = (hint(y @ w[name], None, "tensor", name) for name in ("gate", "up"))
        return hint(x + (jax.nn.silu(gate) * up) @ w["down"], "tensor", None), None

    params = jax.tree.map(lambda w: w.astype("bfloat16"), params)
    x = hint(params["embed"][tokens], "tensor", None)
    x, _ = jax.lax.scan(wrap_layer(apply_layer), x, params["layers"])
    logits = hint(hint(_apply_rms_norm(x), None, None) @ params["head"], None, "tensor").astype(
        "float32"
    )
    targets = jax.nn.one_hot(jnp.roll(tokens, -1, 1), logits.shape[-1])
    return (jax.nn.logsumexp(logits, -1) - (logits * targets).sum(-1)).mean()


def _apply_optimizer(params: Any, state: Any, loss: Any, grads: Any) -> tuple[Any, ...]:
    updates, state = _OPTIMIZER.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


def run_plain_step(params: Any, state: Any, tokens: Any) -> tuple[Any, ...]:
    return _apply_optimizer(params, state, *jax.value_and_grad(_compute_loss)(params, tokens))


def build_tuned_step(tuning: Tuning, mesh: Mesh, args: tuple[Any, ...]) -> Any:
    """Returns the step under `jax.jit`. `mesh` has the axes "data" and "tensor"."""

    def add_hint(x: Any, sequence: str | None, features: str | None, name: str = "") -> Any:
        spec = NamedSharding(mesh, P("data", sequence, features))
        return checkpoint_name(jax.lax.with_sharding_constraint(x, spec), name)

    def get_sharding(path: Any, x: Any) -> NamedSharding:
        name = getattr(path[-1], "key", "norm")
        matrix = ("tensor", "data") if name in _ROW_PARALLEL else ("data", "tensor")
        return NamedSharding(mesh, P() if "norm" in name else P(*[None] * (x.ndim - 2), *matrix))

    by_heads = P("data", None, "tensor")
    cudnn = functools.partial(_CAUSAL, implementation="cudnn")
    attention = jax.shard_map(
        cudnn, mesh=mesh, in_specs=by_heads, out_specs=by_heads, check_vma=False
    )
    policy = jax.checkpoint_policies.save_only_these_names(*SAVED[tuning.saved])

    def gather_weight(name: str, w: Any) -> Any:
        spec = ("tensor", None) if name in _ROW_PARALLEL else (None, "tensor")
        return jax.lax.with_sharding_constraint(w, NamedSharding(mesh, P(*spec[: w.ndim])))

    def wrap_layer(layer: Any) -> Any:
        def run_gathered(x: Any, weights: Any) -> Any:
            return layer(x, {name: gather_weight(name, w) for name, w in weights.items()})

        return jax.checkpoint(run_gathered, policy=policy, prevent_cse=False)

    gradient = jax.value_and_grad(
        lambda w, tokens: _compute_loss(w, tokens, add_hint, attention, wrap_layer)
    )

    def run_step(params: Any, state: Any, tokens: Any) -> tuple[Any, ...]:
        if (count := tuning.microbatches) == 1:
            return _apply_optimizer(params, state, *gradient(params, tokens))

        def accumulate_gradient(total: Any, rows: Any) -> tuple[Any, None]:
            return jax.tree.map(lambda a, b: a + b / count, total, gradient(params, rows)), None

        zeros = 0.0, jax.tree.map(jnp.zeros_like, params)
        parts = tokens.reshape(-1, count, tokens.shape[1]).swapaxes(0, 1)
        # XLA drops the trip count of a loop that it pipelines, and the HLO evaluator needs it.
        return _apply_optimizer(
            params, state, *jax.lax.scan(accumulate_gradient, zeros, parts, unroll=True)[0]
        )

    state = jax.tree.map_with_path(get_sharding, args[:2])
    in_shardings = *state, NamedSharding(mesh, P("data"))
    return jax.jit(
        run_step, in_shardings=in_shardings, out_shardings=(*state, None), donate_argnums=(0, 1)
    )
