"""Particle-mesh Ewald: the reciprocal energy and forces of charges in a periodic cube.

It is plain JAX, and no neural network: a scatter onto a grid, a 3-D FFT, and a gradient.
Run it with `python examples/ewald.py`. Units are Gaussian, so two charges have energy q1 q2 / r.
"""

import jax
import jax.numpy as jnp
import numpy as np

import shardplan

BOX = 8.0  # The cube's side.
ALPHA = 0.8  # The splitting parameter between real and reciprocal space.
ORDER = 6  # Each charge is spread over this many grid points along each axis.


def compute_spline_weights(fraction):
    """The cardinal B-spline at `fraction`, `fraction + 1` and so on, along a new last axis."""
    u = fraction[..., None] + np.arange(ORDER)
    weights = jnp.zeros_like(u).at[..., 0].set(1)
    for n in range(2, ORDER + 1):
        shifted = jnp.pad(weights[..., :-1], [(0, 0)] * fraction.ndim + [(1, 0)])
        weights = (u * weights + (n - u) * shifted) / (n - 1)
    return weights


def spread_charges(positions, charges, points):
    """Spreads the charges onto a grid with `points` points along each axis."""
    scaled = positions * (points / BOX)
    cells = jnp.floor(scaled)
    wx, wy, wz = jnp.unstack(compute_spline_weights(scaled - cells), axis=1)
    ix, iy, iz = jnp.unstack((cells.astype(int)[..., None] - np.arange(ORDER)) % points, axis=1)
    contributions = jnp.einsum("n,nx,ny,nz->nxyz", charges, wx, wy, wz)
    indices = ix[:, :, None, None], iy[:, None, :, None], iz[:, None, None, :]
    return jnp.zeros((points,) * 3).at[indices].add(contributions)


def compute_influence(points):
    """Returns each wave vector's weight in the energy, corrected for the splines' smoothing."""
    waves = jnp.fft.fftfreq(points, 1 / points)
    phases = jnp.exp(2j * np.pi * waves[:, None] * np.arange(ORDER) / points)
    smoothing = jnp.abs((phases * compute_spline_weights(jnp.zeros(()))).sum(1)) ** 2
    squares = (2 * np.pi * waves / BOX) ** 2
    k2 = squares[:, None, None] + squares[:, None] + squares
    weights = 2 * np.pi / BOX**3 * jnp.exp(-k2 / (4 * ALPHA**2)) / jnp.where(k2 > 0, k2, jnp.inf)
    return weights / (smoothing[:, None, None] * smoothing[:, None] * smoothing)


def compute_energy_and_forces(positions, charges, points):
    def compute_energy(positions):
        structure = jnp.fft.fftn(spread_charges(positions, charges, points))
        return jnp.sum(compute_influence(points) * (structure.real**2 + structure.imag**2))

    value, gradient = jax.value_and_grad(compute_energy)(positions)
    return value, -gradient


def compute_direct_sum(positions, charges, cutoff=8):
    """Computes reference energy and forces as a sum over wave vectors, in double precision."""
    steps = np.arange(-cutoff, cutoff + 1)
    k = 2 * np.pi / BOX * np.stack(np.meshgrid(steps, steps, steps), -1).reshape(-1, 3)
    k = k[k.any(1)]
    k2 = (k**2).sum(1)
    weights = 2 * np.pi / BOX**3 * np.exp(-k2 / (4 * ALPHA**2)) / k2
    terms = charges[:, None] * np.exp(1j * (positions @ k.T))
    structure = terms.sum(0)
    forces = 2 * (weights * (terms * structure.conj()).imag) @ k
    return (weights * abs(structure) ** 2).sum(), forces


def sample_particles(count):
    positions = np.random.default_rng(0).uniform(0, BOX, (count, 3)).astype("float32")
    return positions, np.resize(np.float32([1, -1]), count)


def compute_relative_error(actual, expected):
    return max(float(abs(x - y).max() / abs(y).max()) for x, y in zip(actual, expected))


def main(count=1024, points=64):
    shardplan.emulate_devices(8)
    # Slow devices on fast links. On eight H100s, a system this small is fastest unsharded.
    cluster = {
        "device": {"flops": 1e11, "memory": 8e9, "memory_bandwidth": 1e10},
        "levels": [{"size": 8, "bandwidth": 5e10, "latency": 1e-6}],
    }
    args = *sample_particles(count), points
    step = shardplan.parallelize(compute_energy_and_forces, cluster, static_argnums=2)
    sharded = jax.device_get(step(*args))
    unsharded = jax.device_get(jax.jit(compute_energy_and_forces, static_argnums=2)(*args))
    errors = (
        compute_relative_error(sharded, unsharded),
        compute_relative_error(sharded, compute_direct_sum(*args[:2])),
    )
    print(step.plan(*args))
    print(f"Reciprocal energy of {count} charges on a {points}^3 grid: {sharded[0]:.4f}")
    print(
        "Energy and forces are within {:.0e} of one device, {:.0e} of a direct sum".format(*errors)
    )
    if not (errors[0] < 1e-4 and errors[1] < 1e-3):
        raise SystemExit("The results differ")
    return step.plan(*args)


if __name__ == "__main__":
    main()
