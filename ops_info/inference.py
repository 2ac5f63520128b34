"""`shardplan.infer`: derives one op's layouts under one strategy, without devices."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from ..cluster import Collective
from ..cluster.units import validate_count
from ..errors import ShardplanError
from ..layouts import DeviceMatrix, Exchange, Layout, Shape, TensorMap, TensorType
from .attributes import require
from .base import OpInfo, Shard
from .notation import build_shard, iter_valid_counts, parse_strategy, to_notation
from .registry import build_named
from .rule import Dim, Factor, Uncut


class ForwardCollective(NamedTuple):
    """A collective within each of `groups`, whose operand has `nbytes` on each device."""

    kind: Collective
    groups: list[list[int]]
    nbytes: int


@dataclass(frozen=True)
class Inferred:
    """An op under a strategy. Tensor maps count the device matrix's axes from the right."""

    shard: Shard
    grid: Sequence[Factor]

    @property
    def matrix(self) -> DeviceMatrix:
        return self.shard.strategy.matrix

    @property
    def dev_matrix(self) -> tuple[int, ...]:
        return self.matrix.sizes

    @property
    def input_layouts(self) -> Sequence[Layout]:
        return self.shard.strategy.inputs

    @property
    def output_layouts(self) -> Sequence[Layout]:
        """The layouts after the forward collectives."""
        return self.shard.op.get_reduced_layouts(self.shard)

    @property
    def input_tensor_maps(self) -> tuple[TensorMap, ...]:
        return tuple(map(self._make_tensor_map, self.input_layouts, self.shard.op.rule.inputs))

    @property
    def output_tensor_maps(self) -> tuple[TensorMap, ...]:
        return tuple(map(self._make_tensor_map, self.output_layouts, self.shard.op.rule.outputs))

    @property
    def input_slice_shapes(self) -> tuple[Shape, ...]:
        return tuple(tensor.shape for tensor in self.shard.inputs)

    @property
    def output_slice_shapes(self) -> tuple[Shape, ...]:
        pairs = zip(self.output_layouts, self.shard.op.outputs)
        return tuple(layout.get_shard_type(tensor, self.matrix).shape for layout, tensor in pairs)

    @property
    def loss_divisor(self) -> int:
        """The number of replicas of each shard of the output."""
        layout = self.output_layouts[self.shard.op.loss_output]
        return self.matrix.count_devices(layout.get_mirror_axes(self.matrix))

    @property
    def mirror_groups(self) -> list[list[list[int]]]:
        """Per input, the groups of ranks with the same shard, over which its gradient is summed."""
        return [self.matrix.list_groups(x.get_mirror_axes(self.matrix)) for x in self.input_layouts]

    @property
    def forward_collectives(self) -> list[ForwardCollective]:
        exchanges = self.shard.exchanges()
        for tensor, raw, reduced in zip(
            self.shard.outputs, self.shard.strategy.outputs, self.output_layouts
        ):
            if raw.partial:
                kind = (
                    Collective.ALL_REDUCE if reduced == raw.reduced else Collective.REDUCE_SCATTER
                )
                exchanges.append(Exchange(kind, raw.partial, tensor.nbytes))
        return [
            ForwardCollective(e.kind, self.matrix.list_groups(e.axes), e.nbytes) for e in exchanges
        ]

    def _make_tensor_map(self, layout: Layout, dims: Sequence[Dim]) -> TensorMap:
        """By convention, an unsharded dimension names its factor's axis of size 1, if any."""
        entries = list(layout.to_tensor_map(self.matrix))
        for i, dim in enumerate(dims):
            factor = dim.factor if isinstance(dim, Uncut) else dim
            if entries[i] == -1 and factor in self.grid and self.shard.get_group(factor).size == 1:
                entries[i] = len(self.grid) - 1 - self.grid.index(factor)
        return tuple(entries)

    def __repr__(self) -> str:
        fields = "dev_matrix", "input_tensor_maps", "output_tensor_maps", "loss_divisor"
        return f"{self.shard.op.name}({', '.join(f'{f}={getattr(self, f)}' for f in fields)})"


def infer(
    op: str,
    shapes: Sequence[Sequence[int]],
    strategy: Sequence[Sequence[int]],
    devices: int,
    attrs: Mapping[str, Any] | None = None,
) -> Inferred:
    """Validates a strategy for a named op, and infers the layouts of its tensors.

    Args:
        op: The op's name, such as "MatMul".
        shapes: The shape of each input.
        strategy: For each input, the shard count of each dimension.
        devices: The number of devices.
        attrs: The op's attributes.

    Returns:
        The device matrix, tensor maps, shard shapes, loss divisor and forward collectives.

    Raises:
        StrategyError: If the op does not support `strategy`.
        ShardplanError: If `op`, `shapes` or `attrs` is invalid.

    >>> info = infer("MatMul", [(16, 32), (32, 64)], [[2, 4], [4, 1]], devices=8)
    >>> info.dev_matrix, info.output_tensor_maps, info.loss_divisor
    ((2, 4, 1), ((2, 0),), 4)
    """
    info, devices = _build_op(op, shapes, attrs), validate_count(devices, "the device count")
    info, strategy = info.adapt_strategy(strategy, devices)
    return Inferred(*build_shard(info, parse_strategy(info, strategy, devices), devices))


def iter_valid_strategies(
    op: str, shapes: Sequence[Sequence[int]], devices: int, attrs: Mapping[str, Any] | None = None
) -> Iterator[tuple[list[list[int]], Inferred]]:
    """Yields every strategy that `infer` accepts, with its result."""
    info, devices = _build_op(op, shapes, attrs), validate_count(devices, "the device count")
    for shard_counts in iter_valid_counts(info, devices):
        adapted, strategy = info.adapt_strategy(to_notation(info, shard_counts), devices)
        yield (
            strategy,
            Inferred(*build_shard(adapted, parse_strategy(adapted, strategy, devices), devices)),
        )


def _build_op(op: str, shapes: Sequence[Sequence[int]], attrs: Mapping[str, Any] | None) -> OpInfo:
    require(isinstance(shapes, Sequence), f"{op}: shapes is {shapes!r}; give one shape per input")
    require(isinstance(attrs or {}, Mapping), f"{op}: attrs is {attrs!r}; give a dict")
    for i, shape in enumerate(shapes):
        if not isinstance(shape, Sequence) or not all(
            isinstance(size, Integral) and size >= 0 for size in shape
        ):
            raise ShardplanError(f"{op}: input {i} has shape {shape!r}; give sizes, as in [64, 32]")
    return build_named(op, [TensorType(tuple(map(int, shape))) for shape in shapes], attrs or {})
