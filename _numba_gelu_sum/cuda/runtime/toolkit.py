"""Checks that the CUDA compiler is installed."""

import functools
import os
from importlib import metadata


@functools.cache
def require() -> tuple[object, ...]:
    """The versions that decide what a kernel compiles to, or an `ImportError`."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0":
        raise RuntimeError("a CUDA input needs the real compiler: unset NUMBA_ENABLE_CUDASIM")
    try:
        from cuda.bindings import nvjitlink, nvvm

        return metadata.version("numba-cuda"), nvvm.version(), nvjitlink.version()
    except (OSError, RuntimeError) as error:
        raise ImportError(str(error)) from error
