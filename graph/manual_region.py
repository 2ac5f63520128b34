"""A user's `jax.shard_map` as one op with fixed layouts, whose body runs unmodified."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ..cluster import Collective
from ..cost_model import Work
from ..layouts import Array, DeviceMatrix, Exchange, Group, Layout
from ..layouts.pins import compute_rank_runs
from ..ops_info import Cut, Factor, Fusion, OpInfo, Rule, Shard, Strategy
from ..ops_info.families.user.collectives import AxesByName, NamedCollective
from .analysis.fusion import FusionAnalysis
from .evaluation import apply_node, run_block
from .ir import Block, ControlFlowNode, Graph, Node, Value


class ManualRegion(OpInfo):
    """`params["body"]` is a graph on one device's shards, and `params["mesh"]` the user's mesh.

    `params["layouts"]`, inputs first, refer to that mesh, and `params["manual"]` names its manual
    axes. Each of those has a factor without dimensions, so the search cannot shard the operands.
    """

    @functools.cached_property
    def has_effects(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return any(node.op.has_effects for node, _ in self._walk_nodes())

    @functools.cached_property
    def is_matmul(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return any(node.op.is_matmul for node, _ in self._walk_nodes())

    @property
    def _body(self) -> Graph:
        return self.params["body"]

    def _walk_nodes(self) -> Iterator[tuple[Node, float]]:
        for block, runs in self._body.body.walk_blocks():
            yield from ((step, runs) for step in block.ops if isinstance(step, Node))

    def declare(self) -> Rule:
        inputs, outputs = ([[None] * x.rank for x in side] for side in (self.inputs, self.outputs))
        return Rule(inputs, outputs, grid=[Factor(Cut.EXCHANGE) for _ in self.params["manual"]])

    def _map_mesh_axes(self, matrix: DeviceMatrix) -> AxesByName | None:
        """Maps each axis of the user's mesh to consecutive axes of `matrix`; None if impossible."""
        mesh: DeviceMatrix = self.params["mesh"]
        result = {}
        for i, name in enumerate(mesh.names):
            stride, span = math.prod(mesh.sizes[i + 1 :]), math.prod(mesh.sizes[i:])
            result[name] = tuple(
                axis for axis in matrix.axes if stride < math.prod(matrix.sizes[axis:]) <= span
            )
            if i in mesh.axes and compute_rank_runs(result[name], matrix) != compute_rank_runs(
                (i,), mesh
            ):
                return None
        return result

    def _map_layouts(self, axes: AxesByName) -> tuple[tuple[Layout, ...], tuple[Layout, ...]]:
        names = self.params["mesh"].names
        layouts = tuple(
            Layout(tuple(tuple(a for i in dim for a in axes[names[i]]) for dim in layout.dims))
            for layout in self.params["layouts"]
        )
        return layouts[: len(self.inputs)], layouts[len(self.inputs) :]

    def list_strategies(
        self, matrix: DeviceMatrix, partial_inputs: Collection[int] = (), any_order: bool = False
    ) -> tuple[Strategy, ...]:
        if (axes := self._map_mesh_axes(matrix)) is None:
            return ()
        manual_axes = tuple(axes[name] for name in self.params["manual"])
        return (Strategy(matrix, manual_axes, *self._map_layouts(axes)),)

    def kernel(self, shard: Shard, *inputs: Array) -> Any:
        matrix = shard.strategy.matrix
        return self._run_body(matrix, self._map_mesh_axes(matrix) or {}, inputs)

    def _run_body(
        self, matrix: DeviceMatrix, axes: AxesByName, inputs: Sequence[Array]
    ) -> list[Array]:
        def run_node(node: Node, *operands: Array) -> Any:
            if isinstance(node.op, NamedCollective):
                return node.op.run_collective(matrix, axes, *operands)
            if isinstance(node.op, ManualRegion):
                return node.op._run_nested(matrix, axes, operands)
            return apply_node(node, *operands)

        return run_block(self._body.body, inputs, run_node)

    def _run_nested(
        self, matrix: DeviceMatrix, axes: AxesByName, inputs: Sequence[Array]
    ) -> list[Array]:
        """Runs inside another region, whose values are replicated over this one's manual axes."""

        def apply_to_sharded_dims(move: Any, x: Array, layout: Layout) -> Array:
            for dim, dim_axes in enumerate(layout.dims):
                x = move(Group(matrix, dim_axes), x, dim)
            return x

        input_layouts, output_layouts = self._map_layouts(axes)
        slices = [
            apply_to_sharded_dims(Group.take_local_slice, *pair)
            for pair in zip(inputs, input_layouts)
        ]
        results = self._run_body(matrix, axes, slices)
        return [
            apply_to_sharded_dims(Group.all_gather, *pair) for pair in zip(results, output_layouts)
        ]

    def exchanges(self, shard: Shard) -> list[Exchange]:
        """A collective in a loop is listed once per iteration."""
        matrix = shard.strategy.matrix
        return self._list_exchanges(matrix, self._map_mesh_axes(matrix) or {})

    def _list_exchanges(self, matrix: DeviceMatrix, axes: AxesByName) -> list[Exchange]:
        result = []
        for node, runs in self._walk_nodes():
            if isinstance(node.op, NamedCollective):
                result += node.op.list_exchanges_along(axes) * math.ceil(runs)
            elif isinstance(node.op, ManualRegion):
                result += node.op._list_nested_exchanges(matrix, axes) * math.ceil(runs)
        return result

    def _list_nested_exchanges(self, matrix: DeviceMatrix, axes: AxesByName) -> list[Exchange]:
        result = self._list_exchanges(matrix, axes)
        for tensor, layout in zip(self.outputs, self._map_layouts(axes)[1]):
            nbytes = layout.get_shard_type(tensor, matrix).nbytes
            for dim_axes in layout.dims:
                result.append(Exchange(Collective.ALL_GATHER, dim_axes, nbytes))
                nbytes *= matrix.count_devices(dim_axes)
        return result

    @property
    def _manual_device_count(self) -> int:
        mesh: DeviceMatrix = self.params["mesh"]
        return mesh.count_devices(map(mesh.names.index, self.params["manual"]))

    def flops(self) -> float:
        return self._manual_device_count * sum(
            n.op.flops() * runs for n, runs in self._walk_nodes()
        )

    def count_work(self, shard: Shard) -> Work:
        """The unsharded op runs the body once for each device of the manual axes."""
        run_count = self._manual_device_count / shard.get_group(*self.factors).size
        return Work(self._body_work.repeat_kernels(run_count), self._body_work.scratch_bytes)

    @functools.cached_property
    def _body_work(self) -> Work:
        inlined, kernels = FusionAnalysis(self._body).inlined, []
        for node, runs in self._walk_nodes():
            if isinstance(op := node.op, ManualRegion):
                kernels += op._body_work.repeat_kernels(runs)
            elif op.fusion is not Fusion.VIEW and not isinstance(op, NamedCollective):
                passes = [x not in inlined for x in (*node.inputs, *node.outputs)]
                kernels += op.count_reference_work(op.make_unsharded(), passes).repeat_kernels(runs)
        return Work(kernels, _compute_temporary_bytes(self._body.body, inlined))


def _compute_temporary_bytes(block: Block, inlined: Collection[Value]) -> int:
    """The peak of the live bytes in `block`, excluding its arguments and results."""
    results = {slot.operand for slot in block.results}
    live: set[Value] = set()
    live_bytes = peak = 0

    def count_bytes(value: Value) -> int:
        is_temporary = value.producer and value not in block.arguments and value not in results
        return value.type.nbytes if is_temporary and not value.type.on_host else 0

    for step in reversed(block.ops):
        operands = step.inputs if isinstance(step, Node) else [slot.operand for slot in step.inputs]
        new = {x for x in operands if x not in live and x not in inlined}
        live |= new
        live_bytes += sum(map(count_bytes, new))
        if isinstance(step, ControlFlowNode):
            inner = max(
                (_compute_temporary_bytes(inner, inlined) for inner in step.blocks), default=0
            )
            peak = max(peak, live_bytes + inner)
        elif step.op.fusion is not Fusion.VIEW:
            peak = max(peak, live_bytes)
        live_bytes -= sum(count_bytes(y) for y in step.outputs if y in live)
    return peak
