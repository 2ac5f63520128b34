"""Time estimates that decide whether to stack equal subgraphs."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from ...cluster import Cluster, Collective
from ...cost_model import CostModel
from ...graph.analysis.linked_dims import list_factor_dims, list_linked_dims
from ...graph.ir import Node, Value
from ...ops_info import Cut, Fusion, OpInfo
from ...ops_info.kernel_costs import estimate_op_seconds
from .subgraphs import BlockOp, is_heavy

# A device batches small subgraphs up to this many bytes, so that they share kernel launches.
_BYTES_PER_DEVICE = 2**24
# The subgraphs of a stack are live together, and may use this fraction of the device memory.
_MEMORY_FRACTION = 1 / 8


class StackingEstimate(NamedTuple):
    """The subgraphs' time before and after stacking, with stacks of `shard_count` shards."""

    original_seconds: float
    stacked_seconds: float
    shard_count: int
    max_stack_size: int  # The maximum number of subgraphs in a stack.


def walk_nodes(steps: Sequence[BlockOp], runs: float = 1) -> Iterator[tuple[Node, float]]:
    """Yields nodes at any depth with their run counts. Block arguments have a count of 0."""
    for step in steps:
        if isinstance(step, Node):
            yield step, runs
            continue
        yield from ((slot.node, 0) for slot in step.inputs)
        for block in step.blocks:
            yield from walk_nodes(block.ops, runs * block.iteration_count)
            yield from ((slot.node, 0) for slot in block.results)


class StackingCosts:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._cost_model = cluster, CostModel(cluster)
        self._get_unsharded_seconds = functools.cache(self._estimate_unsharded_seconds)

    def estimate_even_seconds(self, steps: Sequence[BlockOp]) -> float:
        """The time if `steps` were sharded evenly over all devices, without communication."""
        seconds = sum(
            self._get_unsharded_seconds(node.op) * runs for node, runs in walk_nodes(steps)
        )
        return seconds / self._cluster.devices

    def estimate_stacking(
        self, steps: Sequence[BlockOp], boundary: Sequence[Value], count: int
    ) -> StackingEstimate:
        """For `count` subgraphs equal to `steps`, whose inputs and outputs are `boundary`."""
        devices, nodes = self._cluster.devices, list(walk_nodes(steps))
        split_seconds = functools.partial(
            self._estimate_subgraph_seconds, nodes, _group_cuts_by_dim_class(nodes)
        )
        original, nbytes = count * split_seconds(devices), sum(x.type.nbytes for x in boundary)
        stored = (step for step in steps if is_heavy(step))
        live_bytes = nbytes + sum(y.type.nbytes for step in stored for y in step.outputs)
        available_bytes = _MEMORY_FRACTION * self._cluster.device.memory
        best = StackingEstimate(original, math.inf, 1, 1)
        for shard_count in (
            n for n in range(2, min(devices, 2 * count - 1) + 1) if devices % n == 0
        ):
            round_count = math.ceil(count / shard_count)
            per_device = min(round_count, max(_BYTES_PER_DEVICE // max(live_bytes, 1), 1))
            fraction = per_device * shard_count / devices
            reshard_seconds = 2 * self._estimate_reshard_seconds(
                nbytes * fraction / 2
            )  # Inputs and outputs.
            stacked = round_count * (
                split_seconds(devices // shard_count) + reshard_seconds / per_device
            )
            if stacked <= best.stacked_seconds and live_bytes * fraction <= available_bytes:
                best = StackingEstimate(original, stacked, shard_count, shard_count * per_device)
        return best

    def _estimate_reshard_seconds(self, nbytes: float) -> float:
        """An all-to-all between sharding within and across subgraphs, plus the stacking copy."""
        collective_seconds = self._estimate_collective_seconds(
            Collective.ALL_TO_ALL, nbytes, self._cluster.devices
        )
        return collective_seconds + self._cost_model.estimate_memory_seconds(2 * nbytes)

    def _estimate_subgraph_seconds(
        self, nodes: list[tuple[Node, float]], dim_classes: list[dict[Node, Cut]], shard_count: int
    ) -> float:
        """One subgraph on `shard_count` devices: replicated, or sharded along its best class."""
        seconds = functools.cache(functools.partial(self._estimate_sharded_seconds, shard_count))
        cut = (sum(seconds(n.op, cuts.get(n)) * runs for n, runs in nodes) for cuts in dim_classes)
        return min(*cut, sum(self._get_unsharded_seconds(node.op) * runs for node, runs in nodes))

    def _estimate_sharded_seconds(self, shard_count: int, op: OpInfo, cut: Cut | None) -> float:
        """If `cut` is None, the dimension class is no factor of `op`, which gathers an operand."""
        split = self._get_unsharded_seconds(op) / math.gcd(
            math.prod(op.structure.sizes), shard_count
        )
        if cut is Cut.FREE or op.fusion is not Fusion.ALONE or not op.inputs or not op.outputs:
            return split
        if cut is Cut.SUM:
            collective_seconds = self._estimate_collective_seconds(
                Collective.ALL_REDUCE, op.outputs[0].nbytes, shard_count
            )
        else:
            collective_seconds = self._estimate_collective_seconds(
                Collective.ALL_GATHER, min(x.nbytes for x in op.inputs) / shard_count, shard_count
            )
        return split + collective_seconds

    def _estimate_unsharded_seconds(self, op: OpInfo) -> float:
        """Assumes that a loop or a reduction is fused with the producers of its inputs."""
        passes = [op.fusion is Fusion.ALONE] * len(op.inputs) + [1] * len(op.outputs)
        return estimate_op_seconds(op, self._cost_model, passes)

    def _estimate_collective_seconds(
        self, kind: Collective, nbytes: float, shard_count: int
    ) -> float:
        """For a group of `shard_count` devices on the innermost possible levels."""
        members = []
        for level in reversed(self._cluster.levels):
            members.insert(0, math.gcd(level.size, shard_count))
            shard_count //= members[0]
        return self._cost_model.estimate_collective(kind, nbytes, members).seconds


def _group_cuts_by_dim_class(nodes: list[tuple[Node, float]]) -> list[dict[Node, Cut]]:
    """For each class of dimensions that are sharded together, the nodes with one factor in it."""
    dim_classes = DisjointSet()
    for node, _ in nodes:
        operands = (*node.inputs, *node.outputs)
        for linked_dims in list_linked_dims(node.op):
            first, *others = [(operands[operand], dim) for operand, dim in linked_dims]
            for dim_key in (first, *others):
                dim_classes.add(dim_key)
                dim_classes.merge(first, dim_key)
    factors_by_class: dict[object, dict[Node, set[int]]] = {None: {}}
    for node, _ in nodes:
        operands = (*node.inputs, *node.outputs)
        for factor, operand, dim in (
            list_factor_dims(node.op) if node.op.fusion is Fusion.ALONE else ()
        ):
            if (dim_key := (operands[operand], dim)) in dim_classes:
                factors_by_class.setdefault(dim_classes[dim_key], {}).setdefault(node, set()).add(
                    factor
                )
    return [
        {
            node: node.op.factors[min(factors)].cut
            for node, factors in dim_class.items()
            if len(factors) == 1
        }
        for dim_class in factors_by_class.values()
    ]
