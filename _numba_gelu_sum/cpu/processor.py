"""The processor that the kernels are compiled for: this machine's."""

import functools
from typing import Any

import llvmlite.binding as llvm


@functools.cache
def identity() -> tuple[str, str, str]:
    """Its architecture, model and features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def register_bytes() -> int:
    return 64 if "+avx512f" in identity()[2] else 32


def target_machine() -> Any:
    triple, name, features = identity()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=name, features=features, opt=3, jit=True
    )
