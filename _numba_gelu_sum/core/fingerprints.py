"""All that decides the code that a kernel compiles to, as short hashes."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import pkgutil
import re
import sys
import uuid
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import CodeType
from typing import Any, cast

_VARIABLE = re.compile("NUMBA_(?!GELU_SUM_|.*CACHE)")  # Numba's own, if it may change the code
_NO_EFFECT_ON_CODE = re.compile("CACHE|THREAD|WARNINGS|CUDA_DEFAULT")  # among Numba's settings


def of_installation() -> str:
    """This library's source, and the releases of Python and the compiler."""
    return _digest((_SOURCES, _toolchain()))[:16]


def of_kernel(key: object) -> str:
    """`repr(key)`, and Numba's settings."""
    return _digest((_settings(), key))[:48]


def version_of(package: str) -> str:
    """From its metadata, which is quicker than importing it. A frozen application may have none."""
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
    """All that decides Numba's settings, found without importing it, which is slow."""
    variables = {name: value for name, value in os.environ.items() if _VARIABLE.match(name)}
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
    yield repr(_contents(spec.loader.get_code(spec.name))).encode()
    for module in pkgutil.iter_modules(spec.submodule_search_locations or [], f"{spec.name}."):
        yield from _bytecode(module.module_finder.find_spec(module.name, None))


def _contents(constant: object) -> object:
    """With the same `repr` in every process, which neither code nor a set has."""
    if isinstance(constant, CodeType):
        names = constant.co_names, constant.co_varnames, constant.co_freevars
        return constant.co_code, names, [*map(_contents, constant.co_consts)]
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


_SOURCES = _hash_sources()
