"""Traces one call of a module on JAX arrays, then restores the module and PyTorch's state."""

import contextlib
import functools
import re
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ..._support.user_code import PACKAGE_PATHS, is_jax_file
from ...errors import ShardplanError
from ...graph.sources import written_at
from .autograd_functions import intercept_functions
from .calls import apply_autograd_function, call_checkpointed
from .checks import TORCH_DIRECTORY
from .dispatch import JaxMode, UnconvertibleOpError
from .experts import get_grouped_forward
from .random_ops import NoKeyError
from .tensors import UnknownValueError
from .torch_internals import configure_tracing

_LAYER_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_lock = threading.RLock()  # A trace temporarily patches its module and some PyTorch globals.


class ModuleTrace:
    """`training` maps each submodule's path to its training flag."""

    def __init__(self, module: torch.nn.Module, training: Mapping[str, bool]) -> None:
        self._module, self._training = module, training
        self._current_module = "", module
        self._mode = JaxMode()

    @contextlib.contextmanager
    def substitute_tensors(self, tensors: Mapping[int, torch.Tensor]) -> Iterator[None]:
        """Traces with each parameter and buffer `x` replaced by `tensors[id(x)]`."""
        with _lock, contextlib.ExitStack() as stack:
            for path, module in list(self._module.named_modules()):
                state = vars(module)
                stack.enter_context(mock.patch.dict(state))
                for kind in "_parameters", "_buffers":
                    state[kind] = {k: tensors.get(id(v), v) for k, v in state[kind].items()}
                state["_non_persistent_buffers_set"] = set(state["_non_persistent_buffers_set"])
                state["training"] = self._training.get(path, module.training)
                state["_compiled_call_impl"] = None
                forward = get_grouped_forward(module) or module.forward
                state["forward"] = self._wrap_forward(path, module, forward)
                if "_gradient_checkpointing_func" in state:  # From `transformers`.
                    state["_gradient_checkpointing_func"] = functools.partial(
                        call_checkpointed, None
                    )
            with self._enter_trace(*self._current_module):
                yield

    @contextlib.contextmanager
    def _enter_trace(self, path: str, module: torch.nn.Module) -> Iterator[None]:
        def apply_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            resume_trace = functools.partial(self._enter_trace, *self._current_module)
            return apply_autograd_function(resume_trace, function, args, kwargs)

        with (
            _lock,
            intercept_functions(apply_function),
            configure_tracing(),
            warnings.catch_warnings(),
            self._mode,
            self._enter_module(path, module),
        ):
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
            yield

    def _wrap_forward(
        self, path: str, module: Any, forward: Callable[..., Any]
    ) -> Callable[..., Any]:
        @functools.wraps(module.forward)
        def run_forward(*args: Any, **kwargs: Any) -> Any:
            with self._enter_module(path, module):
                return forward(*args, **kwargs)

        return run_forward

    @contextlib.contextmanager
    def _enter_module(self, path: str, module: torch.nn.Module) -> Iterator[None]:
        """Attributes ops and errors to `path`. Layer indices become `*`, so reports group them."""
        outer, self._current_module = self._current_module, (path, module)
        try:
            with written_at(_LAYER_INDEX.sub("*", path) or type(module).__name__):
                yield
        except (NoKeyError, UnconvertibleOpError, UnknownValueError) as error:
            raise ShardplanError(
                f"{_format_location(path, module, error)}: {_format_error(error)}"
            ) from error
        finally:
            self._current_module = outer


def _format_location(path: str, module: torch.nn.Module, error: Exception) -> str:
    name = f"{path} ({type(module).__name__})" if path else type(module).__name__
    lines = [
        f", at {Path(frame.filename).name}:{frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((TORCH_DIRECTORY, *PACKAGE_PATHS, contextlib.__file__))
        and not is_jax_file(frame.filename)
    ]
    return name + "".join(lines[-1:])


def _format_error(error: Exception) -> str:
    if isinstance(error, NoKeyError):
        return (
            "the module samples random numbers; pass a key, as in apply(params, ..., "
            "rng=jax.random.key(0)), or call module.eval() before from_torch"
        )
    if isinstance(error, UnknownValueError):
        return (
            f"{str(error) or 'reading a tensor'} makes a shape or a branch depend on values that "
            "are not known until the step runs; use torch.where or a mask instead, or pass the "
            "input that determines them as a constant NumPy array"
        )
    return f"{error}; write it with other ops"
