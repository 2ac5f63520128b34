"""Reliable handling of Ctrl-C.

Python discards a KeyboardInterrupt raised in a finalizer or in JAX's garbage collection callback.
One raised during the import of an extension module becomes an ImportError or a crash.
"""

import _thread
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

INTERRUPT_EXIT_STATUS = 128 + signal.SIGINT  # The shell convention.
_SHOW_CURSOR = b"\x1b[?25h\n"  # The progress display hides the cursor.
# Long enough for the callback that dropped an interrupt to have returned.
_RETRY_SECONDS = 0.01


def exit_on_interrupt() -> None:
    """Make SIGINT exit the process directly, without an exception that could be discarded."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit_process)


def _exit_process(*_: Any) -> None:
    if os.isatty(2):
        os.write(2, _SHOW_CURSOR)
    os._exit(INTERRUPT_EXIT_STATUS)


@contextlib.contextmanager
def raise_on_interrupt() -> Iterator[None]:
    """Suspend `exit_on_interrupt`, for work that must clean up or can return a partial result."""
    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        if is_main and signal.getsignal(signal.SIGINT) is _exit_process:
            stack.callback(signal.signal, signal.SIGINT, _exit_process)
            signal.signal(signal.SIGINT, signal.default_int_handler)
        with resend_dropped_interrupts():
            yield


@contextlib.contextmanager
def resend_dropped_interrupts() -> Iterator[None]:
    """Resend any KeyboardInterrupt that Python discards as unraisable."""
    if threading.current_thread() is not threading.main_thread():  # Only it receives signals.
        yield
        return
    previous = sys.unraisablehook

    def handle_unraisable(unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(_RETRY_SECONDS, _thread.interrupt_main).start()
        else:
            previous(unraisable)

    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous
