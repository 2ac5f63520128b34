"""Image resizing. Each device fetches the rows or columns that it samples outside its shard."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ...._support.lazy import jnp
from ....device_kernels.halo_exchange import (
    Interval,
    Route,
    cache_route,
    find_route,
    list_shard_intervals,
)
from ....layouts import Array, TensorType
from ...attributes import require
from ...base import OpInfo, Shard
from ...dimwise import RoutedDimwiseOp
from ...registry import from_kernel, named
from ...windows import Ints, parse_pair


class Sampling(NamedTuple):
    """The resampling of one dimension from `input_size` to `output_size`."""

    input_size: int
    output_size: int
    align_corners: bool
    linear: bool

    def compute_taps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns, per output index, the two adjacent input indices and the second one's weight."""
        aligned = int(self.align_corners and self.output_size > 1)
        steps = self.output_size - aligned
        low, remainder = np.divmod(np.arange(self.output_size) * (self.input_size - aligned), steps)
        if not self.linear:
            low, remainder = low + aligned * (2 * remainder >= steps), 0 * remainder
        return low, np.minimum(low + (remainder > 0), self.input_size - 1), remainder / steps

    def resample_dim(self, x: Array, dim: int, low: Array, high: Array, weight: Array) -> Array:
        first = jnp.take(x, low, dim, mode="clip")
        if not self.linear:
            return first
        weight = jnp.expand_dims(weight, range(1, x.ndim - dim)).astype(x.dtype)
        return first + (jnp.take(x, high, dim, mode="clip") - first) * weight


@cache_route
def _find_sampling_route(sampling: Sampling, shard_count: int) -> Route | None:
    low, high, _ = (taps.reshape(shard_count, -1) for taps in sampling.compute_taps())
    required = list(
        map(Interval, low[:, 0].tolist(), (high[:, -1] + 1).tolist(), range(shard_count))
    )
    return find_route(list_shard_intervals([sampling.input_size], shard_count), required)


class Resample(RoutedDimwiseOp):
    def list_modified_dims(self) -> Collection[int]:
        return self.params["samplings"]

    def get_route(self, dim: int, shard_count: int) -> Route | None:
        return _find_sampling_route(self.params["samplings"][dim], shard_count)

    def kernel(self, shard: Shard, x: Array) -> Array:
        x = self.exchange_halos(shard, x)
        for dim, sampling in self.params["samplings"].items():
            low, high, weight = (
                shard.along(dim).take_local_slice(taps, 0) for taps in sampling.compute_taps()
            )
            x = sampling.resample_dim(x, dim, low - low[0], high - low[0], weight)
        return x


def _register_resize(name: str, linear: bool) -> None:
    @named(name)
    def build_op(x: TensorType, *, size: Ints, align_corners: bool = False) -> OpInfo:
        require(x.rank == 4 and x.size, f"expects images as [N, C, H, W], but the input is {x}")
        require(not linear or x.dtype.kind not in "biu", f"cannot interpolate {x}; cast to a float")
        result = x.shaped((*x.shape[:2], *parse_pair(size, "size")))
        samplings = {
            d: Sampling(x.shape[d], result.shape[d], align_corners, linear) for d in (2, 3)
        }
        return from_kernel(Resample, [x], [result], samplings=samplings)


_register_resize("ResizeBilinear", linear=True)
_register_resize("ResizeNearestNeighbor", linear=False)
