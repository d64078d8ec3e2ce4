"""Inputs and checks that the tests of segments share."""

import itertools

import torch
from cases import layouts, strided_tensor
from properties import st

from benchmarks import reference
from numba_gelu_sum import gelu_segment_mean, gelu_segment_sum

# Lengths that meet the walks, shares and seams of both devices in different ways.
LENGTHS = {
    "short": [3, 1, 0, 7, 2, 5] * 40,
    "one huge": [2500],
    "mixed": [0, 0, 900, 1, 0, 33, 64, 32, 0, 0, 0, 1200, 5, 256, 0],
    "mostly empty": [0] * 700 + [2] + [0] * 1100 + [90, 1] + [0] * 300,
    "all empty": [0] * 9,
}


def offsets_of(lengths, device="cpu", start=0, dtype=torch.int64):
    return torch.tensor([*itertools.accumulate(lengths, initial=start)], dtype=dtype, device=device)


def wild_offsets(rows, entries, device="cpu", dtype=torch.int64):
    """In no order, and with the most extreme values among them."""
    limits = torch.iinfo(dtype)
    offsets = torch.randint(-rows // 4, rows * 5 // 4, (entries,), dtype=dtype)
    offsets[torch.randint(entries, (3,))] = torch.tensor(
        [limits.min, limits.max, rows], dtype=dtype
    )
    return offsets.to(device)


@st.composite
def segment_layouts(draw, most_elements=60_000):
    """A layout of x with many rows, and the values, stride and dtype of its offsets."""
    shape, strides, start, _ = draw(layouts(most_elements=300))
    span = 1 + sum(max(n - 1, 0) * s for n, s in zip(shape, strides, strict=True))
    rows = draw(st.integers(0, 40) | st.integers(0, min(most_elements // span, 5000)))
    step = draw(st.sampled_from([span, span, span, span + 8, 1, 0]))
    if step == 1:
        strides = [stride * rows for stride in strides]
    cuts = draw(st.lists(st.integers(0, rows) | st.sampled_from([0, rows]), min_size=1))
    if draw(st.booleans()):
        cuts += range(0, rows, draw(st.integers(1, 40)))
    offsets = (
        sorted(cuts),
        draw(st.integers(1, 2)),
        draw(st.sampled_from([torch.int64, torch.int32])),
    )
    return ([rows, *shape], [step, *strides], start), offsets


def segment_tensors(drawn, dtype, device):
    layout, (values, step, integer) = drawn
    offsets = torch.tensor(values, dtype=integer, device=device).repeat_interleave(step)[::step]
    return strided_tensor(*layout, dtype, device), offsets


def assert_right(result, x, offsets, **options):
    assert result.shape == (len(offsets) - 1, *x.shape[1:])
    assert reference.segment_error(result, x, offsets, **options) <= 1


def assert_right_gradient(gradient, x, offsets, grad_output, **options):
    assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
    assert reference.segment_gradient_error(gradient, x, offsets, grad_output, **options) <= 1


def assert_right_with_gradient(x, offsets, mean=False, check=True, **options):
    result = (gelu_segment_mean if mean else gelu_segment_sum)(
        x.requires_grad_(), offsets, check=check, **options
    )
    grad_output = torch.randn_like(result)
    (gradient,) = torch.autograd.grad(result, x, grad_output)
    assert result.dtype == x.dtype and result.is_contiguous()
    # On the CPU, so that a sanitizer spends no time on the reference.
    result, gradient, x, offsets, grad_output = (
        t.cpu() for t in (result, gradient, x, offsets, grad_output)
    )
    assert_right(result, x, offsets, mean=mean, **options)
    assert_right_gradient(gradient, x, offsets, grad_output, mean=mean, **options)
