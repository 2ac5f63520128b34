"""Reports the modelled scaling and bytes sent of common formulations of a diffusion step.

    python benchmarks/stencils.py

The bytes are read from XLA's optimized HLO for 8 emulated devices. Nothing is run.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sent_bytes import count_sent_bytes

import shardplan

SIDE, STEPS = 32768, 1000


def compute_laplacian(p):
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * p[1:-1, 1:-1]


def update_interior(u):
    return u.at[1:-1, 1:-1].add(0.1 * compute_laplacian(u))


def make_padded_step(mode):
    return lambda u: u + 0.1 * compute_laplacian(jnp.pad(u, 1, mode))


def apply_fluxes(u):
    padding = [(1, 1), (0, 0)]
    axis_fluxes = (jnp.pad(jnp.diff(u, axis=i), padding[:: 1 - 2 * i]) for i in (0, 1))
    return u + 0.1 * sum(jnp.diff(flux, axis=i) for i, flux in enumerate(axis_fluxes))


# Each step function, with the number of ghost cells per dimension of its argument.
FORMULATIONS = {
    "`u.at[1:-1, 1:-1].add`": (update_interior, 0),
    "The same, with a side of 32,770": (update_interior, 2),
    "The same, after `u.at[0].set(u[-2])`": (lambda u: update_interior(u.at[0].set(u[-2])), 0),
    "`jnp.pad` with zeros": (make_padded_step("constant"), 0),
    "`jnp.pad`, wrap": (make_padded_step("wrap"), 0),
    "`jnp.pad`, reflect": (make_padded_step("reflect"), 0),
    "`jnp.diff` of padded fluxes": (apply_fluxes, 0),
    "`jnp.roll`": (
        lambda u: 0.6 * u + sum(jnp.roll(u, s, i) for s in (1, -1) for i in (0, 1)) / 10,
        0,
    ),
    "`jnp.gradient`": (lambda u: u + 0.1 * sum(jnp.gradient(u)), 0),
}


def measure_row(step, side):
    def run_steps(u):
        return lax.fori_loop(0, STEPS, lambda _, u: step(u), u)

    grid = jax.ShapeDtypeStruct((side, side), "float32")
    single_seconds, *sharded_seconds = (
        shardplan.plan(run_steps, grid, cluster=f"h100:{n}").step_seconds for n in (1, 8, 64)
    )
    mesh = Mesh(jax.devices(), "rows")
    rows = NamedSharding(mesh, PartitionSpec(None if side % mesh.size else "rows"))
    options = {"in_shardings": rows, "out_shardings": rows}
    jitted = (
        jax.jit(run_steps, **options),
        shardplan.parallelize(run_steps, cluster="h100:8", **options),
    )
    sent = (count_sent_bytes(fn.lower(grid).compile()) / STEPS for fn in jitted)
    return [
        *(f"{single_seconds / seconds:.1f}" for seconds in sharded_seconds),
        *(f"{n / 1e3:,.0f}" for n in sent),
    ]


def main() -> None:
    shardplan.emulate_devices(8)
    print("| Formulation | Speed-up on 8 | On 64 | kB a step, `jax.jit` | shardplan |")
    print("|---|--:|--:|--:|--:|")
    for name, (step, ghosts) in FORMULATIONS.items():
        print(f"| {name} | {' | '.join(measure_row(step, SIDE + ghosts))} |")


if __name__ == "__main__":
    main()
