"""Runs and fine-tunes the pretrained distilgpt2 on 8 devices, each too small for a full replica.

    pip install ".[examples]"
    python examples/distilgpt2.py

Its attention is unfused, and it fine-tunes on 1,024 tokens under a memory limit that materialized
scores would exceed. Downloads 350 MB from Hugging Face. Exits with status 1 unless the results
match those of one device.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import shardplan

shardplan.emulate_devices(8)  # Leave this out on a machine with several accelerators.

REPOSITORY = "distilbert/distilgpt2"
GENERATION_LIMIT, TRAINING_LIMIT = 100e6, 270e6  # Bytes per device. The weights take 328e6.
NEW_TOKENS, STEPS, BATCH, SEQ = 16, 3, 2, 1024
ANSWER_LENGTH = 32  # As in fine-tuning on long prompts, the loss covers only the last tokens.
PROMPT = "The best way to train a large neural network is"
TEXT = topics["execmodel"]  # A chapter of Python's manual, from the standard library.

CONFIG = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
OPTIMIZER = optax.adamw(5e-5)


def load_weights():
    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    return {
        name.removeprefix("transformer."): array
        for name, array in stored.items()
        if not name.endswith(".attn.bias")  # The causal mask, which is not a weight.
    }


def compute_attention(query, key, value):
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / np.sqrt(query.shape[-1])
    scores = jnp.where(jnp.tri(query.shape[1], dtype=bool), scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), value)


def compute_hidden_states(params, tokens):
    def apply_dense(name, x):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def apply_norm(name, x):
        x = jax.nn.standardize(x, epsilon=CONFIG["layer_norm_epsilon"])
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params["wte.weight"][tokens] + params["wpe.weight"][: tokens.shape[1]]
    for i in range(CONFIG["n_layer"]):
        parts = jnp.split(
            apply_dense(f"h.{i}.attn.c_attn", apply_norm(f"h.{i}.ln_1", x)), 3, axis=-1
        )
        query, key, value = (part.reshape(*tokens.shape, CONFIG["n_head"], -1) for part in parts)
        x += apply_dense(
            f"h.{i}.attn.c_proj", compute_attention(query, key, value).reshape(x.shape)
        )
        hidden = jax.nn.gelu(apply_dense(f"h.{i}.mlp.c_fc", apply_norm(f"h.{i}.ln_2", x)))
        x += apply_dense(f"h.{i}.mlp.c_proj", hidden)
    return apply_norm("ln_f", x)


def generate_tokens(params, prompt):
    def append_token(position, tokens):
        logits = compute_hidden_states(params, tokens)[:, position - 1] @ params["wte.weight"].T
        return tokens.at[:, position].set(logits.argmax(axis=-1))

    tokens = jnp.pad(prompt, ((0, 0), (0, NEW_TOKENS)))
    return jax.lax.fori_loop(prompt.shape[1], tokens.shape[1], append_token, tokens)


def train_step(params, state, tokens):
    def compute_loss(params):
        logits = (
            compute_hidden_states(params, tokens[:, :-1])[:, -ANSWER_LENGTH:]
            @ params["wte.weight"].T
        )
        return optax.softmax_cross_entropy_with_integer_labels(
            logits, tokens[:, -ANSWER_LENGTH:]
        ).mean()

    loss, grads = jax.value_and_grad(compute_loss)(params)
    updates, state = OPTIMIZER.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


def fine_tune(step, params, tokens):
    state, losses = OPTIMIZER.init(params), []
    for _ in range(STEPS):
        params, state, loss = step(params, state, tokens)
        losses.append(float(loss))
    return losses


def count_bytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def require(condition, message):
    if not condition:
        sys.exit(message)


def show_plan(title, plan, total_bytes):
    print(
        f"\n{title} {total_bytes / 1e6:.0f} MB; the device limit is {plan.memory_limit / 1e6:.0f} "
        "MB."
    )
    print(plan)
    require(
        plan.peak_bytes <= plan.memory_limit < total_bytes, "The limit does not force sharding."
    )


def check_unfused_memory(cluster, *args):
    """Checks that the step exceeds TRAINING_LIMIT when all graph rewrites are disabled."""
    unfused = replace(cluster, device=replace(cluster.device, fused_attention=False))
    options = {"recompute": "as-written", "microbatches": 1, "stages": 1, "donate_argnums": (0, 1)}
    try:
        shardplan.plan(train_step, *args, cluster=unfused, memory_limit=TRAINING_LIMIT, **options)
    except shardplan.NoPlanFitsError as error:
        print(f"With unfused attention, {str(error).splitlines()[0]}")
    else:
        sys.exit("Unfused attention also fits the memory limit.")


def main():
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0; transformers still installs 0.23.
        tokenizer = tokenizer.compile()
    params = load_weights()

    prompt = np.array([tokenizer.encode(PROMPT).ids], np.int32)
    sharded_step = shardplan.parallelize(generate_tokens, memory_limit=GENERATION_LIMIT)
    show_plan(
        "Generation: the weights take", sharded_step.plan(params, prompt), count_bytes(params)
    )
    expected, actual = (
        step(params, prompt)[0].tolist() for step in (jax.jit(generate_tokens), sharded_step)
    )
    print(f"1 device:  {tokenizer.decode(expected)!r}\n8 devices: {tokenizer.decode(actual)!r}")
    require(actual == expected, "The tokens differ.")

    tokens = np.array(tokenizer.encode(TEXT).ids[: BATCH * (SEQ + 1)], np.int32).reshape(BATCH, -1)
    state = jax.eval_shape(OPTIMIZER.init, params)
    reference_step = jax.jit(train_step, donate_argnums=(0, 1))
    sharded_step = shardplan.parallelize(
        train_step, memory_limit=TRAINING_LIMIT, donate_argnums=(0, 1)
    )
    plan = sharded_step.plan(params, state, tokens)
    title = "Fine-tuning: weights, gradients and optimizer state take"
    show_plan(title, plan, 2 * count_bytes(params) + count_bytes(state))
    check_unfused_memory(plan.cluster, params, state, tokens)
    expected, actual = (fine_tune(step, params, tokens) for step in (reference_step, sharded_step))
    print(f"1 device:  {np.round(expected, 4)}\n8 devices: {np.round(actual, 4)}")
    require(np.allclose(actual, expected, rtol=1e-3), "The losses differ.")
    print("\nThe tokens and the losses match.")


if __name__ == "__main__":
    main()
