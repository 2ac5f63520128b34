"""An op under a strategy on one device, and the interface of an op's alternative kernels."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from .._support.lazy import jax
from ..cluster import Device
from ..cost_model import Work
from ..layouts import Array, Exchange, Group, TensorType
from ..layouts.dtypes import to_term_dtype
from .rule import Cut, Dim, Disjoint, Factor
from .strategy import Strategy


class Implementation:
    """An alternative to the reference kernel of the op-infos whose `name` is in `op_names`.

    It must return the reference's results and perform the same collectives. `shard.op` is never a
    microbatch wrapper, and `shard.inputs` and `shard.outputs` are one device's types.
    """

    name: ClassVar[str]
    op_names: ClassVar[tuple[str, ...]]

    def check_support(self, shard: "Shard", device: Device) -> str | None:
        """The unsupported reason, or None if `run` supports `shard` on `device`."""
        return None

    def count_work(self, shard: "Shard") -> Work:
        """The FLOPs and bytes on the busiest device. By default, those of the reference."""
        return shard.op.count_reference_work(shard)

    def run(self, shard: "Shard", /, *inputs: Array) -> Any:
        """Computes one device's result from its input shards, like `OpInfo.kernel`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Shard:
    """One device's part of `op`. Without an `implementation`, it runs the reference kernel."""

    op: Any  # An `OpInfo`, whose methods in turn accept shards.
    strategy: Strategy
    implementation: Implementation | None = field(default=None, kw_only=True)

    @cached_property
    def inputs(self) -> list[TensorType]:
        pairs = zip(self.strategy.inputs, self.op.inputs)
        return [layout.get_shard_type(tensor, self.strategy.matrix) for layout, tensor in pairs]

    @cached_property
    def outputs(self) -> list[TensorType]:
        pairs = zip(self.strategy.outputs, self.op.outputs)
        return [layout.get_shard_type(tensor, self.strategy.matrix) for layout, tensor in pairs]

    def get_group(self, *dims: Dim) -> Group:
        """The devices over which these factors are sharded."""
        indices = [self.op.factors.index(dim) for dim in dims if isinstance(dim, Factor)]
        return Group(self.strategy.matrix, tuple(a for i in indices for a in self.strategy.axes[i]))

    def along(self, *dims: int, of: int = 0) -> Group:
        """The devices over which these dimensions of input `of` are sharded."""
        return self.get_group(*(self.op.rule.inputs[of][dim] for dim in dims))

    def offset(self, dim: int, of: int = 0) -> Array:
        """The global index along `dim` at which this device's shard of input `of` starts."""
        return self.along(dim, of=of).get_position() * self.inputs[of].shape[dim]

    @cached_property
    def communicates(self) -> bool:
        pairs = zip(self.op.factors, self.strategy.axes)
        return any(axes and (factor.cut is Cut.EXCHANGE or factor.halo) for factor, axes in pairs)

    def exchanges(self) -> list[Exchange]:
        if not self.communicates:
            return []
        shard = self.widen_if_needed(True)
        return [e for e in shard.op.exchanges(shard) if e.axes]

    @property
    def hides_exchanges(self) -> bool:
        return self.op.hides_exchanges(self)

    def check_support(self) -> str | None:
        return self.op.check_support(self) if self.communicates else None

    def widen_if_needed(self, has_wide_inputs: bool) -> "Shard":
        """The float32 variant if the outputs are partial sums of narrow floats, otherwise self."""
        op, strategy = self.op, self.strategy
        if not op.has_narrow_floats or not any(y.partial for y in strategy.outputs):
            return self
        if op.get_disjoint_handling() is Disjoint.PRESERVED:
            has_partial_inputs = any(x.partial for x in strategy.inputs)
            is_needed = has_partial_inputs and (has_wide_inputs or self.communicates)
        else:
            is_needed = op.takes_any_float
        return (
            Shard(op.widened, strategy, implementation=self.implementation) if is_needed else self
        )

    def run(self, *inputs: Array) -> list[Array]:
        """Disjoint partial sums are passed and returned in the tensor's dtype, not in float32."""
        op, shard = self.op, self
        if op.has_narrow_floats:
            pairs = zip(op.inputs, map(jax.typeof, inputs))
            shard = self.widen_if_needed(
                any(x.term_type is not x and y.dtype != x.dtype for x, y in pairs)
            )
        with op.context():
            result = shard.run_kernel(*(inputs if shard is self else map(to_term_dtype, inputs)))
        return list(result) if isinstance(result, list | tuple) else [result]

    def run_kernel(self, *inputs: Array) -> Any:
        """A wrapper's kernel passes `implementation` on to the shard of the wrapped op."""
        if self.implementation and self.op.original is self.op:
            return self.implementation.run(self, *inputs)
        return self.op.kernel(self, *inputs)
