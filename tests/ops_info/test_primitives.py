"""The rules of the core primitives, under forced strategies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import check_primitive, sample_normal
from jax import lax

X = sample_normal(8, 16)
EDGE_CASES = X.round().copy()  # Ties, NaN, and rows and shards that are all -inf.
EDGE_CASES[0, 5] = EDGE_CASES[1, 3] = EDGE_CASES[1, 12] = np.nan
EDGE_CASES[2] = EDGE_CASES[3, :8] = -np.inf
INTEGERS = (X * 3).astype(np.int8)
ROWS = np.array([0, 7, 3, 3, -1, 8, 100, -9], np.int32)[:, None]
LOOKUP = lax.GatherDimensionNumbers((1,), (0,), (0,))
UPDATE = lax.ScatterDimensionNumbers((1,), (0,), (0,))
BATCHED_LOOKUP = lax.GatherDimensionNumbers((), (1,), (1,), (0,), (0,))
IMAGES = sample_normal(4, 8, 6, 6)


def make_convolution(**groups):
    return lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", **groups)


CASES = {
    "add with broadcast": (lax.add, X, sample_normal(1, 16)),
    "scale": (lambda x: x * 0.5, X),
    "select": (lax.select, X > 0, X, -X),
    "bitcast to narrower": (lambda x: lax.bitcast_convert_type(x, jnp.uint8), X),
    "matmul": (lax.dot, X, sample_normal(16, 4)),
    "batched matmul": (
        lambda a, b: lax.dot_general(a, b, (((0,), (2,)), ((1,), (0,)))),
        sample_normal(8, 4, 2),
        sample_normal(4, 6, 8),
    ),
    "sum": (lambda x: lax.reduce_sum(x, (1,)), X),
    "max": (lambda x: lax.reduce_max(x, (1,)), EDGE_CASES),
    "min": (lambda x: lax.reduce_min(x, (1,)), EDGE_CASES),
    "integer max": (lambda x: lax.reduce_max(x, (0, 1)), INTEGERS),
    "product": (lambda x: lax.reduce_prod(x, (0,)), X),
    "any": (lambda x: lax.reduce_or(x, (1,)), X > 1.5),
    "argmax": (lambda x: lax.argmax(x, 1, jnp.int32), EDGE_CASES),
    "argmin": (lambda x: lax.argmin(x, 1, jnp.int32), EDGE_CASES),
    "top-k": (lambda x: lax.top_k(x, 3), EDGE_CASES),
    "cumsum": (lambda x: lax.cumsum(x, 1), INTEGERS),
    "reversed cummax": (lambda x: lax.cummax(x, 1, reverse=True), EDGE_CASES),
    "cumlogsumexp": (lambda x: lax.cumlogsumexp(x, 1), EDGE_CASES),
    "transpose": (lambda x: lax.transpose(x, (2, 0, 1)), sample_normal(2, 4, 8)),
    "reshape that splits": (lambda x: x.reshape(2, 4, 4, 4), X),
    "reshape that merges": (lambda x: x.reshape(8, 8), sample_normal(2, 4, 8)),
    "reshape across": (lambda x: x.reshape(4, 6), sample_normal(6, 4)),
    "broadcast": (lambda x: lax.broadcast_in_dim(x, (4, 8, 2), (1, 2)), sample_normal(8, 1)),
    "iota": (lambda: lax.broadcasted_iota(jnp.float32, (8, 16), 1),),
    "stack": (lambda a, b: jnp.stack([a, b], 1), X, -X),
    "unstack": (lambda x: jnp.unstack(x, axis=1), sample_normal(8, 2, 4)),
    "gather, clipped": (lambda t, i: lax.gather(t, i, LOOKUP, (1, 16), mode="clip"), X, ROWS),
    "gather, filled": (lambda t, i: lax.gather(t, i, LOOKUP, (1, 16), mode="fill"), X, ROWS),
    "gather, narrow indices": (
        lambda t, i: lax.gather(t, i, LOOKUP, (1, 16), mode="clip"),
        sample_normal(512, 16),
        ROWS.astype(np.uint8),
    ),
    "gather, batched": (
        lambda t, i: lax.gather(t, i, BATCHED_LOOKUP, (1, 1), mode="fill"),
        X,
        ROWS,
    ),
    "scatter-add, dropped": (lambda t, i, u: lax.scatter_add(t, i, u, UPDATE), X, ROWS, -X),
    "scatter-add of float16": (
        lambda t, i, u: lax.scatter_add(t, i, u, UPDATE),
        *(INTEGERS.astype("float16"), ROWS, -INTEGERS.astype("float16")),
    ),
    "scatter-max, clipped": (
        lambda t, i, u: lax.scatter_max(t, i, u, UPDATE, mode="clip"),
        X,
        ROWS,
        -X,
    ),
    "dynamic slice": (
        lambda x, i, j: lax.dynamic_slice(x, (i, j), (3, 16), allow_negative_indices=False),
        X,
        np.int32(7),
        np.int32(0),
    ),
    "dynamic update": (
        lambda x, u, i, j: lax.dynamic_update_slice(x, u, (i, j), allow_negative_indices=False),
        X,
        sample_normal(3, 5),
        np.int32(3),
        np.int32(14),
    ),
    "convolution": (make_convolution(), IMAGES, sample_normal(4, 8, 3, 3)),
    "grouped convolution": (
        make_convolution(feature_group_count=4),
        IMAGES,
        sample_normal(8, 2, 3, 3),
    ),
    "batch-grouped convolution": (
        make_convolution(batch_group_count=2),
        IMAGES,
        sample_normal(4, 8, 3, 3),
    ),
    "random bits": (lambda key: jax.random.bits(key, (8, 16)), jax.random.key(1)),
    "random bytes under vmap": (
        jax.vmap(lambda key: jax.random.bits(key, (2, 8), "uint8")),
        jax.random.split(jax.random.key(2), 4),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_split_primitive_matches_one_device(name):
    check_primitive(*CASES[name])


@pytest.mark.parametrize("name", ["top-k", "cumsum", "argmax", "matmul"])
def test_six_devices(name):
    fn, *arrays = CASES[name]
    check_primitive(fn, *(np.tile(x, (3, 3)) for x in arrays), sizes=(3, 2))
