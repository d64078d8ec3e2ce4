"""Keeps compiled code on disk for the next process. Every entry is disposable.

An entry is named by two hashes: one of the *installation* (this library's source and its
toolchain), and one of the kernel.
"""

import contextlib
import functools
import hashlib
import importlib.util
import logging
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import IO

from . import process

_DIGEST_BYTES = hashlib.sha256().digest_size
_PATIENCE = 30  # seconds to wait for another process's compile, which may have been suspended
_KEPT_UNUSED = 30 * 24 * 60 * 60  # seconds for which another installation's unused entries stay
_OURS = re.compile(r"gelu-sum-(?P<installation>[0-9a-f]{16})-[0-9a-f]{48}(\.lock|\.[0-9a-f]{32})?")
_NUMBA_SETTING = re.compile("NUMBA_(?!GELU_SUM_|.*CACHE)")  # variables that may change the code

_log = logging.getLogger("numba_gelu_sum")
_announced = False


def fetch(key: object, build: Callable[[], bytes], label: str = "a kernel") -> bytes:
    """What `build` returns, cached on disk. `repr(key)` must name the kernel and the hardware."""
    folder, installation = _folder(), _installation_hash()
    path = folder / f"gelu-sum-{installation}-{_kernel_hash(key)}"
    if (code := _read(path)) is None:
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _announce(folder)
        _remove_unused(folder, installation)
        with _compile_lock(path):
            if (code := _read(path)) is None:
                with _timed(label):
                    code = build()
                _store(path, code)
    with contextlib.suppress(OSError):
        os.utime(path)  # Other installations then see that it is in use.
    return code


def _folder() -> Path:
    if chosen := os.environ.get("NUMBA_GELU_SUM_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(os.path.expanduser(base or "~/.cache"), "numba_gelu_sum")


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    """The entry's code, or None if it is missing or damaged."""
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
def _compile_lock(path: Path) -> Iterator[None]:
    """Let one process at a time build an entry. To go on without the lock only wastes a compile.

    The system frees a dead process's lock. The filelock package will not do: its hook for forks
    can deadlock with that of `process`.
    """
    lock = path.with_suffix(".lock")
    deadline = time.monotonic() + (0 if process.holds_up_ctrl_c() else _PATIENCE)
    with contextlib.ExitStack() as afterwards:
        file = None
        with contextlib.suppress(OSError):  # The folder may be read-only.
            file = afterwards.enter_context(lock.open("ab"))
        while file and _is_held_elsewhere(file) and time.monotonic() < deadline:
            process.deliver_signals()  # Nothing is half done yet, so Ctrl-C need not wait.
            time.sleep(0.02)
        afterwards.callback(_remove, lock)
        yield


def _is_held_elsewhere(lock: IO[bytes]) -> bool:
    """Try to take the lock, and return whether another process has it."""
    try:
        import fcntl

        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:  # Windows and some file systems have no such locks.
        return isinstance(error, BlockingIOError)
    return False


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


@functools.cache
def _remove_unused(folder: Path, installation: str) -> None:
    """Delete the entries of other installations that have long been unused."""
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            with contextlib.suppress(OSError):  # Another process may be doing the same.
                ours = _OURS.fullmatch(path.name)
                is_stale = ours and ours["installation"] != installation and not path.is_symlink()
                if is_stale and time.time() - path.stat().st_mtime >= _KEPT_UNUSED:
                    path.unlink()


# ---- What an entry is keyed by ----


def _installation_hash() -> str:
    return _digest((_SOURCES, _toolchain()))[:16]


def _kernel_hash(key: object) -> str:
    return _digest((_settings(), key))[:48]


def version_of(package: str) -> str:
    """Prefers the metadata, which is quicker than an import. A frozen application may have none."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return importlib.import_module(package.replace("-", "_")).__version__


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


@functools.cache
def _toolchain() -> tuple[object, ...]:
    return sys.version, [version_of(name) for name in ("numba", "llvmlite", "numpy")]


def _settings() -> tuple[object, ...]:
    """Numba's environment variables and its config file, read without the slow import of Numba."""
    variables = {name: value for name, value in os.environ.items() if _NUMBA_SETTING.match(name)}
    file = None
    with contextlib.suppress(OSError):
        file = Path(".numba_config.yaml").read_bytes(), bool(importlib.util.find_spec("yaml"))
    return sorted(variables.items()), file


def _hash_sources() -> str:
    # The plain kernel is in the public module, which lies beside this package.
    package = Path(__file__).parents[1]
    if not Path(__file__).with_suffix(".py").exists():
        return uuid.uuid4().hex  # A frozen application shows no source, so it reuses nothing.
    paths = [*sorted(package.rglob("*.py")), *package.parent.glob("numba_gelu_sum.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


_SOURCES = _hash_sources()


# ---- Telling the user about a compile ----


def _announce(cache: Path) -> None:
    """Say that kernels are compiling: once in a process, and only in a terminal or a notebook."""
    global _announced
    if _announced or os.environ.get("NUMBA_GELU_SUM_QUIET", "") not in ("", "0"):
        return
    _announced = True
    kept = "they are cached in" if os.access(cache, os.W_OK) else "they cannot be cached in"
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr may be None or closed.
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            sys.stderr.write(
                f"numba_gelu_sum: compiling kernels, for a few seconds each; {kept} {cache} "
                "(NUMBA_GELU_SUM_QUIET=1 hides this)\n"
            )
            sys.stderr.flush()


@contextlib.contextmanager
def _timed(label: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    _log.info("compiled %s in %.2f s", label, time.perf_counter() - start)
