"""Gradients of every order, in both modes."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from cases import assert_right, assert_right_gradient
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from benchmarks import reference
from numba_gelu_sum import GeluMean, gelu_mean, gelu_sum

forms = pytest.mark.parametrize("form", ["none", "tanh"])


@forms
@pytest.mark.parametrize(
    ("function", "dim", "keepdim"), [(gelu_sum, 0, False), (gelu_mean, (0, 2), True)]
)
def test_gradcheck_and_gradgradcheck(device, function, dim, keepdim, form):
    x = torch.randn(3, 2, 4, dtype=torch.float64, device=device, requires_grad=True)

    def call(x):
        return function(x, dim, keepdim, approximate=form)

    assert torch.autograd.gradcheck(call, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, x, check_fwd_over_rev=True)


def test_incoming_gradient_with_any_strides(device):
    x = torch.zeros(2, 3, device=device, requires_grad=True)
    gelu_sum(x).sum().backward()
    assert x.grad.tolist() == [[0.5] * 3] * 2
    grad_output = torch.arange(6.0, device=device)[::2]
    assert torch.autograd.grad(gelu_sum(x), x, grad_output)[0].tolist() == [[0, 1, 2]] * 2


def test_second_derivative_at_zero(device):
    x = torch.zeros(1, 1, dtype=torch.float64, device=device, requires_grad=True)
    (first,) = torch.autograd.grad((gelu_sum(x) + x**2).sum(), x, create_graph=True)
    assert torch.autograd.grad(first.sum(), x)[0].item() == pytest.approx(2.7978845608, abs=1e-10)


def test_only_x_is_saved(a):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        gelu_sum(a.requires_grad_())
    assert [tensor.data_ptr() for tensor in saved] == [a.data_ptr()]


def test_changing_x_before_backward_raises(a):
    x = a.requires_grad_() * 1
    result = gelu_sum(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_writing_out_counts_as_a_change(a):
    out = torch.ones_like(a[0])
    product = a[0].clone().requires_grad_() * out
    gelu_sum(a, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_no_grad_and_inference_mode(a):
    weight = nn.Parameter(a)
    assert gelu_sum(weight).requires_grad
    with torch.no_grad():
        assert not gelu_sum(weight).requires_grad
    with torch.inference_mode():
        result = gelu_sum(weight * 1)
    assert result.is_inference() and result.tolist() == [19, 21, 23]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    x = torch.randn(5, 7, device=device, requires_grad=True)
    checkpoint(gelu_sum, x, use_reentrant=reentrant).sum().backward()
    assert_right_gradient(x.grad, x, torch.ones(7, device=device))


def test_dual_tensors(device):
    x = torch.zeros(2, 3, device=device)
    gelu_sum(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        assert forward_ad.unpack_dual(gelu_sum(dual)).tangent.tolist() == [1, 1, 1]


@forms
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_the_composed_route_keeps_the_accuracy_and_the_limits(device, dtype, form):
    special = [math.inf, -math.inf, math.nan, torch.finfo(dtype).max, 256, -256, 0]
    x = torch.cat(
        [torch.linspace(-14, 14, 5001).double(), torch.tensor(special, dtype=torch.float64)]
    )
    x = x.to(device, dtype)[None].requires_grad_()
    ones = torch.ones_like(x)
    result, tangent = torch.func.jvp(lambda x: gelu_sum(x, approximate=form), (x,), (ones,))
    assert_right(result, x, approximate=form)
    (pulled,) = torch.func.vjp(lambda x: gelu_sum(x, approximate=form), x)[1](ones[0])
    (recorded,) = torch.autograd.grad(gelu_sum(x, approximate=form), x, ones[0], create_graph=True)
    for gradient in (tangent[None], pulled, recorded):
        assert_right_gradient(gradient, x, ones[0], approximate=form)


def test_the_composed_route_does_not_drift(device):
    x = torch.full((100_003, 2), 8.1, dtype=torch.float64, device=device)
    result, _ = torch.func.vjp(gelu_mean, x)
    torch.testing.assert_close(result, reference.gelu(x[0]), rtol=1e-14, atol=0)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(lambda x: f(x).square().sum()),
        lambda f: torch.func.vmap(f, in_dims=1),
        lambda f: torch.func.vmap(torch.func.vmap(f), in_dims=2),
        lambda f: torch.func.vmap(torch.func.vmap(torch.func.vmap(f))),
        lambda f: torch.func.vmap(torch.func.grad(lambda x: f(x).sum())),
        lambda f: torch.func.grad(lambda x: torch.func.vmap(f)(x).square().sum()),
        lambda f: torch.func.hessian(lambda x: f(x).square().sum()),
        torch.func.jacrev,
        torch.func.jacfwd,
        torch.func.functionalize,
    ],
)
@pytest.mark.parametrize("keepdim", [False, True])
def test_function_transforms(device, transform, keepdim):
    x = torch.randn(3, 4, 2, dtype=torch.float64, device=device)
    torch.testing.assert_close(
        transform(lambda x: gelu_mean(x, -1, keepdim))(x),
        transform(lambda x: F.gelu(x).mean(-1, keepdim))(x),
    )


def test_vmap_and_ordinary_backward_compose(device):
    x = torch.randn(3, 4, 5, dtype=torch.float64, device=device, requires_grad=True)
    basis = torch.eye(20, dtype=x.dtype, device=device).view(20, 4, 5)

    def gradients(f):
        result = f(x)
        rows = torch.func.vmap(lambda v: torch.autograd.grad(result, x, v, retain_graph=True)[0])
        closed_over = torch.func.vmap(lambda v: v * f(x))(basis)
        losses = torch.func.vmap(f)(x).square().sum(), closed_over.square().sum()
        return rows(basis), *(torch.autograd.grad(loss, x)[0] for loss in losses)

    torch.testing.assert_close(gradients(gelu_sum), gradients(lambda x: F.gelu(x).sum(0)))


def test_a_classifier_trains_as_the_unfused_one_does(device):
    def head(*pool):
        torch.manual_seed(1)
        return nn.Sequential(nn.Conv2d(3, 16, 3), *pool, nn.Linear(16, 4)).to(device, torch.float64)

    def losses(model):
        optimiser, history = torch.optim.Adam(model.parameters(), 0.03), []
        for _ in range(30):
            optimiser.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimiser.step()
            history.append(loss.item())
        return history

    labels = torch.arange(32, device=device) % 4
    images = torch.randn(32, 3, 9, 9, dtype=torch.float64, device=device) + labels.view(-1, 1, 1, 1)
    fused = losses(copy.deepcopy(head(GeluMean((2, 3)))))
    assert fused == pytest.approx(losses(head(nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())))
    assert fused[-1] < fused[0] / 2
