"""Selects an op's implementation, and passes its work counts to the cost model."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..cost_model import CostModel, Work
from ..layouts import Network
from .base import Fusion, OpInfo, Shard
from .implementations import IMPLEMENTATIONS
from .shard import Implementation
from .strategy import Strategy


class Selection(NamedTuple):
    implementation: Implementation | None  # None is the reference kernel.
    work: Work


def list_implementations(op: OpInfo) -> list[Implementation]:
    return [x for x in IMPLEMENTATIONS if op.name in x.op_names and not op.computes_on_host]


def select_implementation(shard: Shard, cost_model: CostModel) -> Selection:
    """The cheapest supported one, ignoring fusion. The reference kernel loses ties."""
    selections, device = [], cost_model.cluster.device
    for implementation in list_implementations(shard.op):
        unwrapped = shard.op.unwrap_shard(shard)
        variants = dict.fromkeys([unwrapped, unwrapped.widen_if_needed(True)])  # Either may run.
        if not any(implementation.check_support(x, device) for x in variants):
            selections.append(Selection(implementation, implementation.count_work(unwrapped)))
    reference = Selection(None, shard.op.count_reference_work(shard))
    if not selections:
        return reference
    return min([*selections, reference], key=lambda x: cost_model.estimate_work_seconds(x.work))


def estimate_op_seconds(
    op: OpInfo, cost_model: CostModel, passes: Sequence[int] | None = None
) -> float:
    """The device-seconds of `op` before sharding. Operand i is moved `passes[i]` times, or once."""
    if op.fusion is Fusion.VIEW:
        return 0
    shard = op.make_unsharded()
    implementation, work = select_implementation(shard, cost_model)
    if passes and not implementation:
        work = op.count_reference_work(shard, passes)
    return cost_model.estimate_unsharded_seconds(work)


class KernelCosts:
    """The costs of `op` on one device. Each array has one entry per strategy.

    The reference kernel moves operand i `passes[i]` times, which accounts for fusion.
    """

    def __init__(
        self, op: OpInfo, passes: Sequence[int], strategies: Sequence[Strategy], network: Network
    ) -> None:
        self._op, self._passes, self._strategies, self._network = op, passes, strategies, network
        self._cost_model = CostModel(network.cluster)

    @property
    def seconds(self) -> np.ndarray:
        return self._table[0]

    @property
    def scratch_bytes(self) -> np.ndarray:
        return self._table[1]

    def make_shard(self, index: int) -> Shard:
        """The shard for strategy `index`, with the selected implementation."""
        implementation = self._selections[index].implementation if self._selections else None
        return Shard(self._op, self._strategies[index], implementation=implementation)

    @cached_property
    def _is_uniform(self) -> bool:
        return self._op.count_work(Shard(self._op, self._strategies[0])) is None

    @cached_property
    def _selections(self) -> list[Selection]:
        """Empty if the vectorized estimate covers all strategies."""
        if not list_implementations(self._op) and self._is_uniform:
            return []
        shards = (Shard(self._op, strategy) for strategy in self._strategies)
        return [select_implementation(shard, self._cost_model) for shard in shards]

    @cached_property
    def _table(self) -> np.ndarray:
        table, selections = np.zeros((2, len(self._strategies))), self._selections
        if self._op.fusion is Fusion.VIEW and not selections:
            return table
        uses_reference = not selections or not all(x.implementation for x in selections)
        if is_uniform := uses_reference and self._is_uniform:
            (kernel,), table[1] = self._count_uniform_work()
            table[0] = self._cost_model.estimate_kernel_seconds(kernel)
        for i, (implementation, work) in enumerate(selections):
            if implementation or not is_uniform:
                table[:, i] = self._cost_model.estimate_work_seconds(work), work.scratch_bytes
        return table

    def _count_uniform_work(self) -> Work:
        op, network = self._op, self._network
        # One row per factor, and a last row of ones for the dimensions without a factor.
        counts = np.array(
            [[*map(network.matrix.count_devices, s.axes), 1] for s in self._strategies], float
        ).T
        tensors, dims = (*op.inputs, *op.outputs), (*op.structure.inputs, *op.structure.outputs)
        shard_counts = [counts[list(factors)].prod(axis=0) for factors in dims]
        sizes = [x.size / n for x, n in zip(tensors, shard_counts)] if op.is_matmul else ()
        if network.cluster.device.format:
            columns = zip(tensors, zip(*((*s.inputs, *s.outputs) for s in self._strategies)))
            nbytes = [
                np.array([network.compute_stored_bytes(x, y) for y in ys]) for x, ys in columns
            ]
        else:
            nbytes = [x.nbytes / n for x, n in zip(tensors, shard_counts)]
        return op.count_uniform_work(sizes, nbytes, counts.prod(axis=0), self._passes)
