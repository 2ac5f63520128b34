"""Partitions values into saved and recomputed by a minimum cut, for a given memory penalty.

Costs are in bytes of memory traffic, so that a matmul and a copy are comparable.
"""

import functools
from collections.abc import Collection

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from ...cluster import Cluster
from ...cost_model import CostModel, KernelWork
from ...graph.ir import Node, Value
from ...ops_info import Fusion
from ...ops_info.kernel_costs import estimate_op_seconds
from .residuals import Residuals

_SOURCE, _SINK = 0, 1
# SciPy's capacities are 32-bit integers.
_TOTAL_CAPACITY, _INFINITE_CAPACITY = 2**29, 2**30
# A fused op is almost free. This fraction of its bytes breaks ties against long chains of them.
_FUSED_COST_FRACTION = 0.05
# A separate kernel reads about two operands and writes one, which a matmul then reads again.
_UNFUSED_PASSES = 4
# A weight that is cast again must be gathered again, which costs about as much as a matmul.
_REGATHER_PASSES = 20
# Elementwise arithmetic runs this many times slower than a matmul's.
_VECTOR_SLOWDOWN = 30


class MinCutProblem:
    """Nodes on the sink's side are recomputed. Values on that side are used after the boundary."""

    def __init__(self, residuals: Residuals, cluster: Cluster) -> None:
        self._residuals, self._cluster = residuals, cluster
        self._cost_model = cost_model = CostModel(cluster)
        self._estimate_op_seconds = functools.cache(lambda op: estimate_op_seconds(op, cost_model))
        self.recompute_cost: dict[int, float] = {}
        self.save_cost: dict[Value, float] = {}  # Excludes the memory penalty.
        self.saved_bytes: dict[Value, float] = {}
        self._vertices: dict[int | Value, int] = {}
        self._infinite_edges: list[
            tuple[int, int]
        ] = []  # If the second is needed, so is the first.
        required = dict.fromkeys(residuals.late_uses)
        self._infinite_edges += [(self._get_vertex(value), _SINK) for value in required]
        for i in reversed(range(residuals.boundary)):
            node = residuals.nodes.get(i)
            if node and any(y in required for y in node.outputs) and self._is_clonable(i, node):
                self.recompute_cost[i] = self._estimate_recompute_cost(
                    i, node
                ) * self._count_copies(i)
                self._get_vertex(i)
                for value in (x for x in node.inputs if x.constant is None):
                    required[value] = None
                    self._infinite_edges.append((self._get_vertex(value), self._get_vertex(i)))
        for value in required:
            self._record_save_cost(value)

    def _get_vertex(self, key: int | Value) -> int:
        return self._vertices.setdefault(key, len(self._vertices) + 2)

    def _count_copies(self, position: int) -> float:
        return self._residuals.def_use.compute_lifetime(
            position, self._residuals.boundary
        ).copy_count

    def _is_outside_loop(self, position: int) -> bool:
        """Whether the boundary is inside a loop that does not contain `position`."""
        def_use, boundary = self._residuals.def_use, self._residuals.boundary
        return def_use.compute_lifetime(position, boundary).used < boundary

    def _is_clonable(self, position: int, node: Node) -> bool:
        return node.op.can_recompute and not self._is_outside_loop(position)

    def _estimate_recompute_cost(self, position: int, node: Node) -> float:
        residuals, cost_model, op = self._residuals, self._cost_model, node.op
        if op.fusion is not Fusion.LOOP:
            return cost_model.to_memory_bytes(self._estimate_op_seconds(op))
        written = sum(y.nbytes for y in op.outputs)
        passes = _FUSED_COST_FRACTION
        if self._is_kernel_operand(node.outputs[0]):
            is_weight = node.outputs[0] in residuals.argument_values and self._cluster.devices > 1
            passes = _REGATHER_PASSES if is_weight else _UNFUSED_PASSES
        if op.is_cheap:
            return passes * written
        # The arithmetic overlaps the memory traffic of the kernel that the op is fused into.
        seconds = cost_model.estimate_arithmetic_seconds(KernelWork(op.flops() * _VECTOR_SLOWDOWN))
        exposed = max(cost_model.to_memory_bytes(seconds) - _UNFUSED_PASSES * written, 0)
        return passes * written + exposed

    def _is_kernel_operand(self, value: Value) -> bool:
        """Whether an op after the boundary needs `value` in memory."""
        residuals = self._residuals
        for use in residuals.def_use.uses[value]:
            fusion = residuals.def_use.get_fusion(use)
            if fusion is Fusion.VIEW and self._is_kernel_operand(residuals.nodes[use].outputs[0]):
                return True
            if fusion is Fusion.ALONE and use >= residuals.boundary:
                return True
        return False

    def _record_save_cost(self, value: Value) -> None:
        residuals = self._residuals
        def_use, definition = residuals.def_use, residuals.def_use.definitions[value]
        copies = self._count_copies(definition)
        nbytes = value.type.nbytes * copies
        late_uses = residuals.late_uses.get(value, ())
        is_result = any(def_use.ops[use] is None for use in late_uses)
        is_argument = def_use.ops[definition] is None and value in residuals.argument_values
        # Recomputing a value that is used again at once, such as the logits, would free nothing.
        idle_from = max(residuals.early_uses[value], default=definition)
        is_short_lived = (
            copies == 1
            and late_uses
            and residuals.count_matmuls_between(idle_from, late_uses[0]) < 2
        )
        is_always_live = is_result or is_argument or self._is_outside_loop(definition)
        self.saved_bytes[value] = (
            0 if is_always_live or (is_short_lived and residuals.matmuls) else nbytes
        )
        stores = (value in residuals.inlined) + 2 * (copies > 1 and not is_argument)
        is_view = (
            def_use.get_fusion(definition) is Fusion.VIEW and definition in self.recompute_cost
        )
        self.save_cost[value] = np.inf if is_view else nbytes * (1 + stores)

    def find_recomputed_nodes(
        self, penalty: float, checkpoints: Collection[Value] = ()
    ) -> frozenset[int]:
        """Returns the smallest minimum-cost set of nodes, if each saved byte costs `penalty` extra.

        The `checkpoints` are always saved, and no recomputation crosses them.
        """
        definitions, vertices = self._residuals.def_use.definitions, self._vertices
        edges = [(_SOURCE, vertices[i], c) for i, c in self.recompute_cost.items()]
        edges += [
            (vertices[definitions[x]], vertices[x], cost + penalty * self.saved_bytes[x])
            for x, cost in self.save_cost.items()
            if definitions[x] in self.recompute_cost and x not in checkpoints
        ]
        edges += [
            (_SOURCE, vertices[x], cost + penalty * self.saved_bytes[x])
            for x, cost in self.save_cost.items()
            if definitions[x] not in self.recompute_cost
        ]
        edges += [(tail, head, np.inf) for tail, head in self._infinite_edges]
        if not edges:
            return frozenset()
        tails, heads, costs = np.array(edges, float).T
        scale = _TOTAL_CAPACITY / max(costs[np.isfinite(costs)].sum(), 1)
        capacities = np.minimum(np.ceil(costs * scale), _INFINITE_CAPACITY).astype(np.int32)
        ends = np.array([tails, heads], np.int32)
        ends, unique = np.unique(ends, axis=1, return_index=True)
        size = len(vertices) + 2
        network = csr_array((capacities[unique], tuple(ends)), shape=(size, size))
        residual_network = network - maximum_flow(network, _SOURCE, _SINK).flow
        residual_network.eliminate_zeros()
        needed = set(
            breadth_first_order(residual_network.T, _SINK, return_predecessors=False).tolist()
        )
        return frozenset(i for i in self.recompute_cost if vertices[i] in needed)
