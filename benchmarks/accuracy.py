"""Compares the cost model and the simulator with published measurements.

python benchmarks/accuracy.py          prints every row, and the errors of docs/simulation.md
python benchmarks/accuracy.py --fit    fits the constants again, on the rows marked as fitted
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shardplan.cluster import Cluster, Collective, load_cluster
from shardplan.cost_model import CostModel
from shardplan.executor.simulation import simulate
from shardplan.frontends.roles import Role
from shardplan.frontends.signature import Function
from shardplan.frontends.tracing import trace_function
from shardplan.models.builtin import BUILT_IN
from shardplan.models.language import LanguageModel, create_gpt2
from shardplan.models.training import compute_cross_entropy
from shardplan.planner.recipes.degrees import Degrees
from shardplan.planner.recipes.recipes import FSDP, Recipe, RecipePlanner, make_tensor_parallel

# All-reduce bus bandwidth in GB/s by MiB, from github.com/stas00/ml-engineering at 744d01e,
# network/README.md.
MEBIBYTES = (1, 4, 16, 64, 256, 1024, 4096, 16384)
BUS_BANDWIDTH = {
    "a100:8": (18.00, 72.33, 106.16, 171.54, 194.07, 229.04, 233.88, 234.89),
    "h200:8": (39.93, 107.16, 219.89, 346.51, 436.15, 463.58, 473.10, 482.26),
    "b200:8": (36.06, 76.48, 254.96, 400.60, 646.11, 723.34, 740.64, 845.67),
    "b200:32": (5.37, 18.90, 64.43, 156.74, 229.09, 361.99, 377.34, 381.80),
}
FITTED_MEBIBYTES = (1, 4096, 16384)  # On one node, these set latency and bandwidth.

# torchtitan ran on H100s capped at 500 W, whose peak FLOP/s is not published, so it is fitted.
CAPPED_H100_FLOPS = 546e12


class Row(NamedTuple):
    """A measured time in seconds. `predict` accepts overrides of the device's fields."""

    name: str
    measured: float
    predict: Callable[..., float]
    fitted: bool = False
    is_held_out: bool = False  # Whether no row of its model is fitted.


def get_all_reduce_seconds(cluster: str, mebibytes: int) -> tuple[float, float]:
    """Returns the measured and the predicted time."""
    hardware, nbytes = load_cluster(cluster), mebibytes * 2**20
    bandwidth = BUS_BANDWIDTH[cluster][MEBIBYTES.index(mebibytes)] * 1e9
    members = [level.size for level in hardware.levels]
    cost = CostModel(hardware).estimate_collective(Collective.ALL_REDUCE, nbytes, members)
    return nbytes * 2 * (1 - 1 / hardware.devices) / bandwidth, cost.seconds


def _override_device(preset: str, **overrides: Any) -> Cluster:
    cluster = load_cluster(preset)
    return replace(cluster, device=replace(cluster.device, **overrides))


@functools.cache
def _build_recipes(design: LanguageModel, part: str) -> RecipePlanner:
    """`part` is "step" (training), or "forward" or "both" (passes only, on 16-bit weights)."""
    model = design.build_model("")
    function, args, roles = model.function, model.args, model.roles
    if part != "step":
        function = Function(
            design.compute_loss if part == "forward" else jax.grad(design.compute_loss)
        )
        weights = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, design.dtype), args[0])
        args, roles = (weights, args[2]), (Role.WEIGHTS, Role.BATCH)
    return RecipePlanner(trace_function(function, function.split_call(args, {})[0]), roles)


@functools.cache
def _simulate_recipe(
    design: LanguageModel, recipe: Recipe, cluster: Cluster, part: str = "step"
) -> float:
    plan = _build_recipes(design, part).plan_recipe(recipe, cluster, cluster.device.memory)
    return simulate(plan).step_seconds


class MegatronGPT(LanguageModel):
    """Megatron stores its scores in 16 bits, whereas `jax.nn.dot_product_attention` uses 32."""

    def compute_loss(self, params: Any, batch: Any) -> jax.Array:
        def compute_attention(query: jax.Array, key: jax.Array, value: jax.Array, *_: Any) -> Any:
            scores = jnp.einsum("bthd,bshd->bhts", query, key) / self.head_width**0.5
            weights = jax.nn.softmax(jnp.where(jnp.tri(self.seq, dtype=bool), scores, -1e4))
            return jnp.einsum("bhts,bshd->bthd", weights, value), None

        x, _ = self.compute_hidden_states(params, batch["tokens"], compute_attention)
        return compute_cross_entropy(self.compute_logits(params, x), batch["targets"])


def build_megatron_rows() -> list[Row]:
    """arXiv 2205.05198, Tables 3 to 5: GPT 22B on 8 A100s, before fused attention."""
    sizes = {"vocab": 51200, "width": 6144, "heads": 64, "layers": 48, "positions": 2048}
    gpt = MegatronGPT(**vars(create_gpt2(batch=4, **sizes)) | {"dtype": "bfloat16"})

    def predict_seconds(
        recompute: str, sequence: bool, part: str, layers: int = 48, **overrides: Any
    ):
        design = replace(gpt, recompute=recompute, layers=layers)
        cluster = _override_device("a100:8", fused_attention=False, **overrides)
        return _simulate_recipe(design, make_tensor_parallel(8, sequence), cluster, part)

    def predict_layer(recompute: str, sequence: bool, backward: bool, **overrides: Any) -> float:
        def predict_increment(part: str) -> float:
            two, three = (
                predict_seconds(recompute, sequence, part, n, **overrides) for n in (2, 3)
            )
            return three - two

        return (
            predict_increment("both") - predict_increment("forward")
            if backward
            else predict_increment("forward")
        )

    rows = [
        Row(
            f"22B layer, {name}, {'backward' if backward else 'forward'}",
            milliseconds / 1e3,
            functools.partial(predict_layer, recompute, sequence, bool(backward)),
            is_held_out=True,
        )
        for name, recompute, sequence, times in [
            ("plain", "none", False, (7.7, 11.9)),
            ("sequence parallel", "none", True, (7.2, 11.8)),
            ("full recompute", "full", False, (7.7, 19.5)),
            ("attention recompute", "attention", False, (7.7, 13.2)),
            ("attention recompute, sequence parallel", "attention", True, (7.2, 13.1)),
        ]
        for backward, milliseconds in enumerate(times)
    ]
    steps = [
        ("full recompute", "full", False, 1.42),
        ("attention recompute, sequence parallel", "attention", True, 1.10),
    ]
    return rows + [
        Row(
            f"22B step, {name}",
            measured,
            functools.partial(predict_seconds, *settings, "step"),
            is_held_out=True,
        )
        for name, *settings, measured in steps
    ]


def _simulate_degrees(design: LanguageModel, degrees: Degrees, cluster: Cluster) -> float:
    """Returns the step time that `shardplan simulate --recipe` reports."""
    model = design.build_model("")
    traced = trace_function(model.function, model.function.split_call(model.args, {})[0])
    recipe = degrees.to_recipe(traced, model.roles)
    return RecipePlanner(traced, model.roles).plan_recipe(recipe, cluster, 1e12).step_seconds


def _build_gpt(layers: int, width: int, heads: int, batch: int, recompute: str) -> LanguageModel:
    design = create_gpt2(
        batch=batch, vocab=51200, width=width, heads=heads, layers=layers, positions=2048
    )
    return replace(design, dtype="bfloat16", recompute=recompute)


def build_vtrain_rows() -> list[Row]:
    """VIA Research Group, KAIST: github.com/VIA-Research/vTrain at f8dda84, on A100s.

    Each tensor and pipeline degree that ran with 8 rows in a microbatch (3.6B), or with 4 (39B).
    """

    def predict_seconds(design: LanguageModel, degrees: Degrees, **overrides: Any) -> float:
        cluster = _override_device(
            f"a100:{degrees.devices},network=12.5GB/s", fused_attention=False, **overrides
        )
        return _simulate_degrees(design, degrees, cluster)

    small = {(1, 1): 3.5665, (2, 1): 3.9752, (4, 1): 4.6344, (8, 1): 5.178, (16, 1): 10.894}
    small |= {(1, 2): 5.0456}
    large = {(4, 4): 15.6256, (4, 8): 17.4136, (4, 16): 15.5855, (8, 2): 14.7573}
    large |= {(8, 4): 14.7507, (8, 8): 14.9671, (8, 16): 15.9445}
    return [
        Row(
            f"GPT {name}, {(degrees := Degrees(tp, 1, pp, gpus // tp // pp, 1, rows))}",
            measured,
            functools.partial(predict_seconds, design, degrees),
            fitted=times is large,
            is_held_out=times is small,
        )
        for name, design, gpus, rows, times in [
            ("3.6B", _build_gpt(30, 3072, 32, 512, "full"), 64, 8, small),
            ("39B", _build_gpt(48, 8192, 64, 1536, "full"), 512, 4, large),
        ]
        for (tp, pp), measured in times.items()
    ]


def build_nemo_rows() -> list[Row]:
    """NVIDIA: github.com/NVIDIA/dgxc-benchmarking at v25.01, on H100s, with interleaved stages."""

    def predict_seconds(design: LanguageModel, degrees: Degrees, **overrides: Any) -> float:
        return _simulate_degrees(
            design, degrees, _override_device(f"h100:{degrees.devices}", **overrides)
        )

    llama = replace(BUILT_IN["llama3-70b"], batch=128, recompute="none")
    return [
        Row(
            f"{name}, {degrees}",
            measured,
            functools.partial(predict_seconds, design, degrees),
            fitted=True,
        )
        for name, design, degrees, measured in [
            ("Llama 70B", llama, Degrees(4, 2, 4, 2, 5), 14.72),
            ("GPT 175B", _build_gpt(96, 12288, 96, 256, "none"), Degrees(4, 1, 8, 4, 12), 8.91),
        ]
    ]


def build_torchtitan_rows() -> list[Row]:
    """github.com/pytorch/torchtitan at b5bcd76, benchmarks/: Llama 3.1 in tokens/s per GPU."""

    def predict_seconds(design: LanguageModel, gpus: int, tensor: int, **overrides: Any) -> float:
        capped = {"flops": CAPPED_H100_FLOPS, "memory": 96 * 2**30, "memory_bandwidth": 2.4e12}
        return _simulate_recipe(
            design,
            FSDP.add_tensor_parallelism(tensor),
            _override_device(f"h100:{gpus}", **capped | overrides),
        )

    rows = []
    for size, gpus, tensor, batch, recompute, mode, speed in [
        ("8B", 8, 1, 16, "selective", "compiled", 6667),
        ("8B", 8, 1, 16, "selective", "eager", 5762),
        ("8B", 128, 1, 256, "selective", "compiled", 6514),
        ("8B", 128, 1, 256, "selective", "eager", 5605),
        ("8B", 64, 8, 96, "selective", "compiled", 4378),
        ("8B", 64, 8, 96, "selective", "overlapped TP", 4809.4),
        ("70B", 256, 8, 512, "full", "compiled", 597.3),
        ("70B", 256, 8, 512, "full", "overlapped TP", 652.4),
    ]:
        design = replace(BUILT_IN[f"llama3-{size.lower()}"], batch=batch, recompute=recompute)
        name = f"Llama {size}, FSDP {gpus // tensor} x TP {tensor}, {mode}"
        predict = functools.partial(predict_seconds, design, gpus, tensor)
        rows.append(Row(name, batch * 8192 / gpus / speed, predict, fitted=not rows))
    return rows


def fit_constant(rows: Sequence[Row], constant: str, start: float) -> str:
    """Fits `constant` by least squares of relative errors, assuming times linear in its inverse."""
    errors, perturbed_errors = (
        np.array([row.predict(**{constant: x}) / row.measured - 1 for row in rows if row.fitted])
        for x in (start, start / 1.1)
    )
    slope = (perturbed_errors - errors) / 0.1
    return f"{constant}: {start / (1 - slope @ errors / (slope @ slope)):.3g}"


def print_collectives() -> None:
    print("| MiB |", " | ".join(f"`{name}`" for name in BUS_BANDWIDTH), "|")
    print("|---" * (len(BUS_BANDWIDTH) + 1) + "|")
    errors = {}
    for size in MEBIBYTES:
        cells = []
        for name in BUS_BANDWIDTH:
            measured, predicted = get_all_reduce_seconds(name, size)
            errors[name, size] = error = predicted / measured - 1
            cells.append(f"{measured * 1e6:,.0f} / {predicted * 1e6:,.0f} ({error:+.0%})")
        print(f"| {size:,} |", " | ".join(cells), "|")
    one_node = {key: abs(error) for key, error in errors.items() if key[0].endswith(":8")}
    for label, subset in {
        "one node": one_node.values(),
        "one node, not fitted": [
            e for key, e in one_node.items() if key[1] not in FITTED_MEBIBYTES
        ],
        "four nodes": [abs(error) for key, error in errors.items() if key not in one_node],
    }.items():
        print(f"Median error, {label}: {statistics.median(subset):.1%}")


def print_steps(rows: Sequence[Row]) -> None:
    print("\n| Row | Measured, ms | Simulated, ms | Error | |\n|---|---|---|---|---|")
    errors = {}
    for row in rows:
        predicted = row.predict()
        errors[row] = error = predicted / row.measured - 1
        times = f"{row.measured * 1e3:,.1f} | {predicted * 1e3:,.1f}"
        use = "fitted" * row.fitted + "held out" * row.is_held_out
        print(f"| {row.name} | {times} | {error:+.1%} | {use} |", flush=True)
    for label, subset in {
        "all": errors.values(),
        "fitted": [error for row, error in errors.items() if row.fitted],
        "held out": [error for row, error in errors.items() if row.is_held_out],
    }.items():
        ratios = [1 / (1 + error) for error in subset]
        print(
            f"Mean error, {label}: {statistics.mean(map(abs, subset)):.1%}; "
            f"measured over simulated, {min(ratios):.2f} to {max(ratios):.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true")
    if parser.parse_args().fit:
        print("A100", fit_constant(build_vtrain_rows(), "matmul_efficiency", 0.76))
        print("H100", fit_constant(build_nemo_rows(), "matmul_efficiency", 0.8))
        print(fit_constant(build_torchtitan_rows(), "flops", CAPPED_H100_FLOPS))
    else:
        print_collectives()
        print_steps(
            [
                *build_megatron_rows(),
                *build_vtrain_rows(),
                *build_nemo_rows(),
                *build_torchtitan_rows(),
            ]
        )


if __name__ == "__main__":
    main()
