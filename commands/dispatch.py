"""Runs a command with a progress line, prints its result, and reports user errors."""

import contextlib
import importlib
import json
import logging
import sys
import traceback
from argparse import Namespace

from rich.text import Text

from .._support.interrupts import INTERRUPT_EXIT_STATUS, resend_dropped_interrupts
from .._support.user_code import is_user_file
from ..errors import NoPlanFitsError, ShardplanError
from ..report.terminal import create_console
from .result import CommandResult
from .size_limits import check_option_limits


def dispatch_command(options: Namespace) -> int:
    if options.verbose:
        logging.basicConfig(format="%(message)s")
        level = logging.INFO if options.verbose == 1 else logging.DEBUG
        logging.getLogger("shardplan").setLevel(level)
    try:
        check_option_limits(options)
        outcome = _execute_command(options)
    except KeyboardInterrupt:
        return INTERRUPT_EXIT_STATUS
    except ShardplanError as error:
        return _report_error(options, str(error), 1 if isinstance(error, NoPlanFitsError) else 2)
    except Exception as error:
        if not (message := _format_user_error(error)):
            raise
        return _report_error(options, message, 2)
    if options.json:
        print(json.dumps(outcome.data))
    elif isinstance(outcome.report, str):  # Such as code, which must not be wrapped.
        print(outcome.report)
    else:
        create_console().print(outcome.report)
    return outcome.status


@resend_dropped_interrupts()
def _execute_command(options: Namespace) -> CommandResult:
    """Redirects the model's stdout to stderr, so that stdout has only the command's result."""
    with (
        create_console(sys.stderr).status("Loading") as status,
        contextlib.redirect_stdout(sys.stderr),
    ):
        name = "serve" if vars(options).get("mode") == "serve" else options.command
        command = importlib.import_module(f".{name}", __package__)
        return command.execute_command(options, lambda text: status.update(Text(text)))


def _report_error(options: Namespace, message: str, status: int) -> int:
    print(f"shardplan: {message}", file=sys.stderr)
    if options.json:
        print(json.dumps({"error": message}))
    return status


def _format_user_error(error: Exception) -> str | None:
    """Returns the message with the user's source line, or None if no user code raised it."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}: {error.msg}"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_user_file(f.filename)]
    if not frames:
        return None
    frame = frames[-1]
    return f"{frame.filename}:{frame.lineno}: {type(error).__name__}: {error}\n    {frame.line}"
