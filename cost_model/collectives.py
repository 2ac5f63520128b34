"""The latency and transfer time of a collective on each level of links."""

import math
from collections.abc import Sequence

from ..cluster import Cluster, Collective, Level
from ..layouts.network import CollectiveCost


def estimate_level_costs(
    cluster: Cluster, kind: Collective, nbytes: float, members: Sequence[int]
) -> dict[int, CollectiveCost]:
    costs = {}
    for depth, sent_bytes in enumerate(_count_bytes_per_level(cluster, kind, nbytes, members)):
        if sent_bytes:
            level = cluster.levels[depth]
            round_count, link_count = _count_rounds_and_links(level, kind, members[depth])
            bandwidth = level.bandwidth * level.efficiency * link_count
            if kind is Collective.ALL_REDUCE:
                round_count, bandwidth = 2 * round_count, bandwidth * level.all_reduce_speedup
            latency = level.latency + round_count * level.hop_latency
            costs[depth] = CollectiveCost(latency, sent_bytes / bandwidth, sent_bytes)
    return costs


def _count_rounds_and_links(level: Level, kind: Collective, members: int) -> tuple[float, float]:
    """The rounds of one pass over a group, and a device's bandwidth in multiples of one link's."""
    if kind is Collective.PERMUTE:
        return 1, 1
    if not level.torus:
        return math.log2(members), 1
    # The group is a block that fills entire axes first. A full wraparound axis is bidirectional.
    spans, remaining = [], float(members)
    wraps = level.wraps or [True] * len(level.torus)
    for length, is_wrapped in sorted(zip(level.torus, wraps), reverse=True):
        if (span := min(length, remaining)) > 1:
            spans.append((span, 2 if is_wrapped and span == length > 2 else 1))
            remaining /= span
    hop_count = sum(math.ceil((span - 1) / directions) for span, directions in spans)
    if kind is Collective.ALL_TO_ALL:  # A quarter of the data crosses the bisection per direction.
        return hop_count, min(4 * directions / span for span, directions in spans) * (
            1 - 1 / members
        )
    return hop_count, sum(directions for _, directions in spans)


def _count_bytes_per_level(
    cluster: Cluster, kind: Collective, nbytes: float, members: Sequence[int]
) -> list[float]:
    group_size = math.prod(members)
    sizes = [(n, math.prod(members[depth + 1 :])) for depth, n in enumerate(members)]
    if kind is Collective.PERMUTE:  # The slowest pair crosses the group's outermost level.
        return [nbytes if n > 1 and n * inner == group_size else 0 for n, inner in sizes]
    if kind is Collective.ALL_TO_ALL:
        return [nbytes / group_size * (n - 1) * inner for n, inner in sizes]
    # A unit's devices divide its external traffic evenly. With a ring per level, that excludes the
    # unit's own part of the buffer. With a flat ring, it excludes only one device's part.
    total_bytes = nbytes * group_size if kind is Collective.ALL_GATHER else nbytes
    passes = 2 if kind is Collective.ALL_REDUCE else 1
    return [
        passes * total_bytes / inner * (1 - 1 / (n * inner if level.flat_rings and n > 1 else n))
        for level, (n, inner) in zip(cluster.levels, sizes)
    ]
