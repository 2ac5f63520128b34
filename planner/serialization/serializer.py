"""Converts a plan to a plan file document."""

import functools
import importlib.metadata
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from ...frontends.fingerprint import compute_fingerprint
from ...frontends.tracing import Traced
from ...graph import Block, Graph, Node, Value
from ...graph.ir import Rewrites
from ...layouts import TensorType
from ...passes.pipeline.stacks import StagePlacement
from ..placement import Leaves
from ..scheduled_plan import ScheduledPlan
from .file_format import (
    FORMAT,
    VERSION,
    LeafRecord,
    OpRecord,
    PlanDocument,
    PlanMetrics,
    SavedPipeline,
    SavedRewrites,
)
from .saved_plan import SavedPlan
from .trees import to_builtin_tree


def serialize_plan(plan: ScheduledPlan) -> SavedPlan:
    (strategies, storage_layouts), graph = plan.decisions.sharding, plan.graph
    format_layout = functools.cache(lambda layout: layout and layout.to_string(plan.matrix))

    def iter_leaf_fields(names: Sequence[str], flat: Leaves) -> Iterator[dict[str, Any]]:
        placements = flat.placements or itertools.repeat(StagePlacement(()))
        for name, tensor, layout, (stages, dim) in zip(names, flat.types, flat.layouts, placements):
            fields = {"name": name, "type": format_type(tensor), "layout": format_layout(layout)}
            yield fields | {"stages": stages, "stage_dim": dim}

    indices: dict[tuple[Any, ...], int] = {}
    order = []
    for node in list_inner_nodes(graph):
        strategy, output_storage = strategies[node], tuple(map(storage_layouts.get, node.outputs))
        sides = strategy.inputs, strategy.outputs, output_storage if any(output_storage) else ()
        record = *compute_identity(node), *(tuple(map(format_layout, side)) for side in sides)
        order.append(indices.setdefault(record, len(indices)))
    arguments = iter_leaf_fields(graph.argument_names, plan.arguments)
    document = PlanDocument(
        format=FORMAT,
        version=VERSION,
        written_by=get_library_versions(),
        fingerprint=compute_fingerprint(plan.traced.jaxpr),
        figures=PlanMetrics(**{name: getattr(plan, name) for name in PlanMetrics.model_fields}),
        cluster=plan.cluster.to_dict(),
        memory_limit=min(plan.memory_limit, sys.float_info.max),  # JSON has no infinity.
        memory_target=min(plan.decisions.memory_target, sys.float_info.max),
        mesh=list(zip(plan.matrix.names, plan.matrix.sizes)),
        padding=sorted(graph.padding.items()),
        retained_bytes=min(plan.decisions.retained_bytes, sys.float_info.max),
        may_use_rings=plan.decisions.may_use_rings,
        rewrites=_serialize_rewrites(graph.rewrites),
        pipeline=SavedPipeline(**fields) if (fields := plan.describe_pipeline()) else None,
        argument_tree=repr(to_builtin_tree(plan.traced.argument_tree)),
        result_tree=repr(to_builtin_tree(plan.traced.result_tree)),
        arguments=[
            LeafRecord(**fields, kept=format_layout(storage_layouts.get(value)), weak=weak)
            for fields, value, weak in zip(
                arguments, graph.body.arguments, list_weak_types(plan.traced)
            )
        ],
        results=[
            LeafRecord(**fields)
            for fields in iter_leaf_fields(list_result_names(plan.traced), plan.results)
        ],
        ops=[OpRecord(**dict(zip(OpRecord.model_fields, record))) for record in indices],
        order=order,
    )
    return SavedPlan(
        document.model_copy(update={"checksum": document.compute_checksum()}), "the plan"
    )


def _serialize_rewrites(rewrites: Rewrites) -> SavedRewrites:
    by_run = itertools.groupby(enumerate(sorted(rewrites.recomputed)), lambda x: x[1] - x[0])
    runs = [[position for _, position in run] for _, run in by_run]
    return SavedRewrites.model_validate(
        rewrites._asdict() | {"recomputed": [(r[0], len(r)) for r in runs]}
    )


@functools.cache
def get_library_versions() -> dict[str, str]:
    """Returns the versions of the libraries that determine how a function is traced."""
    try:
        return {"shardplan": importlib.metadata.version("shardplan"), "jax": jax.__version__}
    except importlib.metadata.PackageNotFoundError:  # A checkout that was never installed.
        return {"shardplan": "unknown", "jax": jax.__version__}


def list_inner_nodes(graph: Graph) -> list[Node]:
    """Lists nodes in program order, including block arguments other than the function's."""

    def walk_block(block: Block) -> Iterator[Node]:
        for op in block.ops:
            if isinstance(op, Node):
                yield op
                continue
            yield from (slot.node for slot in op.inputs)
            for inner in op.blocks:
                yield from (x.producer.node for x in inner.arguments if x.producer)
                yield from walk_block(inner)
                yield from (slot.node for slot in inner.results)

    return list(dict.fromkeys(walk_block(graph.body)))


def compute_identity(node: Node) -> tuple[Any, ...]:
    """Returns the key that is compared with `OpRecord.identity`."""
    types = (tuple(map(format_type, side)) for side in (node.op.inputs, node.op.outputs))
    return node.op.name, tuple(map(_get_producer_name, node.inputs)), *types


def _get_producer_name(value: Value) -> str:
    return value.producer.node.op.name if value.producer else "constant"


@functools.lru_cache(maxsize=4096)
def format_type(tensor: TensorType) -> str:
    name = "float0" if tensor.dtype == jax.dtypes.float0 else tensor.dtype.name
    return f"{name}[{','.join(map(str, tensor.shape))}]"


def list_weak_types(traced: Traced) -> list[bool]:
    return [aval.weak_type for aval in traced.argument_avals]


def list_result_names(traced: Traced) -> list[str]:
    numbered = traced.result_tree.unflatten(range(traced.result_tree.num_leaves))
    return [
        f"result{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(numbered)
    ]
