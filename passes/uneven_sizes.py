"""Proposes sizes to pad, and their padded sizes. The search selects among them by cost."""

import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Mapping

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..graph.ir import ControlFlowKind, ControlFlowNode, Graph, Node
from ..layouts import TensorType
from ..ops_info import Factor, OpInfo
from ..ops_info.families.movement.cropping import Cropping
from ..ops_info.families.movement.rearranging import Regroup
from ..ops_info.families.movement.shapes import Reshape
from .selections import is_similar_size

Sizes = Mapping[int, int]

# Padding by this fraction is nearly free, so it is tried for any large size.
_SMALL_WASTE = 1 / 8
# The limit for a batch's second candidate: on 32 devices, 19 is padded to 24 as well as to 32.
_BATCH_WASTE = 1 / 3
# A size is a candidate only if it occurs in a tensor of this fraction of the largest one's bytes.
_MIN_TENSOR_FRACTION = 0.02
# The batch size leads tensors that total at least this fraction of all bytes written.
_MIN_BATCH_FRACTION = 0.2


def list_padding_candidates(graph: Graph, devices: int) -> list[Sizes]:
    """Inputs for `apply_padding`. The first, often the only one, has just what pins require."""
    statistics = _SizeStatistics(graph, devices)
    grids = statistics.pad_grid_sizes()
    batches = [x for x in statistics.pad_batch_size() if not any(x.keys() & grid for grid in grids)]
    indivisible = {
        n: target
        for n, target in statistics.pad_indivisible_sizes().items()
        if not any(n in x for x in batches)
    }
    # Aligning an already divisible size costs a shift each way, which a loop amortizes.
    free = [
        x
        for x in grids
        if statistics.is_used_in_loop(x)
        or all(n % devices or n == target for n, target in x.items())
    ]
    small = indivisible | dict(ChainMap(*free))
    candidates = [
        {},
        small,
        small | dict(ChainMap(*grids)),
        *batches,
        *(small | x for x in batches[:1]),
    ]
    multiples, required = statistics.find_pinned_multiples(), statistics.pad_pinned_sizes()
    compatible = (
        {n: target for n, target in x.items() if target % multiples.get(n, 1) == 0}
        for x in candidates
    )
    distinct = {frozenset((required | sizes).items()): required | sizes for sizes in compatible}
    return list(distinct.values())


def find_pinned_padding(graph: Graph) -> dict[int, int]:
    """The padding that pins require."""
    return _SizeStatistics(graph, 1).pad_pinned_sizes()


def find_indivisible_sizes(graph: Graph, devices: int) -> dict[int, int]:
    """Sizes that share few factors with `devices`, and that a little padding makes divisible."""
    return _SizeStatistics(graph, devices).pad_indivisible_sizes()


class _SizeStatistics:
    def __init__(self, graph: Graph, devices: int) -> None:
        self._devices = devices
        self._divisors = [n for n in range(1, devices + 1) if devices % n == 0]
        self._runs: Counter[OpInfo] = Counter()
        self._pinned_nodes: list[Node] = []
        self._in_loops: set[OpInfo] = set()
        self._scan_lengths: set[int] = set()
        for block, runs in graph.body.walk_blocks():
            for operation in block.ops:
                if isinstance(operation, ControlFlowNode):
                    self._scan_lengths.update(
                        [operation.params["length"]]
                        if operation.kind is ControlFlowKind.SCAN
                        else []
                    )
                    continue
                self._runs[operation.op] += math.ceil(runs)
                self._in_loops.update([operation.op] if runs > 1 else [])
                self._pinned_nodes += [operation] if operation.pins else []
        tensors = {tensor for op in self._runs for tensor in (*op.inputs, *op.outputs)}
        self._min_bytes = _MIN_TENSOR_FRACTION * max((x.nbytes for x in tensors), default=0)
        # Per large size: the most dimensions of one tensor with that size, such as 3 for a cube.
        self._dim_counts: dict[int, int] = defaultdict(int)
        for tensor in filter(self._is_large, tensors):
            for size, count in Counter(tensor.shape).items():
                self._dim_counts[size] = max(self._dim_counts[size], count)

    def _is_large(self, tensor: TensorType) -> bool:
        return tensor.nbytes > self._min_bytes

    def is_used_in_loop(self, sizes: Sizes) -> bool:
        return any(size in sizes for op in self._in_loops for x in op.outputs for size in x.shape)

    def find_pinned_multiples(self) -> dict[int, int]:
        multiples: dict[int, int] = {}
        for node in self._pinned_nodes:
            for operand, pin in node.pins:
                for size, shard_count in zip(
                    (*node.inputs, *node.outputs)[operand].type.shape, pin.shard_counts
                ):
                    multiples[size] = math.lcm(multiples.get(size, 1), shard_count or 1)
        return multiples

    def pad_pinned_sizes(self) -> dict[int, int]:
        return {
            size: size + -size % n for size, n in self.find_pinned_multiples().items() if size % n
        }

    def _round_up_size(self, size: int, waste: float, dim_count: int = 1) -> int:
        """Rounds `size` up to a multiple of the largest device divisor that `waste` allows."""
        shard_count = math.gcd(size, self._devices)
        multiples = (size + -size % n for n in reversed(self._divisors) if n % shard_count == 0)
        return next(padded for padded in multiples if (padded / size) ** dim_count <= 1 + waste)

    def _is_indivisible(self, size: int) -> bool:
        return math.gcd(size, self._devices) ** 2 < self._devices

    def pad_indivisible_sizes(self) -> dict[int, int]:
        sizes = [size for size in sorted(self._dim_counts) if self._is_indivisible(size)]
        padded = {
            size: self._round_up_size(size, _SMALL_WASTE, self._dim_counts[size]) for size in sizes
        }
        return {
            n: target for n, target in padded.items() if target > n and self._can_pad_matmuls(n)
        }

    def _can_pad_matmuls(self, size: int) -> bool:
        """A matmul that needs `size` unpadded, such as a filter gradient, cancels the gain."""
        return all(
            isinstance(dim, Factor) and op.original.can_pad(dim)
            for op in self._runs
            if op.is_matmul and self._is_large(op.inputs[0])
            for n, dim in zip(op.inputs[0].shape, op.rule.inputs[0])
            if n == size
        )

    def pad_grid_sizes(self) -> list[dict[int, int]]:
        """Pads sizes that are sliced from each other to one size, so that their shards align."""
        links: list[tuple[int, int]] = []
        for op in self._runs:
            if isinstance(op, Cropping | Regroup):
                before, after = (
                    max(side, key=lambda x: x.size) for side in (op.inputs, op.outputs)
                )
                if self._is_large(before) and self._is_large(after) and before.rank == after.rank:
                    pairs = zip(before.shape, after.shape)
                    links += [(a, b) for a, b in pairs if a != b and is_similar_size(a, b)]
        candidates = []
        for sizes in _find_size_components(links):
            padded = self._round_up_size(
                max(sizes), _SMALL_WASTE, max(self._dim_counts[n] for n in sizes)
            )
            is_uneven = any(size % self._devices and self._devices % size for size in sizes)
            shard_count = min(math.gcd(size, self._devices) for size in sizes)
            if is_uneven and math.gcd(padded, self._devices) > shard_count:
                candidates.append(dict.fromkeys(sizes, padded))
        return candidates

    def pad_batch_size(self) -> list[dict[int, int]]:
        """Candidates for the most common leading size, if it cannot be sharded evenly."""
        output_bytes: Counter[int] = Counter()
        for op, runs in self._runs.items():
            for tensor in op.outputs:
                output_bytes[next((n for n in tensor.shape if n > 1), 1)] += tensor.nbytes * runs
        common = [
            n
            for n, nbytes in output_bytes.most_common()
            if nbytes > _MIN_BATCH_FRACTION * output_bytes.total()
        ]
        uneven = (
            n
            for n in common
            if n % self._devices and self._devices % n and n not in self._scan_lengths
        )
        if not (size := next(uneven, 0)):
            return []
        even_size = next((n for n in self._divisors if n >= size), size + -size % self._devices)
        targets = {even_size, self._round_up_size(size, _BATCH_WASTE)}
        shard_count = math.gcd(size, self._devices)
        better = (target for target in targets if math.gcd(target, self._devices) > shard_count)
        return [self._pad_merged_sizes(size, target) for target in sorted(better, reverse=True)]

    def _pad_merged_sizes(self, size: int, padded: int) -> dict[int, int]:
        """Also pads each size into which a reshape merges the batch dimension."""
        links = [(size, size)]
        for op in self._runs:
            if isinstance(op, Reshape):
                before, after = op.inputs[0].shape, op.outputs[0].shape
                pairs = ((before[i], after[j]) for i, j in op.list_aligned_dims()[:1])
                links += [(a, b) for a, b in pairs if a % size == b % size == 0]
        return {n: n // size * padded for n in _find_size_components(links)[0]}


def _find_size_components(links: list[tuple[int, int]]) -> list[list[int]]:
    """The connected components of `links`, ordered by their smallest size."""
    sizes, ends = np.unique(np.array(links, int).reshape(-1, 2), return_inverse=True)
    matrix = coo_array((np.ones(len(links)), tuple(ends.reshape(-1, 2).T)), (len(sizes) + 1,) * 2)
    labels = connected_components(matrix, directed=False)[1][:-1]
    return [sizes[labels == label].tolist() for label in dict.fromkeys(labels)]
