"""The result of a command."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rich.console import RenderableType

Progress = Callable[[str], None]


class CommandResult(NamedTuple):
    data: Any  # For --json.
    report: RenderableType
    status: int = 0
