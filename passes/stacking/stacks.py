"""Replaces equal, independent subgraphs by one with a leading dimension, if that is faster.

A plan shards tensors, so it cannot assign one matrix to one device, but it can shard a stack of
matrices that way. The search can still select any other sharding of the subgraphs.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import networkx as nx

from ...cluster import Cluster
from ...frontends.jaxprs import JaxprReader
from ...graph.builder import BlockBuilder
from ...graph.evaluation import run_ops
from ...graph.ir import Block, ControlFlowKind, ControlFlowNode, Graph, Node, Value
from ...graph.mutable_graph import ControlFlowOp, MutableGraph, Region, copy_ops
from ...graph.sources import named_as
from ...layouts import Array, TensorType
from ...layouts.dtypes import is_key
from ...ops_info import PRIMITIVES
from .estimates import StackingCosts, StackingEstimate
from .subgraphs import BlockOp, Dataflow, Subgraph

# The estimates are rough, so stacking must save a fifth of the subgraphs' time, and at least the
# fraction of the step time that the search treats as significant.
_MAX_TIME_RATIO = 0.8
_MIN_STEP_FRACTION = 0.001


class _Stack(NamedTuple):
    """`body` replaces the ops at `positions`, and computes `outputs` from `inputs`."""

    positions: list[int]
    inputs: list[Value]
    outputs: list[Value]
    body: Region


def stack_subgraphs(graph: Graph, cluster: Cluster) -> Graph:
    if cluster.devices == 1:
        return graph
    estimates, stacks = StackingCosts(cluster), {}
    step_seconds = functools.cache(lambda: estimates.estimate_even_seconds(graph.body.ops))
    for block, runs in graph.body.walk_blocks():
        dataflow = Dataflow(block)
        for subgraphs, stacking in _select_groups(dataflow, estimates):
            if (
                stacking.original_seconds - stacking.stacked_seconds
            ) * runs > _MIN_STEP_FRACTION * step_seconds():
                stacks.setdefault(block, (dataflow, []))[1].extend(
                    _build_stacks(dataflow, subgraphs, stacking)
                )
    if not stacks:
        return graph
    mutable_graph, replacements = MutableGraph(graph), {}
    for block, region in _pair_blocks_with_regions(graph.body, mutable_graph.body):
        if block in stacks:
            replacements |= _insert_stacks(*stacks[block], region, mutable_graph.copies)
    mutable_graph.replace_uses(replacements)
    return mutable_graph.build_graph()


def _select_groups(
    dataflow: Dataflow, estimates: StackingCosts
) -> list[tuple[list[Subgraph], StackingEstimate]]:
    """Disjoint groups of equal subgraphs, selected greedily by estimated gain."""

    def estimate_stacking(subgraphs: Sequence[Subgraph], count: int) -> StackingEstimate | None:
        first, values = subgraphs[0], dataflow.list_results(subgraphs[0])
        ops = [dataflow.ops[i] for i in first.positions]
        if not all(map(_can_vmap, ops)):
            return None
        moved = [*itertools.compress(first.inputs, _find_differing_inputs(subgraphs))]
        stacking = estimates.estimate_stacking(
            ops, moved + [values[k] for k in dataflow.find_exported_indices(subgraphs)], count
        )
        return (
            stacking
            if moved and stacking.stacked_seconds < _MAX_TIME_RATIO * stacking.original_seconds
            else None
        )

    candidates = [
        (stacking.original_seconds - stacking.stacked_seconds, components)
        for components in dataflow.find_similar_components()
        if (
            stacking := estimate_stacking(
                _find_largest_equal_group(
                    dataflow, [*map(dataflow.extend_component, components[:3])]
                ),
                len(components),
            )
        )
    ]
    claimed: set[int] = set()
    chosen = []
    for _, components in sorted(candidates, key=lambda entry: -entry[0]):
        equal = defaultdict(list)
        for subgraph in (
            dataflow.extend_component(component)
            for component in components
            if component.members[0] not in claimed
        ):
            if claimed.isdisjoint(subgraph.positions):
                equal[dataflow.compute_signature(subgraph)].append(subgraph)
        for subgraphs in equal.values():
            positions = [i for subgraph in subgraphs for i in subgraph.positions]
            is_disjoint = len({*positions} - claimed) == len(positions)
            if is_disjoint and (stacking := estimate_stacking(subgraphs, len(subgraphs))):
                claimed.update(positions)
                chosen.append((subgraphs, stacking))
    return chosen


def _find_largest_equal_group(dataflow: Dataflow, subgraphs: list[Subgraph]) -> list[Subgraph]:
    signatures = list(map(dataflow.compute_signature, subgraphs))
    most_common = max(signatures, key=signatures.count)
    return [
        subgraph for subgraph, signature in zip(subgraphs, signatures) if signature == most_common
    ]


def _find_differing_inputs(subgraphs: Sequence[Subgraph]) -> list[bool]:
    """For each input, whether it must be stacked. The subgraphs share the others."""
    return [len({*values}) > 1 for values in zip(*(subgraph.inputs for subgraph in subgraphs))]


def _can_vmap(operation: BlockOp, in_branch: bool = False) -> bool:
    """Whether `jax.vmap` preserves the op's results, pins and sharding rule."""
    if isinstance(operation, Node):
        op = operation.op
        is_known = op.name in PRIMITIVES or op.name == "roll"
        is_plain = not (op.has_effects or op.computes_on_host or operation.pins)
        return is_known and is_plain and all(map(_can_stack, (*op.inputs, *op.outputs)))
    # Under vmap every branch runs, and a while loop in an unselected branch might not terminate.
    if operation.kind is ControlFlowKind.BARRIER or (
        in_branch and operation.kind is ControlFlowKind.WHILE
    ):
        return False
    in_branch |= operation.kind is ControlFlowKind.COND
    return all(_can_vmap(inner, in_branch) for block in operation.blocks for inner in block.ops)


def _can_stack(tensor: TensorType) -> bool:
    if is_key(tensor.dtype):  # Only threefry yields the same bits under vmap.
        return str(tensor.dtype) == "key<fry>"
    return not tensor.on_host and jax.dtypes.canonicalize_dtype(tensor.dtype) == tensor.dtype


def _build_stacks(
    dataflow: Dataflow, subgraphs: list[Subgraph], stacking: StackingEstimate
) -> list[_Stack]:
    differs, exported = _find_differing_inputs(subgraphs), dataflow.find_exported_indices(subgraphs)
    first, reader = subgraphs[0], JaxprReader()
    shared = [x for x, stacked in zip(first.inputs, differs) if not stacked and x.constant is None]
    stacked = [*itertools.compress(first.inputs, differs)]
    ops, values = [dataflow.ops[i] for i in first.positions], dataflow.list_results(first)

    @functools.cache
    def build_body(count: int) -> Region:
        def run_subgraph(shared_arrays: list[Array], inputs: list[Array]) -> list[Array]:
            arrays = dict(zip([*shared, *stacked], [*shared_arrays, *inputs]))
            return run_ops(ops, arrays, [values[k] for k in exported])

        def run_stack(shared_arrays: list[Array], columns: list[list[Array]]) -> list[Array]:
            # Pad with copies of the last input: zeros might be singular or never converge.
            padding_count = -count % stacking.shard_count
            with named_as(ops[0].source):
                inputs = [jnp.stack([*column, *column[-1:] * padding_count]) for column in columns]
            results = jax.vmap(run_subgraph, (None, 0))(shared_arrays, inputs)
            with named_as(ops[-1].source):
                return [y for result in results for y in jnp.unstack(result)[:count]]

        shared_arrays = [jax.ShapeDtypeStruct(*x.type) for x in shared]
        columns = [[jax.ShapeDtypeStruct(*x.type)] * count for x in stacked]
        return _convert_jaxpr(jax.make_jaxpr(run_stack)(shared_arrays, columns), reader)

    stacks = []
    for start in range(0, len(subgraphs), stacking.max_stack_size):
        group = subgraphs[start : start + stacking.max_stack_size]
        columns = itertools.compress(zip(*(subgraph.inputs for subgraph in group)), differs)
        results = list(zip(*map(dataflow.list_results, group)))
        try:
            region = build_body(len(group))
        except NotImplementedError:  # Some op has no rule for `jax.vmap`.
            return []
        positions = [i for subgraph in group for i in subgraph.positions]
        inputs = [*shared, *itertools.chain(*columns)]
        stacks.append(_Stack(positions, inputs, [y for k in exported for y in results[k]], region))
    return stacks


def _convert_jaxpr(jaxpr: Any, reader: JaxprReader) -> Region:
    block = BlockBuilder()
    arguments = [Value(TensorType(x.shape, x.dtype)) for x in jaxpr.in_avals]
    results = reader.read_jaxpr(jaxpr, arguments, block, None)
    return MutableGraph(block.build_subgraph(arguments, results)).body


def _pair_blocks_with_regions(block: Block, region: Region) -> list[tuple[Block, Region]]:
    """Pairs each block with its region in an unedited mutable graph."""
    pairs = [(block, region)]
    for control, control_op in zip(block.ops, region.ops, strict=True):
        if isinstance(control, ControlFlowNode) and isinstance(control_op, ControlFlowOp):
            for inner in zip(control.blocks, control_op.regions, strict=True):
                pairs += _pair_blocks_with_regions(*inner)
    return pairs


def _insert_stacks(
    dataflow: Dataflow, stacks: list[_Stack], region: Region, copies: dict[Value, Value]
) -> dict[Value, Value]:
    """Schedules each stack after its inputs and before its users. Returns the replacements.

    The old ops remain, and become dead code once their results are replaced.
    """
    leaders = {i: stack.positions[0] for stack in stacks for i in stack.positions}
    ops = {i: [operation] for i, operation in enumerate(region.ops) if i not in leaders}
    replacements: dict[Value, Value] = {}
    for positions, inputs, outputs, body in stacks:
        values = dict(zip(body.arguments, (copies.get(x, x) for x in inputs), strict=True))
        old = [region.ops[i] for i in positions]
        ops[positions[0]] = [*copy_ops(body.ops, values), *old]
        replacements.update(
            (copies[y], values.get(new, new)) for y, new in zip(outputs, body.results)
        )
    order = nx.DiGraph()
    order.add_nodes_from(ops)
    edges = (
        (leaders.get(i, i), leaders.get(j, j))
        for i, js in enumerate(dataflow.successors)
        for j in js
    )
    order.add_edges_from((i, j) for i, j in edges if i != j)
    region.ops = [
        operation for i in nx.lexicographical_topological_sort(order) for operation in ops[i]
    ]
    return replacements
