"""Inputs and checks that several test files share."""

import contextlib
import math
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from properties import st

import numba_gelu_sum  # noqa: F401 (registers the operators)
from _numba_gelu_sum.core.layout import dense_view, result_shape
from _numba_gelu_sum.cpu import backend as cpu_backend
from _numba_gelu_sum.cuda import planner
from _numba_gelu_sum.cuda.tuning import Tuning
from _numba_gelu_sum.frontend import backends, checks, library, plan_cache
from _numba_gelu_sum.frontend.tensors import describe_tensor
from _numba_gelu_sum.ops import reduce as reduce_op
from benchmarks import reference

OPS = torch.ops.numba_gelu_sum
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


def thorough(*values):
    """A slow variation, as one that compiles kernels of its own."""
    return pytest.param(*values, marks=pytest.mark.thorough)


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
    Case("strided", (37, 35, 2), 2, swapped=(0, 1)),
]
SMALL_OF_EACH = [FAMILIES[i] for i in (0, 3, 4, 10, 14, 15, 18)]
# In a half type, and planned as large. A `split` one has its rows widened.
AWKWARD = [
    Case("shifted", (5, 1031), 0),
    Case("shifted", (1, 7, 45), 0, offset=3),
    Case("shifted", (3, 40, 37), 1),
    Case("shifted", (2, 3, 5, 32), (0, 2), offset=1),
    Case("shifted", (6403, 3), 0, split=True, offset=1),
    Case("columns", (6405, 5), 0, split=True),
    Case("columns", (2, 3204, 6), 1, split=True),
    Case("rows", (9, 37, 8), (0, 2)),
    Case("strided", (40, 19, 3), (0, 2)),
]
# Likewise. The first three have full patches, and the others patches that are cut to fit.
TRANSPOSED = [
    Case("transposing", (5, 32, 119), 0, swapped=(1, 2)),
    Case("transposing", (2, 2, 32, 2, 64), (0, 3), swapped=(2, 4), offset=1),
    Case("transposing", (2, 32, 128), 0, swapped=(1, 2)),
    Case("transposing", (3, 35, 67), 0, swapped=(1, 2)),
    Case("transposing", (3, 701, 3), 0, swapped=(1, 2)),
    Case("transposing", (3, 9, 482), 0, swapped=(1, 2)),
    Case("transposing", (2, 66, 72), 0, swapped=(1, 2)),
]
# Its grad_output is used often enough to be copied into x's order.
REORDERED = Case("transposing", (2, 16, 12, 67), 1, swapped=(2, 3))
LONG_ROWS = Case("rows", (8, 4_000_000), 1, split=True)  # its last parts are short


@st.composite
def layouts(draw, longest=40, most_elements=20_000):
    """(shape, strides, offset, dim): permuted, padded, stepped and expanded, of any rank."""
    sizes = st.sampled_from([1, 2, 3, 8, 16, 24, 259]) | st.integers(0, longest)
    shape = draw(
        st.lists(sizes, max_size=5).filter(
            lambda shape: math.prod(size or 1 for size in shape) <= most_elements
        )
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


@st.composite
def broadcasts(draw, shape):
    """(shape, strides, offset) of an operand that broadcasts to `shape`."""
    shape = [draw(st.sampled_from([size, 1])) for size in shape[draw(st.integers(0, 1)) :]]
    strides, stride = [0] * len(shape), 1
    plain = draw(st.booleans())
    for d in reversed(range(len(shape))) if plain else draw(st.permutations(range(len(shape)))):
        strides[d] = stride * (1 if plain else draw(st.sampled_from([1, 1, 2, 0])))
        stride = max(stride, strides[d] * shape[d])
    return shape, strides, 0 if plain else draw(st.sampled_from([0, 1]))


@st.composite
def weighted_layouts(draw, **sizes):
    """A layout, and one each for a weight and a bias, of which one may be None."""
    layout = draw(layouts(**sizes))
    weight, bias = draw(broadcasts(layout[0])), draw(broadcasts(layout[0]))
    return layout, *draw(st.sampled_from([(weight, None), (weight, bias), (None, bias)]))


def weights(shape, dtype, device):
    """Of one sign, and a third of them zero."""
    drawn = (3 * torch.rand(shape, device=device) + 1) * (torch.rand(shape, device=device) > 1 / 3)
    return drawn.to(dtype)


def weighted_tensors(drawn, dtype, weight_dtype, device):
    """x, dim, weight and bias for what `weighted_layouts` drew."""
    (*where, dim), weight, bias = drawn
    if weight:
        room = strided_tensor(*weight, torch.float32, device).untyped_storage().nbytes() // 4
        weight = weights(room, weight_dtype, device).as_strided(*weight)
    bias = bias and strided_tensor(*bias, dtype, device)
    return strided_tensor(*where, dtype, device), dim, weight, bias


def operand_shapes(case):
    """Shapes that vary along all of a case's axes, along the reduced ones, and along the kept."""
    shape = case.tensor(torch.float16, "cpu").shape
    reduced = [case.dim] if isinstance(case.dim, int) else case.dim
    return {
        "all": tuple(shape),
        "reduced": tuple(n if d in reduced else 1 for d, n in enumerate(shape)),
        "kept": tuple(1 if d in reduced else n for d, n in enumerate(shape)),
    }


_changes = {}


def tuning(multiprocessors=132):
    return Tuning(multiprocessors)._replace(**_changes)


@contextlib.contextmanager
def tuned(**changes):
    """Plan with other thresholds, on the GPU too if there is one."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.dict(_changes, changes))
        if torch.cuda.is_available():
            gpu = backends.gpu(0)
            patches.enter_context(mock.patch.object(gpu, "tuning", gpu.tuning._replace(**changes)))
        plan_cache.clear()
        patches.callback(plan_cache.clear)
        yield


def planned_as_large(large=True, **changes):
    """Give inputs that are small enough to test in numbers the plans of large ones.

    False gives them those of medium ones, and None leaves them their own.
    """
    if large is None:
        return tuned(**changes)
    sizes = ["small_elements", "cached_elements", "far_outputs"]
    sizes += ["patch_outputs", "patch_outputs_per_step"]
    return tuned(**dict.fromkeys(sizes if large else [], 0), general_elements=0, **changes)


def cuda_plan(job, multiprocessors=132):
    return planner.plan(job, tuning(multiprocessors))


def cuda_fuses(job):
    return planner.fuses(job, tuning())


class PlanningBackend:
    """Keeps its launches, and compiles nothing."""

    def __init__(self, plan):
        self.plan, self.launches, self.run = plan, [], None

    def load(self, launch, sources):
        self.launches.append(launch)


def options_for(rank, dim, mean=False, form="none", empty=math.nan):
    return reduce_op.ReduceOptions(
        None if mean else 1, checks.checked_axes(dim, rank), False, form, empty
    )


def forget_tangents():
    """An operator that has met a dual tensor never again skips the dispatcher."""
    for operator in library.OPERATORS:
        operator.may_repeat = True


def views_of(**tensors):
    return {name: describe_tensor(tensor, name)[1] for name, tensor in tensors.items()}


def forward_job(x, dim, form="none", dtype=None):
    """`x` is a view."""
    request = options_for(len(x.shape), dim, form=form)
    shape = result_shape(x.shape, request.dim, False)
    out = dense_view("out", dtype or x.dtype, shape)
    (job,) = reduce_op.forward_jobs({"x": x, "out": out}, request, cuda_fuses)
    return job


def gpu_plan(shape, dim, dtype="float32", form="none", multiprocessors=132, target=None):
    """The job and the launches for a contiguous array, which need not exist."""
    job = forward_job(dense_view("x", dtype, shape), dim, form, target)
    return job, cuda_plan(job, multiprocessors)


def backward_job(dtype):
    shapes = {"x": (4, 64), "out": (4, 64), "grad_output": (64,)}
    views = {name: dense_view(name, dtype, shape) for name, shape in shapes.items()}
    (job,) = reduce_op.backward_jobs(
        views, reduce_op.ReduceOptions(1, (0,), False, "none"), "x", cuda_fuses
    )
    return job


def cpu_variant(kernel, dtype):
    job = backward_job(dtype) if kernel == "backward" else gpu_plan((4, 64), 0, dtype)[0]
    return cpu_backend.plan_job(job)[0].loops[0]


def gpu_launches(x, dim, form="none"):
    return cuda_plan(forward_job(views_of(x=x)["x"], dim, form))


def assert_right(result, x, dim=0, keepdim=False, **options):
    assert result.shape == x.sum(dim, keepdim).shape
    assert reference.sum_error(result, x, dim, **options) <= 1


def assert_right_gradient(result, x, grad_output, dim=0, approximate="none", **options):
    like = options.get(options.get("of"), x)
    assert (result.shape, result.dtype) == (like.shape, like.dtype)
    assert (
        reference.gradient_error(result, x, grad_output, dim, approximate=approximate, **options)
        <= 1
    )


def assert_right_with_gradients(function, x, dim, weight=None, bias=None, **options):
    """The result, and the gradient of each input that can have one."""
    inputs = {"x": x, "weight": weight, "bias": bias}
    floats = {
        n: t.requires_grad_() for n, t in inputs.items() if t is not None and t.is_floating_point()
    }
    result = function(x, dim, weight=weight, bias=bias, **options)
    keepdim = options.pop("keepdim", False)
    options |= {"weight": weight, "bias": bias, "mean": "mean" in function.__name__}
    assert result.dtype == x.dtype
    assert_right(result, x, dim, keepdim, **options)
    options.pop("empty", None)
    grad_output = torch.randn_like(result)
    gradients = torch.autograd.grad(result, list(floats.values()), grad_output)
    for name, gradient in zip(floats, gradients, strict=True):
        assert_right_gradient(gradient, x, grad_output, dim, of=name, **options)
