"""Where the elements of an array lie. Strides and offsets are in bytes."""

import math
from collections.abc import Container, Iterable, Sequence
from enum import StrEnum
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from .symbolic import call, specialised

FLOATS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_INTEGERS = {f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)}
ITEMSIZE = {**FLOATS, **_INTEGERS, "bool": 1}  # only a weight may be other than a float
PACKET = 16  # bytes in the widest load


class Role(StrEnum):
    """What an array means to a job. `numerics.terms` has the formulas."""

    X = "x"
    OUT = "out"
    STORED = "stored"  # the second result of a job that both sums and stores
    WEIGHT = "weight"
    BIAS = "bias"
    INCOMING = "incoming"  # the gradient of the forward pass's result
    SCALE = "scale"  # no array, but a number that multiplies each term
    TOTAL = "total"  # the sum of a weighted mean's weights, which divides each term
    DIVISOR = "divisor"  # the same, where it divides the finished sum
    CENTRE = "centre"  # a weighted mean's own value
    GAIN = "gain"  # what GELU is rescaled by
    SHIFT = "shift"  # what is then added; in a backward pass, the statistic's gradient
    NORM = "norm"  # the statistic, where it is one
    GROUPS = "groups"  # the offsets that cut a job's rows into sums
    ORDER = "order"  # the edge that each row stands for
    SOURCE = "source"  # an edge's row of x
    INDEX = "index"  # an edge's segment, which is its row of the forward pass's result
    OFFSETS = "offsets"  # of those segments: they give their lengths, and stand in for an index
    VERDICTS = "verdicts"  # bytes in the host's memory, where a check says what it found
    PIECES = "pieces"  # the partial sums of the segments that cross a seam
    RECORDS = "records"  # which segments those are


class View(NamedTuple):
    """An array's layout. It holds no address, so one plan serves every array laid out alike."""

    array: str  # names the address that each call supplies: an argument, or scratch
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    phase: int = 0  # the first element's address, modulo PACKET
    offset: int = 0  # from the supplied address to the first element


class Operand(NamedTuple):
    """An array's part in a job. Its strides are in the job's axes; the rest is as in a `View`."""

    role: Role
    array: str
    dtype: str
    phase: int = 0
    offset: int = 0

    def moved(self, distance: int) -> "Operand":
        return self._replace(phase=(self.phase + distance) % PACKET, offset=self.offset + distance)


def ceil_div(a: int, b: int) -> int:
    return a if type(b) is int and b == 1 else (a - 1) // b + 1  # a trace can tell its least value


def floor_power_of_two(n: int) -> int:
    """At least 1."""
    return 1 << (n >> 1).bit_length()


def ceil_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def alignment(most: int, *offsets: int) -> int:
    """The largest power of two, up to `most`, that divides them all."""
    return specialised(call(math.gcd, most, *offsets))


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
    """A contiguous array as any allocator returns it: aligned to a packet."""
    return View(array, dtype, shape, dense_strides(shape, ITEMSIZE[dtype]))


def broadcast(view: View, rank: int) -> View:
    """With x's rank, and stride 0 wherever it has size 1."""
    strides = [0 if size == 1 else view.strides[d] for d, size in enumerate(view.shape)]
    added = rank - len(strides)
    shape = (1,) * added + view.shape
    return View(view.array, view.dtype, shape, (0,) * added + (*strides,), view.phase, view.offset)


def extent(view: View) -> tuple[int, int]:
    """Where the elements' bytes start and end, counted from the first element."""
    if 0 in view.shape:
        return 0, 0
    start, end = 0, ITEMSIZE[view.dtype]
    if is_dense(view.shape, view.strides, end):  # a product that a trace has already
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
