"""Assigns the tiles of the scores to devices and to ring steps."""

import functools
from typing import Any, NamedTuple

import numpy as np

from .formulas import Band

_ALIGNMENT = 16  # Tensor cores and vector units work on multiples of this.


class TileStart(NamedTuple):
    """A tile's start along the queries or the keys, as a `local` index and a global `position`.

    The last tile is shifted back to fit, so it repeats `repeated` positions of its predecessor.
    """

    local: Any
    position: Any
    repeated: Any


class RingStep(NamedTuple):
    """The tiles for the keys that have been sent `shift` devices along the ring.

    `tiles` is [device, tile, queries or keys, TileStart field], sorted by distance to the diagonal.
    """

    shift: int
    tiles: np.ndarray


class Tiling(NamedTuple):
    """The queries are sharded over `devices`. If `is_ring`, so are the keys, which then rotate.

    If `is_mirrored`, device i swaps the second half of its shard with device `devices - 1 - i`.
    Each device then has an early and a late half, which balances the work under a causal mask.
    """

    queries: int
    keys: int
    band: Band
    devices: int
    is_ring: bool
    is_mirrored: bool
    max_length: int  # The maximum tile length.

    @property
    def query_splits(self) -> tuple[int, int]:
        """The shard count, and the number of contiguous position ranges in each shard."""
        return self.devices, 1 + self.is_mirrored

    @property
    def key_splits(self) -> tuple[int, int]:
        return self.query_splits if self.is_ring else (1, 1)

    @property
    def tile(self) -> tuple[int, int]:
        """The height and width. Mirrored queries determine the width even without a ring."""
        rows = self.queries // self.devices // self.query_splits[1]
        columns = rows if self.is_mirrored else self.keys // self.key_splits[0]
        return _choose_even_length(rows, self.max_length), _choose_even_length(
            columns, self.max_length
        )

    @property
    def is_one_tile(self) -> bool:
        return not self.is_mirrored and self.tile == (self.queries // self.devices, self.keys)

    @property
    def shifts(self) -> list[int]:
        """The ring shifts with work. With a sliding window, only nearby devices' keys have any."""
        if not self.is_ring or self.is_mirrored:
            return list(range(self.key_splits[0]))
        return [*_count_tiles(self._replace(max_length=max(self.queries, self.keys)))]

    @property
    def tile_count(self) -> int:
        """The tiles per device. At each ring step, all devices run as many as the busiest one."""
        return sum(_count_tiles(self).values())

    def list_ring_steps(self) -> list[RingStep]:
        (rows, columns, needed), ring_steps = _find_needed_tiles(self), []
        for shift, count in _count_tiles(self).items():
            tiles = np.zeros((self.devices, count, 2, len(TileStart._fields)), np.int32)
            tiles[..., 0, -1] = self.tile[0]  # A padding tile marks all its rows as repeated.
            for device in range(self.devices):
                source = (device - shift) % len(columns)
                i, j = np.nonzero(needed[device, :, source])
                pairs = np.stack([rows[device, i], columns[source, j]], axis=1)
                distances = abs(pairs[:, 0, 1] - pairs[:, 1, 1])
                tiles[device, : len(pairs)] = pairs[np.argsort(distances, kind="stable")]
            ring_steps.append(RingStep(shift, tiles))
        return ring_steps


def _choose_even_length(length: int, max_length: int) -> int:
    """The shortest aligned tile length that needs no more tiles than `max_length` does."""
    shortest = -(-length // -(-length // max_length))
    return min(length, max_length, shortest + -shortest % _ALIGNMENT)


def _compute_tile_starts(length: int, splits: tuple[int, int], tile: int) -> np.ndarray:
    """Returns an array of shape [device, tile, TileStart field]."""
    devices, halves = splits
    run, device = length // devices // halves, np.arange(devices)[:, None]
    nominal_starts = np.arange(0, run, tile)
    starts = np.minimum(nominal_starts, run - tile)
    runs = [halves * device, 2 * (devices - 1 - device) + 1][:halves]
    fields = [
        np.broadcast_arrays(half * run + starts, run_index * run + starts, nominal_starts - starts)
        for half, run_index in enumerate(runs)
    ]
    return np.concatenate([np.stack(half, axis=-1) for half in fields], axis=1)


def _find_needed_tiles(tiling: Tiling) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row and column starts, and whether each [device, row, device, column] meets the band."""
    (height, width), band = tiling.tile, tiling.band
    rows = _compute_tile_starts(tiling.queries, tiling.query_splits, height)
    columns = _compute_tile_starts(tiling.keys, tiling.key_splits, width)
    top, left = rows[:, :, 1, None, None], columns[:, :, 1]
    min_offset = top + rows[:, :, 2, None, None] - (left + width - 1)
    max_offset = top + height - 1 - (left + columns[:, :, 2])
    return rows, columns, (min_offset <= band.max_offset) & (max_offset >= band.min_offset)


@functools.lru_cache(maxsize=4096)
def _count_tiles(tiling: Tiling) -> dict[int, int]:
    """The busiest device's tile count, for each shift that has tiles."""
    counts = _find_needed_tiles(tiling)[2].sum(axis=(1, 3))
    device, sources = np.arange(tiling.devices), counts.shape[1]
    busiest = (int(counts[device, (device - shift) % sources].max()) for shift in range(sources))
    return {shift: count for shift, count in enumerate(busiest) if count}
