"""Converts arrays and dtypes between PyTorch and JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ...errors import ShardplanError


def to_jax_dtype(dtype: torch.dtype) -> np.dtype:
    """64-bit types narrow to 32 bits, unless `jax_enable_x64` is set."""
    return jax.dtypes.canonicalize_dtype(_to_numpy_dtype(dtype))


def to_torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Copies `tensor`, so that in-place updates in one library do not affect the other."""
    dense = tensor.detach().cpu().resolve_conj().contiguous().reshape(-1)
    # PyTorch cannot export bfloat16 to NumPy, so the raw bytes are reinterpreted.
    values = dense.view(torch.uint8).numpy().view(_to_numpy_dtype(tensor.dtype))
    narrow = values.astype(to_jax_dtype(tensor.dtype))
    if values.dtype.kind in "iu" and narrow.dtype != values.dtype and (narrow != values).any():
        raise ShardplanError(
            f"a tensor contains {values[narrow != values][0]}, which needs 64 bits; "
            'call jax.config.update("jax_enable_x64", True) first'
        )
    return narrow.reshape(tensor.shape)


def to_torch(array: Any) -> torch.Tensor:
    values = np.array(array, order="C")
    flat = torch.from_numpy(values.reshape(-1).view(np.uint8))
    dtype = to_torch_dtype(values.dtype)
    return (
        flat.view(dtype).view(values.shape) if values.size else torch.empty(values.shape).to(dtype)
    )


def to_abstract_array(tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(tensor.shape), to_jax_dtype(tensor.dtype))


def _to_numpy_dtype(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    if not hasattr(jnp, name):
        raise ShardplanError(f"JAX does not support {dtype}; convert the module to a float type")
    return np.dtype(getattr(jnp, name))
