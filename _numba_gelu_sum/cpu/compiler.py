"""A CPU kernel as an object file, and that file as a C function. A cached one needs no Numba."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from ..core import disk_cache
from .plan import Variant

_ENTRY = "gelu_kernel"
_PROTOTYPE = ctypes.CFUNCTYPE(None)  # with no declared argument types, ctypes converts nothing
_loaded: dict[Variant, tuple[Callable[..., None], Any]] = {}


def load(variant: Variant) -> Callable[..., None]:
    """kernel(call, arguments), as `kernels` describes it. ctypes releases the GIL around it."""
    if variant not in _loaded:
        with disk_cache.lock:
            if variant not in _loaded:
                address, owner = _link(variant)
                _loaded[variant] = _PROTOTYPE(address), owner
    return _loaded[variant][0]


def standalone_module(variant: Variant) -> Any:
    """The kernel's LLVM module, without the wrapper's error path, which calls into Numba."""
    compiled = _compile(variant)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = _ENTRY
    for function in module.functions:
        if not function.is_declaration and function.name != _ENTRY:
            function.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options()))
    return module


def _link(variant: Variant) -> tuple[int, object]:
    """The kernel's address, and the owner of the memory there."""
    code = disk_cache.fetch((variant, _processor()), lambda: _object_file(variant))
    if not code:
        compiled = _compile(variant)
        return compiled.address, compiled
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(_ENTRY), (engine, code)


def _object_file(variant: Variant) -> bytes:
    """Empty if the kernel cannot run without Numba, as under some of its debugging settings."""
    module = standalone_module(variant)
    if any(f.is_declaration and not f.name.startswith("llvm.") for f in module.functions):
        return b""
    return bytes(_machine().emit_object(module))


def _compile(variant: Variant) -> Any:
    import numba
    from numba import types

    from ..numerics.arithmetic import CPU_OPTIONS
    from . import kernels

    if numba.config.DISABLE_JIT:
        raise RuntimeError("numba_gelu_sum cannot compile its kernels: unset NUMBA_DISABLE_JIT")
    signature = types.void(types.CPointer(types.int64), types.int64)
    kernel = getattr(kernels, variant.kernel)(variant)
    return numba.cfunc(signature, **CPU_OPTIONS)(kernel)


@functools.cache
def _processor() -> tuple[str, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def _machine() -> Any:
    triple, name, features = _processor()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=name, features=features, opt=3, jit=True
    )
