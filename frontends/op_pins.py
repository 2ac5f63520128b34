"""Converts the user's strategy for a named op to pins on its operands."""

import math
from collections.abc import Sequence
from typing import Any

from ..errors import StrategyError
from ..graph.ir import Pins
from ..layouts import Array, Pin
from ..ops_info import Factor, OpInfo
from ..ops_info.notation import check_strategy_format, parse_strategy
from .shard_primitive import shard

_EXAMPLE_DEVICE_COUNT = 8  # For the strategy that is suggested in place of a malformed one.


def convert_strategy_to_pins(info: OpInfo, strategy: Any) -> tuple[OpInfo, Pins]:
    info, strategy = info.adapt_strategy(strategy, _count_devices(info, strategy))
    cuts = parse_strategy(info, strategy, _count_devices(info, strategy))
    listed = {dim for dims in info.strategy_dims for dim in dims}
    # A pinned output cannot be a partial sum, so outputs pin only factors that no input has.
    output_only = listed.difference(*info.rule.inputs)
    operands = [(dims, listed) for dims in info.rule.inputs]
    operands += [(dims, output_only) for dims in info.rule.outputs]
    pins = [
        Pin(tuple(cuts[d] if isinstance(d, Factor) and d in named else None for d in dims))
        for dims, named in operands
    ]
    count = len(info.inputs)
    for i, (dims, _) in enumerate(operands[:count]):
        counts = (cut if isinstance(d, Factor) else 1 for d, cut in zip(dims, pins[i].shard_counts))
        pins[i] = Pin(tuple(counts))
    return info, tuple((i, pin) for i, pin in enumerate(pins) if any(pin.shard_counts))


def _count_devices(info: OpInfo, strategy: Any) -> int:
    if check_strategy_format(info, strategy):
        return _EXAMPLE_DEVICE_COUNT
    cuts: dict[Any, int] = {}
    for dims, counts in zip(info.strategy_dims, strategy):
        cuts |= {dim: math.lcm(cut, cuts.get(dim, 1)) for dim, cut in zip(dims, counts)}
    return math.prod(cuts.values())


def pin_inputs(name: str, arrays: Sequence[Array], strategy: Any) -> list[Array]:
    """A composition has no sharding rule, so its strategy pins only its inputs."""
    example = [[1] * x.ndim for x in arrays]
    location = f"{name} with strategy {strategy}"
    try:
        has_right_lengths = list(map(len, strategy)) == list(map(len, example))
    except TypeError:
        has_right_lengths = False
    if not has_right_lengths:
        raise StrategyError(
            f"{location}: give a shard count per dimension of each input, as in {example}"
        )
    pinned_arrays = [shard(x, cuts) for x, cuts in zip(arrays, strategy)]
    for i, (x, cuts) in enumerate(zip(arrays, strategy)):
        for dim, (size, cut) in enumerate(zip(x.shape, cuts)):
            if cut and size % cut:
                raise StrategyError(
                    f"{location}: input {i} dimension {dim} has size {size}, which {cut} does not "
                    f"divide; use a shard count of {math.gcd(size, cut)}"
                )
    return pinned_arrays
