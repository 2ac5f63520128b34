"""Forward and backward attention, as two ops that do not materialize the scores.

`device_kernels/attention/` documents the dimension order of the operands.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ....cluster import Collective
from ....cost_model import Work
from ....device_kernels.attention import work_counts as costs
from ....device_kernels.attention.blockwise import (
    BlockwiseTileKernel,
    Gradient,
    Operand,
    get_accumulation_dtype,
)
from ....device_kernels.attention.formulas import Band, Multiplier, Scoring, make_literal
from ....device_kernels.attention.ring import (
    QUERY_DIM,
    STATISTIC_DIM,
    Operands,
    RingAttention,
    TileKernel,
    get_mirrored_dim,
    get_mirrored_dims,
    is_sent_on_ring,
)
from ....device_kernels.attention.tiling import Tiling
from ....layouts import Array, Axes, DeviceMatrix, Exchange, Group, TensorType
from ...base import OpInfo, Shard
from ...kernel import jit_kernel
from ...output_sums import derive_output_sums
from ...padded_shapes import Extents
from ...registry import from_kernel
from ...rule import Cut, Dim, Rule, factors
from ...strategy import Strategy

# Ring steps are unrolled, so a longer ring would take minutes to compile.
_MAX_RING_SIZE = 64


class AttentionConfig(NamedTuple):
    """The parameters of an attention op, other than its operand types."""

    scoring: Scoring
    has_cudnn: bool
    tile_scores: int  # The target number of scores in a tile of the blockwise kernel.
    precision: Any = None


class Attention(OpInfo):
    """Maps queries, keys, values and side inputs to the attention output and the log-sum-exp.

    The keys can be sharded only over the same mesh axes as the queries, as ring attention.
    """

    is_matmul = True
    padded_cuts = (Cut.FREE,)

    @property
    def method(self) -> AttentionConfig:
        return self.params["method"]

    @property
    def lengths(self) -> tuple[int, int]:
        """The sequence lengths of the queries and of the keys."""
        return self.inputs[0].shape[QUERY_DIM], self.inputs[1].shape[-3]

    def split_operands(self, inputs: Sequence[Any]) -> Operands:
        return Operands(inputs[0], inputs[1], inputs[2], list(inputs[3:]), [])

    def declare(self) -> Rule:
        *batch, head, group = factors(self.inputs[0].rank - 2)
        query, key = factors(2, Cut.EXCHANGE)
        rows, columns = [*batch, query, head, group, None], [*batch, key, head, None]
        statistic = [*batch, head, group, query]

        def get_side_dims(tensor: TensorType) -> list[Dim]:
            return [dim if n > 1 else None for n, dim in zip(tensor.shape, [*statistic, None])]

        operands = self.split_operands(self.inputs)
        inputs = [rows, columns, columns, *map(get_side_dims, operands.sides)]
        inputs += [statistic] * len(operands.statistics) + [rows] * 2 * bool(operands.statistics)
        outputs = self._get_output_dims(rows, columns, statistic, get_side_dims)
        for factor in (*batch, head, group):
            if any(factor not in dims for dims in outputs):
                factor.cut = Cut.SUM
        return Rule(inputs, outputs, grid=[*batch, head, group, query, key])

    def apply_padding(self, extents: Extents) -> OpInfo:
        """Pads only at the end, since masks and dropout count positions from 0."""
        return super().apply_padding({size: x for size, x in extents.items() if not x.start})

    def _get_output_dims(
        self, rows: Any, columns: Any, statistic: Any, get_side_dims: Any
    ) -> list[list[Dim]]:
        return [rows, *[statistic] * (len(self.outputs) - 1)]

    def derive_strategy(self, matrix: DeviceMatrix, axes: Sequence[Axes]) -> Strategy:
        return derive_output_sums(super().derive_strategy(matrix, axes))

    def list_strategies(
        self, matrix: DeviceMatrix, partial_inputs: Collection[int] = (), any_order: bool = False
    ) -> tuple[Strategy, ...]:
        strategies = []
        for *others, queries, keys in (
            s.axes for s in super().list_strategies(matrix, (), any_order)
        ):
            if not keys:
                strategies.append(self.derive_strategy(matrix, [*others, queries, ()]))
                shard_count = matrix.count_devices(queries)
                if 1 < shard_count <= _MAX_RING_SIZE and self.lengths[1] % shard_count == 0:
                    strategies.append(self.derive_strategy(matrix, [*others, queries, queries]))
        return tuple(strategies)

    def flops(self) -> float:
        """Excludes masked scores and recomputed ones."""
        queries, _, values = self.inputs[:3]
        heads = queries.size // queries.shape[-1] // self.lengths[0]
        widths = self._sum_head_dims(queries.shape[-1], values.shape[-1])
        return 2 * heads * self._area * widths

    @functools.cached_property
    def _area(self) -> int:
        return self.method.scoring.band.count_scores(*self.lengths)

    def _sum_head_dims(self, key_dim: int, value_dim: int) -> int:
        """The sum of the matmuls' head dimensions."""
        return key_dim + value_dim

    def list_sharded_dims(self, shard: Shard) -> tuple[str, ...]:
        *batch, head, group, queries, keys = shard.strategy.axes
        axes_by_name = {
            "batch": any(batch),
            "heads": head + group,
            "queries": queries,
            "a ring of keys": keys,
        }
        return tuple([name for name, axes in axes_by_name.items() if axes])

    def make_tiling(self, shard: Shard, with_cudnn: bool) -> Tiling:
        (queries, keys), scoring = self.lengths, self.method.scoring
        shard_count, key_shard_count = map(
            shard.strategy.matrix.count_devices, shard.strategy.axes[-2:]
        )
        # With a short window, the work is balanced without mirroring.
        is_triangle = (
            scoring.band.min_offset > -keys // 4 and 2 * scoring.band.max_offset >= queries
        )
        is_mirrored = (
            shard_count > 1 and is_triangle and queries == keys and queries % (2 * shard_count) == 0
        )
        band = scoring.band if scoring.is_certain else Band.make_full(queries, keys)
        max_length = max(queries, keys)
        if not with_cudnn:
            scores = self.method.tile_scores
            max_length = costs.choose_tile_length(shard.inputs[0], scores, scoring, self.lengths)
        return Tiling(
            queries, keys, band, shard_count, key_shard_count > 1, is_mirrored, max_length
        )

    def kernel(self, shard: Shard, *inputs: Array) -> Any:
        return jit_kernel(run_blockwise_attention)(shard, *inputs)

    def run_ring(self, shard: Shard, kernel: TileKernel, tiling: Tiling, *inputs: Array) -> Any:
        """Runs `kernel` on each of this device's tiles, at each ring step."""
        group = Group(shard.strategy.matrix, shard.strategy.axes[-2])
        return self._run_pass(
            RingAttention(kernel, tiling, group), self.split_operands(inputs), shard
        )

    def _run_pass(self, ring: RingAttention, operands: Operands, shard: Shard) -> list[Array]:
        return ring.run_forward(operands, shard.outputs)

    def exchanges(self, shard: Shard) -> list[Exchange]:
        tiling, operands = (
            self.make_tiling(shard, with_cudnn=True),
            self.split_operands(shard.inputs),
        )
        sizes = [x.nbytes for x in (operands.keys, operands.values)] * sum(map(bool, tiling.shifts))
        sizes += self._list_gradient_send_bytes(shard, tiling)
        sizes += [x.nbytes // 2 for x in self._list_swapped_types(shard, tiling)]
        return [Exchange(Collective.PERMUTE, shard.strategy.axes[-2], size) for size in sizes]

    def _list_swapped_types(self, shard: Shard, tiling: Tiling) -> list[TensorType]:
        """The inputs and outputs of which one half is swapped with the mirror device."""
        if not tiling.is_mirrored:
            return []
        *main, sides, statistics, output, cotangent = get_mirrored_dims(
            self.split_operands(shard.inputs), tiling
        )
        inputs = zip(shard.inputs, [*main, *sides, *statistics, output, cotangent])
        pairs = *inputs, *zip(shard.outputs, self._list_swapped_output_dims(tiling))
        return [x for x, dim in pairs if dim and x.rank and x.shape[dim] > 1]

    def _list_swapped_output_dims(self, tiling: Tiling) -> list[int | None]:
        return [QUERY_DIM, STATISTIC_DIM, STATISTIC_DIM]

    def _list_gradient_send_bytes(self, shard: Shard, tiling: Tiling) -> list[int]:
        return []

    def hides_exchanges(self, shard: Shard) -> bool:
        return bool(shard.strategy.axes[-1])

    def get_sizes(self, shard: Shard, with_cudnn: bool) -> costs.AttentionSizes:
        tiling = self.make_tiling(shard, with_cudnn)
        return costs.AttentionSizes(
            self.method.scoring,
            tiling,
            self.split_operands(shard.inputs),
            shard.outputs,
            self.params.get("gradients", ()),
            sum(x.nbytes for x in self._list_swapped_types(shard, tiling)),
        )

    def count_work(self, shard: Shard) -> Work:
        return costs.count_blockwise_work(self.get_sizes(shard, with_cudnn=False))


class AttentionGradient(Attention):
    """Also accepts the forward op's log-sum-exp, its output, and the output's cotangent."""

    @property
    def gradients(self) -> Sequence[Gradient]:
        return self.params["gradients"]

    def split_operands(self, inputs: Sequence[Any]) -> Operands:
        queries, keys, values, *middle, output, cotangent = inputs
        count = count_statistics(self.method.scoring)
        return Operands(queries, keys, values, middle[:-count], middle[-count:], output, cotangent)

    def _get_output_dims(
        self, rows: Any, columns: Any, statistic: Any, get_side_dims: Any
    ) -> list[list[Dim]]:
        return [
            get_side_dims(y)
            if x.operand is Operand.SIDE
            else rows
            if x.operand is Operand.QUERIES
            else columns
            for x, y in zip(self.gradients, self.outputs)
        ]

    def can_return_partial_sums(self, partial_inputs: Collection[int]) -> bool:
        return True

    def _sum_head_dims(self, key_dim: int, value_dim: int) -> int:
        return costs.sum_backward_head_dims(self.gradients, key_dim, value_dim)

    def _run_pass(self, ring: RingAttention, operands: Operands, shard: Shard) -> list[Array]:
        return ring.run_backward(operands, self.gradients, shard.outputs)

    def _list_swapped_output_dims(self, tiling: Tiling) -> list[int | None]:
        return [get_mirrored_dim(x, tiling) for x in self.gradients]

    def _list_gradient_send_bytes(self, shard: Shard, tiling: Tiling) -> list[int]:
        """They are sent at each later ring step, and finally back to their owner."""
        send_count = sum(map(bool, tiling.shifts)) + any(tiling.shifts)
        return [
            y.nbytes for x, y in zip(self.gradients, shard.outputs) if is_sent_on_ring(x, tiling)
        ] * send_count


def run_blockwise_attention(shard: Shard, *inputs: Array) -> Any:
    op: Attention = shard.op
    kernel = BlockwiseTileKernel(
        op.method.scoring, Band.make_full(*op.lengths), op.method.precision
    )
    return op.run_ring(shard, kernel, op.make_tiling(shard, with_cudnn=False), *inputs)


def count_statistics(scoring: Scoring) -> int:
    """If a huge mask value can be the maximum logit, the log-sum-exp is kept as two terms."""
    return 1 if scoring.is_certain else 2


def list_standard_gradients(scoring: Scoring, dtype: Any) -> tuple[Gradient, ...]:
    """The gradients of the queries, keys and values, if the logits are scaled scores."""
    chain = Multiplier(make_literal(scoring.scale or 0, get_accumulation_dtype(dtype)))
    return Gradient(Operand.QUERIES, chain), Gradient(Operand.KEYS, chain), Gradient(Operand.VALUES)


@functools.lru_cache(maxsize=1024)
def build_attention(method: AttentionConfig, inputs: tuple[TensorType, ...], dtype: Any) -> OpInfo:
    """Cached, so that equal attentions share one op-info, whose costs are computed once."""
    queries, _, values = inputs[:3]
    *batch, rows, heads, group, _ = queries.shape
    output = TensorType((*queries.shape[:-1], values.shape[-1]), dtype)
    statistic = TensorType((*batch, heads, group, rows), get_accumulation_dtype(queries.dtype))
    outputs = [output, *[statistic] * count_statistics(method.scoring)]
    op = from_kernel(Attention, inputs, outputs, method=method)
    op.name = "attention"
    return op


@functools.lru_cache(maxsize=1024)
def build_attention_gradient(
    method: AttentionConfig,
    inputs: tuple[TensorType, ...],
    gradients: tuple[Gradient, ...],
    outputs: tuple[TensorType, ...],
) -> OpInfo:
    op = from_kernel(AttentionGradient, inputs, outputs, method=method, gradients=gradients)
    op.name = "attention_gradient"
    return op
