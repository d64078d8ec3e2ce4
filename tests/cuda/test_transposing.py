"""The GPU's plans for an x whose result, or grad_output, is its transpose."""

import math

import pytest
import torch
from cases import (
    REORDERED,
    TRANSPOSED,
    assert_right,
    assert_right_gradient,
    assert_right_with_gradients,
    cuda_fuses,
    cuda_plan,
    forward_job,
    planned_as_large,
    thorough,
    tuned,
    weights,
)
from properties import example, given, settings, st

from _numba_gelu_sum.core.layout import ITEMSIZE, View, dense_strides, dense_view
from _numba_gelu_sum.ops import reduce as reduce_op
from numba_gelu_sum import gelu_mean, gelu_sum


def both_passes(shape, dtype, weighted=False):
    """Forward and backward over axis 1, for an array of this shape with its last two swapped."""
    *outer, rows, columns = shape
    *leading, row_stride, size = dense_strides(shape, ITEMSIZE[dtype])
    x = View("x", dtype, (*outer, columns, rows), (*leading, size, row_stride))
    grad_output = dense_view("grad_output", dtype, (outer[0], columns, rows))
    views = {"x": x, "out": x._replace(array="out"), "grad_output": grad_output}
    if weighted:
        views["weight"] = dense_view("weight", dtype, (*outer, 1, 1))
    (job,) = reduce_op.backward_jobs(
        views, reduce_op.ReduceOptions(1, (1,), False, "none"), "x", cuda_fuses
    )
    return cuda_plan(forward_job(x, 1)), cuda_plan(job)


def families(launches):
    return [launch.variant.family for launch in launches]


def terms_that_rounding_drops(device):
    """Each of the last 63 is just under half a unit in the last place of the first."""
    x = torch.full((64, 6, 67), 0.99 * 2**-20, device=device).mT
    x[0] = 8
    return x


@planned_as_large(far_columns=0)
def test_the_longest_sums_in_a_patch_keep_the_error_bound(emulator):
    x = terms_that_rounding_drops("cpu")
    result, launches = emulator.reduce(x, 0)
    assert families(launches) == ["transposing"]
    assert_right(result, x)


@pytest.mark.gpu
@planned_as_large(far_columns=0)
def test_the_longest_sums_in_a_patch_on_a_gpu():
    x = terms_that_rounding_drops("cuda")
    assert_right(gelu_sum(x), x)


_SIZES = st.integers(1, 24).flatmap(lambda e: st.integers(2, 1 << e))


@settings(max_examples=500)
@given(
    st.tuples(st.sampled_from([1, 7, 200]), st.integers(2, 300), _SIZES, _SIZES),
    st.sampled_from(["bfloat16", "float32", "float64"]),
    st.booleans(),
)
@example((1, 128, 8192, 8192), "float32", False)
@example((1, 128, 8192, 8192), "float32", True)
def test_patches_fit_the_plane_the_hardware_and_the_memory_promise(shape, dtype, weighted):
    promised = max(8 << 20, math.prod(shape) * ITEMSIZE[dtype] // 100)
    forward, backward = both_passes(shape, dtype, weighted)
    assert backward[-1].partial_bytes <= promised // (2 if weighted else 1)
    for launch in forward + backward:
        if launch.variant.family.startswith("transposing"):
            loads, rows = launch.arguments.along_x
            assert min(launch.arguments.last_column, launch.arguments.last_row) >= 0
            assert loads.size * rows.size <= launch.variant.items * math.prod(launch.block)
            assert math.prod(launch.block) <= 256 and launch.shared_bytes <= 48 << 10


@pytest.mark.parametrize("case", TRANSPOSED, ids=str)
@planned_as_large()
def test_each_shape_of_patch_adds_every_term_once(emulator, case):
    x = case.tensor(torch.bfloat16, "cpu").random_(8, 100)
    out = torch.full(x.sum(case.dim).shape, torch.nan)
    _, (launch,) = emulator.reduce(x, case.dim, out=out)
    assert launch.variant.family == "transposing"
    assert launch.variant.full_patch == (case in TRANSPOSED[:3])
    assert torch.equal(out, x.float().sum(case.dim))


@tuned(general_elements=0, patch_outputs=0)
def test_the_smaller_patches_of_few_outputs(emulator):
    x = torch.randn(9, 21, 31).mT
    result, (launch,) = emulator.reduce(x, 0, mean=True)
    assert launch.variant.family == "transposing"
    assert_right(result, x, mean=True)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        thorough(TRANSPOSED[1], torch.bfloat16),
        *[(case, torch.bfloat16) for case in TRANSPOSED[3:]],
        (TRANSPOSED[3], torch.float64),
    ],
    ids=str,
)
@planned_as_large()
def test_a_gradient_is_turned_in_patches(emulator, case, dtype):
    x = case.tensor(dtype, "cpu")
    grad_output = torch.randn(x.sum(case.dim).shape)
    gradient, launches = emulator.gradient(grad_output, x, case.dim, mean=True)
    assert families(launches) == ["transposing backward"]
    assert_right_gradient(gradient, x, grad_output, case.dim, mean=True)


@pytest.mark.parametrize(("rows", "copier"), [(6, "transposing"), (3, "strided")])
@planned_as_large()
def test_an_incoming_gradient_is_copied_into_the_order_of_x(emulator, rows, copier):
    x, grad_output = torch.randn(1, 16, rows, 67).half().mT, torch.randn(1, 67, rows).half()
    # The totals of the weights lie in the same scratch as the copy.
    others = {"weight": weights((1, 16, 1, 1), torch.float16, "cpu")} if rows == 3 else {}
    gradient, launches = emulator.gradient(grad_output, x, 1, mean=True, **others)
    assert families(launches)[-2:] == [copier, "elementwise"]
    assert_right_gradient(gradient, x, grad_output, 1, mean=True, **others)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("case", [*TRANSPOSED, REORDERED], ids=str)
@planned_as_large(plain_terms=-1)
def test_each_case_on_a_gpu(case, dtype):
    assert_right_with_gradients(gelu_mean, case.tensor(dtype, "cuda"), case.dim)
    x = case.tensor(dtype, "cuda").random_(10, 100)
    wide = torch.promote_types(dtype, torch.float32)
    assert torch.equal(gelu_sum(x, case.dim, dtype=wide), x.to(wide).sum(case.dim))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [TRANSPOSED[0], TRANSPOSED[3], REORDERED], ids=str)
@planned_as_large(index_limit=0)
def test_wide_indices_on_a_gpu(case):
    assert_right_with_gradients(gelu_sum, case.tensor(torch.float16, "cuda"), case.dim)


@pytest.mark.gpu
@planned_as_large()
def test_weights_and_a_bias_beside_a_copied_gradient_on_a_gpu():
    x, bias = REORDERED.tensor(torch.float32, "cuda"), torch.randn(67, 1, device="cuda")
    weight = weights((2, 16, 1, 1), torch.float32, "cuda")
    assert_right_with_gradients(gelu_mean, x, 1, weight, bias)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "dtype"), [(3, torch.bfloat16), (8, torch.float32)], ids=str)
@planned_as_large()
def test_the_copy_keeps_every_value_of_the_incoming_gradient(rows, dtype):
    grad_output = torch.randn(67, rows, dtype=dtype, device="cuda")
    x = grad_output.new_full((16, rows, 67), 20.0).mT.requires_grad_()  # the derivative is 1
    grad_output[:5, 1] = torch.tensor([math.inf, -math.inf, math.nan, 1e-39, 3e38])
    (gradient,) = torch.autograd.grad(gelu_sum(x), x, grad_output)
    torch.testing.assert_close(gradient, grad_output.expand_as(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 1200, 501), (38, 7, 90_001), (67, 2048, 296)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_planes_of_a_size_that_gets_these_plans(shape, dtype):
    assert_right_with_gradients(gelu_sum, torch.randn(shape, dtype=dtype, device="cuda").mT, 0)


@planned_as_large()
def test_sums_of_nothing_into_a_transposed_out(device):
    out = torch.full((67, 35), torch.nan, device=device).T
    assert gelu_sum(torch.empty(0, 35, 67, device=device), out=out).eq(0).all()


@planned_as_large()
def test_sums_of_nothing_are_not_turned(emulator):
    out = torch.full((67, 35), torch.nan).T
    assert emulator.reduce(torch.empty(0, 35, 67), 0, out=out)[0].eq(0).all()
