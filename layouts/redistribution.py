"""The cheapest redistribution between two layouts: a shortest path in the graph of layouts."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from ..cluster import Collective
from .device_matrix import Axes, DeviceMatrix
from .layout import Layout, TensorType
from .network import Network
from .steps import LocalStepKind, Step, enumerate_steps, get_axis_roles, is_strided

_Move = tuple[Collective | LocalStepKind, Axes]
# A cost per step, so that ties go to the path with the fewest steps.
_STEP_SECONDS = 1e-15
# The assumed number of small deferrable collectives in a bucket, which share one latency.
_COLLECTIVES_PER_BUCKET = 32
# A slice or mask is nearly always fused. It is charged for reading this fraction of its input.
_LOCAL_READ_FRACTION = 0.1
# A deferrable transfer is mostly overlapped but its transposed copy is not, so that weighs more.
_COPY_WEIGHT = 2


class _LayoutGraph(NamedTuple):
    """Edge i leads from `layouts[tails[i]]` to `layouts[heads[i]]` by `moves[labels[i]]`."""

    layouts: list[Layout]
    indices: dict[tuple[tuple[Axes, ...], Axes], int]
    moves: list[_Move]
    tails: np.ndarray
    heads: np.ndarray
    labels: np.ndarray


@functools.lru_cache(maxsize=64)
def _build_layout_graph(axes: Axes, rank: int) -> _LayoutGraph:
    layouts = [Layout.make_replicated(rank)]
    index: dict[tuple[tuple[Axes, ...], Axes], int] = {layouts[0]: 0}
    moves: dict[_Move, int] = {}
    edges = []
    for tail, layout in enumerate(layouts):
        for kind, step_axes, after in enumerate_steps(layout, axes):
            if (head := index.setdefault(after, len(layouts))) == len(layouts):
                layouts.append(after)
            edges.append((tail, head, moves.setdefault((kind, step_axes), len(moves))))
    return _LayoutGraph(layouts, index, list(moves), *np.array(edges, np.int32).reshape(-1, 3).T)


@functools.lru_cache(maxsize=64)
def _build_graph_with_permutes(matrix: DeviceMatrix, rank: int) -> tuple[_LayoutGraph, np.ndarray]:
    """The graph, and each layout's shard count per dimension."""
    graph = _build_layout_graph(matrix.axes, rank)
    counts = [layout.get_shard_counts(matrix) for layout in graph.layouts]
    equivalent = defaultdict(list)
    for i, layout in enumerate(graph.layouts):
        equivalent[counts[i], layout.partial].append(i)
    pairs = [(a, b) for group in equivalent.values() for a in group for b in group if a != b]
    tails, heads = np.array(pairs, np.int32).reshape(-1, 2).T
    roles = np.array([get_axis_roles(layout, matrix) for layout in graph.layouts])
    changed = (roles[tails] != roles[heads]).any(axis=2)
    axis_sets, labels = np.unique(changed, axis=0, return_inverse=True)
    permutes = [(Collective.PERMUTE, tuple(np.flatnonzero(row).tolist())) for row in axis_sets]
    edges = np.concatenate([graph[3:], (tails, heads, labels + len(graph.moves))], axis=1)
    edges = edges[:, np.argsort(edges[0], kind="stable")].astype(np.int32)
    full_graph = _LayoutGraph(graph.layouts, graph.indices, [*graph.moves, *permutes], *edges)
    return full_graph, np.array(counts, np.int64).reshape(len(counts), rank)


class _ShortestPaths:
    """Shortest paths for tensors of `nbytes` whose dimensions have these `divisors`.

    `term_bytes` is the tensor's size in the dtype of partial sum terms.
    """

    def __init__(
        self,
        network: Network,
        divisors: tuple[int, ...],
        strided: tuple[bool, ...],
        nbytes: int,
        term_bytes: int,
        can_wait: bool,
    ) -> None:
        graph, counts = _build_graph_with_permutes(network.matrix, len(divisors))
        self.layouts, self.moves = graph.layouts, graph.moves
        self.index = graph.indices
        self.shard_bytes = nbytes / counts.prod(axis=1)
        if term_bytes != nbytes:
            self.shard_bytes[[bool(x.partial) for x in self.layouts]] *= term_bytes / nbytes
        valid = (np.array(divisors, np.int64) % counts == 0).all(axis=1)
        usable = valid[graph.tails] & valid[graph.heads]
        self.tails, self.heads, self.labels = (column[usable] for column in graph[3:])
        latency, per_byte = _compute_unit_costs(network, len(divisors))[self.labels].T
        if can_wait:
            largest = np.maximum(self.shard_bytes[self.tails], self.shard_bytes[self.heads])
            shared = (
                latency / _COLLECTIVES_PER_BUCKET
                + network.cost_model.estimate_packing_seconds(largest)
            )
            permutes = np.array([kind is Collective.PERMUTE for kind, _ in self.moves], bool)
            latency = np.where(permutes[self.labels], latency, np.minimum(latency, shared))
        self.weights = latency + per_byte * self.shard_bytes[self.tails] + _STEP_SECONDS
        if any(strided) and network.cluster.device.overlaps:
            changes_strided = (counts[self.tails] != counts[self.heads])[:, strided].any(axis=1)
            is_local = np.array([isinstance(kind, LocalStepKind) for kind, _ in self.moves], bool)
            largest = np.maximum(self.shard_bytes[self.tails], self.shard_bytes[self.heads])
            copy_seconds = network.cost_model.estimate_memory_seconds(2 * largest)
            weight = _COPY_WEIGHT if can_wait else 1
            self.weights += copy_seconds * weight * (changes_strided & ~is_local[self.labels])
        self._subgraphs: dict[float, csr_array] = {}
        self._distance_rows: dict[tuple[int, bool, float], np.ndarray] = {}

    def _get_subgraph(self, cap: float) -> csr_array:
        """The edges between layouts whose shards are at most `cap` bytes."""
        if cap not in self._subgraphs:
            small = self.shard_bytes <= cap
            edge_mask = small[self.tails] & small[self.heads]
            count = len(self.layouts)
            starts = np.searchsorted(self.tails[edge_mask], np.arange(count + 1)).astype(np.int32)
            data = self.weights[edge_mask], self.heads[edge_mask], starts
            self._subgraphs[cap] = csr_array(data, shape=(count, count))
        return self._subgraphs[cap]

    def _compute_distances(self, origins: np.ndarray, backward: bool, min_cap: float) -> np.ndarray:
        """Distances from each origin (to it if `backward`), capped at max(its shard, `min_cap`)."""
        caps = np.maximum(self.shard_bytes[origins], min_cap).tolist()
        keys = [(origin, backward, cap) for origin, cap in zip(origins.tolist(), caps)]
        missing = defaultdict(list)
        for key in dict.fromkeys(keys):
            if key not in self._distance_rows:
                missing[key[2]].append(key)
        for cap, group in missing.items():
            edges = self._get_subgraph(cap).T if backward else self._get_subgraph(cap)
            self._distance_rows.update(
                zip(group, dijkstra(edges, indices=[key[0] for key in group]))
            )
        return np.array([self._distance_rows[key] for key in keys])

    def _list_caps(self) -> list[float]:
        """The shard size caps to try, ascending, if no path stays within its endpoints' sizes."""
        return np.unique(self.shard_bytes).tolist()

    def compute_seconds(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        shrinks = self.shard_bytes[sources, None] >= self.shard_bytes[targets]
        table = np.where(
            shrinks,
            self._compute_distances(sources, False, 0)[:, targets],
            self._compute_distances(targets, True, 0)[:, sources].T,
        )
        for min_cap in self._list_caps()[1:]:
            unreachable = np.isinf(table)
            if not (rows := unreachable.any(axis=1)).any():
                break
            relaxed = self._compute_distances(sources[rows], False, min_cap)[:, targets]
            table[rows] = np.where(unreachable[rows], relaxed, table[rows])
        return table

    def find_path(self, source: int, target: int) -> tuple[float, list[tuple[_Move, Layout]]]:
        min_cap = max(self.shard_bytes[source], self.shard_bytes[target])
        for cap in (cap for cap in self._list_caps() if cap >= min_cap):
            distance, previous = dijkstra(self._get_subgraph(cap), True, source, True)
            if np.isfinite(seconds := float(distance[target])):
                path = []
                while target != source:
                    edge = (self.tails == previous[target]) & (self.heads == target)
                    path.append((self.moves[self.labels[edge][0]], self.layouts[target]))
                    target = previous[target]
                return seconds, path[::-1]
        raise ValueError(
            f"{self.layouts[source]} or {self.layouts[target]} does not divide the tensor's shape"
        )


@functools.lru_cache(maxsize=64)
def _compute_unit_costs(network: Network, rank: int) -> np.ndarray:
    """Per move, its latency and its seconds per byte."""
    moves = _build_graph_with_permutes(network.matrix, rank)[0].moves
    local = 0, network.cost_model.estimate_ideal_memory_seconds(_LOCAL_READ_FRACTION)
    costs = [
        local if isinstance(k, LocalStepKind) else network.estimate_collective(k, 1, axes)[:2]
        for k, axes in moves
    ]
    return np.array(costs, float).reshape(-1, 2)


class Redistribution(NamedTuple):
    seconds: float
    steps: list[Step]


class Redistributor:
    """Finds and caches redistributions on one network.

    No intermediate shard is larger than both the source's and the target's, unless no such path
    exists; then the largest shard is minimized. With `can_wait`, a collective may be deferred into
    a bucket, and is charged a fraction of the latency.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self._get_cached_paths = functools.cache(functools.partial(_ShortestPaths, network))
        self.find_route = functools.cache(self._compute_route)

    def compute_seconds(
        self,
        tensor: TensorType,
        sources: Sequence[Layout],
        targets: Sequence[Layout],
        can_wait: bool = False,
    ) -> np.ndarray:
        """The time from every source (rows) to every target (columns)."""
        paths, dims = self._get_paths(tensor, can_wait)
        endpoints = (
            np.array([paths.index[_select_dims(layout, dims)] for layout in layouts])
            for layouts in (sources, targets)
        )
        table = paths.compute_seconds(*endpoints)
        if tensor.on_host:
            copies = (
                [self.network.estimate_host_copy_seconds(tensor, x) for x in xs]
                for xs in (sources, targets)
            )
            table = np.where(table > 0, table + np.add.outer(*copies), 0)
        return table

    def _compute_route(
        self, tensor: TensorType, source: Layout, target: Layout, can_wait: bool = False
    ) -> Redistribution:
        paths, dims = self._get_paths(tensor, can_wait)
        seconds, path = paths.find_path(
            *(paths.index[_select_dims(layout, dims)] for layout in (source, target))
        )
        steps: list[Step] = []
        for (kind, axes), layout in path:
            by_dim = dict(zip(dims, layout.dims))
            after = Layout(tuple(by_dim.get(d, ()) for d in range(tensor.rank)), layout.partial)
            steps.append(Step(kind, axes, steps[-1].after if steps else source, after))
        return Redistribution(seconds, steps)

    def _get_paths(self, tensor: TensorType, can_wait: bool) -> tuple[_ShortestPaths, list[int]]:
        """Unshardable dimensions are dropped and the rest sorted, for more cache hits."""
        divisors = [math.gcd(size, self.network.matrix.devices) for size in tensor.shape]
        dims = sorted((d for d, n in enumerate(divisors) if n > 1), key=divisors.__getitem__)
        sizes = tuple(divisors[d] for d in dims)
        strided = tuple(is_strided(tensor.shape, d) for d in dims)
        return self._get_cached_paths(
            sizes, strided, tensor.nbytes, tensor.term_type.nbytes, can_wait
        ), dims


def _select_dims(layout: Layout, dims: Sequence[int]) -> tuple[tuple[Axes, ...], Axes]:
    return tuple([layout.dims[d] for d in dims]), layout.partial
