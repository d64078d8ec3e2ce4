"""Each device's back end, imported on first use, and the PyTorch threads that run CPU kernels."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from ..core.process import is_forked, uninterrupted
from ..core.program import Backend

if TYPE_CHECKING:
    from ..cuda.runtime.backend import Gpu

CPU = -1  # in place of a GPU's index, as in Tensor.get_device()
_plain_kernel: Callable[[], Any]
_LIBRARIES = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}
_OMP_PAUSE_SOFT = 1


def plain_kernel(define: Callable[[], Any]) -> Callable[[], Any]:
    """Decorates the function that defines the plain kernel, which lives above this package."""

    @functools.cache
    @uninterrupted()
    @functools.wraps(define)
    def defined_once() -> Any:
        from ..cuda.runtime import numba_internals

        numba_internals.load_numba_cuda()
        return define()

    global _plain_kernel
    _plain_kernel = defined_once
    return defined_once


@functools.cache
@uninterrupted()
def backend(device: int) -> Backend:
    if device != CPU:
        return gpu(device)
    from ..cpu.backend import Cpu

    return Cpu(parallel_for)


@functools.cache
@uninterrupted()
def gpu(index: int) -> "Gpu":
    cuda_driver()
    from ..cuda.runtime.backend import Gpu

    return Gpu(index, _plain_kernel)


@functools.cache
@uninterrupted()
def cuda_driver() -> ModuleType:
    """The driver's module. If the CUDA compiler is missing, the error says what to install."""
    from ..cuda.runtime import compiler

    try:
        compiler.require_toolkit()
    except ImportError as error:
        if sys.version_info >= (3, 15):
            raise ImportError(
                "numba_gelu_sum needs Numba's CUDA compiler for a CUDA input, and numba-cuda has "
                "no release for Python 3.15 or later. Use Python 3.11 to 3.14 for a GPU."
            ) from error
        major = (torch.version.cuda or "13").partition(".")[0]
        raise ImportError(
            "numba_gelu_sum needs Numba's CUDA compiler for a CUDA input. Install it with:\n"
            f'    pip install "numba-cuda[cu{major}]>=0.28.2,<0.31" "cuda-core<1.3"'
        ) from error
    from ..cuda.runtime import driver

    return driver


# ---- PyTorch's CPU threads ----


def _c_function(name: str) -> Any:
    """A C function of PyTorch or of its OpenMP, or None in an unusual build."""
    try:
        return ctypes.CDLL(_LIBRARIES.get(sys.platform, "libtorch_cpu.so"))[name]
    except (AttributeError, OSError):
        return None


parallel_for: Callable[..., int] | None = _c_function("torch_parallel_for")


def fork_safe(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function` on one PyTorch thread, if a fork before this import has lost the others."""

    @functools.wraps(function)
    def on_one_thread(*args: Any) -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return function(*args)
        finally:
            torch.set_num_threads(threads)

    return on_one_thread if is_forked() else function


# GNU OpenMP does not notice a fork, so a child would wait for its parent's threads for ever. Ending
# them before a fork lets each process start new ones when it next needs them. In a process that is
# already a fork they may be missing, and then they could not be ended either.
_end_threads = _c_function("omp_pause_resource_all")
if _end_threads and hasattr(os, "register_at_fork") and not is_forked():
    os.register_at_fork(before=functools.partial(_end_threads, _OMP_PAUSE_SOFT))
