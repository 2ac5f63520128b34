"""Rewrites the slices, pads and updates of a stencil as shifts, so that only halos are sent.

A slice of a padded grid becomes a shift of the unpadded grid, whose size is more often divisible by
the device count. An update of the interior becomes a shift and a select, avoiding an all-gather.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..graph.ir import Graph, Node, Value
from ..graph.mutable_graph import MutableGraph
from ..graph.patterns import Edit, apply_edits
from ..layouts import Shape
from ..ops_info import Fusion, OpInfo
from ..ops_info.families.movement.shapes import Broadcast, Reshape
from ..ops_info.index_maps import MAX_RUNS, IndexMap, Patch, Run
from ..ops_info.padded_shapes import is_paddable
from .selections import (
    Emitter,
    Selection,
    are_similar_shapes,
    get_patch_box,
    is_similar_size,
    merge_selections,
    repeat_selection,
)

# A shorter dimension is not worth sharding.
_MIN_SHARDED_SIZE = 8
# Each patch of a concatenation costs a select over the entire result.
_MAX_PATCHES = 8
_MAX_INDICES = 32


def fold_ghost_cells(graph: Graph) -> Graph:
    ops = {node.op for node in graph.body.list_nodes()}
    if not any(map(_may_hold_ghost_cells, ops)):
        return graph
    mutable_graph = MutableGraph(graph)
    return (
        mutable_graph.build_graph() if rewrite_as_shifts(mutable_graph, lambda _: False) else graph
    )


def rewrite_as_shifts(mutable_graph: MutableGraph, should_force: Callable[[OpInfo], bool]) -> bool:
    """`should_force` selects additional ops to rewrite. Returns whether any op was rewritten."""
    edit = _Rewriter(mutable_graph.body.list_nodes(), functools.cache(should_force))
    return bool(apply_edits(mutable_graph, [edit]).replacements)


def _may_hold_ghost_cells(op: OpInfo) -> bool:
    """A quick test that assumes zeros for the op's index operands."""
    small = (x for x in enumerate(op.inputs) if x[1].size <= _MAX_INDICES)
    index_maps = _get_index_maps(op, {i: np.zeros(x.shape, int) for i, x in small})
    return any(
        _has_ghost_cells(index_map) or _find_unshardable_dims(op, index_map)
        for index_map in index_maps
    )


def _get_index_maps(op: OpInfo, constants: Mapping[int, np.ndarray]) -> Sequence[IndexMap]:
    if op.computes_on_host or not all(map(is_paddable, (*op.inputs, *op.outputs))):
        return ()
    index_maps = op.list_index_maps(constants) or ()
    index_maps = [w._replace(patches=[p for p in w.patches if all(p.runs)]) for w in index_maps]
    return (
        index_maps
        if all(0 < len(index_map.patches) <= _MAX_PATCHES for index_map in index_maps)
        else ()
    )


def _get_largest_patch(index_map: IndexMap) -> Patch:
    return max(index_map.patches, key=lambda patch: math.prod(patch.shape))


def _has_ghost_cells(index_map: IndexMap) -> bool:
    joins = len(index_map.patches) > 1 or index_map.fill is not None
    return joins and are_similar_shapes(_get_largest_patch(index_map).shape, index_map.shape)


def _find_unshardable_dims(op: OpInfo, index_map: IndexMap) -> list[int]:
    """Dimensions that an indexing op cannot shard, although its window nearly spans them."""
    patch = index_map.patches[-1]
    window, operand = (patch.shape, patch.operand) if op.updates_in_place else (index_map.shape, -1)
    tensor = (*op.inputs, *op.outputs)[operand]
    dims = (*op.rule.inputs, *op.rule.outputs)[operand]
    unshardable = {
        size
        for size, factor in zip(tensor.shape, dims)
        if factor is None and size >= _MIN_SHARDED_SIZE
    }
    sizes = enumerate(zip(window, op.inputs[0].shape))
    return [
        dim for dim, (size, full) in sizes if size in unshardable and is_similar_size(size, full)
    ]


class _Rewriter(Edit):
    def __init__(self, nodes: list[Node], should_force: Callable[[OpInfo], bool]) -> None:
        super().__init__()
        self._should_force = should_force
        self._constants: dict[Value, np.ndarray] = {}
        self._selections: dict[Value, Selection] = {}
        self._elementwise_operands = {
            x for n in nodes if n.op.fusion is Fusion.LOOP for x in n.inputs
        }
        for node in nodes:
            if not node.pins:
                self._visit_node(node)

    def _visit_node(self, node: Node) -> None:
        constants = self._fold_constants(node)
        self._follow_shape_change(node)
        index_maps = _get_index_maps(node.op, constants)
        selections = [self._build_selection(node, index_map) for index_map in index_maps]
        self._selections.update((y, x) for y, x in zip(node.outputs, selections) if x)
        if not index_maps or not self._should_rewrite(node, index_maps[0], selections[0]):
            return
        self.removed.add(node)
        emitter = Emitter(self.before[node], node.source, self._get_constant)
        for value, index_map, selection in zip(node.outputs, index_maps, selections):
            result = (
                emitter.emit_selection(selection)
                if selection
                else self._emit_patches(node, index_map, emitter)
            )
            self.replacements[value] = emitter.emit_reshape(result, value.type.shape)

    def _get_constant(self, value: Value) -> np.ndarray | None:
        is_literal = not value.type.rank and isinstance(
            value.constant, np.ndarray | np.generic | int | float
        )
        return (
            np.asarray(value.constant, value.type.dtype)
            if is_literal
            else self._constants.get(value)
        )

    def _fold_constants(self, node: Node) -> dict[int, np.ndarray]:
        """Also constant-folds the node's result, if it is small and all inputs are known."""
        constants = {
            i: x for i, x in enumerate(map(self._get_constant, node.inputs)) if x is not None
        }
        is_small = len(node.outputs) == 1 and node.outputs[0].type.size <= _MAX_INDICES
        is_constant = is_small and len(constants) == len(node.inputs)
        if is_constant and (result := node.op.fold_constants(*constants.values())) is not None:
            self._constants[node.outputs[0]] = result
        return constants

    def _follow_shape_change(self, node: Node) -> None:
        """Follows an edge row through the squeeze before an update or the tiling before a pad."""
        op = node.op
        if not node.inputs or not (selection := self._selections.get(node.inputs[0])):
            return
        if isinstance(op, Broadcast) and op.inputs[0].size != op.outputs[0].size:
            selection = repeat_selection(selection, op)
        elif not isinstance(op, Broadcast) and not (isinstance(op, Reshape) and op.keeps_order):
            return
        if selection:
            self._selections[node.outputs[0]] = selection

    def _trace_operand(self, node: Node, index_map: IndexMap, patch: Patch) -> Selection:
        """A small slice is not traced to its source, which would keep the entire source live."""
        value = node.inputs[patch.operand]
        selection = self._selections.get(value)
        if selection and selection.shape == patch.shape:
            is_ghost = patch.shape == index_map.shape and len(index_map.patches) == 1
            is_ghost |= patch is not _get_largest_patch(index_map) and _has_ghost_cells(index_map)
            if is_ghost or are_similar_shapes(selection.shape, selection.source_shape):
                return selection
        return Selection.from_value(value, patch.shape)

    def _build_selection(self, node: Node, index_map: IndexMap) -> Selection | None:
        """The output as elements of a single tensor, or None if it has several sources."""
        parts = [
            self._trace_operand(node, index_map, p).apply_patch(p, index_map.shape)
            for p in index_map.patches
        ]
        fills = {x.fill for x in parts} | {
            None if index_map.fill is None else node.inputs[index_map.fill]
        }
        if len(fills := fills - {None}) > 1 or any(patch.combine for patch in index_map.patches):
            return None
        selection: Selection | None = parts[0]
        for part, patch in zip(parts[1:], index_map.patches[1:]):
            selection = selection and merge_selections(selection, part, patch)
        if not selection or not all(0 < len(runs) <= MAX_RUNS for runs in selection.runs):
            return None
        has_ghost_cells = _has_ghost_cells(index_map) or any(x.has_ghost_cells for x in parts)
        return selection._replace(fill=next(iter(fills), None), has_ghost_cells=has_ghost_cells)

    def _should_rewrite(self, node: Node, index_map: IndexMap, selection: Selection | None) -> bool:
        if self._should_force(node.op) or _find_unshardable_dims(node.op, index_map):
            return True
        if not selection or not selection.has_ghost_cells:
            return False
        if node.op.updates_in_place:  # A full pass is free only if it fuses with an elementwise op.
            producer = selection.source.producer
            follows_loop = producer and (
                producer.node.op.fusion is Fusion.LOOP or selection.source in self.replacements
            )
            if not follows_loop and node.outputs[0] not in self._elementwise_operands:
                return False
        skips_an_op = any(node.inputs[p.operand] is not selection.source for p in index_map.patches)
        return skips_an_op and are_similar_shapes(selection.shape, selection.source_shape)

    def _emit_patches(self, node: Node, index_map: IndexMap, emitter: Emitter) -> Value:
        def emit_patch(patch: Patch, shape: Shape) -> Value:
            full = Selection.from_value(node.inputs[patch.operand], patch.shape)
            selection = self._trace_operand(node, index_map, patch)
            is_traced = selection.has_ghost_cells and are_similar_shapes(
                selection.shape, selection.source_shape
            )
            if index_map.fill is not None:
                return emitter.emit_selection(
                    full.apply_patch(patch, shape)._replace(fill=node.inputs[index_map.fill])
                )
            moved = selection.apply_patch(patch, shape)
            return emitter.emit_selection(
                moved if is_traced and all(moved.runs) else full.apply_patch(patch, shape)
            )

        first, *others = index_map.patches
        result = emit_patch(first, index_map.shape)
        for patch in others:
            box = get_patch_box(patch, index_map.shape)
            narrow_dims = [
                d
                for d in box
                if node.op.updates_in_place
                and not is_similar_size(patch.shape[d], index_map.shape[d])
            ]
            corner = [
                box.pop(dim)[0] if dim in narrow_dims else 0 for dim in range(len(index_map.shape))
            ]
            shape = tuple(
                patch.shape[d] if d in narrow_dims else n for d, n in enumerate(index_map.shape)
            )
            runs = [
                (Run(0, shape[d], 0),) if d in narrow_dims else r for d, r in enumerate(patch.runs)
            ]
            update = emit_patch(patch._replace(runs=runs), shape)
            result = emitter.emit_overlay(result, update, corner, box, patch.combine)
        return result
