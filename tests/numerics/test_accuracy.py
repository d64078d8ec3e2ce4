"""The promised bounds, limits and repeatability, on both devices."""

import math

import mpmath
import pytest
import torch
from cases import DTYPES, assert_right, assert_right_gradient

from benchmarks import reference
from numba_gelu_sum import gelu_mean, gelu_sum

pytestmark = pytest.mark.tuned_too
INF, NAN = math.inf, math.nan
forms = pytest.mark.parametrize("form", ["none", "tanh"])
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def probe(dtype, device):
    """Every half value, or a fine grid with every magnitude; then the special values."""
    if dtype.itemsize == 2:
        return torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16, device=device).view(dtype)
    top = torch.finfo(dtype).max
    powers = torch.logspace(-36, math.log10(top) - 0.01, 5000, dtype=torch.float64)
    special = torch.tensor([INF, -INF, NAN, top, -top, 0, -0.0, 1], dtype=torch.float64)
    grid = torch.linspace(-42, 42, 1 << 20, dtype=torch.float64)
    return torch.cat([grid, powers, -powers, special]).to(device, dtype)


def same(result, wanted):
    wanted = torch.tensor(wanted, dtype=result.dtype, device=result.device)
    torch.testing.assert_close(result, wanted, rtol=0, atol=0, equal_nan=True)


@forms
def test_the_reference_agrees_with_mpmath(form):
    def exact(x):
        if form == "none":
            return x * mpmath.ncdf(x)
        u = mpmath.sqrt(2 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3)
        return x / (1 + mpmath.exp(-2 * u))

    x = torch.linspace(-12, 12, 97, dtype=torch.float64)
    with mpmath.workdps(40):
        values = x.new_tensor([float(exact(mpmath.mpf(v))) for v in x.tolist()])
        slopes = x.new_tensor([float(mpmath.diff(exact, mpmath.mpf(v))) for v in x.tolist()])
    assert ((reference.gelu(x, form) - values).abs() <= 5e-16 * x.abs()).all()
    assert ((reference.derivative(x, form) - slopes).abs() <= 1e-15).all()


def test_the_reference_rejects_wrong_results():
    x = torch.full((2, 1), 8.0)
    for wrong in (16.0001, NAN, INF):
        assert reference.sum_error(torch.tensor([wrong]), x) > 1


@forms
@dtypes
def test_one_term_and_its_slope_everywhere(device, dtype, form):
    x = probe(dtype, device)[None].requires_grad_()
    # A wide result, so that rounding to half cannot hide an error. Half the bound is for adding.
    result = gelu_sum(x, approximate=form, dtype=torch.promote_types(dtype, torch.float32))
    assert reference.sum_error(result, x, approximate=form) <= 0.5
    grad_output = torch.rand_like(result) + 1
    assert_right_gradient(*torch.autograd.grad(result, x, grad_output), x, grad_output, 0, form)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("source", [torch.float32, torch.float64], ids=str)
def test_half_results_are_rounded_once(device, source, dtype):
    x = probe(source, device)[None]
    wide, narrow = gelu_sum(x), gelu_sum(x, dtype=dtype)
    if source == torch.float32:
        torch.testing.assert_close(narrow, wide.to(dtype), rtol=0, atol=0, equal_nan=True)
    assert_right(narrow, x)
    step = 8 * torch.finfo(dtype).eps
    just_over_a_tie = 8 + step / 2 + 64 * torch.finfo(source).eps
    assert gelu_sum(x.new_full((1, x.numel()), just_over_a_tie), dtype=dtype)[0] == 8 + step


@pytest.mark.parametrize("count", [1000, 200_000])
def test_negative_tail(device, count):
    x = torch.linspace(-12, -4, count, device=device)
    torch.testing.assert_close(gelu_sum(x[None]).double(), reference.gelu(x), rtol=2e-4, atol=0)
    tail = gelu_sum(x.new_tensor([[-5.5, -6, -10]]))
    assert tail.tolist() == pytest.approx([-1.044426e-7, -5.919526e-9, -7.619853e-23], 2e-4, 0)


@forms
@dtypes
def test_limits(device, dtype, form):
    top = torch.finfo(dtype).max
    big = 256 if dtype == torch.float16 else 1e20
    x = torch.tensor([[INF, -INF, NAN, top, -top, big, -big, 0]], dtype=dtype, device=device)
    result = gelu_sum(x.requires_grad_(), approximate=form)
    same(result.detach(), [INF, 0, NAN, top, 0, big, 0, 0])
    result.sum().backward()
    same(x.grad[0], [1, 0, NAN, 1, 0, 1, 0, 0.5])


@pytest.mark.parametrize("dim", [0, 1])
def test_limits_survive_a_long_sum(device, dim):
    x = torch.full((30_000, 4), -INF, device=device)
    x[77] = torch.tensor([INF, 8, NAN, 0])
    same(gelu_sum(x if dim == 0 else x.T.contiguous(), dim), [INF, 8, NAN, 0])


def test_long_sums_do_not_stall(device):
    same(gelu_sum(torch.full((20_000_000, 2), 8.0, device=device)), [1.6e8, 1.6e8])
    for dtype in (torch.float16, torch.bfloat16):
        same(gelu_sum(torch.full((4096, 2), 8.0, dtype=dtype, device=device)), [32768, 32768])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(4096, 2), (3000, 2052), (1_000_003, 1)], ids=str)
def test_long_sums_do_not_drift(device, shape, dtype):
    x = torch.full(shape, 8.1, dtype=dtype, device=device)
    exact = shape[0] * reference.gelu(x[0, 0])
    assert ((gelu_sum(x) - exact).abs() <= reference.TOLERANCE[dtype] * exact).all()


def test_a_half_mean_does_not_overflow_and_is_exact(device):
    same(gelu_mean(torch.full((41 * 1001, 2), 8.0, dtype=torch.float16, device=device)), [8, 8])
    for count in range(1, 100):
        same(gelu_mean(torch.full((count, 2), 9.0, device=device)), [9, 9])


def test_same_bits_on_every_call_and_thread_count(device, set_threads):
    x = torch.randn(100_000, 50, device=device)
    first = gelu_sum(x)
    for call in range(20):
        set_threads(1 + call % 5)
        assert torch.equal(gelu_sum(x), first)
