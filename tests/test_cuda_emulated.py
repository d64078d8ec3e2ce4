"""The tuned kernels' indexing, masks and barriers, checked without a GPU."""

import pytest
import torch
from cases import (
    DTYPES,
    FAMILIES,
    assert_right,
    assert_right_gradient,
    layouts,
    planned_as_large,
    strided_tensor,
)
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from _numba_gelu_sum.cuda import plan

pytest.importorskip("numba_cuda", reason="needs numba-cuda")
import emulator


@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", FAMILIES, ids=str)
def test_each_family_adds_every_term_once(case, dtype, large):
    x = case.tensor(dtype, "cpu").random_(8, 100)
    out = torch.full(x.sum(case.dim).shape, torch.nan)
    with planned_as_large(large):
        emulator.reduce(x, case.dim, out=out)
    assert torch.equal(out, x.float().sum(case.dim))


@settings(max_examples=60)
@given(layouts(most_elements=3000), st.sampled_from(DTYPES), st.booleans(), st.booleans())
def test_any_layout_forward_and_backward(drawn, dtype, mean, large):
    *where, dim = drawn
    x = strided_tensor(*where, dtype, "cpu")
    assume(x.sum(dim).numel())
    with planned_as_large(large):
        result, _ = emulator.reduce(x, dim, mean)
    assert_right(result, x, dim, mean=mean)
    if x.numel():
        incoming = torch.randn_like(result)
        assert_right_gradient(
            emulator.gradient(incoming, x, dim, mean)[0], x, incoming, dim, mean=mean
        )


@pytest.mark.parametrize(("shape", "dim"), [((20_001, 8), 0), ((150_003,), 0)], ids=str)
@planned_as_large()
def test_a_split_whose_last_parts_are_short(shape, dim, monkeypatch):
    monkeypatch.setattr(plan.sweep, "_RESIDENT", 128)
    x = torch.empty(shape).random_(8, 100)
    result, (first, _) = emulator.reduce(x, dim)
    long_parts = first.arguments.long_parts
    assert long_parts < first.parts
    assert torch.equal(result, x.sum(dim))


def test_columns_into_a_strided_out():
    x, out = torch.randn(9, 5, 16).half(), torch.empty(16, 5).half().T
    assert_right(emulator.reduce(x, 0, out=out)[0], x)


@pytest.mark.parametrize("case", FAMILIES[:5:4] + FAMILIES[9::4], ids=str)
@planned_as_large()
def test_wide_indices(case, monkeypatch):
    monkeypatch.setattr(plan.launches, "_INT32_LIMIT", 0)
    x = case.tensor(torch.float32, "cpu")
    result, launches = emulator.reduce(x, case.dim)
    assert launches[0].variant.index_bits == 64
    assert_right(result, x, case.dim)


def test_backward_with_interleaved_blocks(monkeypatch):
    monkeypatch.setattr(plan.backward, "_SHEET", 64)
    x, incoming = torch.randn(3, 3001), torch.randn(3001)
    assert_right_gradient(emulator.gradient(incoming, x, 0)[0], x, incoming)
