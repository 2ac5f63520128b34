"""Fine-tunes the pretrained SmolLM2 from PyTorch on 8 devices, in microbatches and in two stages.

    pip install ".[torch]"
    python examples/smollm2.py [microbatches] [stages]

Downloads 270 MB from Hugging Face. Exits with status 1 unless attention is fused, the work is
sharded, and every step's loss and gradients equal those that PyTorch computes on one device.
"""

import argparse
import copy
import sys
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardplan
from shardplan.report.attention import format_attention, summarize_attention

shardplan.emulate_devices(8)  # Leave this out on a machine with several accelerators.

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = topics["execmodel"]  # A chapter of Python's manual, from the standard library.
STEP_COUNT, BATCH_SIZE, SEQUENCE_LENGTH = 2, 4, 128
LEARNING_RATE, WEIGHT_DECAY = 5e-5, 0.01
MAX_FLOP_FRACTION = 1 / 4  # Of the step's FLOPs, on one device.
TOLERANCE = 1e-3  # Relative, for each loss and each parameter's gradient.
# `memory_limit` is per device. The weights take 538 MB, and 2.2 GB with gradients and AdamW state.
CONFIGURATIONS = {
    "microbatches": {"microbatches": 2, "stages": 1, "memory_limit": "500MB"},
    "stages": {"microbatches": 2, "stages": 2, "memory_limit": "1GB"},
}


def require(condition, message):
    if not condition:
        sys.exit(message)


def compute_torch_loss(model, tokens):
    """The model's own loss, but with the softmax in float64.

    PyTorch's float32 softmax over 49,152 logits is off by 2e-5, which changes some gradients by
    3e-3. JAX's is off by 6e-7.
    """
    tokens = torch.from_numpy(tokens)
    logits = model(input_ids=tokens).logits[:, :-1].double()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def fine_tune_in_torch(model, batches):
    """Returns each step's loss and gradients, and the first batch's loss after the last step."""
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    steps = []
    for tokens in batches:
        loss = compute_torch_loss(model, tokens)
        loss.backward()
        steps.append((loss.item(), {name: x.grad.numpy() for name, x in model.named_parameters()}))
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return steps, compute_torch_loss(model, batches[0]).item()


def compute_flop_fraction(plan):
    """Returns the fraction of the step's FLOPs that a device of the busiest stage executes."""
    total_flops = sum(
        kernel.node.op.flops() * runs for kernel, runs in plan.schedule.iter_kernels()
    )
    device_flops = sum(
        kernel.node.op.flops() * runs / kernel.shard.strategy.shard_count
        for kernel, runs in plan.device_schedule.iter_kernels()
    )
    return device_flops / total_flops


def check_plan(plan, options):
    attention, flop_fraction = summarize_attention(plan), compute_flop_fraction(plan)
    print(f"{plan}\nAttention: {format_attention(attention)}")
    print(f"A device executes {flop_fraction:.0%} of the FLOPs.", flush=True)
    for name, count in ("microbatches", plan.microbatches), ("stages", plan.stages):
        require(count == options[name], f"The plan has {count} {name}, expected {options[name]}.")
    kernels = {row["kernel"] for row in attention}
    require(kernels and "as written" not in kernels, f"Attention is not fused: {attention}.")
    require(
        flop_fraction <= MAX_FLOP_FRACTION,
        f"A device executes more than {MAX_FLOP_FRACTION:.0%} of the FLOPs.",
    )
    require(plan.fits, f"The plan takes {plan.peak_bytes} bytes, above {plan.memory_limit:.0f}.")


def check_step(index, loss, grads, expected_loss, expected_grads):
    errors = {
        name: np.linalg.norm(np.asarray(grads[name]) - expected) / np.linalg.norm(expected)
        for name, expected in expected_grads.items()
    }
    name = list(errors)[np.argmax(list(errors.values()))]  # argmax selects a NaN first.
    print(
        f"Step {index}: loss {loss:.5f}, in PyTorch {expected_loss:.5f}; the largest relative "
        f"error of {len(errors)} gradients is {errors[name]:.1e}, in {name}",
        flush=True,
    )
    require(np.isclose(loss, expected_loss, rtol=TOLERANCE), "The loss differs from PyTorch's.")
    require(errors[name] < TOLERANCE, f"The gradient of {name} differs from PyTorch's.")


def fine_tune(model, batches, options, expected_steps):
    """Trains `model` with these options of `parallelize`, and checks the plan and every step."""
    apply, params = shardplan.from_torch(model)
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)

    def compute_loss(params, tokens):
        return apply(params, input_ids=tokens, labels=tokens)["loss"]

    @shardplan.parallelize(donate_argnums=(0, 1), **options)
    def train_step(params, state, tokens):
        loss, grads = jax.value_and_grad(compute_loss)(params, tokens)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, grads

    state = optimizer.init(params)
    check_plan(train_step.plan(params, state, batches[0]), options)
    for index, (tokens, expected) in enumerate(zip(batches, expected_steps)):
        params, state, loss, grads = train_step(params, state, tokens)
        check_step(index, float(loss), grads, *expected)
    apply.write_back(params)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("configurations", nargs="*", choices=CONFIGURATIONS, help="default: both")
    names = parser.parse_args().configurations or CONFIGURATIONS

    pretrained = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32).train()
    tokens = AutoTokenizer.from_pretrained(REPOSITORY)(TEXT)["input_ids"]
    batches = np.array(tokens[: STEP_COUNT * BATCH_SIZE * SEQUENCE_LENGTH])
    batches = batches.reshape(STEP_COUNT, BATCH_SIZE, SEQUENCE_LENGTH)
    expected_steps, expected_loss = fine_tune_in_torch(copy.deepcopy(pretrained), batches)

    for name in names:
        print(f"\n== {CONFIGURATIONS[name]}", flush=True)
        model = copy.deepcopy(pretrained)
        fine_tune(model, batches, CONFIGURATIONS[name], expected_steps)
        with torch.no_grad():
            loss = compute_torch_loss(model, batches[0]).item()
        print(f"The first batch after training: loss {loss:.5f}, in PyTorch {expected_loss:.5f}")
        require(np.isclose(loss, expected_loss, rtol=TOLERANCE), "The trained weights differ.")
        require(loss < expected_steps[0][0], "Training did not reduce the first batch's loss.")
    print("\nThe losses and gradients match.")


if __name__ == "__main__":
    main()
