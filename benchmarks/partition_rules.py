"""Compares the rules that `plan --code` prints with common recipes, all under plain jax.jit.

    JAX_PLATFORMS=cpu python benchmarks/partition_rules.py [llama3-8b gpt2 dlrm]

Everything is compiled for H100s, which needs the compile extra, and XLA's schedule is simulated.
"""

import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan
from shardplan.cluster import load_cluster
from shardplan.executor.measure.compiled_cost import estimate_compiled_cost
from shardplan.executor.memory_limit import get_compiled_peak
from shardplan.models.load import load_model

CLUSTER = load_cluster("h100:16")
MODELS = {
    "llama3-8b": {"layers": 4, "batch": 32, "seq": 2048},
    "gpt2": {"batch": 128},
    "dlrm": {},
}
ALL = "nodes", "gpus"
Recipe = Callable[[str, tuple[int, ...]], tuple[Any, ...]]  # From a state array's path and shape.


def make_spec(dim: int, axes: Any) -> tuple[Any, ...]:
    return *[None] * dim, axes


def get_megatron_spec(path: str, shape: tuple[int, ...]) -> tuple[Any, ...]:
    by_rows = any(name in path for name in ("down", "out", "embed"))
    return () if len(shape) < 2 else ("gpus", "nodes") if by_rows else ("nodes", "gpus")


# Each recipe, with the mesh axes that shard its batch.
RECIPES: dict[str, tuple[Recipe, Any]] = {
    "data parallel": (lambda *_: (), ALL),
    "ZeRO-1": (lambda path, shape: (ALL,) * path.startswith("[1]"), ALL),
    "first dimensions": (lambda *_: (ALL,), ALL),
    "largest dimensions": (lambda _, shape: make_spec(int(np.argmax(shape or 0)), ALL), ALL),
    "first dimensions, inside a node": (lambda *_: ("gpus",), ALL),
    "FSDP x Megatron": (get_megatron_spec, "nodes"),
}


def jit_recipe(model: Any, recipe: Recipe, batch_axes: Any, mesh: Mesh) -> Any:
    def get_sharding(path: Any, x: Any) -> NamedSharding:
        dim_axes = zip(x.shape, recipe(jax.tree_util.keystr(path), x.shape))
        shard_counts = {None: 1, ALL: mesh.size, **mesh.shape}
        return NamedSharding(
            mesh, P(*(None if size % shard_counts[axes] else axes for size, axes in dim_axes))
        )

    state = jax.tree.map_with_path(get_sharding, model.args[:2])
    return jax.jit(
        model.function.fn,
        in_shardings=(*state, NamedSharding(mesh, P(batch_axes))),
        out_shardings=(*state, None),
        donate_argnums=(0, 1),
    )


def main() -> None:
    devices = shardplan.compile_only_devices(CLUSTER)
    mesh = Mesh(np.array(devices).reshape(2, 8), ALL)
    print("| Model | Sharding | Step, ms | Sent, GB | Peak, GB |\n|---|---|--:|--:|--:|")

    def print_row(*cells: Any) -> None:
        print("| {} | {} | {:.1f} | {:.2f} | {:.1f} |".format(*cells), flush=True)

    for name in sys.argv[1:] or MODELS:
        model, namespace = load_model(name, **MODELS[name]), {}
        plan = shardplan.plan(
            model.function.fn, *model.args, cluster=CLUSTER, donate_argnums=(0, 1)
        )
        with mock.patch("jax.devices", lambda: devices):
            exec(shardplan.to_code(plan, devices=devices), namespace)
        steps = {label: jit_recipe(model, *recipe, mesh) for label, recipe in RECIPES.items()}
        steps[f"**{len(namespace['RULES'])} rules**"] = namespace["jit"](
            model.function.fn, *model.args
        )
        for label, step in steps.items():
            compiled = step.lower(*model.args).compile({"xla_gpu_autotune_level": 0})
            cost, peak = estimate_compiled_cost(compiled, CLUSTER), get_compiled_peak(compiled)
            print_row(name, label, cost.step_seconds * 1e3, cost.wire_bytes / 1e9, peak / 1e9)
        print_row(
            name, "the plan", plan.step_seconds * 1e3, plan.wire_bytes / 1e9, plan.peak_bytes / 1e9
        )


if __name__ == "__main__":
    main()
