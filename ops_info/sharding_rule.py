"""An op-info's sharding rule, and the strategies that are derived from it."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import ClassVar, final

from ..layouts import Axes, DeviceMatrix, Layout
from ..layouts.dtypes import is_key
from .definition import Fusion, OpDefinition
from .rule import Cut, Dim, Disjoint, Factor, Rule
from .shard import Shard
from .strategy import NO_FACTOR, Strategy, Structure, build_strategy


class ShardingRule(OpDefinition):
    loss_output: ClassVar[int] = 0  # The output whose replicas the loss divisor counts.

    def declare(self) -> Rule:
        """Returns the factor of each dimension of each operand."""
        raise NotImplementedError

    @property
    def is_fallback(self) -> bool:
        """Whether the op is replicated on every device because it has no sharding rule."""
        return False

    def get_disjoint_handling(self) -> Disjoint:
        return Disjoint.PRESERVED if self.only_moves else Disjoint.ADDED

    def list_private_outputs(self) -> range:
        """The outputs that cannot be redistributed: a user with another layout recomputes them."""
        return range(0)

    def order_mesh_axes(
        self, shard_counts: Mapping[Factor, int], repeats: Factor
    ) -> Sequence[Factor]:
        """The axis order of the device matrix. `repeats` represents the replication axis."""
        return [*self.factors, repeats]

    def get_reduced_layouts(self, shard: Shard) -> Sequence[Layout]:
        """The output layouts after the forward collectives, for an op outside any graph."""
        return [layout.reduced for layout in shard.strategy.outputs]

    @property
    def strategy_dims(self) -> Sequence[Sequence[Dim]]:
        """The dimensions to which the lists of a strategy in MindSpore's notation refer."""
        return self.rule.inputs

    @cached_property
    @final
    def rule(self) -> Rule:
        with self.context():
            return self.declare()

    @cached_property
    @final
    def factors(self) -> list[Factor]:
        dims = [dim for operand in (*self.rule.inputs, *self.rule.outputs) for dim in operand]
        return list(dict.fromkeys([*self.rule.grid, *(d for d in dims if isinstance(d, Factor))]))

    @cached_property
    def structure(self) -> Structure:
        rule, indices = self.rule, {factor: i for i, factor in enumerate(self.factors)}
        sizes = [1 if factor.cut is Cut.NEVER else factor.size for factor in self.factors]
        operands = []
        for tensor, dims in zip((*self.inputs, *self.outputs), (*rule.inputs, *rule.outputs)):
            operands.append(tuple(indices[d] if isinstance(d, Factor) else NO_FACTOR for d in dims))
            for size, i in zip(tensor.shape, operands[-1], strict=True):
                if i != NO_FACTOR:
                    sizes[i] = math.gcd(sizes[i], size if tensor.is_shardable else 1)
        kinds = tuple(factor.cut for factor in self.factors)
        on_host = self.computes_on_host or any(x.on_host for x in (*self.inputs, *self.outputs))
        if on_host and self.fusion is not Fusion.VIEW:  # Hosts run no collectives.
            sizes = [
                1 if f.cut is Cut.EXCHANGE or f.halo else n for f, n in zip(self.factors, sizes)
            ]
        can_sum = all(
            y.is_shardable and not y.on_host and (self.only_moves or not is_key(y.dtype))
            for y in self.outputs
        )
        if not can_sum:
            sizes = [1 if kind is Cut.SUM else size for kind, size in zip(kinds, sizes)]
        accepts_terms = self.takes_any_float or self.only_moves or not self.has_narrow_floats
        linear = tuple(map(tuple, rule.linear)) if can_sum and accepts_terms else ()
        count = len(self.inputs)
        inputs, outputs = tuple(operands[:count]), tuple(operands[count:])
        return Structure(kinds, tuple(size or 1 for size in sizes), inputs, outputs, linear)

    def derive_strategy(self, matrix: DeviceMatrix, axes: Sequence[Axes]) -> Strategy:
        """The strategy that shards `factors[i]` over the mesh axes `axes[i]`."""
        return build_strategy(self.structure, matrix, axes)

    def _specialize_structure(
        self, matrix: DeviceMatrix, sizes: Sequence[int], partial_inputs: Collection[int]
    ) -> Structure:
        """Reduces `structure` to what is relevant on `matrix`, for more strategy cache hits."""
        return self.structure._replace(
            sizes=tuple(math.gcd(size, matrix.devices) for size in sizes),
            linear=tuple(self.list_partial_groups(partial_inputs)),
        )

    def can_return_partial_sums(self, partial_inputs: Collection[int]) -> bool:
        """Whether the outputs are partial sums under some strategy."""
        summed = zip(self.structure.kinds, self.structure.sizes)
        has_sum_factor = any(kind is Cut.SUM and size > 1 for kind, size in summed)
        return has_sum_factor or bool(self.list_partial_groups(partial_inputs))

    @final
    def list_partial_groups(self, partial_inputs: Collection[int]) -> list[tuple[int, ...]]:
        return [g for g in self.structure.linear if all(i in partial_inputs for i in g)]
