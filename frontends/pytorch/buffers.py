"""Buffers on the meta device. Planning needs only their shapes."""

import copy
from typing import Any, NoReturn

import jax
import torch
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ...errors import ShardplanError


def create_meta_buffer(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Returns an array that can be traced and planned, but raises an error when executed."""
    return _meta_buffer.bind(name=name, shape=like.shape, dtype=like.dtype)


def _raise_meta_buffer_error(*_: Any, name: str, **__: Any) -> NoReturn:
    raise ShardplanError(
        f"the buffer {name} is on the meta device, so the function can be planned but not run; "
        "pass its values, as in apply(params, ..., buffers=buffers)"
    )


_meta_buffer = Primitive("meta_buffer")
_meta_buffer.def_abstract_eval(lambda name, shape, dtype: ShapedArray(shape, dtype))
_meta_buffer.def_impl(_raise_meta_buffer_error)
mlir.register_lowering(_meta_buffer, _raise_meta_buffer_error)


def compute_derived_buffers(root: torch.nn.Module) -> dict[int, torch.Tensor]:
    """Returns the values of the buffers that `transformers` derives from a config, by buffer id.

    Checkpoints omit these buffers (rotary frequencies, for example); `_init_weights` fills them.
    """
    values_by_id: dict[int, torch.Tensor] = {}

    def visit_module(module: Any, model: Any) -> None:
        model = module if hasattr(module, "_init_weights") else model
        buffers = module._buffers
        names = module._non_persistent_buffers_set
        names = [x for x in names if buffers.get(x) is not None and buffers[x].is_meta]
        if names and model is not None:
            module_copy = copy.copy(module)
            sentinel = {x: _create_sentinel(buffers[x]) for x in names}
            module_copy._buffers = buffers | {x: value.clone() for x, value in sentinel.items()}
            module_copy._parameters = {
                k: v if v is None else v.to("meta") for k, v in module_copy._parameters.items()
            }
            model._init_weights(module_copy)
            for name in names:
                value = module_copy._buffers[name]
                if not value.is_meta and not _is_sentinel(value, sentinel[name]):
                    values_by_id[id(buffers[name])] = value
        for child in module.children():
            visit_module(child, model)

    visit_module(root, None)
    return values_by_id


def _create_sentinel(like: torch.Tensor) -> torch.Tensor:
    return torch.full_like(like, 113, device="cpu")  # Any value that no buffer is initialized to.


def _is_sentinel(value: torch.Tensor, sentinel: torch.Tensor) -> bool:
    return value.shape == sentinel.shape and torch.equal(value, sentinel)
