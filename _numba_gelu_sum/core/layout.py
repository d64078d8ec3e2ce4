"""Where the elements of an array lie. Strides and offsets are in bytes.

A `View` is an array's layout without its address. An `Operand` is an array as one job sees it (see
`jobs`), and its `Role` says what it means to that job. Sizes and strides may be `symbolic`.
"""

import math
from collections.abc import Container, Iterable, Sequence
from enum import StrEnum
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from .symbolic import call, specialised

FLOATS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_INTEGERS = {f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)}
ITEMSIZE = {**FLOATS, **_INTEGERS, "bool": 1}  # Only weights and indices may be other than floats.
VECTOR_BYTES = 16  # bytes in the widest load
Shape = tuple[int, ...]


class Role(StrEnum):
    """What an array means to a job. `numerics.terms` has the formulas."""

    X = "x"
    OUT = "out"
    STORED = "stored"  # the second result of a job that both sums and stores
    WEIGHT = "weight"
    BIAS = "bias"
    GRAD_OUTPUT = "grad_output"  # the gradient of the forward pass's result
    ALPHA = "alpha"  # a number, not an array, that multiplies each term
    WEIGHT_SUM = "weight_sum"  # the sum of a weighted mean's weights, which divides each term
    DIVISOR = "divisor"  # a sum of weights that divides the finished sum instead
    MEAN = "mean"  # a weighted mean's own value
    SCALE = "scale"  # what GELU is rescaled by
    SHIFT = "shift"  # what is added after the scale; in a backward pass, the statistic's gradient
    NORM = "norm"  # a rescaling's statistic, when that is a norm
    SUM_OFFSETS = "sum_offsets"  # the offsets that cut a job's rows into sums
    ORDER = "order"  # the edge that each row stands for
    SOURCE = "source"  # an edge's row of x
    INDEX = "index"  # an edge's segment, which is its row of the forward pass's result
    OFFSETS = "offsets"  # the segments' bounds, which give their lengths or stand in for an index
    STATUS = "status"  # bytes in the host's memory, where a check says what it found
    PARTIAL_SUMS = "partial_sums"  # the sums of segments that cross a seam: see `jobs.seam_bytes`
    SEAMS = "seams"  # which segment crosses each seam


class View(NamedTuple):
    """An array's layout. It holds no address, so one plan serves every array laid out alike."""

    array: str  # the name of the address that each call supplies: an argument, or scratch
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int = 0  # the first element's address, modulo VECTOR_BYTES
    offset: int = 0  # the distance from the supplied address to the first element


class Operand(NamedTuple):
    """An array's part in a job. Its strides are in the job's axes; the rest is as in a `View`."""

    role: Role
    array: str
    dtype: str
    misalignment: int = 0
    offset: int = 0

    def moved(self, distance: int) -> "Operand":
        """The operand that starts `distance` bytes further on."""
        return self._replace(
            misalignment=(self.misalignment + distance) % VECTOR_BYTES,
            offset=self.offset + distance,
        )


def ceil_div(a: int, b: int) -> int:
    # In this form, unlike -(-a // b), a trace can work out the result's lower bound.
    return a if type(b) is int and b == 1 else (a - 1) // b + 1


def floor_power_of_two(n: int) -> int:
    """The largest power of two that is at most n, or 1 if n is 0."""
    return 1 << (n >> 1).bit_length()


def ceil_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def alignment(limit: int, *offsets: int) -> int:
    """The largest power of two, up to `limit`, that divides all the offsets."""
    return specialised(call(math.gcd, limit, *offsets))


def accumulator(dtype: str) -> str:
    """The type in which elements of `dtype` are added up."""
    return "float64" if dtype == "float64" else "float32"


def working_dtype(x: View, arrays: Iterable[View]) -> str:
    """The dtype whose accuracy and range a pass keeps: x's, unless any of its arrays is float64."""
    return "float64" if "float64" in [view.dtype for view in arrays] else x.dtype


def result_shape(shape: Sequence[int], dims: Container[int], keepdim: bool) -> tuple[int, ...]:
    if keepdim:
        return tuple([1 if d in dims else size for d, size in enumerate(shape)])
    return tuple([size for d, size in enumerate(shape) if d not in dims])


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    sizes = [size or 1 for size in shape] if 0 in shape else shape
    return (*accumulate(sizes[::-1], mul, initial=itemsize),)[-2::-1]


def dense_view(array: str, dtype: str, shape: tuple[int, ...]) -> View:
    """A contiguous array as any allocator returns it: aligned to a vector."""
    return View(array, dtype, shape, dense_strides(shape, ITEMSIZE[dtype]))


def broadcast(view: View, rank: int) -> View:
    """The view with leading axes added up to `rank`, and stride 0 wherever it has size 1."""
    strides = [0 if size == 1 else view.strides[d] for d, size in enumerate(view.shape)]
    added = rank - len(strides)
    shape = (1,) * added + view.shape
    return View(
        view.array, view.dtype, shape, (0,) * added + (*strides,), view.misalignment, view.offset
    )


def extent(view: View) -> tuple[int, int]:
    """Where the elements' bytes start and end, counted from the first element."""
    if 0 in view.shape:
        return 0, 0
    start, end = 0, ITEMSIZE[view.dtype]
    if is_dense(view.shape, view.strides, end):  # A trace can reuse this product.
        return 0, math.prod(view.shape) * end
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size > 1 and stride < 0:
            start += (size - 1) * stride
        else:
            end += (size - 1) * stride
    return start, end


def is_dense(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether the elements fill one stretch of memory, with the axes in any order."""
    expected = itemsize
    for stride, size in sorted([(strides[d], size) for d, size in enumerate(shape) if size > 1]):
        if stride != expected:
            return False
        expected *= size
    return True


def strides_like(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """The strides, in elements, that `torch.empty_like` gives, in a form that can be traced.

    A dense tensor keeps its strides. Any other keeps the order of its axes, and loses its gaps.
    """
    if 0 in shape or is_dense(shape, strides, 1):
        return strides
    inner_first = [*reversed(range(len(shape)))]
    for end in range(1, len(shape)):  # This is an insertion sort that skips expanded axes.
        at = end
        for place in reversed(range(end)):
            moving, other = inner_first[at], inner_first[place]
            if strides[moving] == 0 or strides[other] == 0:
                continue
            if strides[moving] > strides[other]:
                break
            if strides[moving] < strides[other] or shape[moving] < shape[other]:
                inner_first[place], inner_first[at], at = moving, other, place
    result, stride = [0] * len(shape), 1
    for d in inner_first:
        result[d], stride = stride, stride * shape[d]
    return tuple(result)
