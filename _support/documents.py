"""Reads YAML and JSON documents, with limits on size and depth."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import yaml
import yamlcore

from ..errors import ShardplanError
from .files import PathLike

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 64
MAX_YAML_VALUES = 1_000_000  # Counted with aliases expanded.
_TOO_DEEP = f"lists and mappings are nested more than {MAX_DEPTH} deep"
_TAG = "tag:yaml.org,2002:"


def read_document(path: PathLike, is_json: bool = False) -> Any:
    """JSON if the name ends in `.json`, else YAML. A key may not appear twice in a mapping."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ShardplanError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ShardplanError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB")
    try:
        is_json = is_json or Path(path).suffix.lower() == ".json"
        return _from_json(data) if is_json else _from_yaml(data)
    except json.JSONDecodeError as error:
        location = f"{path}:{error.lineno}:{error.colno}"
        raise ShardplanError(f"{location}: not valid JSON: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        location = f"{path}:{mark.line + 1}:{mark.column + 1}" if mark else path
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise ShardplanError(
            f"{location}: not valid YAML: {problem}{_describe_bad_whitespace(data)}"
        ) from None
    except (yaml.YAMLError, UnicodeError):
        raise ShardplanError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise ShardplanError(f"{path}: {error}") from None


def _describe_bad_whitespace(data: bytes) -> str:
    """A hint about tabs and no-break spaces, which cause YAML errors but are hard to see."""
    for line_number, line in enumerate(data.splitlines(), 1):
        if line.lstrip(b" ").startswith(b"\t") or "\N{NO-BREAK SPACE}".encode() in line:
            return f"; line {line_number} has a tab or a no-break space, so use plain spaces there"
    return ""


def _from_json(data: bytes) -> Any:
    try:
        document = json.loads(data, object_pairs_hook=_build_unique_mapping)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        nested = [x for x in level if isinstance(x, dict | list)]
        if not nested:
            return document
        level = [x for outer in nested for x in (outer.values() if type(outer) is dict else outer)]
    raise ValueError(_TOO_DEEP)


def _build_unique_mapping(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            owner = f" in the entry named {mapping['name']!r}" if "name" in mapping else ""
            raise ValueError(f"the key {key!r} appears twice{owner}; remove one")
        mapping[key] = value
    return mapping


def _from_yaml(data: bytes) -> Any:
    _check_expanded_size(yaml.parse(data, _Loader))
    return yaml.load(data, _Loader)


def _check_expanded_size(events: Iterable[Any]) -> None:
    """Check the value count and depth with aliases expanded, before the document is built."""
    anchored: dict[str | None, tuple[int, int]] = {}  # (value count, depth)
    unclosed: list[tuple[str | None, int, int]] = []
    value_count = max_depth = 0
    for event in events:
        if isinstance(event, yaml.ScalarEvent):
            value_count += 1
            anchored[event.anchor] = 1, 0
        elif isinstance(event, yaml.CollectionStartEvent):
            anchored[event.anchor] = MAX_YAML_VALUES, 0  # An alias before its end is recursive.
            unclosed.append((event.anchor, value_count, max_depth))
            value_count, max_depth = value_count + 1, len(unclosed)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_before, max_depth_before = unclosed.pop()
            anchored[anchor] = value_count - count_before, max_depth - len(unclosed)
            max_depth = max(max_depth, max_depth_before)
        elif isinstance(event, yaml.AliasEvent):
            count, depth = anchored.get(event.anchor, (1, 0))
            value_count, max_depth = value_count + count, max(max_depth, len(unclosed) + depth)
        if max_depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if value_count > MAX_YAML_VALUES:
            raise ValueError(f"the document has over {MAX_YAML_VALUES:,} values, counting aliases")


class _Loader(yaml.CSafeLoader, yamlcore.CommonResolver):
    """YAML 1.2, where `1e-5` is a number and `on` is text, with `<<` and `1_000` from 1.1."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # pyright: ignore

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        """`0x8` is a shape, not a hexadecimal number."""
        return node.value if node.value.startswith(("0x", "0o")) else int(node.value)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in lines:
                locations = f"lines {lines[key.value]} and {key.start_mark.line + 1}"
                raise ValueError(f"the key {key.value!r} appears twice, on {locations}; remove one")
            lines[key.value] = key.start_mark.line + 1
        super().flatten_mapping(node)
        # A key may override one merged by `<<`, and a node can be flattened more than once.
        node.value = list({str(key.value): (key, value) for key, value in node.value}.values())


_Loader.init_resolvers("core")
_Loader.add_implicit_resolver(_TAG + "merge", re.compile("<<$"), "<")
_Loader.add_implicit_resolver(_TAG + "int", re.compile(r"[-+]?\d+(_\d+)+$", re.ASCII), None)
_Loader.add_constructor(_TAG + "int", _Loader.construct_decimal)
