"""Type-checked reads of one JSON object in a config."""

import json
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import ShardplanError

MAX_CONFIG_SIZE = 2**24


@dataclass(frozen=True)
class ConfigReader:
    """An absent key has its value in `defaults`. An explicit null never does.

    `aliases` maps a key to another name for it, which takes precedence. `prefix` is the object's
    path in the config, for messages. `accessed_keys` records every key that was looked up.
    """

    path: Path
    fields: Mapping[str, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    prefix: str = ""
    accessed_keys: set[str] = field(default_factory=set, init=False)

    def get_value(self, key: str) -> Any:
        """Returns None for null, and for an absent key that has no default."""
        self.accessed_keys.update((key, self._resolve_alias(key)))
        return self.fields.get(self._resolve_alias(key), self.defaults.get(key))

    def create_error(self, key: str, expected: str) -> ShardplanError:
        name, value = self._resolve_alias(key), self.get_value(key)
        actual = format_value(value)
        if name not in self.fields:
            actual = "missing" if value is None else f"missing, which means {actual}"
        return ShardplanError(
            f'{self.path}: "{self.prefix}{name}" is {actual}; set it to {expected}'
        )

    def read_size(self, key: str, minimum: int = 1, maximum: int = MAX_CONFIG_SIZE) -> int:
        value = self.get_value(key)
        if type(value) is not int or not minimum <= value <= maximum:
            raise self.create_error(key, f"an integer from {minimum} to {maximum}")
        return value

    def read_optional_size(self, key: str) -> int | None:
        return None if self.get_value(key) is None else self.read_size(key)

    def read_divisor(self, key: str, dividend_key: str) -> int:
        divisor, dividend = self.read_size(key), self.read_size(dividend_key)
        if dividend % divisor:
            raise self.create_error(key, f'a divisor of "{dividend_key}" ({dividend})')
        return divisor

    def read_number(self, key: str) -> float:
        if not is_positive_number(value := self.get_value(key)):
            raise self.create_error(key, "a positive number")
        return value

    def read_optional_number(self, key: str) -> float | None:
        """Returns None for null and for 0."""
        return self.read_number(key) if self.get_value(key) else None

    def read_flag(self, key: str) -> bool:
        if not isinstance(value := self.get_value(key), bool):
            raise self.create_error(key, "true or false")
        return value

    def read_choice(self, key: str, choices: Collection[str]) -> str:
        if not isinstance(value := self.get_value(key), str) or value not in choices:
            raise self.create_error(key, f"one of {', '.join(choices)}")
        return value

    def list_unread_fields(self) -> dict[str, Any]:
        """Includes the defaults of absent keys."""
        values = {**self.defaults, **self.fields}
        return {self.prefix + key: values[key] for key in values if key not in self.accessed_keys}

    def _resolve_alias(self, key: str) -> str:
        return self.aliases[key] if self.aliases.get(key) in self.fields else key


def is_positive_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= sys.float_info.max


def format_value(value: Any) -> str:
    """Returns JSON text of at most 80 characters."""
    text = json.dumps(value, default=str)
    return text if len(text) <= 80 else f"{text[:77]}..."
