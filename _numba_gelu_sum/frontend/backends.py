"""The back end of each device, imported when it is first used."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from ..core.process import undisturbed
from ..core.program import Backend
from ..cuda.runtime import toolkit
from . import threads

if TYPE_CHECKING:
    from ..cuda.runtime.launch import Gpu

CPU = -1  # in place of a GPU's index, as in Tensor.get_device()
_plain_kernel: Callable[[], Any]


def plain_kernel(define: Callable[[], Any]) -> Callable[[], Any]:
    """Decorates the function that defines the plain kernel, which lives above this package."""

    @functools.cache
    @undisturbed()
    @functools.wraps(define)
    def defined_once() -> Any:
        from ..cuda.runtime import internals

        internals.load_numba_cuda()
        return define()

    global _plain_kernel
    _plain_kernel = defined_once
    return defined_once


@functools.cache
@undisturbed()
def backend(device: int) -> Backend:
    if device != CPU:
        return gpu(device)
    from ..cpu.runtime import Cpu

    return Cpu(threads.parallel_for)


@functools.cache
@undisturbed()
def gpu(index: int) -> "Gpu":
    cuda_driver()
    from ..cuda.runtime.launch import Gpu

    return Gpu(index, _plain_kernel)


@functools.cache
@undisturbed()
def cuda_driver() -> ModuleType:
    try:
        toolkit.require()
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
    from ..cuda.runtime import driver, lifetimes  # noqa: F401 (so that it too loads undisturbed)

    return driver
