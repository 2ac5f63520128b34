"""Builds an Adam training step from a loss function and the shapes of its weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..frontends.roles import Role
from ..frontends.signature import Function
from .model import Model, Training
from .weights import Params, count_parameters, initialize_weights, make_weight_shape

_LEARNING_RATE, _DECAY, _SQUARE_DECAY, _EPSILON = 3e-4, 0.9, 0.95, 1e-6
# Adam's first update is the gradient's sign, which rounding can flip, so runs start at step 100.
_INITIAL_ADAM_STATE = {"count": 100, "mean": 0, "square": 1e-6}


class FrozenWeights(NamedTuple):
    """The shapes of weights that are not trained, and their initializer."""

    shapes: Any
    initialize: Callable[[np.random.Generator], Any]


def compute_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    label_logits = jax.nn.one_hot(labels, logits.shape[-1]) * logits
    return (jax.nn.logsumexp(logits, -1) - label_logits.sum(-1)).mean()


@jax.jit  # Traced once per shape, not once per weight.
def _apply_adam(
    rate: jax.Array, value: jax.Array, grad: jax.Array, mean: jax.Array, square: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    mean = _DECAY * mean + (1 - _DECAY) * grad
    square = _SQUARE_DECAY * square + (1 - _SQUARE_DECAY) * grad * grad
    return value - rate * mean / (jnp.sqrt(square) + _EPSILON), mean, square


def build_training_model(
    name: str,
    loss: Callable[..., jax.Array],
    weights: Params,
    batch: Any,
    make_batch: Callable[[np.random.Generator], Any],
    forward_flops: int,
    frozen: FrozenWeights | None = None,
    **fields: Any,
) -> Model:
    """Weights and Adam's state are always float32. `fields` are passed to `Model`.

    With `frozen` weights, the signature is `loss(trained, frozen, batch)`.
    """

    def train_step(params: Params, adam: Params, batch: Any) -> tuple[Params, Params, jax.Array]:
        return update_state(params, adam, *jax.value_and_grad(loss)(params, batch))

    def train_adapters(params: Params, adam: Params, base: Any, batch: Any) -> tuple[Any, ...]:
        return update_state(params, adam, *jax.value_and_grad(loss)(params, base, batch))

    def update_state(
        params: Params, adam: Params, value: jax.Array, grads: Params
    ) -> tuple[Any, ...]:
        steps = adam["count"] + 1
        rate = _LEARNING_RATE * jnp.sqrt(1 - _SQUARE_DECAY**steps) / (1 - _DECAY**steps)
        leaves = map(jax.tree.leaves, (params, grads, adam["mean"], adam["square"]))
        updates = [_apply_adam(rate, *operands) for operands in zip(*leaves)]
        params, mean, square = map(jax.tree.structure(params).unflatten, zip(*updates))
        return params, {"count": steps, "mean": mean, "square": square}, value

    adam = {"count": make_weight_shape(), "mean": weights, "square": weights}
    bases = [frozen] if frozen else []

    def make_args() -> tuple[Any, ...]:
        rng = np.random.default_rng(0)
        state = {
            key: jax.tree.map(lambda x, fill=fill: np.full(x.shape, fill, x.dtype), adam[key])
            for key, fill in _INITIAL_ADAM_STATE.items()
        }
        return (
            initialize_weights(weights, rng),
            state,
            *(base.initialize(rng) for base in bases),
            make_batch(rng),
        )

    return Model(
        name,
        Function(train_adapters if frozen else train_step, donate_argnums=(0, 1)),
        (weights, adam, *(base.shapes for base in bases), batch),
        make_args,
        roles=(Role.WEIGHTS, Role.OPTIMIZER, *(Role.WEIGHTS for _ in bases), Role.BATCH),
        parameters=count_parameters(weights),
        model_flops=3 * forward_flops,  # Each matmul has two more in the backward pass.
        training=None if frozen else Training(loss, make_batch),
        **fields,
    )
