"""Searches for a fast sharding of a JAX function that fits in memory, explains it and runs it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import ops
    from .errors import NoPlanFitsError, ShardplanError, StrategyError, VerificationError
    from .executor import emulate_devices, global_batch, initialize, local_rows, parallelize
    from .executor.compile_only import compile_only_devices
    from .executor.export import export
    from .executor.simulation import simulate
    from .executor.together import parallelize_together
    from .frontends.custom_ops import custom_op
    from .frontends.shard_primitive import shard
    from .frontends.torch_modules import from_torch
    from .ops_info import infer
    from .planner.api import plan
    from .planner.joint.api import plan_together
    from .planner.joint.plan import JointPlan
    from .planner.plan import Plan
    from .planner.serialization.saved_plan import SavedPlan, load_plan
    from .report.code import to_code
    from .report.page import to_html
    from .report.plan_report import explain

# Maps each public name to its module, imported lazily so that `shardplan --help` skips JAX.
_MODULE_BY_NAME = {
    "JointPlan": "planner.joint.plan",
    "NoPlanFitsError": "errors",
    "Plan": "planner.plan",
    "SavedPlan": "planner.serialization.saved_plan",
    "ShardplanError": "errors",
    "StrategyError": "errors",
    "VerificationError": "errors",
    "compile_only_devices": "executor.compile_only",
    "custom_op": "frontends.custom_ops",
    "emulate_devices": "executor",
    "explain": "report.plan_report",
    "export": "executor.export",
    "from_torch": "frontends.torch_modules",
    "global_batch": "executor",
    "infer": "ops_info",
    "initialize": "executor",
    "load_plan": "planner.serialization.saved_plan",
    "local_rows": "executor",
    "parallelize": "executor",
    "parallelize_together": "executor.together",
    "plan": "planner.api",
    "plan_together": "planner.joint.api",
    "shard": "frontends.shard_primitive",
    "simulate": "executor.simulation",
    "to_code": "report.code",
    "to_html": "report.page",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module(".ops", __name__)
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULE_BY_NAME[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted([*_MODULE_BY_NAME, "ops"])
