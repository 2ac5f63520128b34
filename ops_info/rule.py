"""Sharding rules: which dimensions are sharded together, and what sharding them requires."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Cut(Enum):
    FREE = auto()  # Each device computes on its shards independently.
    SUM = auto()  # Like FREE, but the outputs are partial sums.
    EXCHANGE = auto()  # The kernel communicates, as listed by `OpInfo.exchanges`.
    NEVER = auto()


class Disjoint(Enum):
    """How an op treats a disjoint partial sum: each element is nonzero on at most one device."""

    PRESERVED = (
        auto()
    )  # It preserves zero bits and combines no elements, so its outputs are disjoint.
    ADDED = auto()  # It adds elements, so its outputs are ordinary partial sums.
    UNSUPPORTED = auto()  # It would turn zeros into -0.0, so the input must be reduced first.


@dataclass(eq=False)
class Factor:
    """Like an einsum index. Its shard count divides its dimensions, and `size` if that is set."""

    cut: Cut = Cut.FREE
    size: int = 0
    halo: bool = False  # For a SUM factor: the kernel also communicates, as for EXCHANGE.


class Uncut(NamedTuple):
    """An unsharded dimension. Its tensor map entry names `factor` if that is unsharded too."""

    factor: Factor


Dim = Factor | Uncut | None  # None is never sharded.


class Rule(NamedTuple):
    """A sharding rule.

    Args:
        inputs: For each input, the factor of each dimension.
        outputs: For each output, the factor of each dimension.
        linear: Groups of input indices. If all of a group are partial sums, so are the outputs.
        grid: The axis order of the device matrix. The default is the order of first appearance.
    """

    inputs: Sequence[Sequence[Dim]]
    outputs: Sequence[Sequence[Dim]]
    linear: Sequence[Sequence[int]] = ()
    grid: Sequence[Factor] = ()


def factors(count: int, cut: Cut = Cut.FREE, only: Sequence[int] | None = None) -> list[Factor]:
    """Returns `count` new factors of kind `cut`. Those whose index is not in `only` are FREE."""
    return [Factor(cut if only is None or i in only else Cut.FREE) for i in range(count)]
