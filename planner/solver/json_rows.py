"""A streaming reader for JSON that consists mostly of lists of integers.

`json.loads` creates an object per number, which takes five times the size of the text.
`docs/solver.md` has the measurement.
"""

import gzip
import hashlib
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import ShardplanError

MAX_BYTES = 2 * 10**9
# These bound the memory used to parse a file that is within MAX_BYTES.
MAX_ROW_BYTES = 2**27
MAX_OUTLINE_BYTES = 2**26
MAX_NUMBERS = 2**28

_CHUNK_BYTES = 2**23
# A string, or a list that starts with a number. The end of a chunk may truncate either.
_TOKEN = re.compile(
    rb'"(?:[^"\\]++|\\.)*+(?:"|(?P<cut_string>\\?\Z))'
    rb"|\[\s*+(?:(?P<row>[-\d])[^\]]*+\]|(?P<cut_row>[-\d][^\]]*+\Z|\Z))",
    re.DOTALL,
)


def read_rows(path: Path) -> tuple[Any, list[np.ndarray]]:
    """The document with `[i]` in place of each list of integers, and those lists.

    Equal lists are parsed and stored once.
    """
    rows: list[np.ndarray] = []
    placeholders: dict[bytes, bytes] = {}
    outline, remainder, number_count = bytearray(), b"", 0

    def replace_token(token: re.Match[bytes]) -> bytes:
        nonlocal remainder, number_count
        text = token[0]
        if token.lastgroup is None:
            return text
        if token.lastgroup != "row":
            remainder = text
            return b""
        key = text if len(text) < 32 else hashlib.sha256(text).digest()
        if key not in placeholders:
            number_count += text.count(b",") + 1
            _check_size(number_count, MAX_NUMBERS, "numbers in distinct lists")
            placeholders[key] = b"[%d]" % len(rows)
            rows.append(_parse_row(text))
        return placeholders[key]

    for chunk in _read_chunks(path):
        text, remainder = remainder + chunk, b""
        outline += _TOKEN.sub(replace_token, text)
        _check_size(len(remainder), MAX_ROW_BYTES, "bytes in one list or string")
        _check_size(len(outline), MAX_OUTLINE_BYTES, "bytes outside its lists of numbers")
    return _parse_outline(outline, is_truncated=bool(remainder)), rows


def _read_chunks(path: Path) -> Iterator[bytes]:
    try:
        _check_size(path.stat().st_size, MAX_BYTES, "bytes")
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            total = 0
            while chunk := stream.read(_CHUNK_BYTES):
                total += len(chunk)
                _check_size(total, MAX_BYTES, "bytes after decompression")
                yield chunk
    except EOFError:
        raise ShardplanError("truncated: the gzip data ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ShardplanError(f"the gzip data is damaged: {error}") from None
    except OSError as error:
        raise ShardplanError(f"cannot be read: {error.strerror}") from None


def _check_size(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise ShardplanError(f"too large: the limit is {limit:,} {unit}")


def _parse_row(text: bytes) -> np.ndarray:
    try:
        if not text[1:-1].translate(None, b"0123456789,- \t\r\n"):
            return np.array(json.loads(text), np.int64)
    except (ValueError, OverflowError):
        pass
    items = (item[1].strip() for item in re.finditer(rb"[\[,]([^,\]]*)", text))
    invalid = next((item for item in items if not _is_int64(item)), text)
    raise ShardplanError(
        f"expected a 64-bit integer but found {_format_excerpt(invalid)}, in the list "
        f"{_format_excerpt(text)}"
    )


def _is_int64(text: bytes) -> bool:
    return bool(re.fullmatch(rb"-?(0|[1-9]\d{0,18})", text)) and -(2**63) <= int(text) < 2**63


def _parse_outline(outline: bytearray, is_truncated: bool) -> Any:
    if not is_truncated and not outline.strip():
        raise ShardplanError("the file is empty")
    try:
        document = json.loads(outline)
    except json.JSONDecodeError as error:
        if not is_truncated and error.doc[error.pos :].strip():
            keys = re.findall(r'"(\w{1,40})"\s*:', error.doc[: error.pos])
            location = f"after the key {keys[-1]!r}" if keys else "before any key"
            raise ShardplanError(f"not valid JSON {location}: {error.msg.lower()}") from None
    except (ValueError, RecursionError) as error:
        raise ShardplanError(f"not valid JSON: {error}") from None
    else:
        if not is_truncated:
            return document
    raise ShardplanError("truncated: the JSON ends early")


def _format_excerpt(text: bytes) -> str:
    return repr(text[:40].decode(errors="replace") + "..." * (len(text) > 40))
