"""Stops every process of a job when one fails during a step, to avoid a deadlock."""

import atexit
import contextlib
from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread

import jax

from ...errors import ShardplanError
from ...jax_compat.runtime import get_distributed_client
from ...jax_compat.tracing import bind_thread_config

_KEY_PREFIX = "shardplan/failures"
# All processes share the coordinator, so a step shorter than this never polls it.
_POLL_SECONDS = 2
# A blocked CPU collective fails as soon as its peer exits, but one on a GPU may never return.
_EXIT_TIMEOUT_SECONDS = 30
_failure: list[str] = []


def run_with_failure_broadcast[T](function: Callable[[], T]) -> T:
    """Runs `function` on another thread, since a blocking collective cannot be interrupted."""
    if _failure:
        raise ShardplanError(_failure[0])
    outcome: Future[T] = Future()
    task = bind_thread_config(function)

    def run_task() -> None:
        try:
            outcome.set_result(task())
        except BaseException as error:
            outcome.set_exception(error)

    thread = Thread(target=run_task, daemon=True)
    thread.start()
    try:
        while not wait([outcome], _POLL_SECONDS).done:
            if reports := get_distributed_client().key_value_dir_get(_KEY_PREFIX):
                _failure.append(reports[0][1])
                atexit.register(_join_at_exit, thread)
                raise ShardplanError(_failure[0])
        return outcome.result()
    except BaseException as error:
        if _failure:
            raise
        _failure.append(
            f"the pipeline stopped in process {jax.process_index()} with {type(error).__name__}: "
            f"{error}\nIts stages are out of sync; restart the job from a checkpoint."
        )
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # The coordinator may be what died.
            get_distributed_client().key_value_set(
                f"{_KEY_PREFIX}/{jax.process_index()}", _failure[0]
            )
        error.add_note(_failure[0].rpartition("\n")[2])
        raise


def _join_at_exit(thread: Thread) -> None:
    """Waits for the thread that is blocked in a collective with the process that failed.

    It wakes when that process exits, which first needs this one to leave the job. If it woke while
    Python 3.12 finalizes, `pthread_exit` would unwind XLA's frames, which aborts the process.
    """
    if thread.is_alive():
        jax.distributed.shutdown()
        thread.join(_EXIT_TIMEOUT_SECONDS)
