"""The exceptions that shardplan raises to its users."""

import difflib
from collections.abc import Iterable
from typing import Any


class ShardplanError(Exception):
    """Invalid input. The message names the location, the conflicting values and a fix."""


class StrategyError(ShardplanError):
    """A strategy or pin that an op does not support."""


class NoPlanFitsError(ShardplanError):
    """No plan was found within the memory limit.

    Args:
        message: The error message.
        leanest: The plan with the lowest peak memory found, or None. Stored as an attribute.
    """

    def __init__(self, message: str, leanest: Any = None) -> None:
        super().__init__(message)
        self.leanest = leanest


class VerificationError(ShardplanError):
    """`step.verify` found a result that differs from one device's by more than rounding."""


def create_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> ShardplanError:
    """An error that suggests the nearest known name, or lists them if there are few."""
    by_lower = {option.lower(): option for option in known}
    if matches := difflib.get_close_matches(name.lower(), by_lower, n=1):
        return ShardplanError(f"unknown {kind} {name!r}; did you mean {by_lower[matches[0]]!r}?")
    options = sorted(by_lower.values())
    listed = ", ".join(options[:16]) + (", ..." if len(options) > 16 else "")
    return ShardplanError(f"unknown {kind} {name!r}; known: {listed or 'none'}")
