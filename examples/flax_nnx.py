"""Trains a Flax NNX model with optax, with `shardplan.parallelize` in place of `nnx.jit`.

pip install ".[examples]"
python examples/flax_nnx.py
"""

import sys

import numpy as np
import optax
from flax import nnx

import shardplan

shardplan.emulate_devices(8)  # Leave this out on a machine with several accelerators.

BATCH, FEATURES, WIDTH, CLASSES, STEPS = 1024, 64, 256, 10, 5


class TransformerBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(self.down(nnx.gelu(self.up(self.norm(x)))))


def train_step(model, optimizer, x, labels):
    def compute_loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    loss, grads = nnx.value_and_grad(compute_loss)(model)
    optimizer.update(model, grads)
    return loss


def create_state():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(FEATURES, WIDTH, rngs=rngs),
        TransformerBlock(rngs),
        TransformerBlock(rngs),
        nnx.Linear(WIDTH, CLASSES, rngs=rngs),
    )
    return model, nnx.Optimizer(model, optax.adamw(3e-4), wrt=nnx.Param)


def generate_batches():
    rng = np.random.default_rng(0)
    for _ in range(STEPS):
        x = rng.standard_normal((BATCH, FEATURES), np.float32)
        yield x, x[:, :CLASSES].argmax(axis=1)


def train_model(step):
    model, optimizer = create_state()
    return [float(step(model, optimizer, x, labels)) for x, labels in generate_batches()]


def main():
    reference_step = nnx.jit(train_step, donate_argnums=(0, 1))
    sharded_step = shardplan.parallelize(train_step, donate_argnums=(0, 1))

    plan = sharded_step.plan(*create_state(), *next(generate_batches()))
    print(f"{plan}, with {len(plan.collectives)} collectives")
    expected, actual = train_model(reference_step), train_model(sharded_step)
    print("step   nnx.jit  shardplan")
    for i, (expected_loss, actual_loss) in enumerate(zip(expected, actual), start=1):
        print(f"{i:4}  {expected_loss:8.5f}  {actual_loss:9.5f}")
    if not np.allclose(actual, expected, rtol=1e-4):
        sys.exit("The losses differ.")
    print("The losses match.")


if __name__ == "__main__":
    main()
