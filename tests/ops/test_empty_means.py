"""The mean of no weight, and what passes a zero weight, by every route."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

from numba_gelu_sum import GeluMean, decompositions, gelu_mean, gelu_sum

pytestmark = pytest.mark.tuned_too
NAN, INF = math.nan, math.inf


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def by_route(route, function, inputs, grad_output):
    """The result, and the gradient of each input."""
    if route == "torch.func":
        result, pull_back = torch.func.vjp(function, *inputs)
        return result, *pull_back(grad_output)
    if route == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    if route == "lowered":
        program = torch.export.export(Wrapped(function), inputs)
        function = program.run_decompositions(decompositions()).module()
    if route == "vmap":
        batched = torch.vmap(function)
        function = lambda *given: batched(*(one[None] for one in given))[0]  # noqa: E731
    inputs = [one.clone().requires_grad_() for one in inputs]
    result = function(*inputs)
    return result, *torch.autograd.grad(
        result, inputs, grad_output, create_graph=route == "recorded"
    )


def assert_same(got, wanted):
    for one, values in zip(got, wanted, strict=True):
        torch.testing.assert_close(one, one.new_tensor(values), rtol=0, atol=1e-5, equal_nan=True)


routes = pytest.mark.parametrize(
    "route", ["fused", "recorded", "torch.func", "compiled", "vmap", "lowered"]
)


@routes
@pytest.mark.parametrize(("empty", "into_empty_row"), [(NAN, 0), (-2.5, 3), (INF, NAN)])
def test_an_empty_row_gives_empty_and_passes_no_gradient(device, route, empty, into_empty_row):
    mask = torch.tensor([[True], [False]], device=device)
    x, weight, bias = (
        torch.tensor(values, device=device)
        for values in ([[8.0, 10], [9, NAN]], [1.0, 3], [0.0, 0])
    )

    def mean(x, weight, bias):
        return gelu_mean(x, 1, weight=torch.where(mask, weight, 0), bias=bias, empty=empty)

    got = by_route(route, mean, (x, weight, bias), x.new_tensor([1, into_empty_row]))
    assert_same(got, ([9.5, empty], [[0.25, 0.75], [0, 0]], [-0.375, 0.125], [0.25, 0.75]))


def test_an_empty_row_does_not_poison_a_learned_weight(device):
    x = torch.tensor([[8.0, 10], [9, 11]], device=device)
    weight = x.new_tensor([1, 3]).requires_grad_()
    gelu_mean(x, 1, weight=weight * x.new_tensor([[1], [0]]))[0].backward()
    assert weight.grad.tolist() == [-0.375, 0.125]


@routes
@pytest.mark.parametrize("padding", [NAN, INF, -INF])
@pytest.mark.parametrize(("function", "wanted"), [(gelu_sum, [8, 0, 9]), (gelu_mean, [0, -8, 1])])
def test_padding_under_a_zero_weight_counts_as_0_in_its_gradient(
    device, route, padding, function, wanted
):
    x, weight = (torch.tensor(v, device=device) for v in ([8, padding, 9], [1.0, 0, 0]))
    got = by_route(route, lambda x, weight: function(x, weight=weight), (x, weight), x.new_ones(()))
    assert_same(got, (8, [1, 0, 0], wanted))


@routes
def test_weights_that_cancel_are_not_empty(device, route):
    x, weight = (torch.tensor(v, device=device) for v in ([8.0, 9], [1.0, -1]))
    mean = lambda x, weight: gelu_mean(x, weight=weight, empty=0)  # noqa: E731
    result, *gradients = by_route(route, mean, (x, weight), x.new_ones(()))
    assert result == -INF and not any(gradient.isfinite().any() for gradient in gradients)


@pytest.mark.parametrize("shape", [(3, 5, 40), (3, 5, 3), (3, 40_000, 8)], ids=str)
def test_every_plan_and_kind_of_array(device, shape):
    x = torch.full(shape, 8.0, device=device)
    mask = x.new_tensor([1, 0, 1]).bool()[:, None, None]
    wanted = [[value] * shape[2] for value in (8, -1, 8)]
    for given in (x, x[:, :1].expand(shape)):
        for weight in (mask, mask.expand(shape).contiguous()):
            assert gelu_mean(given, 1, weight=weight, empty=-1).tolist() == wanted
    out = np.zeros((3, shape[2]), "f4")
    gelu_mean(x.cpu().numpy(), 1, weight=mask.cpu().numpy(), empty=np.float32(-1), out=out)
    assert out.tolist() == wanted


def test_an_axis_of_no_length(device):
    x = torch.empty(0, 3, device=device)
    for function in (gelu_mean, torch.func.functionalize(gelu_mean)):
        assert function(x, empty=2).tolist() == [2] * 3 and function(x).isnan().all()
    assert gelu_mean(x, weight=x, bias=x, empty=2).tolist() == [2] * 3


def test_a_value_beyond_the_dtype_is_inf(a):
    assert gelu_mean(a, weight=a < 0, empty=-1e300).tolist() == [-INF] * 3


def test_a_repeated_or_compiled_call_takes_a_changing_value(a):
    torch.compiler.reset()
    compiled, mask = torch.compile(gelu_mean, backend="aot_eager", fullgraph=True), a < 0
    for empty in (0, 0.5, 2.5, NAN, 0.5, INF):
        for function in (gelu_mean, compiled):
            assert_same([function(a, weight=mask, empty=empty)], [[empty] * 3])


def test_the_module(a):
    module = GeluMean(1, empty=0)
    assert repr(module) == "GeluMean(dim=1, keepdim=False, approximate='none', empty=0.0)"
    clones = copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    for clone in (*clones, torch.fx.symbolic_trace(module)):
        assert clone(a, a > 10, None).tolist() == [0, 12]


@pytest.mark.parametrize("empty", [None, "0", [0], torch.tensor(0)], ids=repr)
def test_what_is_no_number_is_refused(empty):
    for call in (lambda: gelu_mean(torch.ones(2), empty=empty), lambda: GeluMean(empty=empty)):
        with pytest.raises(TypeError, match=r"^empty"):
            call()
