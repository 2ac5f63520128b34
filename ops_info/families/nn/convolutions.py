"""Convolutions: the JAX primitive, and the named ops on NCHW images."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from ...._support.lazy import jnp, lax
from ....cost_model import Count, MatmulShape
from ....device_kernels.halo_exchange import Route
from ....layouts import Array, TensorType
from ...attributes import require, resize_dims
from ...base import OpInfo, Shard
from ...notation import get_shard_count
from ...padded_shapes import PaddedShape
from ...registry import named, primitive
from ...rule import Cut, Dim, Factor, Rule
from ...windows import Ints, Window, WindowedOp, infer_window_geometry, parse_pair

_NCHW = (0, 1, 2, 3)


@primitive("conv_general_dilated")
class Convolution(WindowedOp):
    takes_any_float = True
    is_matmul = True

    @cached_property
    def windows(self) -> dict[int, Window]:
        specs = [spec[2:] for spec in self.params["dimension_numbers"]]
        image, weights, result = (
            [tensor.shape[dim] for dim in spec]
            for tensor, spec in zip((*self.inputs, *self.outputs), specs)
        )
        keys = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
        fields = zip(image, result, weights, *(self.params[key] for key in keys))
        return dict(zip(specs[0], map(Window._make, fields)))

    def declare(self) -> Rule:
        feature_groups, batch_groups = self._get_group_counts()
        batch, contracted, features = Factor(), Factor(Cut.SUM), Factor()
        image: list[Dim] = [batch, contracted]
        weights: list[Dim] = [features, contracted]
        result: list[Dim] = [batch, features]
        # Grouped features can be sharded only at group boundaries.
        if feature_groups > 1:
            features.size = feature_groups
            image, weights = [batch, features], [features, None]
        elif batch_groups > 1:
            features.size = batch_groups
            image, result = [features, contracted], [None, features]
        for window in self.windows.values():
            factor = Factor(Cut.SUM, halo=True) if window.is_large else Factor(Cut.EXCHANGE)
            image.append(factor)
            weights.append(factor if window.is_large else None)
            result.append(None if window.is_large else factor)
        operands = [
            [dims[spec.index(dim)] for dim in range(len(spec))]
            for dims, spec in zip((image, weights, result), self.params["dimension_numbers"])
        ]
        return Rule(operands[:2], operands[2:])

    def neutral(self) -> Any:
        return 0

    def can_pad(self, factor: Factor) -> bool:
        """Zeros that pad a longer window would multiply valid elements, and 0 * inf is NaN."""
        window = (
            self.windows.get(self.rule.inputs[0].index(factor))
            if factor in self.rule.inputs[0]
            else None
        )
        return super().can_pad(factor) and not (window and window.length > window.output_size)

    def get_padded_params(self, frames: Sequence[PaddedShape]) -> dict[str, Any]:
        sides = zip(self.windows.items(), self.params["dimension_numbers"][2][2:])
        return {
            "padding": tuple(w.compute_padding(frames[0][i], frames[2][j]) for (i, w), j in sides)
        }

    def _get_group_counts(self) -> tuple[int, int]:
        return self.params["feature_group_count"], self.params["batch_group_count"]

    def list_routed_dims(self) -> Collection[int]:
        return self.windows

    def get_route(self, dim: int, shard_count: int) -> Route | None:
        return self.windows[dim].get_halo_route(
            shard_count, shards_window=self.windows[dim].is_large
        )

    def kernel(self, shard: Shard, image: Array, weights: Array) -> Array:
        shard_count = shard.get_group(
            self.rule.outputs[0][self.params["dimension_numbers"][2][1]]
        ).size
        features, batches = (max(count // shard_count, 1) for count in self._get_group_counts())
        return self.apply(
            self.exchange_halos(shard, image),
            weights,
            padding=self.get_local_padding(shard),
            feature_group_count=features,
            batch_group_count=batches,
        )

    def flops(self) -> float:
        features = self.outputs[0].shape[self.params["dimension_numbers"][2][1]]
        return 2 * self.outputs[0].size * self.inputs[1].size / max(features, 1)

    def get_matmul_shape(self, sizes: Sequence[Count], flops: Count) -> MatmulShape | None:
        """One row per output position and one column per feature. None if grouped."""
        if self._get_group_counts() != (1, 1):
            return None
        rows, depth = flops / 2 / sizes[1], flops / 2 / sizes[2]
        return MatmulShape(1, rows, sizes[2] / rows, depth)

    def scratch(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return inputs[0]  # A copy of the image: padded, with its halo, or in the library's layout.


class Conv2D(Convolution):
    def adapt_strategy(self, strategy: Any, devices: int) -> tuple[OpInfo, Any]:
        """Accepts a user strategy that shards grouped output channels but not input channels."""
        groups, shard_count = self.params["feature_group_count"], get_shard_count(strategy, 1, 0)
        nested = (
            min(groups, shard_count) > 1
            and max(groups, shard_count) % min(groups, shard_count) == 0
        )
        if nested and get_shard_count(strategy, 0, 1) == 1:
            op = OutputShardedConvolution(
                self.inputs, self.outputs, self.apply, self.params, self.name
            )
            return op, strategy
        return self, strategy


class OutputShardedConvolution(Convolution):
    """Input channels are replicated, and each device slices out those of its local groups."""

    def declare(self) -> Rule:
        rule = super().declare()
        (batch, _, *space), weights = rule.inputs
        outputs = Factor()
        inputs = [[batch, None, *space], [outputs, *weights[1:]]]
        return Rule(inputs, [[batch, outputs, *rule.outputs[0][2:]]])

    def _count_local_channels(self, shard: Shard) -> int:
        groups = self.params["feature_group_count"]
        return max(groups // shard.along(0, of=1).size, 1) * self.inputs[1].shape[1]

    def list_sent_types(self, shard: Shard) -> Sequence[TensorType]:
        return [resize_dims(shard.inputs[0], [1], self._count_local_channels(shard))]

    def kernel(self, shard: Shard, image: Array, weights: Array) -> Array:
        per_group = self.inputs[1].shape[0] // self.params["feature_group_count"]
        start = shard.offset(0, of=1) // per_group * weights.shape[1]
        local_image = lax.dynamic_slice_in_dim(image, start, self._count_local_channels(shard), 1)
        return super().kernel(shard, local_image, weights)


class TransposedConvolution(Convolution):
    """Accepts the weights `[o, i, kh, kw]` of the forward convolution that it transposes."""

    def declare(self) -> Rule:
        rule = super().declare()
        if self._get_group_counts()[0] == 1:
            return rule
        image, (_, groups, *window) = rule.inputs
        return rule._replace(inputs=[image, [groups, None, *window]])


def _infer_convolution(
    x: TensorType,
    w: TensorType,
    out_channel: int | None,
    kernel_size: Ints | None,
    pad_mode: str,
    pad: Ints,
    stride: Ints,
    dilation: Ints,
    group: int,
) -> tuple[TensorType, dict[str, Any]]:
    """Returns the output type of a convolution, and its `lax.conv_general_dilated` parameters."""
    require(w.rank == 4, f"expects weights as [O, I, KH, KW], but they are {w}")
    strides, dilations = parse_pair(stride, "stride"), parse_pair(dilation, "dilation")
    spans = [(length - 1) * rate + 1 for length, rate in zip(w.shape[2:], dilations)]
    padding, counts = infer_window_geometry(x, spans, strides, pad_mode, pad)
    require(out_channel in (None, w.shape[0]), f"out_channel is {out_channel}, but weights are {w}")
    require(
        kernel_size is None or parse_pair(kernel_size, "kernel_size") == w.shape[2:],
        f"kernel_size is {kernel_size}, but the weights are {w}",
    )
    require(
        group >= 1 and x.shape[1] == group * w.shape[1] and w.shape[0] % group == 0,
        f"with group {group}, the weights {w} do not fit the image {x}: it needs group x "
        f"{w.shape[1]} channels, and group must divide {w.shape[0]}",
    )
    params = {
        "window_strides": strides,
        "padding": padding,
        "lhs_dilation": (1, 1),
        "rhs_dilation": dilations,
        "dimension_numbers": (_NCHW, _NCHW, _NCHW),
        "feature_group_count": group,
        "batch_group_count": 1,
    }
    return x.shaped((x.shape[0], w.shape[0], *counts)), params


def _apply_convolution(x: Array, w: Array, **params: Any) -> Array:
    return lax.conv_general_dilated(x, w.astype(x.dtype), **{**params, "dimension_numbers": None})


@named("Conv2D")
def _build_conv2d(
    x: TensorType,
    w: TensorType,
    *,
    out_channel: int | None = None,
    kernel_size: Ints | None = None,
    pad_mode: str = "valid",
    pad: Ints = 0,
    stride: Ints = 1,
    dilation: Ints = 1,
    group: int = 1,
) -> OpInfo:
    y, params = _infer_convolution(
        x, w, out_channel, kernel_size, pad_mode, pad, stride, dilation, group
    )
    return Conv2D(
        [x, w],
        [y],
        lambda x, w, **overrides: _apply_convolution(x, w, **params | overrides),
        params,
    )


@named("Conv2DBackpropInput", "Conv2DTranspose")
def _build_conv2d_transpose(
    dy: TensorType,
    w: TensorType,
    *,
    output_shape: Sequence[int],
    out_channel: int | None = None,
    kernel_size: Ints | None = None,
    pad_mode: str = "valid",
    pad: Ints = 0,
    stride: Ints = 1,
    dilation: Ints = 1,
    group: int = 1,
) -> OpInfo:
    x = dy.shaped(output_shape)
    y, params = _infer_convolution(
        x, w, out_channel, kernel_size, pad_mode, pad, stride, dilation, group
    )
    require(y == dy, f"convolving output_shape {list(x.shape)} gives {y}, but input 0 is {dy}")
    strides, padding = params["window_strides"], []
    for i, (low, _) in enumerate(params["padding"]):
        dilated_extent = (w.shape[i + 2] - 1) * params["rhs_dilation"][i]
        padding.append(
            (dilated_extent - low, x.shape[i + 2] - 1 - (y.shape[i + 2] - 1) * strides[i] + low)
        )
    params |= {
        "window_strides": (1, 1),
        "padding": padding,
        "lhs_dilation": strides,
        "dimension_numbers": (_NCHW, (1, 0, 2, 3), _NCHW),
    }

    def apply_op(dy: Array, w: Array, **overrides: Any) -> Array:
        groups = (params | overrides)["feature_group_count"]
        swapped = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
        flipped = jnp.flip(swapped.reshape(-1, *swapped.shape[2:]), (2, 3))
        return _apply_convolution(dy, flipped, **params | overrides)

    return TransposedConvolution([dy, w], [x], apply_op, params)
