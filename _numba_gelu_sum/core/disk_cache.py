"""Compiled code, kept on disk for the next process. Every entry is disposable."""

import contextlib
import functools
import hashlib
import os
import re
import stat
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from . import fingerprints, notices, process

_DIGEST_BYTES = hashlib.sha256().digest_size
_PATIENCE = 30  # seconds for another process's compile, after which it may have been suspended
_KEPT_UNUSED = 30 * 24 * 60 * 60  # seconds, for the entries of another installation
_OURS = re.compile(r"gelu-sum-(?P<installation>[0-9a-f]{16})-[0-9a-f]{48}(\.lock|\.[0-9a-f]{32})?")
# Older releases named an entry by a bare hash, as other programs do. Its checksum marks it.
_PERHAPS_OURS, _LARGEST_ENTRY = re.compile("[0-9a-f]{64}"), 16 << 20


def fetch(key: object, build: Callable[[], bytes], label: str = "a kernel") -> bytes:
    """What `build` returns. `repr(key)` must name the kernel and the hardware."""
    folder, installation = _folder(), fingerprints.of_installation()
    path = folder / f"gelu-sum-{installation}-{fingerprints.of_kernel(key)}"
    if (code := _read(path)) is None:
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        notices.announce(folder)
        _remove_unused(folder, installation)
        with _taking_turns(path):
            if (code := _read(path)) is None:
                with notices.timed(label):
                    code = build()
                _store(path, code)
    with contextlib.suppress(OSError):
        os.utime(path)  # so that other installations see it in use
    return code


def _folder() -> Path:
    if chosen := os.environ.get("NUMBA_GELU_SUM_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(os.path.expanduser(base or "~/.cache"), "numba_gelu_sum")


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    """None if the entry is missing or damaged."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return code if checksum == _checksum(path.name, code) else None


def _store(path: Path, code: bytes) -> None:
    # The rename is atomic, so a reader sees a whole entry or none.
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(_checksum(path.name, code) + code)
        draft.replace(path)
    except OSError:
        _remove(draft)


@contextlib.contextmanager
def _taking_turns(path: Path) -> Iterator[None]:
    """The system frees a dead process's lock. To go on without one only wastes a compile.

    The filelock package will not do: its hook for forks can deadlock with that of `process`.
    """
    lock = path.with_suffix(".lock")
    deadline = time.monotonic() + (0 if process.holds_up_ctrl_c() else _PATIENCE)
    with contextlib.ExitStack() as afterwards:
        file = None
        with contextlib.suppress(OSError):  # a folder that cannot be written
            file = afterwards.enter_context(lock.open("ab"))
        while file and _is_held_elsewhere(file) and time.monotonic() < deadline:
            process.deliver_signals()  # nothing is half done yet, so Ctrl-C need not wait
            time.sleep(0.02)
        afterwards.callback(_remove, lock)
        yield


def _is_held_elsewhere(lock: IO[bytes]) -> bool:
    """If not, this process now holds it."""
    try:
        import fcntl

        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:  # Windows and some file systems have no such locks
        return isinstance(error, BlockingIOError)
    return False


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


@functools.cache
def _remove_unused(folder: Path, installation: str) -> None:
    """What other installations left, and have long not used."""
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            with contextlib.suppress(OSError):  # another process may be doing the same
                if _is_obsolete(path, installation):
                    path.unlink()


def _is_obsolete(path: Path, installation: str) -> bool:
    status, ours = path.lstat(), _OURS.fullmatch(path.name)
    if not stat.S_ISREG(status.st_mode) or time.time() - status.st_mtime < _KEPT_UNUSED:
        return False
    if ours:
        return ours["installation"] != installation
    unread = time.time() - status.st_atime >= _KEPT_UNUSED  # they leave no other sign of use
    plausible = _PERHAPS_OURS.fullmatch(path.name) and status.st_size <= _LARGEST_ENTRY
    return bool(unread and plausible) and _read(path) is not None
