"""Softmax, cross-entropy and normalization. Along a sharded axis, only statistics are sent."""

import math
from collections.abc import Sequence
from typing import Any

from ...._support.lazy import jnp, lax
from ....cluster import Collective
from ....device_kernels.indices import to_signed
from ....layouts import Array, Exchange, TensorType
from ...attributes import (
    FLOAT,
    normalize_axes,
    normalize_axis,
    require,
    resize_dims,
    to_float_type,
    to_index_type,
    validate_choice,
)
from ...base import OpInfo, Shard
from ...registry import from_kernel, named
from ...rule import Cut, Factor, Rule, factors


class Normalization(OpInfo):
    """All-reduces `statistic_count` values per slice of input 0 along `params["axes"]`."""

    statistic_count = 2

    @property
    def axes(self) -> tuple[int, ...]:
        return self.params["axes"]

    @property
    def compute_dtype(self) -> Any:
        """At least float32, since sums of squares overflow half precision."""
        dtype = to_float_type(self.inputs[0]).dtype
        return dtype if dtype.itemsize >= 4 else FLOAT

    def make_input_factors(self) -> list[Factor]:
        return factors(self.inputs[0].rank, Cut.EXCHANGE, only=self.axes)

    def declare(self) -> Rule:
        dims = self.make_input_factors()
        return Rule([dims], [dims])

    def normalize_shard(self, shard: Shard, x: Array, /, *others: Array) -> Sequence[Array]:
        raise NotImplementedError

    def kernel(self, shard: Shard, x: Array, *others: Array) -> list[Array]:
        results = self.normalize_shard(shard, x.astype(self.compute_dtype), *others)
        return [
            y.astype(output.dtype).reshape(output.shape)
            for y, output in zip(results, shard.outputs)
        ]

    def compute_sum(self, shard: Shard, x: Array) -> Array:
        return shard.along(*self.axes).all_reduce(x.sum(self.axes, keepdims=True))

    def compute_moments(self, shard: Shard, x: Array) -> tuple[Array, Array]:
        """Returns the mean and the variance."""
        mean = self.compute_sum(shard, x) / self.reduced_size
        return mean, self.compute_sum(shard, jnp.square(x - mean)) / self.reduced_size

    @property
    def reduced_size(self) -> float:
        return float(math.prod(self.inputs[0].shape[axis] for axis in self.axes))

    def exchanges(self, shard: Shard) -> list[Exchange]:
        nbytes = resize_dims(shard.inputs[0], self.axes, 1).size * self.compute_dtype.itemsize
        group = shard.along(*self.axes)
        return [Exchange(Collective.ALL_REDUCE, group.axes, nbytes)] * self.statistic_count

    def flops(self) -> float:
        return 5 * self.inputs[0].size


class Softmax(Normalization):
    def subtract_max(self, shard: Shard, x: Array) -> Array:
        largest = lax.stop_gradient(x).max(self.axes, keepdims=True, initial=-math.inf)
        return x - shard.along(*self.axes).all_reduce_extremum(largest, largest=True)

    def compute_log_softmax(self, shard: Shard, x: Array) -> Array:
        x = self.subtract_max(shard, x)
        return x - jnp.log(self.compute_sum(shard, jnp.exp(x)))

    def normalize_shard(self, shard: Shard, x: Array, /, *others: Array) -> Sequence[Array]:
        weights = jnp.exp(self.subtract_max(shard, x))
        return [weights / self.compute_sum(shard, weights)]


class LogSoftmax(Softmax):
    def normalize_shard(self, shard: Shard, x: Array, /, *others: Array) -> Sequence[Array]:
        return [self.compute_log_softmax(shard, x)]


class CrossEntropy(Softmax):
    """Returns the per-row loss and its gradient."""

    statistic_count = 3
    loss_output = 1

    def declare(self) -> Rule:
        dims = self.make_input_factors()
        return Rule([dims, dims], [dims[:-1], dims])

    def normalize_shard(self, shard: Shard, x: Array, /, *others: Array) -> Sequence[Array]:
        log_probs, labels = self.compute_log_softmax(shard, x), others[0].astype(x.dtype)
        masked_out = jnp.isneginf(log_probs) & (labels == 0)  # Contributes 0 instead of NaN.
        return [
            -self.compute_sum(shard, labels * jnp.where(masked_out, 0, log_probs)),
            jnp.exp(log_probs) - labels,
        ]


class SparseCrossEntropy(Softmax):
    """Returns either the mean loss, as a partial sum over devices, or its gradient."""

    @property
    def returns_gradient(self) -> bool:
        return self.outputs[0].rank > 0

    @property
    def statistic_count(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return 2 if self.returns_gradient else 3

    def declare(self) -> Rule:
        rows, classes = Factor(Cut.FREE if self.returns_gradient else Cut.SUM), Factor(Cut.EXCHANGE)
        return Rule([[rows, classes], [rows]], [[rows, classes] if self.returns_gradient else []])

    def normalize_shard(self, shard: Shard, x: Array, /, *others: Array) -> Sequence[Array]:
        log_probs, rows = self.compute_log_softmax(shard, x), self.inputs[0].shape[0]
        is_label = to_signed(others[0])[:, None] == shard.offset(1) + jnp.arange(x.shape[1])
        if self.returns_gradient:
            return [(jnp.exp(log_probs) - is_label) / rows]
        return [-self.compute_sum(shard, jnp.where(is_label, log_probs, 0)).sum() / rows]


class L2Normalize(Normalization):
    statistic_count = 1

    def normalize_shard(self, shard: Shard, x: Array, /, *others: Array) -> Sequence[Array]:
        return [x * lax.rsqrt(jnp.maximum(self.compute_sum(shard, x * x), self.params["epsilon"]))]


class Standardization(Normalization):
    """Inputs 1 and 2 scale and shift the result along `params["parameter_axes"]`."""

    def declare(self) -> Rule:
        dims = self.make_input_factors()
        parameter = [dims[axis] for axis in self.params["parameter_axes"]]
        statistic = [None if i in self.axes else dim for i, dim in enumerate(dims)]
        outputs = [dims, statistic, statistic][: len(self.outputs)]
        return Rule([dims, parameter, parameter], outputs)

    def expand_parameter(self, parameter: Array) -> Array:
        others = set(range(self.inputs[0].rank)) - set(self.params["parameter_axes"])
        return jnp.expand_dims(parameter, tuple(others))

    def standardize_input(
        self, x: Array, mean: Array, variance: Array, *parameters: Array
    ) -> Array:
        scale, shift = map(self.expand_parameter, parameters)
        return (x - mean) * lax.rsqrt(variance + self.params["epsilon"]) * scale + shift

    def normalize_shard(self, shard: Shard, x: Array, /, *others: Array) -> Sequence[Array]:
        moments = self.compute_moments(shard, x)
        return [self.standardize_input(x, *moments, *others), *moments]


class BatchNorm(Standardization):
    """In inference mode `axes` is empty, and the moving statistics are used."""

    def declare(self) -> Rule:
        dims = self.make_input_factors()
        vectors = [[dims[axis] for axis in self.params["parameter_axes"]]] * 4
        return Rule([dims, *vectors], [dims, *vectors])

    def normalize_shard(self, shard: Shard, x: Array, /, *others: Array) -> Sequence[Array]:
        moving = [self.expand_parameter(vector).astype(x.dtype) for vector in others[2:]]
        mean, variance = self.compute_moments(shard, x) if self.axes else moving
        if self.axes:
            unbiased = variance * self.reduced_size / max(self.reduced_size - 1, 1)
            pairs = zip(moving, (mean, unbiased))
            moving = [old + self.params["momentum"] * (new - old) for old, new in pairs]
        return [self.standardize_input(x, mean, variance, *others[:2]), mean, variance, *moving]


@named("Softmax")
def _build_softmax(x: TensorType, *, axis: int | Sequence[int] = -1) -> OpInfo:
    return from_kernel(Softmax, [x], [to_float_type(x)], axes=normalize_axes(axis, x.rank))


@named("LogSoftmax")
def _build_log_softmax(x: TensorType, *, axis: int | Sequence[int] = -1) -> OpInfo:
    return from_kernel(LogSoftmax, [x], [to_float_type(x)], axes=normalize_axes(axis, x.rank))


@named("SoftmaxCrossEntropyWithLogits")
def _build_cross_entropy(logits: TensorType, labels: TensorType) -> OpInfo:
    """Returns the per-row loss and `softmax(logits) - labels`."""
    require(logits.shape == labels.shape, f"the logits are {logits}, but the labels {labels}")
    axes, result = (normalize_axis(-1, logits.rank),), to_float_type(logits)
    outputs = [resize_dims(result, axes, None), result]
    return from_kernel(CrossEntropy, [logits, labels], outputs, axes=axes)


@named("SparseSoftmaxCrossEntropyWithLogits")
def _build_sparse_cross_entropy(
    logits: TensorType, labels: TensorType, *, is_grad: bool = False
) -> OpInfo:
    """Returns the mean loss over all rows, or its gradient if `is_grad`."""
    require(
        logits.rank == 2 and labels.shape == logits.shape[:1],
        f"expects logits [n, classes] and labels [n], but got {logits} and {labels}",
    )
    result = to_float_type(logits if is_grad else logits.shaped(()))
    return from_kernel(SparseCrossEntropy, [logits, to_index_type(labels)], [result], axes=(1,))


@named("L2Normalize")
def _build_l2_normalize(
    x: TensorType, *, axis: int | Sequence[int] = 0, epsilon: float = 1e-4
) -> OpInfo:
    axes = normalize_axes(axis, x.rank)
    return from_kernel(L2Normalize, [x], [to_float_type(x)], axes=axes, epsilon=float(epsilon))


def _build_standardization(
    info: type[Standardization],
    inputs: Sequence[TensorType],
    outputs: Sequence[TensorType],
    parameter_axes: Sequence[int],
    epsilon: float,
    **params: Any,
) -> OpInfo:
    x, *parameters = inputs
    shape = [x.shape[axis] for axis in parameter_axes]
    for i, parameter in enumerate(parameters, 1):
        require(
            list(parameter.shape) == shape,
            f"input {i} is {parameter}, but must have the shape {shape} "
            f"of dimensions {list(parameter_axes)} of {x}",
        )
    params.update(parameter_axes=tuple(parameter_axes), epsilon=float(epsilon))
    return from_kernel(info, inputs, [to_float_type(y) for y in outputs], **params)


@named("LayerNorm")
def _build_layer_norm(
    x: TensorType,
    gamma: TensorType,
    beta: TensorType,
    *,
    begin_norm_axis: int = 1,
    begin_params_axis: int = 1,
    epsilon: float = 1e-7,
) -> OpInfo:
    """Returns y, the mean and the variance."""
    axes = tuple(range(normalize_axis(begin_norm_axis, x.rank, "begin_norm_axis"), x.rank))
    parameter_axes = range(normalize_axis(begin_params_axis, x.rank, "begin_params_axis"), x.rank)
    outputs = [x, resize_dims(x, axes, 1), resize_dims(x, axes, 1)]
    return _build_standardization(
        Standardization, [x, gamma, beta], outputs, parameter_axes, epsilon, axes=axes
    )


@named("InstanceNorm")
def _build_instance_norm(
    x: TensorType, gamma: TensorType, beta: TensorType, *, epsilon: float = 1e-5
) -> OpInfo:
    """Normalizes each channel of each sample over dimensions 2 and above."""
    require(x.rank >= 3, f"expects [n, channels, ...] with 3 dimensions or more, but got {x}")
    axes = tuple(range(2, x.rank))
    return _build_standardization(Standardization, [x, gamma, beta], [x], [1], epsilon, axes=axes)


@named("BatchNorm")
def _build_batch_norm(
    x: TensorType,
    scale: TensorType,
    bias: TensorType,
    mean: TensorType,
    variance: TensorType,
    *,
    is_training: bool = False,
    epsilon: float = 1e-5,
    momentum: float = 0.1,
    data_format: str = "NCHW",
) -> OpInfo:
    """Returns y, the mean and variance used, and the updated moving mean and variance."""
    require(x.rank >= 2, f"expects batch and channel dimensions, but the input is {x}")
    channel = (
        1 if validate_choice(data_format, ("NCHW", "NHWC"), "data_format") == "NCHW" else x.rank - 1
    )
    axes = tuple(dim for dim in range(x.rank) if dim != channel and is_training)
    inputs, outputs = [x, scale, bias, mean, variance], [x, mean, variance, mean, variance]
    return _build_standardization(
        BatchNorm, inputs, outputs, [channel], epsilon, axes=axes, momentum=float(momentum)
    )


@named("SyncBatchNorm")
def _build_sync_batch_norm(
    x: TensorType,
    scale: TensorType,
    bias: TensorType,
    mean: TensorType,
    variance: TensorType,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.1,
) -> OpInfo:
    """BatchNorm in training mode, with statistics over the global batch."""
    inputs = x, scale, bias, mean, variance
    return _build_batch_norm(*inputs, is_training=True, epsilon=epsilon, momentum=momentum)
