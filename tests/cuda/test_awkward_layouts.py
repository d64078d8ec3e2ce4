"""The GPU's kernels for odd sizes, which only large inputs get."""

import pytest
import torch
from cases import (
    AWKWARD,
    assert_right,
    assert_right_gradient,
    assert_right_with_gradients,
    operand_shapes,
    planned_as_large,
    weights,
)

from numba_gelu_sum import gelu_mean, gelu_sum


@pytest.fixture(autouse=True)
def large():
    with planned_as_large(many_pieces=0):
        yield


@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_each_case_reaches_its_family_and_adds_every_term_once(emulator, case):
    x = case.tensor(torch.bfloat16, "cpu").random_(8, 100)
    result, launches = emulator.reduce(x, case.dim, out=torch.full(x.sum(case.dim).shape, -1.0))
    assert (launches[0].variant.family, len(launches) > 1) == (case.family, case.split)
    assert torch.equal(result, x.float().sum(case.dim))


def test_a_mean_has_its_rows_widened_in_float32_too(emulator):
    x = torch.randn(1603, 7)
    result, launches = emulator.reduce(x, 0, mean=True)
    assert [launch.variant.family for launch in launches] == ["columns", "general", "general"]
    assert_right(result, x, mean=True)


def test_shifted_loads_with_a_mask_and_a_bias(emulator):
    x = torch.randn(3, 9, 37).half()
    others = {"weight": torch.rand(3, 9, 1) > 0.3, "bias": torch.randn(37)}
    result, launches = emulator.reduce(x, 1, mean=True, **others)
    assert launches[-1].variant.family == "shifted"
    assert_right(result, x, 1, mean=True, **others)


@pytest.mark.parametrize(("offset", "way"), [(0, "wide"), (3, "gather")])
def test_a_backward_pass_over_odd_rows(emulator, offset, way):
    x, grad_output = (
        AWKWARD[0]._replace(offset=offset).tensor(torch.float16, "cpu"),
        torch.randn(1031),
    )
    gradient, (launch,) = emulator.gradient(grad_output.half(), x, 0)
    assert [access.mode for access in launch.variant.accesses] == [way, "wide", "straddle"]
    assert_right_gradient(gradient, x, grad_output.half())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_each_case_on_a_gpu(case, dtype):
    assert_right_with_gradients(gelu_mean, case.tensor(dtype, "cuda"), case.dim)
    x = case.tensor(dtype, "cuda").random_(8, 100)
    assert torch.equal(gelu_sum(x, case.dim, dtype=torch.float32), x.float().sum(case.dim))


@pytest.mark.gpu
@pytest.mark.parametrize("varying", ["all", "reduced"])
def test_shifted_loads_with_more_operands_on_a_gpu(varying):
    case, shapes = AWKWARD[0], operand_shapes(AWKWARD[0])
    weight = weights(shapes[varying], torch.float16, "cuda")
    x, bias = case.tensor(torch.float16, "cuda"), torch.randn(shapes["kept"], device="cuda").half()
    assert_right_with_gradients(gelu_mean, x, case.dim, weight, bias)
