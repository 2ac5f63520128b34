"""The views, sums and casts between the original tensors and an attention op's operands."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...graph.ir import Value
from ...graph.patterns import OpList
from ..traced_calls import emit_call
from .axes import Axis, Dims, LabeledValue, get_shape


def rearrange_value(
    labeled: LabeledValue, dims: Dims, dtype: Any, source: object, nodes: OpList
) -> Value:
    """Appends its ops to `nodes`. Sums over the axes that `dims` lacks, and broadcasts new ones."""
    return emit_call(nodes, _rearrange_array, [labeled.value], source, labeled.dims, dims, dtype)


def emit_positions(axis: Axis, source: object, nodes: OpList) -> LabeledValue:
    return LabeledValue(emit_call(nodes, lax.iota, [], source, np.int32, axis.size), ((axis,),))


def _rearrange_array(x: jax.Array, before: Dims, after: Dims, dtype: Any) -> jax.Array:
    old, new = ([axis for dim in dims for axis in dim] for dims in (before, after))
    common = [axis for axis in old if axis in new]
    if old != new:
        x = x.reshape([axis.size for axis in old])
        if common != old:
            x = lax.reduce_sum(x, [i for i, axis in enumerate(old) if axis not in new])
        x = jnp.transpose(x, [common.index(axis) for axis in new if axis in common])
        common_dims = [i for i, axis in enumerate(new) if axis in common]
        x = lax.broadcast_in_dim(x, [axis.size for axis in new], common_dims)
    x = x if x.shape == get_shape(after) else x.reshape(get_shape(after))
    return x if x.dtype == dtype else x.astype(dtype)
