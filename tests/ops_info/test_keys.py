"""Arrays of PRNG keys shard like any array, and samples are bit-identical to one device's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import check_parallelized, check_primitive, sample_normal
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

KEY = jax.random.key(5)
KEYS = jax.random.split(KEY, (8, 4))
ALPHAS = np.exp(sample_normal(8, 4))

CASES = {
    "split": (lambda key: jax.random.split(key, (4, 8)), KEY),
    "split of each": (jax.vmap(lambda key: jax.random.split(key, 4)), KEYS[:, 0]),
    "fold in": (jax.vmap(jax.random.fold_in, (None, 0)), KEY, np.arange(8, dtype="uint32")),
    "seed": (jax.vmap(jax.random.key), np.arange(8)),
    "unwrap": (jax.random.key_data, KEYS),
    "wrap": (jax.random.wrap_key_data, jax.random.key_data(KEYS)),
    "roll": (lambda keys: jnp.roll(keys, 3, 0), KEYS),
    "gamma": (jax.random.gamma, KEY, ALPHAS),
    "gamma of each": (jax.vmap(jax.random.loggamma), KEYS[:, 0], ALPHAS),
}


@pytest.mark.parametrize("name", CASES)
def test_op_on_keys_gives_the_same_bits(name):
    check_primitive(*CASES[name], count=1 if "gamma" in name else 2, tolerance=0)


def test_keys_are_split_in_arguments_carries_and_transfers():
    def scan_keys(keys):
        def run_step(keys, _):
            pairs = jax.vmap(jax.vmap(jax.random.split))(keys)
            return pairs[..., 0], jax.vmap(jax.vmap(jax.random.bits))(pairs[..., 1])

        return lax.scan(run_step, keys, length=3)

    mesh = Mesh(np.array(jax.devices()[:4]), ("d",))
    rows, columns = (NamedSharding(mesh, PartitionSpec(*s)) for s in (["d"], [None, "d"]))
    pins = {"in_shardings": rows, "out_shardings": (columns, None)}
    plan = check_parallelized(scan_keys, KEYS, sizes=(4,), max_fraction=0.26, **pins)
    assert [c.kind for c in plan.collectives] == ["all-to-all"]


def test_samplers_built_on_gamma_are_split():
    check_parallelized(lambda key, a: jax.random.dirichlet(key, a), KEY, ALPHAS, max_fraction=0.2)


@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg"])
def test_generators_that_mix_their_keys_still_give_the_same_bits(kind):
    def sample_and_multiply(key, x):
        keys = jax.vmap(jax.random.fold_in)(jax.random.split(key, 8), jnp.arange(8))
        return jax.vmap(lambda key: jax.random.uniform(key, (4,)))(keys) @ x

    check_parallelized(sample_and_multiply, jax.random.key(1, impl=kind), sample_normal(4, 4096))
