"""Equivalence classes of nodes that share a strategy, so search time is independent of depth.

Nodes are equivalent if they and their neighborhoods have equal kinds, as in equal layers. The
classes are computed by a fixed number of rounds of color refinement.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ...graph import Node, Slot, Value
from ...graph.analysis.liveness import Liveness

# Enough to distinguish the ops of one layer. More would only separate the first and last layers.
_REFINEMENT_ROUNDS = 6
# Memory is constrained only at the peak time of each of this many intervals.
_SAMPLED_TIME_COUNT = 12
# An op with more inputs than this, all of one type, is assumed to take one from each layer.
_MANY_INPUTS = 8
_LAYER_NUMBER = re.compile(r"\d+")


class ClassUse(NamedTuple):
    """An input of a node class, and how many times per step it uses a value class."""

    slot: Slot
    runs: float
    is_late: bool


class ValueClass(NamedTuple):
    """Values with the same producer class and the same user classes."""

    members: list[Value]
    uses: list[ClassUse]


class NodeClasses:
    """`representatives` maps a node to the first of its class. Without `kinds`, to itself."""

    def __init__(self, liveness: Liveness, kinds: Mapping[Node, Hashable] | None) -> None:
        self._liveness, first = liveness, {}
        colors = _refine_colors(liveness, kinds) if kinds else range(len(liveness.runs))
        self.representatives = {n: first.setdefault(c, n) for n, c in zip(liveness.runs, colors)}
        self.members: dict[Node, list[Node]] = defaultdict(list)
        for node, representative in self.representatives.items():
            self.members[representative].append(node)
        self.values = self._build_value_classes()
        self._sampled_times = self._sample_peak_times() if kinds else None

    def get_representative_slot(self, slot: Slot) -> Slot:
        node, index = slot
        dims = node.op.structure.inputs
        if len(dims) > _MANY_INPUTS and len(node.op.structure.linear) <= 1:
            tensors = node.op.inputs
            index = 0 if (dims[index], tensors[index]) == (dims[0], tensors[0]) else index
        return Slot(self.representatives[node], index)

    def count_live_intervals(
        self, intervals: Iterable[tuple[int, int]]
    ) -> list[tuple[int, int, int]]:
        """Converts half-open `intervals` to (start, end, overlap count) over the sampled times."""
        if self._sampled_times is None:
            return [(start, end, 1) for start, end in intervals if start < end]
        starts, ends = np.searchsorted(self._sampled_times, np.array([*intervals]).reshape(-1, 2).T)
        size = len(self._sampled_times) + 1
        deltas = np.bincount(starts, minlength=size) - np.bincount(ends, minlength=size)
        breakpoints, counts = np.flatnonzero(deltas).tolist(), deltas.cumsum().tolist()
        return [
            (start, end, counts[start])
            for start, end in itertools.pairwise(breakpoints)
            if counts[start]
        ]

    def _build_value_classes(self) -> list[ValueClass]:
        liveness, classes = self._liveness, defaultdict(list)
        value_sets = liveness.borrowed, liveness.deferrable, liveness.hideable, liveness.folded
        value_sets += liveness.in_donated_memory, liveness.sums.disjoint
        for value in liveness.definition_times:
            assert value.producer
            node, index = value.producer
            uses = tuple(
                [
                    (self.get_representative_slot(u.slot), u.runs, u.is_late)
                    for u in liveness.uses[value]
                ]
            )
            flags = tuple([value in value_set for value_set in value_sets])
            classes[self.representatives[node], index, uses, flags].append(value)
        result = []
        for (_, _, uses, _), members in classes.items():
            runs: dict[tuple[Slot, bool], float] = defaultdict(float)
            for slot, count, is_late in uses:
                runs[slot, is_late] += count * len(members)
            users = [ClassUse(slot, count, is_late) for (slot, is_late), count in runs.items()]
            result.append(ValueClass(members, users))
        return result

    def _sample_peak_times(self) -> np.ndarray:
        liveness = self._liveness
        deltas = [0] * (liveness.end + 2)
        for value, start in liveness.definition_times.items():
            if value not in liveness.folded:
                deltas[start] += value.type.nbytes
                deltas[liveness.get_end_time(value)] -= value.type.nbytes
        live_bytes = np.cumsum(deltas, dtype=float)
        intervals = np.array_split(
            np.arange(len(live_bytes)), min(_SAMPLED_TIME_COUNT, len(live_bytes))
        )
        return np.array([times[live_bytes[times].argmax()] for times in intervals])


def _refine_colors(liveness: Liveness, kinds: Mapping[Node, Hashable]) -> list[int]:
    """Arguments whose names differ only in a number keep the same color in every round."""
    graph, indices = liveness.graph, {node: i for i, node in enumerate(liveness.runs)}
    names = {
        value.producer.node: _LAYER_NUMBER.sub("", name)
        for value, name in zip(graph.body.arguments, graph.argument_names)
        if value.producer and "[" in name.replace(".", "[")
    }
    colors = _assign_ids((kinds[n], runs, names.get(n)) for n, runs in liveness.runs.items())
    sources: list[list[int]] = [[] for _ in indices]
    users: list[list[int]] = [[] for _ in indices]
    for node, i in indices.items():
        for j in (indices[x.producer.node] for x in node.inputs if x.producer):
            if node not in names:
                sources[i].append(j)
            users[j].append(i)
    for node in names:
        users[indices[node]] = []
    for _ in range(_REFINEMENT_ROUNDS):
        get_color = colors.__getitem__
        colors = _assign_ids(
            (color, tuple(map(get_color, inputs)), frozenset(map(get_color, outputs)))
            for color, inputs, outputs in zip(colors, sources, users)
        )
    return colors


def _assign_ids(keys: Iterable[Hashable]) -> list[int]:
    indices: dict[Hashable, int] = {}
    return [indices.setdefault(key, len(indices)) for key in keys]
