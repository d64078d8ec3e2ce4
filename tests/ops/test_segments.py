"""Sums over segments: values, gradients and refusals, on both devices."""

import math

import numpy as np
import pytest
import torch
from cases import DTYPES, PlanningBackend, cuda_plan
from properties import given, st
from segment_cases import (
    LENGTHS,
    assert_right,
    assert_right_gradient,
    assert_right_with_gradient,
    offsets_of,
    wild_offsets,
)

from _numba_gelu_sum.core.layout import ITEMSIZE, dense_view
from _numba_gelu_sum.cpu import backend as cpu_backend
from _numba_gelu_sum.ops import segments
from numba_gelu_sum import gelu_segment_mean, gelu_segment_sum


@pytest.mark.parametrize("width", [(), (3,), (100,), (2, 64), (2100,)], ids=str)
@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
def test_every_row_is_added_once_to_its_own_segment(device, lengths, width):
    offsets = offsets_of(lengths, device, start=5)
    x = torch.empty(sum(lengths) + 12, *width, device=device).random_(8, 100)
    x[:5] = x[-7:] = math.nan
    wanted = torch.stack([rows.sum(0) for rows in x[5:-7].split(lengths)])
    assert torch.equal(gelu_segment_sum(x, offsets, check=False), wanted)
    assert torch.equal(gelu_segment_sum(x[5:-7], offsets - 5), wanted)
    assert_right_with_gradient(x, offsets, mean=True, check=False)


def test_the_tanh_form(device):
    x, offsets = torch.randn(300, 8, device=device), offsets_of([100, 0, 200], device)
    assert_right_with_gradient(x, offsets, approximate="tanh")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("width", [1, 8])
def test_a_long_sum_does_not_drift(device, dtype, width):
    rows = 3_000_000 if device == "cpu" else 40_000_000
    x = torch.full((1, width), 9.1, dtype=dtype, device=device)
    wide = torch.promote_types(dtype, torch.float32)  # a wider result would widen the sums
    result = gelu_segment_sum(x.expand(rows, -1), offsets_of([rows], device), dtype=wide)
    tolerance = {torch.float32: 2e-6, torch.bfloat16: 1e-5, torch.float64: 1e-14}[dtype]
    torch.testing.assert_close(result.double(), x.double() * rows, rtol=tolerance, atol=0)


def test_limits_stay_in_their_own_segments(device):
    x = torch.full((40_000,), 8.0, device=device)
    x[[17, 10_017, 20_017]] = torch.tensor([math.inf, -math.inf, math.nan], device=device)
    result = gelu_segment_sum(x, offsets_of([10_000] * 4, device))
    wanted = torch.tensor([math.inf, 79_992, math.nan, 80_000], device=device)
    torch.testing.assert_close(result, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_empty_segment_gives_what_was_asked_in_the_results_dtype(device, dtype):
    x, offsets = torch.randn(4, 20, device=device), offsets_of([0, 4, 0, 0], device)
    assert_right(gelu_segment_mean(x, offsets, dtype=dtype), x, offsets, mean=True)
    for empty in (0, 0.1, -math.inf, 3e38, np.float32(2.5)):
        result = gelu_segment_mean(x, offsets, dtype=dtype, empty=empty)
        assert_right(result, x, offsets, mean=True, empty=empty)


@pytest.mark.parametrize(
    ("shape", "offsets"), [((0, 8), [0]), ((0, 8), [0, 0, 0]), ((5, 0), [0, 2, 5]), ((5, 8), [3])]
)
def test_nothing_to_add(device, shape, offsets):
    x = torch.randn(shape, device=device)
    assert_right_with_gradient(x, torch.tensor(offsets, device=device), True, offsets != [3])


def test_an_incoming_gradient_of_any_layout_reaches_only_its_rows(device):
    x = torch.randn(8, 50, device=device).T.requires_grad_()
    offsets = offsets_of([9, 0, 30], device, start=4)
    result = gelu_segment_mean(x, offsets, check=False)
    wide = torch.randn(8, 6, device=device)
    wide[:, 2] = math.nan  # that of the empty segment
    for grad_output in (wide.T[::2], wide[0, 0].expand(3, 8), wide[:3, :1].expand(3, 8)):
        (gradient,) = torch.autograd.grad(result, x, grad_output, retain_graph=True)
        assert_right_gradient(gradient, x, offsets, grad_output, mean=True)
        assert gradient.stride() == x.stride()


@pytest.mark.parametrize("width", [0, 8])
@pytest.mark.parametrize(
    ("offsets", "named"),
    [
        ([-1, 3], r"offsets\[0\] = -1$"),
        ([0, 4, 3, 2], r"offsets\[2\] = 3 after 4"),
        ([0, 5, 11], r"0\.\.10, got offsets\[2\] = 11$"),
        ([11], r"offsets\[0\] = 11"),
        ([0, 1 << 32], r"offsets\[1\] = 4294967296"),
        ([*[0] * 70_000, 1, 0], r"offsets\[70001\] = 0 after 1"),
        ([0, 0, 1, 1, 2, 2, 2, 3, 3, 3], r"got 0 and 3\..*ptr.*gelu_scatter_sum"),
        ([1, 10], r"start at 0 and end at len\(x\), 10, got 1 and 10"),
        ([*[0] * 70_000, 9], "got 0 and 9"),
        ([*[2] * 70_000, 10], "got 2 and 10"),
        ([0], "got 0 and 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_offsets_are_named_on_a_repeated_call_too(device, offsets, named, width):
    x, bad = torch.randn(10, width, device=device), torch.tensor(offsets, device=device)
    for _ in range(2):
        with pytest.raises(ValueError, match=named):
            gelu_segment_sum(x, bad)
        if len(bad) > 1:
            good = torch.zeros_like(bad).index_fill_(0, bad.new_tensor(-1), 10)
            assert_right(gelu_segment_sum(x, good), x, good)


@pytest.mark.parametrize("integer", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("width", [1, 24])
def test_unchecked_wild_offsets_read_nothing_outside_x(device, width, integer):
    padded = torch.full((9000, width), math.nan, device=device)
    x = padded[3000:6000].normal_().detach().requires_grad_()
    for entries in (2, 30, 5000):
        result = gelu_segment_sum(x, wild_offsets(3000, entries, device, integer), check=False)
        assert result.shape == (entries - 1, width)
        assert torch.autograd.grad(result, x, torch.ones_like(result))[0].isfinite().all()


REFUSED = {
    "integer x": (TypeError, lambda x, o: (x.long(), o, {})),
    "0-d x": (ValueError, lambda x, o: (x[0, 0], o, {})),
    "sparse x": (TypeError, lambda x, o: (x.to_sparse(), o, {})),
    "a list": (TypeError, lambda x, o: (x, o.tolist(), {})),
    "another kind": (TypeError, lambda x, o: (x, o.cpu().numpy(), {})),
    "a tensor beside NumPy": (TypeError, lambda x, o: (x.cpu().numpy(), o, {})),
    "float offsets": (TypeError, lambda x, o: (x, o.float(), {})),
    "int16 offsets": (TypeError, lambda x, o: (x, o.short(), {})),
    "unsigned offsets": (TypeError, lambda x, o: (np.ones(2), np.ones(2, np.uint32), {})),
    "2-d offsets": (ValueError, lambda x, o: (x, o[None], {})),
    "no offsets": (ValueError, lambda x, o: (x, o[:0], {})),
    "another device": (ValueError, lambda x, o: (x, o.to("meta"), {})),
    "form": (ValueError, lambda x, o: (x, o, {"approximate": "tahn"})),
    "dtype": (TypeError, lambda x, o: (x, o, {"dtype": torch.int32})),
    "check": (TypeError, lambda x, o: (x, o, {"check": "no"})),
    "empty": (TypeError, lambda x, o: (x, o, {"empty": None})),
}


@pytest.mark.parametrize(("error", "spoil"), REFUSED.values(), ids=REFUSED)
def test_bad_arguments_are_refused(a, error, spoil):
    offsets = offsets_of([2], a.device)
    assert gelu_segment_mean(a, offsets).tolist() == [[9.5, 10.5, 11.5]]
    x, offsets, options = spoil(a, offsets)
    with pytest.raises(error):
        gelu_segment_mean(x, offsets, **options)


@pytest.mark.parametrize("freed", [0, 1])
def test_a_freed_storage_is_refused_in_both_passes(device, freed):
    given = torch.randn(64, 8, device=device, requires_grad=True), offsets_of([4] * 16, device)
    gelu_segment_sum(*given).sum().backward()
    result = gelu_segment_sum(*given)
    given[freed].untyped_storage().resize_(0)
    for call in (lambda: gelu_segment_sum(*given), result.sum().backward):
        with pytest.raises(ValueError, match="memory"):
            call()


def test_data_that_is_replaced_before_the_backward_pass_is_refused(device):
    x = torch.randn(64, 8, device=device, requires_grad=True)
    result = gelu_segment_sum(x, offsets_of([4] * 16, device))
    x.data = torch.randn(2, 30_000, device=device)
    with pytest.raises(ValueError, match="grad_output"):
        result.sum().backward()


def test_numpy_arrays_with_negative_strides():
    x, offsets = np.arange(8.0, 20).reshape(6, 2)[::-1, ::-1], np.array([6, 2, 2, 0])[::-1]
    result = gelu_segment_mean(x, offsets, empty=-1, dtype=np.float32)
    assert (result.dtype, result.tolist()) == (np.float32, [[18, 17], [-1, -1], [12, 11]])
    with pytest.raises(ValueError, match=r"offsets\[1\] = 2 after 6"):
        gelu_segment_sum(x, offsets[::-1])


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "numba.cuda"])
def test_other_gpu_arrays(library):
    module = pytest.importorskip(library)
    wrap = module.asarray if library == "cupy" else module.as_cuda_array
    x, offsets = torch.randn(9000, 8, device="cuda"), offsets_of([5, 0, 8995], "cuda")
    result = gelu_segment_sum(wrap(x), wrap(offsets))
    assert not isinstance(result, torch.Tensor)
    assert torch.equal(torch.as_tensor(result, device="cuda"), gelu_segment_sum(x, offsets))
    with pytest.raises(ValueError, match=r"offsets\[3\] = 9000"):
        gelu_segment_sum(wrap(x[:100]), wrap(offsets))


@pytest.mark.gpu
def test_an_input_so_large_that_its_last_shares_are_short():
    lengths = (4 / (1 - torch.rand(20_000))).clamp(max=40_000).long().tolist()
    offsets = offsets_of([*lengths, 300_000, *lengths[:500]], "cuda")
    x = torch.empty(offsets[-1], 128, device="cuda").random_(8, 16)
    wanted = torch.segment_reduce(x, "sum", offsets=offsets)
    assert torch.equal(gelu_segment_sum(x, offsets), wanted)


@pytest.mark.gpu
def test_more_rows_than_32_bits_count():
    rows = (1 << 31) + 1000
    x = torch.zeros(rows, dtype=torch.bfloat16, device="cuda")
    x[:3] = x[-10:] = 8
    result = gelu_segment_sum(x.requires_grad_(), offsets_of([rows - 6, 0, 6], "cuda"))
    assert result.tolist() == [56, 0, 48]
    (gradient,) = torch.autograd.grad(result, x, result.new_tensor([1, 2, 3]))
    assert gradient[-8:].tolist() == [1, 1, 3, 3, 3, 3, 3, 3]


@pytest.mark.parametrize("plan", [cpu_backend.plan_job, cuda_plan])
@given(st.integers(0, 30), st.integers(0, 24), st.sampled_from(["bfloat16", "float64"]))
def test_the_scratch_keeps_the_memory_promise(plan, rows_log2, columns_log2, dtype):
    rows, columns = (1 << rows_log2) + 1, (1 << columns_log2) + columns_log2 % 3
    shapes = {"x": (rows, columns), "out": (7, columns)}
    views = {name: dense_view(name, dtype, shape) for name, shape in shapes.items()}
    views["offsets"] = dense_view("offsets", "int64", (8,))
    built = segments.forward_program(
        PlanningBackend(plan), views, segments.SegmentOptions(False, "none")
    )
    assert built.scratch_bytes <= max(7 << 20, rows * columns * ITEMSIZE[dtype] // 110)
