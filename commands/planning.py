"""Builds the cluster, the model and the plan from the options that commands share."""

from argparse import Namespace
from dataclasses import replace

import jax

from ..cluster import Cluster, describe_devices, load_cluster, resolve_memory_limit
from ..cluster.device_discovery import sort_by_rank
from ..errors import ShardplanError
from ..executor.devices import MAX_EMULATED, emulate_devices
from ..frontends.roles import assign_leaf_roles
from ..frontends.tracing import Traced, trace_function
from ..graph import Graph
from ..layouts import TensorType
from ..models.load import load_model
from ..models.model import Model
from ..passes.manager import fuse_ops
from ..planner.driver.search import search_plan
from ..planner.plan import Plan
from ..planner.search_options import SearchOptions
from ..planner.serialization.deserializer import check_device_count, restore_plan
from ..planner.serialization.saved_plan import load_plan
from .result import Progress
from .size_limits import create_tensor_size_error


def select_cluster(options: Namespace, will_run: bool) -> Cluster:
    """Also configures JAX's devices, so it must precede `load_selected_model`, which starts JAX."""
    is_compile = options.command == "compile"
    if is_compile and not (options.cluster or options.plan):
        raise ShardplanError("name the GPUs to compile for, as in --cluster h100:64")
    if is_compile or getattr(options, "emulate", None) == "cpu":
        jax.config.update("jax_platforms", "cpu")  # Otherwise JAX initializes the local GPUs.
    cluster = load_cluster(options.cluster) if options.cluster else None
    count = cluster.devices if cluster else options.devices
    if options.plan:
        saved = load_plan(options.plan)
        count, cluster = count or saved.cluster.devices, cluster or saved.cluster
        check_device_count(saved, count)
    # A user's file may build its own mesh, so even planning it needs the devices.
    if count and (will_run or (".py:" in options.model and count <= MAX_EMULATED)):
        emulate_devices(count)
    return cluster or describe_local_cluster(count)


def describe_local_cluster(count: int | None) -> Cluster:
    return describe_devices(sort_by_rank(jax.devices())[:count], count)


def load_selected_model(options: Namespace) -> Model:
    names = "batch", "seq", "layers", "mode", "dtype", "recompute", "scan", "lora", "weights"
    if options.prompt:
        raise ShardplanError("--prompt is for --mode serve; for one step, give --seq")
    model_options = {name: value for name in names if (value := getattr(options, name)) is not None}
    if options.recompute in ("auto", "as-written"):  # These values configure the search.
        del model_options["recompute"]
    model = load_model(options.model, **model_options)
    for path, leaf in jax.tree.leaves_with_path(model.args):
        is_shape = isinstance(leaf, jax.ShapeDtypeStruct)
        if is_shape and (tensor := TensorType(leaf.shape, leaf.dtype)).is_oversized:
            location = f"{model.name}: args{jax.tree_util.keystr(path)}"
            raise create_tensor_size_error(f"{location} is {tensor}", options)
    return replace(model, roles=options.roles) if options.roles else model


def get_search_options(options: Namespace) -> SearchOptions:
    """Any other --recompute policy is applied to the model, and the search keeps it as written."""
    recompute = "auto" if options.recompute in (None, "auto") else "as-written"
    return SearchOptions(recompute, options.microbatches, options.stages)


def require_single_stage(options: Namespace, reason: str) -> Namespace:
    """Returns `options` with one stage. `reason` says what requires a single program."""
    if (options.stages or 1) > 1 or (options.plan and load_plan(options.plan).stages > 1):
        raise ShardplanError(f"{reason}, but a pipeline is several; plan with --stages 1")
    return Namespace(**{**vars(options), "stages": 1})


def check_fp8_support(options: Namespace, cluster: Cluster) -> None:
    """A device without fp8 matmuls would upcast every weight in every step."""
    rates = dict(cluster.device.dtype_flops)
    lacks_fp8 = "int8" in rates and "float8_e4m3fn" not in rates
    if options.weights == "fp8" and lacks_fp8 and not options.lora:
        raise ShardplanError(f"{cluster.name} has no fp8 matmuls; use --weights int8")


def trace_model(model: Model, cluster: Cluster, options: Namespace, progress: Progress) -> Traced:
    """Also validates --weights, --roles and the size of every tensor, before any search."""
    check_fp8_support(options, cluster)
    progress(f"Tracing {model.name}")
    signature, _ = model.function.split_call(model.args, {})
    traced = trace_function(model.function, signature)
    # Fusing attention removes the scores, which may exceed the limit as written.
    if _find_oversized_tensor(traced.graph) and (
        description := _find_oversized_tensor(fuse_ops(traced.graph, cluster))
    ):
        raise create_tensor_size_error(f"{model.name}: {description}", options)
    if options.roles:
        assign_leaf_roles(traced, options.roles)
    return traced


def _find_oversized_tensor(graph: Graph) -> str | None:
    """Returns the location and type of the first op result above MAX_TENSOR_BYTES."""
    for node in graph.body.list_nodes():
        for output in node.outputs:
            if output.type.is_oversized:
                return f"the result of {node.op.name} at {node.source} is {output.type}"
    return None


def plan_model(model: Model, cluster: Cluster, options: Namespace, progress: Progress) -> Plan:
    limit = resolve_memory_limit(options.memory_limit, cluster)
    traced = trace_model(model, cluster, options, progress)
    if options.plan:
        return restore_plan(load_plan(options.plan), traced, cluster, options.memory_limit)
    return search_plan(traced, cluster, limit, get_search_options(options), progress)
