"""Runs each op that a module calls on JAX arrays, with PyTorch's rules for types and aliases."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from ...errors import ShardplanError
from .arrays import to_jax_dtype
from .constants import Constant, fold_constant
from .libraries import get_decomposition, get_torchax_lowering
from .lowerings import get_lowering
from .random_ops import NoKeyError
from .result_types import infer_results
from .rewrites import REWRITES
from .tensors import Aliasing, Contents, TracedTensor, UnknownValueError, from_tensor
from .torch_internals import TorchDispatchMode, disable_dispatch, pytree
from .views import preserve_gradient, write_through_view

aten: Any = torch.ops.aten

# Tracing a gather from a constant position table would hide a causal mask from the attention pass.
# The limit covers the positions of the largest batches in use, 16 million tokens.
_MAX_FOLDED_SIZE = 2**24
_MASKED_OPS = {aten.where, aten.masked_fill}
_ACCUMULATING_OPS = {aten.sum, aten.nansum, aten.mean, aten.prod, aten.cumsum, aten.cumprod}


class UnconvertibleOpError(Exception):
    """The message names the op and the reason why it is unsupported."""


class JaxMode(TorchDispatchMode):
    """A dispatch mode in which every op returns `TracedTensor`s."""

    def __init__(self) -> None:
        super().__init__()
        self._decomposing: list[Any] = []
        self._wrapped: dict[int, tuple[torch.Tensor, TracedTensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping Dynamo imports it, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = (
            _map_tensors(self.wrap_tensor, args),
            _map_tensors(self.wrap_tensor, kwargs or {}),
        )
        name = op.overloadpacket
        with self:
            if op.namespace == "profiler":
                return self._run_eagerly(op, args, kwargs)
            if (rewrite := REWRITES.get(name)) and (
                result := rewrite(*args, **kwargs)
            ) is not NotImplemented:
                return result
            if (
                not get_lowering(op)
                and (result := op.decompose(*args, **kwargs)) is not NotImplemented
            ):
                return result
            if op._schema.is_mutable:
                return self._dispatch_mutation(op, args, kwargs)
            if op.is_view:
                return self._dispatch_view(op, args, kwargs)
            return self._dispatch_functional(op, args, kwargs)

    def wrap_tensor(self, tensor: torch.Tensor) -> TracedTensor:
        """Wraps an untraced `tensor` as a constant. Writes to it last only for this trace."""
        if isinstance(tensor, TracedTensor):
            return tensor
        if id(tensor) not in self._wrapped:
            self._wrapped[id(tensor)] = tensor, from_tensor(tensor)
        return self._wrapped[id(tensor)][1]

    def _dispatch_mutation(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, schema = op.overloadpacket.__name__, op._schema
        if outs := [kwargs.pop(x.name) for x in schema.arguments if x.is_out]:
            results = pytree.tree_leaves(op.overloadpacket(*args, **kwargs))
            written = tuple(out.copy_(result) for out, result in zip(outs, results))
            return written if len(outs) > 1 else outs[0]
        functional_op = (
            name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
        )
        functional_op = getattr(aten, f"{functional_op}_functional", None) or getattr(
            aten, functional_op, None
        )
        if functional_op is None or not name.endswith("_"):
            return self._decompose_op(op, args, kwargs)
        target = args[0]
        if torch.Tag.inplace_view in op.tags:
            target.rebind_storage(functional_op(*args, **kwargs))
            return target
        new = functional_op(*args, **kwargs).to(target.dtype)
        target.write_value(new if torch.is_grad_enabled() else preserve_gradient(target, new))
        return target

    def _dispatch_view(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        parent, *view_args = args
        if not torch.is_grad_enabled() and op is not aten.detach.default:
            parent = parent.detach()
        results = self._dispatch_functional(op, args, kwargs)
        is_sequence = isinstance(results, list | tuple)

        def read_view(index: int, tensor: TracedTensor) -> TracedTensor:
            with self, torch.enable_grad():
                views = op(tensor, *view_args, **kwargs)
            return views[index] if is_sequence else views

        for i, view in enumerate(results if is_sequence else [results]):
            read_one = functools.partial(read_view, i)
            write = functools.partial(write_through_view, op, view_args, kwargs, read_one)
            view.set_aliasing(Aliasing(parent, read_one, torch.enable_grad()(write)))
        return results

    def _dispatch_functional(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket
        lowering = get_lowering(op) or get_torchax_lowering(op)
        if lowering is None:
            return self._decompose_op(op, args, kwargs)
        try:
            with disable_dispatch():
                meta_results = infer_results(op, args, kwargs)
        except (NotImplementedError, RuntimeError):
            if not _needs_values(op):
                raise
            return self._run_eagerly(op, args, kwargs)
        flat, structure = pytree.tree_flatten(meta_results)
        constants = _build_constants(op, args, kwargs, flat, isinstance(meta_results, torch.Tensor))
        if name is aten.index and _should_fold(constants[0], flat[0]):
            arrays = [fold_constant(constants[0].compute_value())]  # pyright: ignore
        else:
            try:
                arrays = _run_lowering(op, lowering, args, kwargs, flat)
            except NoKeyError:
                if name is not aten.rand or flat[0].ndim:
                    raise
                arrays = [None]  # LayerDrop samples a number even if its rate is 0.
            except UnconvertibleOpError:
                if not get_decomposition(op) or op.is_view:
                    raise
                return self._decompose_op(op, args, kwargs)
        contents = [Contents(x, c, name is aten.rand) for x, c in zip(arrays, constants)]
        return pytree.tree_unflatten(map(TracedTensor, contents, flat), structure)

    def _decompose_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        decompose = None if op.overloadpacket is aten._local_scalar_dense else get_decomposition(op)
        # A few ops and their `prims` decompose into each other.
        if decompose and not (op.namespace == "prims" and op in self._decomposing):
            self._decomposing.append(op)
            try:
                if (result := decompose(*args, **kwargs)) is not NotImplemented:
                    return result
            finally:
                self._decomposing.pop()
        if _needs_values(op) or (_is_constant_call(op, args, kwargs) and not op._schema.is_mutable):
            return self._run_eagerly(op, args, kwargs)
        raise UnconvertibleOpError(f"{op} has no JAX equivalent")

    def _run_eagerly(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs `op` in PyTorch, which requires concrete values for all its inputs."""
        try:
            args, kwargs = _map_tensors(TracedTensor.get_concrete_tensor, (args, kwargs))
        except UnknownValueError:
            raise UnknownValueError(str(op)) from None
        with disable_dispatch():
            return _map_tensors(from_tensor, op(*args, **kwargs))


def _run_lowering(
    op: Any,
    lowering: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    meta_results: list[Any],
) -> list[Any]:
    """Returns the results of `lowering`, checked against PyTorch's shapes and cast to its types."""
    compute_dtype = _get_compute_dtype(op, args, meta_results[0])

    def to_operand(tensor: TracedTensor) -> Any:
        if (array := tensor.contents.array) is None:
            raise NoKeyError
        keeps_type = compute_dtype is None or (
            tensor.dtype == torch.bool and op.overloadpacket in _MASKED_OPS
        )
        return jnp.asarray(array, None if keeps_type else compute_dtype)

    args, kwargs = _map_tensors(to_operand, (args, kwargs))
    if op.overloadpacket in _ACCUMULATING_OPS:
        kwargs.pop("dtype", None)
    try:
        with disable_dispatch():
            results = lowering(*args, **kwargs)
    except (NoKeyError, ShardplanError):
        raise
    except Exception as error:
        raise UnconvertibleOpError(f"{op} failed in JAX ({error!r:.200})") from error
    arrays = []
    results = results if isinstance(results, list | tuple) else [results]
    if len(results) != len(meta_results) or any(x is None for x in results):
        raise UnconvertibleOpError(f"{op} returned too few results in JAX")
    for array, meta_result in zip(results, meta_results):
        if np.shape(array) != tuple(meta_result.shape):
            raise UnconvertibleOpError(
                f"{op} returned the shape {list(np.shape(array))} in JAX, not "
                f"{list(meta_result.shape)}"
            )
        array = lax.convert_element_type(array, to_jax_dtype(meta_result.dtype))
        is_detached = not torch.is_grad_enabled() and jnp.issubdtype(array.dtype, jnp.inexact)
        arrays.append(lax.stop_gradient(array) if is_detached else array)
    return arrays


def _get_compute_dtype(op: Any, args: Any, result: torch.Tensor) -> Any:
    """Returns the dtype that `op` computes in, if PyTorch and JAX might promote differently."""
    if op.overloadpacket in _ACCUMULATING_OPS:
        return to_jax_dtype(result.dtype)
    if torch.Tag.pointwise not in op.tags or any(x.is_complex() for x in _list_tensors(args, {})):
        return None
    if result.dtype != torch.bool:
        return to_jax_dtype(result.dtype)
    if len(args) != 2:
        return None
    with disable_dispatch():
        return to_jax_dtype(torch.result_type(args[0], args[1]))


def _build_constants(
    op: Any, args: Any, kwargs: dict[str, Any], meta_results: list[Any], is_single: bool
) -> list[Constant | None]:
    if not _is_constant_call(op, args, kwargs):
        return [None] * len(meta_results)
    size = max((x.numel() for x in meta_results), default=0)
    args, kwargs = _map_tensors(lambda x: x.contents.constant, (args, kwargs))
    call = Constant(op, args, kwargs, size)
    if is_single:
        return [call]
    return [Constant(operator.getitem, (call, i), {}, size) for i in range(len(meta_results))]


def _should_fold(constant: Constant | None, meta_result: torch.Tensor) -> bool:
    is_integer = not meta_result.is_floating_point() and not meta_result.is_complex()
    return is_integer and constant is not None and constant.max_size <= _MAX_FOLDED_SIZE


def _is_constant_call(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return not is_random and all(x.contents.constant for x in _list_tensors(args, kwargs))


def _needs_values(op: Any) -> bool:
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


def _map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    """Several times faster than PyTorch's `tree_map_only`, which would be a fifth of a trace."""
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {key: _map_tensors(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(_map_tensors(function, x) for x in tree)
    return tree


def _list_tensors(args: Any, kwargs: dict[str, Any]) -> list[TracedTensor]:
    tensors: list[TracedTensor] = []
    _map_tensors(tensors.append, (args, kwargs))
    return tensors
