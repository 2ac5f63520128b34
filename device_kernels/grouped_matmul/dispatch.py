"""Sends rows to their experts' devices and back, in all-to-alls of a fixed size.

The row counts per device and expert are all-gathered, so every device computes the same slots and
the same number of rounds, and no indices are sent. The first round fills the batch.
"""

from collections.abc import Mapping, Sequence

from ..._support.lazy import jnp, lax
from ...layouts import Array, Group
from .batches import (
    Assignments,
    LocalExperts,
    Outputs,
    Rows,
    compute_offsets,
    gather_or_zero,
    invert_slots,
    scatter_in_bounds,
)


def dispatch_rows(
    experts: LocalExperts,
    group: Group,
    rows: Mapping[int, Rows],
    assignments: Assignments,
    local_counts: Array,
    restored: Sequence[Array],
    is_batched: Array,
) -> tuple[Outputs, list[Array]]:
    """Like `LocalExperts.run_rows`, but `assignments` index the experts of all of `group`."""
    body, sizes = experts.body, experts.sizes
    # By sender, by receiver and by the receiver's expert.
    counts = group.all_gather(local_counts, 0).reshape(group.size, group.size, sizes.experts)
    batched = jnp.where(is_batched, _allocate_batch(counts, sizes.batch, sizes.first_round), 0)
    if sizes.batch:
        first = _Round(group, assignments, jnp.zeros_like(batched), batched, sizes.first_round)
        received = first.send_rows(rows, body.find_dependencies(True).rows)
        (results, sums), saved = experts.run_batch(received, first.assign_received_rows(), restored)
        outputs = Outputs(
            [gather_or_zero(group.all_to_all(y, 0, 0), first.slots) for y in results], sums
        )
    else:
        outputs, saved = experts.run_batch(rows, assignments, restored)
    overflow, width = counts - batched, sizes.later_round

    def run_round(index: Array, outputs: Outputs) -> Outputs:
        done, due = (_truncate_counts(overflow, n * width, -1) for n in (index, index + 1))
        later = _Round(group, assignments, batched + done, due - done, width)
        received = later.send_rows(rows, body.find_dependencies(False).rows)
        initial = Outputs(experts.make_zero_outputs(group.size * width).results, outputs.sums)
        results, sums = experts.run_tiles(
            received, later.assign_received_rows(), later.received_counts.sum(0), initial
        )
        returned = (group.all_to_all(y, 0, 0) for y in results)
        return Outputs(
            [scatter_in_bounds(x, later.sources, y) for x, y in zip(outputs.results, returned)],
            sums,
        )

    rounds = (overflow.sum(-1, dtype="int32").max() + width - 1) // width
    return lax.fori_loop(jnp.int32(0), rounds, run_round, outputs), saved


def _truncate_counts(counts: Array, limit: Array, axis: int) -> Array:
    """Truncates `counts` so that their cumulative sum along `axis` does not exceed `limit`."""
    return jnp.clip(limit - compute_offsets(counts, axis), 0, counts)


def _allocate_batch(counts: Array, batch: int, width: int) -> Array:
    """Divides a full batch equally among the senders, so that their overflows are balanced."""
    quotas = jnp.minimum(counts, batch // len(counts))
    unused = batch - quotas.sum(0, dtype="int32")
    return _truncate_counts(quotas + _truncate_counts(counts - quotas, unused, 0), width, -1)


class _Round:
    """Sends the `counts` rows after the `done` ones, in `width` slots per receiver."""

    def __init__(
        self, group: Group, assignments: Assignments, done: Array, counts: Array, width: int
    ):
        self._group, self._width, position = group, width, group.get_position()
        self.received_counts = counts[:, position]

        def gather_per_row(table: Array) -> Array:
            return gather_or_zero(table[position].ravel(), assignments.expert)

        rank, total = assignments.rank - gather_per_row(done), group.size * width
        offsets = compute_offsets(counts) + width * jnp.arange(group.size, dtype="int32")[:, None]
        self.slots = jnp.where(
            (rank >= 0) & (rank < gather_per_row(counts)), gather_per_row(offsets) + rank, total
        )
        self.sources = invert_slots(self.slots, total)

    def send_rows(self, rows: Mapping[int, Rows], indices: Sequence[int]) -> dict[int, Rows]:
        return {
            i: Rows(self._group.all_to_all(rows[i].gather_rows(self.sources), 0, 0))
            for i in indices
        }

    def assign_received_rows(self) -> Assignments:
        """Each sender's rows arrive sorted by expert."""
        counts, slot = self.received_counts, jnp.arange(self._width, dtype="int32")
        expert = jnp.sum(
            (compute_offsets(counts) + counts)[:, None] <= slot[:, None], -1, dtype="int32"
        )
        shifts = jnp.take_along_axis(
            compute_offsets(counts, 0) - compute_offsets(counts), expert, 1, mode="clip"
        )
        return Assignments(expert.ravel(), (slot + shifts).ravel())
