"""The FLOPs, bytes and shapes of an op-info's reference kernel. `CostModel` converts them."""

from collections.abc import Sequence
from typing import ClassVar, final

from ..cost_model import ComputeUnit, Count, KernelWork, MatmulShape, UnitKind, Work
from .definition import Fusion
from .shard import Shard
from .sharding_rule import ShardingRule


class WorkCounts(ShardingRule):
    is_matmul: ClassVar[bool] = False  # Runs on the device's matmul units.
    is_cheap: ClassVar[bool] = True  # For `Fusion.LOOP`: each user recomputes the result.
    updates_in_place: ClassVar[bool] = False  # Output 0 aliases input 0.

    def flops(self) -> float:
        """The FLOPs of the unsharded op."""
        return max((tensor.size for tensor in (*self.inputs, *self.outputs)), default=0)

    @property
    def compute_unit(self) -> ComputeUnit:
        if not self.is_matmul:
            return ComputeUnit()
        return ComputeUnit(UnitKind.MATMUL, tuple(x.dtype for x in self.inputs[:2]))

    def get_matmul_shape(self, sizes: Sequence[Count], flops: Count) -> MatmulShape | None:
        """If the op runs as a dense matmul, its shape for operand shards of these `sizes`."""
        return None

    def count_traffic_bytes(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        """The bytes that a device reads and writes, given the bytes of its operand shards."""
        return sum(inputs) + sum(outputs)

    def scratch(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        """A device's temporary memory, given the bytes of its operand shards."""
        return 0

    def count_work(self, shard: Shard) -> Work | None:
        """The busiest device's work. None, for all strategies, means `count_uniform_work`."""
        if not self.computes_on_host:
            return None
        nbytes = self.count_traffic_bytes(
            *([x.nbytes for x in xs] for xs in (shard.inputs, shard.outputs))
        )
        flops = self.flops() / shard.get_group(*self.factors).size
        return Work([KernelWork(flops, nbytes, ComputeUnit(UnitKind.HOST), launch_count=0)])

    @final
    def count_arithmetic(self, sizes: Sequence[Count], flops: Count) -> KernelWork:
        """A kernel of `flops` without memory traffic, on operand shards of these `sizes`."""
        if not (self.is_matmul and self.flops() and (shape := self.get_matmul_shape(sizes, flops))):
            return KernelWork(flops, unit=self.compute_unit)
        itemsize = self.outputs[0].dtype.itemsize
        return KernelWork(flops, 0, self.compute_unit, matmul_shape=shape, result_itemsize=itemsize)

    @final
    def count_uniform_work(
        self,
        sizes: Sequence[Count],
        nbytes: Sequence[Count],
        shard_count: Count,
        passes: Sequence[int],
    ) -> Work:
        """One kernel with 1 / `shard_count` of the FLOPs, which moves operand i `passes[i]` times.

        `sizes` and `nbytes` describe the operand shards, inputs first.
        """
        count = len(self.inputs)
        if self.fusion is Fusion.VIEW:
            return Work([KernelWork(launch_count=0)])
        moved = [n * pass_count for n, pass_count in zip(nbytes, passes)]
        kernel = self.count_arithmetic(sizes, self.flops() / shard_count)._replace(
            nbytes=self.count_traffic_bytes(moved[:count], moved[count:]),
            launch_count=any(passes[count:]),
        )
        return Work([kernel], self.scratch(nbytes[:count], nbytes[count:]))

    @final
    def count_reference_work(self, shard: Shard, passes: Sequence[int] | None = None) -> Work:
        """The work of `kernel`. By default it is unfused, and moves each operand once."""
        if work := self.count_work(shard):
            return work
        tensors = (*shard.inputs, *shard.outputs)
        sizes, nbytes = [x.size for x in tensors], [x.nbytes for x in tensors]
        return self.count_uniform_work(
            sizes, nbytes, shard.strategy.shard_count, passes or [1] * len(sizes)
        )
