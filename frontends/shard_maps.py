"""Reads a `jax.shard_map` equation into a pinned op."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from ..errors import ShardplanError
from ..graph.ir import Graph, Pins
from ..graph.manual_region import ManualRegion
from ..jax_compat.jaxprs import collect_named_axes
from ..layouts import Layout, Pin, TensorType
from ..layouts.jax_sharding import from_mesh, from_partition_spec
from ..layouts.pins import compute_rank_runs
from ..ops_info.families.user.custom import UserKernel
from .host_memory import to_placed_type


def build_manual_region(
    equation: Any, inputs: Sequence[TensorType], body: Graph, source: object
) -> tuple[ManualRegion, Pins]:
    """The operands are replicated along the mesh axes that the call leaves automatic."""
    params = equation.params
    mesh = from_mesh(params["mesh"])
    manual = [name for name in mesh.names if name in params["newly_manual_axes"]]
    outputs = [to_placed_type(var.aval) for var in equation.outvars]

    for node in body.body.list_nodes():
        op = node.op
        if isinstance(op, UserKernel) and (
            used := sorted(collect_named_axes(op.effects) & {*mesh.names})
        ):
            raise ShardplanError(
                f"{node.source}: the kernel itself uses the mesh axis {used[0]!r}, which a "
                "plan's mesh does not have; call axis_index and collectives outside the "
                "kernel, and pass their results in"
            )

    def to_layout(spec: PartitionSpec, tensor: TensorType) -> Layout:
        if spec.unreduced:
            raise ShardplanError(
                f"{source}: shard_map has an argument or result with the unreduced {spec}, but "
                "those must be reduced; use psum inside it"
            )
        dims = from_partition_spec(PartitionSpec(*spec.partitions), tensor.rank, mesh).dims
        return Layout(tuple(tuple(a for a in axes if mesh.names[a] in manual) for axes in dims))

    layouts = list(map(to_layout, (*params["in_specs"], *params["out_specs"]), (*inputs, *outputs)))
    op_params = {"body": body, "mesh": mesh, "manual": manual, "layouts": layouts}
    pins = (Pin(tuple(compute_rank_runs(axes, mesh) for axes in x.dims)) for x in layouts)
    return ManualRegion(inputs, outputs, _reject_single_device, op_params, "shard_map"), tuple(
        enumerate(pins)
    )


def needs_original_mesh(equation: Any) -> bool:
    """Returns whether `equation` is a Pallas call whose types name a `jax.shard_map`'s mesh."""
    meshes = (var.aval.sharding.mesh for var in equation.outvars)
    return equation.primitive.name == "pallas_call" and any(mesh.manual_axes for mesh in meshes)


def wrap_with_original_types(equation: Any) -> Callable[..., Any]:
    """Returns a function of local shards that lowers `equation` with its original types."""

    def lower_equation(context: Any, *operands: Any) -> Any:
        in_avals, out_avals = ([x.aval for x in xs] for xs in (equation.invars, equation.outvars))
        typed = context.replace(avals_in=in_avals, avals_out=out_avals)
        with equation.ctx.manager:
            results = mlir.lower_fun(equation.primitive.bind)(typed, *operands, **equation.params)
        context.set_tokens_out(typed.tokens_out)
        return results

    types = [ShapedArray(var.aval.shape, var.aval.dtype) for var in equation.outvars]
    return lambda *arrays: _lowered_by_p.bind(
        *arrays,
        lowering=lower_equation,
        types=tuple(types),
        its_effects=frozenset(equation.effects),
    )


def _reject_single_device(*inputs: Any) -> Any:
    raise ShardplanError("a jax.shard_map cannot run on one device")


_lowered_by_p = Primitive("shardplan_lowered_by")
_lowered_by_p.multiple_results = True
_lowered_by_p.def_effectful_abstract_eval(lambda *_, types, its_effects, **__: (types, its_effects))
mlir.register_lowering(_lowered_by_p, lambda context, *xs, lowering, **_: lowering(context, *xs))
