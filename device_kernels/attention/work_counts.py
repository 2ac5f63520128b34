"""The work counts of the attention kernels on the busiest device, and the choice of tile size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...cluster import Device
from ...cost_model import ComputeUnit, KernelWork, UnitKind, Work
from ...layouts import TensorType
from ..threefry import FLOPS_PER_DRAW
from .blockwise import Gradient, Operand, get_accumulation_dtype
from .formulas import RANDOM_BITS, Band, Scoring
from .ring import Operands, is_sent_on_ring
from .tiling import Tiling

# Matmuls on smaller tiles run well below the peak rate.
MIN_TILE_LENGTH = 128
# The tile table is a constant in the program, and its size is quadratic in this.
_MAX_TILES_PER_DIM = 256
# With this many tiles across a causal mask, those on the diagonal waste an eighth of the work.
_TILES_PER_BAND = 8
# Below this many head dimensions, slicing a tile's operands costs more than the skipped scores.
_MIN_HEAD_DIMS_PER_TILE = 4
# A tile's scores fill at least a CPU's cache, and writing them takes this many launch latencies.
_MIN_TILE_SCORES, _LAUNCHES_PER_TILE_WRITE = 2**19, 32


class _TileCosts(NamedTuple):
    """The costs of one blockwise tile under XLA's GPU compiler. Sizes are in score tiles."""

    small_kernels: int  # For counters, masks and statistics. These cost only their launch.
    matmul_traffic: float  # The matmuls' memory traffic.
    softmax_traffic: float
    scratch_tiles: float


_FORWARD, _BACKWARD = _TileCosts(5, 1.5, 3, 2), _TileCosts(4, 3.5, 3.5, 2.5)


class AttentionSizes(NamedTuple):
    """The types on one device. `gradients` is empty in the forward pass."""

    scoring: Scoring
    tiling: Tiling
    operands: Operands
    outputs: Sequence[TensorType]
    gradients: Sequence[Gradient]
    swapped_bytes: int

    @property
    def heads(self) -> int:
        """The number of query heads times the batch size."""
        *batch, _, heads, group, _ = self.operands.queries.shape
        return math.prod([*batch, heads, group])

    @property
    def accumulator_bytes(self) -> int:
        """The bytes of the outputs in the accumulation dtype."""
        return (
            sum(y.size for y in self.outputs)
            * get_accumulation_dtype(self.operands.queries.dtype).itemsize
        )


def choose_tile_scores(device: Device) -> int:
    launch_bytes = device.kernel_latency * device.memory_bandwidth
    return max(_MIN_TILE_SCORES, int(_LAUNCHES_PER_TILE_WRITE * launch_bytes / 4))


def choose_tile_length(
    queries: TensorType, scores: int, scoring: Scoring, lengths: tuple[int, int]
) -> int:
    """A power of two, for one device's `queries`. Masks get smaller tiles, to skip more scores."""
    width = queries.shape[-1]
    length = math.isqrt(scores * queries.shape[-4] * width // queries.size)
    if scoring.band != Band.make_full(*lengths) or scoring.checks_tiles:
        band_width = min(lengths[1], 2 * (scoring.band.max_offset - scoring.band.min_offset + 1))
        length = min(length, max(band_width // _TILES_PER_BAND, _MIN_HEAD_DIMS_PER_TILE * width))
    length = max(length, MIN_TILE_LENGTH, max(lengths) // _MAX_TILES_PER_DIM)
    return 1 << (length.bit_length() - 1)


def sum_backward_head_dims(gradients: Sequence[Gradient], key_dim: int, value_dim: int) -> int:
    """The sum of the backward matmuls' head dimensions, excluding the recomputed scores."""
    kinds = [x.operand for x in gradients]
    through_scores = any(kind is not Operand.VALUES for kind in kinds)
    score_matmuls = kinds.count(Operand.QUERIES) + kinds.count(Operand.KEYS)
    return score_matmuls * key_dim + (kinds.count(Operand.VALUES) + through_scores) * value_dim


def count_cudnn_work(sizes: AttentionSizes) -> Work:
    tiling, queries = sizes.tiling, sizes.operands.queries
    calls, area = (
        tiling.tile_count,
        tiling.band.count_scores(tiling.queries, tiling.keys) / tiling.devices,
    )
    flops = 2 * (5 if sizes.gradients else 2) * sizes.heads * area * queries.shape[-1]
    traffic = calls * 2 * sum(_count_tile_bytes(sizes)) * (2 if sizes.gradients else 1)
    kernel = KernelWork(flops, traffic, ComputeUnit(UnitKind.ATTENTION, (queries.dtype,)), calls)
    # The gradient of the queries is accumulated in float32.
    workspace = 2 * _count_tile_bytes(sizes)[0] * bool(sizes.gradients)
    if tiling.is_one_tile:
        return Work([kernel], workspace)
    overhead, scratch = _count_tiling_overhead(sizes, calls)
    return Work([kernel, *overhead, KernelWork(launch_count=4 * calls)], scratch + workspace)


def count_blockwise_work(sizes: AttentionSizes) -> Work:
    """Assumes that the tiles that are checked at run time are skipped outside the band."""
    tiling, scoring, (queries, _, values, *_) = sizes.tiling, sizes.scoring, sizes.operands
    key_dim, value_dim = queries.shape[-1], values.shape[-1]
    passes, widths = _FORWARD, key_dim + value_dim
    if sizes.gradients:
        passes, widths = (
            _BACKWARD,
            key_dim + sum_backward_head_dims(sizes.gradients, key_dim, value_dim),
        )
    count = (tiling._replace(band=scoring.band) if scoring.checks_tiles else tiling).tile_count
    scores = sizes.heads * math.prod(tiling.tile)
    tile_bytes = scores * get_accumulation_dtype(queries.dtype).itemsize
    has_dropout = any(x.name == RANDOM_BITS for formula in scoring.dropout for x in formula or ())
    operand_bytes = 2 * sum(_count_tile_bytes(sizes)) * (2.5 if sizes.gradients else 1)
    matmul_bytes = tile_bytes * passes.matmul_traffic + operand_bytes
    softmax_bytes = tile_bytes * passes.softmax_traffic + 2 * operand_bytes * tiling.is_one_tile
    matmul_unit = ComputeUnit(UnitKind.MATMUL, (queries.dtype,))
    kernels = [
        KernelWork(2 * scores * widths, matmul_bytes, matmul_unit, repeat_count=count),
        KernelWork(scores * FLOPS_PER_DRAW * has_dropout, softmax_bytes, repeat_count=count),
        KernelWork(launch_count=tiling.tile_count * passes.small_kernels),
    ]
    overhead, scratch = Work([]) if tiling.is_one_tile else _count_tiling_overhead(sizes, count)
    return Work([*kernels, *overhead], scratch + passes.scratch_tiles * tile_bytes)


def _count_tile_bytes(sizes: AttentionSizes) -> tuple[float, float]:
    """The bytes of a tile's queries and of its keys."""
    (height, width), (queries, keys, *_) = sizes.tiling.tile, sizes.operands
    return queries.nbytes * height / queries.shape[-4], keys.nbytes * width / keys.shape[-3]


def _count_tiling_overhead(sizes: AttentionSizes, count: int) -> Work:
    """Slicing operands, accumulating tile results, and buffering the arrays that are sent."""
    (rows, columns), (queries, keys, values, *_) = _count_tile_bytes(sizes), sizes.operands
    sliced = rows * (3 if sizes.gradients else 1) + 2 * columns
    written = rows + 2 * columns * bool(sizes.gradients)
    widening = get_accumulation_dtype(queries.dtype).itemsize / queries.dtype.itemsize
    per_tile = 2 * sliced + written * (1 + 2 * widening)
    send_count = len(sizes.tiling.shifts) - 1
    gradient_bytes = sum(
        y.nbytes for x, y in zip(sizes.gradients, sizes.outputs) if is_sent_on_ring(x, sizes.tiling)
    )
    traffic = count * per_tile + 2.5 * sizes.accumulator_bytes + 3 * sizes.swapped_bytes
    traffic += send_count * gradient_bytes * (2 + 3 * widening)
    in_flight = min(send_count, 2) * (keys.nbytes + values.nbytes + gradient_bytes)
    scratch = sizes.accumulator_bytes + sizes.swapped_bytes + in_flight + sliced + written
    return Work([KernelWork(0, traffic, launch_count=0)], scratch)
