"""JAX lowerings of the ops whose form affects the plan or the gradient.

Lowerings accept arrays instead of tensors. The caller casts their results to PyTorch's dtypes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from .overrides import OVERRIDES, promote_to_float32
from .random_ops import RANDOM_LOWERINGS, apply_dropout
from .sequence_loss import lower_ctc_loss

aten: Any = torch.ops.aten

_LOWERINGS: dict[Any, Callable[..., Any]] = {
    **OVERRIDES,
    **RANDOM_LOWERINGS,
    aten.ctc_loss: lower_ctc_loss,
    aten.detach: lax.stop_gradient,
    aten.alias: lambda x: x,
    aten.lift_fresh: lambda x: x,
    aten._to_copy: lambda x, **_: x,
    aten.copy: lambda x, source, non_blocking=False: jnp.broadcast_to(source, x.shape),
    aten.fill: lambda x, value: jnp.full_like(x, value),
    aten.matmul: jnp.matmul,
    aten.einsum: lambda equation, operands, path=None: jnp.einsum(equation, *operands),
    aten._softmax: lambda x, dim, _: _apply_along_dim(jax.nn.softmax, x, dim),
    aten._log_softmax: lambda x, dim, _: _apply_along_dim(jax.nn.log_softmax, x, dim),
    aten.one_hot: lambda x, num_classes: jax.nn.one_hot(x, num_classes, dtype=x.dtype),
}


def get_lowering(op: Any) -> Callable[..., Any] | None:
    return _LOWERINGS.get(op) or _LOWERINGS.get(op.overloadpacket)


def _register_lowering(*ops: Any) -> Callable[[Any], Any]:
    return lambda function: _LOWERINGS.update(dict.fromkeys(ops, function)) or function


def _apply_along_dim(function: Callable[..., Array], x: Array, dim: int) -> Array:
    return function(jnp.atleast_1d(promote_to_float32(x)), dim).reshape(x.shape)


@_register_lowering(aten.linear)
def _lower_linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """PyTorch would merge the batch and sequence dimensions, which a plan may shard separately."""
    y = lax.dot_general(x, weight, (((x.ndim - 1,), (weight.ndim - 1,)), ((), ())))
    return y if bias is None else y + bias


@_register_lowering(aten.embedding)
def _lower_embedding(
    table: Array, ids: Array, padding_idx: int = -1, by_frequency: bool = False, _: bool = False
) -> Array:
    if by_frequency:
        raise NotImplementedError("scale_grad_by_freq")
    rows = jnp.take(table, ids, axis=0)
    if padding_idx < 0:
        return rows
    return jnp.where((ids == padding_idx)[..., None], lax.stop_gradient(rows), rows)


@_register_lowering(aten.split_with_sizes)
def _lower_split(x: Array, sizes: list[int], dim: int = 0) -> Any:
    return lax.split(x, sizes, dim % x.ndim)


@_register_lowering(aten.unfold)
def _lower_unfold(x: Array, dim: int, size: int, step: int) -> Array:
    if not x.ndim:
        return x[None][:size]
    starts = jnp.arange(0, x.shape[dim] - size + 1, step)
    windows = jnp.take(x, starts[:, None] + jnp.arange(size), dim, mode="clip")
    return jnp.moveaxis(windows, dim % x.ndim + 1, -1)


@_register_lowering(aten.gather)
def _lower_gather(x: Array, dim: int, index: Array, **_: Any) -> Array:
    """Dimensions other than `dim` are batch dimensions, which shard without communication."""
    if not index.size:
        return index
    x, indices = jnp.atleast_1d(x), jnp.atleast_1d(index)
    return jnp.take_along_axis(x[_get_crop_slices(x, dim, indices)], indices, dim).reshape(
        index.shape
    )


@_register_lowering(aten.scatter.src, aten.scatter.value)
def _lower_scatter(
    x: Array, dim: int, index: Array, source: Any, update_method: str = "set"
) -> Array:
    if not index.size:
        return x
    operand, indices = jnp.atleast_1d(x), jnp.atleast_1d(index)
    source = source[tuple(map(slice, indices.shape))] if jnp.ndim(source) else source
    source, crop = jnp.full(indices.shape, source, x.dtype), _get_crop_slices(operand, dim, indices)
    scatter_rows = jnp.vectorize(
        lambda row, columns, new: getattr(row.at[columns], update_method)(new),
        signature="(n),(k),(k)->(n)",
    )
    rows = scatter_rows(*(jnp.moveaxis(y, dim, -1) for y in (operand[crop], indices, source)))
    part = jnp.moveaxis(rows, -1, dim)
    return (part if part.shape == operand.shape else operand.at[crop].set(part)).reshape(x.shape)


_LOWERINGS[aten.scatter_add] = functools.partial(_lower_scatter, update_method="add")


def _get_crop_slices(x: Array, dim: int, index: Array) -> tuple[slice, ...]:
    """Returns slices that crop `x` to the shape of `index`, except along `dim`."""
    return tuple(slice(None if i == dim % x.ndim else n) for i, n in enumerate(index.shape))


@_register_lowering(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _lower_nll_loss(
    x: Array, labels: Array, weight: Array | None, reduction: int, ignore_index: int
) -> tuple[Array, Array]:
    """Selects by comparison. A gather's gradient would scatter into zeros as large as `x`."""
    axis, is_counted = min(1, x.ndim - 1), labels != ignore_index
    is_label = lax.broadcasted_iota(labels.dtype, x.shape, axis) == jnp.expand_dims(labels, axis)
    x = promote_to_float32(x)
    weights = is_counted.astype(x.dtype) * (1 if weight is None else weight[labels])
    losses = jnp.where(is_counted, -jnp.where(is_label, x, 0).sum(axis) * weights, 0)
    # PyTorch raises an error for an out-of-range label. A compiled step cannot, so it returns NaN.
    losses = jnp.where(is_counted & ((labels < 0) | (labels >= x.shape[axis])), jnp.nan, losses)
    total = weights.sum()
    return (losses, losses.sum() / total, losses.sum())[reduction], total


@_register_lowering(aten.scaled_dot_product_attention)
def _lower_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """Uses the unfused form, which the attention pass matches."""
    if enable_gqa:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    score_dtype = jnp.promote_types(query.dtype, jnp.float32)
    lowest, is_visible = jnp.finfo(score_dtype).min, None
    scores = jnp.einsum("...qd,...kd->...qk", query, key, preferred_element_type=score_dtype)
    scores *= 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if is_causal:
        scores = jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, lowest)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == bool
        is_visible = attn_mask if is_bool else attn_mask != -jnp.inf
        scores = jnp.where(is_visible, scores if is_bool else scores + attn_mask, lowest)
    weights = apply_dropout(jax.nn.softmax(scores).astype(value.dtype), dropout_p, train=True)
    output = jnp.einsum("...qk,...kd->...qd", weights, value)
    # PyTorch returns zeros for a query whose keys are all masked, as with left padding.
    return output if is_visible is None else jnp.where(is_visible.any(-1, keepdims=True), output, 0)


@_register_lowering(aten._grouped_mm)
def _lower_grouped_mm(
    rows: Array, weights: Array, offs: Array | None = None, *extra_args: Any
) -> Array:
    if offs is None or (rows.ndim, weights.ndim) != (2, 3) or extra_args:
        raise NotImplementedError("only a 2-D input with offs and 3-D weights is supported")
    return lax.ragged_dot(rows, weights, jnp.diff(offs, prepend=0))


@_register_lowering(aten.searchsorted)
def _lower_searchsorted(
    boundaries: Array,
    x: Any,
    *,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
    **_: Any,
) -> Array:
    boundaries = boundaries if sorter is None else jnp.take_along_axis(boundaries, sorter, -1)
    search = functools.partial(jnp.searchsorted, side=side or ("right" if right else "left"))
    return (search if boundaries.ndim == 1 else jnp.vectorize(search, signature="(n),(k)->(k)"))(
        boundaries, x
    )


@_register_lowering(aten.topk)
def _lower_top_k(x: Array, k: int, dim: int = -1, largest: bool = True, _: bool = True) -> Any:
    last = jnp.moveaxis(jnp.atleast_1d(x), dim, -1)
    if largest:
        results = lax.top_k(last, k)
    else:
        order = jnp.argsort(last)[..., :k]
        results = jnp.take_along_axis(last, order, -1), order
    return [jnp.moveaxis(y, -1, dim) if x.ndim else y[0] for y in results]
