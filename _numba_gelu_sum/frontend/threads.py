"""PyTorch's CPU threads, which run our kernels too, and which a forked child does not inherit.

GNU OpenMP does not notice a fork, and the child would wait for those threads for ever.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..core.process import is_forked

_LIBRARIES = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}
_OMP_PAUSE_SOFT = 1


def _find(name: str) -> Any:
    """A C function of PyTorch or of its OpenMP, or None in an unusual build."""
    try:
        return ctypes.CDLL(_LIBRARIES.get(sys.platform, "libtorch_cpu.so"))[name]
    except (AttributeError, OSError):
        return None


parallel_for: Callable[..., int] | None = _find("torch_parallel_for")


def fork_safe(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that calls PyTorch, if the fork came before this import could prepare it."""

    @functools.wraps(function)
    def on_one_thread(*args: Any) -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return function(*args)
        finally:
            torch.set_num_threads(threads)

    return on_one_thread if is_forked() else function


# Ending the threads before a fork lets each process start new ones when it next needs them. In a
# process that is already a fork they may be missing, and then they could not be ended either.
_end_threads = _find("omp_pause_resource_all")
if _end_threads and hasattr(os, "register_at_fork") and not is_forked():
    os.register_at_fork(before=functools.partial(_end_threads, _OMP_PAUSE_SOFT))
