"""The search problem as plain arrays, and its solution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Edge(NamedTuple):
    """Costs `table[choice[a], choice[b]]`. Edges may share one table object."""

    a: int
    b: int
    table: np.ndarray


class LiveRange(NamedTuple):
    """Occupies `usage[choice[node]]` bytes for `start <= t < end`."""

    node: int
    start: int
    end: int
    usage: np.ndarray


@dataclass(frozen=True)
class Problem:
    """Select one choice per node at minimum cost, with memory usage never above `limit`.

    Costs are non-negative float64, and infinite where a choice or pair is forbidden.
    """

    costs: Sequence[np.ndarray]
    edges: Sequence[Edge]
    live_ranges: Sequence[LiveRange] = ()
    limit: float | None = None


@dataclass(frozen=True)
class Solution:
    """If `fits` is False, `choices` is the candidate with the lowest peak found."""

    choices: np.ndarray
    cost: float
    lower_bound: float
    peak: float
    fits: bool
