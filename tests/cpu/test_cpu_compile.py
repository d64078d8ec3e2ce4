"""The CPU kernels and loops compile to what they are meant to be."""

import platform
import re

import numpy as np
import pytest
import torch
from cases import cpu_variant

from _numba_gelu_sum.core.jobs import bare_sum
from _numba_gelu_sum.core.layout import Role
from _numba_gelu_sum.cpu import compiler, loops, numba_internals, simd
from _numba_gelu_sum.cpu.launches import Variant
from _numba_gelu_sum.frontend import plan_cache
from numba_gelu_sum import gelu_sum


@pytest.mark.parametrize(
    "kernel", ["reduce", "fold", "elementwise", "segments", "seams", "each row"]
)
def test_a_kernel_needs_nothing_of_numba_and_cannot_raise(kernel):
    module = compiler.optimised_module(Variant(kernel, bare_sum("float32")))
    assert "call void @llvm.trap" not in str(module)
    assert all(f.name.startswith("llvm.") for f in module.functions if f.is_declaration)


@pytest.mark.parametrize(("features", "lanes"), [("+avx2", 8), ("+avx512f", 16)])
@pytest.mark.parametrize("kernel", ["reduce", "backward"])
@pytest.mark.parametrize("weight", [(), ((Role.WEIGHT, "bool"),)], ids=["dense", "masked"])
def test_a_loop_computes_in_whole_registers_alone(weight, kernel, features, lanes, monkeypatch):
    monkeypatch.setattr(numba_internals, "cpu_features", lambda: features)
    dense = cpu_variant(kernel, "bfloat16")
    module = compiler.optimised_module(dense._replace(operands=dense.operands + weight))
    assert "llvm.masked" not in str(module)  # gathers, which a branch on the weight would bring
    assert all(f.name.startswith("llvm.") for f in module.functions if f.is_declaration)
    widths = set(re.findall(r"(?:fmul|call) (<.*?>|float) ", str(module)))
    assert widths == {f"<{lanes} x float>"}


@pytest.mark.parametrize("kernel", ["reduce", "backward"])
def test_a_loop_prefetches_and_aligns_its_stack(kernel):
    """Unaligned spills make it half as slow again with AVX2."""
    text = str(compiler.optimised_module(cpu_variant(kernel, "float32")))
    (attributes,) = re.findall(r"define .* (#\d+)", text)
    assert "call void @llvm.prefetch" in text and "call void @llvm.trap" not in text
    assert re.search(f"attributes {attributes} = .*alignstack=64", text)


def test_float16_without_the_instruction_that_converts_it(monkeypatch):
    def every_value_and_gradient():
        x = torch.from_numpy(np.arange(1 << 16).astype("u2").view("f2")).requires_grad_()
        result = gelu_sum(x[None])
        return result, *torch.autograd.grad(result, x, x)

    expected = every_value_and_gradient()
    monkeypatch.setattr(simd, "_converts_float16", lambda: False)
    monkeypatch.setattr(compiler, "load", compiled_afresh(compiler.load, monkeypatch))
    plan_cache.clear()
    try:
        got = every_value_and_gradient()
    finally:
        plan_cache.clear()
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def compiled_afresh(load, monkeypatch):
    """A `load` whose loops share nothing with those in any cache."""

    def load_afresh(variant):
        if not variant.operands:
            return load(variant)
        owners.append(compiler.link(compiler.object_file(variant)))
        return owners[-1][0]

    owners = []
    monkeypatch.setattr(loops, "_arithmetic", simd.CpuArithmetic)
    return load_afresh


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
def test_a_generic_processor_gets_no_later_instruction(python):
    script = """
        import re
        from cases import cpu_variant
        from _numba_gelu_sum.cpu import compiler

        module = compiler.optimised_module(cpu_variant("reduce", "float16"))
        assembly = compiler.machine(*compiler.target()).emit_assembly(module)
        print("mulps" in assembly, re.findall(r"%[yz]mm|vfmadd|vcvtph|__extendhf", assembly))
    """
    assert python(script, NUMBA_CPU_NAME="generic") == "True []"


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings",
    [
        {"NUMBA_OPT": "0", "NUMBA_DEBUGINFO": "1", "NUMBA_BOUNDSCHECK": "1"},
        {"NUMBA_DEBUG_JIT": "1"},
        {"NUMBA_DEBUG_NRT": "1"},
    ],
    ids=" ".join,
)
def test_kernels_built_under_debugging_settings_run_without_numba(python, tmp_path, settings):
    script = """
        import sys, torch
        from numba_gelu_sum import gelu_sum

        result = gelu_sum(torch.full((2, 3), 8.0), 1).tolist()
        sys.stdout.write(f"\\n= {result} {'numba' in sys.modules}\\n")
    """
    for compiles in (True, False):
        printed = python(script, NUMBA_GELU_SUM_CACHE_DIR=str(tmp_path), **settings)
        assert f"= [24.0, 24.0] {compiles}" in printed


def test_a_kernel_that_could_raise_would_not_end_silently(monkeypatch):
    def kernel(step):
        for _ in range(0, 9, step):  # raises if the step is 0
            pass

    monkeypatch.setattr("_numba_gelu_sum.cpu.reduce.build", lambda variant: kernel)
    module = compiler.optimised_module(Variant("reduce", bare_sum("float32")))
    assert "call void @llvm.trap" in str(module)
