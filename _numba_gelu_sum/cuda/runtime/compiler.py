"""Compiles a planned launch to a cubin. This needs the CUDA compiler, but no GPU.

Numba and NVVM make PTX, and nvJitLink assembles it. Numba is imported only on a miss in the cache.
"""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...core import disk_cache
from ...core.disk_cache import version_of
from ...numerics import Function
from ..launches import Launch, Variant, parameter_types
from . import numba_internals

_BLOCK_REGISTERS = 1 << 16
_USUAL_MAX_THREADS = 512  # A family with larger blocks has them in every launch.
_EMPTY_KERNEL = ".version 7.0\n.target sm_50\n.address_size 64\n.visible .entry empty() { ret; }"
PlainKernel = Callable[[], Any]  # It imports Numba, and returns `gelu_sum_kernel`.


def cubin(launch: Launch, capability: tuple[int, int], plain: PlainKernel) -> tuple[bytes, bytes]:
    """The kernel's name and machine code. PTX would fail on a driver older than the compiler."""

    def build() -> bytes:
        target = architecture(capability)
        text = ptx(launch, target, plain)
        (name,) = re.findall(r"\.entry (\w+)", text)
        return name.encode() + b"\0" + assemble(text, target, math.prod(launch.block))

    key = launch.variant, capability, require_toolkit()
    label = f"the GPU's {launch.variant.family} kernel for {launch.variant.x_dtype}"
    name, _, code = disk_cache.fetch(key, build, label).partition(b"\0")
    return name, code


@functools.cache
def architecture(capability: tuple[int, int]) -> tuple[int, int]:
    """The capability to compile for: the GPU's own, or major.0 if the assembler is too old."""
    for candidate in (capability, (capability[0], 0)):
        with contextlib.suppress(RuntimeError):
            assemble(_EMPTY_KERNEL, candidate)
            return candidate
    raise RuntimeError(
        "nvJitLink {} does not support compute capability {}.{}: install PyTorch and numba-cuda "
        "for a CUDA release that does".format(require_toolkit().nvjitlink, *capability)
    )


def ptx(launch: Launch, capability: tuple[int, int], plain: PlainKernel) -> str:
    """Compile a launch's kernel to PTX, and refuse it if NVVM has miscompiled it."""
    numba_internals.load_numba_cuda()
    from numba import cuda, typeof, types

    def example(dtypes: Any) -> Any:
        return np.dtype(dtypes).type() if isinstance(dtypes, str) else tuple(map(example, dtypes))

    variant = launch.variant
    with numba_internals.compiling_for(capability):
        if variant.family == "plain":
            real = getattr(types, variant.x_dtype)
            kernel, signature = plain().py_func, (real[:, :, :], real[:, :])
        else:
            kernel = build_kernel(variant, capability)
            addresses, arguments = example(parameter_types(launch))
            structure = numba_internals.structure_type()
            plan = structure([*map(typeof, arguments)], type(launch.arguments))
            signature = typeof(addresses), plan
        text, _ = cuda.compile(kernel, signature, device=False, abi="numba", cc=capability)
    if registers := read_before_written(text):
        raise RuntimeError(
            f"NVVM {require_toolkit().nvvm} miscompiled a kernel: it reads {min(registers)} before "
            f"writing it. Install another release of NVVM, and report this: {variant}"
        )
    return str(text)


def build_kernel(variant: Variant, capability: tuple[int, int]) -> Function:
    """The Python function of a variant's kernel, ready for Numba to compile."""
    from .. import elementwise, general, grouping, segment_kernels, sweep, tiles, transposing
    from ..common import intrinsics

    builders = {
        **dict.fromkeys(["columns", "shifted", "rows", "ragged", "strided"], sweep.build),
        "general": general.build,
        "tiles": tiles.build,
        "transposing": transposing.build_forward,
        "transposing backward": transposing.build_backward,
        "elementwise": elementwise.build,
        "segments": segment_kernels.build_sums,
        "seams": segment_kernels.build_seams,
        "each row": segment_kernels.build_each_row,
        "grouping": grouping.build,
    }
    arithmetic = intrinsics.arithmetic(variant.terms.dtype, capability)
    return builders[variant.family](variant, arithmetic)


def assemble(text: str, capability: tuple[int, int], threads: int = 1) -> bytes:
    """Turn PTX into a cubin that uses few enough registers for a block of `threads`."""
    max_registers = _BLOCK_REGISTERS // max(threads, _USUAL_MAX_THREADS)
    target = "-arch=sm_{}{}".format(*capability)
    code, log = _link(text, [target, "-Xptxas=-v"])  # In CUDA 12.8, "-verbose" would print.
    # A limit is set only if needed, because ptxas takes it as leave to use more registers.
    if any(int(used) > max_registers for used in re.findall(r"(\d+) registers", log)):
        code, _ = _link(text, [target, f"-maxrregcount={max_registers}"])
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
        _, nvvm, release = require_toolkit()
        raise RuntimeError(
            f"nvJitLink {release} cannot assemble a kernel from NVVM {nvvm}:\n"
            f"{log.decode(errors='replace').strip(chr(0))}\n"
            "nvJitLink must be no older than NVVM. Upgrade nvidia-nvjitlink, or install "
            f"nvidia-nvvm=={release}.*; for CUDA 12 those are nvidia-nvjitlink-cu12 and "
            "nvidia-cuda-nvcc-cu12. If it is new enough, an older one on LD_LIBRARY_PATH hides it."
        ) from error
    finally:
        nvjitlink.destroy(linker)


# ---- The toolkit's releases ----

_EMPTY_PROGRAM = b"""
target triple = "nvptx64-nvidia-cuda"
target datalayout = "e-i64:64-i128:128-v16:16-v32:32-n16:32:64"
!nvvmir.version = !{!0}
!0 = !{i32 2, i32 0}
"""


class Releases(NamedTuple):
    numba_cuda: str
    nvvm: str
    nvjitlink: str


@functools.cache
def require_toolkit() -> Releases:
    """The releases that decide a kernel's code. Raises `ImportError` if a tool is missing."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0":
        raise RuntimeError("a CUDA input needs the real compiler: unset NUMBA_ENABLE_CUDASIM")
    try:
        from cuda.bindings import nvjitlink

        linker = "{}.{}".format(*nvjitlink.version())
        return Releases(version_of("numba-cuda"), _nvvm_release(), linker)
    except (OSError, RuntimeError) as error:
        raise ImportError(str(error)) from error


def _nvvm_release() -> str:
    """Read NVVM's release from the header of its PTX, since its `version()` never changes."""
    from cuda.bindings import nvvm

    program = nvvm.create_program()
    try:
        nvvm.add_module_to_program(program, _EMPTY_PROGRAM, len(_EMPTY_PROGRAM), "empty")
        nvvm.compile_program(program, 0, [])
        ptx = bytearray(nvvm.get_compiled_result_size(program))
        nvvm.get_compiled_result(program, ptx)
    finally:
        nvvm.destroy_program(program)
    signed = re.search(r", V([\d.]+)", text := ptx.decode())
    return signed[1] if signed else text


# ---- The check for miscompiled PTX ----

_REGISTER = re.compile(r"%(?:p|rs?|rd|fd?)\d+")
_LABEL_OR_INSTRUCTION = re.compile(
    r"(?P<label>\$\w+):"
    r"|(?P<guard>@\S+)?\s*(?P<opcode>[a-z][\w.:]*)\s*(?P<first>\{.*?\}|[^,;]*)(?P<rest>[^;]*);"
)


def read_before_written(ptx: str) -> set[str]:
    """The registers that are live at the kernel's entry, by the usual backward analysis.

    NVVM can make such PTX from a valid loop, and the assembler accepts it silently. The kernel then
    computes with whatever an earlier one left in the register.
    """
    body = re.sub(r"(?m)//.*|^\s*\..*", "", ptx[ptx.index("{", ptx.index(".entry")) :])
    statements = [*_LABEL_OR_INSTRUCTION.finditer(body)][::-1]
    live_at: dict[str, set[str]] = {}
    while True:  # Each pass propagates what is live round one more level of loops.
        before, live = dict(live_at), set[str]()
        for statement in statements:
            label, guard, opcode, first, rest = statement.groups("")
            if label:
                live_at[label] = set(live)
            elif opcode.startswith(("bra", "ret", "exit")):
                live = live_at.get(first, set()) | (live if guard else set())
            elif first.startswith("["):  # A store writes no register.
                live.update(_REGISTER.findall(first))
            else:
                live.difference_update(_REGISTER.findall(first))
            live.update(_REGISTER.findall(guard + rest))
        if live_at == before:
            return live
