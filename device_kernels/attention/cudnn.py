"""Computes one tile of attention with cuDNN, and checks whether cuDNN supports an attention."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._support.lazy import jax, jnp
from ...jax_compat import cudnn
from ...layouts import Array, Shape, TensorType
from .blockwise import BlockTile, Gradient, Operand, SoftmaxState
from .formulas import Band, Multiplier, Scoring
from .tiling import Tiling

_MAX_HEAD_DIM = 128  # Hopper supports 256, but a cluster does not specify its GPU generation.


def check_support(scoring: Scoring, queries: TensorType, values: TensorType) -> str | None:
    rows, columns, width = queries.shape[-4], values.shape[-3], queries.shape[-1]
    if queries.dtype.itemsize != 2:
        return f"cuDNN does not support {queries.dtype}"
    if scoring.dropout != Multiplier():
        return "cuDNN cannot apply this dropout to the weights"
    if scoring.scale is None:
        return "cuDNN supports only a constant scale, and a mask computed from positions"
    if scoring.band != Band.make_full(rows, columns) and (
        scoring.band.min_offset or rows != columns
    ):
        return "cuDNN supports only a causal mask, with as many keys as queries"
    if width != values.shape[-1] or width > _MAX_HEAD_DIM or width % 8:
        return f"cuDNN needs equal head dimensions that are a multiple of 8 up to {_MAX_HEAD_DIM}"
    return None


def can_run_tiling(tiling: Tiling) -> bool:
    """cuDNN's mask starts at a tile's corner, so each tile must be unmasked or on the diagonal."""
    if tiling.devices == 1 or tiling.band == Band.make_full(tiling.queries, tiling.keys):
        return True
    return tiling.is_mirrored and tiling.band.max_offset == tiling.queries - 1


class CudnnTileKernel(NamedTuple):
    scale: float
    is_causal: bool
    window: int | None

    def run_forward(self, tile: BlockTile, max_logit: Array | None) -> SoftmaxState:
        operands = _merge_heads(tile.queries), *map(_flatten_batch, (tile.keys, tile.values))
        output, log_sum = self._call_primitive(cudnn.bind_forward, *operands)
        *batch, rows, heads, group, _ = tile.queries.shape
        log_sum = log_sum.reshape(*batch, heads, group, rows)
        return SoftmaxState(output.reshape(tile.queries.shape), log_sum, None)

    def run_backward(
        self,
        tile: BlockTile,
        gradients: Sequence[Gradient],
        shapes: Sequence[Shape],
        may_skip: bool,
    ) -> list[Array]:
        queries, (log_sum,) = _merge_heads(tile.queries), tile.statistics
        batch, rows, heads, _ = queries.shape
        results = self._call_primitive(
            cudnn.bind_backward,
            queries,
            *map(_flatten_batch, (tile.keys, tile.values)),
            log_sum.reshape(batch, heads, rows),
            *(_merge_heads(x).astype(queries.dtype) for x in (tile.output, tile.cotangent)),
        )
        by_operand = dict(zip(Operand, results))
        return [jnp.reshape(by_operand[x.operand], shape) for x, shape in zip(gradients, shapes)]

    def _call_primitive(self, function: Callable[..., Any], *operands: Array) -> Any:
        # The primitives have no vmap rule, which emulated devices and a user's vmap need.
        bound = functools.partial(function, **cudnn.build_params(*self))
        return jax.custom_batching.sequential_vmap(lambda *xs: bound(*xs))(*operands)


def _flatten_batch(x: Array) -> Array:
    return x.reshape(-1, *x.shape[-3:])


def _merge_heads(x: Array) -> Array:
    return _flatten_batch(x.reshape(*x.shape[:-3], -1, x.shape[-1]))
