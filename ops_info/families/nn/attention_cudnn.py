"""The primitives of `implementation="cudnn"`, for calls that no attention op can represent."""

from typing import Any

import numpy as np

from ....cost_model import ComputeUnit, UnitKind
from ....device_kernels.attention.formulas import Band, Scoring
from ....jax_compat.cudnn import (
    BACKWARD_PRIMITIVE,
    FORWARD_PRIMITIVE,
    OPERAND_COUNT,
    is_heads_first,
)
from ...base import OpInfo, Shard
from ...output_sums import PerOutputSums
from ...registry import primitive
from ...rule import Cut, Dim, Factor, Rule


@primitive(FORWARD_PRIMITIVE)
class CudnnAttention(OpInfo):
    """Sharded by batch and heads, except with dropout, whose random bits depend on the shape."""

    is_matmul = True
    _MATMUL_COUNT = 2

    @property
    def heads_first(self) -> bool:
        return is_heads_first(self.params)

    @property
    def lengths(self) -> tuple[int, int]:
        queries, keys = (x.shape[2 if self.heads_first else 1] for x in self.inputs[:2])
        return queries, keys

    @property
    def band(self) -> Band:
        unmasked, window = Band.make_full(*self.lengths), self.params["sliding_window_length"]
        if "CAUSAL" not in self.params["mask_type"].name:
            return unmasked
        return Band(0, min(window - 1, unmasked.max_offset) if window else unmasked.max_offset)

    @property
    def scoring(self) -> Scoring | None:
        """The equivalent scoring, if the call has at most a scale and a causal mask."""
        params, mask = self.params, self.params["mask_type"].name
        has_extra_features = (
            params["dropout_rate"] or params.get("score_mod") or params["scale"] <= 0
        )
        is_causal = mask == "CAUSAL"
        if has_extra_features or any(x.size for x in self.inputs[3:OPERAND_COUNT]):
            return None
        if not is_causal and (mask != "NO_MASK" or params["sliding_window_length"]):
            return None
        return Scoring.from_scale(float(params["scale"]), self.band, np.dtype(np.float32))

    def declare(self) -> Rule:
        is_unshardable = self.params["dropout_rate"] or self.params.get("score_mod")
        is_packed = any(x.size for x in self.inputs[6:OPERAND_COUNT])  # Packed or paged.
        batch = Factor(Cut.NEVER if is_unshardable or is_packed else Cut.FREE)
        head = Factor(Cut.NEVER if is_unshardable else Cut.FREE)
        vectors: list[Dim] = (
            [batch, head, None, None] if self.heads_first else [batch, None, head, None]
        )
        bias = [
            dim if n > 1 else None
            for n, dim in zip(self.inputs[3].shape, (batch, head, None, None))
        ]
        lengths = [[batch if x.size else None, None][: x.rank] for x in self.inputs[4:6]]
        inputs: list[Any] = (
            [vectors] * 3 + [bias, *lengths] + [[None] * x.rank for x in self.inputs[6:]]
        )
        return self._complete_rule(inputs, vectors, [batch, head, None])

    def _complete_rule(
        self, inputs: list[list[Dim]], vectors: list[Dim], log_sum: list[Dim]
    ) -> Rule:
        return Rule(inputs, [vectors, log_sum][: len(self.outputs)])

    def list_sharded_dims(self, shard: Shard) -> tuple[str, ...]:
        return tuple([name for name, axes in zip(("batch", "heads"), shard.strategy.axes) if axes])

    def flops(self) -> float:
        rows = self.lengths[0]
        return (
            2
            * self._MATMUL_COUNT
            * self.inputs[0].size
            / rows
            * self.band.count_scores(*self.lengths)
        )

    @property
    def compute_unit(self) -> ComputeUnit:
        return ComputeUnit(UnitKind.ATTENTION, (self.inputs[0].dtype,))


@primitive(BACKWARD_PRIMITIVE)
class CudnnAttentionGradient(PerOutputSums, CudnnAttention):
    """Also accepts the log-sum-exp, the attention output and its cotangent."""

    _MATMUL_COUNT = 4

    def _complete_rule(
        self, inputs: list[list[Dim]], vectors: list[Dim], log_sum: list[Dim]
    ) -> Rule:
        inputs[OPERAND_COUNT : OPERAND_COUNT + 3] = log_sum, vectors, vectors
        outputs = inputs[: len(self.outputs)]
        for factor in log_sum:
            if isinstance(factor, Factor) and factor.cut is Cut.FREE and factor not in outputs[-1]:
                factor.cut = Cut.SUM  # For the gradient of a bias that is broadcast.
        return Rule(inputs, outputs)

    @property
    def compute_unit(self) -> ComputeUnit:
        """The kernel recomputes the scores, which is a fifth matmul."""
        return super().compute_unit._replace(
            efficiency=self._MATMUL_COUNT / (self._MATMUL_COUNT + 1)
        )
