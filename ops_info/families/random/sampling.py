"""Random ops. Under every layout they generate the same values as on one device."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...._support.lazy import jax, jnp
from ....cluster import Collective
from ....cost_model import Count
from ....device_kernels.indices import to_signed
from ....device_kernels.threefry import FLOPS_PER_DRAW
from ....layouts import Array, Exchange, Group, TensorType
from ...attributes import (
    BOOL,
    FLOAT,
    INDEX,
    require,
    to_float_type,
    to_index_type,
    validate_minimum,
    validate_shape,
)
from ...base import Fusion, OpInfo, Shard
from ...registry import from_kernel, named
from ...rule import Cut, Dim, Rule, factors
from ..math.elementwise import Elementwise
from .sources import RandomBits


def make_seeded_key(*seeds: int) -> Array:
    key = jax.random.key(0, impl="threefry2x32")
    for seed in seeds:
        key = jax.random.fold_in(key, operator.index(seed) % 2**32)
    return key


def sample_uniform_shard(shard: Shard, key: Array, output: int = 0) -> Array:
    """Returns the local shard of `jax.random.uniform`, with the shape and layout of `output`."""
    bits_type = TensorType(shard.op.outputs[output].shape, np.dtype(np.uint32))
    source = RandomBits(
        [TensorType((), key.dtype)], [bits_type], lambda k: jax.random.bits(k, *bits_type)
    )
    matrix, dims = shard.strategy.matrix, shard.strategy.outputs[output].dims
    bits_axes = [axes if f.cut is Cut.FREE else () for f, axes in zip(source.factors, dims)]
    (bits,) = Shard(source, source.derive_strategy(matrix, bits_axes)).run(key)
    for dim, axes in enumerate(dims):
        if axes != bits_axes[dim]:  # With jax_threefry_partitionable off, the bits are replicated.
            bits = Group(matrix, axes).take_local_slice(bits, dim)
    return (bits >> 9).astype(FLOAT) * 2.0**-23


class Uniform(OpInfo):
    fusion = Fusion.LOOP

    def declare(self) -> Rule:
        return Rule([], [factors(self.outputs[0].rank)])

    @property
    def strategy_dims(self) -> Sequence[Sequence[Dim]]:
        return self.rule.outputs

    def kernel(self, shard: Shard) -> Array:
        return sample_uniform_shard(shard, make_seeded_key(*self.params["seeds"]))

    def flops(self) -> float:
        return FLOPS_PER_DRAW * self.outputs[0].size


def _apply_dropout_mask(x: Array, mask: Array, keep_prob: Any) -> Array:
    return jnp.where(mask, x / keep_prob, 0).astype(to_float_type(TensorType((), x.dtype)).dtype)


class Dropout(Elementwise):
    padded_cuts = ()  # The random bits depend on the shape.

    def kernel(self, shard: Shard, x: Array) -> list[Array]:
        mask = (
            sample_uniform_shard(shard, make_seeded_key(*self.params["seeds"]))
            < self.params["keep_prob"]
        )
        return [_apply_dropout_mask(x, mask, self.params["keep_prob"]), mask]

    def flops(self) -> float:
        return FLOPS_PER_DRAW * self.outputs[0].size


class DropoutDoMask(Elementwise):
    def adapt_strategy(self, strategy: Any, devices: int) -> tuple[OpInfo, Any]:
        only_x = isinstance(strategy, Sequence) and len(strategy) == 1
        return self, [strategy[0], strategy[0], []] if only_x else strategy


class CandidateSampler(OpInfo):
    """All devices generate the same sample. Excluding the true classes needs an all-reduce."""

    def declare(self) -> Rule:
        dims = factors(2, Cut.EXCHANGE if self.params["avoids_true"] else Cut.FREE)
        return Rule([dims], [[None], dims, [None]])

    def kernel(self, shard: Shard, classes: Array) -> list[Array]:
        count, (size,) = self.params["range_max"], self.outputs[0].shape
        weights, choices = None, count
        if self.params["avoids_true"]:
            occurs = jnp.zeros(count, bool).at[to_signed(classes)]
            occurs = occurs.set(True, mode="drop", wrap_negative_indices=False)
            weights = (~shard.along(0, 1).all_reduce_extremum(occurs, largest=True)).astype(FLOAT)
            choices = weights.sum()
        key = make_seeded_key(*self.params["seeds"])
        sampled = jax.random.choice(key, count, (size,), not self.params["unique"], weights)
        expected = [jnp.full(y.shape, size / choices, y.dtype) for y in shard.outputs[1:]]
        return [sampled.astype(INDEX), *expected]

    def exchanges(self, shard: Shard) -> list[Exchange]:
        return [Exchange(Collective.ALL_REDUCE, shard.along(0, 1).axes, self.params["range_max"])]

    def scratch(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        ranks_all_classes = self.params["unique"] or self.params["avoids_true"]
        return 8 * self.params["range_max"] * ranks_all_classes


@named("UniformReal")
def _build_uniform_real(*, shape: Sequence[int], seed: int = 0, seed2: int = 0) -> OpInfo:
    """Uniform values in [0, 1). The strategy has one list, which shards the output."""
    validate_minimum(0, seed=seed, seed2=seed2)
    return from_kernel(Uniform, [], [TensorType(validate_shape(shape))], seeds=(seed, seed2))


@named("Dropout")
def _build_dropout(
    x: TensorType, *, keep_prob: float = 0.5, Seed0: int = 0, Seed1: int = 0
) -> OpInfo:
    """Returns y and the mask. The mask depends only on the seeds, the shape and `keep_prob`."""
    require(0 < keep_prob <= 1, f"keep_prob is {keep_prob}, but must be above 0 and at most 1")
    validate_minimum(0, Seed0=Seed0, Seed1=Seed1)
    outputs = [to_float_type(x), TensorType(x.shape, BOOL)]
    return from_kernel(Dropout, [x], outputs, keep_prob=keep_prob, seeds=(Seed0, Seed1))


@named("DropoutDoMask")
def _build_dropout_do_mask(x: TensorType, mask: TensorType, keep_prob: TensorType) -> OpInfo:
    """The mask has the shape of x, as in Dropout. A strategy may list only x."""
    require(
        mask.shape == x.shape and keep_prob.rank == 0,
        f"for {x}, expects a mask of that shape and a scalar, but got {mask} and {keep_prob}",
    )
    return DropoutDoMask([x, mask, keep_prob], [to_float_type(x)], _apply_dropout_mask)


@named("UniformCandidateSampler")
def _build_candidate_sampler(
    true_classes: TensorType,
    *,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    seed: int = 0,
    remove_accidental_hits: bool = False,
) -> OpInfo:
    """Returns the sample, and the expected counts of the true and of the sampled classes."""
    validate_minimum(1, num_sampled=num_sampled, range_max=range_max)
    validate_minimum(0, seed=seed)
    require(
        true_classes.shape[1:] == (num_true,),
        f"true_classes is {true_classes}, but num_true requires the shape [n, {num_true}]",
    )
    require(
        not unique or num_sampled <= range_max,
        f"cannot draw {num_sampled} unique classes from {range_max}; lower num_sampled",
    )
    sample = (num_sampled,)
    return from_kernel(
        CandidateSampler,
        [to_index_type(true_classes)],
        [TensorType(sample, INDEX), TensorType(true_classes.shape), TensorType(sample)],
        range_max=range_max,
        unique=unique,
        avoids_true=remove_accidental_hits,
        seeds=(seed,),
    )
