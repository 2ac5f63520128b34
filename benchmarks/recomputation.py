"""Measures time against memory limit on one device, for shardplan and JAX's checkpoint policies.

    python benchmarks/recomputation.py [transformer unet rnn] [--svg docs/recomputation.svg]

Every variant is compiled for the CPU and run there. Peak memory is as reported by XLA.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import shardplan
from shardplan.executor.compiler_options import CPU_COMPILER_OPTIONS
from shardplan.executor.memory_limit import get_compiled_peak

POLICIES = {
    "nothing saved": jax.checkpoint_policies.nothing_saveable,
    "dots saved": jax.checkpoint_policies.dots_saveable,
    "dots with no batch saved": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
}
LIMIT_COUNT, RUN_COUNT = 5, 9


class SequentialModel(NamedTuple):
    """A sequential model. Each layer accepts the state and its weights."""

    layers: list[Callable[[Any, Any], Any]]
    weights: list[Any]
    start: Any


class Variant(NamedTuple):
    name: str
    peak: int
    compiled: Any


def sample_normal(*shape: int) -> np.ndarray:
    return (
        np.random.default_rng(0).standard_normal(shape, np.float32)
        / np.float32(np.prod(shape[:-1])) ** 0.5
    )


def build_transformer() -> SequentialModel:
    def apply_layer(x, w):
        q, k, v = ((jax.nn.standardize(x) @ w[n]).reshape(*x.shape[:2], -1, 64) for n in "qkv")
        x = x + jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ w["out"]
        return x + jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"]

    shapes = dict.fromkeys([*"qkv", "out"], (256, 256)) | {"up": (256, 1024), "down": (1024, 256)}
    # Attention is not fused for sequences this short, so only recomputation differs.
    return SequentialModel(
        [apply_layer] * 12,
        [{n: sample_normal(*s) for n, s in shapes.items()}] * 12,
        sample_normal(64, 96, 256),
    )


def build_unet() -> SequentialModel:
    def apply_block(x, w):
        for kernel in w:
            dims = "NHWC", "HWIO", "NHWC"
            x = jax.nn.silu(
                lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=dims)
            )
        return x

    def apply_down_block(state, w):
        *skips, x = state
        n, h, _, c = (x := apply_block(x, w)).shape
        return [*skips, x, x.reshape(n, h // 2, 2, h // 2, 2, c).mean((2, 4))]

    def apply_up_block(state, w):
        *skips, skip, x = state
        return [*skips, apply_block(jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skip], -1), w)]

    def make_kernels(a, b):
        return [sample_normal(3, 3, a, b), sample_normal(3, 3, b, b)]

    widths = [(8, 32), (32, 48), (48, 64), (64, 96), (192, 64), (128, 48), (96, 32), (64, 32)]
    return SequentialModel(
        [apply_down_block] * 4 + [apply_up_block] * 4,
        [make_kernels(*w) for w in widths],
        [sample_normal(16, 64, 64, 8)],
    )


def build_rnn() -> SequentialModel:
    def apply_cell(state, w):
        h, c = state
        i, f, o, g = jnp.split(h @ w, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(c), c

    return SequentialModel(
        [apply_cell] * 64, [sample_normal(256, 1024)], (sample_normal(512, 256),) * 2
    )


def build_step(model: SequentialModel, every: int = 0, policy: Any = None) -> Callable[..., Any]:
    """Returns the gradient function, with a checkpoint around each group of `every` layers."""

    def run_layers(first: int, count: int, state: Any, weights: list[Any]) -> Any:
        for i in range(first, min(first + count, len(model.layers))):
            state = model.layers[i](state, weights[i % len(weights)])
        return state

    def compute_loss(weights: list[Any], state: Any) -> jax.Array:
        for first in range(0, len(model.layers), every or len(model.layers)):
            part = functools.partial(run_layers, first, every or len(model.layers))
            state = (jax.checkpoint(part, policy=policy) if every else part)(state, weights)
        return jnp.square(jax.tree.leaves(state)[0]).mean()

    return jax.grad(compute_loss)


def compile_baselines(model: SequentialModel) -> Iterator[Variant]:
    steps = {"no checkpoint": build_step(model)}
    steps |= {name: build_step(model, 1, policy) for name, policy in POLICIES.items()}
    counts = [k for k in (2, 3, 4, 6, 8, 12, 16) if k < len(model.layers)]
    steps |= {f"every {k} layers": build_step(model, k) for k in counts}
    for name, step in steps.items():
        lowered = jax.jit(step).lower(model.weights, model.start)
        compiled = lowered.compile(CPU_COMPILER_OPTIONS)
        yield Variant(name, get_compiled_peak(compiled), compiled)


def compile_planned(model: SequentialModel, limit: float) -> Variant | None:
    step = shardplan.parallelize(build_step(model), "cpu:1", limit, microbatches=1)
    try:
        compiled = step.lower(model.weights, model.start).compile()
    except shardplan.NoPlanFitsError:
        return None
    return Variant("shardplan", get_compiled_peak(compiled), compiled)


def measure_variants(model: SequentialModel, variants: list[Variant]) -> dict[Variant, float]:
    """Returns median times. Runs are interleaved to cancel clock-rate drift."""
    arguments = jax.device_put((model.weights, model.start))
    times: dict[Variant, list[float]] = {variant: [] for variant in variants}
    for _ in range(1 + RUN_COUNT):
        for variant, samples in times.items():
            start = time.perf_counter()
            jax.block_until_ready(variant.compiled(*arguments))
            samples.append(time.perf_counter() - start)
    return {variant: statistics.median(samples[1:]) for variant, samples in times.items()}


def measure_curve(name: str, model: SequentialModel) -> list[tuple[float, float, float]]:
    """Returns rows of (limit in MB, best manual time, shardplan's time); NaN if nothing fits."""
    baselines = list(compile_baselines(model))
    min_peak, max_peak = min(p.peak for p in baselines), baselines[0].peak
    policy_peaks = [p.peak for p in baselines[: 1 + len(POLICIES)]]
    limits = sorted(
        {0.7 * min_peak, *policy_peaks, *np.geomspace(min_peak, max_peak, LIMIT_COUNT).round()}
    )
    planned = [compile_planned(model, limit) for limit in limits]
    times, rows = measure_variants(model, [*baselines, *filter(None, planned)]), []
    for limit, variant in zip(limits, planned):
        best = min((p for p in baselines if p.peak <= limit), key=times.__getitem__, default=None)
        rows.append((limit / 1e6, *(times[p] if p else np.nan for p in (best, variant))))
        cells = (
            f"{p.name}: {times[p]:.3f} s in {p.peak / 1e6:.0f} MB" if p else "nothing fits"
            for p in (best, variant)
        )
        print("{:12}{:7.0f} MB  {:48}{}".format(name, limit / 1e6, *cells), flush=True)
    return rows


def plot_curves(curves: dict[str, list[Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(1, len(curves), figsize=(10, 3), layout="constrained")
    for axis, (name, rows) in zip(axes, curves.items()):
        limits, baselines, planned = np.array(rows, float).T
        axis.step(limits, baselines, "o-", where="post", label="best policy, or every k-th layer")
        axis.plot(limits, planned, "o-", label="shardplan")
        axis.set(title=name, xlabel="memory limit, MB", ylim=(0, None))
    axes[0].set_ylabel("seconds a step")
    axes[0].legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    models = {"transformer": build_transformer, "unet": build_unet, "rnn": build_rnn}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(models))
    parser.add_argument("--svg", type=Path, help="draw the curves; needs matplotlib")
    options = parser.parse_args()
    curves = {name: measure_curve(name, models[name]()) for name in options.names}
    if options.svg:
        plot_curves(curves, options.svg)


if __name__ == "__main__":
    main()
