"""Weight pytrees: their shapes, their initialization, and the layers that all models use."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Params = dict[str, Any]


def make_weight_shape(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def make_dense_shapes(inputs: int, outputs: int, bias: bool = True) -> Params:
    return {"w": make_weight_shape(inputs, outputs)} | (
        {"b": make_weight_shape(outputs)} if bias else {}
    )


def apply_dense(params: Params, x: jax.Array) -> jax.Array:
    """Weights are cast where they are used, so that no 16-bit copy of the model is kept."""
    y = x @ params["w"].astype(x.dtype)
    return y + params["b"].astype(x.dtype) if "b" in params else y


def make_norm_shapes(width: int, bias: bool = True) -> Params:
    return {"scale": make_weight_shape(width)} | (
        {"bias": make_weight_shape(width)} if bias else {}
    )


def apply_norm(
    params: Params, x: jax.Array, axes: int | tuple[int, ...], epsilon: float
) -> jax.Array:
    """In float32. With a bias it is a layer or batch norm, and without one an RMS norm."""
    y = x.astype(jnp.float32)
    if "bias" in params:
        y -= y.mean(axes, keepdims=True)
    y = y * jax.lax.rsqrt((y * y).mean(axes, keepdims=True) + epsilon) * params["scale"]
    return (y + params["bias"] if "bias" in params else y).astype(x.dtype)


def count_parameters(shapes: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


def initialize_weights(shapes: Any, rng: np.random.Generator) -> Any:
    """Returns small random values, centered on 1 for a norm's scale and on 0 otherwise."""

    def initialize_leaf(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        is_scale = path[-1] == jax.tree_util.DictKey("scale")
        return (is_scale + 0.02 * rng.standard_normal(leaf.shape, np.float32)).astype(leaf.dtype)

    return jax.tree.map_with_path(initialize_leaf, shapes)
