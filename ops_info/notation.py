"""Strategies in MindSpore's notation: one list of shard counts per input."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from ..errors import StrategyError
from ..layouts import DeviceMatrix
from .base import OpInfo, Shard
from .rule import Cut, Factor

ShardCounts = dict[Factor, int]


def to_notation(op: OpInfo, counts: ShardCounts) -> list[list[int]]:
    return [[counts[d] if isinstance(d, Factor) else 1 for d in dims] for dims in op.strategy_dims]


def _list_shardable_sizes(op: OpInfo) -> list[int]:
    """The number that each factor's shard count must divide; 1 if the notation omits the factor."""
    listed = [dim for dims in op.strategy_dims for dim in dims]
    return [size if f in listed else 1 for f, size in zip(op.factors, op.structure.sizes)]


def get_shard_count(strategy: Any, operand: int, dim: int) -> int:
    """An entry of an unvalidated strategy, or 0 if it is missing or not an integer."""
    try:
        return operator.index(strategy[operand][dim])
    except (TypeError, LookupError):
        return 0


def build_shard(op: OpInfo, counts: ShardCounts, devices: int) -> tuple[Shard, list[Factor]]:
    """Returns the op's shard on its own device matrix, and the factor of each axis."""
    repeats = Factor()
    counts = {**counts, repeats: devices // math.prod(counts.values())}
    grid = [f for f in op.order_mesh_axes(counts, repeats) if f is not repeats or counts[f] > 1]
    matrix = DeviceMatrix(tuple(counts[factor] for factor in grid))
    axes = [(grid.index(factor),) if counts[factor] > 1 else () for factor in op.factors]
    return Shard(op, op.derive_strategy(matrix, axes)), grid


def iter_valid_counts(op: OpInfo, devices: int) -> Iterator[ShardCounts]:
    """Yields every valid strategy, in descending order of the leading factors' shard counts."""
    sizes = _list_shardable_sizes(op)

    def extend_counts(chosen: list[int], remaining: int) -> Iterator[list[int]]:
        if len(chosen) == len(op.factors):
            yield chosen
            return
        max_count = math.gcd(sizes[len(chosen)], remaining)
        for count in (n for n in range(max_count, 0, -1) if max_count % n == 0):
            yield from extend_counts([*chosen, count], remaining // count)

    for chosen in extend_counts([], devices):
        counts = dict(zip(op.factors, chosen))
        if not build_shard(op, counts, devices)[0].check_support():
            yield counts


def parse_strategy(op: OpInfo, strategy: Any, devices: int) -> ShardCounts:
    """Returns each factor's shard count, or raises a StrategyError that suggests a valid one."""
    requested: ShardCounts = {}
    problem = check_strategy_format(op, strategy) or _find_conflicts(op, strategy, requested)
    counts = {factor: requested.get(factor, 1) for factor in op.factors}
    if not problem and devices % (used := math.prod(counts.values())):
        product = " x ".join(str(count) for count in counts.values() if count > 1)
        relation = "exceeds" if used > devices else "does not divide"
        problem = (
            f"the shard counts {product} need {used} devices, which {relation} the {devices} "
            "available"
        )
    problem = problem or build_shard(op, counts, devices)[0].check_support()
    if problem:
        nearest = to_notation(op, _find_nearest_counts(op, requested, devices))
        raise StrategyError(f"{op.name} with strategy {strategy}: {problem}; {nearest} would work")
    return counts


def check_strategy_format(op: OpInfo, strategy: Any) -> str | None:
    """The reason why `strategy` is not one list of shard counts per input, if any."""
    expected = op.strategy_dims
    if not _is_list(strategy) or not all(map(_is_list, strategy)):
        return "a strategy is one list of shard counts per input"
    if len(strategy) != len(expected):
        return f"it has {len(strategy)} lists, but the op accepts {len(expected)}"
    for i, (counts, dims) in enumerate(zip(strategy, expected)):
        if len(counts) != len(dims):
            return f"input {i} has {len(dims)} dimensions, but {len(counts)} shard counts"
        for dim, count in enumerate(counts):
            if not isinstance(count, Integral) or int(count) < 1:
                return (
                    f"input {i} dimension {dim} has shard count {count!r}, not a positive integer"
                )
    return None


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _find_conflicts(
    op: OpInfo, strategy: Sequence[Sequence[int]], requested: ShardCounts
) -> str | None:
    """Fills `requested`, and describes every dimension with an invalid shard count."""
    first_seen: dict[Factor, str] = {}
    problems = []
    for i, (counts, dims) in enumerate(zip(strategy, op.strategy_dims)):
        for dim, (count, factor) in enumerate(zip(counts, dims)):
            location = f"input {i} dimension {dim}"
            if not isinstance(factor, Factor) or factor.cut is Cut.NEVER:
                if count > 1:
                    problems.append(f"{location} has {count} shards, but cannot be sharded")
            elif first_seen.setdefault(factor, location) == location:
                requested[factor] = int(count)
                if op.structure.sizes[op.factors.index(factor)] % count:
                    problems.append(_describe_indivisible(op, factor, count, location))
            elif requested[factor] != count:
                problems.append(
                    f"{location} has {count} shards, but it moves with {first_seen[factor]}, "
                    f"which has {requested[factor]}"
                )
    return ", and ".join(problems) or None


def _describe_indivisible(op: OpInfo, factor: Factor, count: int, location: str) -> str:
    sides = ("input", op.inputs, op.rule.inputs), ("output", op.outputs, op.rule.outputs)
    for side, tensors, operands in sides:
        for i, (tensor, dims) in enumerate(zip(tensors, operands)):
            for dim, size in enumerate(tensor.shape):
                if dims[dim] is factor and size % count:
                    return (
                        f"{side} {i} dimension {dim} has size {size}, which {count} does not divide"
                    )
    max_count = op.structure.sizes[op.factors.index(factor)]
    return f"{location} supports at most {max_count} equal shards, which {count} does not divide"


def _find_nearest_counts(op: OpInfo, requested: Mapping[Factor, int], devices: int) -> ShardCounts:
    """The largest valid counts up to `requested`, or the largest overall if that is empty."""
    counts: ShardCounts = {}
    for factor, size in zip(op.factors, _list_shardable_sizes(op)):
        max_count = math.gcd(size, devices // math.prod(counts.values()))
        target = requested.get(factor, 1) if requested else max_count
        counts[factor] = max(n for n in range(1, min(max_count, target) + 1) if max_count % n == 0)
    if build_shard(op, counts, devices)[0].check_support():
        return {
            factor: 1 if factor.cut is Cut.EXCHANGE else count for factor, count in counts.items()
        }
    return counts
