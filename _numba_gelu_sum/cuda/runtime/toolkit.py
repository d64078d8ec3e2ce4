"""Checks that the CUDA compiler is installed, and says how to get it."""

import functools
import os
from importlib import metadata

import torch


@functools.cache
def require() -> tuple[object, ...]:
    """The versions that decide what a kernel compiles to."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0":
        raise RuntimeError("a CUDA input needs the real compiler: unset NUMBA_ENABLE_CUDASIM")
    try:
        from cuda.bindings import nvjitlink, nvvm

        return metadata.version("numba-cuda"), nvvm.version(), nvjitlink.version()
    except (ImportError, OSError, RuntimeError) as error:
        major = (torch.version.cuda or "13").partition(".")[0]
        raise ImportError(
            "numba_gelu_sum needs Numba's CUDA compiler for a CUDA input. Install it with:\n"
            f'    pip install "numba-cuda[cu{major}]>=0.30.4,<0.31"'
        ) from error
