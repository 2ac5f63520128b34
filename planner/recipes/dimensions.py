"""Classifies a graph's dimensions as batch, sequence or tensor-parallel features.

Dimensions that share a factor in some op form one group. The arguments' roles label the groups.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import StrEnum

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ...frontends.roles import Role
from ...graph import Node, Value
from ...graph.analysis.linked_dims import list_factor_dims, list_linked_dims
from ...graph.analysis.liveness import Liveness
from ...ops_info.families.movement.shapes import Reshape


class DimensionKind(StrEnum):
    BATCH = "the batch"
    SEQUENCE = "the sequence"
    FEATURES = "heads or hidden units"


class Dimensions:
    def __init__(self, liveness: Liveness, roles: Sequence[Role | None]) -> None:
        self._groups = _group_dimensions(liveness)
        self.roles = dict(zip(liveness.graph.body.arguments, roles, strict=True))
        self._weights = [x for x, role in self.roles.items() if role is Role.WEIGHTS]
        self._weight_groups = {self._groups[x][i:] for x in self._weights for i in (0, 1)}
        batches = [self._groups[x] for x, role in self.roles.items() if role is Role.BATCH]
        self._kinds = {dims[1]: DimensionKind.SEQUENCE for dims in batches if len(dims) == 2}
        rows = self._find_microbatch_groups({dims[0] for dims in batches if dims}, liveness)
        self._kinds |= dict.fromkeys(rows, DimensionKind.BATCH)
        matmuls = [node for node in liveness.runs if node.op.is_matmul]
        self._kinds |= dict.fromkeys(self._select_feature_groups(matmuls), DimensionKind.FEATURES)

    def classify_factors(self, node: Node) -> tuple[DimensionKind | None, ...]:
        """Returns one kind per factor of `node`."""
        return tuple([self._kinds.get(group) for group in self._get_factor_groups(node)])

    def classify_dims(self, value: Value) -> list[DimensionKind | None]:
        """Returns one kind per dimension of `value`."""
        return [self._kinds.get(group) for group in self._groups[value]]

    def is_like_weight(self, value: Value) -> bool:
        """True for a weight, its gradient, its optimizer state, and a per-layer slice of these."""
        return bool(value.type.rank) and self._groups.get(value) in self._weight_groups

    def _find_microbatch_groups(self, batches: set[int], liveness: Liveness) -> set[int]:
        """After a reshape into microbatches, the batch is the row dimension of a microbatch."""
        count, row_groups = liveness.graph.rewrites.microbatches, defaultdict(set)
        for node in liveness.runs if count > 1 else ():
            if isinstance(node.op, Reshape) and (dims := self._groups.get(node.inputs[0])):
                size, *rest = node.op.inputs[0].shape
                if dims[0] in batches and node.op.outputs[0].shape == (count, size // count, *rest):
                    row_groups[dims[0]].add(self._groups[node.outputs[0]][1])
        return {rows for batch in batches for rows in row_groups.get(batch, [batch])}

    def _get_factor_groups(self, node: Node) -> list[int]:
        groups, operands = [-1] * len(node.op.factors), (*node.inputs, *node.outputs)
        for factor, operand, dim in list_factor_dims(node.op):
            if dims := self._groups.get(operands[operand]):
                groups[factor] = dims[dim]
        return groups

    def _select_feature_groups(self, matmuls: list[Node]) -> set[int]:
        """Selects one group per matmul weight, largest first, as Megatron shards them.

        The group that most weights share is the residual stream, which stays replicated.
        """
        sizes: dict[int, int] = {}
        shared: Counter[int] = Counter()
        for weight in self._weights:
            sizes.update(zip(self._groups[weight], weight.type.shape))
            shared.update(set(self._groups[weight]) if weight.type.rank > 1 else ())
        neighbors = defaultdict(set)
        for groups in {tuple(self._get_factor_groups(node)) for node in matmuls}:
            for group in groups:
                neighbors[group].update(groups)
        stream = max((f for f in shared if f in neighbors), key=shared.__getitem__, default=None)
        excluded = {stream if shared[stream or 0] > 2 else None, *self._kinds}
        chosen: set[int] = set()
        for group in sorted(sizes, key=lambda group: -sizes[group]):
            if group in neighbors and group not in excluded and not neighbors[group] & chosen:
                chosen.add(group)
        # An embedding table is in no matmul. Its rows are sharded like the output layer's.
        lengths = {sizes[group] for group in chosen}
        tables = [self._groups[weight] for weight in self._weights if weight.type.rank == 2]
        rows = {rows for rows, width in tables if width in excluded and rows not in neighbors}
        return chosen | {group for group in rows - excluded if sizes[group] in lengths}


def _group_dimensions(liveness: Liveness) -> dict[Value, tuple[int, ...]]:
    """Returns a group id for each dimension of each non-constant value."""
    values = list(liveness.definition_times)
    starts = list(itertools.accumulate((x.type.rank for x in values), initial=0))
    value_offsets, links = dict(zip(values, starts)), []
    for node in liveness.runs:
        offsets = [value_offsets.get(x) for x in (*node.inputs, *node.outputs)]
        for linked_dims in list_linked_dims(node.op):
            links += itertools.pairwise(
                [i + dim for x, dim in linked_dims if (i := offsets[x]) is not None]
            )
    ends = np.array(links, int).reshape(-1, 2).T
    matrix = coo_array((np.ones(len(links)), tuple(ends)), shape=(starts[-1] + 1,) * 2)
    labels = connected_components(matrix, directed=False)[1].tolist()
    return {x: tuple(labels[i : i + x.type.rank]) for x, i in value_offsets.items()}
