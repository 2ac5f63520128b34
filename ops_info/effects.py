"""Op-infos for effects that must run exactly once: host callbacks, and stateful random numbers."""

import traceback
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import numpy as np

from .._support.lazy import jax, jnp, lax
from ..cluster import Collective
from ..layouts import Array, DeviceMatrix, Exchange, Group, Layout, TensorType
from .base import OpInfo, Shard
from .registry import primitive
from .rule import Cut, Factor, Rule
from .strategy import Strategy

# Fits an exception's text and a few frames of its traceback. Longer messages are truncated.
_MESSAGE = TensorType((4096,), np.dtype("uint8"))
_FLAG = TensorType((), np.dtype("bool"))


@primitive("rng_uniform")
class OnFirstDevice(OpInfo):
    """Only the first device runs the op. The others return zeros, so the results are partial sums.

    Its one factor has no dimension, and represents the device group that contains the first device.
    """

    has_effects = True
    only_moves = True

    def declare(self) -> Rule:
        inputs, outputs = ([[None] * x.rank for x in side] for side in (self.inputs, self.outputs))
        return Rule(inputs, outputs, grid=[Factor(Cut.EXCHANGE)])

    def can_return_partial_sums(self, partial_inputs: Collection[int]) -> bool:
        return True

    def list_strategies(
        self, matrix: DeviceMatrix, partial_inputs: Collection[int] = (), any_order: bool = False
    ) -> tuple[Strategy, ...]:
        sums = tuple(Layout(((),) * y.rank, matrix.axes) for y in self.outputs)
        return (self.derive_strategy(matrix, [matrix.axes])._replace(outputs=sums),)

    def kernel(self, shard: Shard, *inputs: Array) -> Any:
        return _run_on_first_device(
            shard.get_group(*self.factors), lambda: self.apply(*inputs), self.outputs
        )


@primitive("debug_print")
class Print(OnFirstDevice):
    pass


@primitive("debug_callback", "io_callback", "pure_callback")
class Callback(OnFirstDevice):
    """If the host function raises an exception, every device does.

    If only the first device stopped, the others would block in the next collective. So it catches
    the exception, and a failure flag is all-reduced.
    """

    def exchanges(self, shard: Shard) -> list[Exchange]:
        return [Exchange(Collective.ALL_REDUCE, shard.get_group(*self.factors).axes, _FLAG.nbytes)]

    def kernel(self, shard: Shard, *inputs: Array) -> Any:
        devices = shard.get_group(*self.factors)
        if devices.size == 1:
            return self.apply(*inputs)
        # JAX can neither map nor differentiate a branch that holds an io_callback.
        run = jax.custom_batching.sequential_vmap(lambda xs: self._run_checked(devices, xs))
        return run(lax.stop_gradient(inputs))

    def _run_checked(self, devices: Group, inputs: Sequence[Array]) -> list[Array]:
        types = [*self.outputs, _MESSAGE]
        *results, message = _run_on_first_device(
            devices, lambda: self._call_host(self._catch_exception, types, *inputs), types
        )
        # The collective in the branch keeps any later one from starting on only some devices.
        raised = lax.cond(
            devices.all_reduce(message[0] > 0),
            lambda: self._call_host(_raise_callback_error, [_FLAG], devices.all_reduce(message))[0],
            lambda: False,
        )
        # The data dependency keeps users of the results from starting before the check finishes.
        return [jnp.where(raised, jnp.zeros_like(y), y) for y in results]

    def _call_host(
        self, fn: Callable[..., Any], types: Sequence[TensorType], *inputs: Array
    ) -> Any:
        shapes = [jax.ShapeDtypeStruct(*tensor) for tensor in types]
        if self.name == "pure_callback":
            return jax.pure_callback(fn, shapes, *inputs)
        from jax.experimental import io_callback  # This folder loads JAX only at first use.

        return io_callback(fn, shapes, *inputs)

    def _catch_exception(self, *inputs: Array) -> list[np.ndarray]:
        """Returns the host function's results and an empty message, or zeros and the exception."""
        message = np.zeros(*_MESSAGE)
        try:
            return [*self._validate_results(self.params["callback"](*inputs) or ()), message]
        except BaseException as error:
            lines = [
                *traceback.format_exception_only(error),
                *traceback.format_tb(error.__traceback__),
            ]
            text = "".join(lines).encode(errors="replace")[: message.size]
            message[: len(text)] = np.frombuffer(text, message.dtype)
            return [*(np.zeros(*tensor) for tensor in self.outputs), message]

    def _validate_results(self, results: Sequence[Any]) -> list[np.ndarray]:
        """Validates the result types. JAX's own check raises where it cannot be caught."""
        arrays = [np.asarray(y) for y in results]
        arrays = [y.astype(jax.dtypes.canonicalize_dtype(y.dtype), copy=False) for y in arrays]
        if (types := [TensorType(y.shape, y.dtype) for y in arrays]) != list(self.outputs):
            actual, expected = (", ".join(map(str, side)) for side in (types, self.outputs))
            raise TypeError(
                f"the callback returned ({actual}), but was declared to return ({expected})"
            )
        return arrays


def _run_on_first_device(
    devices: Group, run: Callable[[], Any], types: Sequence[TensorType]
) -> list[Array]:
    return lax.cond(
        devices.get_position() == 0,
        lambda: jax.tree.leaves(run()),
        lambda: [jnp.zeros(*tensor) for tensor in types],
    )


def _raise_callback_error(message: Array) -> NoReturn:
    text = np.asarray(message).tobytes().rstrip(b"\0").decode(errors="replace")
    raise RuntimeError(f"a callback failed: {text}")
