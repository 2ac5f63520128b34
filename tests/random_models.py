"""Small random transformers, whose features each trigger one of the planner's rewrites."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import shardplan

WIDTH, HEAD_DIM, HIDDEN, EXPERT_COUNT, TOP_K = 16, 8, 24, 4, 2
CHECKPOINT_POLICIES = {"all": None, "matmuls": jax.checkpoint_policies.dots_saveable}


@dataclass(frozen=True)
class Model:
    """`user_scan` is where the step has a scan of `scan_length` iterations beside its layers."""

    batch_size: int
    seq_length: int
    vocab_size: int
    head_count: int
    kv_head_count: int
    layer_count: int
    mask: str
    has_experts: bool
    scans_layers: bool
    checkpoint: str | None
    user_scan: str | None
    scan_length: int
    pin: tuple[int | None, ...] | None
    ties_embeddings: bool
    dtype: str
    has_large_scan: bool

    def make_arguments(self):
        rng = np.random.default_rng(0)
        experts = (EXPERT_COUNT,) * self.has_experts
        shapes = {
            "q": (WIDTH, self.head_count * HEAD_DIM),
            "k": (WIDTH, self.kv_head_count * HEAD_DIM),
            "v": (WIDTH, self.kv_head_count * HEAD_DIM),
            "out": (self.head_count * HEAD_DIM, WIDTH),
            "up": (*experts, WIDTH, HIDDEN),
            "down": (*experts, HIDDEN, WIDTH),
        } | ({"router": (WIDTH, *experts)} if experts else {})

        def draw_array(*shape):
            return rng.normal(0, 0.25, shape).astype("float32")

        layers = [{k: draw_array(*x) for k, x in shapes.items()} for _ in range(self.layer_count)]
        if self.scans_layers:
            layers = jax.tree.map(lambda *xs: np.stack(xs), *layers)
        weights = {"embed": 4 * draw_array(self.vocab_size, WIDTH), "layers": layers}
        if not self.ties_embeddings:
            weights["head"] = draw_array(WIDTH, self.vocab_size)
        shape = self.batch_size, self.seq_length
        tokens, targets = rng.integers(self.vocab_size, size=(2, *shape), dtype="int32")
        lengths = rng.integers(1, self.seq_length, (self.batch_size, 1))
        batch = {"tokens": tokens, "targets": targets, "mask": np.arange(shape[1]) < lengths}
        size = 257 if self.has_large_scan and self.user_scan == "independent" else 5
        return weights, batch, draw_array(self.scan_length, size), draw_array(size, size)

    def compute_gradients(self, weights, batch, observations, transition):
        loss, gradients = jax.value_and_grad(self.compute_loss)(weights, batch)
        if self.user_scan == "optimizer":

            def refine(x, _):
                return 1.1 * x - 0.1 * x @ (x.T @ x), None

            gradients["embed"] = lax.scan(refine, gradients["embed"], length=self.scan_length)[0]
        if self.user_scan != "independent":
            return gradients, loss

        def accumulate(total, observation):
            if self.has_large_scan:
                observation = jnp.tanh((observation * transition) @ transition).mean(0)
            total = jnp.tanh(observation @ transition) + 0.9 * total
            return total, total

        initial = jnp.zeros(observations.shape[1:])
        return gradients, loss, lax.scan(accumulate, initial, observations, reverse=True)[1]

    def compute_loss(self, weights, batch):
        embeddings = weights["embed"][batch["tokens"]]
        apply_layer = functools.partial(self.apply_layer, batch["mask"], embeddings)
        if self.checkpoint:
            apply_layer = jax.checkpoint(apply_layer, policy=CHECKPOINT_POLICIES[self.checkpoint])
        x = embeddings.astype(self.dtype)
        if self.scans_layers:
            x = lax.scan(lambda x, layer: (apply_layer(x, layer), None), x, weights["layers"])[0]
        else:
            x = functools.reduce(apply_layer, weights["layers"], x)
        if self.user_scan == "activations":
            x = lax.scan(lambda x, _: (x + 0.1 * jnp.tanh(x), None), x, length=self.scan_length)[0]
        head = weights["embed"].T if self.ties_embeddings else weights["head"]
        logits = (normalize(x) @ head.astype(self.dtype)).astype("float32")
        target_logits = jnp.take_along_axis(logits, batch["targets"][..., None], -1)[..., 0]
        losses = jax.nn.logsumexp(logits, -1) - target_logits
        return jnp.where(batch["mask"], losses, 0).sum() / batch["mask"].sum()

    def apply_layer(self, mask, embeddings, x, layer):
        # Routing by the float32 embeddings keeps rounding from changing a token's experts.
        routing = embeddings @ layer["router"] if self.has_experts else None
        layer = jax.tree.map(lambda w: w.astype(self.dtype), layer)
        q, k, v = ((normalize(x) @ layer[n]).reshape(*x.shape[:2], -1, HEAD_DIM) for n in "qkv")
        x += self.compute_attention(q, k, v, mask).reshape(*x.shape[:2], -1) @ layer["out"]
        if self.pin:
            x = shardplan.shard(x, self.pin)
        if not self.has_experts:
            return x + jnp.tanh(normalize(x) @ layer["up"]) @ layer["down"]
        scores, expert_ids = lax.top_k(routing.reshape(-1, EXPERT_COUNT), TOP_K)
        order = jnp.argsort(expert_ids.ravel())
        sizes = jnp.bincount(expert_ids.ravel(), length=EXPERT_COUNT)
        rows = normalize(x).reshape(-1, WIDTH)[order // TOP_K]
        rows = jnp.tanh(lax.ragged_dot(rows, layer["up"], sizes))
        rows = lax.ragged_dot(rows, layer["down"], sizes)[jnp.argsort(order)]
        gates = jax.nn.softmax(scores).astype(self.dtype)[..., None]
        return x + (rows.reshape(-1, TOP_K, WIDTH) * gates).sum(1).reshape(x.shape)

    def compute_attention(self, q, k, v, mask):
        k, v = (jnp.repeat(x, self.head_count // self.kv_head_count, axis=2) for x in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype("float32") * HEAD_DIM**-0.5
        if self.mask != "none":
            distances = jnp.arange(self.seq_length)[:, None] - jnp.arange(self.seq_length)
            window = 40 if self.mask == "window" else self.seq_length
            is_visible = (distances >= 0) & (distances < window)
            is_visible = mask[:, None, None, :] if self.mask == "padding" else is_visible
            scores = jnp.where(is_visible, scores, -1e30)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)


def normalize(x):
    wide = x.astype("float32")
    return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def draw_model(rng):
    """Scan lengths often equal a microbatch count, and some sizes divide by no device count."""
    head_count = rng.choice([1, 2, 2, 4])
    batch_size = rng.choice([2, 2, 4, 4, 6, 3])
    return Model(
        batch_size=batch_size,
        seq_length=rng.choice([128] * 5 + [192, 256, 131]),
        vocab_size=rng.choice([200, 200, 201]),
        head_count=head_count,
        kv_head_count=rng.choice([1, head_count]),
        layer_count=rng.choice([1, 1, 1, 2]),
        mask=rng.choice(["none", "causal", "causal", "window", "padding"]),
        has_experts=rng.random() < 0.17,
        scans_layers=rng.random() < 0.35,
        checkpoint=rng.choice([None, None, *CHECKPOINT_POLICIES]),
        user_scan=rng.choice([None, None, "independent", "optimizer", "activations"]),
        scan_length=rng.choice(list_microbatch_counts(batch_size)),
        pin=rng.choice([None] * 9 + [(None, 2, None), (None, None, 2), (None, 1, 1)]),
        ties_embeddings=rng.random() < 0.3,
        dtype=rng.choice(["float32"] * 6 + ["bfloat16", "float16"]),
        has_large_scan=rng.random() < 0.3,  # It can then take longer than the microbatch loop.
    )


def list_microbatch_counts(batch_size):
    return [count for count in range(2, batch_size + 1) if batch_size % count == 0]
