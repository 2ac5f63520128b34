"""Detects a module's runtime checks: `assert condition` and `if condition: raise`.

A compiled step cannot raise, so checks are assumed to pass. Their conditions have no other effect.
"""

import ast
import functools
import linecache
import traceback
from collections.abc import Iterator

import torch

from ..._support.user_code import PACKAGE_PATHS

TORCH_DIRECTORY = torch.__path__[0]


def get_passing_value() -> bool | None:
    """If the line that is reading a tensor's value is a check, returns the value that passes it."""
    for frame, _ in traceback.walk_stack(None):
        filename = frame.f_code.co_filename
        if filename.startswith(PACKAGE_PATHS):
            continue
        # The previous instruction produced the tensor, so its position is within the condition.
        position = list(frame.f_code.co_positions())[frame.f_lasti // 2 - 1]
        _, line, _, column = position
        for node, value in _list_passing_values(
            "".join(linecache.getlines(filename, frame.f_globals))
        ):
            start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
            if isinstance(node, ast.Assert):
                if position == (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset):
                    return value
            elif column is not None and start < (line, column) <= end:  # pyright: ignore
                return value
        if not filename.startswith(TORCH_DIRECTORY):
            break
    return None


@functools.lru_cache(maxsize=32)
def _list_passing_values(source: str) -> list[tuple[ast.expr | ast.Assert, bool]]:
    passing_values: list[tuple[ast.expr | ast.Assert, bool]] = []
    for check in _find_checks(ast.parse(source)):
        if any(isinstance(node, ast.NamedExpr) for node in ast.walk(check.test)):
            continue
        operands = list(_derive_operand_values(check.test, isinstance(check, ast.Assert)))
        passing_values += operands
        # pytest rewrites an assert into instructions that have the whole statement's position.
        if isinstance(check, ast.Assert) and len({value for _, value in operands}) == 1:
            passing_values.append((check, operands[0][1]))
    return passing_values


def _find_checks(node: ast.AST) -> Iterator[ast.Assert | ast.If]:
    """Yields statements that only check a condition. A `raise` that is caught is control flow."""
    match node:
        case ast.Try(handlers=[_, *_]):
            return
        case ast.Assert() | ast.If(_, [ast.Raise()]):
            yield node
    for child in ast.iter_child_nodes(node):
        yield from _find_checks(child)


def _derive_operand_values(test: ast.expr, outcome: bool) -> Iterator[tuple[ast.expr, bool]]:
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            yield from _derive_operand_values(operand, not outcome)
        case ast.BoolOp(_, operands):
            for operand in operands:
                yield from _derive_operand_values(operand, outcome)
        case _:
            yield test, outcome
