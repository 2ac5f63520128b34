"""Sliding-window ops. A device with a shard of an image receives the halo that its windows read."""

from collections.abc import Sequence
from functools import cached_property
from math import gcd
from typing import NamedTuple

from ..device_kernels.halo_exchange import Route, find_halo_route
from ..layouts import TensorType
from .attributes import require
from .base import Shard
from .padded_shapes import Extent
from .routed import RoutedOp
from .rule import Cut

Ints = int | Sequence[int]
Padding = list[tuple[int, int]]


class Window(NamedTuple):
    """A window of `length` at `output_size` positions along an input dimension of `size`."""

    size: int
    output_size: int
    length: int
    stride: int
    padding: tuple[int, int]
    input_dilation: int
    dilation: int

    def get_halo_route(self, shard_count: int, shards_window: bool = False) -> Route | None:
        """The halo exchange if the input is sharded together with the output, or the window."""
        count = self.output_size if shards_window else self.output_size // shard_count
        length = self.length // shard_count if shards_window else self.length
        step = length * self.dilation if shards_window else count * self.stride
        extent = (count - 1) * self.stride + (length - 1) * self.dilation + 1
        return find_halo_route(
            self.size, shard_count, -self.padding[0], step, extent, self.input_dilation
        )

    def compute_padding(self, input_extent: Extent, output_extent: Extent) -> tuple[int, int]:
        """The window padding that maps the padded input extent to the padded output extent."""
        low = (
            self.padding[0]
            + output_extent.start * self.stride
            - input_extent.start * self.input_dilation
        )
        last_index = (output_extent.padded_size - 1) * self.stride + (
            self.length - 1
        ) * self.dilation
        return low, last_index - low - (input_extent.padded_size - 1) * self.input_dilation

    @property
    def is_large(self) -> bool:
        """Whether the window is image-sized, as in the gradient of a convolution's weights."""
        return self.length > self.output_size and gcd(self.size, self.length) > gcd(
            self.size, self.output_size
        )


class WindowedOp(RoutedOp):
    padded_cuts = (Cut.FREE,)

    @cached_property
    def windows(self) -> dict[int, Window]:
        """The window of each input dimension, in the order of `params["padding"]`."""
        raise NotImplementedError

    def get_local_padding(self, shard: Shard) -> tuple[tuple[int, int], ...]:
        routes = self.get_routes(shard)
        return tuple(routes.get(dim, window).padding for dim, window in self.windows.items())


def parse_pair(value: Ints, attribute: str) -> tuple[int, int]:
    """Parses (height, width). Of four entries, the first two are for batch and channels."""
    values = [value] * 2 if isinstance(value, int) else list(value)
    require(
        len(values) >= 2 and values[:-2] in ([], [1, 1]) and min(values) >= 1,
        f"{attribute} is {value}; give one or two positive integers",
    )
    return values[-2], values[-1]


def infer_window_geometry(
    x: TensorType, spans: Sequence[int], strides: Sequence[int], pad_mode: str, pad: Ints = 0
) -> tuple[Padding, list[int]]:
    """The padding and the output size for the height and the width of an NCHW image."""
    require(x.rank == 4, f"expects images as [N, C, H, W], but the input is {x}")
    mode, widths = str(pad_mode).lower(), [pad] * 4 if isinstance(pad, int) else list(pad)
    require(mode in ("valid", "same", "pad"), f"pad_mode {pad_mode!r} is not valid, same or pad")
    require(len(widths) == 4 and min(widths) >= 0, f"pad is {pad}; give 1 or 4 non-negative widths")
    require(mode == "pad" or not any(widths), f"pad is {pad}, which needs pad_mode 'pad'")
    padding, counts = [], []
    for i, (size, span, stride) in enumerate(zip(x.shape[2:], spans, strides)):
        low, high = widths[2 * i : 2 * i + 2]
        if mode == "same":
            total = max((size - 1) // stride * stride + span - size, 0)
            low, high = total // 2, total - total // 2
        require(
            span <= low + size + high, f"a window of {span} does not fit dimension {i + 2} of {x}"
        )
        padding.append((low, high))
        counts.append((low + size + high - span) // stride + 1)
    return padding, counts
