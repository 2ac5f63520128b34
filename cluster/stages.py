"""Partitions a cluster into equal groups of adjacent devices, one per pipeline stage."""

from dataclasses import replace

from .hardware import Cluster, Level


def get_stage_cluster(cluster: Cluster, stages: int) -> Cluster | None:
    """The cluster of one stage, or None if the stages would divide a level of links unevenly."""
    levels, remaining = [], stages
    for level in cluster.levels:
        if level.size % remaining and remaining % level.size:
            return None
        parts = min(remaining, level.size)
        if not (part := _split_level(level, parts)):
            return None
        levels.append(part)
        remaining //= parts
    if remaining > 1:
        return None
    return replace(cluster, levels=tuple(x for x in levels if x.size > 1) or (levels[-1],))


def _split_level(level: Level, parts: int) -> Level | None:
    """A torus is split along its major axes, which lose their wraparound links."""
    torus, wraps, remaining = [], [], parts
    for length, wrapped in zip(level.torus, level.wraps or [True] * len(level.torus)):
        if length % remaining and remaining % length:
            return None
        torus.append(length // min(remaining, length))
        wraps.append(wrapped and remaining == 1)
        remaining //= min(remaining, length)
    return replace(level, size=level.size // parts, torus=tuple(torus), wraps=tuple(wraps))


def list_stage_counts(cluster: Cluster, max_count: int) -> list[int]:
    return [
        n for n in range(2, min(cluster.devices, max_count) + 1) if get_stage_cluster(cluster, n)
    ]
