"""Moves intervals of a sharded dimension between devices, in rounds of point-to-point sends."""

import bisect
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._support.lazy import jnp, lax
from ..layouts import Array, Group
from ..layouts.dtypes import move_bit_exact
from .send_rounds import Message, Round, pack_first_fit, pack_shortest_rounds

MAX_ROUNDS = 64
# The search requests the same route once per strategy.
cache_route = functools.lru_cache(maxsize=4096)


class Interval(NamedTuple):
    """The global indices from `start` to `stop`, stored at `offset` in the buffer of `device`."""

    start: int
    stop: int
    device: int
    offset: int = 0


class Route(NamedTuple):
    """Fills a buffer of `width` on each device. `padding` is the halo's remaining padding."""

    local_rounds: Sequence[Round]
    send_rounds: Sequence[Round]
    width: int
    padding: tuple[int, int] = (0, 0)

    def run_exchange(self, group: Group, x: Array, dim: int, fill: Array = None) -> Array:
        """Positions that no device stores are set to `fill`, or to zero bits by default."""
        fills = [] if fill is None else [jnp.asarray(fill, x.dtype)]
        return move_bit_exact(functools.partial(self._fill_buffer, group, dim), x, *fills)

    def _fill_buffer(self, group: Group, dim: int, x: Array, fill: Array = None) -> Array:
        """The shifts and selects fuse into the buffer's user, so the buffer is never stored."""
        shape = (*x.shape[:dim], self.width, *x.shape[dim + 1 :])
        result = jnp.zeros(shape, x.dtype) if fill is None else jnp.broadcast_to(fill, shape)
        position = lax.broadcasted_iota("int32", shape, dim)
        for index, messages in enumerate([*self.local_rounds, *self.send_rounds]):
            if index < len(self.local_rounds):
                received = _slice_window(
                    group, x, dim, {p.sender: p.source - p.target for p in messages}, self.width
                )
            else:  # Every device sends the length of the round's longest message.
                received = _slice_window(
                    group, x, dim, {p.sender: p.source for p in messages}, messages[0].length
                )
                received = group.permute(received, [(p.sender, p.receiver) for p in messages])
                received = _slice_window(
                    group, received, dim, {p.receiver: -p.target for p in messages}, self.width
                )
            starts = {p.receiver: p.target for p in messages}
            stops = {p.receiver: p.target + p.length for p in messages}
            start, stop = (
                _select_local_entry(group, starts, min(starts.values())),
                _select_local_entry(group, stops, 0),
            )
            result = lax.select((position >= start) & (position < stop), received, result)
        return result


def _slice_window(
    group: Group, x: Array, dim: int, starts: Mapping[int, int], length: int
) -> Array:
    """`length` elements from this device's entry in `starts`, which may be outside `x`."""
    first, last = min(starts.values()), max(starts.values())
    widths = [
        (-first, last + length - n, 0) if d == dim else (0, 0, 0) for d, n in enumerate(x.shape)
    ]
    x = lax.pad(x, np.zeros((), x.dtype), widths)
    if first == last:
        return x
    start = _select_local_entry(group, starts, first) - first
    return lax.dynamic_slice_in_dim(x, start, length, dim, allow_negative_indices=False)


def _select_local_entry(group: Group, entries: Mapping[int, int], default: int) -> Array:
    table = np.array([entries.get(device, default) for device in range(group.size)], np.int32)
    if (table == table[0]).all():
        return table[0]
    return lax.dynamic_index_in_dim(
        table, group.get_position(), keepdims=False, allow_negative_indices=False
    )


def list_shard_intervals(sizes: Sequence[int], shard_count: int) -> list[Interval]:
    """The intervals of concatenated tensors. A device's buffer concatenates its shard of each."""
    intervals, start = [], 0
    for size in sizes:
        length = size // shard_count
        intervals += [
            Interval(
                start + device * length, start + (device + 1) * length, device, start // shard_count
            )
            for device in range(shard_count)
        ]
        start += size
    return intervals


def find_route(available: Sequence[Interval], required: Sequence[Interval]) -> Route | None:
    """`available` must be sorted and disjoint. Returns None above `MAX_ROUNDS` rounds."""
    stops = [interval.stop for interval in available]
    messages = []
    for request in required:
        first, last = (
            bisect.bisect_right(stops, request.start),
            bisect.bisect_left(stops, request.stop),
        )
        if last - first > MAX_ROUNDS:
            return None
        for supply in available[first : last + 1]:
            start, stop = max(supply.start, request.start), min(supply.stop, request.stop)
            source, target = (side.offset + start - side.start for side in (supply, request))
            if start < stop:
                messages.append(
                    Message(stop - start, supply.device, source, request.device, target)
                )
    local_rounds = pack_first_fit([p for p in messages if p.sender == p.receiver])
    send_rounds = pack_shortest_rounds([p for p in messages if p.sender != p.receiver])
    width = max((request.offset + request.stop - request.start for request in required), default=0)
    return Route(local_rounds, send_rounds, width) if len(send_rounds) <= MAX_ROUNDS else None


@cache_route
def find_halo_route(
    size: int, shard_count: int, first: int, step: int, extent: int, spacing: int
) -> Route | None:
    """Device i reads `extent` positions from `first + i * step`. `spacing` is the dilation."""
    low = -first % spacing
    width, high = divmod(extent - low + spacing - 1, spacing)
    if step % spacing or width < 1:  # Devices would need different programs.
        return None
    starts = [(first + low + device * step) // spacing for device in range(shard_count)]
    required = [Interval(start, start + width, device) for device, start in enumerate(starts)]
    route = find_route(list_shard_intervals([size], shard_count), required)
    return route and route._replace(padding=(low, high))
