"""The shapes of a `transformers` model's inputs: text, images or audio."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...errors import ShardplanError

_MAX_DEFAULT_SEQ = 4096
_DEFAULT_SEQ, _DEFAULT_IMAGE = 512, 224  # For configs that set no limit, as T5's and ResNet's.
_SAMPLES = 160_000  # Ten seconds at 16 kHz.


def get_default_length(config: Any) -> int:
    text = config.get_text_config(decoder=True)
    limits = (
        getattr(text, key, None) for key in ("max_target_positions", "max_position_embeddings")
    )
    length = next((n for n in limits if isinstance(n, int) and n > 0), _DEFAULT_SEQ)
    # RoBERTa's 514 positions hold 512 tokens.
    return min(length - 2 if length % 64 == 2 else length, _MAX_DEFAULT_SEQ)


def infer_input_shapes(module: Any, batch: int, seq: int | None, dtype: str) -> dict[str, Any]:
    """A model that generates text from text and images gets only the text input."""
    config, parameters = module.config, inspect.signature(module.forward).parameters
    main = module.main_input_name
    names = [main] if isinstance(main, str) else list(main)
    if not module.can_generate() and {"input_ids", "pixel_values"} <= parameters.keys():
        names = ["input_ids", "pixel_values"]
    if config.is_encoder_decoder and "decoder_input_ids" in parameters:
        names.append("decoder_input_ids")

    def infer_shape(name: str) -> jax.ShapeDtypeStruct:
        if name.endswith("input_ids"):
            return jax.ShapeDtypeStruct((batch, seq or get_default_length(config)), jnp.int32)
        if name == "pixel_values":
            return jax.ShapeDtypeStruct((batch, *_get_image_shape(config)), dtype)
        if name == "input_features" and hasattr(config, "max_source_positions"):
            frames = 2 * config.max_source_positions  # The second convolution halves them.
            return jax.ShapeDtypeStruct((batch, config.num_mel_bins, frames), dtype)
        if name == "input_values" and hasattr(config, "num_mel_bins"):
            return jax.ShapeDtypeStruct((batch, config.max_length, config.num_mel_bins), dtype)
        if name == "input_values":
            return jax.ShapeDtypeStruct((batch, seq or _SAMPLES), dtype)
        raise ShardplanError(
            f"the config does not determine the shape of {type(module).__name__}'s {name}; build "
            "the model in a file with shardplan.from_torch, and pass it as file.py:factory"
        )

    return {name: infer_shape(name) for name in names}


def _get_image_shape(config: Any) -> tuple[int, ...]:
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or _DEFAULT_IMAGE
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
    sides = [size, size] if isinstance(size, int) else size
    return *frames, getattr(vision, "num_channels", 3), *sides


def sample_inputs(shapes: dict[str, Any], classes: int, rng: np.random.Generator) -> dict[str, Any]:
    def sample_leaf(x: Any) -> np.ndarray:
        is_ids = jnp.issubdtype(x.dtype, jnp.integer)
        samples = rng.integers(classes, size=x.shape) if is_ids else rng.standard_normal(x.shape)
        return samples.astype(x.dtype)

    return jax.tree.map(sample_leaf, shapes)
