"""The training, prefill and decode steps of a transformer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..frontends.signature import Function
from .configs.ignored_fields import describe_ignored_fields
from .experts import CAPACITY_FACTOR
from .model import Decoding, Model, build_inference_model
from .training import build_training_model, compute_cross_entropy
from .transformer import FEED_FORWARD, PROJECTIONS, Transformer
from .weights import Params, initialize_weights


@dataclass(frozen=True, kw_only=True)
class LanguageModel(Transformer):
    batch: int
    seq: int  # In decode, the length of the context.
    mode: str = "train"
    unapplied_fields: dict[str, Any] | None = None  # Of its config; None for a built-in model.

    def build_model(self, name: str) -> Model:
        if 0 < self.positions < self.seq:
            return replace(self, positions=self.seq).build_model(name)
        modes = {
            "train": self._build_training,
            "prefill": self._build_prefill,
            "decode": self._build_decode,
        }
        return replace(
            modes[self.mode](name), ignored_config_fields=self._describe_ignored_fields()
        )

    def _describe_ignored_fields(self) -> dict[str, str]:
        if self.unapplied_fields is None:
            return {}
        descriptions = describe_ignored_fields(self.unapplied_fields, self.mode == "train")
        if not self.dropless and CAPACITY_FACTOR * self.chosen_experts < self.experts:
            descriptions["num_experts_per_tok"] = (
                f"{self.chosen_experts} (an upper bound: in training and prefill, an expert drops "
                f"tokens beyond a capacity factor of {CAPACITY_FACTOR})"
            )
        return descriptions

    def compute_loss(self, params: Params, batch: Params) -> jax.Array:
        x, _ = self.compute_hidden_states(params, batch["tokens"], _attend_causally)
        return compute_cross_entropy(self.compute_logits(params, x), batch["targets"])

    def run_prefill(self, params: Params, tokens: jax.Array) -> tuple[Params, jax.Array]:
        """Returns the prompts' cache, and the logits of the next token."""
        x, layers = self.compute_hidden_states(params, tokens, _attend_and_fill_cache)
        cache = {"length": jnp.int32(tokens.shape[1]), "layers": layers}
        return cache, self.compute_logits(params, x[:, -1])

    def run_decode(
        self, params: Params, cache: Params, tokens: jax.Array
    ) -> tuple[Params, jax.Array]:
        """Appends a token to each sequence. Returns the new cache and the next token's logits."""
        length = cache["length"]
        x, layers = self.compute_hidden_states(
            params, tokens, _attend_to_cache, length, cache["layers"]
        )
        return {"length": length + 1, "layers": layers}, self.compute_logits(params, x[:, 0])

    def _build_training(self, name: str) -> Model:
        def make_batch(rng: np.random.Generator) -> Params:
            text = self._sample_tokens(rng, self.seq + 1)
            return {"tokens": text[:, :-1], "targets": text[:, 1:]}

        tokens = jax.ShapeDtypeStruct((self.batch, self.seq), jnp.int32)
        return build_training_model(
            name,
            self.compute_loss,
            self.build_weight_shapes(),
            {"tokens": tokens, "targets": tokens},
            make_batch,
            self._count_forward_flops(self.seq, logit_count=self.seq),
            tokens=tokens.size,
            settings=self._format_settings(),
        )

    def _build_prefill(self, name: str) -> Model:
        return self._build_inference(name, Function(self.run_prefill), self.seq, (), lambda _: ())

    def _build_decode(self, name: str) -> Model:
        def build_cache_shapes(window: int | None) -> Params:
            shape = self.batch, min(window or self.seq, self.seq), self.kv_heads, self.head_width
            return dict.fromkeys(("key", "value"), jax.ShapeDtypeStruct(shape, self.dtype))

        def make_cache(rng: np.random.Generator) -> tuple[Params]:
            return (
                {
                    "length": np.array(self.seq // 2, np.int32),
                    "layers": initialize_weights(layers, rng),
                },
            )

        layers = self.stack_layers([build_cache_shapes(window) for window in self.windows])
        cache = {"length": jax.ShapeDtypeStruct((), jnp.int32), "layers": layers}
        model = self._build_inference(
            name, Function(self.run_decode, donate_argnums=1), 1, (cache,), make_cache
        )
        return replace(model, decoding=Decoding(self.run_prefill, self.seq, self.vocab))

    def _build_inference(
        self,
        name: str,
        function: Function,
        length: int,
        caches: tuple[Params, ...],
        make_caches: Callable[[np.random.Generator], tuple[Params, ...]],
    ) -> Model:
        def make_args() -> tuple[Any, ...]:
            rng = np.random.default_rng(0)
            return (
                initialize_weights(weights, rng),
                *make_caches(rng),
                self._sample_tokens(rng, length),
            )

        weights = jax.tree.map(
            lambda w: jax.ShapeDtypeStruct(w.shape, self.dtype), self.build_weight_shapes()
        )
        tokens = jax.ShapeDtypeStruct((self.batch, length), jnp.int32)
        return build_inference_model(
            name,
            function,
            (weights, *caches, tokens),
            make_args,
            model_flops=self._count_forward_flops(length, logit_count=1),
            settings=self._format_settings(),
        )

    def _sample_tokens(self, rng: np.random.Generator, length: int) -> np.ndarray:
        return rng.integers(self.vocab, size=(self.batch, length), dtype=np.int32)

    def _count_forward_flops(self, length: int, logit_count: int) -> int:
        logits = 2 * logit_count * self.width * self.vocab
        return self.batch * (self.count_layer_flops(length, self.seq) + logits)

    def _format_settings(self) -> str:
        layers = f"layers {self.layers}" + " under scan" * self.scan
        return f"{self.mode}, {self.dtype}, batch {self.batch}, seq {self.seq}, {layers}"


def create_gpt2(width: int, heads: int, positions: int, **sizes: Any) -> LanguageModel:
    return LanguageModel(
        width=width,
        heads=heads,
        kv_heads=heads,
        head_width=width // heads,
        hidden=4 * width,
        positions=positions,
        seq=positions,
        layer_norm=True,
        gated=False,
        activation="gelu_new",
        biased=PROJECTIONS + FEED_FORWARD,
        tied=True,
        dtype="float32",
        **sizes,
    )


def _attend_causally(
    query: jax.Array, key: jax.Array, value: jax.Array, window: int | None, *_: Any
) -> tuple[jax.Array, None]:
    window_size = (window - 1, 0) if window and window < key.shape[1] else None
    output = jax.nn.dot_product_attention(
        query, key, value, is_causal=True, local_window_size=window_size
    )
    return output, None


def _attend_and_fill_cache(
    query: jax.Array, key: jax.Array, value: jax.Array, window: int | None, *_: Any
) -> tuple[jax.Array, Params]:
    def to_ring_buffer(x: jax.Array) -> jax.Array:
        length = x.shape[1]
        return jnp.roll(x[:, -window:], length, axis=1) if window and window < length else x

    return _attend_causally(query, key, value, window)[0], {
        "key": to_ring_buffer(key),
        "value": to_ring_buffer(value),
    }


def _attend_to_cache(
    query: jax.Array, key: jax.Array, value: jax.Array, _: int | None, position: Any, cache: Params
) -> tuple[jax.Array, Params]:
    """The cache is a ring buffer of at most the window's size."""
    slots = cache["key"].shape[1]
    key, value = (
        jax.lax.dynamic_update_slice_in_dim(
            cache[name], new, jax.lax.rem(position, slots), axis=1, allow_negative_indices=False
        )
        for name, new in (("key", key), ("value", value))
    )
    output = jax.nn.dot_product_attention(query, key, value, mask=jnp.arange(slots) <= position)
    return output, {"key": key, "value": value}
