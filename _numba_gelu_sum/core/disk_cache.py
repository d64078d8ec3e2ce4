"""Compiled code, kept on disk for the next process. Every entry is disposable."""

import contextlib
import functools
import hashlib
import importlib.util
import marshal
import os
import pkgutil
import re
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, cast

_DIGEST_BYTES = hashlib.sha256().digest_size
_NO_EFFECT_ON_CODE = re.compile("CACHE|THREAD|WARNINGS|CUDA_DEFAULT")  # among Numba's settings


def fetch(key: object, build: Callable[[], bytes]) -> bytes:
    """What `build` returns. `repr(key)` must name the kernel and the hardware."""
    name = hashlib.sha256(repr((_SOURCES, _toolchain(), _settings(), key)).encode()).hexdigest()
    path = _folder() / name
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == _checksum(name, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    code = build()
    _store(path, _checksum(name, code) + code)
    return code


def version_of(package: str) -> str:
    """From its metadata, which is quicker than importing it. A frozen application may have none."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return importlib.import_module(package.replace("-", "_")).__version__


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _store(path: Path, entry: bytes) -> None:
    # The rename is atomic, so a reader sees a whole entry or none.
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.write_bytes(entry)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


def _folder() -> Path:
    if chosen := os.environ.get("NUMBA_GELU_SUM_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(base or os.path.expanduser("~/.cache"), "numba_gelu_sum")


@functools.cache
def _toolchain() -> tuple[object, ...]:
    return sys.version, [version_of(name) for name in ("numba", "llvmlite", "numpy")]


def _settings() -> tuple[object, ...]:
    """All that decides Numba's settings, found without importing it, which is slow."""
    variables = {k: v for k, v in os.environ.items() if k.startswith("NUMBA_") and "CACHE" not in k}
    file = None
    with contextlib.suppress(OSError):
        file = Path(".numba_config.yaml").read_bytes(), bool(importlib.util.find_spec("yaml"))
    return sorted(variables.items()), file, _changed_settings()


def _changed_settings() -> dict[str, str]:
    """Those that a program assigned, or that Numba read before the environment changed."""
    if (config := sys.modules.get("numba.core.config")) is None:
        return {}
    with warnings.catch_warnings(action="ignore"):  # Numba has given them once
        fresh: dict[str, Any] = {"__name__": config.__name__}
        exec(cast(Any, config.__loader__).get_code(config.__name__), fresh)
    names = [name for name in fresh if name.isupper() and not _NO_EFFECT_ON_CODE.search(name)]
    current = {name: repr(getattr(config, name, None)) for name in names}
    return {name: value for name, value in current.items() if value != repr(fresh[name])}


def _hash_sources() -> str:
    # The plain kernel is in the public module, which lies beside this package.
    package = Path(__file__).parents[1]
    if Path(__file__).with_suffix(".py").exists():
        paths = [*sorted(package.rglob("*.py")), *package.parent.glob("numba_gelu_sum.py")]
        return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
    try:  # a frozen application, or an archive
        specs = map(importlib.util.find_spec, ("_numba_gelu_sum", "numba_gelu_sum"))
        code = [module for spec in specs for module in _bytecode(spec)]
    except (AttributeError, ImportError, ValueError):
        code = []
    # Where the modules cannot be listed a change cannot be seen, so nothing is reused.
    return hashlib.sha256(b"".join(code)).hexdigest() if len(code) > 2 else uuid.uuid4().hex


def _bytecode(spec: Any) -> Iterator[bytes]:
    """Of a module and all below it, without importing them."""
    # Marshal's version 2 writes the same bytes whatever else refers to a constant.
    yield marshal.dumps(spec.loader.get_code(spec.name), 2)
    for module in pkgutil.iter_modules(spec.submodule_search_locations or [], f"{spec.name}."):
        yield from _bytecode(module.module_finder.find_spec(module.name, None))


_SOURCES = _hash_sources()
