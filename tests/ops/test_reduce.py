"""Any rank, strides, offset, dim and result, on both devices."""

import numpy as np
import pytest
import torch
from cases import (
    DTYPES,
    FAMILIES,
    LONG_ROWS,
    assert_right,
    assert_right_gradient,
    layouts,
    planned_as_large,
    strided_tensor,
)
from properties import given, settings, st

from numba_gelu_sum import explain, gelu_mean, gelu_sum

pytestmark = pytest.mark.tuned_too
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@dtypes
@pytest.mark.parametrize("case", FAMILIES, ids=str)
def test_each_family(device, case, dtype):
    x = case.tensor(dtype, device).requires_grad_()
    result = gelu_sum(x, case.dim)
    assert result.dtype == dtype
    assert_right(result, x, case.dim)
    grad_output = torch.randn_like(result)
    assert_right_gradient(*torch.autograd.grad(result, x, grad_output), x, grad_output, case.dim)


@pytest.mark.parametrize("case", FAMILIES, ids=str)
def test_each_family_adds_every_term_once(device, case):
    x = case.tensor(torch.bfloat16, device).random_(8, 100)
    result = gelu_sum(x, case.dim, approximate="tanh", dtype=torch.float32)
    assert torch.equal(result, x.float().sum(case.dim))


@pytest.mark.gpu
@dtypes
@pytest.mark.parametrize("case", FAMILIES, ids=str)
@planned_as_large()
def test_each_family_with_the_thread_shapes_of_large_inputs(case, dtype):
    x = case.tensor(dtype, "cuda")
    assert_right(gelu_sum(x, case.dim), x, case.dim)
    if dtype == torch.float32:
        assert torch.equal(gelu_sum(x.random_(8, 100), case.dim), x.sum(case.dim))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_long_split_sum_adds_every_term_once(dtype):
    x = 8 * LONG_ROWS.tensor(dtype, "cuda").random_(1, 4)  # every partial sum is exact in float32
    result = gelu_sum(x, LONG_ROWS.dim, dtype=torch.float32)
    assert torch.equal(result.double(), x.double().sum(LONG_ROWS.dim))


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [112_800, 150_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sums_whose_blocks_would_just_overflow_the_gpu(dtype, columns):
    x = torch.empty(645, columns, dtype=dtype, device="cuda").random_(8, 100)
    assert torch.equal(gelu_sum(x, dtype=torch.float32), x.float().sum(0))


@settings(max_examples=200)
@given(layouts(longest=700, most_elements=400_000), st.integers(0, 31))
def test_numpy_arrays_with_reversed_axes(drawn, flips):
    *where, dim = drawn
    x = strided_tensor(*where, torch.float32, "cpu")
    axes = tuple(d for d in range(x.dim()) if flips >> d & 1)
    array = x.numpy()
    result = gelu_sum(np.flip(array, axes) if axes else array, dim)
    assert type(result) is np.ndarray
    assert_right(torch.from_numpy(result), x.flip(axes), dim)


def test_strides(a):
    assert gelu_sum(a).tolist() == [19, 21, 23]
    assert gelu_sum(a.T).tolist() == [27, 36]
    assert gelu_sum(a[:, ::2]).tolist() == [19, 23]
    assert gelu_sum(a[:1].expand(4, 3)).tolist() == [32, 36, 40]
    assert gelu_mean(a[:1].expand(4, 3)).tolist() == [8, 9, 10]
    assert gelu_sum(a.flatten().unfold(0, 2, 1), 1).tolist() == [17, 19, 21, 23, 25]


def test_every_way_to_name_axes(a):
    for dim in (None, (), [], (0, 1), [-1, 0], (np.int8(1), 0)):
        assert gelu_sum(a, dim).tolist() == 63
    for dim in (1, -1, np.int64(1), (1,), [1]):
        assert gelu_sum(a, dim, keepdim=True).tolist() == [[27], [36]]
    for dim in (0, -1, None):
        assert gelu_mean(a[0, 0], dim, True).tolist() == 8


def test_many_axes_that_do_not_merge(device):
    x = torch.randn((2,) * 14, device=device)
    assert_right(gelu_sum(x, tuple(range(0, 14, 2))), x, tuple(range(0, 14, 2)))


def test_channels_last(device):
    x = torch.randn(3, 24, 6, 6, device=device).to(memory_format=torch.channels_last)
    result = gelu_mean(x.requires_grad_(), (2, 3))
    assert_right(result, x, (2, 3), mean=True)
    assert torch.autograd.grad(result.sum(), x)[0].stride() == x.stride()


@dtypes
@pytest.mark.parametrize("rows", [4, 16])
def test_a_misaligned_call_after_an_aligned_one(device, dtype, rows):
    flat = torch.full((rows * 256 + 1,), 16.0, dtype=dtype, device=device)
    for x in (flat[:-1], flat[1:]):
        assert gelu_sum(x.view(rows, 256)).tolist() == [16 * rows] * 256


@dtypes
def test_empty(device, dtype):
    x = torch.empty(0, 3, dtype=dtype, device=device, requires_grad=True)
    assert gelu_sum(x).tolist() == [0, 0, 0]
    assert gelu_mean(x).isnan().tolist() == [True] * 3
    assert gelu_sum(x.T).shape == (0,)
    assert torch.autograd.grad(gelu_mean(x).sum(), x)[0].shape == (0, 3)


@pytest.mark.parametrize("target", DTYPES, ids=str)
@pytest.mark.parametrize("source", [torch.float16, torch.float64], ids=str)
def test_result_dtypes(device, source, target):
    x = torch.randn(11, 48, dtype=source, device=device, requires_grad=True)
    result = gelu_sum(x, dtype=target)
    assert result.dtype == target
    assert_right(result, x)
    grad_output = torch.randn_like(result)
    assert_right_gradient(*torch.autograd.grad(result, x, grad_output), x, grad_output)


@pytest.mark.parametrize("rows", [4, 11, 20_000])
def test_out_with_any_strides(device, rows):
    x = torch.randn(rows, 3, 8, device=device)
    for strides, offset in (((8, 1), 0), ((8, 1), 1), ((1, 3), 0), ((20, 2), 3), ((8, 3), 0)):
        room = torch.full((100,), 7.0, device=device)
        out = room.as_strided((3, 8), strides, offset)
        assert gelu_sum(x, out=out) is out
        assert_right(out, x)
        assert (room == 7).sum() == 100 - 24


def test_out_may_lie_between_the_elements_of_x(a):
    gelu_sum(a[:, ::2], 1, out=a[:, 1])
    assert a[:, 1].tolist() == [18, 24]


def test_a_negated_view_is_read_by_its_values(a):
    negated = torch.complex(a, -a).conj().imag
    gelu_sum(torch.complex(a, a).imag)  # the same layout, already planned
    assert negated.is_neg() and gelu_sum(negated).tolist() == [19, 21, 23]


def test_offsets_past_int32(device):
    x = torch.zeros(65537, 32768, dtype=torch.float16, device=device)
    x[-1] = 8
    assert (gelu_sum(x) == 8).all()
    assert gelu_sum(x, 1)[-2:].tolist() == [0, float("inf")]
    assert gelu_sum(x.flatten()[1:], dtype=torch.float32) == 8 * 32768


@pytest.mark.gpu
def test_outputs_and_gradients_past_int32():
    x = torch.zeros((1 << 31) + 64, dtype=torch.float16, device="cuda")
    x[-1] = 8
    assert gelu_sum(x[None])[-2:].tolist() == [0, 8]
    for shaped in (x.view(-1, 64), x.view(-1, 3)):
        shaped.requires_grad_()
        result = gelu_sum(shaped, 1)
        assert result[-2:].tolist() == [0, 8]
        (gradient,) = torch.autograd.grad(result, shaped, torch.ones_like(result))
        assert (gradient.flatten()[:-1] == 0.5).all() and gradient[-1, -1] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4, 2048, 2048), (65536, 4, 64), (100, 300_001)], ids=str)
def test_nothing_of_the_size_of_x_is_allocated_but_the_gradient(shape):
    x = torch.randn(shape, device="cuda", requires_grad=True)
    grad_output = torch.randn_like(x[0])
    torch.cuda.reset_peak_memory_stats()
    allowed = torch.cuda.memory_allocated() + grad_output.nbytes + (8 << 20)
    result = gelu_sum(x)
    assert torch.cuda.max_memory_allocated() <= allowed
    result.backward(grad_output)
    assert torch.cuda.max_memory_allocated() <= allowed + x.nbytes
    assert_right(result, x)
    assert_right_gradient(x.grad, x, grad_output)


def test_explain_names_the_plan(device):
    text = explain(torch.empty(4, 14, 40, device=device))
    assert ("gelu_sum_kernel" if device == "cuda" else "cpu tiles") in text
    assert "8,960 read, 2,240 written" in text
    assert "second pass" in explain(torch.empty(1 << 22, device=device))
    assert "none" in explain(torch.empty(3, 0, device=device))
    assert "none" in explain(torch.empty(3, device="meta"))
    assert "cpu tiles" in explain(np.ones((2, 3)), (0, 1))
