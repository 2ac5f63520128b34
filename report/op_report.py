"""One op's layouts: its tensor maps, and a table of the slice that each rank holds."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table

from ..cluster import format_bytes
from ..layouts import DeviceMatrix, Layout, Shape
from ..layouts.formats import device_shape
from ..ops_info import Inferred
from .terminal import render_key_values, render_table

_FIELDS = (
    "dev_matrix",
    "input_tensor_maps",
    "output_tensor_maps",
    "input_slice_shapes",
    "output_slice_shapes",
    "loss_divisor",
    "mirror_groups",
)
_MAX_ROWS, _MAX_COLUMNS = 16, 8
_MAX_DRAWN_DEVICES = 4096


def summarize_op(info: Inferred, format: str | None) -> dict[str, Any]:
    data = {field: getattr(info, field) for field in _FIELDS}
    data["forward_collectives"] = [collective._asdict() for collective in info.forward_collectives]
    for side in ("input", "output") if format else ():
        shapes = data[f"{side}_slice_shapes"]
        data[f"{side}_device_shapes"] = [device_shape(format or "", shape) for shape in shapes]
    return data


def render_op(info: Inferred, format: str | None) -> RenderableType:
    op, matrix = info.shard.op, info.matrix
    names = [f"input {i}" for i in range(len(op.inputs))]
    names += [f"output {i}" for i in range(len(op.outputs))]
    shapes = [tensor.shape for tensor in (*op.inputs, *op.outputs)]
    maps = (*info.input_tensor_maps, *info.output_tensor_maps)
    slices = (*info.input_slice_shapes, *info.output_slice_shapes)
    mirrors = [*map(_format_groups, info.mirror_groups), *[""] * len(op.outputs)]
    collectives = [
        f"{c.kind} of {format_bytes(c.nbytes)} in {_format_groups(c.groups)}"
        for c in info.forward_collectives
    ]
    summary = [
        ("Op", f"{op.name} on {matrix.devices} devices"),
        ("Device matrix", str(list(info.dev_matrix))),
        ("Loss divisor", str(info.loss_divisor)),
        ("Forward", "\n".join(collectives) or "no communication"),
    ]
    columns = {
        "": names,
        "shape": map(_format_shape, shapes),
        "tensor map": (str(list(tensor_map)) for tensor_map in maps),
        "slice": map(_format_shape, slices),
        **(
            {f"as {format}": (_format_shape(device_shape(format, s)) for s in slices)}
            if format
            else {}
        ),
        "mirror groups": mirrors,
    }
    parts = [
        render_key_values(summary),
        render_table("Tensors", list(columns), zip(*columns.values())),
    ]
    if matrix.devices <= _MAX_DRAWN_DEVICES:
        for name, shape, layout in zip(names, shapes, (*info.input_layouts, *info.output_layouts)):
            parts += [
                f"\nRanks holding each slice of {name}",
                _render_slices(shape, layout, matrix),
            ]
    return Group(*parts)


def render_strategies(
    strategies: Sequence[tuple[list[list[int]], Inferred]], is_truncated: bool
) -> RenderableType:
    rows = [
        (
            str(strategy),
            str(list(info.dev_matrix)),
            " ".join(map(_format_shape, info.output_slice_shapes)),
            str(info.loss_divisor),
            ", ".join(dict.fromkeys(c.kind for c in info.forward_collectives)) or "none",
        )
        for strategy, info in strategies
    ]
    headings = ["strategy", "device matrix", "output slice", ">loss divisor", "forward"]
    caption = "Pass one as --strategy to see its layouts."
    return render_table(
        f"{'The first ' if is_truncated else ''}{len(rows)} valid strategies",
        headings,
        rows,
        caption,
    )


def _format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _format_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"{ranks[0]}-{ranks[-1]}"
    return ",".join(map(str, ranks if len(ranks) <= 4 else [*ranks[:2], "..", ranks[-1]]))


def _format_groups(groups: Sequence[Sequence[int]]) -> str:
    if len(groups[0]) == 1:
        return "none"
    return " ".join(f"{{{_format_ranks(group)}}}" for group in groups[:4]) + " .." * (
        len(groups) > 4
    )


def _render_slices(shape: Shape, layout: Layout, matrix: DeviceMatrix) -> Table:
    """Columns are slices of the last dimension, and rows are slices of the others."""
    ranks_by_slice = defaultdict(list)
    for rank in range(matrix.devices):
        spans = [f"{s.start}:{s.stop}" for s in layout.get_slices(shape, matrix, rank)] or [""]
        ranks_by_slice[", ".join(spans[:-1]), spans[-1]].append(rank)
    rows, columns = (sorted(set(side), key=_parse_slice_starts) for side in zip(*ranks_by_slice))
    table = Table("", *_truncate_labels(columns, _MAX_COLUMNS), box=box.SQUARE, show_lines=True)
    for row in _truncate_labels(rows, _MAX_ROWS):
        table.add_row(
            row,
            *(
                _format_ranks(ranks_by_slice[row, c]) or ".."
                for c in _truncate_labels(columns, _MAX_COLUMNS)
            ),
        )
    return table


def _parse_slice_starts(spans: str) -> list[int]:
    return [int(span.partition(":")[0] or 0) for span in spans.split(", ")]


def _truncate_labels(labels: list[str], count: int) -> list[str]:
    return labels if len(labels) <= count else [*labels[: count - 2], "..", labels[-1]]
