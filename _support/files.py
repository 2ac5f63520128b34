"""Atomic file writes."""

import os
import uuid
from pathlib import Path

from ..errors import ShardplanError
from .interrupts import raise_on_interrupt

PathLike = str | os.PathLike[str]


@raise_on_interrupt()
def check_writable(path: PathLike) -> None:
    """Raise if `write_atomically` would fail, so that callers can check before long work."""
    try:
        if os.path.exists(path) and not (os.path.isfile(path) and os.access(path, os.W_OK)):
            raise ShardplanError(f"cannot write {path}: it is read-only, or not a regular file")
        temporary = _make_temporary_path(path)
        temporary.touch(exist_ok=False)
        temporary.unlink()
    except OSError as error:
        raise _create_write_error(path, error) from None


@raise_on_interrupt()
def write_atomically(path: PathLike, data: bytes) -> None:
    """An existing file at `path` is either replaced completely or left unchanged."""
    check_writable(path)
    temporary = _make_temporary_path(path)
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(os.path.realpath(path))
    except OSError as error:
        raise _create_write_error(path, error) from None
    finally:
        temporary.unlink(missing_ok=True)


def _make_temporary_path(path: PathLike) -> Path:
    return Path(os.path.realpath(path)).parent / f".shardplan-{uuid.uuid4().hex}.tmp"


def _create_write_error(path: PathLike, error: OSError) -> ShardplanError:
    fix = "create its directory" if isinstance(error, FileNotFoundError) else "choose another path"
    return ShardplanError(f"cannot write {path}: {error.strerror}; {fix}")
