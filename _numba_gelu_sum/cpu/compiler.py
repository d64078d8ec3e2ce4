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
                _loaded[variant] = _link(variant)
    return _loaded[variant][0]


def standalone_module(variant: Variant) -> Any:
    """The kernel's LLVM module, without the wrapper's error path, which calls into Numba."""
    compiled = _compile(variant)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = _ENTRY
    for function in module.functions:
        if not function.is_declaration and function.name != _ENTRY:
            function.linkage = "internal"
    _drop_dead_code(module)
    return module


def _drop_dead_code(module: Any) -> None:
    passes = llvm.create_new_module_pass_manager()
    if hasattr(passes, "add_ipsccp_pass"):
        passes.add_ipsccp_pass()
        passes.add_simplify_cfg_pass()
        passes.add_global_dead_code_eliminate_pass()
        tuning = llvm.create_pipeline_tuning_options()
        passes.run(module, llvm.create_pass_builder(processor.machine(*processor.target()), tuning))
    else:  # before llvmlite 0.45, only LLVM's older manager has these
        passes = llvm.create_module_pass_manager()
        passes.add_ipsccp_pass()
        passes.add_cfg_simplification_pass()
        passes.add_global_dce_pass()
        passes.run(module)


def _link(variant: Variant) -> tuple[int, object]:
    """The kernel's address, and the owner of the memory there."""
    code = disk_cache.fetch((variant, processor.host()), lambda: _object_file(variant))
    if not code:
        compiled = _compile(variant)
        return compiled.address, compiled
    machine = processor.machine(*processor.host())
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(_ENTRY), (engine, code)


def _object_file(variant: Variant) -> bytes:
    """Empty if the kernel cannot run without Numba, as under some of its debugging settings."""
    module = standalone_module(variant)
    if any(f.is_declaration and not f.name.startswith("llvm.") for f in module.functions):
        return b""
    return bytes(processor.machine(*processor.target()).emit_object(module))


def _compile(variant: Variant) -> Any:
    import numba
    from numba import types

    if numba.config.DISABLE_JIT:
        raise RuntimeError("numba_gelu_sum cannot compile its kernels: unset NUMBA_DISABLE_JIT")
    from ..numerics.arithmetic import CPU_OPTIONS
    from . import kernels, loops, segment_kernels

    function = {
        "loop": loops.add if variant.terms.summed else loops.write,
        "reduce": kernels.reduce,
        "elementwise": kernels.elementwise,
        "segments": segment_kernels.forward,
        "seams": segment_kernels.seams,
        "segments backward": segment_kernels.backward,
    }[variant.kernel](variant)
    return numba.cfunc(types.void(*[types.int64] * 3), **CPU_OPTIONS)(function)
