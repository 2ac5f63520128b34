"""Rewrites ops into other PyTorch ops, mostly to avoid data-dependent shapes.

A rewrite that does not apply returns `NotImplemented`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .checks import get_passing_value
from .sequence_loss import pack_labels

aten: Any = torch.ops.aten


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _convert_masks(indices: list[Any]) -> list[Any]:
    return [y for x in indices for y in (x.nonzero().unbind(1) if _is_mask(x) else [x])]


def _rewrite_index(x: Any, indices: list[Any]) -> Any:
    return aten.index(x, _convert_masks(indices)) if any(map(_is_mask, indices)) else NotImplemented


def _rewrite_index_put(x: Any, indices: list[Any], values: Any, accumulate: bool = False) -> Any:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    *skipped, mask = indices
    if any(index is not None for index in skipped):
        return aten.index_put(x, _convert_masks(indices), values, accumulate)
    inner = x.ndim - len(skipped) - mask.ndim
    if values.shape[: max(0, values.ndim - inner)].numel() == 1:  # Broadcast over the mask.
        updates = values.reshape(values.shape[max(0, values.ndim - inner) :])
    elif not skipped:
        updates = values[_compute_ranks(mask)]
    else:
        return aten.index_put(x, _convert_masks(indices), values, accumulate)
    is_selected = mask.bool().reshape(*mask.shape, *[1] * inner)
    return torch.where(is_selected, x + updates if accumulate else updates, x).to(x.dtype)


def _rewrite_masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    if not source.numel():
        return x.clone()
    x, mask = torch.broadcast_tensors(x, mask)
    # A mask of entire rows, as when images replace tokens, gathers rows, so the width is shardable.
    if x.ndim > 1 and mask.stride(-1) == 0 and source.numel() % x.shape[-1] == 0:
        return torch.where(mask, source.reshape(-1, x.shape[-1])[_compute_ranks(mask[..., 0])], x)
    return torch.where(mask, source.flatten()[_compute_ranks(mask)], x)


def _compute_ranks(mask: Any) -> Any:
    """Returns, for each true element of `mask`, the number of true elements before it."""
    return (mask.flatten().cumsum(0) - 1).clamp(min=0).view(mask.shape)


def _rewrite_as_strided(x: Any, shape: Any, strides: Any, offset: int | None = None) -> Any:
    """`strides` refer to storage, so the base tensor is first flattened in storage order."""
    root = x.root
    if x.is_contiguous() and x.numel() == root.numel() and not x.storage_offset():
        return NotImplemented
    order = sorted(range(root.ndim), key=root.stride, reverse=True)
    memory = root.permute(order).flatten().to(x.dtype)
    return memory.as_strided(shape, strides, x.storage_offset() if offset is None else offset)


def _rewrite_embedding_bag(
    table: Any,
    ids: Any,
    offsets: Any,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Any = None,
    has_end: bool = False,
    padding: int | None = None,
) -> Any:
    """`mode` is 0 for the sum, 1 for the mean and 2 for the maximum."""
    count = len(offsets) - has_end
    rows = torch.embedding(table, ids, -1, by_frequency)
    rows = rows if weights is None else rows * weights[:, None]
    starts = offsets.new_zeros(len(ids) + 1).index_add(0, offsets, torch.ones_like(offsets))
    bags = starts.cumsum(0)[:-1] - 1
    if padding is not None:  # Padding goes to an extra bag, which is dropped.
        bags = bags.masked_fill(ids == padding % len(table), count)
    empty = rows.new_zeros(count + 1, rows.shape[1])
    if mode == 2:
        indices = bags[:, None].expand_as(rows)
        maxima = empty.scatter_reduce(0, indices, rows, "amax", include_self=False)
        return maxima[:-1], None, None, None
    sums = empty.index_add(0, bags, rows)
    if mode == 1:
        bag_sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))
        sums = sums / bag_sizes.clamp(1)[:, None]
    return sums[:-1], None, None, None


def _pool_global_maximum(x: Any, output_size: list[int]) -> Any:
    """The gradient goes to the first of equal elements. PyTorch's decomposition would share it."""
    if any(size != 1 for size in output_size):
        return NotImplemented
    rank = len(output_size)
    return tuple(y.view(*x.shape[:-rank], *output_size) for y in x.flatten(-rank).max(-1))


def _rewrite_item(x: Any) -> Any:
    result = None if x.contents.constant else get_passing_value()
    return NotImplemented if result is None else result if x.dtype == torch.bool else 0


def _fold_sample_comparison(result: bool, x: Any, bound: Any) -> Any:
    """Folds `torch.rand() < 0` and `>= 0`, which LayerDrop evaluates at a rate of 0."""
    is_decided = x.contents.is_uniform_sample and isinstance(bound, int | float) and bound <= 0
    return torch.full(x.shape, result) if is_decided else NotImplemented


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.index: _rewrite_index,
    aten.index_put: _rewrite_index_put,
    aten.as_strided: _rewrite_as_strided,
    aten.embedding_bag: _rewrite_embedding_bag,
    aten.adaptive_max_pool2d: _pool_global_maximum,
    aten.adaptive_max_pool3d: _pool_global_maximum,
    aten.masked_select: pack_labels,
    aten.masked_scatter: _rewrite_masked_scatter,
    aten.lt: functools.partial(_fold_sample_comparison, False),
    aten.ge: functools.partial(_fold_sample_comparison, True),
    # Assertions about data are dropped, since a compiled step cannot raise.
    aten._local_scalar_dense: _rewrite_item,
    aten._is_all_true: lambda x: NotImplemented if x.contents.constant else torch.tensor(True),
    aten._assert_async: lambda *_: None,
    aten._assert_tensor_metadata: lambda *_, **__: None,
    aten._linalg_check_errors: lambda *_, **__: None,
}
