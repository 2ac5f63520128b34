"""Key validation and error messages shared by the pydantic models of users' files."""

from collections.abc import Mapping, Sequence
from typing import Any

import pydantic

from ..errors import create_unknown_name_error


class FileEntry(pydantic.BaseModel):
    """A mapping with known keys."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, entry: Any) -> Any:
        if not isinstance(entry, Mapping):
            raise ValueError(f"give a mapping with the keys {', '.join(cls.model_fields)}")
        for key in entry:
            if key not in cls.model_fields:
                raise ValueError(create_unknown_name_error("key", str(key), cls.model_fields))
        return cls.normalize_entry(entry)

    @classmethod
    def normalize_entry(cls, entry: Mapping[str, Any]) -> dict[str, Any]:
        return dict(entry)


def describe_problem(problem: Any, location: str, path: Sequence[Any] | None = None) -> str:
    """Format the pydantic error `problem`, at the key `path` within `location`.

    A validator's message that starts with a space, such as " is 0", is appended without a colon.
    """
    keys: Sequence[Any] = problem["loc"] if path is None else path
    if problem["type"] == "missing" and isinstance(keys[-1], str):
        keys, message = keys[:-1], f"the key {keys[-1]!r} is missing"
    elif problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    else:
        requirement = problem["msg"].replace("Input ", "").replace("valid tuple", "valid list")
        message = f"{requirement}, but is {problem['input']!r:.60}"
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in keys).lstrip(".")
    prefix = f"{location}: {key}" if key else location
    return prefix + message if message.startswith(" ") else f"{prefix}: {message}"
