"""Turns a kernel or a loop into an object file, and that file into a C function.

Code is compiled for this machine's processor, unless Numba's settings name another. An object file
from the disk cache loads without importing Numba.
"""

import functools
import os
from typing import Any

import llvmlite.binding as llvm

from ..core import disk_cache, process
from . import elementwise, reduce
from .launches import Variant

_ENTRY = "gelu_kernel"
_loaded: dict[Variant, tuple[int, object]] = {}


def load(variant: Variant) -> int:
    """The address of the variant's C function, which is compiled if it is not cached."""
    if variant not in _loaded:
        with process.uninterrupted():
            if variant not in _loaded:
                _loaded[variant] = link(_cached_object_file(variant))
    return _loaded[variant][0]


def _cached_object_file(variant: Variant) -> bytes:
    label = f"the CPU's {variant.kernel} kernel for {variant.terms.dtype}"
    return disk_cache.fetch((variant, host()), lambda: object_file(variant), label)


def link(code: bytes) -> tuple[int, object]:
    """The function's address, and an object that must be kept alive while that is in use."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine(*host()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(_ENTRY), (engine, code)


def object_file(variant: Variant) -> bytes:
    return bytes(machine(*target()).emit_object(optimised_module(variant)))


def optimised_module(variant: Variant) -> Any:
    import numba

    if numba.config.DISABLE_JIT:
        raise RuntimeError("numba_gelu_sum cannot compile its kernels: unset NUMBA_DISABLE_JIT")
    from . import loops, numba_internals, segment_kernels

    function = {
        "loop": loops.summing_loop if variant.terms.summed else loops.storing_loop,
        "fold": loops.fold_loop,
        "reduce": reduce.build,
        "elementwise": elementwise.build,
        "segments": segment_kernels.build_sums,
        "seams": segment_kernels.build_seams,
        "each row": segment_kernels.build_each_row,
    }[variant.kernel](variant)
    module = numba_internals.module_of(function, _ENTRY)
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization, tuning.slp_vectorization = True, False
    builder = llvm.create_pass_builder(machine(*target()), tuning)
    builder.getModulePassManager().run(module, builder)
    return module


@functools.cache
def host() -> tuple[str, str, str]:
    """The architecture, model and features of this machine's processor."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if os.environ.get("NUMBA_CPU_NAME") == "generic":  # Then any machine can use the cache.
        return llvm.get_process_triple(), "generic", ""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list the features on every system.
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def target() -> tuple[str, str, str]:
    """The processor to compile for: `host`, with Numba's settings applied. This imports Numba."""
    from numba.core import config

    from .numba_internals import cpu_features

    triple, name, _ = host()
    return triple, config.CPU_NAME or name, cpu_features()


def machine(triple: str, name: str, features: str) -> Any:
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=name, features=features, opt=3, jit=True
    )
