"""The processor that the kernels are compiled for: this machine's, unless Numba is told another."""

import functools
import os
from typing import Any

import llvmlite.binding as llvm


@functools.cache
def host() -> tuple[str, str, str]:
    """Its architecture, model and features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if os.environ.get("NUMBA_CPU_NAME") == "generic":  # so that any machine can use the cache
        return llvm.get_process_triple(), "generic", ""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def target() -> tuple[str, str, str]:
    """The same, as Numba's settings have them. This imports Numba."""
    from numba.core import codegen, config

    triple, name, _ = host()
    features = config.CPU_FEATURES
    features = codegen.get_host_cpu_features() if features is None else features
    return triple, config.CPU_NAME or name, features


def register_bytes() -> int:
    return 64 if "+avx512f" in target()[2] else 32


def machine(triple: str, name: str, features: str) -> Any:
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=name, features=features, opt=3, jit=True
    )
