"""A ResNet of bottleneck blocks, training on batch statistics."""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from .model import Model
from .training import build_training_model, compute_cross_entropy
from .weights import (
    Params,
    apply_dense,
    apply_norm,
    make_dense_shapes,
    make_norm_shapes,
    make_weight_shape,
)

_EXPANSION = 4


@dataclass(frozen=True)
class ResNet:
    """The defaults are ResNet-50's."""

    blocks: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    image: int = 224
    classes: int = 1000
    batch: int = 256
    dtype: str = "float32"

    @property
    def strides(self) -> list[int]:
        stages = enumerate(self.blocks)
        return [2 if stage and not i else 1 for stage, count in stages for i in range(count)]

    def build_weight_shapes(self) -> Params:
        def build_conv_shapes(size: int, inputs: int, outputs: int) -> Params:
            return {
                "w": make_weight_shape(size, size, inputs, outputs),
                **make_norm_shapes(outputs),
            }

        blocks, channels, inner = [], self.width, self.width
        for stride in self.strides:
            inner *= stride
            block = {
                "narrow": build_conv_shapes(1, channels, inner),
                "middle": build_conv_shapes(3, inner, inner),
                "widen": build_conv_shapes(1, inner, _EXPANSION * inner),
            }
            if channels != _EXPANSION * inner:
                block["shortcut"] = build_conv_shapes(1, channels, _EXPANSION * inner)
            blocks.append(block)
            channels = _EXPANSION * inner
        head = make_dense_shapes(channels, self.classes)
        return {"stem": build_conv_shapes(7, 3, self.width), "blocks": blocks, "head": head}

    def compute_loss(self, params: Params, batch: Params) -> jax.Array:
        x = jax.nn.relu(_apply_convolution(params["stem"], batch["images"], 2))
        padding = (0, 0), (1, 1), (1, 1), (0, 0)
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
        for block, stride in zip(params["blocks"], self.strides):
            x = _apply_block(block, x, stride)
        logits = apply_dense(params["head"], x.mean(axis=(1, 2)))
        return compute_cross_entropy(logits.astype(jnp.float32), batch["labels"])

    def _count_flops_per_image(self) -> int:
        weights, side = self.build_weight_shapes(), math.ceil(self.image / 2)
        multiply_count = side**2 * weights["stem"]["w"].size + weights["head"]["w"].size
        side = math.ceil(side / 2)
        for block, stride in zip(weights["blocks"], self.strides):
            input_side, side = side, math.ceil(side / stride)
            for name, part in block.items():
                multiply_count += (input_side if name == "narrow" else side) ** 2 * part["w"].size
        return 2 * multiply_count

    def build_model(self, name: str) -> Model:
        images = jax.ShapeDtypeStruct((self.batch, self.image, self.image, 3), self.dtype)

        def make_batch(rng: np.random.Generator) -> Params:
            return {
                "images": rng.standard_normal(images.shape, np.float32).astype(images.dtype),
                "labels": rng.integers(self.classes, size=self.batch, dtype=np.int32),
            }

        return build_training_model(
            name,
            self.compute_loss,
            self.build_weight_shapes(),
            {"images": images, "labels": jax.ShapeDtypeStruct((self.batch,), jnp.int32)},
            make_batch,
            self.batch * self._count_flops_per_image(),
            tokens=self.batch,
            unit="samples",
            settings=f"train, {self.dtype}, batch {self.batch}",
        )


def _apply_convolution(params: Params, x: jax.Array, stride: int = 1) -> jax.Array:
    """A convolution and its batch norm."""
    kernel = params["w"].astype(x.dtype)
    padding = [(len(kernel) // 2, len(kernel) // 2)] * 2
    x = jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return apply_norm(params, x, (0, 1, 2), 1e-5)


@functools.partial(jax.jit, static_argnums=2)
def _apply_block(params: Params, x: jax.Array, stride: int) -> jax.Array:
    y = jax.nn.relu(_apply_convolution(params["narrow"], x))
    y = _apply_convolution(
        params["widen"], jax.nn.relu(_apply_convolution(params["middle"], y, stride))
    )
    return jax.nn.relu(
        y + (_apply_convolution(params["shortcut"], x, stride) if "shortcut" in params else x)
    )
