"""Keeps objects alive until the GPU has done with their memory, which an interface does not."""

import queue
import threading
from typing import Any

from . import driver

_waiting: queue.SimpleQueue[tuple[Any, object]] = queue.SimpleQueue()
_started = threading.Event()


def hold(stream: int, owners: object) -> None:
    """Keep `owners` until all that is now queued on a stream of the current context has run."""
    event = driver.record(stream)
    if not _started.is_set():
        try:
            # A daemon, because an executor takes no more work once the main thread has ended.
            threading.Thread(target=_release, name="numba_gelu_sum_lifetimes", daemon=True).start()
        except RuntimeError:  # no thread is to be had, as at exit
            driver.await_event(event)
            return
        _started.set()
    _waiting.put((event, owners))


def _release() -> None:
    driver.ignore_captures()
    while True:
        event, owners = _waiting.get()
        driver.await_event(event)
        del owners
