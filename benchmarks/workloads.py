"""Three training steps, each with its conventional manual shardings.

Each has only a few layers. `hint(x, name)` is the identity unless a recipe constrains `name`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

Hint = Callable[[jax.Array, str], jax.Array]
DATA, MODEL, ALL = "data", "model", ("data", "model")


class ManualRecipe(NamedTuple):
    """`weights` maps parameter names to specs, and `hints` activation names. Others replicate."""

    name: str
    model_sizes: Sequence[int]
    batch: Any = DATA
    weights: Mapping[str, Sequence[Any]] = {}
    hints: Mapping[str, Sequence[Any]] = {}


class Benchmark(NamedTuple):
    nodes: int
    per_node: int
    weights: dict[str, Any]
    batch: dict[str, Any]
    loss: Callable[[Any, Any, Hint], jax.Array]
    recipes: Sequence[ManualRecipe]

    @property
    def cluster(self) -> dict[str, Any]:
        """H100s at 400 TFLOP/s, with NVLink in a node and 400 Gb/s per device between nodes."""
        levels = [(self.nodes, 5e10, 1e-5), (self.per_node, 4.5e11, 3e-6)]
        return {
            "device": {"flops": 4e14, "memory": 8e10, "memory_bandwidth": 3.35e12},
            "levels": [dict(zip(("size", "bandwidth", "latency"), level)) for level in levels],
        }

    @property
    def arguments(self) -> tuple[Any, Any]:
        return {
            "params": self.weights,
            "adam": jax.eval_shape(_ADAM.init, self.weights),
        }, self.batch

    def build_step(self, hint: Hint = lambda x, name: x) -> Callable[..., Any]:
        def train_step(state: dict[str, Any], batch: Any) -> tuple[dict[str, Any], jax.Array]:
            loss, grads = jax.value_and_grad(self.loss)(state["params"], batch, hint)
            updates, adam = _ADAM.update(grads, state["adam"])
            return {"params": optax.apply_updates(state["params"], updates), "adam": adam}, loss

        return train_step


_ADAM = optax.adam(1e-3)
DATA_PARALLEL = ManualRecipe("data parallel", [1])


def _make_floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _make_ids(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _compute_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1])).mean()


def _compute_vit_loss(params: Any, batch: Any, hint: Hint) -> jax.Array:
    x = hint(batch["patches"] @ params["patch"] + params["position"], "tokens")
    for layer in params["layers"]:
        h = jax.nn.standardize(x)
        q, k, v = (hint(jnp.einsum("bsd,dhe->bshe", h, layer[w]), "heads") for w in ("q", "k", "v"))
        attention_output = hint(jax.nn.dot_product_attention(q, k, v), "heads")
        x = hint(x + jnp.einsum("bshe,hed->bsd", attention_output, layer["o"]), "tokens")
        h = hint(jax.nn.standardize(x) @ layer["up"], "heads")
        x = hint(x + jax.nn.gelu(h) @ layer["down"], "tokens")
    return _compute_cross_entropy(x.mean(1) @ params["head"], batch["labels"])


def _build_vit() -> Benchmark:
    """ViT-22B's widths, on 96 images of 256 patches."""
    width, heads, hidden = 6144, 48, 24576
    layer = dict.fromkeys("qkv", _make_floats(width, heads, 128)) | {
        "o": _make_floats(heads, 128, width)
    }
    layer |= {"up": _make_floats(width, hidden), "down": _make_floats(hidden, width)}
    weights = {"patch": _make_floats(588, width), "position": _make_floats(256, width)}
    weights |= {"layers": [layer] * 3, "head": _make_floats(width, 1000)}
    specs = dict.fromkeys("qkv", (None, MODEL, None)) | {"o": (MODEL, None, None)}
    specs |= {"up": (None, MODEL), "down": (MODEL, None)}
    hints = {"tokens": (DATA,), "heads": (DATA, None, MODEL)}
    recipes = [DATA_PARALLEL, ManualRecipe("Megatron", [2, 4, 8, 24], DATA, specs, hints)]
    return Benchmark(
        3,
        8,
        weights,
        {"patches": _make_floats(96, 256, 588), "labels": _make_ids(96)},
        _compute_vit_loss,
        recipes,
    )


def _compute_lstm_loss(params: Any, batch: Any, hint: Hint) -> jax.Array:
    def apply_cell(carry: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        memory, h = carry
        gates = jnp.einsum("bd,dgh->bgh", jnp.concatenate([x, h], 1), params["gates"])
        keep, write, read, new = jnp.unstack(hint(gates, "gates"), axis=1)
        memory = jax.nn.sigmoid(keep) * memory + jax.nn.sigmoid(write) * jnp.tanh(new)
        h = hint((jax.nn.sigmoid(read) * jnp.tanh(memory)) @ params["project"], "state")
        return (memory, h), h

    rows = hint(params["embed"][hint(batch["tokens"].T, "ids")], "rows")
    xs, count = hint(rows, "steps"), len(batch["tokens"])
    start = [jnp.zeros((count, size)) for size in params["project"].shape]
    hs = hint(lax.scan(apply_cell, tuple(start), xs)[1], "outputs")
    return _compute_cross_entropy(hint(hs @ params["softmax"], "logits"), batch["targets"].T)


def _build_lstm() -> Benchmark:
    """A projected LSTM language model with a full softmax over 240,000 words."""
    vocab, width, memory = 240_000, 1536, 6144
    weights = {"embed": _make_floats(vocab, width), "softmax": _make_floats(width, vocab)}
    weights |= {"gates": _make_floats(2 * width, 4, memory), "project": _make_floats(memory, width)}
    tables = {"embed": (None, ALL), "softmax": (None, ALL)}
    hints = {"ids": (), "rows": (None, None, ALL), "outputs": (), "logits": (None, None, ALL)}
    cell = {"gates": (None, None, MODEL), "project": (MODEL, None)}
    cell_hints = {"steps": (None, DATA), "state": (DATA,), "gates": (DATA, None, MODEL)}
    recipes = [
        DATA_PARALLEL,
        ManualRecipe("split vocabulary", [1, 2, 6, 12], DATA, tables | cell, hints | cell_hints),
    ]
    return Benchmark(
        2,
        6,
        weights,
        dict.fromkeys(("tokens", "targets"), _make_ids(384, 20)),
        _compute_lstm_loss,
        recipes,
    )


def _compute_towers_loss(params: Any, batch: Any, hint: Hint) -> jax.Array:
    def apply_tower(name: str) -> jax.Array:
        rows = hint(params[name]["table"][hint(batch[name], "ids")], "rows")
        x = hint(hint(rows.mean(1), "pooled"), "examples")
        for w in params[name]["mlp"]:
            x = hint(jax.nn.gelu(x @ w), "examples")
        return x * lax.rsqrt((x * x).sum(1, keepdims=True))

    logits = hint(20 * apply_tower("query") @ hint(apply_tower("item"), "candidates").T, "examples")
    return _compute_cross_entropy(logits, jnp.arange(len(logits)))


def _build_towers() -> Benchmark:
    """Two-tower retrieval: bags of embeddings, with the whole batch as negatives."""
    mlp = [_make_floats(256, 2048), _make_floats(2048, 2048), _make_floats(2048, 256)]
    rows = {"query": 8_000_000, "item": 20_000_000}
    weights = {
        name: {"table": _make_floats(count, 256), "mlp": mlp} for name, count in rows.items()
    }
    hints = {"ids": (), "rows": (None, None, ALL), "pooled": (None, ALL), "examples": (ALL,)}
    split = ManualRecipe(
        "tables by column", [1], ALL, {"table": (None, ALL)}, hints | {"candidates": ()}
    )
    return Benchmark(
        2,
        8,
        weights,
        dict.fromkeys(rows, _make_ids(32768, 16)),
        _compute_towers_loss,
        [DATA_PARALLEL, split],
    )


WORKLOADS = {"vit": _build_vit(), "lstm": _build_lstm(), "towers": _build_towers()}
