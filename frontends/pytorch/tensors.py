"""The tensor subclass used during tracing, and the propagation of writes between views."""

import contextvars
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

from ...jax_compat.tracing import is_tracer
from .arrays import to_jax_dtype, to_numpy, to_torch, to_torch_dtype
from .constants import Constant
from .torch_internals import DISABLED_TORCH_FUNCTION, disable_dispatch, make_wrapper_subclass


class UnknownValueError(Exception):
    """Python code read a tensor value that is unknown at trace time."""


_CPU = torch.device("cpu")
_created_contents: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar(
    "created", default=None
)


@dataclass(eq=False)
class Contents:
    array: Any
    constant: Constant | None = None
    is_uniform_sample: bool = False  # From `torch.rand`, so in [0, 1).

    def __post_init__(self) -> None:
        if (created := _created_contents.get()) is not None:
            created.append(weakref.ref(self))


def collect_live_contents(function: Callable[[], Any]) -> list[Contents]:
    """Calls `function`, and returns the traced `Contents` it created that are still referenced."""
    created: list[Any] = []
    token = _created_contents.set(created)
    try:
        function()
    finally:
        _created_contents.reset(token)
    if (outer := _created_contents.get()) is not None:
        outer += created
    return [x for reference in created if (x := reference()) and is_tracer(x.array)]


class Aliasing(NamedTuple):
    """`read` computes a view from `parent`. `write` returns `parent` with the view updated."""

    parent: "TracedTensor"
    read: Callable[["TracedTensor"], "TracedTensor"]
    write: Callable[["TracedTensor", "TracedTensor"], Any]


@dataclass
class _TensorState:
    contents: Contents
    aliasing: Aliasing | None = None
    parent_contents: Contents | None = (
        None  # The parent's contents when this view was last computed.
    )


class TracedTensor(torch.Tensor):
    """A JAX array wrapped as a CPU tensor, with the dtype and strides that PyTorch would use."""

    __torch_function__ = DISABLED_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, contents: Contents, like: torch.Tensor) -> "TracedTensor":  # pyright: ignore
        return make_wrapper_subclass(  # pyright: ignore
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=_CPU
        )

    def __init__(self, contents: Contents, like: torch.Tensor) -> None:
        self._state = _TensorState(contents)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError(f"{op} received a traced tensor that leaked from a call of `apply`")

    @property
    def contents(self) -> Contents:
        """The current value. A view is recomputed if its parent has been mutated."""
        state = self._state
        if state.aliasing and state.aliasing.parent.contents is not state.parent_contents:
            state.contents = state.aliasing.read(state.aliasing.parent).contents
            state.parent_contents = state.aliasing.parent.contents
        return state.contents

    @property
    def root(self) -> "TracedTensor":
        """The base tensor, whose storage this tensor aliases."""
        return self._state.aliasing.parent.root if self._state.aliasing else self

    def set_aliasing(self, aliasing: Aliasing) -> None:
        parent = TracedTensor(aliasing.parent.contents, aliasing.parent)
        parent._state = aliasing.parent._state  # The original may change its shape in place.
        self._state = _TensorState(self.contents, aliasing._replace(parent=parent), parent.contents)

    def rebind_storage(self, view: "TracedTensor") -> None:
        """Implements in-place view ops such as `squeeze_`."""
        with disable_dispatch():
            self.as_strided_(view.shape, view.stride(), view.storage_offset())
        self._state = view._state

    def write_value(self, new: "TracedTensor") -> None:
        if self._state.aliasing:
            parent, _, write = self._state.aliasing
            parent.write_value(write(parent, new))
        else:
            self._state.contents = new.contents

    def get_concrete_tensor(self) -> torch.Tensor:
        if (constant := self.contents.constant) is None:
            raise UnknownValueError
        return constant.compute_value()

    def tolist(self) -> Any:
        with disable_dispatch():
            return self.get_concrete_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with disable_dispatch():
            return self.get_concrete_tensor().numpy().copy()

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"TracedTensor({list(self.shape)}, {self.dtype})"

    def __format__(self, format_spec: str) -> str:
        return repr(self)


def from_array(array: Any, dtype: torch.dtype | None = None, is_data: bool = False) -> TracedTensor:
    """Wraps `array`. The module may read a concrete array's values, unless `is_data` is true."""
    if dtype is None:
        # PyTorch requires int64 for indices and labels, which JAX has narrowed.
        is_narrowed = array.dtype == jax.dtypes.canonicalize_dtype(jnp.int64)
        dtype = torch.int64 if is_narrowed else to_torch_dtype(array.dtype)
    is_known = not is_data and not is_tracer(array)
    constant = Constant(lambda: to_torch(array).to(dtype), (), {}, array.size) if is_known else None
    with disable_dispatch():
        like = torch.empty(array.shape, dtype=dtype, device="meta")
    return TracedTensor(Contents(array, constant), like)


def from_tensor(tensor: torch.Tensor) -> TracedTensor:
    with disable_dispatch():
        return from_array(to_numpy(tensor), tensor.dtype)


def cast_lazily(tensor: TracedTensor, dtype: torch.dtype) -> TracedTensor:
    """Defers a master weight's cast to its first use, so that no full 16-bit copy is live."""

    def cast_weight(x: TracedTensor) -> TracedTensor:
        return TracedTensor(Contents(x.contents.array.astype(to_jax_dtype(dtype))), like)

    like = torch.empty(tensor.shape, dtype=dtype, device="meta")
    narrow = TracedTensor(Contents(None), like)
    narrow._state.aliasing = Aliasing(tensor, cast_weight, lambda old, new: new.to(old.dtype))
    return narrow
