"""The operators that take a `weight` and a `bias`, and their higher derivatives."""

import pytest
import torch
import torch.nn.functional as F
from cases import OPS, assert_right, thorough
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from _numba_gelu_sum.frontend import dispatch
from numba_gelu_sum import gelu_mean, gelu_sum

pytestmark = pytest.mark.usefixtures("fresh_compiler")
functions = pytest.mark.parametrize("function", [gelu_sum, gelu_mean])


def inputs(device, b=3, t=4, dtype=torch.float64):
    """x, a weight with some zeros, and a bias."""
    x, weight, bias = (
        torch.randn(s, dtype=dtype, device=device) for s in ((b, t, 2), (b, t, 1), 2)
    )
    weight = weight.abs() + 1
    weight[1:, 0] = 0
    return x, weight, bias


def plain_mean(x, weight, bias):
    return (weight * F.gelu(x + bias)).sum(-2) / weight.sum(-2)


def our_mean(x, weight, bias):
    return gelu_mean(x, -2, weight=weight, bias=bias)


@functions
def test_gradcheck_and_gradgradcheck(device, function):
    def call(x, weight, bias):
        return function(x, 1, weight=weight, bias=bias)

    given = [tensor.requires_grad_() for tensor in inputs(device)]
    assert torch.autograd.gradcheck(call, given, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, given, check_fwd_over_rev=True)


@pytest.mark.parametrize("argument", [0, 1, 2])
def test_a_tangent_of_any_one_input(device, argument):
    def tangent(f):
        given = list(inputs(device))
        with forward_ad.dual_level():
            given[argument] = forward_ad.make_dual(given[argument], given[argument].cos())
            return forward_ad.unpack_dual(f(*given)).tangent

    our_mean(*inputs(device))
    results = [tangent(f) for f in (our_mean, plain_mean) if torch.manual_seed(1)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(lambda *a: f(*a).square().sum(), (0, 1, 2)),
        lambda f: torch.func.hessian(lambda *a: f(*a).square().sum(), (0, 1, 2)),
        lambda f: torch.func.jacfwd(f, 1),
        lambda f: torch.func.jacrev(f, 2),
        lambda f: torch.func.vmap(f, (0, 0, None)),
        lambda f: torch.func.vmap(f, (None, 0, None)),
        lambda f: torch.func.vmap(f, (None, None, 0)),
        lambda f: torch.func.vmap(torch.func.grad(lambda *a: f(*a).sum(), (1, 2)), (0, 0, None)),
        lambda f: torch.func.grad(lambda *a: torch.func.vmap(f, (0, 0, None))(*a).sum(), 2),
        torch.func.functionalize,
    ],
)
def test_function_transforms(device, transform):
    given = inputs(device)
    torch.testing.assert_close(transform(our_mean)(*given), transform(plain_mean)(*given))


def test_vmap_and_ordinary_backward_compose(device):
    given = [tensor.requires_grad_() for tensor in inputs(device)]
    basis = torch.eye(6, dtype=torch.float64, device=device).view(6, 3, 2)

    def gradients(f):
        result = f(*given)
        rows = torch.func.vmap(lambda v: torch.autograd.grad(result, given, v, retain_graph=True))
        loss = torch.func.vmap(f, (0, 0, None))(*given).square().sum()
        return rows(basis), torch.autograd.grad(loss, given)

    torch.testing.assert_close(gradients(our_mean), gradients(plain_mean))


@pytest.mark.parametrize("absent", [None, thorough(1), thorough(2)])
def test_opcheck(device, absent):
    given = [None if i == absent else t.requires_grad_() for i, t in enumerate(inputs(device))]
    (x, *others), options = given, (None, [1], False, "none")
    of, grad_output = "bias" if absent == 1 else "weight", torch.randn_like(x[:, 0])
    detached = [tensor if tensor is None else tensor.detach() for tensor in given]
    backward = grad_output, detached[0], *options, *detached[1:], of
    reports = [
        torch.library.opcheck(OPS.gelu_reduce_weighted.default, (x, *options, x.dtype, *others)),
        torch.library.opcheck(OPS.gelu_reduce_weighted_backward.default, backward),
        torch.library.opcheck(OPS.gelu_reduce_weighted_backward_pair.default, backward),
    ]
    assert {outcome for report in reports for outcome in report.values()} == {"SUCCESS"}


def test_the_operators_check_their_operands(a):
    options = 1, [0], False, "none"
    with pytest.raises(ValueError, match="broadcast"):
        OPS.gelu_reduce_weighted.default(a, *options, a.dtype, a[:, :2], None)
    for of in ("bias", "weight", "grad_output"):
        with pytest.raises(ValueError, match=r"^of"):
            OPS.gelu_reduce_weighted_backward.default(a[0], a, *options, a > 9, None, of)


def test_fx_records_a_call_whose_only_input_is_the_weight(a):
    traced = torch.fx.symbolic_trace(lambda weight: gelu_sum(a, weight=weight))
    assert traced(a.new_tensor([[0], [2]])).tolist() == [22, 24, 26]


def test_only_the_gradients_asked_for_are_computed(device):
    seen = []

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "weighted_backward" in function.name():
                seen.append((args[-1], function.name().endswith("pair")))
            return function(*args, **(kwargs or {}))

    x, weight, bias = inputs(device)
    with Log():
        our_mean(x, weight, bias.requires_grad_()).sum().backward()
        our_mean(x.requires_grad_(), weight.requires_grad_(), bias).sum().backward()
    assert seen == [("bias", False), ("bias", True), ("weight", False)]


def test_an_operand_that_is_a_subclass_or_a_negated_view(a):
    class Tagged(torch.Tensor):
        pass

    gelu_sum(a, weight=a[0])
    assert type(gelu_sum(a, weight=a[0].as_subclass(Tagged))) is Tagged
    assert gelu_sum(a, weight=a[0]._neg_view()).tolist() == [-152, -189, -230]


def test_autocast_ignores_the_operands(device):
    x, weight, bias = inputs(device, dtype=torch.float32)
    with torch.autocast(device):
        for function in (gelu_sum, gelu_mean):
            result = function(x.bfloat16(), 1, weight=weight, bias=bias)
            assert result.dtype == function(x.bfloat16(), 1).dtype


def test_other_devices_get_a_plain_expression(monkeypatch):
    for module in (dispatch, dispatch.tensors):
        monkeypatch.setattr(module, "has_kernels", lambda x: False)
    x, weight, bias = inputs("cpu")
    wanted = plain_mean(x, weight, bias)
    x[1:, 0] = torch.nan
    result = our_mean(x, weight, bias)
    torch.testing.assert_close(result, wanted)


@pytest.mark.gpu
def test_a_captured_graph_reads_the_mask_anew():
    x, mask = (
        torch.randn(4, 20_000, 8, device="cuda"),
        torch.ones(4, 20_000, 1, device="cuda").bool(),
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = gelu_mean(x, 1, weight=mask)
    mask.bernoulli_()
    graph.replay()
    assert_right(result, x, 1, mean=True, weight=mask)
