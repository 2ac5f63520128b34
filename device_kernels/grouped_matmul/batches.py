"""Runs a body on one device: one batch for all experts, then a loop over tiles of overflow rows.

The batch uses ordinary batched matmuls, which read each weight once and without a copy.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..._support.lazy import jax, jnp, lax
from ...layouts import Array
from .body import Body, InputKind
from .capacities import Capacities


class Rows(NamedTuple):
    """Each entry of `array` represents `repeats` consecutive rows, one per choice of a token."""

    array: Array
    repeats: int = 1

    def gather_rows(self, rows: Array) -> Array:
        return gather_or_zero(self.array, rows // self.repeats)


class Assignments(NamedTuple):
    """Each row's expert, and the row's rank among that expert's rows.

    A row whose expert index is out of bounds is not computed.
    """

    expert: Array
    rank: Array


class Outputs(NamedTuple):
    results: list[Array]
    sums: list[Array]


def gather_or_zero(array: Array, indices: Array) -> Array:
    return array.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def scatter_in_bounds(array: Array, indices: Array, updates: Array) -> Array:
    return array.at[indices].set(updates, mode="drop", wrap_negative_indices=False)


def invert_slots(slots: Array, count: int) -> Array:
    """Maps each of `count` slots to its row. An empty slot gets an out-of-bounds index."""
    rows = jnp.arange(len(slots), dtype="int32")
    return scatter_in_bounds(jnp.full(count, len(slots), "int32"), slots, rows)


def compute_offsets(counts: Array, axis: int = -1) -> Array:
    return jnp.cumsum(counts, axis, dtype="int32") - counts


def rank_rows(expert: Array, count: int) -> tuple[Assignments, Array]:
    """Returns the assignments of rows with these `expert` indices, and each expert's row count."""
    rows = jnp.arange(len(expert), dtype="int32")
    sorted_experts, order = lax.sort_key_val(expert, rows)
    counts = jnp.zeros(count, "int32").at[expert].add(1, mode="drop")
    return Assignments(
        expert,
        scatter_in_bounds(
            rows, order, rows - gather_or_zero(compute_offsets(counts), sorted_experts)
        ),
    ), counts


class LocalExperts(NamedTuple):
    """One device's experts. `tables` has the body's inputs that are not per row.

    The sums in `widened_sums` are partial sum terms, and are not rounded.
    """

    body: Body
    tables: Mapping[int, Array]
    sizes: Capacities
    widened_sums: Collection[int] = ()

    def compute_batch_slots(self, assignments: Assignments) -> Array:
        count, length = self.sizes.experts, self.sizes.batch
        fits = (assignments.expert < count) & (assignments.rank < length)
        return jnp.where(fits, assignments.expert * length + assignments.rank, count * length)

    def make_zero_outputs(self, rows: int) -> Outputs:
        body, types = self.body, self.body.types
        sums = (types[i].term_type if i in self.widened_sums else types[i] for i in body.sums)
        return Outputs(
            [jnp.zeros((rows, *types[i].shape[1:]), types[i].dtype) for i in body.results],
            [jnp.zeros((self.sizes.experts, *x.shape), x.dtype) for x in sums],
        )

    def run_batch(
        self, rows: Mapping[int, Rows], assignments: Assignments, restored: Sequence[Array]
    ) -> tuple[Outputs, list[Array]]:
        """Also returns the saved values. Rows beyond the batch capacity get zero results."""
        body, shape = self.body, (self.sizes.experts, self.sizes.batch)
        if not self.sizes.batch:
            types = [body.types[i] for i in body.saved]
            saved = [jnp.zeros((*shape, *x.shape[1:]), x.dtype) for x in types]
            return self.make_zero_outputs(len(assignments.expert)), saved
        slots = self.compute_batch_slots(assignments)
        sources = invert_slots(slots, shape[0] * shape[1]).reshape(shape)
        inputs = {**self.tables, **dict(zip(body.restored, restored))}
        inputs.update((i, rows[i].gather_rows(sources)) for i in body.find_dependencies(True).rows)

        def run_expert(inputs: dict[int, Array], is_valid: Array) -> list[list[Array]]:
            values = body.compute_values(inputs, is_valid, True, self.widened_sums)
            return [
                [values[i] for i in indices] for indices in (body.results, body.sums, body.saved)
            ]

        axes = {i: None if i in body.list_inputs(InputKind.ALL) else 0 for i in inputs}
        results, sums, saved = jax.vmap(run_expert, (axes, 0))(inputs, sources < len(slots))
        return Outputs([gather_or_zero(lax.collapse(y, 0, 2), slots) for y in results], sums), saved

    def run_tiles(
        self, rows: Mapping[int, Rows], assignments: Assignments, counts: Array, outputs: Outputs
    ) -> Outputs:
        """Writes these rows' results, and adds them to the sums, rounding once per expert."""
        body, length, total = self.body, self.sizes.tile, len(assignments.expert)
        offsets, tiles = compute_offsets(counts), (counts + length - 1) // length
        is_local = assignments.expert < len(counts)
        order = invert_slots(
            jnp.where(
                is_local, gather_or_zero(offsets, assignments.expert) + assignments.rank, total
            ),
            total,
        )
        ends = jnp.cumsum(tiles, dtype="int32")

        def run_tile(
            tile: Array, state: tuple[Outputs, list[Array]]
        ) -> tuple[Outputs, list[Array]]:
            (results, sums), terms = state
            expert = jnp.sum(ends <= tile, dtype="int32")

            def select_expert(x: Array) -> Array:
                return lax.dynamic_index_in_dim(x, expert, 0, False, allow_negative_indices=False)

            ranks = (tile - select_expert(ends - tiles)) * length + jnp.arange(
                length, dtype="int32"
            )
            is_valid = ranks < select_expert(counts)
            sources = jnp.where(
                is_valid, gather_or_zero(order, select_expert(offsets) + ranks), total
            )
            inputs = {
                i: select_expert(x) if i in body.list_inputs(InputKind.EXPERT) else x
                for i, x in self.tables.items()
            }
            inputs.update(
                (i, rows[i].gather_rows(sources)) for i in body.find_dependencies(False).rows
            )
            values = body.compute_values(inputs, is_valid, False, body.sums)
            results = [
                scatter_in_bounds(y, sources, values[i]) for y, i in zip(results, body.results)
            ]
            terms = [
                jnp.where(ranks[0] == 0, select_expert(y).astype(x.dtype), x) + values[i]
                for x, y, i in zip(terms, sums, body.sums)
            ]
            sums = [
                lax.dynamic_update_index_in_dim(y, x.astype(y.dtype), expert, 0)
                for x, y in zip(terms, sums)
            ]
            return Outputs(results, sums), terms

        terms = [jnp.zeros(*body.types[i].term_type[:2]) for i in body.sums]
        return lax.fori_loop(jnp.int32(0), ends[-1], run_tile, (outputs, terms))[0]

    def run_rows(
        self,
        rows: Mapping[int, Rows],
        assignments: Assignments,
        counts: Array,
        restored: Sequence[Array] = (),
        is_batched: Array = True,
    ) -> tuple[Outputs, list[Array]]:
        """Runs local rows. If `is_batched` is false, all of them run in tiles."""
        count, length = self.sizes.experts, jnp.where(is_batched, self.sizes.batch, 0)
        is_in_batch = assignments.rank < length
        batched = Assignments(jnp.where(is_in_batch, assignments.expert, count), assignments.rank)
        overflow = Assignments(
            jnp.where(is_in_batch, count, assignments.expert), assignments.rank - length
        )
        outputs, saved = self.run_batch(rows, batched, restored)
        return self.run_tiles(rows, overflow, jnp.maximum(counts - length, 0), outputs), saved
