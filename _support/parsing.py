"""Parses shapes, strategies and attributes from the command line or from a file."""

import ast
import re
from typing import Any

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def parse_shape(text: str) -> list[int]:
    sizes = re.split(r"\s*[xX,*\u00d7]\s*", text.strip("[](), "))
    if sizes in ([""], ["scalar"]):
        return []
    if not all(size.isdecimal() for size in sizes):
        raise ValueError(f"{text!r} is not a shape such as 64x32, or scalar")
    return [int(size) for size in sizes]


def parse_literal(text: str) -> Any:
    """Parse a boolean or a Python literal. Any other `text` is returned as a string."""
    text = text.strip()
    try:
        return _FLAGS[text.lower()] if text.lower() in _FLAGS else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def parse_strategy(text: str) -> Any:
    if isinstance(strategy := parse_literal(text), str):
        raise ValueError(f"{text!r} is not a strategy such as '[[2,4],[4,1]]'")
    return strategy
