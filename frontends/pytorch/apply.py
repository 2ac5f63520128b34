"""The `apply` that `from_torch` returns."""

import pickle
import random
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental import multihost_utils

from ...errors import ShardplanError
from .arrays import to_abstract_array, to_jax_dtype, to_numpy, to_torch
from .buffers import compute_derived_buffers, create_meta_buffer
from .calls import get_array
from .random_ops import use_random_key
from .tensors import TracedTensor, cast_lazily, from_array
from .tracing import ModuleTrace
from .trees import from_jax, to_jax

Arrays = Mapping[str, Any]


class Apply:
    """A module's `forward` as a pure JAX function, in its training mode at conversion time.

    `buffers` maps names to buffer values, and `trainable` maps parameter names to `requires_grad`.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
            raise ShardplanError(
                f"module must be a torch.nn.Module written in Python, not {type(module).__name__}"
            )
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            raise ShardplanError("from_torch needs the unwrapped model: pass the wrapper's .module")
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if torch.nn.parameter.is_lazy(tensor):
                raise ShardplanError(f"{name} has no shape yet; call the module once in PyTorch")
        self.__name__ = type(module).__name__
        self._module = module
        self._training = {path: submodule.training for path, submodule in module.named_modules()}
        self.trainable = {name: x.requires_grad for name, x in module.named_parameters()}
        derived = compute_derived_buffers(module)
        self.buffers = {k: _export_tensor(derived.get(id(x), x)) for k, x in module.named_buffers()}

    def get_parameters(self) -> dict[str, Any]:
        """Returns the module's current parameters. A tied parameter has only its first name."""
        return {
            name: to_abstract_array(x) if x.is_meta else jnp.asarray(to_numpy(x))
            for name, x in self._module.named_parameters()
        }

    def __call__(
        self,
        params: Arrays,
        /,
        *args: Any,
        rng: jax.Array | None = None,
        buffers: Arrays | None = None,
        **kwargs: Any,
    ) -> Any:
        """Runs the module's `forward` on `args` and `kwargs`.

        Args:
            params: Arrays by parameter name.
            rng: The key for random ops such as dropout.
            buffers: Arrays by buffer name. Defaults to `self.buffers`.

        Returns:
            The module's outputs, or `(outputs, updated_buffers)` if `buffers` is passed.

        Raises:
            ShardplanError: If names or shapes do not match the module, or an op is unsupported.
        """
        module = self._module
        weights, state = self._match_tensors(params, buffers)
        generators = _get_generator_states()
        with use_random_key(rng):
            tensors = {id(x): self._wrap_weight(k, params[k], x) for k, x in weights.items()}
            input_buffers = self.buffers if buffers is None else buffers
            tensors |= {id(x): _wrap_buffer(k, input_buffers[k], x) for k, x in state.items()}
            before = {name: tensors[id(x)].contents for name, x in state.items()}
            args, kwargs = from_jax((args, kwargs), _wrap_argument)
            with ModuleTrace(module, self._training).substitute_tensors(tensors):
                outputs = to_jax(module(*args, **kwargs), lambda x: jnp.asarray(get_array(x)))
                after = {name: get_array(module.get_buffer(name)) for name in state}
        if _get_generator_states() != generators:
            warnings.warn(
                f"{self.__name__} samples from NumPy's or Python's generator, as SpecAugment does; "
                "a compiled step reuses those samples, so pass them as arguments instead",
                stacklevel=2,
            )
        updated = [name for name in state if after[name] is not before[name].array]
        if buffers is not None:
            updates = {k: jax.lax.stop_gradient(after[k]).astype(buffers[k].dtype) for k in updated}
            return outputs, {**buffers, **updates}
        if updated:
            warnings.warn(
                f"{self.__name__} updates buffers such as {updated[0]}; to keep them, write "
                "`outputs, buffers = apply(params, ..., buffers=apply.buffers)`",
                stacklevel=2,
            )
        return outputs

    def write_back(self, params: Arrays, buffers: Arrays | None = None) -> None:
        """Copies trained values into the module.

        Args:
            params: Arrays by parameter name.
            buffers: Arrays by buffer name, if they are to be written too.

        Raises:
            ShardplanError: If a name or shape does not match, or an array is abstract or was
                donated. The module is then unchanged.
        """
        weights, state = self._match_tensors(params, buffers)
        arrays = {**params, **(self.buffers if buffers is None else buffers)}
        for name, array in arrays.items():
            if name in params and isinstance(array, jax.ShapeDtypeStruct):
                raise ShardplanError(f"params[{name!r}] is a ShapeDtypeStruct, which has no values")
            if isinstance(array, jax.Array) and array.is_deleted():
                raise ShardplanError(f"{name} was donated to a step; write back the step's result")
        for name, tensor in (weights | state).items():
            should_write = name in params or buffers is not None or tensor.is_meta
            if should_write and not isinstance(arrays[name], jax.ShapeDtypeStruct):
                _store_array(tensor, arrays[name])
        if buffers is not None:
            self.buffers = {name: _export_tensor(x) for name, x in state.items()}

    def _match_tensors(self, params: Arrays, buffers: Arrays | None) -> tuple[Any, Any]:
        """Returns the module's parameters and buffers, and validates both arguments."""
        weights, state = dict(self._module.named_parameters()), dict(self._module.named_buffers())
        _validate_arrays("params", params, weights)
        if buffers is not None:
            _validate_arrays("buffers", buffers, state)
        return weights, state

    def _wrap_weight(self, name: str, array: Any, like: torch.Tensor) -> TracedTensor:
        if isinstance(array, jax.ShapeDtypeStruct):
            raise ShardplanError(
                f"params[{name!r}] is a ShapeDtypeStruct, which only shardplan.plan and "
                "jax.eval_shape accept; to run the module, pass its weights"
            )
        array = array if self.trainable.get(name, True) else jax.lax.stop_gradient(array)
        tensor = from_array(array, is_data=True)
        if like.is_floating_point() and like.dtype.itemsize < tensor.dtype.itemsize:
            tensor = cast_lazily(tensor, like.dtype)
        tensor._is_param = True  # pyright: ignore
        return tensor


def _get_generator_states() -> tuple[Any, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _export_tensor(tensor: torch.Tensor) -> Any:
    return to_abstract_array(tensor) if tensor.is_meta else to_numpy(tensor)


def _wrap_buffer(name: str, array: Any, like: torch.Tensor) -> TracedTensor:
    array = create_meta_buffer(name, array) if isinstance(array, jax.ShapeDtypeStruct) else array
    return from_array(array, like.dtype if array.dtype == to_jax_dtype(like.dtype) else None)


def _wrap_argument(array: Any) -> TracedTensor:
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    return from_array(array if array.dtype == narrow else to_numpy(to_torch(array)))


def _store_array(tensor: torch.Tensor, array: Any) -> None:
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    values = to_torch(array).to(tensor.dtype)
    if not tensor.is_meta:
        tensor.detach().copy_(values)
        return
    if isinstance(tensor, torch.nn.Parameter):
        values = torch.nn.Parameter(values, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, values)  # Preserves identity, so tied weights remain tied.


def _validate_arrays(argument_name: str, arrays: Any, expected: Mapping[str, torch.Tensor]) -> None:
    if not isinstance(arrays, Mapping):
        raise ShardplanError(
            f"{argument_name} must be a dict from names to arrays, not {type(arrays).__name__}; "
            "call apply(params, *args, **kwargs)"
        )
    errors = [f"{name!r} is missing" for name in expected if name not in arrays]
    errors += [f"{name!r} is not in the module" for name in arrays if name not in expected]
    errors += [
        f"{name!r} has the shape {list(np.shape(arrays[name]))}, not {list(x.shape)}"
        for name, x in expected.items()
        if name in arrays and np.shape(arrays[name]) != tuple(x.shape)
    ]
    if errors:
        suffix = f", and {len(errors) - 3} more" if len(errors) > 3 else ""
        raise ShardplanError(f"in {argument_name}, {'; '.join(errors[:3])}{suffix}")
