"""Aggregate sizes of a model's matmuls, for estimating pipeline shapes."""

import statistics
from collections import Counter
from typing import NamedTuple

from ...passes.remat.choice import RecomputationSearch


class ModelSizes(NamedTuple):
    """Counts only matmuls with a weight. Activation sizes are for the global batch."""

    batch_size: int
    argument_bytes: int
    weight_bytes: float
    matmul_count: float  # In the forward pass.
    layer_count: int
    activation_bytes: float  # The sum over matmuls of the smaller activation, input or output.
    median_activation_bytes: float  # The median of that activation's size.
    operand_bytes: float  # The operands of the weight gradients.
    is_training: bool
    is_stacked: bool

    @classmethod
    def from_analysis(cls, analysis: RecomputationSearch) -> "ModelSizes":
        residuals = analysis.residuals
        graph, runs = residuals.graph.graph, residuals.def_use.count_runs
        weight_bytes = activation_bytes = operand_bytes = reuse_count = 0.0
        activation_sizes, seen, op_counts = [], set(), Counter()
        for i in residuals.matmuls:
            node = residuals.nodes[i]
            if not (weight := analysis.find_weight(node)):
                continue
            operand_sizes = [
                x.type.nbytes for x in (*node.inputs[:2], *node.outputs) if x is not weight
            ]
            activation_bytes += min(operand_sizes) * runs(i)
            if weight in seen:
                reuse_count += runs(i)
            else:
                seen.add(weight)
                activation_sizes.append(min(operand_sizes))
                operand_bytes += sum(operand_sizes) * runs(i)
                weight_bytes += weight.type.nbytes * runs(i)
                op_counts[node.op] += int(runs(i))
        tensors = [x.type for x in graph.body.arguments]
        return cls(
            analysis.batch_size,
            graph.argument_bytes,
            weight_bytes,
            op_counts.total(),
            min((count for count in op_counts.values() if count > 1), default=1),
            activation_bytes,
            statistics.median_high(activation_sizes) if activation_sizes else 0,
            operand_bytes,
            reuse_count > op_counts.total() / 3,
            any(x.rank > 2 and x.nbytes > 2 * analysis.max_weight_bytes for x in tensors),
        )
