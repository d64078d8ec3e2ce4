"""`gelu_rescale` and `GeluGRN`: values, gradients, layouts, memory and errors, on both devices."""

import functools
import math

import numpy as np
import pytest
import torch
from cases import (
    AWKWARD,
    DTYPES,
    FAMILIES,
    PlanningBackend,
    cuda_plan,
    layouts,
    planned_as_large,
    strided_tensor,
    thorough,
    tuning,
    views_of,
)
from properties import given, settings, st
from rescale_cases import (
    assert_right,
    assert_same_step,
    plain_grn,
    plain_rescale,
    trained_grn,
)

from _numba_gelu_sum.core import program
from _numba_gelu_sum.cuda import planner
from _numba_gelu_sum.ops import rescale
from numba_gelu_sum import GeluGRN, gelu_grn, gelu_rescale

pytestmark = pytest.mark.tuned_too
statistics = pytest.mark.parametrize("statistic", ["mean", "norm"])


def test_small_exact_cases(a):
    assert gelu_rescale(a, 1, lambda s: s).tolist() == [[72, 81, 90], [132, 144, 156]]
    assert gelu_rescale(a, 0, lambda s: (a[0, 0], -s))[1].tolist() == [78.5, 85.5, 92.5]
    sides = a.new_tensor([9, 12])
    assert gelu_rescale(sides, None, lambda s: s, statistic="norm").tolist() == [135, 180]
    assert gelu_rescale(a[0, 0], 0, lambda s: (s, s), statistic="norm").item() == 72


@statistics
@pytest.mark.parametrize("dtype", [*DTYPES[::2], *map(thorough, DTYPES[1::2])], ids=str)
@pytest.mark.parametrize(("shape", "dim"), [((3, 9, 7, 40), (1, 2)), ((3, 5, 14, 14), (2, 3))])
def test_each_dtype_with_channels_last_and_first(device, shape, dim, dtype, statistic):
    x = 2 * torch.randn(shape, dtype=dtype, device=device)
    assert_right(x, dim, statistic, shifted=statistic == "norm")


@statistics
def test_the_tanh_form(device, statistic):
    assert_right(2 * torch.randn(4, 33, 16, device=device), 1, statistic, approximate="tanh")


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*FAMILIES, *AWKWARD], ids=str)
@planned_as_large()
def test_each_family_of_the_gpu(case):
    assert_right(case.tensor(torch.bfloat16, "cuda"), case.dim, "norm")


@pytest.mark.parametrize(
    ("shape", "dim"), [((2, 40_000, 24), 1), ((2, 3, 300_001), 2), ((70, 300, 7, 7), (2, 3))]
)
def test_sums_that_are_shared_out(device, shape, dim):
    assert_right(torch.randn(shape, device=device), dim, "norm")


def test_any_layout(device):
    @settings(max_examples=40 if device == "cpu" else 8)
    @given(layouts(), st.sampled_from(["mean", "norm"]), st.booleans())
    def check(drawn, statistic, alike):
        *where, dim = drawn
        x = strided_tensor(*where, torch.float32, device)
        outer = None if alike else torch.randn(x.shape, device=device)
        assert_right(x, dim, statistic, outer=outer)

    check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_scale_and_a_shift_that_broadcast_and_have_other_dtypes(device, dtype):
    scale, shift = (
        torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in (16, ())
    )

    def function(s):
        return scale, shift

    ours = functools.partial(gelu_rescale, dim=1, function=function)
    x, tolerance = torch.randn(3, 9, 16, device=device), {"rtol": 1e-2, "atol": 1e-4}
    assert_same_step(
        ours, lambda x: plain_rescale(x, 1, function).float(), x, [scale, shift], **tolerance
    )


def test_the_gradient_of_one_scale_for_all_keeps_its_bits_at_any_thread_count(set_threads):
    x, scale, found = torch.randn(2, 100_000), torch.ones((), requires_grad=True), set()
    for threads in (1, 3, 4):
        set_threads(threads)
        found.add(torch.autograd.grad(gelu_rescale(x, 0, lambda s: scale), scale, x)[0].item())
    assert len(found) == 1


@statistics
def test_a_module_is_called_once_and_trained(device, statistic):
    gate = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Sigmoid()).to(device)
    x, calls = torch.randn(3, 20, 8, device=device), []
    options = {"dim": 1, "function": gate, "statistic": statistic}
    ours, plain = (functools.partial(one, **options) for one in (gelu_rescale, plain_rescale))
    gate.register_forward_hook(lambda *arguments: calls.append(1))
    assert_same_step(ours, plain, x, [*gate.parameters()])
    assert len(calls) == 2
    for_gate = [torch.autograd.grad(f(x).sum(), [*gate.parameters()]) for f in (ours, plain)]
    torch.testing.assert_close(*for_gate)


@statistics
@pytest.mark.parametrize("used", ["result", "statistic"])
def test_a_loss_that_uses_only_one_of_the_two(device, statistic, used):
    def loss_by(rescale):
        def loss(x):
            seen = []
            y = rescale(x, 1, lambda s: seen.append(s) or x.new_tensor(3), statistic=statistic)
            return y if used == "result" else seen[0]

        return loss

    x = torch.randn(3, 20, 8, device=device)
    assert_same_step(loss_by(gelu_rescale), loss_by(plain_rescale), x, [])


def test_limits_and_dead_channels(device):
    layer, x = trained_grn(8).to(device), torch.randn(2, 16, 8, device=device)
    x[0, :, 1], x[0, :, 2], x[0, 3, 4], x[1] = 0, -math.inf, -math.inf, 0
    finite = functools.partial(plain_grn, layer)
    assert_same_step(layer, lambda x: finite(x.clamp(min=-50)), x, [*layer.parameters()])

    x = torch.tensor([math.inf, -math.inf, math.nan, 9], device=device)
    y = gelu_rescale(x, 0, lambda s: (x.new_tensor(2), x.new_tensor(1)))
    torch.testing.assert_close(y, x.new_tensor([math.inf, 1, math.nan, 19]), equal_nan=True)


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("shape", [(5, 8), (2, 8, 8), (2, 8, 5, 8), (2, 8, 3, 2, 8), (0, 8, 8)])
def test_the_layer(device, shape, channels_last):
    layer = trained_grn(8, eps=0.1, channels_last=channels_last).to(device)
    x, plain = torch.randn(shape, device=device), functools.partial(plain_grn, layer)
    assert_same_step(layer, plain, x, [*layer.parameters()], rtol=1e-4, atol=1e-4)


def test_a_new_layer():
    layer = GeluGRN(np.int64(6), approximate="tanh")
    assert {name: one.tolist() for name, one in layer.state_dict().items()} == {
        "weight": [0] * 6,
        "bias": [0] * 6,
    }
    assert repr(layer) == "GeluGRN(6, eps=1e-06, channels_last=True, approximate='tanh')"
    with pytest.raises(ValueError, match=r"6 channels on axis -1, got \(2, 6, 1\)"):
        layer(torch.randn(2, 6, 1))


def test_a_layers_options():
    layer = GeluGRN(3, bias=False, device="meta", dtype=torch.float64)
    assert layer.bias is None and repr(layer).endswith("bias=False)")
    assert (layer.weight.device.type, layer.weight.dtype) == ("meta", torch.float64)
    (layer := trained_grn(3)).reset_parameters()
    assert not (layer.weight.any() or layer.bias.any())


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("shape", [(8,), (1, 8, 1, 1), (1, 1, 1, 8), (1, 1, 8, 1, 1)], ids=str)
@pytest.mark.parametrize("has_bias", [True, False])
def test_the_function(device, shape, channels_last, has_bias):
    layer = trained_grn(8, eps=0.1, channels_last=channels_last).to(device).double()
    layer.bias.detach().mul_(has_bias)
    x = torch.randn(2, 8, 8, 8, device=device).double()

    def function(x, weight=layer.weight, bias=layer.bias):
        bias = bias.view(shape) if has_bias else None
        return gelu_grn(x, weight.view(shape), bias, eps=0.1, channels_last=channels_last)

    plain = functools.partial(plain_grn, layer)
    assert_same_step(function, plain, x, [*layer.parameters()][: 1 + has_bias])
    with torch.no_grad():
        torch.testing.assert_close(function(x), plain(x))
    if len(shape) == 1:
        assert torch.autograd.gradgradcheck(
            function, (x.requires_grad_(), layer.weight), fast_mode=True
        )
        torch.testing.assert_close(torch.vmap(function)(x[None])[0], plain(x))


@pytest.mark.parametrize(
    ("error", "spoilt"),
    [
        (TypeError, {"weight": None}),
        (TypeError, {"bias": torch.ones(4).long()}),
        (TypeError, {"eps": None}),
        (TypeError, {"channels_last": "no"}),
        (TypeError, {"x": np.ones((2, 3, 4))}),
        (ValueError, {"weight": torch.ones(2, 2)}),
        (ValueError, {"bias": torch.ones(1)}),
        (ValueError, {"bias": torch.ones(4, device="meta")}),
        (ValueError, {"channels_last": False}),
        (ValueError, {"approximate": "tahn"}),
    ],
)
def test_the_function_refuses_bad_arguments(error, spoilt):
    with pytest.raises(error):
        gelu_grn(**{"x": torch.ones(2, 3, 4), "weight": torch.ones(4)} | spoilt)


@pytest.mark.parametrize(("batch", "channels"), [(1, 5000), (301, 1001), (20_000, 3)])
@pytest.mark.parametrize("channels_last", [True, False])
def test_the_layers_gradients_with_many_norms(device, batch, channels, channels_last):
    layer = trained_grn(channels, channels_last=channels_last).to(device)
    x = 1 + torch.rand(batch, channels, 4, device=device)
    x, plain = x.mT if channels_last else x, functools.partial(plain_grn, layer)
    assert_same_step(
        layer, plain, x, [*layer.parameters()], rtol=1e-4, atol=1e-5 * batch**0.5 + 1e-5
    )


def test_only_x_and_small_tensors_are_saved(device):
    layer, saved = trained_grn(8).to(device), []
    x = torch.randn(2, 100, 8, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x)
    assert {one.data_ptr() for one in saved if one.numel() > 16} == {x.data_ptr()}


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [True, False])
def test_nothing_of_the_size_of_x_is_allocated_but_the_result_and_the_gradient(channels_last):
    layer = trained_grn(64, channels_last=channels_last).cuda()
    x, outer = (torch.randn(32, 64, 64, 64, device="cuda") for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    allowed = torch.cuda.memory_allocated() + 2 * x.nbytes + (8 << 20)
    layer(x.requires_grad_()).backward(outer)
    assert torch.cuda.max_memory_allocated() <= allowed


@pytest.mark.parametrize(
    ("shape", "dim"), [((64, 784, 1024), 1), ((64, 1024, 784), 2), ((999, 1024, 49), 2)]
)
def test_a_gpu_reads_x_once_for_both_sums(shape, dim):
    x, backend = torch.empty(shape, dtype=torch.bfloat16), PlanningBackend(cuda_plan)
    views = views_of(x=x, outer=x, out=torch.empty(2, *x.to("meta").sum(dim, True).shape))
    fuses = functools.partial(planner.fuses, tuning=tuning())
    program.build(
        backend,
        rescale.pass_jobs(views, rescale.PassOptions("shift slope", (dim,), "none"), fuses),
        views,
    )
    assert [one.operands[0].array for one in backend.launches].count("x") == 1
    assert all(one.operands[0].array != "outer" for one in backend.launches)


def test_a_shifts_gradient_sums_an_image_as_one_axis():
    """Over two axes, a small input would compile one more kernel on a GPU."""
    x = torch.empty(2, 5, 7, 8)
    views = views_of(x=x, grad_rescaled=x, out=torch.empty(2, 2, 1, 1, 8))
    options = rescale.PassOptions(rescale.SHIFT_GRAD, (1, 2), "none")
    jobs = rescale.pass_jobs(views, options, lambda job: False)
    assert [[axis.size for axis in job.reduced] for job in jobs] == [[35], [35]]


@pytest.mark.parametrize(
    ("returned", "error", "message"),
    [
        (lambda s: 2.0, TypeError, r"scale .* \(2, 1\), got <class 'float'>"),
        (lambda s: (s, s, s), TypeError, r"scale .* got <class 'tuple'>"),
        (lambda s: s.long(), TypeError, r"scale .* \(2, 1\), got \(2, 1\) torch.int64"),
        (lambda s: s.expand(2, 3), ValueError, r"scale .* \(2, 1\), got \(2, 3\)"),
        (lambda s: (s, s[None]), ValueError, r"shift .* \(2, 1\), got \(1, 2, 1\)"),
        (lambda s: s.to("meta"), ValueError, r"scale .* got \(2, 1\) torch.float32 on meta"),
    ],
)
@pytest.mark.parametrize("trained", [False, True])
def test_what_the_function_returns_is_checked(a, returned, error, message, trained):
    with pytest.raises(error, match=message):
        gelu_rescale(a.requires_grad_(trained), 1, returned)


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"x": np.ones((2, 3))}, TypeError, "x must be a tensor"),
        ({"x": torch.ones(2, 3).int()}, TypeError, "x must be float"),
        ({"x": torch.ones(2, 3).to_sparse()}, TypeError, "x must be a dense"),
        ({"dim": 2}, IndexError, "dim must be in"),
        ({"function": None}, TypeError, "function must be callable"),
        ({"statistic": "sum"}, ValueError, "statistic must be"),
        ({"approximate": "erf"}, ValueError, "approximate must be"),
    ],
)
def test_bad_arguments(changed, error, message):
    with pytest.raises(error, match=message):
        gelu_rescale(**{"x": torch.ones(2, 3), "dim": 1, "function": torch.sigmoid} | changed)


@pytest.mark.parametrize("size", [None, False, True], ids=["small", "medium", "large"])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((2, 37, 16), 1), ((3, 40), 1), ((3, 259), 1), ((9, 49), 1), thorough((1, 9001, 8), 1)],
    ids=str,
)
def test_the_gpus_kernels_emulated(emulator, shape, dim, size):
    with emulator.in_place_of_the_cpu(), planned_as_large(size):
        assert_right(
            torch.randn(shape).bfloat16(), dim, "norm" if shape[-1] % 2 or size else "mean"
        )


@pytest.mark.parametrize(("shape", "last"), [((2, 5, 8), True), ((2, 7, 3), False)], ids=str)
@pytest.mark.parametrize("large", [None, True])
def test_the_gpus_grn_emulated(emulator, shape, last, large):
    layer, x = trained_grn(shape[-1 if last else 1], channels_last=last), torch.randn(shape)
    with emulator.in_place_of_the_cpu(), planned_as_large(large):
        assert_same_step(layer, functools.partial(plain_grn, layer), x, [*layer.parameters()])
        with torch.no_grad():
            torch.testing.assert_close(layer(x), plain_grn(layer, x))
