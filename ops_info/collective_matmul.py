"""Shards of a matmul that run as a collective matmul; see `device_kernels/collective_matmul.py`."""

from dataclasses import dataclass
from functools import partial

from ..cluster import Collective
from ..device_kernels.collective_matmul import run_all_gather_matmul, run_matmul_reduce_scatter
from ..layouts import Array, Exchange, Group
from .base import Shard


@dataclass(frozen=True)
class CollectiveMatmul(Shard):
    """`ring` shards dimension `dim` of input `operand`, which is the result's `result_dim`."""

    ring: Group
    operand: int
    dim: int
    result_dim: int

    @property
    def hides_exchanges(self) -> bool:
        return True

    def _list_sends(self, nbytes: int) -> list[Exchange]:
        size = self.ring.size
        return [Exchange(Collective.PERMUTE, self.ring.axes, nbytes // size)] * (size - 1)

    def _multiply_chunk(self, inputs: tuple[Array, ...], chunk: Array) -> Array:
        return super().run(*(chunk if i == self.operand else x for i, x in enumerate(inputs)))[0]


@dataclass(frozen=True)
class AllGatherMatmul(CollectiveMatmul):
    def exchanges(self) -> list[Exchange]:
        return self._list_sends(self.inputs[self.operand].nbytes)

    def run(self, *inputs: Array) -> list[Array]:
        matmul, chunk = partial(self._multiply_chunk, inputs), inputs[self.operand]
        return run_all_gather_matmul(
            matmul, self.ring, chunk, self.dim, self.outputs[0], self.result_dim
        )


@dataclass(frozen=True)
class MatmulReduceScatter(CollectiveMatmul):
    def exchanges(self) -> list[Exchange]:
        return self._list_sends(self.outputs[0].nbytes)

    def run(self, *inputs: Array) -> list[Array]:
        matmul = partial(self._multiply_chunk, inputs)
        return [run_matmul_reduce_scatter(matmul, self.ring, inputs[self.operand], self.dim)]
