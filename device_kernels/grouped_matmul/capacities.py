"""The row capacities of the buffers. Overflow rows take more time, but no more memory."""

import math
from fractions import Fraction
from typing import NamedTuple

# An expert's batch capacity relative to its mean row count. Matmuls also run on the empty rows.
CAPACITY_FACTOR = Fraction(9, 8)
# A random count is assumed to stay within this many standard deviations of its mean.
_DEVIATIONS = 4
# A matmul on up to this many rows is bound by reading its weights.
_MEMORY_BOUND_ROWS = 32
# A tile copies its expert's weights, so it moves them three times where the batch does once.
_TILE_PASSES = 3
# Above this, a tile's matmuls dominate that copy, and a longer tile only has more empty rows.
_MAX_TILE_ROWS = 2048
_MIN_TILE_ROWS = 8


class Capacities(NamedTuple):
    """The sizes on a device that has `rows`, and whose experts serve `senders` devices."""

    rows: int
    senders: int
    experts: int  # The local experts.
    mean: float  # The rows of one expert under uniform routing.
    nonempty_mean: float  # The mean rows of a nonempty expert.
    batch: int  # The rows per expert in the batch.
    tile: int  # The rows of one expert in an iteration of the tile loop.
    first_round: int  # The maximum rows sent to each device for the batch.
    later_round: int


def choose_capacities(
    rows: int,
    senders: int,
    experts: int,
    mean: float,
    batch: int | None = None,
    nonempty_rows: float = 0,
) -> Capacities:
    """`batch` fixes the batch capacity, which is otherwise derived from `mean`.

    If only a few experts have rows, `nonempty_rows` is the row count of each of those.
    """
    nonempty_mean = min(max(nonempty_rows, mean), max(rows * senders, mean))
    if batch is None:
        batch = min(
            max(_apply_capacity_factor(mean), min(_estimate_upper_bound(mean), _MEMORY_BOUND_ROWS)),
            rows * senders,
        )
        batch *= mean * _TILE_PASSES > 1
    tile = 2 ** math.ceil(math.log2(max(nonempty_mean / 4, _MIN_TILE_ROWS)))
    rows_per_receiver = rows / senders
    first = min(
        max(_apply_capacity_factor(rows_per_receiver), _estimate_upper_bound(rows_per_receiver)),
        rows,
    )
    later = max(first // 4, min(first, _MIN_TILE_ROWS)) if batch else first
    tile = min(tile, _MAX_TILE_ROWS, rows * senders)
    return Capacities(rows, senders, experts, mean, nonempty_mean, batch, tile, first, later)


def _apply_capacity_factor(mean: float) -> int:
    return math.ceil(CAPACITY_FACTOR * mean)


def _estimate_upper_bound(mean: float) -> int:
    return math.ceil(mean + _DEVIATIONS * math.sqrt(mean))


def estimate_tile_count(sizes: Capacities) -> float:
    """The expected tile count of one expert under uniformly random routing."""
    if not sizes.batch:
        return sizes.mean / sizes.tile + sizes.mean / max(
            sizes.nonempty_mean, 1
        ) * _estimate_empty_fraction(sizes)
    if sizes.batch >= sizes.rows * sizes.senders:
        return 0
    return math.erfc((sizes.batch + 0.5 - sizes.mean) / math.sqrt(2 * sizes.mean)) / 2


def _estimate_empty_fraction(sizes: Capacities) -> float:
    """The empty fraction of an expert's last tile."""
    return max(1 - max(sizes.nonempty_mean, 1) / sizes.tile, 0.5)


def is_later_round_likely(sizes: Capacities) -> bool:
    """Whether the probability that some expert's batch overflows exceeds one half."""
    fit_probability = max(1 - estimate_tile_count(sizes), 0) ** (sizes.experts * sizes.senders)
    return sizes.senders > 1 and (fit_probability < 0.5 or not sizes.batch)
