"""The arithmetic time of a matmul, including the quantization of its shape into tiles."""

from typing import Any, NamedTuple

import numpy as np

from ..cluster import Device

# The library has kernels for the full tile, and for these halvings of its height and its width.
_HALVINGS = np.array([(0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (0, 3), (3, 0)])
# With fewer tiles than cores, the library also splits the contracted dimension (split-K).
_SPLIT_COUNTS = np.array([1, 2, 4, 8, 16, 32, 64])
# A core processes the contracted dimension in multiples of this.
_DEPTH_STEP = 32
# The partial results of split-K are float32.
_PARTIAL_ITEMSIZE = 4


class MatmulShape(NamedTuple):
    """`batch` matmuls of rows x depth by depth x columns. A size may be an array of sizes."""

    batch: Any
    rows: Any
    columns: Any
    depth: Any


def estimate_matmul_seconds(
    device: Device, shape: MatmulShape, flop_rate: float, bandwidth: float, itemsize: float
) -> np.ndarray:
    """`flop_rate` is that of a very large matmul, and `itemsize` that of the result."""
    batch, rows, columns, depth = (np.asarray(size, float) for size in shape)
    if device.systolic_side:
        return (
            2
            * batch
            * _count_systolic_steps(rows, columns, depth, device.systolic_side)
            / flop_rate
        )
    if not device.cores:
        return 2 * batch * rows * columns * depth / flop_rate
    # The last two axes enumerate the library's kernels.
    batch, rows, columns, depth = (x[..., None, None] for x in (batch, rows, columns, depth))
    height, width = (device.tile / 2**_HALVINGS).T[..., None]
    tile_count = batch * np.ceil(rows / height) * np.ceil(columns / width) * _SPLIT_COUNTS
    # A core computes one tile at a time, so the last wave takes as long as a full one.
    slot_count = _round_up(tile_count, device.cores)
    # Only the full tile is compute-bound. A smaller one is bound by loading its two operands.
    area = device.tile * (height + width) / 2
    arithmetic = slot_count * 2 * area * _round_up(depth / _SPLIT_COUNTS, _DEPTH_STEP) / flop_rate
    # The tiles of a wave finish together, so their writes do not overlap arithmetic.
    written = batch * rows * columns * (itemsize + 2 * _PARTIAL_ITEMSIZE * (_SPLIT_COUNTS - 1))
    return (arithmetic + written / bandwidth).min(axis=(-2, -1))


def _count_systolic_steps(rows: Any, columns: Any, depth: Any, side: int) -> np.ndarray:
    """One operand is stationary, in `side` x `side` blocks, and the other's rows stream through."""
    padded_area = np.minimum(_round_up(columns, side) * rows, _round_up(rows, side) * columns)
    return padded_area * _round_up(depth, side)


def _round_up(size: Any, multiple: int) -> np.ndarray:
    return np.ceil(size / multiple) * multiple
