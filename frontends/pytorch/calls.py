"""PyTorch functions inside JAX's transformations: custom gradients and checkpoints."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import CheckpointFunction

from .autograd_functions import has_setup_context
from .tensors import Contents, TracedTensor, collect_live_contents, from_array
from .torch_internals import pytree


def get_array(tensor: torch.Tensor) -> Any:
    traced = tensor if isinstance(tensor, TracedTensor) else tensor.clone()
    return traced.contents.array  # pyright: ignore


def call_jax_function(function: Callable[..., Any], *tensors: torch.Tensor) -> TracedTensor:
    """Calls a single-result JAX `function` on PyTorch `tensors`."""
    return from_array(function(*map(get_array, tensors)), is_data=True)


class _FlatTree:
    """A PyTorch pytree split into its arrays, which JAX transforms, and its static structure."""

    def __init__(self, tree: Any) -> None:
        self._leaves, self._structure = pytree.tree_flatten(tree)
        self._tensor_indices = [
            i for i, x in enumerate(self._leaves) if isinstance(x, torch.Tensor)
        ]
        self.arrays = [get_array(self._leaves[i]) for i in self._tensor_indices]

    def unflatten_arrays(self, arrays: Any) -> Any:
        leaves = list(self._leaves)
        for i, array in zip(self._tensor_indices, arrays):
            leaves[i] = TracedTensor(Contents(array), leaves[i])
        return pytree.tree_unflatten(leaves, self._structure)


def call_checkpointed(policy: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `function` under `jax.checkpoint`.

    Every tensor that outlives the call is an output, since hooks and caches may retain tensors.
    """
    results: list[Any] = []
    live_contents: list[Contents] = []

    def run_function() -> list[Any]:
        live_contents.extend(
            collect_live_contents(lambda: results.append(function(*args, **kwargs)))
        )
        return [x.array for x in live_contents]

    for contents, array in zip(live_contents, jax.checkpoint(run_function, policy=policy)()):  # pyright: ignore
        contents.array = array
    return results[0]


class _Context(FunctionCtx):
    """The `ctx` of a `torch.autograd.Function`. The base class's methods set these attributes."""

    to_save: tuple[Any, ...] = ()
    dirty_tensors: tuple[Any, ...] = ()
    non_differentiable: tuple[Any, ...] = ()
    output_grad_dtypes: tuple[Any, ...] | None = None

    def __init__(self, args: Any) -> None:
        self.needs_input_grad = tuple(torch.is_tensor(x) and x.is_floating_point() for x in args)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save


def _to_tuple(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)


def _find_indices(tensors: Any, values: Any) -> list[int]:
    """Returns the index in `values` of each of `tensors` that it contains, by identity."""
    indices = {id(x): index for index, x in enumerate(values)}
    return [indices[id(x)] for x in tensors if id(x) in indices]


def apply_autograd_function(
    enter_trace: Callable[[], Any], function: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Applies a `torch.autograd.Function`, whose backward pass JAX traces after `apply` returns."""
    if function is CheckpointFunction:
        return call_checkpointed(None, args[0], *args[2:])
    inputs, flat_trees = _FlatTree((args, kwargs)), {}
    args = *args, *kwargs.values()
    mutated: dict[int, int] = {}  # From an argument's index to that of the result with its value.
    non_differentiable: set[int] = set()  # Indices of results.

    def run_forward(*arrays: Any) -> tuple[Any, Any]:
        (positional, keywords), context = inputs.unflatten_arrays(arrays), _Context(args)
        operands = *positional, *keywords.values()
        with enter_trace(), torch.no_grad():
            if has_setup_context(function):
                results = function.forward(*positional, **keywords)
                function.setup_context(context, operands, results)
            else:
                results = function.forward(context, *positional, **keywords)
            flat_trees["results"], flat_trees["saved"] = (
                _FlatTree(results),
                _FlatTree(vars(context)),
            )
        dirty, outputs = context.dirty_tensors, _to_tuple(results)
        mutated.update(zip(_find_indices(dirty, operands), _find_indices(dirty, outputs)))
        non_differentiable.update(_find_indices(context.non_differentiable, outputs))
        return flat_trees["results"].arrays, flat_trees["saved"].arrays

    def run_backward(saved: Any, cotangents: Any) -> tuple[Any, ...]:
        context = _Context(args)
        vars(context).update(flat_trees["saved"].unflatten_arrays(saved))
        operands = flat_trees["results"].unflatten_arrays(
            jnp.zeros(x.shape, y.dtype) if x.dtype == jax.dtypes.float0 else x
            for x, y in zip(cotangents, flat_trees["results"].arrays)
        )
        with enter_trace(), torch.no_grad():
            dtypes = context.output_grad_dtypes or itertools.repeat(None)
            operands = [
                x.to(dtype) if dtype else x for x, dtype in zip(_to_tuple(operands), dtypes)
            ]
            gradients = function.backward(
                context, *([operands] if function.boxed_grads_call else operands)
            )
            return tuple(
                None
                if gradient is None or not torch.is_tensor(x) or not x.is_floating_point()
                else get_array(gradient.sum_to_size(x.shape).to(x.dtype))
                for x, gradient in itertools.zip_longest(args, _to_tuple(gradients))
                for _ in filter(torch.is_tensor, pytree.tree_leaves(x))
            )

    call = jax.custom_vjp(lambda *arrays: run_forward(*arrays)[0])
    call.defvjp(run_forward, run_backward)
    arrays = call(*inputs.arrays)
    results = flat_trees["results"].unflatten_arrays(
        arrays if torch.is_grad_enabled() else jax.lax.stop_gradient(arrays)
    )
    outputs = list(_to_tuple(results))
    for index in non_differentiable:
        outputs[index] = outputs[index].detach()
    for argument_index, index in mutated.items():
        outputs[index] = args[argument_index].copy_(outputs[index])
    return tuple(outputs) if isinstance(results, tuple) else outputs[0]
