"""Where an op was written: its line, and the names and metadata that profiles show for it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import source_info_util

from .._support.user_code import (
    BUILT_IN_LAYERS,
    BUILT_IN_MODELS,
    PACKAGE_PATHS,
    is_jax_file,
    is_user_file,
)

_PLACE = "written at "


@dataclass(frozen=True, slots=True)
class SourceLine:
    """Where an equation was written. Reading the traceback waits until someone asks.

    What may differ between equal ops of different layers is here, so that they share an op-info.
    """

    traceback: Any
    caller: "SourceLine | None"
    scopes: tuple[Any, ...] = ()  # Named scopes and transformations, outermost first.
    metadata: tuple[tuple[str, Any], ...] = ()  # From `set_xla_metadata`.
    in_checkpoint: bool = False  # Whether it is in the backward pass of a `jax.checkpoint`.

    def __str__(self) -> str:
        """The user's innermost line, or failing that a library's."""
        if places := [scope.name for scope in self.scopes if scope.name.startswith(_PLACE)]:
            return places[-1].removeprefix(_PLACE)
        frames = [f for f in self._frames() if f.file_name != BUILT_IN_LAYERS]
        own = (
            f
            for f in frames
            if is_user_file(f.file_name) or f.file_name.startswith(BUILT_IN_MODELS)
        )
        others = (
            f
            for f in frames
            if not is_jax_file(f.file_name) and not f.file_name.startswith(PACKAGE_PATHS)
        )
        frame = next(own, None) or next(others, None)
        return f"{Path(frame.file_name).name}:{frame.line_num}" if frame else "unknown line"

    def _frames(self) -> list[Any]:
        inner = self.traceback.frames if self.traceback else []
        return [*inner, *(self.caller._frames() if self.caller else [])]

    def enter_scope(self, name: str) -> "SourceLine":
        return replace(self, scopes=source_info_util.NameStack(self.scopes).extend(name).stack)

    def mark_checkpoint(self) -> "SourceLine":
        return replace(self, in_checkpoint=True)

    def with_metadata(self, metadata: Any) -> "SourceLine":
        return replace(self, metadata=(*self.metadata, *dict(metadata).items()))


def source_line(equation: Any, caller: SourceLine | None) -> SourceLine:
    info, scopes = equation.source_info, caller.scopes if caller else ()
    inherited = (caller.metadata, caller.in_checkpoint) if caller else ((), False)
    line = SourceLine(info.traceback, caller, scopes + info.name_stack.stack, *inherited)
    return line.with_metadata(own) if (own := equation.ctx.xla_metadata) else line


def is_in_checkpoint(source: object) -> bool:
    return isinstance(source, SourceLine) and source.in_checkpoint


def written_at(place: str | None) -> contextlib.AbstractContextManager[Any]:
    """Equations made inside give `place`, if there is one, instead of a line of Python."""
    return jax.named_scope(_PLACE + place) if place else contextlib.nullcontext()


def named_as(source: object) -> contextlib.AbstractContextManager[Any]:
    """Equations made inside have the source's line and scopes, which XLA puts in its op names."""
    if not isinstance(source, SourceLine):
        return contextlib.nullcontext()
    scopes = source_info_util.current_name_stack() + source_info_util.NameStack(source.scopes)
    return source_info_util.user_context(source.traceback, name_stack=scopes)


@contextlib.contextmanager
def restore_source_context(source: object) -> Iterator[None]:
    """As `named_as`, with the source's XLA metadata too. That is for the op, not its transfers."""
    metadata = source.metadata if isinstance(source, SourceLine) else ()
    with named_as(source), set_xla_metadata(**dict(metadata)):
        yield
