"""The terminal formatting that all commands share."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.measure import Measurement
from rich.table import Table

_NO_WRAP_HEADINGS = ("type", "tensor", "layout", "source")
# After a space, or between the keys of a path such as `params['down'].kernel`.
_LINE_BREAKS = re.compile(r"(?<= )|(?=\[)|(?<=\])(?=\.)|(?<=/)|(?<=\w)(?=\.(?!py\b)[A-Za-z_])")


@dataclass
class _Cell:
    """Text that wraps between the keys of a path. Rich alone would break inside a key."""

    text: str

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, self.text)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = [""]
        for piece in _LINE_BREAKS.split(self.text):
            if lines[-1] and cell_len(lines[-1] + piece.rstrip()) > options.max_width:
                lines.append("")
            lines[-1] += piece
        yield "\n".join(line.rstrip() for line in lines)


def create_console(file: IO[str] | None = None) -> Console:
    """Disables markup, which would misread names such as `params['w']`."""
    return Console(file=file, markup=False, emoji=False, highlight=False)


def render_key_values(rows: Iterable[tuple[str, RenderableType]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def render_table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], caption: str = ""
) -> Table:
    """A heading that starts with `>` marks a right-aligned numeric column."""
    table = Table(
        title=f"\n{title}",
        caption=caption or None,
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
        title_style="bold",
        title_justify="left",
        caption_justify="left",
    )
    for heading in headings:
        is_number = heading.startswith(">")
        justify = "right" if is_number else "left"
        no_wrap = is_number or heading in _NO_WRAP_HEADINGS
        table.add_column(heading.lstrip(">"), justify=justify, no_wrap=no_wrap, overflow="fold")
    for row in rows:
        table.add_row(*(x if column.no_wrap else _Cell(x) for column, x in zip(table.columns, row)))
    return table
