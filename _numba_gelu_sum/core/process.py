"""Shields imports and compiles from forks and signals, and tells if this process is a fork."""

import contextlib
import ctypes
import functools
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_FORKED_WITHOUT_EXEC = 0x40  # a bit of the flags in Linux's /proc/PID/stat
_SIGACTION_BYTES = 512  # more than any system's `struct sigaction`
_lock = threading.RLock()
_postponed: dict[int, tuple[Any, ...]] = {}  # for each signal that arrived, the call of its handler


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Make forks, other threads and Ctrl-C wait, since an import or a compile cannot resume."""
    with _lock, contextlib.ExitStack() as afterwards:
        handlers = _handlers() if _is_main_thread() else {}  # They run only on that thread.
        if handlers:
            afterwards.callback(deliver_signals)
        with contextlib.suppress(ValueError):  # An embedded Python may have another main thread.
            for number, handler in handlers.items():
                _set_handler(number, functools.partial(_postpone, handler))
                afterwards.callback(_set_handler, number, handler)
        if gc.isenabled():  # A compile makes enough objects to set off full collections.
            gc.disable()
            afterwards.callback(gc.enable)
        yield


def deliver_signals() -> None:
    """Run the handlers that `uninterrupted` has postponed. They may raise."""
    with contextlib.ExitStack() as calls:  # Each call is made, even if another raises.
        while _postponed and _is_main_thread():
            calls.callback(*_postponed.popitem()[1])


def holds_up_ctrl_c() -> bool:
    """Whether this thread is one that Python did not start, such as autograd's for a GPU.

    The main thread then waits for it in native code, where it cannot handle a signal.
    """
    return threading.current_thread().name.startswith("Dummy-")


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _handlers() -> dict[int, Any]:
    """The signal handlers that are written in Python, and not yet postponed."""
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    return {
        number: handler
        for number, handler in handlers.items()
        if callable(handler) and getattr(handler, "func", None) is not _postpone
    }


def _postpone(handler: Any, number: int, frame: Any) -> None:
    _postponed[number] = handler, number, frame


def _set_handler(number: int, handler: Any) -> None:
    """Set only Python's handler. `signal.signal` also resets the system's, maybe faulthandler's."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    saved = os.name == "posix" and libc().sigaction(number, None, action) == 0
    signal.signal(number, handler)
    if saved:
        libc().sigaction(number, action, None)


@functools.cache
def libc() -> Any:
    return ctypes.CDLL(None)


# ---- Whether this process is a fork ----


def is_forked() -> bool:
    """Whether this process is a copy of another, whose threads it lacks."""
    return _forked


def _forked_before_import() -> bool:
    """Look for three signs of a fork, since a sandbox may hide any one of them."""
    return _flagged_by_linux() or _started_like_its_parent() or _forked_by_multiprocessing()


def _flagged_by_linux() -> bool:
    fields = _read_proc("self", "stat").rpartition(b")")[2].split()
    return len(fields) > 6 and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def _started_like_its_parent() -> bool:
    """Whether it has its parent's command and start-up addresses, which each exec draws afresh."""
    names = "cmdline", "auxv"
    return all(b"" != _read_proc("self", name) == _read_proc(os.getppid(), name) for name in names)


def _forked_by_multiprocessing() -> bool:
    method = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.parent_process() is not None and method in ("fork", "forkserver")


def _read_proc(process: int | str, name: str) -> bytes:
    try:
        return Path(f"/proc/{process}/{name}").read_bytes()
    except OSError:
        return b""


def _in_the_child() -> None:
    global _forked
    _forked = True
    _lock.release()


_forked = _forked_before_import()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_in_the_child
    )
