"""A float64 weight, bias, scale or result keeps float64's range beside a narrower x."""

import graph_cases
import programs
import pytest
import torch
import torch.nn.functional as F
from cases import (
    AWKWARD,
    FAMILIES,
    REORDERED,
    SMALL_OF_EACH,
    TRANSPOSED,
    assert_right,
    assert_right_gradient,
    assert_right_with_gradients,
    operand_shapes,
    planned_as_large,
    thorough,
    weights,
)

from numba_gelu_sum import gelu_mean, gelu_rescale, gelu_scatter_mean, gelu_segment_sum, gelu_sum

WIDE = torch.float64


def calls(x, tiny, huge, index, offsets):
    return (
        gelu_mean(x, weight=tiny),
        gelu_mean(x, weight=huge),
        gelu_sum(x, weight=tiny, bias=huge),
        gelu_sum(x * 1e38, dtype=WIDE),
        gelu_sum(0 * x, bias=tiny, dtype=WIDE),
        gelu_scatter_mean(x, index, 1, weight=tiny)[0],
        gelu_segment_sum(x, offsets, weight=huge, dtype=WIDE)[0],
        gelu_rescale(x * 1e30, 0, lambda _: tiny[0]).sum(),
    )


def inputs(device):
    x = torch.tensor([1.0, 2, 3], device=device)
    indices = torch.tensor([0, 0, 0], device=device), torch.tensor([0, 3], device=device)
    return x, x.double() * 1e-50, x.double() * 1e50, *indices


WANTED = [2.28970, 2.28970, 14, 6e38, 3e-50, 2.28970, 6e50 * 2.28970, 6e-20]


@pytest.mark.tuned_too
def test_in_eager_code(device):
    assert [one.item() for one in calls(*inputs(device))] == pytest.approx(WANTED, 1e-5, 0)
    assert calls(*inputs(device))[0].dtype == torch.float32


def test_in_numpy_arrays():
    x, tiny = (one.numpy() for one in inputs("cpu")[:2])
    assert gelu_mean(x, weight=tiny) == pytest.approx(WANTED[0], 1e-5)


@pytest.mark.parametrize("maker", [programs.lowered, programs.onnx_by_tracing])
def test_in_a_portable_program(maker):
    results = programs.make(maker, calls, inputs("cpu"))(*inputs("cpu"))
    assert [one.item() for one in results] == pytest.approx(WANTED, 1e-5, 0)


@pytest.mark.parametrize("create_graph", [False, True])
def test_in_gradients(device, create_graph):
    def plain(x, tiny):
        mean = (F.gelu(x.double()) * tiny).sum() / tiny.sum()
        return mean, mean, (F.gelu(x * 1e30).double() * tiny[0].detach()).sum() * 1e20

    x, tiny, _, index, _ = inputs(device)
    trained = x.requires_grad_(), tiny.requires_grad_()
    scaled = gelu_rescale(x * 1e30, 0, lambda _: tiny[0].detach()).sum() * 1e20
    ours = gelu_mean(x, weight=tiny), gelu_scatter_mean(x, index, 1, weight=tiny).sum(), scaled
    got, wanted = (
        [torch.autograd.grad(y, trained, None, True, create_graph, allow_unused=True) for y in ys]
        for ys in (ours, plain(*trained))
    )
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=0)


EVERY_FAMILY = [*SMALL_OF_EACH, FAMILIES[2], *AWKWARD[::5], TRANSPOSED[0], TRANSPOSED[3], REORDERED]


@pytest.mark.gpu
@pytest.mark.parametrize("case", EVERY_FAMILY, ids=str)
@planned_as_large()
def test_each_family_adds_up_halves_in_float64(case):
    x = case.tensor(torch.bfloat16, "cuda").requires_grad_()
    result = gelu_sum(x, case.dim, dtype=WIDE)
    assert_right(result, x, case.dim)
    grad_output = torch.randn_like(result)
    assert_right_gradient(torch.autograd.grad(result, x, grad_output)[0], x, grad_output, case.dim)


@pytest.mark.parametrize("case", [*EVERY_FAMILY[:1], *map(thorough, EVERY_FAMILY[1:])], ids=str)
@planned_as_large()
def test_each_family_takes_a_tiny_weight(device, case):
    weight = weights(operand_shapes(case)["reduced"], WIDE, device) * 1e-60
    assert_right_with_gradients(gelu_mean, case.tensor(torch.float32, device), case.dim, weight)


@pytest.mark.parametrize("dtype", [torch.float32, thorough(torch.bfloat16)], ids=str)
def test_a_graph_with_tiny_weights(device, dtype):
    given = graph_cases.graph("edge weights", 3000, (2, 8), device, dtype)
    given["weight"] = given["weight"].double() * 1e-60
    graph_cases.assert_right(given, mean=True)
