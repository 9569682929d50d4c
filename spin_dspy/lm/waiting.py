"""Waiting only so long for work that cannot be interrupted."""

import atexit
import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_exiting = threading.Event()
_delaying: set[threading.Thread] = set()


def in_background(work: Callable[[], T]) -> Future[T]:
    """Start `work` at once, in the caller's context.

    In a pool it could queue behind stalled work, which would also keep the process from exiting.
    """
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return outcome


@contextmanager
def delaying_exit() -> Iterator[None]:
    """For a short call into C++, which aborts the process if it returns while Python exits."""
    thread = threading.current_thread()
    _delaying.add(thread)
    try:
        if thread.daemon and _exiting.is_set():
            raise SystemExit  # which ends only this thread
        yield
    finally:
        _delaying.discard(thread)


@atexit.register
def _wait_for_native_calls() -> None:
    _exiting.set()
    while any(thread.is_alive() for thread in list(_delaying)):
        time.sleep(0.01)
