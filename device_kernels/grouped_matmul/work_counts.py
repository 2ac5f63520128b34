"""The work counts and scratch memory of a body on one device, under uniformly random routing."""

import functools
from collections.abc import Collection

import numpy as np

from ...cost_model import KernelWork, Work
from .body import Body, InputKind
from .capacities import Capacities, estimate_tile_count, is_later_round_likely

# XLA's kernel counts on an H100 for computing row indices, locally and with an exchange. A loop
# with a data-dependent bound synchronizes with the host, which takes about five launches.
_INDEX_KERNELS, _EXCHANGE_KERNELS, _HOST_SYNC_LAUNCHES = 12, 8, 5
# The passes of those kernels over a row's index, mostly in the sort.
_INDEX_PASSES = 30


def _sum_bytes(body: Body, values: Collection[int]) -> int:
    return sum(body.types[i].nbytes for i in values)


def _count_body_kernels(body: Body, experts: int, rows: int, is_batch: bool) -> list[KernelWork]:
    """The ops between matmuls are fused, so only the matmuls' operands and results are stored."""
    dependencies, tables = (
        body.find_dependencies(is_batch),
        set(body.list_inputs(InputKind.EXPERT, InputKind.ALL)),
    )
    kernels, stored, fused = [], {*dependencies.rows, *body.restored * is_batch}, set()
    written = {*body.results, *body.saved * is_batch}
    for (op, operands, sums), outputs in dependencies.steps:
        if not op.is_matmul:
            fused.update(operands, outputs)
            continue
        per_expert = [i for i in operands if i in tables] + [*outputs] * sums
        per_row = [i for i in (*operands, *outputs) if i not in per_expert]
        traffic = experts * (_sum_bytes(body, per_expert) + rows * _sum_bytes(body, per_row))
        kernels.append(KernelWork(experts * rows * op.flops(), traffic, op.compute_unit))
        stored.update(per_row)
    return [*kernels, KernelWork(0, experts * rows * _sum_bytes(body, fused & (stored | written)))]


@functools.lru_cache(maxsize=4096)
def count_work(body: Body, sizes: Capacities) -> Work:
    index_launches = _INDEX_KERNELS + _HOST_SYNC_LAUNCHES
    kernels = [KernelWork(0, 4 * _INDEX_PASSES * sizes.rows, launch_count=index_launches)]
    is_sent, result_bytes = sizes.senders > 1, _sum_bytes(body, body.results)
    sent_rows = sizes.senders * sizes.first_round * is_sent
    if sizes.batch:  # A gather reads and writes each row, into the batch and out of it.
        input_bytes = _sum_bytes(body, body.find_dependencies(True).rows)
        nbytes = (
            input_bytes * sizes.experts * (sizes.batch + sizes.mean) + result_bytes * 2 * sizes.rows
        )
        nbytes += 2 * sent_rows * (input_bytes + result_bytes)
        kernels.append(KernelWork(0, nbytes, launch_count=2))
        kernels += _count_body_kernels(body, sizes.experts, sizes.batch, True)
    row_bytes = _sum_bytes(body, body.find_dependencies(False).rows) + result_bytes
    if is_sent:
        kernels.append(KernelWork(launch_count=_EXCHANGE_KERNELS))
    if is_later_round_likely(sizes):
        nbytes = 2 * sizes.senders * sizes.later_round * row_bytes
        kernels.append(
            KernelWork(0, nbytes, launch_count=_EXCHANGE_KERNELS + 2 * _HOST_SYNC_LAUNCHES)
        )
    # A tile copies its expert's weights, and reads and writes each sum and its float32 accumulator.
    copied_bytes = 2 * _sum_bytes(body, body.list_inputs(InputKind.EXPERT)) + 8 * _sum_bytes(
        body, body.sums
    )
    copy = KernelWork(0, copied_bytes + 2 * sizes.tile * row_bytes, launch_count=index_launches)
    tile = Work([*_count_body_kernels(body, 1, sizes.tile, False), copy])
    kernels += tile.repeat_kernels(sizes.experts * estimate_tile_count(sizes))
    return Work(kernels, _count_scratch_bytes(body, sizes))


def _compute_peak_row_bytes(body: Body, is_batch: bool) -> int:
    """The peak bytes of one row's stored values, excluding the saved and restored ones."""
    dependencies = body.find_dependencies(is_batch)
    sources = {
        i: {i} for i in dependencies.rows
    }  # The stored values that each value is computed from.
    first_use, last_use = dict.fromkeys(dependencies.rows, 0), dict.fromkeys(dependencies.rows, 0)

    def record_store(value: int, time: int) -> None:
        last_use.update(dict.fromkeys(sources[value], time))
        first_use.setdefault(value, time)
        sources[value], last_use[value] = {value}, time

    for time, (step, outputs) in enumerate(dependencies.steps):
        for value in outputs:
            sources[value] = set().union(*(sources.get(i, ()) for i in step.operands))
        if step.op.is_matmul:
            for value in (*step.operands, *outputs[step.sums :]):
                if value in sources:
                    record_store(value, time)
    for value in body.results:
        record_store(value, len(dependencies.steps))
    live = np.zeros(len(dependencies.steps) + 1, int)
    for value in first_use.keys() - set(body.saved * is_batch):
        live[first_use[value] : last_use[value] + 1] += body.types[value].nbytes
    return int(live.max())


def _count_scratch_bytes(body: Body, sizes: Capacities) -> float:
    """The results are written last, so the batch can use their memory until then."""
    slots, results = sizes.experts * sizes.batch, _sum_bytes(body, body.results)
    sent = sizes.senders * sizes.first_round * (sizes.senders > 1)
    row_bytes = max(_sum_bytes(body, body.find_dependencies(True).rows), results)
    batch = max(slots * _compute_peak_row_bytes(body, True), (max(slots, sent) + sent) * row_bytes)
    terms = sum(body.types[i].term_type.nbytes for i in body.sums)
    tile = (
        _sum_bytes(body, body.list_inputs(InputKind.EXPERT))
        + 2 * terms
        + sizes.tile * _compute_peak_row_bytes(body, False)
    )
    later = sizes.senders * sizes.later_round * (sizes.senders > 1)
    later *= _sum_bytes(body, body.find_dependencies(False).rows) + 2 * results
    return max(batch - sizes.rows * results, max(slots, sent) * results, tile + later)
