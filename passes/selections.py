"""Values that only select elements of one other value, and the fewest ops that compute them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..graph.ir import Node, Value
from ..graph.mutable_graph import ControlFlowOp, create_node
from ..layouts import Shape, TensorType
from ..ops_info import OpInfo
from ..ops_info.families.movement import remapping
from ..ops_info.families.movement.shapes import Broadcast, build_reshape
from ..ops_info.index_maps import MAX_RUNS, Patch, Run, Runs, compose_runs, overwrite_runs

# Ghost cells add at most a third to a size. The halves that rotary embeddings swap are not near.
_MIN_SIZE_RATIO = 3 / 4


def is_similar_size(size: int, other: int) -> bool:
    return min(size, other) >= _MIN_SIZE_RATIO * max(size, other)


def are_similar_shapes(shape: Shape, other: Shape) -> bool:
    return all(map(is_similar_size, shape, other))


class Selection(NamedTuple):
    """A value of `shape` that selects from `source`, viewed as `source_shape`, and from `fill`."""

    source: Value
    source_shape: Shape
    shape: Shape
    runs: Sequence[Runs]
    fill: Value | None = None
    has_ghost_cells: bool = False

    @classmethod
    def from_value(cls, value: Value, shape: Shape) -> "Selection":
        return cls(value, shape, shape, [(Run(0, size, 0),) for size in shape])

    def apply_patch(self, patch: Patch, shape: Shape) -> "Selection":
        return self._replace(shape=shape, runs=list(map(compose_runs, self.runs, patch.runs)))


def get_patch_box(patch: Patch, shape: Shape) -> dict[int, tuple[int, int]]:
    spans = [(runs[0].target, runs[-1].target + runs[-1].length) for runs in patch.runs]
    return {dim: span for dim, span in enumerate(spans) if span != (0, shape[dim])}


def merge_selections(base: Selection, update: Selection, patch: Patch) -> Selection | None:
    """Merges both, if they differ only along the one dimension that `patch` does not span."""
    box = get_patch_box(patch, base.shape)
    if len(box) != 1 or base[:2] != update[:2]:
        return None
    ((dim, span),) = box.items()
    if any(a != b for d, (a, b) in enumerate(zip(base.runs, update.runs)) if d != dim):
        return None
    runs = list(base.runs)
    runs[dim] = overwrite_runs(runs[dim], update.runs[dim], *span)
    return base._replace(runs=runs)


def repeat_selection(selection: Selection, op: Broadcast) -> Selection | None:
    """The selection after `op`, if `op` repeats one row of the source a few times."""
    shape, input_sizes = (
        op.outputs[0].shape,
        dict(zip(op.params["broadcast_dimensions"], op.inputs[0].shape)),
    )
    new, *others = [dim for dim, size in enumerate(shape) if size != input_sizes.get(dim, 1)]
    for dim, runs in enumerate(selection.runs):
        is_row = selection.shape[dim] == 1 < selection.source_shape[dim]
        is_in_place = math.prod(selection.shape[:dim]) == math.prod(shape[:new])
        if is_row and is_in_place and not others and 0 < shape[new] <= MAX_RUNS:
            copies = tuple(Run(i, 1, runs[0].source) for i in range(shape[new]))
            return selection._replace(
                shape=(*selection.shape[:dim], shape[new], *selection.shape[dim + 1 :]),
                runs=[*selection.runs[:dim], copies, *selection.runs[dim + 1 :]],
            )
    return None


class Emitter(NamedTuple):
    ops: list[Node | ControlFlowOp]
    source: object
    get_constant: Callable[[Value], np.ndarray | None]

    def _emit_op(self, op: OpInfo, *inputs: Value) -> Value:
        self.ops.append(create_node(op, inputs, self.source))
        return self.ops[-1].outputs[0]

    def emit_reshape(self, value: Value, shape: Shape) -> Value:
        return (
            value
            if value.type.shape == shape
            else self._emit_op(build_reshape(value.type, shape), value)
        )

    def emit_selection(self, selection: Selection) -> Value:
        """Remaps one dimension at a time, so that a stencil's points share halo transfers."""
        value, fill = self.emit_reshape(selection.source, selection.source_shape), selection.fill
        sizes = list(zip(selection.source_shape, selection.shape))
        growth = [
            1 if is_similar_size(before, after) else after / before for before, after in sizes
        ]
        for dim in sorted(range(len(sizes)), key=growth.__getitem__):
            (before, after), runs = sizes[dim], selection.runs[dim]
            if (runs, after) == ((Run(0, before, 0),), before):
                continue
            if fill is None or sum(run.length for run in runs) == after:
                value = self._emit_op(
                    remapping.build_dim_remap(value.type, dim, after, runs), value
                )
            else:
                is_zero = (constant := self.get_constant(fill)) is not None and not any(
                    constant.tobytes()
                )
                op = remapping.build_dim_remap(
                    value.type, dim, after, runs, has_fill=True, is_zero_fill=is_zero
                )
                value = self._emit_op(op, value, fill)
        return value

    def emit_overlay(
        self, base: Value, update: Value, corner: list[int], box: remapping.Box, combine: str | None
    ) -> Value:
        op = remapping.build_box_update(base.type, update.type, tuple(box.items()), combine)
        starts = [
            Value(TensorType((), np.dtype("int32")), constant=np.int32(start)) for start in corner
        ]
        return self._emit_op(op, base, update, *starts[: len(op.inputs) - 2])
