"""The tuned kernels' indexing, masks and barriers, checked without a GPU."""

import emulator
import pytest
import torch
from cases import (
    AWKWARD,
    DTYPES,
    FAMILIES,
    SMALL_OF_EACH,
    assert_right,
    assert_right_gradient,
    layouts,
    operand_shapes,
    planned_as_large,
    strided_tensor,
    thorough,
    tuned,
    weighted_layouts,
    weighted_tensors,
    weights,
)
from properties import assume, given, settings, st


@pytest.mark.parametrize(
    ("case", "dtype", "large"),
    [
        (pytest.param if large == (dtype == torch.float32) else thorough)(case, dtype, large)
        for case in FAMILIES
        for dtype in (torch.float32, torch.bfloat16)
        for large in (False, True)
    ],
    ids=str,
)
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
        grad_output = torch.randn_like(result)
        assert_right_gradient(
            emulator.gradient(grad_output, x, dim, mean)[0], x, grad_output, dim, mean=mean
        )


@pytest.mark.parametrize(("shape", "dim"), [((20_001, 8), 0), ((150_003,), 0)], ids=str)
@planned_as_large(resident_threads=120)
def test_a_split_whose_last_parts_are_short(shape, dim):
    x = torch.empty(shape).random_(8, 100)
    result, (first, _) = emulator.reduce(x, dim)
    assert first.arguments.short_steps < first.arguments.long_steps
    assert torch.equal(result, x.sum(dim))


@planned_as_large(False)
def test_columns_into_a_strided_out():
    x, out = torch.randn(9, 5, 16).half(), torch.empty(16, 5).half().T
    assert_right(emulator.reduce(x, 0, out=out)[0], x)


@pytest.mark.parametrize("case", FAMILIES[:5:4] + FAMILIES[9::4], ids=str)
@planned_as_large(index_limit=0)
def test_wide_indices(case):
    x = case.tensor(torch.float32, "cpu")
    result, launches = emulator.reduce(x, case.dim)
    assert launches[0].variant.index_bits == 64
    assert_right(result, x, case.dim)


@planned_as_large(False, sheet_bytes=64)
def test_backward_with_interleaved_blocks():
    x, grad_output = torch.randn(3, 3001), torch.randn(3001)
    assert_right_gradient(emulator.gradient(grad_output, x, 0)[0], x, grad_output)


@pytest.mark.parametrize("varying", ["all", "reduced", "kept"])
@pytest.mark.parametrize("case", SMALL_OF_EACH, ids=str)
@planned_as_large()
def test_each_family_weighs_every_term_once(case, varying):
    shapes = operand_shapes(case)
    x = case.tensor(torch.bfloat16, "cpu").random_(8, 100)
    weight = weights(shapes[varying], torch.uint8, "cpu")
    bias = torch.empty(shapes["kept" if varying == "reduced" else "reduced"]).random_(5)
    wanted = (weight * (x + bias)).sum(case.dim)
    x[(weight == 0).expand_as(x)] = torch.nan
    out = torch.full_like(wanted, torch.nan)
    assert torch.equal(emulator.reduce(x, case.dim, out=out, weight=weight, bias=bias)[0], wanted)


@pytest.mark.parametrize("varying", ["all", "reduced"])
@pytest.mark.parametrize(
    "case", [*SMALL_OF_EACH, AWKWARD[2], *(thorough(c) for c in FAMILIES if c.split)], ids=str
)
@planned_as_large()
def test_each_family_counts_every_weight_once(case, varying):
    x = case.tensor(torch.bfloat16, "cpu").random_(8, 32)
    weight = weights(operand_shapes(case)[varying], torch.uint8, "cpu")
    wanted = (weight * x.float()).sum(case.dim) / weight.expand_as(x).sum(case.dim)
    out = torch.full_like(wanted, torch.nan)
    emulator.reduce(x, case.dim, True, out=out, weight=weight, empty=-1.0)
    assert torch.equal(out, wanted.nan_to_num(-1))


@settings(max_examples=40)
@given(
    weighted_layouts(most_elements=600),
    st.sampled_from(DTYPES),
    st.sampled_from([torch.bool, torch.int64, torch.float16, torch.float32]),
    st.booleans(),
    st.booleans(),
)
def test_any_broadcast_forward_and_backward(drawn, dtype, weight_dtype, mean, large):
    x, dim, weight, bias = weighted_tensors(drawn, dtype, weight_dtype, "cpu")
    others = {"weight": weight, "bias": bias}
    with planned_as_large(large):
        result, _ = emulator.reduce(x, dim, mean, **others)
        assert_right(result, x, dim, mean=mean, **others)
        grad_output = torch.randn_like(result)
        for of, tensor in {"x": x, **others}.items():
            if tensor is not None and tensor.is_floating_point():
                gradient, _ = emulator.gradient(grad_output, x, dim, mean, of=of, **others)
                assert_right_gradient(gradient, x, grad_output, dim, mean=mean, of=of, **others)


@planned_as_large(False)
def test_a_split_weighted_mean():
    x, mask = torch.randn(1, 9001, 8), torch.rand(1, 9001, 1) > 0.5
    result, launches = emulator.reduce(x, 1, mean=True, weight=mask)
    assert launches[-2].parts > 1
    assert_right(result, x, 1, mean=True, weight=mask)


@pytest.mark.parametrize("materialised", [False, True])
@pytest.mark.parametrize("dim", [1, 2])
@planned_as_large(False)
def test_masked_packets_are_never_loaded(dim, materialised):
    x = torch.randn(3, 10, 32)
    mask = torch.arange(10)[:, None] < torch.tensor([2, 10, 0])[:, None, None]
    weight = mask.expand_as(x).contiguous() if materialised else mask
    kept = {x.data_ptr() + 16 * int(i) for i in mask.expand(3, 10, 8).flatten().nonzero()}

    def loaded():
        return {at for at in emulator.loads if 0 <= at - x.data_ptr() < x.nbytes}

    result, _ = emulator.reduce(x, dim, weight=weight)
    assert loaded() == kept
    emulator.gradient(result, x, dim, weight=weight)
    assert loaded() == kept


@pytest.mark.parametrize("weight_dtype", [torch.bool, torch.float64], ids=str)
@planned_as_large(False)
def test_packets_that_straddle_two_rows(weight_dtype):
    x, grad_output = torch.randn(9, 5, 13).half(), torch.randn(9, 5).half()
    others = {"weight": weights((9, 5, 1), weight_dtype, "cpu"), "bias": torch.randn(5, 1)}
    gradient, (launch,) = emulator.gradient(grad_output, x, 2, **others)
    assert "pair" in {access.mode for access in launch.variant.accesses}
    assert_right_gradient(gradient, x, grad_output, 2, **others)


@pytest.mark.parametrize("of", ["weight", "bias", "bias alone"])
@pytest.mark.parametrize(
    ("family", "shape", "operand_shape"),
    [
        ("columns", (3, 9, 16), (16,)),
        ("rows", (3, 5, 64), (3, 5, 1)),
        ("ragged", (1, 3, 259), (3, 1)),
    ],
)
@planned_as_large()
def test_x_is_read_once_for_its_gradient_and_an_operands(family, shape, operand_shape, of):
    x, bias = torch.randn(shape).bfloat16(), torch.randn(operand_shape)
    weight = None if of == "bias alone" else weights(operand_shape, torch.float32, "cpu")
    grad_output, of, others = x.sum(2), of.split()[0], {"weight": weight, "bias": bias}
    mean = family == "columns" or weight is None
    gradient, of_x, launches = emulator.gradient_pair(grad_output, x, 2, mean, of, **others)
    assert [one.variant.family for one in launches if one.variant.terms.stored] == [family]
    assert_right_gradient(gradient, x, grad_output, 2, mean=mean, of=of, **others)
    assert_right_gradient(of_x, x, grad_output, 2, mean=mean, **others)


@pytest.mark.parametrize("shape", [(3, 9, 16), (3, 9, 3), thorough((3, 9001, 8))], ids=str)
@pytest.mark.parametrize("general_elements", [0, 1 << 18])
def test_a_mean_of_no_weight(shape, general_elements):
    x, weight = torch.randn(shape), weights((*shape[:2], 1), torch.float32, "cpu")
    weight[1] = 0
    x.masked_fill_(weight == 0, torch.nan)
    with tuned(general_elements=general_elements):
        result, _ = emulator.reduce(x, 1, mean=True, weight=weight, empty=7.0)
        assert_right(result, x, 1, mean=True, weight=weight, empty=7.0)
        if shape[1] < 100:
            gradient, _ = emulator.gradient(result, x, 1, mean=True, of="weight", weight=weight)
            assert_right_gradient(gradient, x, result, 1, mean=True, of="weight", weight=weight)
