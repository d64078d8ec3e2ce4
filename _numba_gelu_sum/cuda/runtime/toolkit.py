"""Checks that the CUDA compiler is installed, and tells its releases."""

import functools
import os
import re
from typing import NamedTuple

from ...core.fingerprints import version_of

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
def require() -> Releases:
    """What decides the code that a kernel compiles to, or an `ImportError`."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0":
        raise RuntimeError("a CUDA input needs the real compiler: unset NUMBA_ENABLE_CUDASIM")
    try:
        from cuda.bindings import nvjitlink

        linker = "{}.{}".format(*nvjitlink.version())
        return Releases(version_of("numba-cuda"), _nvvm_release(), linker)
    except (OSError, RuntimeError) as error:
        raise ImportError(str(error)) from error


def _nvvm_release() -> str:
    """Its `version()` is the same in every release, but it signs the PTX that it writes."""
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
