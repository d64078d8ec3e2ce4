"""Gradients are right whatever watches each pass, and whatever happens between two nodes."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from rescale_cases import plain_grn, plain_rescale, trained_grn
from routes import DIRECT, WATCHERS, Routes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from numba_gelu_sum import (
    gelu_mean,
    gelu_rescale,
    gelu_scatter_mean,
    gelu_scatter_sum,
    gelu_segment_mean,
    group,
)

# With 5 nodes and 6 edges, a grouping's offsets have the shape of its index.
CALLS = {
    "dense": lambda x, w, b, src, dst, grn: gelu_mean(x, 0, weight=w[:5], bias=b[:5]),
    "segments": lambda x, w, b, src, dst, grn: gelu_segment_mean(
        b, dst.new_tensor([0, 2, 6]), weight=w, bias=x[0]
    ),
    "plain indices": lambda x, w, b, src, dst, grn: gelu_scatter_sum(x, dst, 5, source=src),
    "groupings": lambda x, w, b, src, dst, grn: gelu_scatter_mean(
        x, group(dst, 5), source=group(src, 5), weight=w, bias=b
    ),
    "rescale": lambda x, w, b, src, dst, grn: gelu_rescale(
        x, 0, lambda n: (n * b[0], b[1]), statistic="norm"
    ),
    "grn": lambda x, w, b, src, dst, grn: grn(x[None]),
}


@pytest.fixture(params=CALLS)
def gradients(request, device):
    floats = [torch.rand(s, device=device, requires_grad=True) for s in ((5, 4), (6, 1), (6, 4))]
    edges = torch.tensor([[0, 1, 1, 2, 4, 4], [3, 0, 4, 4, 1, 0]], device=device)
    grn = trained_grn(4).to(device)
    trained = [*floats, *grn.parameters()]

    def compute(forward, backward=DIRECT.backward):
        loss = forward(lambda: CALLS[request.param](*floats, *edges, grn)).square().sum()
        return backward(loss + 0 * sum(one.sum() for one in trained), trained, None)

    return compute


def test_a_checkpoint_gives_the_same_bits_whichever_pass_is_watched(gradients):
    wanted = gradients(DIRECT.forward)
    for watcher, watched in itertools.product([*WATCHERS][1:], range(3)):
        routes = Routes(*[watcher if k == watched else "nothing" for k in range(3)])
        got = gradients(routes.forward, routes.backward)
        assert all(map(torch.equal, got, wanted)), routes


def test_a_selective_checkpoint_that_keeps_every_result(gradients):
    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    got = gradients(lambda f: checkpoint(f, use_reentrant=False, context_fn=contexts))
    assert all(map(torch.equal, got, gradients(DIRECT.forward)))


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


def with_a_break(function):
    def broken(statistic):
        torch._dynamo.graph_break()
        return function(statistic)

    return broken


@pytest.mark.parametrize("route", ["eager", "compiled", "compiled with a break"])
@pytest.mark.parametrize("scale_of", [lambda p: p, lambda p: p.view(3, 1)], ids=["itself", "view"])
def test_an_optimiser_that_steps_during_the_backward_pass(device, scale_of, route):
    def gradient_of_x(rescale, prepare=lambda f: f):
        gamma = torch.nn.Parameter(torch.full((3, 1), 2.0, device=device))
        optimiser = torch.optim.SGD([gamma], 1)
        gamma.register_post_accumulate_grad_hook(lambda _: optimiser.step())
        own, function = x.clone().requires_grad_(), prepare(lambda m: (scale_of(gamma), m.sin()))
        rescale(own, 1, function).square().sum().backward()
        assert (gamma != 2).all()
        return own.grad

    x = torch.randn(3, 5, device=device)
    ours = gelu_rescale if route == "eager" else compiled(lambda *given: gelu_rescale(*given))
    got = gradient_of_x(ours, *[with_a_break] * ("break" in route))
    torch.testing.assert_close(got, gradient_of_x(plain_rescale), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("route", ["eager", "create_graph", "compiled", "torch.func"])
@pytest.mark.parametrize("statistic", ["mean", "norm"])
def test_an_unused_statistic_passes_nothing(device, statistic, route):
    def loss(x):
        return gelu_rescale(x, 1, lambda _: two, statistic=statistic).sum()

    two = torch.tensor(2.0, device=device)
    x = two.new_tensor([[9, math.nan], [9, math.inf], [9, 1e30]]).requires_grad_()
    if route == "torch.func":
        gradient = torch.func.grad(loss)(x)
    else:
        value = (compiled(loss) if route == "compiled" else loss)(x)
        (gradient,) = torch.autograd.grad(value, x, create_graph=route == "create_graph")
    wanted = two.new_tensor([[2, math.nan], [2, 2], [2, 2]])
    torch.testing.assert_close(gradient, wanted, equal_nan=True)


@pytest.mark.parametrize("recording", [False, True])
@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}], ids=str)
@pytest.mark.parametrize("kind", ["grn", "rescale"])
def test_a_traced_norm_trains_with_a_dead_channel(device, kind, options, recording):
    def ours(x):
        return grn(x) if kind == "grn" else gelu_rescale(x, 1, torch.cos, statistic="norm")

    grn, x = trained_grn(4).to(device), torch.randn(2, 3, 4, device=device, requires_grad=True)
    with torch.set_grad_enabled(recording):
        graph = make_fx(ours, **options)(x)
    x.detach()[0, :, 1] = 0
    plain = plain_grn(grn, x) if kind == "grn" else plain_rescale(x, 1, torch.cos, "norm")
    got, wanted = (torch.autograd.grad(y.square().sum(), x)[0] for y in (graph(x), plain))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


def test_a_dual_scale_beside_an_x_that_trains(device):
    x, scale = torch.randn(3, 5, device=device, requires_grad=True), torch.rand(3, 1, device=device)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(scale, torch.ones_like(scale))
        y = gelu_rescale(x, 1, lambda m: m * dual)
        y, tangent = torch.autograd.forward_ad.unpack_dual(y)
    torch.testing.assert_close(tangent, F.gelu(x) * F.gelu(x).mean(1, True))
    results = y, plain_rescale(x, 1, lambda m: m * scale)
    torch.testing.assert_close(*(torch.autograd.grad(one.sum(), x) for one in results))
