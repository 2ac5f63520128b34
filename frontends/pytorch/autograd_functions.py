"""Intercepts calls of `torch.autograd.Function.apply`, which no dispatch mode receives.

Replacing `apply` is not enough: it is written in C++, and an alias such as `round_ste =
Round.apply` is bound before the trace starts. But every call creates a context, and then looks up
`forward` on the class, so those two steps are intercepted.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

from ...errors import ShardplanError

# Accepts the Function's class and the arguments of `apply`, and returns the results.
Handler = Callable[..., Any]


@dataclass
class _Interception:
    handler: Handler
    # The caller's grad mode, from the creation of a context until the lookup of `forward`.
    pending_grad_mode: bool | None = None


_interception: contextvars.ContextVar[_Interception | None] = contextvars.ContextVar(
    "interception", default=None
)


@contextlib.contextmanager
def intercept_functions(handler: Handler) -> Iterator[None]:
    """Calls `handler` in place of every `Function.apply` in this thread."""
    _check_interception()
    with _patch_functions(handler):
        yield


def has_setup_context(function: type[Function]) -> bool:
    """Whether `function.forward` takes no context."""
    return type.__getattribute__(function, "setup_context") is not Function.setup_context


@contextlib.contextmanager
def _patch_functions(handler: Handler) -> Iterator[None]:
    token = _interception.set(_Interception(handler))
    try:
        with (
            mock.patch.object(BackwardCFunction, "__init__", _record_grad_mode),
            mock.patch.object(type(Function), "__getattribute__", _get_class_attribute),
        ):
            yield
    finally:
        _interception.reset(token)


def _record_grad_mode(_context: Any) -> None:
    """PyTorch disables gradients before it calls `forward`."""
    if interception := _interception.get():
        interception.pending_grad_mode = torch.is_grad_enabled()


def _get_class_attribute(function: Any, name: str) -> Any:
    value = type.__getattribute__(function, name)
    if (interception := _interception.get()) is None:
        return value
    if name == "forward" and (grad_mode := interception.pending_grad_mode) is not None:
        interception.pending_grad_mode = None
        return functools.partial(_call_handler, interception.handler, function, grad_mode)
    if name == "setup_context" and value is not type.__getattribute__(Function, name):
        return functools.partial(_set_up_context, value)
    return value


def _call_handler(
    handler: Handler, function: Any, grad_mode: bool, /, *args: Any, **kwargs: Any
) -> Any:
    args = args if has_setup_context(function) else args[1:]
    with torch.set_grad_enabled(grad_mode):
        results = handler(function, *args, **kwargs)
        # PyTorch would detach a result that is also an argument, or that has `requires_grad`.
        if isinstance(results, tuple):
            return tuple(map(_create_alias, results))
        return _create_alias(results)


def _create_alias(value: Any) -> Any:
    return value.view_as(value) if isinstance(value, torch.Tensor) else value


def _set_up_context(setup_context: Callable[..., None], context: Any, *args: Any) -> None:
    """Skips PyTorch's own context, since the handler has set up another."""
    if not isinstance(context, BackwardCFunction):
        setup_context(context, *args)


class _Probe(Function):
    @staticmethod
    def forward(ctx: Any, value: int) -> None:
        """Runs only if the interception fails."""


@functools.cache
def _check_interception() -> None:
    """Without the interception, a custom `backward` would be ignored with no error."""
    apply, calls = _Probe.apply, []
    with (
        torch.enable_grad(),
        _patch_functions(lambda *args: calls.append((*args, torch.is_grad_enabled()))),
    ):
        apply(1)
    if calls != [(_Probe, 1, True)]:
        raise ShardplanError(
            f"from_torch cannot intercept torch.autograd.Function in PyTorch {torch.__version__}, "
            "so custom gradients would be wrong; upgrade shardplan, or install PyTorch 2.16"
        )
