"""A CPU kernel as an object file, and that file as a C function. A cached one needs no Numba."""

from typing import Any

import llvmlite.binding as llvm

from ..core import disk_cache, process
from . import processor
from .launches import Variant

_ENTRY = "gelu_kernel"
_loaded: dict[Variant, tuple[int, object]] = {}


def load(variant: Variant) -> int:
    """The address of one of the `kernels` or `loops`."""
    if variant not in _loaded:
        with process.undisturbed():
            if variant not in _loaded:
                _loaded[variant] = link(_cached_object_file(variant))
    return _loaded[variant][0]


def _cached_object_file(variant: Variant) -> bytes:
    label = f"the CPU's {variant.kernel} kernel for {variant.terms.dtype}"
    return disk_cache.fetch((variant, processor.host()), lambda: object_file(variant), label)


def link(code: bytes) -> tuple[int, object]:
    """The kernel's address, and the owner of the memory there."""
    machine = processor.machine(*processor.host())
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(_ENTRY), (engine, code)


def object_file(variant: Variant) -> bytes:
    return bytes(processor.machine(*processor.target()).emit_object(optimised_module(variant)))


def optimised_module(variant: Variant) -> Any:
    import numba

    if numba.config.DISABLE_JIT:
        raise RuntimeError("numba_gelu_sum cannot compile its kernels: unset NUMBA_DISABLE_JIT")
    from . import jit, kernels, loops, segment_kernels, sums

    function = {
        "loop": loops.add if variant.terms.summed else loops.write,
        "fold": sums.fold,
        "reduce": kernels.reduce,
        "elementwise": kernels.elementwise,
        "segments": segment_kernels.add_up,
        "seams": segment_kernels.seams,
        "each row": segment_kernels.each_row,
    }[variant.kernel](variant)
    module = jit.module_of(function, _ENTRY)
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization, tuning.slp_vectorization = True, False
    builder = llvm.create_pass_builder(processor.machine(*processor.target()), tuning)
    builder.getModulePassManager().run(module, builder)
    return module
