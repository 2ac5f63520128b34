"""Fourier transforms, one axis at a time."""

import math
from collections.abc import Sequence

from ...._support.lazy import jnp, lax
from ....cluster import Collective
from ....cost_model import Count
from ....layouts import Array, Exchange, TensorType
from ...attributes import resize_dims
from ...base import OpInfo, Shard
from ...registry import primitive
from ...rule import Cut, Dim, Factor, Rule, factors


@primitive("fft")
class Fourier(OpInfo):
    """The sharding of each transformed axis moves to the next one, which is already transformed.

    The last axis of a real transform has an odd length in the spectrum, so it is sharded only
    temporarily, with padding. A 2-D real transform needs this, since it has no other axis.
    """

    padded_cuts = (Cut.FREE,)

    @property
    def _is_real(self) -> bool:
        return self.params["fft_type"].name in ("RFFT", "IRFFT")

    @property
    def _complex_axes(self) -> range:
        rank = self.inputs[0].rank
        return range(rank - len(self.params["fft_lengths"]), rank - self._is_real)

    def declare(self) -> Rule:
        batch = factors(self._complex_axes.start)
        cut = Cut.EXCHANGE if len(self.params["fft_lengths"]) > 1 else Cut.NEVER
        input_dims = factors(len(self._complex_axes), cut)
        last: list[Dim] = [None] if self._is_real else []
        output_dims: list[Factor] = input_dims[-1:] + input_dims[:-1]
        return Rule([[*batch, *input_dims, *last]], [[*batch, *output_dims, *last]], linear=[[0]])

    def kernel(self, shard: Shard, x: Array) -> Array:
        if not shard.communicates:
            return self.apply(x)
        kind, axes = self.params["fft_type"].name, list(self._complex_axes)
        transform = jnp.fft.ifft if kind.startswith("I") else jnp.fft.fft
        real_length = self.params["fft_lengths"][-1:]
        if kind == "RFFT":
            x = lax.fft(x, kind, real_length)
        if len(axes) == 1:
            group, last, length = shard.along(*axes), x.ndim - 1, x.shape[-1]
            x = jnp.pad(x, [(0, 0)] * last + [(0, -length % group.size)])
            x = transform(group.all_to_all(x, last, axes[0]), axis=axes[0])
            x = group.all_to_all(x, axes[0], last)[..., :length]
        else:
            unsharded = next(i for i, axis in enumerate(axes) if not shard.along(axis).axes)
            for i in range(unsharded, unsharded - len(axes), -1):
                x = shard.along(axes[i]).all_to_all(x, axes[(i + 1) % len(axes)], axes[i])
                x = transform(x, axis=axes[i])
        return lax.fft(x, kind, real_length) if kind == "IRFFT" else x

    def exchanges(self, shard: Shard) -> list[Exchange]:
        groups = [shard.along(axis) for axis in self._complex_axes]
        spectrum: TensorType = next(
            x for x in (*shard.inputs, *shard.outputs) if x.dtype.kind == "c"
        )
        if len(groups) == 1:
            length = spectrum.shape[-1]
            spectrum = resize_dims(spectrum, [spectrum.rank - 1], length + -length % groups[0].size)
            groups *= 2
        return [Exchange(Collective.ALL_TO_ALL, group.axes, spectrum.nbytes) for group in groups]

    def check_support(self, shard: Shard) -> str | None:
        axes = self._complex_axes
        if len(axes) > 1 and all(shard.along(axis).axes for axis in axes):
            return f"one of the dimensions {list(axes)} must be unsharded to be transformed first"
        return None

    def flops(self) -> float:
        size = min(self.inputs[0].size, self.outputs[0].size)
        return 5 * size * math.log2(max(math.prod(self.params["fft_lengths"]), 2))

    def scratch(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return outputs[0]
