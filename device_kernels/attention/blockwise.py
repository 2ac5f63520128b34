"""Computes one tile of attention in plain JAX, for any device, dtype and score function."""

import functools
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from ..._support.lazy import jax, jnp, lax
from ...layouts import Array, Shape
from .formulas import Band, FormulaInputs, Multiplier, Scoring, evaluate_formula
from .tiling import TileStart


class Operand(Enum):
    QUERIES = auto()
    KEYS = auto()
    VALUES = auto()
    SIDE = auto()


class Gradient(NamedTuple):
    """`chain` maps the gradient of the logits to that of the scores, or of a side input."""

    operand: Operand
    chain: Multiplier = Multiplier()


class BlockTile(NamedTuple):
    """A tile's slices of the operands. The last three are set only in the backward pass."""

    rows: TileStart
    columns: TileStart
    queries: Array
    keys: Array
    values: Array
    sides: Sequence[Array]
    statistics: Sequence[Array] = ()  # Per query, the terms of the log-sum-exp, the largest first.
    output: Array = None
    cotangent: Array = None


class SoftmaxState(NamedTuple):
    """The sums of the weighted values and of the weights over some keys, over `exp(max_logit)`."""

    values: Array
    max_logit: Array
    total: Array


def to_query_shape(statistic: Array) -> Array:
    """Transposes [..., head, group, query] to a shape that broadcasts against the queries."""
    return jnp.moveaxis(statistic, -1, -3)[..., None]


def get_accumulation_dtype(dtype: Any) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


class BlockwiseTileKernel(NamedTuple):
    scoring: Scoring
    full_band: Band
    precision: Any

    def run_forward(self, tile: BlockTile, max_logit: Array | None) -> SoftmaxState:
        """`max_logit` is each query's running maximum."""

        def compute_state() -> SoftmaxState:
            entries, logits, _ = self._compute_logits(tile)
            largest = logits.max(axis=-1)
            weights = jnp.exp(logits - largest[..., None])
            dropped_out = self.scoring.dropout.apply_to(weights, entries)
            return SoftmaxState(
                self._contract_keys(dropped_out, tile.values), largest, weights.sum(axis=-1)
            )

        def make_empty(template: SoftmaxState) -> SoftmaxState:
            empty = jax.tree.map(jnp.zeros_like, template)
            return empty._replace(max_logit=empty.max_logit - np.inf)

        return self._run_unless_masked(tile, max_logit, compute_state, make_empty)

    def run_backward(
        self,
        tile: BlockTile,
        gradients: Sequence[Gradient],
        shapes: Sequence[Shape],
        may_skip: bool,
    ) -> list[Array]:
        """Returns this tile's term of each gradient."""

        def compute_terms() -> list[Array]:
            entries, logits, is_new = self._compute_logits(tile)
            for statistic in tile.statistics:  # Their sum would lose precision under a huge mask.
                logits -= statistic[..., None]
            weights, dropout = jnp.exp(logits), self.scoring.dropout
            weights_cotangent = dropout.apply_to(
                self._compute_scores(tile.cotangent, tile.values), entries
            )
            mean = (tile.cotangent.astype(weights.dtype) * tile.output).sum(axis=-1)
            logits_cotangent = weights * (weights_cotangent - jnp.moveaxis(mean, -3, -1)[..., None])

            def compute_term(gradient: Gradient, shape: Shape) -> Array:
                is_values = gradient.operand is Operand.VALUES
                chain, source = (
                    (dropout, weights) if is_values else (gradient.chain, logits_cotangent)
                )
                cotangent = chain.apply_to(source, entries)
                cotangent = cotangent if is_new is None else jnp.where(is_new, cotangent, 0)
                if gradient.operand is Operand.SIDE:
                    return cotangent.sum(
                        tuple(d for d, n in enumerate(shape) if n == 1), keepdims=True
                    )
                if gradient.operand is Operand.QUERIES:
                    return self._contract_keys(cotangent, tile.keys)
                rows = tile.cotangent if is_values else tile.queries
                return self._contract_queries(cotangent, rows)

            return list(map(compute_term, gradients, shapes))

        max_logit = tile.statistics[0] if may_skip else None
        return self._run_unless_masked(
            tile, max_logit, compute_terms, lambda template: [*map(jnp.zeros_like, template)]
        )

    def _multiply_matrices(self, a: Array, b: Array) -> Array:
        """A plain batched matmul. `jnp.einsum` would transpose the scores, the largest operand."""
        wide = get_accumulation_dtype(a.dtype)
        return jnp.matmul(a, b, precision=self.precision, preferred_element_type=wide)

    def _compute_scores(self, rows: Array, columns: Array) -> Array:
        rows = jnp.moveaxis(rows, -4, -2)
        scores = self._multiply_matrices(_flatten_groups(rows), jnp.moveaxis(columns, -3, -1))
        return scores.reshape(*rows.shape[:-1], -1)

    def _contract_keys(self, weights: Array, columns: Array) -> Array:
        output = self._multiply_matrices(
            _flatten_groups(weights).astype(columns.dtype), columns.swapaxes(-3, -2)
        )
        return jnp.moveaxis(output.reshape(*weights.shape[:-1], -1), -2, -4)

    def _contract_queries(self, weights: Array, rows: Array) -> Array:
        flat = _flatten_groups(jnp.moveaxis(rows, -4, -2))
        return jnp.moveaxis(
            self._multiply_matrices(flat.mT, _flatten_groups(weights).astype(rows.dtype)), -1, -3
        )

    def _compute_logits(self, tile: BlockTile) -> tuple[FormulaInputs, Array, Array | None]:
        """Returns the formula inputs, the logits and, if needed, the mask of unrepeated scores."""
        entries, band = (
            _make_formula_inputs(tile, self._compute_scores(tile.queries, tile.keys)),
            self.scoring.band,
        )
        logits = evaluate_formula(self.scoring.logits, entries).astype(entries.scores.dtype)
        unrepeated = [
            positions >= span.position + span.repeated
            for span, positions in ((tile.rows, entries.queries), (tile.columns, entries.keys))
            if span.repeated is not None
        ]
        masks = list(unrepeated)
        if self.scoring.is_certain:
            offsets = entries.queries - entries.keys
            masks += [offsets >= band.min_offset] * (band.min_offset > self.full_band.min_offset)
            masks += [offsets <= band.max_offset] * (band.max_offset < self.full_band.max_offset)
        if masks:
            logits = jnp.where(functools.reduce(jnp.logical_and, masks), logits, -np.inf)
        may_be_nan = unrepeated and not self.scoring.is_certain
        return (
            entries,
            logits,
            functools.reduce(jnp.logical_and, unrepeated) if may_be_nan else None,
        )

    def _run_unless_masked(
        self,
        tile: BlockTile,
        max_logit: Array | None,
        compute: Callable[[], Any],
        make_empty: Callable[[Any], Any],
    ) -> Any:
        """Skips `compute` if every weight would underflow for any possible scores.

        The product of the largest query and key norms bounds the scores; the logits are monotonic.
        """
        if max_logit is None or not self.scoring.checks_tiles:
            return compute()
        wide, operands = max_logit.dtype, (tile.queries, tile.keys)
        query, key = (jnp.linalg.norm(x.astype(wide), axis=-1).max() for x in operands)
        bound = 1.01 * query * key  # The margin covers the matmul's rounding.
        extremes = [
            evaluate_formula(self.scoring.logits, _make_formula_inputs(tile, end))
            for end in (-bound, bound)
        ]
        highest = jnp.atleast_2d(jnp.maximum(*extremes)).astype(wide).max(axis=-1)
        is_masked = jnp.all(highest - max_logit < np.log(np.finfo(wide).tiny))
        compute = jax.jit(compute)  # Traced once for its types and for the branch.
        return lax.cond(is_masked, lambda: make_empty(jax.eval_shape(compute)), compute)


def _flatten_groups(x: Array) -> Array:
    """Merges the group and query dimensions into the rows of one matrix."""
    return x.reshape(*x.shape[:-3], -1, x.shape[-1])


def _make_formula_inputs(tile: BlockTile, scores: Array) -> FormulaInputs:
    queries = tile.rows.position + jnp.arange(tile.queries.shape[-4], dtype=np.int32)
    keys = tile.columns.position + jnp.arange(tile.keys.shape[-3], dtype=np.int32)
    return FormulaInputs(scores, queries[:, None], keys, tile.sides)
