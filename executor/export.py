"""Exports a plan's program with `jax.export`, so that it can run without shardplan."""

import jax
from jax.sharding import NamedSharding

from ..errors import ShardplanError
from ..frontends.signature import to_shape_struct
from ..jax_compat.tracing import TreeDef
from ..ops_info.effects import Callback, Print
from ..planner.plan import Plan
from ..planner.serialization.trees import to_builtin_tree
from .devices import infer_cluster_platform
from .sharded import ShardedFunction

# JAX does not guarantee that these custom calls are stable, so export must allow them explicitly.
_CUDNN_CALLS = "__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"


def export(plan: Plan, platform: str | None = None) -> jax.export.Exported:
    """Exports the program of `plan`. No devices are needed.

    Args:
        plan: A single-stage plan.
        platform: cpu, cuda, rocm or tpu. Defaults to the cluster's.

    Returns:
        The exported function. If the arguments or results contain custom pytree nodes, it accepts
        and returns flat lists of arrays.

    Raises:
        ShardplanError: `plan` is a pipeline, or has a host callback or an op that JAX can't export.

    >>> import shardplan
    >>> x = jax.ShapeDtypeStruct((4096, 4096), "float32")
    >>> export(shardplan.plan(lambda x: x @ x, x, cluster="h100:8")).nr_devices
    8
    """
    if plan.stages > 1:
        raise ShardplanError(
            f"a pipeline of {plan.stages} stages is several programs, and jax.export takes one; "
            "plan with one stage (stages=1, or --stages 1), or save a plan file"
        )
    for kernel, _ in plan.schedule.iter_kernels():
        if isinstance(kernel.node.op, Callback | Print):
            raise ShardplanError(
                f"{kernel.node.op.name} at {kernel.node.source} calls back into Python, which "
                "jax.export cannot serialize; remove it, or save a plan file"
            )
    automatic = (jax.sharding.AxisType.Auto,) * len(plan.matrix.sizes)
    mesh = jax.sharding.AbstractMesh(plan.matrix.sizes, plan.matrix.names, automatic)
    sharded, traced = ShardedFunction(plan, mesh), plan.traced
    shapes = list(map(to_shape_struct, traced.argument_avals, sharded.inputs))
    out_shardings: list[NamedSharding] = sharded.outputs
    if needs_flat_export(plan):
        step, args = jax.jit(sharded.call_flat, out_shardings=out_shardings), shapes
    else:
        step = jax.jit(sharded.__call__, out_shardings=traced.result_tree.unflatten(out_shardings))
        args = traced.argument_tree.unflatten(shapes)
    allowed = list(map(jax.export.DisabledSafetyCheck.custom_call, _CUDNN_CALLS))
    platforms = [platform or infer_cluster_platform(plan.cluster)]
    try:
        return jax.export.export(step, platforms=platforms, disabled_checks=allowed)(*args)
    except ValueError as error:  # For example, an FFI call without a stability guarantee.
        raise ShardplanError(f"jax.export rejects the program; save a plan file. {error}") from None


def needs_flat_export(plan: Plan) -> bool:
    """A serialized program supports only tuples, lists and dicts with string keys."""
    return not all(map(_is_serializable, (plan.traced.argument_tree, plan.traced.result_tree)))


def _is_serializable(tree: TreeDef) -> bool:
    plain = to_builtin_tree(tree)
    keys = (getattr(key, "key", "") for path, _ in jax.tree.leaves_with_path(plain) for key in path)
    return jax.tree.structure(plain) == tree and all(isinstance(key, str) for key in keys)
