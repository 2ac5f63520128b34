"""Rejects a run that this machine cannot execute, before any array is allocated."""

import jax
import psutil

from ..cluster import format_bytes
from ..errors import ShardplanError
from ..models.model import Model
from ..planner.plan import Plan

# Copies of the arguments: the originals, and inputs and outputs on one device and on the mesh.
_ARGUMENT_COPIES = 4


def check_host_memory(model: Model, device_bytes: float = 0) -> None:
    """`device_bytes` is the total peak memory of the emulated devices, if a plan exists."""
    leaves = [leaf for leaf in jax.tree.leaves(model.args) if hasattr(leaf, "dtype")]
    argument_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
    required_bytes, available_bytes = (
        max(_ARGUMENT_COPIES * argument_bytes, device_bytes),
        psutil.virtual_memory().available,
    )
    if required_bytes > available_bytes:
        raise ShardplanError(
            f"running {model.name} and checking it against one device needs "
            f"{format_bytes(required_bytes)} or more, but this machine has "
            f"{format_bytes(available_bytes)} free; use `shardplan plan`, which needs only "
            "shapes, or lower --layers, --batch or --seq"
        )


def check_runs_on_cpu(model: Model, plan: Plan) -> None:
    if jax.default_backend() != "cpu":
        return
    check_host_memory(model, plan.peak_bytes * plan.cluster.devices)
    for node in (kernel.node for kernel, _ in plan.schedule.iter_kernels()):
        if node.op.params.get("precision") is jax.lax.DotAlgorithmPreset.F16_F16_F32:
            raise ShardplanError(
                f"{node.source}: JAX cannot run this float16 matmul on a CPU; use bfloat16 "
                "(--dtype bfloat16), or `shardplan plan`"
            )
