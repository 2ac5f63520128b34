"""`plan --code` and `plan --export`: a plan for a job that runs without shardplan."""

import contextlib
from argparse import Namespace
from typing import Any

import jax

from .._support.files import write_atomically
from ..cluster import Cluster
from ..errors import ShardplanError
from ..executor.compile_only import compile_only_devices
from ..executor.compiler_options import get_compiler_options
from ..executor.devices import MAX_EMULATED, emulate_devices, infer_cluster_platform
from ..executor.export import export, needs_flat_export
from ..frontends.roles import Roles
from ..planner.placement import select_devices
from ..planner.plan import Plan
from ..report.code import generate_best_rules, generate_loader
from .result import Progress


def select_compile_devices(cluster: Cluster, is_local: bool) -> list[Any]:
    """Returns the cluster's devices if XLA can compile for them here, else CPU devices, else none.

    Call it before loading the model: device emulation must precede JAX's initialization.
    """
    if not is_local:
        jax.config.update("jax_platforms", "cpu")  # Otherwise JAX initializes the local GPUs.
        with contextlib.suppress(ShardplanError):
            return compile_only_devices(cluster)
        if cluster.devices > MAX_EMULATED:
            return []
        emulate_devices(cluster.devices)
    return list(select_devices(cluster.devices))


def generate_rules(
    plan: Plan, roles: Roles, devices: list[Any], progress: Progress
) -> dict[str, Any]:
    """Returns keys for the command's JSON: the generated "code", and the cost of the "rules"."""
    code, trials = generate_best_rules(plan, roles, devices, progress)
    rows = [{"name": t.name, **t.cost._asdict(), "peak_bytes": t.peak_bytes} for t in trials]
    return {"code": code, "rules": rows}


def export_program(plan: Plan, options: Namespace) -> dict[str, Any]:
    """Writes the exported program, and returns the code that loads it."""
    platform = options.platform or infer_cluster_platform(plan.cluster)
    write_atomically(options.export, bytes(export(plan, platform).serialize()))
    settings = get_compiler_options(plan, platform)
    return {"code": generate_loader(plan, options.export, settings, needs_flat_export(plan))}
