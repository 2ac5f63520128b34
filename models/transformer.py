"""One decoder, in plain JAX, for the GPT-2, Llama, Mistral, Qwen and Mixtral families."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from ..errors import ShardplanError
from .experts import Layer, apply_capacity_moe, apply_dropless_moe, select_experts
from .rope import Rope
from .weights import (
    Params,
    apply_dense,
    apply_norm,
    count_parameters,
    make_dense_shapes,
    make_norm_shapes,
    make_weight_shape,
)

ACTIVATIONS = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "gelu_fast": jax.nn.gelu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}
PROJECTIONS = ("query", "key", "value", "out")
FEED_FORWARD = ("gate", "up", "down")
MAX_LAYERS = 10_000

_SAVED_NAME = "product"
_policies = jax.checkpoint_policies
CHECKPOINT_POLICIES = {
    "full": _policies.nothing_saveable,
    "selective": _policies.save_from_both_policies(
        _policies.dots_with_no_batch_dims_saveable, _policies.save_only_these_names(_SAVED_NAME)
    ),
}

# Maps queries, keys, values, the window, the first position and a layer's cache to the attention
# output and the new cache. Training, prefill and decode differ only in this function.
Attend = Callable[[jax.Array, jax.Array, jax.Array, int | None, Any, Any], tuple[jax.Array, Any]]


@dataclass(frozen=True, kw_only=True)
class Transformer:
    """The defaults are Llama's."""

    vocab: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    hidden: int
    positions: int = 0  # Rows of the learned position embedding; 0 selects RoPE.
    rope: Rope = field(default_factory=Rope)
    layer_norm: bool = False  # Else an RMS norm.
    epsilon: float = 1e-5
    head_norm: bool = False  # Of each head's queries and keys.
    gated: bool = True
    activation: str = "silu"
    biased: tuple[str, ...] = ()
    tied: bool = False
    window: int | None = None
    unwindowed: frozenset[int] = frozenset()  # Layers with full attention despite `window`.
    experts: int = 0
    chosen_experts: int = 0
    expert_hidden: int | None = None  # Defaults to `hidden`.
    dense_layers: frozenset[int] = frozenset()  # Layers of an MoE model that have no experts.
    dropless: bool = False
    normalized_gates: bool = True  # False requires `dropless`.
    dtype: str = "bfloat16"
    recompute: str = "none"
    scan: bool = False

    def __post_init__(self) -> None:
        if self.layers > MAX_LAYERS:
            raise ShardplanError(f"--layers is {self.layers}; set it to at most {MAX_LAYERS}")
        for feature, kinds in ("a sliding window", self.windows), ("experts", self._moe_flags):
            if self.scan and len(set(kinds)) > 1:
                raise ShardplanError(
                    f"--scan needs identical layers, but only some of these have {feature}; "
                    "use --no-scan"
                )

    @property
    def _moe_flags(self) -> list[bool]:
        return [bool(self.experts) and i not in self.dense_layers for i in range(self.layers)]

    @property
    def windows(self) -> list[int | None]:
        return [None if i in self.unwindowed else self.window for i in range(self.layers)]

    def build_weight_shapes(self) -> Params:
        shapes = {
            "embed": make_weight_shape(self.vocab, self.width),
            "layers": self.stack_layers(
                [*map(functools.cache(self._build_layer_shapes), self._moe_flags)]
            ),
            "norm": make_norm_shapes(self.width, self.layer_norm),
        }
        if self.positions:
            shapes["position"] = make_weight_shape(self.positions, self.width)
        if not self.tied:
            shapes["unembed"] = make_weight_shape(self.vocab, self.width)
        return shapes

    def stack_layers(self, layers: list[Params]) -> Any:
        """Stacks the layers' shapes along a leading axis if `scan` is set."""
        return _stack_shapes(layers[0], self.layers) if self.scan else layers

    def _build_layer_shapes(self, is_moe: bool) -> Params:
        def make_linear_shapes(**sizes: tuple[int, int]) -> Params:
            return {
                name: make_dense_shapes(*size, name in self.biased) for name, size in sizes.items()
            }

        hidden = (is_moe and self.expert_hidden) or self.hidden
        width, up = self.width, (self.width, hidden)
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        layer = make_linear_shapes(
            query=(width, queries), key=(width, keys), value=(width, keys), out=(queries, width)
        )
        layer |= dict.fromkeys(("norm1", "norm2"), make_norm_shapes(width, self.layer_norm))
        if self.head_norm:
            layer |= dict.fromkeys(
                ("query_norm", "key_norm"), make_norm_shapes(self.head_width, False)
            )
        feed_forward = make_linear_shapes(
            up=up, down=(hidden, width), **{"gate": up} if self.gated else {}
        )
        if is_moe:
            experts = _stack_shapes(feed_forward, self.experts)
            return layer | make_linear_shapes(router=(width, self.experts)) | {"experts": experts}
        return layer | feed_forward

    def count_layer_flops(self, length: int, context: int) -> int:
        """Matmul FLOPs for the last `length` tokens of `context`, excluding masked scores."""
        active_parameters = 0
        for layer in map(functools.cache(self._build_layer_shapes), self._moe_flags):
            active_parameters += sum(part["w"].size for part in layer.values() if "w" in part)
            if "experts" in layer:
                active_parameters += (
                    count_parameters(layer["experts"]) // self.experts * self.chosen_experts
                )
        pair_count = sum(
            _count_visible_pairs(context, window) - _count_visible_pairs(context - length, window)
            for window in self.windows
        )
        return 2 * active_parameters * length + 4 * pair_count * self.heads * self.head_width

    def compute_hidden_states(
        self, params: Params, tokens: jax.Array, attend: Attend, start: Any = 0, cache: Any = None
    ) -> tuple[jax.Array, Any]:
        """Returns the last layer's output for tokens from position `start`, and the new cache."""
        x, rotation = params["embed"][tokens], None
        if self.positions:
            x += jax.lax.dynamic_slice_in_dim(params["position"], start, tokens.shape[1])
        else:
            rotation = self._compute_rotation(start, tokens.shape[1])
        x = x.astype(self.dtype)

        @functools.cache
        def get_jitted_layer(window: int | None) -> Any:
            layer = functools.partial(self._apply_layer, attend, window)
            if policy := CHECKPOINT_POLICIES.get(self.recompute):
                layer = jax.checkpoint(layer, policy=policy, prevent_cse=not self.scan)
            return jax.jit(layer)  # Traced and differentiated once, however many layers there are.

        if self.scan:
            layer = functools.partial(get_jitted_layer(self.windows[0]), start, rotation)
            return jax.lax.scan(lambda x, slices: layer(x, *slices), x, (params["layers"], cache))
        caches = list(cache or [None] * self.layers)
        for i, window in enumerate(self.windows):
            x, caches[i] = get_jitted_layer(window)(
                start, rotation, x, params["layers"][i], caches[i]
            )
        return x, caches

    def compute_logits(self, params: Params, x: jax.Array) -> jax.Array:
        table = params["embed" if self.tied else "unembed"].astype(x.dtype)
        return jnp.inner(self._apply_norm(params["norm"], x), table).astype(jnp.float32)

    def _apply_layer(
        self,
        attend: Attend,
        window: int | None,
        start: Any,
        rotation: tuple[jax.Array, jax.Array] | None,
        x: jax.Array,
        params: Params,
        cache: Any,
    ) -> tuple[jax.Array, Any]:
        def project_heads(name: str, normed: jax.Array) -> jax.Array:
            y = apply_dense(params[name], normed).reshape(*x.shape[:2], -1, self.head_width)
            if f"{name}_norm" in params:
                y = self._apply_norm(params[f"{name}_norm"], y)
            return _apply_rope(y, *rotation) if rotation and name != "value" else y

        if self.recompute == "attention":
            attend = jax.checkpoint(attend, static_argnums=(3,), prevent_cse=not self.scan)
        normed = self._apply_norm(params["norm1"], x)
        query, key, value = (project_heads(name, normed) for name in ("query", "key", "value"))
        attended, cache = attend(query, key, value, window, start, cache)
        x += apply_dense(params["out"], self._mark_saved(attended).reshape(*x.shape[:2], -1))
        normed = self._apply_norm(params["norm2"], x)
        if "experts" not in params:
            return x + self._apply_feed_forward(apply_dense, params, normed), cache
        return x + self._apply_moe(
            params["experts"], apply_dense(params["router"], normed), normed
        ), cache

    def _apply_moe(self, params: Params, scores: jax.Array, x: jax.Array) -> jax.Array:
        def apply_experts(layer: Layer, x: jax.Array) -> jax.Array:
            return self._apply_feed_forward(lambda *args: self._mark_saved(layer(*args)), params, x)

        if not self.dropless:
            apply_each_expert = functools.partial(apply_experts, jax.vmap(apply_dense))
            return apply_capacity_moe(x, scores, self.chosen_experts, apply_each_expert)
        gates, indices = select_experts(scores, self.chosen_experts, self.normalized_gates)
        return apply_dropless_moe(x, gates, indices, self.experts, apply_experts)

    def _apply_feed_forward(self, apply: Layer, params: Params, x: jax.Array) -> jax.Array:
        hidden = ACTIVATIONS[self.activation](apply(params["gate" if self.gated else "up"], x))
        return apply(params["down"], hidden * apply(params["up"], x) if self.gated else hidden)

    def _mark_saved(self, x: jax.Array) -> jax.Array:
        """Saves a batched matmul's result, which the selective policy would treat as scores."""
        return checkpoint_name(x, _SAVED_NAME) if self.recompute == "selective" else x

    def _apply_norm(self, params: Params, x: jax.Array) -> jax.Array:
        return apply_norm(params, x, -1, self.epsilon)

    def _compute_rotation(self, start: Any, token_count: int) -> tuple[jax.Array, jax.Array]:
        """The first half of a head has negative angles, which saves `_apply_rope` a negation."""
        positions = start + jnp.arange(token_count)
        frequencies = self.rope.compute_frequencies(self.head_width, start + token_count)
        concatenate = np.concatenate if isinstance(frequencies, np.ndarray) else jnp.concatenate
        signed_frequencies = concatenate([-frequencies, frequencies], dtype="float32")
        angles, factor = (
            positions[None, :, None, None] * signed_frequencies,
            self.rope.attention_factor,
        )

        def scale_and_cast(x: jax.Array) -> jax.Array:
            return (x if factor == 1 else x * factor).astype(self.dtype)

        return scale_and_cast(jnp.cos(angles)), scale_and_cast(jnp.sin(angles))


def _count_visible_pairs(tokens: int, window: int | None) -> int:
    """Counts the (query, key) pairs of causal attention within `window`."""
    window_size = min(window or tokens, tokens)
    return window_size * (window_size + 1) // 2 + (tokens - window_size) * window_size


def _apply_rope(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    return x * cos + jnp.concatenate(jnp.split(x, 2, axis=-1)[::-1], axis=-1) * sin


def _stack_shapes(shapes: Params, copy_count: int) -> Params:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((copy_count, *x.shape), x.dtype), shapes)
