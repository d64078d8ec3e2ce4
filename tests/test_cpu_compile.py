"""The CPU kernels compile to what they are meant to be."""

import platform

import pytest
from cases import cpu_variant

from _numba_gelu_sum.cpu import compiler


@pytest.mark.parametrize("kernel", ["reduce", "backward"])
def test_cpu_kernels_need_nothing_of_numba_and_are_vectorised(kernel):
    module = compiler.standalone_module(cpu_variant(kernel, "bfloat16"))
    assert all(f.name.startswith("llvm.") for f in module.functions if f.is_declaration)
    assert " x float>" in str(module)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for an Intel processor")
def test_intel_processors_get_their_widest_vectors(python):
    script = """
        from cases import cpu_variant
        from _numba_gelu_sum.cpu import compiler

        module = compiler.standalone_module(cpu_variant("backward", "float32"))
        print("fmul contract <16 x float>" in str(module))
    """
    assert python(script, NUMBA_CPU_NAME="skylake-avx512", NUMBA_CPU_FEATURES="+avx512f") == "True"
