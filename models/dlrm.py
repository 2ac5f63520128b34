"""A recommendation model: large embedding tables, and pairwise dot products of their rows."""

from dataclasses import dataclass
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

from .model import Model
from .training import build_training_model
from .weights import Params, apply_dense, make_dense_shapes, make_weight_shape


@dataclass(frozen=True)
class DLRM:
    tables: int = 26
    rows: int = 2**20
    width: int = 128
    features: int = 13
    bottom: tuple[int, ...] = (512, 256)
    top: tuple[int, ...] = (1024, 1024, 512, 256)
    batch: int = 65536
    dtype: str = "float32"

    def build_weight_shapes(self) -> Params:
        def build_mlp_shapes(*widths: int) -> list[Params]:
            return [make_dense_shapes(*pair) for pair in pairwise(widths)]

        pairs = self.tables * (self.tables + 1) // 2
        return {
            "tables": [make_weight_shape(self.rows, self.width)] * self.tables,
            "bottom": build_mlp_shapes(self.features, *self.bottom, self.width),
            "top": build_mlp_shapes(self.width + pairs, *self.top, 1),
        }

    def compute_loss(self, params: Params, batch: Params) -> jax.Array:
        x = batch["features"]
        for layer in params["bottom"]:
            x = jax.nn.relu(apply_dense(layer, x))
        rows = [table[ids].astype(x.dtype) for table, ids in zip(params["tables"], batch["ids"])]
        vectors = jnp.stack([x, *rows], axis=1)
        first, second = np.triu_indices(self.tables + 1, k=1)
        x = jnp.concatenate([x, (vectors @ vectors.mT)[:, first, second]], axis=1)
        for layer in params["top"][:-1]:
            x = jax.nn.relu(apply_dense(layer, x))
        logits = apply_dense(params["top"][-1], x)[:, 0].astype(jnp.float32)
        return (jax.nn.softplus(logits) - logits * batch["clicks"]).mean()

    def build_model(self, name: str) -> Model:
        features = jax.ShapeDtypeStruct((self.batch, self.features), self.dtype)
        integers = jax.ShapeDtypeStruct((self.batch,), jnp.int32)

        def make_batch(rng: np.random.Generator) -> Params:
            return {
                "features": rng.standard_normal(features.shape).astype(features.dtype),
                "ids": list(
                    rng.integers(self.rows, size=(self.tables, self.batch), dtype=np.int32)
                ),
                "clicks": rng.integers(2, size=self.batch, dtype=np.int32),
            }

        weights = self.build_weight_shapes()
        matmul_weight_count = sum(
            layer["w"].size for layer in (*weights["bottom"], *weights["top"])
        )
        return build_training_model(
            name,
            self.compute_loss,
            weights,
            {"features": features, "ids": [integers] * self.tables, "clicks": integers},
            make_batch,
            2 * self.batch * (matmul_weight_count + (self.tables + 1) ** 2 * self.width),
            tokens=self.batch,
            unit="samples",
            settings=f"train, {self.dtype}, batch {self.batch}",
        )
