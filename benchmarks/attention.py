"""Times the blockwise kernel against attention as XLA compiles it, on one device.

    python benchmarks/attention.py

Each time is the minimum CPU time of seven calls, summed over all cores.
"""

import functools
import time

import jax
import numpy as np

import shardplan

HEADS, WIDTH = 8, 64
SIZES = [(16, 128), (2, 512), (1, 2048)]  # Batch and length.


def measure_step(step, args) -> str:
    compiled, times = step.lower(*args).compile(), []
    for _ in range(7):
        start = time.process_time()
        jax.block_until_ready(compiled(*args))
        times.append(time.process_time() - start)
    return (
        f"{min(times) * 1e3:.0f} ms, {compiled.memory_analysis().temp_size_in_bytes / 1e6:.0f} MB"
    )


def main() -> None:
    print("| Batch x length | Mask | As written | Blockwise |\n|---|---|---|---|")
    for batch, length in SIZES:
        args = [
            *jax.device_put(np.random.default_rng(0).random((3, batch, length, HEADS, WIDTH), "f"))
        ]
        for is_causal in False, True:
            attend = functools.partial(jax.nn.dot_product_attention, is_causal=is_causal)
            step = jax.grad(lambda *xs, attend=attend: (attend(*xs) ** 2).sum(), (0, 1, 2))
            planned_step = shardplan.parallelize(step, devices=jax.devices()[:1])
            cells = [measure_step(variant, args) for variant in (jax.jit(step), planned_step)]
            print(
                "", f"{batch} x {length}", "causal" if is_causal else "none", *cells, "", sep=" | "
            )


if __name__ == "__main__":
    main()
