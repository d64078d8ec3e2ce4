"""The operators of segments: their derivatives, CUDA graphs and jagged tensors."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases import OPS
from segment_cases import assert_right, assert_right_gradient, offsets_of

from _numba_gelu_sum.frontend import plan_cache
from numba_gelu_sum import GeluMean, gelu_mean, gelu_segment_mean, gelu_segment_sum, gelu_sum

pytestmark = pytest.mark.usefixtures("fresh_compiler")
LENGTHS = [3, 0, 7, 1]


@pytest.fixture
def x(device):
    return torch.randn(11, 4, dtype=torch.float64, device=device, requires_grad=True)


@pytest.fixture
def offsets(device):
    return offsets_of(LENGTHS, device)


def plain_mean(x):
    return torch.stack([F.gelu(r).sum(0) / max(len(r), 1) for r in x.split(LENGTHS)])


@pytest.mark.parametrize("mean", [False, True])
def test_the_operators_follow_pytorchs_rules(x, offsets, mean):
    forward = x, offsets, mean, "none", True, 0.0, x.dtype
    torch.library.opcheck(OPS.gelu_segment_reduce.default, forward)
    backward = x.new_ones(4, 4), x.detach(), offsets, mean, "none"
    torch.library.opcheck(OPS.gelu_segment_reduce_backward.default, backward)


def test_a_compiled_function_takes_a_changing_empty(x, offsets):
    compiled = torch.compile(gelu_segment_mean, backend="aot_eager", fullgraph=True)
    for empty in (0.5, 2.5, math.nan):
        assert_right(compiled(x, offsets, empty=empty), x, offsets, mean=True, empty=empty)


def test_meta_tensors_and_a_default_device(x, offsets):
    assert gelu_segment_sum(x.to("meta"), offsets.to("meta")).shape == (4, 4)
    with torch.device("meta"):
        result = gelu_segment_sum(x, offsets)
    assert_right(result, x, offsets)


def test_autocast_gives_the_dtype_of_a_dense_call(x, offsets):
    x = x.bfloat16()
    for enabled in (False, True, False):
        with torch.autocast(x.device.type, torch.bfloat16, enabled):
            assert gelu_segment_sum(x, offsets).dtype == gelu_sum(x).dtype
            assert gelu_segment_mean(x, offsets).dtype == gelu_mean(x).dtype


def test_higher_and_forward_derivatives(x, offsets):
    def mean(x):
        return gelu_segment_mean(x, offsets, empty=0)

    assert torch.autograd.gradcheck(mean, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(mean, x, check_fwd_over_rev=True)
    for transform in (torch.func.jacrev, torch.func.jacfwd, torch.func.hessian):
        torch.testing.assert_close(transform(mean)(x), transform(plain_mean)(x))


def test_a_transform_checks_offsets_and_ignores_rows_left_out(x, offsets):
    x, offsets = x.detach(), offsets.clamp(1, 10)
    x[0] = x[-1] = math.nan
    gradient = torch.func.grad(
        lambda x, *given, **check: gelu_segment_sum(x, *given, **check).sum()
    )
    assert_right_gradient(gradient(x, offsets, check=False), x, offsets, x.new_ones(4, 4))
    with pytest.raises(ValueError, match=r"offsets\[2\]"):
        gradient(x, offsets.flip(0))
    with pytest.raises(ValueError, match="start at 0"):
        gradient(x, offsets)


def test_the_unfused_sum_does_not_drift(device):
    x, offsets = torch.full((400_000,), 1.1, dtype=torch.float64), offsets_of([5, 399_995, 0])
    x, offsets = x.to(device), offsets.to(device)
    result, _ = torch.func.jvp(lambda x: gelu_segment_sum(x, offsets), (x,), (x,))
    assert_right(result, x, offsets)


def test_the_expression_for_other_devices(x, offsets, monkeypatch):
    for module in ("frontend.tensors", "frontend.dispatch", "ops.segments"):
        monkeypatch.setattr(f"_numba_gelu_sum.{module}.has_kernels", lambda x: False)
    plan_cache.clear()
    torch.testing.assert_close(gelu_segment_mean(x, offsets, empty=0), plain_mean(x))
    with pytest.raises(ValueError, match=r"offsets\[1\]"):
        gelu_segment_sum(x, offsets.flip(0))
    assert not plan_cache.classes


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("swapped", [False, True])
def test_a_jagged_tensor_gives_a_dense_one_with_a_gradient(device, swapped, compiled):
    values, offsets = torch.randn(11, 2, 4, device=device), offsets_of(LENGTHS, device)
    jagged = torch.nested.nested_tensor_from_jagged(values.requires_grad_(), offsets)
    pool = GeluMean(-2 if swapped else 1, keepdim=True)
    pool = torch.compile(pool, backend="aot_eager", fullgraph=True) if compiled else pool
    result = pool(jagged.transpose(1, 2) if swapped else jagged).squeeze(1 + swapped)
    assert_right(result, values, offsets, mean=True)
    grad_output = torch.randn_like(result)
    (gradient,) = torch.autograd.grad(result, values, grad_output)
    assert_right_gradient(gradient, values, offsets, grad_output, mean=True)


def test_any_other_use_of_a_jagged_tensor_is_refused(x, offsets):
    jagged = torch.nested.nested_tensor_from_jagged(x, offsets)
    gaps = torch.nested.nested_tensor_from_jagged(x, offsets, offsets.diff() // 2)
    for call in (
        *(lambda dim=dim: gelu_sum(jagged, dim) for dim in (0, 2, (1, 2), None)),
        lambda: gelu_sum(gaps, 1),
        lambda: gelu_sum(jagged, 1, weight=x[0]),
        lambda: gelu_sum(jagged, 1, out=x[:4].detach()),
        lambda: gelu_segment_sum(jagged, offsets),
    ):
        with pytest.raises(TypeError):
            call()


@pytest.mark.gpu
def test_a_graph_replays_with_new_offsets_and_refuses_the_check():
    x, offsets = torch.randn(9000, 16, device="cuda"), offsets_of([10, 8000, 0], "cuda")
    jagged = torch.nested.nested_tensor_from_jagged(x, offsets)

    def step():
        leaf = x.detach().requires_grad_()
        result = gelu_segment_sum(leaf, offsets, check=False)
        return result, torch.autograd.grad(result, leaf, result)[0], gelu_sum(jagged, 1)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result, gradient, of_jagged = step()
        with pytest.raises(RuntimeError, match="check=False"):
            gelu_segment_sum(x, offsets)
    offsets.copy_(offsets_of([0, 300, 8700]))
    graph.replay()
    assert_right(result, x, offsets)
    assert_right_gradient(gradient, x, offsets, result)
    assert torch.equal(of_jagged, result)


@pytest.mark.gpu
def test_reduce_overhead():
    def pool(x, offsets):
        return gelu_segment_sum(2 * x, offsets, check=False)

    compiled = torch.compile(pool, mode="reduce-overhead", fullgraph=True)
    for first in range(4):
        x, offsets = torch.randn(9000, 16, device="cuda"), offsets_of([first, 8000], "cuda")
        assert_right(compiled(x, offsets), 2 * x, offsets)


def test_the_advice_for_a_narrowed_tensor_trains(device):
    padded = torch.randn(3, 5, 4, device=device, requires_grad=True)
    lengths = torch.tensor([2, 5, 1], device=device)
    with pytest.raises(TypeError, match="mask"):
        gelu_sum(torch.nested.narrow(padded, 1, 0, lengths, layout=torch.jagged), 1)
    mask = (torch.arange(5, device=device) < lengths[:, None])[..., None]
    losses = gelu_sum(padded, 1, weight=mask).sum(), (F.gelu(padded) * mask).sum()
    torch.testing.assert_close(*(torch.autograd.grad(loss, padded) for loss in losses))


@pytest.mark.parametrize("in_dims", [(None, 0), (0, 0), (0, None)], ids=str)
def test_vmap_over_an_empty_batch(x, offsets, in_dims):
    given = [t if d is None else t[None][:0] for t, d in zip((x, offsets), in_dims, strict=True)]
    result = torch.vmap(gelu_segment_mean, in_dims)(*given)
    assert result.shape == (0, 4, 4)
    assert not torch.autograd.grad(result.sum(), x)[0].any()
