"""Profilers, reloaders, frozen applications, other builds of PyTorch, and slips of the pen."""

import compileall
import math
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import assert_right, assert_right_gradient
from checkout import ROOT
from segment_cases import offsets_of

from _numba_gelu_sum.frontend import plan_cache
from benchmarks import reference
from numba_gelu_sum import GeluMean, explain, gelu_mean, gelu_segment_sum, gelu_sum


def test_the_profiler_sees_every_call(a):
    offsets = offsets_of([2], a.device)

    def calls():
        (
            gelu_sum(a),
            gelu_sum(a, out=a[0].clone()),
            gelu_sum(a, bias=a),
            gelu_segment_sum(a, offsets),
        )
        gelu_sum(a.clone().requires_grad_()).sum().backward()

    calls()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        calls()
    counts = {event.key: event.count for event in profile.key_averages()}
    wanted = {"reduce": 3, "reduce_weighted": 1, "segment_reduce": 1, "reduce_backward": 1}
    assert {name: counts.get(f"numba_gelu_sum::gelu_{name}") for name in wanted} == wanted


@pytest.mark.parametrize("axis", [0, 1, 3, np.int64(1)], ids=repr)
def test_an_axis_in_the_place_of_keepdim_is_refused(axis):
    x = torch.randn(2, 3, 4, 5)
    assert [gelu_sum(x, 2, flag).dim() for flag in (False, True, np.True_)] == [3, 4, 4]
    for call in [
        lambda: GeluMean(2, axis),
        lambda: gelu_sum(x, 2, axis),
        lambda: gelu_mean(x.numpy(), 2, axis),
        lambda: torch.fx.symbolic_trace(lambda x: gelu_sum(x, 2, int(axis)))(x),
    ]:
        with pytest.raises(TypeError, match=r"keepdim must be a bool.*tuple"):
            call()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_inference_tensor_outside_inference_mode(device, requires_grad):
    with torch.inference_mode():
        x = torch.randn(4, 6, device=device, requires_grad=requires_grad)
        offsets = offsets_of([4], device)
    weight = torch.rand(6, device=device, requires_grad=True)
    for _ in range(2):
        for result in (
            gelu_sum(x),
            gelu_sum(x, out=x.new_empty(6)),
            gelu_segment_sum(x, offsets)[0],
        ):
            assert_right(result, x)
            assert not result.requires_grad and not F.gelu(x).requires_grad
        result = gelu_sum(x, weight=weight)
        (gradient,) = torch.autograd.grad(result, weight, result)
        assert_right_gradient(gradient, x, result, weight=weight, of="weight")
        (gradient,) = torch.autograd.grad(gelu_segment_sum(weight[:4], offsets), weight)
        torch.testing.assert_close(gradient[:4], reference.derivative(weight[:4]).float())


def test_an_out_of_more_axes_than_numpy_allows():
    memory = torch.full((2, 2, 2), 8.0)
    x, out = memory[..., 0].view(2, 2, *[1] * 69), memory[0, :, 1].view(2, *[1] * 69)
    assert gelu_sum(x, out=out).flatten().tolist() == [16, 16]
    with pytest.raises(ValueError, match="apart"):
        gelu_sum(x, out=x[0])


def test_contrived_strides_of_an_out_are_refused_by_a_limit():
    strides = [2**22 + int(n) for n in np.random.default_rng(0).integers(2**21, size=32)]
    memory = torch.empty(sum(strides) + 1, dtype=torch.float16)
    x = memory.as_strided([1, *[2] * 16], [0, *strides[:16]])
    out = memory.as_strided([2] * 16, strides[16:], 1)
    with pytest.raises(ValueError, match="1,000,000 steps"):
        gelu_sum(x, out=out)


@pytest.mark.gpu
def test_a_rocm_build_gets_pytorchs_own_expression(monkeypatch):
    x = torch.randn(5, 7, device="cuda")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    plan_cache.clear()
    assert torch.equal(gelu_sum(x), F.gelu(x).sum(0)) and "PyTorch's own" in explain(x)
    torch.testing.assert_close(gelu_segment_sum(x, offsets_of([5], "cuda"))[0], gelu_sum(x))
    assert not plan_cache.classes


def test_a_rocm_build_is_traced_without_our_operators(monkeypatch):
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    with FakeTensorMode():
        # Even a fake tensor starts a real GPU, which fails once the build pretends to be ROCm.
        x = torch.empty(5, 7, device="cuda")
        monkeypatch.setattr(torch.version, "hip", "7.0")
        graph = make_fx(lambda x: gelu_sum(x))(x)
    assert "aten.gelu" in graph.code and "numba_gelu_sum" not in graph.code


def test_old_and_new_functions_work_after_a_reload(python, device):
    script = f"""
        import gc, sys, torch
        import numba_gelu_sum as old

        for name in [name for name in sys.modules if "numba_gelu_sum" in name]:
            del sys.modules[name]
        import numba_gelu_sum as new

        def check(library):
            x = torch.full((2, 1), 8.0, device="{device}", requires_grad=True)
            assert torch.autograd.grad(library.gelu_sum(x), x)[0].tolist() == [[1], [1]]
            assert torch.vmap(library.gelu_sum)(x).tolist() == [8, 8]
            return library.gelu_segment_sum(x, torch.tensor([0, 2], device=x.device)).item()

        results = [check(old), check(new)]
        del old
        gc.collect()
        print(results, check(new))
    """
    assert python(script, "-W", "error::UserWarning") == "[16.0, 16.0] 16.0"


def test_without_sources_or_metadata_the_cache_serves_no_stale_code(python, tmp_path):
    def key(edit):
        folder = tmp_path / "frozen"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(ROOT / "_numba_gelu_sum", folder / "_numba_gelu_sum")
        shutil.copy(ROOT / "numba_gelu_sum.py", folder)
        with open(folder / "_numba_gelu_sum/cpu/loops.py", "a") as source:
            source.write(edit)
        compileall.compile_dir(folder, legacy=True, quiet=1)
        for source in folder.rglob("*.py"):
            source.unlink()
        script = f"""
            import sys
            from importlib import metadata

            def missing(name):
                raise metadata.PackageNotFoundError(name)

            sys.path.insert(0, "{folder}")
            from _numba_gelu_sum.core import disk_cache

            metadata.version = missing
            print(disk_cache._installation_hash(), disk_cache.version_of("numpy"))
        """
        return python(script)

    first = key("")
    assert np.__version__ in first and first != key("EDITED = 1")


def test_the_reference_does_not_drift():
    x = torch.full((200_000,), 1.1, dtype=torch.float64)
    x = x.as_strided([2, 31, 1, 1, 4097, 1, 2], [3, 1, 2, 1, 36, 36, 14], 13)
    right = math.fsum([reference.gelu(x.flatten()[0]).item()] * (31 * 4097))
    result = torch.full((2, 1, 1, 2), right, dtype=torch.float64)
    assert reference.sum_error(result, x, (1, 2, 4)) < 0.05
    assert reference.sum_error(result * (1 + 2e-14), x, (1, 2, 4)) > 1
    assert_right(gelu_sum(x, (1, 2, 4)), x, (1, 2, 4))
