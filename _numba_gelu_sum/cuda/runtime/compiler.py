"""A planned launch as a cubin. Needs the CUDA compiler but no GPU."""

import contextlib
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core import disk_cache
from ...core.jobs import OUT, X
from ...core.operands import ITEMSIZE
from ..launches import Launch
from . import internals, toolkit
from .parameters import parameter_types
from .ptx_check import read_before_written

_BLOCK_REGISTERS = 1 << 16
_USUAL_MOST_THREADS = 512  # a family with larger blocks has them in every launch
_EMPTY_KERNEL = ".version 7.0\n.target sm_50\n.address_size 64\n.visible .entry empty() { ret; }"
PlainKernel = Callable[[], Any]  # defines `gelu_sum_kernel`, which imports Numba, and returns it


class PlainParameters:
    """Lays out the plain kernel's two arrays as Numba's own launch would.

    An array is (owner, parent, elements, itemsize, address, *shape, *strides) in 64-bit words.
    """

    address_slots, codes = (4, 15), "q" * 20

    def values(self, launch: Launch) -> tuple[int, ...]:
        (r, along_r), (b, along_b), (d, along_d) = launch.arguments
        size = ITEMSIZE[launch.variant.source]
        x = 0, 0, r * b * d, size, 0, r, b, d, along_r[X], along_b[X], along_d[X]
        out = 0, 0, b * d, size, 0, b, d, along_b[OUT], along_d[OUT]
        return *x, *out


def cubin(launch: Launch, capability: tuple[int, int], plain: PlainKernel) -> tuple[bytes, bytes]:
    """The kernel's name and machine code. PTX would fail on a driver older than the compiler."""

    def build() -> bytes:
        target = architecture(capability)
        text = ptx(launch, target, plain)
        (name,) = re.findall(r"\.entry (\w+)", text)
        return name.encode() + b"\0" + assemble(text, target, math.prod(launch.block))

    key = launch.variant, capability, toolkit.require()
    label = f"the GPU's {launch.variant.family} kernel for {launch.variant.source}"
    name, _, code = disk_cache.fetch(key, build, label).partition(b"\0")
    return name, code


@functools.cache
def architecture(capability: tuple[int, int]) -> tuple[int, int]:
    """The GPU's own or, if it is newer than the assembler, its generation's, which it also runs."""
    for candidate in (capability, (capability[0], 0)):
        with contextlib.suppress(RuntimeError):
            assemble(_EMPTY_KERNEL, candidate)
            return candidate
    raise RuntimeError(
        "nvJitLink {} does not support compute capability {}.{}: install PyTorch and numba-cuda "
        "for a CUDA release that does".format(toolkit.require().nvjitlink, *capability)
    )


def ptx(launch: Launch, capability: tuple[int, int], plain: PlainKernel) -> str:
    internals.load_numba_cuda()
    from numba import cuda, typeof, types

    from .. import families

    def example(dtypes: Any) -> Any:
        return np.dtype(dtypes).type() if isinstance(dtypes, str) else tuple(map(example, dtypes))

    variant = launch.variant
    with internals.compiling_for(capability):
        if variant.family == "plain":
            real = getattr(types, variant.source)
            kernel, signature = plain().py_func, (real[:, :, :], real[:, :])
        else:
            kernel = families.build(variant, capability)
            addresses, arguments = example(parameter_types(launch))
            plan = internals.structure_type()([*map(typeof, arguments)], type(launch.arguments))
            signature = typeof(addresses), plan
        text, _ = cuda.compile(kernel, signature, device=False, abi="numba", cc=capability)
    if registers := read_before_written(text):
        raise RuntimeError(
            f"NVVM {toolkit.require().nvvm} miscompiled a kernel: it reads {min(registers)} before "
            f"writing it. Install another release of NVVM, and report this: {variant}"
        )
    return str(text)


def assemble(text: str, capability: tuple[int, int], threads: int = 1) -> bytes:
    most = _BLOCK_REGISTERS // max(threads, _USUAL_MOST_THREADS)
    target = "-arch=sm_{}{}".format(*capability)
    code, log = _link(text, [target, "-Xptxas=-v"])  # "-verbose" would also print, in CUDA 12.8
    # Only then, because ptxas takes any limit as leave to use more registers than it would.
    if any(int(used) > most for used in re.findall(r"(\d+) registers", log)):
        code, _ = _link(text, [target, f"-maxrregcount={most}"])
    return code


def _link(text: str, options: list[str]) -> tuple[bytes, str]:
    from cuda.bindings import nvjitlink

    try:
        linker = nvjitlink.create(len(options), options)
    except nvjitlink.nvJitLinkError as error:
        raise RuntimeError(f"nvJitLink refuses {options}") from error
    try:
        source = text.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(linker)
        code = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, code)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
        return bytes(code), log.decode(errors="replace")
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        _, nvvm, found = toolkit.require()
        raise RuntimeError(
            f"nvJitLink {found} cannot assemble a kernel from NVVM {nvvm}:\n"
            f"{log.decode(errors='replace').strip(chr(0))}\n"
            "nvJitLink must be no older than NVVM. Upgrade nvidia-nvjitlink, or install "
            f"nvidia-nvvm=={found}.*; for CUDA 12 those are nvidia-nvjitlink-cu12 and "
            "nvidia-cuda-nvcc-cu12. If it is new enough, an older one on LD_LIBRARY_PATH hides it."
        ) from error
    finally:
        nvjitlink.destroy(linker)
