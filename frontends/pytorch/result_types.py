"""Infers the shapes, dtypes and strides of an op's results on PyTorch's meta device."""

import functools
from typing import Any, NamedTuple

import torch

aten: Any = torch.ops.aten


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


def infer_results(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns the results of `op` as meta tensors. Invalid arguments raise PyTorch's error."""
    return _run_on_meta(op, _to_cache_key(args), _to_cache_key(tuple(kwargs.items())))


@functools.lru_cache(maxsize=4096)  # Layers repeat calls, and many meta kernels are slow Python.
def _run_on_meta(op: Any, frozen_args: Any, frozen_kwargs: Any) -> Any:
    args, kwargs = _from_cache_key(frozen_args), dict(_from_cache_key(frozen_kwargs))
    if any(x.name == "device" and x.kwarg_only for x in op._schema.arguments):
        kwargs["device"] = "meta"
    if op is aten._grouped_mm.default:  # Its meta kernel accepts only bfloat16.
        return args[0].new_empty(*args[0].shape[:-1], args[1].shape[-1])
    if op.overloadpacket is aten.ctc_loss:  # Its meta kernel reads the values of the lengths.
        return args[0].new_empty(args[0].shape[1:2] if args[5:6] == [0] else ())
    # Strides on the meta device may forbid a view that a real kernel's would allow.
    return (aten.reshape if op is aten.view.default else op)(*args, **kwargs)


def _to_cache_key(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return _Layout(tuple(x.shape), x.stride(), int(x.storage_offset()), x.dtype)
    # 1, 1.0 and True are equal as cache keys, but produce different result dtypes.
    return (list, tuple(map(_to_cache_key, x))) if isinstance(x, list | tuple) else (type(x), x)


def _from_cache_key(x: Any) -> Any:
    if isinstance(x, _Layout):
        size = x.offset + sum(n * stride for n, stride in zip(x.shape, x.strides)) + 1
        return torch.empty(size, dtype=x.dtype, device="meta").as_strided(*x[:3])
    kind, value = x
    return list(map(_from_cache_key, value)) if kind is list else value
