"""Looks up an op's JAX lowering in torchax, or its decomposition in PyTorch."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch

from .torch_internals import decomposition_table

aten: Any = torch.ops.aten

# For some arguments or types, torchax's value or gradient is not PyTorch's. benchmarks/torch_ops.py
# finds such ops.
_TORCHAX_DENYLIST = {
    *"native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit".split(),
    *"_native_batch_norm_legit_no_training as_strided_copy as_strided_scatter scatter".split(),
    *"cholesky_inverse cholesky_solve _linalg_eigh linalg_pinv _pdist_forward polygamma".split(),
    *"i0 digamma special_log_ndtr max_pool2d_with_indices_backward".split(),
}


@functools.cache
def get_torchax_lowering(op: Any) -> Callable[..., Any] | None:
    table = _load_torchax_registry()
    entry = table.get(op) or table.get(op.overloadpacket)
    is_random = torch.Tag.nondeterministic_seeded in op.tags  # torchax would use its own key.
    if not entry or not entry.is_jax_function or entry.needs_env or is_random:
        return None
    return None if op.overloadpacket.__name__ in _TORCHAX_DENYLIST else entry.func


def get_decomposition(op: Any) -> Callable[..., Any] | None:
    """Decompositions end in `prims`, each of which has an ATen op to run it."""
    return getattr(op, "prim_impl", None) or decomposition_table.get(op)


@functools.cache
def _load_torchax_registry() -> dict[Any, Any]:
    """Loads torchax's op registry without running `torchax/__init__.py`.

    That file registers a PyTorch device, which breaks `torch.utils.checkpoint` and
    `torch.random.fork_rng` throughout the process.
    """
    spec = importlib.util.find_spec("torchax")
    if spec is None:
        raise ModuleNotFoundError(name="torchax")
    loaded_modules = set(sys.modules)
    sys.modules.setdefault("torchax", importlib.util.module_from_spec(spec))
    try:
        importlib.import_module("torchax.ops.jaten")
        return sys.modules["torchax.ops.ops_registry"].all_aten_ops
    finally:
        for name in set(sys.modules) - loaded_modules:
            if name.partition(".")[0] == "torchax":
                del sys.modules[name]
