"""Inputs and checks that several test files share."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
from hypothesis import strategies as st

from _numba_gelu_sum import reference
from _numba_gelu_sum.core import operands, passes
from _numba_gelu_sum.cpu import plan as cpu_plan
from _numba_gelu_sum.cuda import plan
from _numba_gelu_sum.frontend import arguments, interfaces, plan_cache

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


class Case(NamedTuple):
    """A layout that the GPU's planner gives to `family`, in float32 and in the half types."""

    family: str
    shape: tuple
    dim: object
    split: bool = False
    offset: int = 0
    step: int = 1
    swapped: tuple = (0, 0)  # two axes that change places, after the shape is laid out

    def tensor(self, dtype, device):
        *outer, last = self.shape
        size = torch.Size((*outer, last * self.step))
        flat = 2 * torch.randn(self.offset + size.numel(), dtype=dtype, device=device)
        return flat[self.offset :].view(size)[..., :: self.step].transpose(*self.swapped)

    def __str__(self):
        return f"{self.family}-{'x'.join(map(str, self.shape))}"


FAMILIES = [
    Case("columns", (11, 3, 40), 0),
    Case("columns", (3, 37, 24), 1),
    Case("columns", (9001, 8), 0, split=True),
    Case("columns", (5, 3, 7, 16), (0, 2)),
    Case("rows", (70, 32), 1),
    Case("rows", (301, 16), 1),
    Case("rows", (7, 328), 1),
    Case("rows", (9, 3, 24), (0, 2)),
    Case("rows", (80_000,), 0, split=True),
    Case("ragged", (5, 1027), 1),
    Case("ragged", (3, 256), 1, offset=1),
    Case("ragged", (80_003,), 0, split=True, offset=3),
    Case("tiles", (301, 9), 1),
    Case("tiles", (41, 49), 1, offset=1),
    Case("tiles", (150, 36), 1),
    Case("tiles", (19, 10), 1),
    Case("tiles", (23, 45, 3), 1),
    Case("strided", (37, 333), 0),
    Case("strided", (3, 4, 5, 67), (0, 2)),
    Case("strided", (20_001, 3), 0, split=True),
    Case("strided", (70, 90), 1, step=2),
    Case("strided", (6, 70, 49), (0, 2)),
    Case("columns", (5, 37, 96), 0, swapped=(1, 2)),
    Case("rows", (37, 36, 8), 2, swapped=(0, 1)),
    Case("strided", (37, 35, 5), 2, swapped=(0, 1)),
]
TAPERED = Case("rows", (8, 4_000_000), 1, split=True)  # so large that its last parts are short


@st.composite
def layouts(draw, longest=40, most_elements=20_000):
    """(shape, strides, offset, dim): permuted, padded, stepped and expanded, of any rank."""
    sizes = st.sampled_from([1, 2, 3, 8, 16, 24, 259]) | st.integers(0, longest)
    shape = draw(
        st.lists(sizes, max_size=5).filter(lambda s: torch.Size(s).numel() <= most_elements)
    )
    order = list(reversed(range(len(shape))))
    dense = draw(st.booleans())
    if draw(st.booleans()):
        order = draw(st.permutations(order))
    strides, stride = [0] * len(shape), 1
    for d in order:
        step, padding = (1, 0) if dense else draw(st.sampled_from([(1, 0), (1, 8), (2, 1), (0, 0)]))
        strides[d] = stride * step
        stride = max(stride, strides[d] * shape[d]) + padding
    axes = st.integers(-len(shape), len(shape) - 1) if shape else st.just(0)
    dim = draw(axes | st.none() | st.lists(axes, unique_by=lambda d: d % max(len(shape), 1)))
    return shape, strides, draw(st.sampled_from([0, 0, 0, 1, 4])), dim


def strided_tensor(shape, strides, offset, dtype, device):
    span = sum(max(n - 1, 0) * s for n, s in zip(shape, strides, strict=True))
    generator = torch.Generator(device).manual_seed(span)
    storage = 2 * torch.randn(offset + span + 1, dtype=dtype, device=device, generator=generator)
    return storage.as_strided(shape, strides, offset)


@contextlib.contextmanager
def planned_as_large(large=True):
    """Give inputs small enough to test in numbers the thread shapes of large ones."""
    plan_cache.clear()
    with mock.patch.object(plan.sweep, "_SMALL", 0 if large else plan.sweep._SMALL):
        yield
    plan_cache.clear()


def views_of(**tensors):
    return {name: interfaces.describe_tensor(tensor, name)[1] for name, tensor in tensors.items()}


def forward_job(x, dim, form="none", dtype=None):
    """`x` is a view."""
    request = arguments.request(len(x.shape), dim, False, False, form)
    shape = operands.result_shape(x.shape, request.dims, False)
    out = operands.dense_view("out", dtype or x.dtype, shape)
    (job,) = passes.forward({"x": x, "out": out}, request)
    return job


def gpu_plan(shape, dim, dtype="float32", form="none", multiprocessors=132, target=None):
    """The job and the launches for a contiguous array, which need not exist."""
    job = forward_job(operands.dense_view("x", dtype, shape), dim, form, target)
    return job, plan.plan(job, multiprocessors)


def backward_job(dtype):
    shapes = {"x": (4, 64), "out": (4, 64), "incoming": (64,)}
    views = {name: operands.dense_view(name, dtype, shape) for name, shape in shapes.items()}
    (job,) = passes.backward(views, passes.Request((0,), False, 1, "none"))
    return job


def cpu_variant(kernel, dtype):
    job = backward_job(dtype) if kernel == "backward" else gpu_plan((4, 64), 0, dtype)[0]
    return cpu_plan.plan(job)[0].variant


def gpu_launches(x, dim, form="none"):
    return plan.plan(forward_job(views_of(x=x)["x"], dim, form), 132)


def assert_right(result, x, dim=0, keepdim=False, **options):
    assert result.shape == x.sum(dim, keepdim).shape
    assert reference.sum_error(result, x, dim, **options) <= 1


def assert_right_gradient(result, x, incoming, dim=0, approximate="none", mean=False):
    weight = incoming.double().reshape(x.sum(dim, keepdim=True).shape)
    if mean:
        weight = weight / max(x.numel() // max(weight.numel(), 1), 1)
    assert (result.shape, result.dtype) == (x.shape, x.dtype)
    assert reference.gradient_error(result, x, weight, approximate) <= 1
