"""Checks shardplan on one GPU: its results, cuDNN's attention, predicted times and overhead.

    python benchmarks/gpu.py            # exits with 1 if a result is wrong or a target is missed
    python benchmarks/gpu.py --small    # tiny sizes, to test this script on a CPU; no time targets

Needs the `dev` extra and a checkout.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

import shardplan
from shardplan.cluster import Cluster, describe_devices, format_seconds
from shardplan.cost_model import CostModel
from shardplan.executor.emulation import emulate_shard_map
from shardplan.executor.measure.timing import measure_median_seconds, time_first_device
from shardplan.executor.simulation import simulate
from shardplan.frontends.signature import Function
from shardplan.frontends.tracing import trace_function
from shardplan.graph import Graph
from shardplan.layouts import DeviceMatrix, Group
from shardplan.layouts.jax_sharding import to_partition_spec
from shardplan.models.load import load_model
from shardplan.models.model import Model
from shardplan.ops_info import OpInfo, Shard
from shardplan.ops_info.families.nn.attention import Attention
from shardplan.ops_info.kernel_costs import select_implementation
from shardplan.passes.attention.fusion import fuse_attention
from shardplan.planner.recipes.recipes import (
    DATA_PARALLEL,
    FSDP,
    RecipePlanner,
    make_tensor_parallel,
)

DEVICES = 8
COMPUTE_ERROR_TARGET, OVERHEAD_TARGET = 0.15, 0.02
ROUNDS = 5
ATTENTIONS = [
    ("causal", {"is_causal": True}, "bfloat16"),
    ("unmasked", {}, "bfloat16"),
    ("windowed", {"is_causal": True, "local_window_size": (255, 0)}, "bfloat16"),
    ("float16", {"is_causal": True}, "float16"),
]
# Relative to the largest entry. bfloat16 rounds by 0.4%, at every step of ring attention.
ATTENTION_TOLERANCE = 0.02
OP_TESTS = [
    "tests/ops_info/test_primitives.py",
    "tests/ops_info/test_split_axes.py::test_split_axis_matches_one_device",
    "tests/ops_info/test_named_ops.py::test_planner_strategies_keep_dtypes_and_send_what_they_declare",
]


def check_results(small: bool) -> bool:
    """Runs the checks in subprocesses, before this process allocates the GPU's memory."""
    # By default a GPU multiplies float32 with ten bits of mantissa.
    env = os.environ | {"SHARDPLAN_EMULATE": "vmap", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    model = "gpt2-tiny" if small else "gpt2"
    test_filter = "six_devices" if small else "not ragged"  # JAX cannot vmap a sharded ragged_dot.
    commands = [
        ["-m", "pytest", "-q", "-k", test_filter, *OP_TESTS],
        ["cli.py", "run", model, "--devices", str(DEVICES), "--emulate", "vmap"],
    ]
    checkout = Path(__file__).resolve().parent.parent
    runs = [
        subprocess.run([sys.executable, *arguments], cwd=checkout, env=env)
        for arguments in commands
    ]
    return not any(run.returncode for run in runs)


def check_attention(small: bool) -> bool:
    """Compares the fused kernel with unfused attention, under every sharding strategy."""
    length, on_gpu = 256 if small else 2048, jax.default_backend() == "gpu"
    device = replace(describe_devices(jax.devices()[:1]).device, fused_attention=True)
    keys, matrix = jax.random.split(jax.random.key(0), 4), DeviceMatrix((2 if small else 4,))
    shapes = [(4, length, heads, 16 if small else 128) for heads in (16, 4, 4, 16)]
    matches = True
    for name, options, dtype in ATTENTIONS[: 1 if small else None]:

        def run_step(q, k, v, cotangent, options=options):
            attend = functools.partial(jax.nn.dot_product_attention, **options)
            output, pull_back = jax.vjp(attend, q, k, v)
            return output, *pull_back(cotangent)

        args = [jax.random.normal(key, shape, dtype) for key, shape in zip(keys, shapes)]
        with jax.default_matmul_precision("highest"):
            expected = jax.jit(run_step)(*(x.astype("float32") for x in args))
        function = Function(run_step)
        graph = fuse_attention(
            trace_function(function, function.split_call(args, {})[0]).graph, device
        )
        ops = [node.op for node in graph.body.ops if isinstance(node.op, Attention)]
        for strategies in zip(*(op.list_strategies(matrix) for op in ops), strict=True):
            shards = {}
            for shard in map(Shard, ops, strategies):
                selection = select_implementation(shard, CostModel(Cluster(device, ())))
                shards[shard.op] = replace(shard, implementation=selection.implementation)
            compiled = jax.jit(functools.partial(run_sharded, graph, shards)).lower(*args).compile()
            error = max(
                float(abs(x - y).max() / abs(y).max()) for x, y in zip(compiled(*args), expected)
            )
            is_cudnn = "__cudnn$fmha" in compiled.as_text()
            splits, planned = (
                ops[0].list_sharded_dims(shards[ops[0]]),
                shards[ops[0]].implementation is not None,
            )
            kernel, label = "cuDNN" if is_cudnn else "blockwise", " and ".join(splits) or "nothing"
            print(f"{name} attention in {kernel}, split by {label}: relative error {error:.1e}")
            matches &= error <= ATTENTION_TOLERANCE and is_cudnn == (planned and on_gpu)
    return matches


def run_sharded(graph: Graph, shards: dict[OpInfo, Shard], *args: jax.Array) -> list[jax.Array]:
    """Runs the ops of `shards` on emulated devices, and the other ops unsharded."""

    def shard_op(shard: Shard) -> Callable[..., Any]:
        matrix, _, inputs, outputs = shard.strategy

        def run_local(*slices: jax.Array) -> list[jax.Array]:
            pairs = zip(outputs, shard.run(*slices))
            return [Group(matrix, layout.partial).all_reduce(y) for layout, y in pairs]

        specs = ([to_partition_spec(x.reduced, matrix) for x in side] for side in (inputs, outputs))
        return emulate_shard_map(run_local, matrix, *specs)

    values = dict(zip(graph.body.arguments, args))
    for node in graph.body.ops:
        apply = shard_op(shards[node.op]) if node.op in shards else node.op.apply
        results = apply(*(values.get(x, x.constant) for x in node.inputs))
        values.update(zip(node.outputs, jax.tree.leaves(results)))
    return [values[slot.operand] for slot in graph.body.results]


def measure_compute_errors(model: Model) -> Iterator[float]:
    """Yields the relative error of one device's simulated compute time, for three plans."""
    cluster = describe_devices(jax.devices()[:1], DEVICES)
    recipes = RecipePlanner(
        trace_function(model.function, model.function.split_call(model.args, {})[0]), model.roles
    )
    leaves = jax.tree.leaves(model.make_args())
    for recipe in DATA_PARALLEL, FSDP.add_tensor_parallelism(2), make_tensor_parallel(2):
        plan = recipes.plan_recipe(recipe, cluster, cluster.device.memory)
        measured, predicted = time_first_device(plan, leaves), simulate(plan).compute_seconds
        yield report_error(recipe.format_name(DEVICES), measured, predicted, "simulated")


def measure_overhead(model: Model) -> float:
    """Returns the overhead over `jax.jit`. Runs are interleaved to cancel clock-rate drift."""
    fn, donated = model.function.fn, model.function.donate_argnums
    cluster = describe_devices(jax.devices()[:1])
    planned = shardplan.parallelize(fn, cluster=cluster, donate_argnums=donated)
    graph, (leaves, tree) = planned.plan(*model.args).graph, jax.tree.flatten(model.make_args())

    def measure_step(step) -> float:
        def run_flat(*leaves):
            return jax.tree.leaves(step(*tree.unflatten(leaves)))

        return measure_median_seconds(run_flat, graph, jax.device_put(leaves), runs=10)

    steps = planned, jax.jit(fn, donate_argnums=donated)
    planned_seconds, jit_seconds = map(
        statistics.median, zip(*(map(measure_step, steps) for _ in range(ROUNDS)))
    )
    return report_error("parallelize on one device", planned_seconds, jit_seconds, "with jax.jit")


def report_error(name: str, measured: float, expected: float, label: str) -> float:
    error = measured / expected - 1
    print(f"{name:40} {format_seconds(measured)}, {format_seconds(expected)} {label}: {error:+.1%}")
    return error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    small = parser.parse_args().small
    matches = check_results(small)
    device = jax.devices()[0]
    print(f"Timing on {device.device_kind}")

    def build_model(batch: int) -> Model:
        if small:
            return load_model("gpt2-tiny", layers=1, batch=batch, seq=16)
        return load_model("gpt2", dtype="bfloat16", batch=batch)

    compute_errors, overhead_fraction = (
        list(measure_compute_errors(build_model(8 * DEVICES))),
        measure_overhead(build_model(8)),
    )
    checks = {"results match": matches, "attention matches": check_attention(small)}
    if not small:
        checks["ran on a GPU"] = device.platform == "gpu"
        checks[f"compute times within {COMPUTE_ERROR_TARGET:.0%}"] = (
            max(map(abs, compute_errors)) <= COMPUTE_ERROR_TARGET
        )
        checks[f"overhead within {OVERHEAD_TARGET:.0%}"] = overhead_fraction <= OVERHEAD_TARGET
    for name, passed in checks.items():
        print(f"{name}: {'yes' if passed else 'NO'}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
