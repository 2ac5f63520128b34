"""Ring attention on one device: a loop over tiles, and a ring of sends if keys are sharded."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._support.lazy import jax, jnp, lax
from ...layouts import Array, Group, TensorType
from .blockwise import (
    BlockTile,
    BlockwiseTileKernel,
    Gradient,
    Operand,
    SoftmaxState,
    get_accumulation_dtype,
    to_query_shape,
)
from .cudnn import CudnnTileKernel
from .tiling import RingStep, TileStart, Tiling

TileKernel = BlockwiseTileKernel | CudnnTileKernel
# The query and key dimensions of each kind of array.
QUERY_DIM, KEY_DIM, STATISTIC_DIM, SIDE_QUERY_DIM, SIDE_KEY_DIM = -4, -3, -1, -2, -1
# Collectives overlap best with unrolled code, but each unrolled tile adds compile time.
_UNROLLED_CALLS = 2


class Operands(NamedTuple):
    """One device's shards, in the order of `BlockTile`. Side inputs are not sharded by key."""

    queries: Array
    keys: Array
    values: Array
    sides: Sequence[Array]
    statistics: Sequence[Array] = ()
    output: Array = None
    cotangent: Array = None


class RingAttention:
    """`group` has the devices over which the queries are sharded."""

    def __init__(self, kernel: TileKernel, tiling: Tiling, group: Group) -> None:
        self._kernel, self._tiling, self._group = kernel, tiling, group

    def run_forward(self, operands: Operands, types: Sequence[TensorType]) -> list[Array]:
        """Returns the attention output, and each query's log-sum-exp in `len(types) - 1` terms."""
        if self._tiling.is_one_tile:
            return self._normalize_state(
                self._kernel.run_forward(self._to_single_tile(operands), None), types
            )
        *batch, rows, heads, group, _ = operands.queries.shape
        wide, width = get_accumulation_dtype(operands.queries.dtype), operands.values.shape[-1]
        zeros = jnp.zeros((*batch, heads, group, rows), wide)
        state = SoftmaxState(
            jnp.zeros((*batch, rows, heads, group, width), wide), zeros - np.inf, zeros
        )
        dims, height = SoftmaxState(QUERY_DIM, STATISTIC_DIM, STATISTIC_DIM), self._tiling.tile[0]

        def accumulate_tile(
            state: SoftmaxState, kernel: TileKernel, tile: BlockTile
        ) -> SoftmaxState:
            old = SoftmaxState(
                *(_slice_dim(x, tile.rows.local, height, dim) for x, dim in zip(state, dims))
            )
            new = _merge_states(old, kernel.run_forward(tile, old.max_logit))
            return SoftmaxState(
                *(_update_dim(*each, tile.rows.local) for each in zip(state, new, dims))
            )

        state = self._run_ring(
            functools.partial(self._scan_tiles, accumulate_tile), state, operands
        )
        output, *statistics = self._normalize_state(state, types)
        results = [self._swap_halves(output, QUERY_DIM)]
        return self._force_sends(
            results + [self._swap_halves(x, STATISTIC_DIM) for x in statistics]
        )

    def _normalize_state(self, state: SoftmaxState, types: Sequence[TensorType]) -> list[Array]:
        output, statistics = state.values, [state.max_logit]
        if state.total is not None:
            output /= to_query_shape(jnp.where(state.max_logit == -np.inf, 1, state.total))
            rest = jnp.log(state.total)
            statistics = [state.max_logit, rest] if len(types) == 3 else [state.max_logit + rest]
        return [output.astype(types[0].dtype), *statistics]

    def run_backward(
        self, operands: Operands, gradients: Sequence[Gradient], types: Sequence[TensorType]
    ) -> list[Array]:
        if self._tiling.is_one_tile:
            if isinstance(
                self._kernel, BlockwiseTileKernel
            ):  # Otherwise XLA keeps the forward op's scores.
                operands = lax.optimization_barrier(operands)
            tile, shapes = self._to_single_tile(operands), [x.shape for x in types]
            terms = self._kernel.run_backward(tile, gradients, shapes, False)
            return [term.astype(x.dtype) for term, x in zip(terms, types)]
        wide = get_accumulation_dtype(operands.queries.dtype)

        def accumulate_tile(sums: list[Array], kernel: TileKernel, tile: BlockTile) -> list[Array]:
            windows = [self._locate_tile(x.operand, y.shape, tile) for x, y in zip(gradients, sums)]
            olds = [lax.dynamic_slice(x, *window) for x, window in zip(sums, windows)]
            terms = kernel.run_backward(tile, gradients, [old.shape for old in olds], True)
            return [
                lax.dynamic_update_slice(x, old + term, starts)
                for x, old, term, (starts, _) in zip(sums, olds, terms, windows)
            ]

        sent_indices = [i for i, x in enumerate(gradients) if is_sent_on_ring(x, self._tiling)]
        shifts = self._tiling.shifts
        shift_deltas = dict(zip(shifts, np.diff(shifts, prepend=0).tolist()))

        def run_step(sums: list[Array], ring_step: RingStep, current: Operands) -> list[Array]:
            """The key gradients lag by one ring step, so their sends also overlap computation."""
            delta = shift_deltas[ring_step.shift]
            received = {
                i: self._send_shifted(sums[i].astype(types[i].dtype), delta)
                for i in sent_indices
                if delta
            }
            fresh = [jnp.zeros_like(x) if i in received else x for i, x in enumerate(sums)]
            sums = self._scan_tiles(accumulate_tile, fresh, ring_step, current)
            return [x + received[i] if i in received else x for i, x in enumerate(sums)]

        sums = self._run_ring(run_step, [jnp.zeros(x.shape, wide) for x in types], operands)
        results = [x.astype(tensor.dtype) for x, tensor in zip(sums, types)]
        for i in sent_indices:
            results[i] = self._send_shifted(results[i], -shifts[-1])
        return [
            self._swap_halves(y, get_mirrored_dim(x, self._tiling))
            for x, y in zip(gradients, results)
        ]

    def _swap_halves(self, x: Array, dim: int | None) -> Array:
        """Converts to or from the mirrored order along `dim`."""
        if not self._tiling.is_mirrored or dim is None or not _has_extent(x.shape, dim):
            return x
        (first, second), count = jnp.split(x, 2, dim), self._group.size
        second = self._group.permute(second, [(i, count - 1 - i) for i in range(count)])
        return jnp.concatenate([first, second], dim)

    def _force_sends(self, swapped: Any) -> Any:
        """Keeps XLA from removing unused sends, so that the op sends exactly what it declares."""
        return lax.optimization_barrier(swapped) if self._tiling.is_mirrored else swapped

    def _send_shifted(self, x: Array, shift: int) -> Array:
        count = self._group.size
        pairs = [(i, (i + shift) % count) for i in range(count)]
        return self._group.permute(x, pairs) if shift else x

    def _run_ring(self, run_step: Callable[..., Any], state: Any, operands: Operands) -> Any:
        """Calls `visit` at each ring step, after starting to send the next keys and values."""

        def send_keys(operands: Operands, shift: int) -> Operands:
            keys, values = (self._send_shifted(x, shift) for x in (operands.keys, operands.values))
            return operands._replace(keys=keys, values=values)

        ring_steps, dims = self._tiling.list_ring_steps(), get_mirrored_dims(operands, self._tiling)
        current = send_keys(
            self._force_sends(jax.tree.map(self._swap_halves, operands, dims)), ring_steps[0].shift
        )
        for ring_step, following in itertools.pairwise(ring_steps):
            upcoming = send_keys(current, following.shift - ring_step.shift)
            # Without the barrier, XLA sends and slices for all steps early, and keeps them live.
            state, current = lax.optimization_barrier(
                (run_step(state, ring_step, current), upcoming)
            )
        return run_step(state, ring_steps[-1], current)

    def _scan_tiles(
        self,
        accumulate_tile: Callable[..., Any],
        state: Any,
        ring_step: RingStep,
        current: Operands,
    ) -> Any:
        for kernel, tiles in self._group_by_kernel(ring_step.tiles):
            repeats = tiles[..., -1].any(axis=(0, 1))

            def run_tile(
                state: Any, spans: Array, kernel: TileKernel = kernel, repeats: Any = repeats
            ):
                rows, columns = (
                    TileStart(span[0], span[1], span[2] if repeated else None)
                    for span, repeated in zip(spans, repeats)
                )
                return accumulate_tile(
                    state, kernel, self._slice_tile(current, rows, columns)
                ), None

            unroll = isinstance(kernel, CudnnTileKernel) and tiles.shape[1] <= _UNROLLED_CALLS
            state, _ = lax.scan(
                run_tile, state, jnp.asarray(tiles)[self._group.get_position()], unroll=unroll
            )
        return state

    def _group_by_kernel(self, tiles: np.ndarray) -> list[tuple[TileKernel, np.ndarray]]:
        """cuDNN masks only the tiles on the diagonal, which come first on every device."""
        kernel = self._kernel
        if not isinstance(kernel, CudnnTileKernel) or not kernel.is_causal:
            return [(kernel, tiles)]
        diagonal = np.count_nonzero(tiles[0, :, 0, 1] == tiles[0, :, 1, 1])
        parts = (
            (kernel, tiles[:, :diagonal]),
            (kernel._replace(is_causal=False), tiles[:, diagonal:]),
        )
        return [(kernel, tiles) for kernel, tiles in parts if tiles.size]

    def _to_single_tile(self, operands: Operands) -> BlockTile:
        rows = TileStart(0, self._group.get_position() * self._tiling.tile[0], None)
        return BlockTile(rows, TileStart(0, 0, None), *operands)

    def _slice_tile(self, operands: Operands, rows: TileStart, columns: TileStart) -> BlockTile:
        height, width = self._tiling.tile

        def slice_rows(x: Array, dim: int = QUERY_DIM) -> Array:
            return None if x is None else _slice_dim(x, rows.local, height, dim)

        return BlockTile(
            rows,
            columns,
            slice_rows(operands.queries),
            _slice_dim(operands.keys, columns.local, width, KEY_DIM),
            _slice_dim(operands.values, columns.local, width, KEY_DIM),
            [
                _slice_dim(slice_rows(x, SIDE_QUERY_DIM), columns.position, width, SIDE_KEY_DIM)
                for x in operands.sides
            ],
            [slice_rows(x, STATISTIC_DIM) for x in operands.statistics],
            slice_rows(operands.output),
            slice_rows(operands.cotangent),
        )

    def _locate_tile(
        self, operand: Operand, shape: Sequence[int], tile: BlockTile
    ) -> tuple[list[Any], list[int]]:
        """The starts and sizes of the tile's part of a gradient."""
        (height, width), rows, columns = self._tiling.tile, tile.rows, tile.columns
        parts = {
            Operand.QUERIES: {QUERY_DIM: (rows.local, height)},
            Operand.SIDE: {
                SIDE_QUERY_DIM: (rows.local, height),
                SIDE_KEY_DIM: (columns.position, width),
            },
        }.get(operand, {KEY_DIM: (columns.local, width)})
        starts, sizes = [np.int32(0)] * len(shape), list(shape)
        for dim, part in parts.items():
            if _has_extent(shape, dim):
                starts[dim], sizes[dim] = part
        return starts, sizes


def is_sent_on_ring(gradient: Gradient, tiling: Tiling) -> bool:
    return tiling.is_ring and gradient.operand in (Operand.KEYS, Operand.VALUES)


def get_mirrored_dim(gradient: Gradient, tiling: Tiling) -> int | None:
    """The dimension along which `gradient` is mirrored, if any."""
    others = KEY_DIM if tiling.is_ring else None
    return {Operand.QUERIES: QUERY_DIM, Operand.SIDE: SIDE_QUERY_DIM}.get(gradient.operand, others)


def get_mirrored_dims(operands: Operands, tiling: Tiling) -> Operands:
    """The dimension along which each operand is mirrored, if any."""
    keys = KEY_DIM if tiling.is_ring else None
    rows = [None if x is None else QUERY_DIM for x in (operands.output, operands.cotangent)]
    sides, statistics = len(operands.sides), len(operands.statistics)
    return Operands(
        QUERY_DIM, keys, keys, [SIDE_QUERY_DIM] * sides, [STATISTIC_DIM] * statistics, *rows
    )


def _has_extent(shape: Sequence[int], dim: int) -> bool:
    return bool(shape) and shape[dim] > 1


def _slice_dim(x: Array, start: Array, length: int, dim: int) -> Array:
    if not _has_extent(x.shape, dim) or x.shape[dim] == length:
        return x
    return lax.dynamic_slice_in_dim(x, start, length, dim, allow_negative_indices=False)


def _update_dim(array: Array, part: Array, dim: int, start: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(array, part, start, dim, allow_negative_indices=False)


def _merge_states(*states: SoftmaxState) -> SoftmaxState:
    """A query whose keys are all masked by -inf yields NaN, as the unfused computation does."""
    max_logit = jnp.maximum(*(state.max_logit for state in states))
    values = total = 0
    for state in states:
        scale = jnp.where(state.max_logit == max_logit, 1, jnp.exp(state.max_logit - max_logit))
        contributes = (state.max_logit != -np.inf) | (max_logit == -np.inf)
        values += jnp.where(to_query_shape(contributes), state.values * to_query_shape(scale), 0)
        total += scale if state.total is None else jnp.where(contributes, state.total * scale, 0)
    return SoftmaxState(values, max_logit, total)
