"""PyTorch's private functions and classes, and the process-wide patches that a trace needs.

Other files read private names only where PyTorch documents them, such as `op._schema`, or where a
test of behaviour covers them, such as a module's `_parameters`.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "DISABLED_TORCH_FUNCTION",
    "TorchDispatchMode",
    "configure_tracing",
    "decomposition_table",
    "disable_dispatch",
    "disable_subclass_functions",
    "make_wrapper_subclass",
    "pytree",
]

DISABLED_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl  # pyright: ignore
disable_dispatch = torch._C._DisableTorchDispatch
disable_subclass_functions = torch._C.DisableTorchFunctionSubclass
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass

_is_tracing = contextvars.ContextVar("is_tracing", default=False)


@contextlib.contextmanager
def configure_tracing() -> Iterator[None]:
    """Makes PyTorch dispatch each op as the module wrote it, with no fused CPU kernels."""
    with (
        _report_compiling(),
        _disable_attention_fast_path(),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),  # pyright: ignore
        torch.enable_grad(),
        # Autograd would decompose ops such as attention before a dispatch mode receives them.
        torch._C._AutoDispatchBelowAutograd(),
        torch._C._ExcludeDispatchKeyGuard(
            torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
        ),
    ):
        yield


@contextlib.contextmanager
def _report_compiling() -> Iterator[None]:
    """Makes `is_compiling()` true in this thread, so that libraries avoid reading tensor values.

    The public function is replaced, because the state behind it changes between releases.
    """
    original = torch.compiler.is_compiling
    token = _is_tracing.set(True)
    try:
        # A module that is imported during the trace may keep the replacement, so it delegates.
        with mock.patch.object(
            torch.compiler, "is_compiling", lambda: _is_tracing.get() or original()
        ):
            yield
    finally:
        _is_tracing.reset(token)


@contextlib.contextmanager
def _disable_attention_fast_path() -> Iterator[None]:
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
