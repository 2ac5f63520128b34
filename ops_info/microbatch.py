"""Ops on one microbatch. The microbatch loop is treated as an additional mesh axis."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from .._support.lazy import jax, jnp
from ..cost_model import Count, KernelWork, MatmulShape, Work
from ..layouts import Array, Axes, DeviceMatrix, Exchange, Layout, TensorType
from .base import Fusion, OpInfo, Shard
from .index_maps import IndexMap
from .padded_shapes import Extent, Extents
from .rule import Cut, Rule, factors
from .strategy import Strategy, Structure
from .wrapper import OpWrapper

ITERATION_INDEX = TensorType((), np.dtype(np.int32))


def list_microbatch_strategies(op: OpInfo, count: int) -> list[Strategy]:
    """The strategies that split `op` into `count` independent iterations."""
    if not op.can_recompute:
        return []
    strategies = []
    for strategy in op.list_strategies(DeviceMatrix((count,)), range(len(op.inputs)))[1:]:
        split_factors = [factor for factor, axes in zip(op.factors, strategy.axes) if axes]
        is_local = all(f.cut in (Cut.FREE, Cut.SUM) and not f.halo for f in split_factors)
        if is_local or (op.fusion is Fusion.VIEW and not Shard(op, strategy).exchanges()):
            strategies.append(strategy)
    return strategies


def build_microbatch_op(op: OpInfo, strategy: Strategy) -> OpInfo:
    """The op of one iteration. If its kernel needs the iteration index, that is the last input."""
    shard = Shard(op, strategy)
    if op.is_shape_polymorphic:
        return replace(op, inputs=shard.inputs, outputs=shard.outputs)
    inputs = [*shard.inputs, *[ITERATION_INDEX] * _needs_iteration_index(shard)]
    field_values = {entry.name: getattr(op, entry.name) for entry in fields(OpInfo)}
    field_values.update(inputs=inputs, outputs=shard.outputs)
    return _Microbatch(**field_values, global_shard=shard)


@dataclass(frozen=True)
class _MicrobatchMesh(DeviceMatrix):
    """A mesh whose axis 0 is the microbatch axis, with position `get_iteration()`."""

    get_iteration: Any = field(default=None, compare=False)

    def get_local_position(self, axes: Axes) -> Array:
        if 0 not in axes:
            return super().get_local_position(axes)
        index = axes.index(0)
        before, after = axes[:index], axes[index + 1 :]
        inner = (
            super().get_local_position(before) * self.sizes[0] + self.get_iteration()
        ) * self.count_devices(after)
        return inner + super().get_local_position(after)


def _needs_iteration_index(shard: Shard) -> bool:
    queries = []
    matrix = _MicrobatchMesh(
        shard.strategy.matrix.sizes, ("trip",), lambda: queries.append(1) or jnp.int32(0)
    )
    probe = Shard(shard.op, shard.strategy._replace(matrix=matrix))
    jax.eval_shape(
        lambda *xs: shard.op.kernel(probe, *xs), *(jax.ShapeDtypeStruct(*x) for x in shard.inputs)
    )
    return bool(queries)


@dataclass(eq=False)
class _Microbatch(OpWrapper):
    """Runs the kernel of `global_shard` on a mesh with an additional, major microbatch axis."""

    global_shard: Shard = field(kw_only=True)

    @property
    def wrapped_op(self) -> OpInfo:
        return self.global_shard.op

    def lift_shard(self, shard: Shard) -> Shard:
        return self._lift_strategy(shard.strategy)

    @property
    def is_shape_polymorphic(self) -> bool:
        return False

    def list_index_maps(self, constants: Mapping[int, np.ndarray]) -> Sequence[IndexMap] | None:
        """None, since the index maps differ between iterations."""
        return None

    def fold_constants(self, *inputs: np.ndarray) -> np.ndarray | None:
        return None

    @property
    def _extra_input_count(self) -> int:
        return len(self.inputs) - len(self.global_shard.inputs)

    def declare(self) -> Rule:
        rule = self.wrapped_op.rule
        return rule._replace(inputs=[*rule.inputs, *[[]] * self._extra_input_count])

    @functools.cached_property
    def structure(self) -> Structure:
        structure, (matrix, axes, _, _) = self.wrapped_op.structure, self.global_shard.strategy
        return structure._replace(
            sizes=tuple(
                size // matrix.count_devices(factor_axes)
                for size, factor_axes in zip(structure.sizes, axes)
            ),
            inputs=(*structure.inputs, *[()] * self._extra_input_count),
        )

    @functools.cached_property
    def widened(self) -> OpInfo:
        return build_microbatch_op(self.wrapped_op.widened, self.global_shard.strategy)

    def apply_padding(self, extents: Extents) -> OpInfo:
        """Pads only the dimensions that are not split into microbatches."""
        op, strategy = self.wrapped_op, self.global_shard.strategy
        operands = zip((*op.inputs, *op.outputs), (*strategy.inputs, *strategy.outputs))
        split_sizes = {n for x, layout in operands for n, axes in zip(x.shape, layout.dims) if axes}
        padded_op = op.apply_padding(
            {n: extent for n, extent in extents.items() if n not in split_sizes}
        )
        if padded_op is op:
            return self
        shard, count = Shard(padded_op, strategy), len(op.inputs)
        padded_shapes = [
            tuple(
                e if e.is_padded else Extent.make_unpadded(n) for e, n in zip(padded_shape, x.shape)
            )
            for padded_shape, x in zip(padded_op.padded_shapes, (*shard.inputs, *shard.outputs))
        ]
        padded_shapes[count:count] = [()] * self._extra_input_count
        inputs = [*shard.inputs, *self.inputs[count:]]
        return replace(
            self,
            inputs=inputs,
            outputs=shard.outputs,
            global_shard=shard,
            padded_shapes=padded_shapes,
        )

    def list_masked_dims(self, operand: int) -> list[int]:
        return (
            self.wrapped_op.list_masked_dims(operand)
            if operand < len(self.global_shard.inputs)
            else []
        )

    def _lift_strategy(self, strategy: Strategy, iteration: Array = 0) -> Shard:
        """The wrapped op's shard on the mesh that includes the microbatch axis."""
        matrix, microbatch_strategy = strategy.matrix, self.global_shard.strategy

        def join_axes(first: Axes, axes: Axes) -> Axes:
            return (*first, *(axis + 1 for axis in axes))

        def join_layouts(first: Layout, second: Layout) -> Layout:
            return Layout(
                tuple(map(join_axes, first.dims, second.dims)),
                join_axes(first.partial, second.partial),
            )

        sizes, names = (
            (*microbatch_strategy.matrix.sizes, *matrix.sizes),
            (f"trip{len(matrix.sizes)}", *matrix.names),
        )
        lifted = Strategy(
            _MicrobatchMesh(sizes, names, lambda: iteration),
            tuple(map(join_axes, microbatch_strategy.axes, strategy.axes)),
            tuple(map(join_layouts, microbatch_strategy.inputs, strategy.inputs)),
            tuple(map(join_layouts, microbatch_strategy.outputs, strategy.outputs)),
        )
        return Shard(self.wrapped_op, lifted)

    def derive_strategy(self, matrix: DeviceMatrix, axes: Sequence[Axes]) -> Strategy:
        lifted = self._lift_strategy(OpInfo.derive_strategy(self, matrix, axes)).strategy
        return self._drop_microbatch_axis(
            self.wrapped_op.derive_strategy(lifted.matrix, lifted.axes), matrix
        )

    def list_strategies(
        self, matrix: DeviceMatrix, partial_inputs: Collection[int] = (), any_order: bool = False
    ) -> tuple[Strategy, ...]:
        strategies = OpInfo.list_strategies(self, matrix, partial_inputs, any_order)
        op = self.wrapped_op
        if type(op).list_strategies is OpInfo.list_strategies or not strategies:
            return strategies
        # The op overrides its strategies, as attention does. Keep those with this microbatch split.
        lifted_matrix = self._lift_strategy(strategies[0]).strategy.matrix
        lifted_strategies = op.list_strategies(lifted_matrix, range(len(op.inputs)), any_order)
        pairs = ((s, self._drop_microbatch_axis(s, matrix)) for s in lifted_strategies)
        return tuple(
            local
            for lifted, local in pairs
            if self._lift_strategy(local).strategy == lifted
            and all(i in partial_inputs for i, x in enumerate(local.inputs) if x.partial)
        )

    def _drop_microbatch_axis(self, strategy: Strategy, matrix: DeviceMatrix) -> Strategy:
        def drop_axis(axes: Axes) -> Axes:
            return tuple(axis - 1 for axis in axes if axis)

        inputs, outputs = (
            tuple(Layout(tuple(map(drop_axis, x.dims)), drop_axis(x.partial)) for x in side)
            for side in (strategy.inputs, strategy.outputs)
        )
        index = (Layout(()),) * self._extra_input_count
        return Strategy(matrix, tuple(map(drop_axis, strategy.axes)), inputs + index, outputs)

    def kernel(self, shard: Shard, *inputs: Array) -> Any:
        count = len(self.global_shard.inputs)
        lifted = self._lift_strategy(shard.strategy, *inputs[count:])
        lifted = replace(lifted, implementation=shard.implementation)
        results = jax.tree.leaves(lifted.run_kernel(*inputs[:count]))
        # A term of a float16 sum over microbatches is declared as float32.
        return [
            y if declared.dtype == original.dtype else y.astype(declared.dtype)
            for y, declared, original in zip(results, self.outputs, self.wrapped_op.outputs)
        ]

    def exchanges(self, shard: Shard) -> list[Exchange]:
        exchanges = self.wrapped_op.exchanges(self._lift_strategy(shard.strategy))
        return [e._replace(axes=tuple(axis - 1 for axis in e.axes)) for e in exchanges]

    def flops(self) -> float:
        matrix, axes, _, _ = self.global_shard.strategy
        return self.wrapped_op.flops() / (matrix.devices if any(axes) else 1)

    def get_matmul_shape(self, sizes: Sequence[Count], flops: Count) -> MatmulShape | None:
        count = len(self.global_shard.inputs)
        return self.wrapped_op.get_matmul_shape([*sizes[:count], *sizes[len(self.inputs) :]], flops)

    def count_traffic_bytes(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return self.wrapped_op.count_traffic_bytes(inputs[: len(self.global_shard.inputs)], outputs)

    def scratch(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return self.wrapped_op.scratch(inputs[: len(self.global_shard.inputs)], outputs)


class Accumulate(OpInfo):
    """Adds an iteration's term to an accumulator, or rounds the accumulator to the term's dtype.

    An accumulator has at least 32 bits, so that it is as accurate as a single matmul.
    """

    padded_cuts = (Cut.FREE,)
    fusion = Fusion.LOOP

    def declare(self) -> Rule:
        dims, count = factors(self.outputs[0].rank), len(self.inputs)
        return Rule([dims] * count, [dims], linear=[range(count)])


@functools.lru_cache(maxsize=4096)
def build_accumulation_ops(term: TensorType) -> tuple[OpInfo, OpInfo]:
    """The op that adds `term` to an accumulator, and the op that rounds the accumulator."""
    is_narrow = jnp.issubdtype(term.dtype, jnp.floating) and term.dtype.itemsize < 4
    total = TensorType(term.shape, np.dtype(np.float32)) if is_narrow else term
    add = Accumulate([total, term], [total], lambda x, y: x + y.astype(x.dtype), name="accumulate")
    return add, Accumulate([total], [term], lambda x: x.astype(term.dtype), name="round")


class MatmulAccumulate(Accumulate):
    """An addition in a cuBLAS epilogue. It costs only the traffic that the matmul does not hide.

    The fusion needs the result and the accumulator in the same layout, which is guaranteed only on
    one device or if the accumulator is a partial sum.
    """

    def count_work(self, shard: Shard) -> Work:
        (total, term), matmul = shard.inputs, self.params["product"]
        devices = shard.strategy.matrix.devices
        if not shard.strategy.outputs[0].partial and devices > 1:
            return Work([KernelWork(0, 2 * total.nbytes + term.nbytes, launch_count=0)])
        nbytes = sum(x.nbytes for x in matmul.inputs) / devices + total.nbytes
        plain = KernelWork(matmul.flops() / devices, nbytes, matmul.compute_unit, launch_count=0)
        # The fused matmul replaces the plain one, which its own op already counts.
        return Work([plain._replace(nbytes=nbytes + total.nbytes), plain._replace(repeat_count=-1)])


@functools.lru_cache(maxsize=4096)
def fuse_accumulation(matmul: OpInfo, add: OpInfo) -> tuple[OpInfo, OpInfo] | None:
    """The matmul with a result in the accumulator's dtype, and the addition fused into it."""
    (total,), params = add.outputs, matmul.params
    if matmul.outputs[0] != total:
        if "preferred_element_type" not in params:
            return None
        matmul = replace(
            matmul,
            outputs=[total],
            apply=functools.partial(matmul.apply, preferred_element_type=total.dtype),
            params={**params, "preferred_element_type": total.dtype},
        )
    fused = MatmulAccumulate([total, total], [total], add.apply, {"product": matmul}, add.name)
    return matmul, fused
