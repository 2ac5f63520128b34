"""Propagates a write to a view back to the view's parent tensor."""

from collections.abc import Callable
from typing import Any

import jax
import torch

from .tensors import Contents, TracedTensor

aten: Any = torch.ops.aten

_RESHAPES = {aten.alias, aten.view, aten.squeeze, aten.unsqueeze, aten.lift_fresh}
_SCATTERS = {
    aten.slice: aten.slice_scatter,
    aten.select: aten.select_scatter,
    aten.diagonal: aten.diagonal_scatter,
}


def write_through_view(
    op: Any, args: Any, kwargs: Any, read: Callable[[Any], Any], parent: Any, new: Any
) -> Any:
    """Returns `parent` after writing `new` to its view `op(parent, *args, **kwargs)`.

    `read` applies the same view op to another tensor.
    """
    name = op.overloadpacket
    if name is aten.detach:
        return preserve_gradient(parent, new)
    if name in _RESHAPES and new.dtype == parent.dtype:
        return new.reshape(parent.shape)
    if name in _SCATTERS:
        return _SCATTERS[name](parent, new, *args, **kwargs)
    if name in (aten.t, aten.transpose):
        return read(new)
    if name is aten.permute:
        order = [dim % parent.ndim for dim in args[0]]
        return new.permute([order.index(dim) for dim in range(parent.ndim)])
    if name is aten.view_as_real:
        return torch.view_as_complex(new)
    indices = read(torch.arange(parent.numel()).view(parent.shape))
    return parent.flatten().index_put((indices,), new).view(parent.shape)


def preserve_gradient(old: TracedTensor, new: TracedTensor) -> TracedTensor:
    """Returns `new` with `old`'s gradient: autograd ignores detached and `no_grad` writes."""
    if not old.is_floating_point():
        return new
    array = _write_untracked(old.contents.array, new.contents.array)
    return TracedTensor(Contents(array, old.contents.constant and new.contents.constant), old)


@jax.custom_jvp
def _write_untracked(old: Any, new: Any) -> Any:
    return new


_write_untracked.defjvp(lambda values, tangents: (_write_untracked(*values), tangents[0]))
