"""LoRA fine-tuning. The base weights are frozen, so they have no gradients or optimizer state."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import ShardplanError
from ..passes.precision.replace_matmuls import (
    OriginalMatmul,
    ReplacedWeight,
    replace_weight_matmuls,
    trace_weight_uses,
)
from ..passes.precision.weight_matmuls import WeightMatmul
from .model import Model
from .quantization import multiply_dequantized, quantize_weights, require_linear_weights
from .training import FrozenWeights, build_training_model
from .weights import Params, count_parameters, initialize_weights, make_weight_shape


def _multiply_with_adapter(
    matmul: WeightMatmul, x: jax.Array, matrix: ReplacedWeight, run_original: OriginalMatmul
) -> jax.Array:
    """Merging the adapter into the weight would require the full weight gradient."""
    if matrix.array is None:
        y = multiply_dequantized(matmul, x, matrix, run_original)
    else:
        y = run_original(matrix.array)
    if "a" not in matrix.parts:
        return y
    a, b = (matrix.parts[key].astype(x.dtype) for key in "ab")
    return y + matmul.to_result_type(jnp.inner(matmul.multiply_by(x, a, x.dtype), b))


def add_lora_adapters(model: Model, rank: int, dtype: str, format: str | None) -> Model:
    """Adds an adapter to every linear layer except the output layer and the experts.

    The base weights are stored in `dtype`, or for linear layers in the 8-bit `format` if given.
    """
    assert model.training and model.model_flops
    (loss, make_batch), batch = model.training, model.args[-1]
    base = jax.tree.map(lambda x: x.update(dtype=jnp.dtype(dtype)), model.args[0])
    shapes, tree = jax.tree.flatten(base)
    uses = trace_weight_uses(loss, base, batch)
    matrices = require_linear_weights(model, uses, "--lora")
    adapter_shapes: dict[int, Params] = {}
    flops = model.model_flops - sum(use.flops for use in uses)  # Base weights have no gradients.
    for i, use in matrices.items():
        stack, inputs, outputs = (
            shapes[i].shape[:-2],
            *(shapes[i].shape[d] for d in (use.contracting_dim, -3 - use.contracting_dim)),
        )
        if not use.is_batched:
            adapter_shapes[i] = {
                "a": make_weight_shape(*stack, rank, inputs),
                "b": make_weight_shape(*stack, outputs, rank),
            }
            flops += 3 * use.flops * rank * (inputs + outputs) // (inputs * outputs)
    if rank > (max_rank := max((min(shapes[i].shape[-2:]) for i in adapter_shapes), default=0)):
        raise ShardplanError(
            f"--lora is {rank}, but no matrix of {model.name} has a rank above {max_rank}; lower it"
        )
    # The pytree of the weights, with None where a weight has no adapter.
    adapters = tree.unflatten(adapter_shapes.get(i) for i in range(len(shapes)))
    run = replace_weight_matmuls(loss, base, _multiply_with_adapter)

    def compute_adapted_loss(adapters: Any, base: Any, batch: Any) -> jax.Array:
        leaves, adapter_leaves = tree.flatten_up_to(base), tree.flatten_up_to(adapters)
        for i in matrices:
            array, parts = (None, leaves[i]) if format else (leaves[i], {})
            leaves[i] = ReplacedWeight(array, parts | (adapter_leaves[i] or {}))
        return run(leaves, batch)

    def to_storage_format(weights: Any) -> Any:
        return quantize_weights(weights, matrices, format) if format else weights

    def make_base(rng: np.random.Generator) -> Any:
        return to_storage_format(initialize_weights(base, rng))

    frozen = FrozenWeights(to_storage_format(base), make_base)
    tuned = build_training_model(
        model.name, compute_adapted_loss, adapters, batch, make_batch, 0, frozen
    )
    settings = f"{model.settings}, LoRA of rank {rank} ({count_parameters(adapters):,} parameters)"
    return replace(
        tuned,
        parameters=model.parameters,
        tokens=model.tokens,
        unit=model.unit,
        ignored_config_fields=model.ignored_config_fields,
        model_flops=flops,
        settings=settings + f" on {format} weights" * bool(format),
    )
