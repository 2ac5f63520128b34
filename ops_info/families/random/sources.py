"""Ops that compute a tensor from element indices. Each device computes only its shard."""

from collections.abc import Sequence
from typing import Any

from ...._support.lazy import jax, jnp, lax
from ....cost_model import Count
from ....device_kernels.threefry import FLOPS_PER_DRAW, generate_bits, hash_positions
from ....layouts import Array, Shape
from ...base import Fusion, OpInfo, Shard
from ...registry import primitive
from ...rule import Cut, Rule, factors
from ..math.elementwise import Elementwise

# One iteration of JAX's gamma rejection sampler derives eight keys and three samples.
_HASHES_PER_GAMMA = 11
# Its two loops carry a key and three floats, and a key and two floats.
_CARRY_WORDS_PER_GAMMA = 9


def _compute_global_indices(shard: Shard, dim: int, dtype: str) -> Array:
    """Returns the global, unpadded index along `dim` of each element of the output shard."""
    shape = shard.outputs[0].shape
    start = shard.get_group(shard.op.rule.outputs[0][dim]).get_position() * shape[dim]
    start -= shard.op.get_padded_shape(len(shard.op.inputs))[dim].start
    return lax.broadcasted_iota(dtype, shape, dim) + jnp.asarray(start).astype(dtype)


@primitive("iota")
class Iota(OpInfo):
    padded_cuts = (Cut.FREE,)
    fusion = Fusion.LOOP

    def declare(self) -> Rule:
        return Rule([], [factors(self.outputs[0].rank)])

    def kernel(self, shard: Shard) -> Array:
        dim, (local,) = self.params["dimension"], shard.outputs
        if (
            local.shape[dim] == self.outputs[0].shape[dim]
            and not self.get_padded_shape(0)[dim].start
        ):
            return lax.broadcasted_iota(local.dtype, local.shape, dim)
        return _compute_global_indices(shard, dim, "int32").astype(local.dtype)


@primitive("empty")
class Empty(Iota):
    def kernel(self, shard: Shard) -> Array:
        return self.apply(shape=shard.outputs[0].shape)


class KeyedRandomOp(OpInfo):
    """Each key in input 0 generates one block of the outputs, whose leading dims are the keys'.

    Threefry hashes each element's row-major index in its block, so shards are independent.
    """

    padded_cuts = (Cut.FREE,)
    fusion = Fusion.LOOP

    def declare(self) -> Rule:
        keys, partitionable = self.inputs[0], jax.config.values["jax_threefry_partitionable"]
        is_counter_based = str(keys.dtype) == "key<fry>" and partitionable
        is_counter_based = is_counter_based and self.params.get("num_streams", 1) == 1
        key_dims = factors(keys.rank, Cut.NEVER if has_coupled_keys(keys.dtype) else Cut.FREE)
        dims = key_dims + factors(
            self.outputs[0].rank - keys.rank, Cut.FREE if is_counter_based else Cut.NEVER
        )
        return Rule([key_dims] + [dims] * (len(self.inputs) - 1), [dims] * len(self.outputs))

    def kernel(self, shard: Shard, keys: Array, *others: Array) -> Array:
        block = tuple(extent.size for extent in self.get_padded_shape(-1)[keys.ndim :])
        local = shard.outputs[0].shape
        if local[keys.ndim :] == self.outputs[0].shape[keys.ndim :] == block:
            return self.apply(keys, *others)
        words = jax.random.key_data(keys)
        key = [lax.broadcast_in_dim(words[..., i], local, range(keys.ndim)) for i in range(2)]
        positions = [
            _compute_global_indices(shard, dim, "uint32") for dim in range(keys.ndim, len(local))
        ]
        return self.sample_at_indices(key, positions, block, *others)

    def sample_at_indices(
        self, key: list[Array], positions: list[Array], block: Shape, /, *others: Array
    ) -> Array:
        raise NotImplementedError

    def flops(self) -> float:
        return FLOPS_PER_DRAW * self.outputs[0].size


def has_coupled_keys(key_type: Any) -> bool:
    """Whether the output for one key depends on the array's other keys, as with XLA's generator."""
    return "rbg" in str(key_type)


@primitive("random_bits")
class RandomBits(KeyedRandomOp):
    def sample_at_indices(self, key: list[Array], positions: list[Array], block: Shape) -> Array:
        return generate_bits(key, positions, block, self.outputs[0].dtype)


@primitive("random_split")
class SplitKeys(KeyedRandomOp):
    def sample_at_indices(self, key: list[Array], positions: list[Array], block: Shape) -> Array:
        words = jnp.stack(hash_positions(key, positions, block), -1)
        return jax.random.wrap_key_data(words, impl="threefry2x32")


@primitive("random_gamma")
class Gamma(SplitKeys):
    """Splits off one key per element, and runs rejection sampling with it."""

    fusion = Fusion.ALONE

    def sample_at_indices(
        self, key: list[Array], positions: list[Array], block: Shape, alphas: Array
    ) -> Array:
        from ....jax_compat.gamma import sample_gamma_per_key

        keys = super().sample_at_indices(key, positions, block)
        return sample_gamma_per_key(keys, alphas, self.params["log_space"])

    def flops(self) -> float:
        return _HASHES_PER_GAMMA * super().flops()

    def scratch(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return _CARRY_WORDS_PER_GAMMA * outputs[0]


@primitive("random_fold_in")
class FoldIn(Elementwise):
    def declare(self) -> Rule:
        rule = super().declare()
        if has_coupled_keys(self.inputs[0].dtype):
            for factor in rule.grid:
                factor.cut = Cut.NEVER
        return rule

    def flops(self) -> float:
        return FLOPS_PER_DRAW * self.outputs[0].size
