"""Reports the FLOPs and memory of a dropless MoE layer of 64 experts, compiled for H100s.

    JAX_PLATFORMS=cpu python benchmarks/dropless.py

It needs the compile extra, and no GPU.
"""

import functools

import jax
import jax.numpy as jnp

import shardplan
from shardplan.cluster import load_cluster
from shardplan.executor.measure.compiled_cost import estimate_compiled_cost
from shardplan.executor.memory_limit import get_compiled_peak
from shardplan.jax_compat.xla import get_compile_only_options

EXPERTS, TOKENS = 64, 8192  # Tokens per GPU.
# GPU count, experts per token, model width, and hidden units per expert.
LAYERS = (1, 8, 2048, 1024), (8, 8, 2048, 1024), (8, 2, 4096, 4096), (64, 8, 4096, 2048)


def compute_loss(weights, x, k):
    gates, expert_ids = jax.lax.top_k(jax.nn.softmax(x @ weights["router"]), k)
    order, sizes = jnp.argsort(expert_ids.ravel()), jnp.bincount(expert_ids.ravel(), length=EXPERTS)
    matmul = functools.partial(jax.lax.ragged_dot, group_sizes=sizes)
    rows = x[order // k]
    rows = jax.nn.silu(matmul(rows, weights["gate"])) * matmul(rows, weights["up"])
    rows = matmul(rows, weights["down"])[jnp.argsort(order)].reshape(len(x), k, -1)
    return jnp.square((rows * gates[..., None]).sum(1).astype("float32")).mean()


def generate_rows(gpu_count, k, width, hidden):
    make_shape = functools.partial(jax.ShapeDtypeStruct, dtype="bfloat16")
    weights = dict.fromkeys(("gate", "up"), make_shape((EXPERTS, width, hidden)))
    weights |= {
        "down": make_shape((EXPERTS, hidden, width)),
        "router": make_shape((width, EXPERTS)),
    }
    cluster, x = load_cluster(f"h100:{gpu_count}"), make_shape((TOKENS * gpu_count, width))
    gradient = jax.grad(functools.partial(compute_loss, k=k), (0, 1))
    devices = shardplan.compile_only_devices(cluster)

    def format_row(name, compiled, planned=""):
        useful_flops = 3 * 2 * TOKENS * width * (EXPERTS + 3 * k * hidden)
        flops = estimate_compiled_cost(compiled, cluster, default_trip_count=1).flops / useful_flops
        layer = f"{gpu_count} | {k} of {EXPERTS}, {width} x {hidden}"
        return (
            f"| {layer} | {name} | {flops:.2f} | {get_compiled_peak(compiled) / 1e9:.2f} | "
            f"{planned} |"
        )

    if gpu_count == 1:
        jitted = jax.jit(gradient, in_shardings=jax.sharding.SingleDeviceSharding(devices[0]))
        yield format_row(
            "`jax.jit`", jitted.lower(weights, x).compile(get_compile_only_options(devices[0]))
        )
    step = shardplan.parallelize(gradient, cluster, devices=devices, stages=1)
    compiled = step.lower(weights, x).compile()
    yield format_row("shardplan", compiled, f"{step.plan(weights, x).peak_bytes / 1e9:.2f}")


def main():
    print("| GPUs | Experts | Under | FLOPs over useful | XLA's memory, GB | Planned, GB |")
    print("|--:|---|---|--:|--:|--:|")
    for layer in LAYERS:
        print(*generate_rows(*layer), sep="\n", flush=True)


if __name__ == "__main__":
    main()
