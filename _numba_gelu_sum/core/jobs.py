"""Shapes and strides become a few merged axes. Plain integers only; strides are bytes."""

import math
from collections.abc import Iterable
from typing import NamedTuple

ITEMSIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
PACKET = 16  # bytes in the widest load; plans depend on addresses only modulo this


class View(NamedTuple):
    """Where the elements of an array are."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


class Request(NamedTuple):
    """What the caller asked for, checked."""

    dims: tuple[int, ...]
    keepdim: bool
    divisor: int | None  # 1 for a sum; None for the number of terms
    form: str


class Axis(NamedTuple):
    size: int
    stride: int
    out_stride: int = 0


class Reduction(NamedTuple):
    """out[kept] = repeats * sum(term(x[kept, reduced])) / divisor.

    Both groups hold at least one axis, smallest stride first, and no stride of x is negative.
    """

    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    source: str
    target: str
    form: str  # "none", "tanh", or "identity" to add up partial sums
    repeats: int = 1
    divisor: int = 1
    x_offset: int = 0  # from the array's pointer to where the axes start
    out_offset: int = 0
    x_phase: int = 0  # the address of that start, modulo PACKET
    out_phase: int = 0


class Operand(NamedTuple):
    """An input of the backward pass, with axes in the memory order of the result."""

    axes: tuple[Axis, ...]
    dtype: str
    phase: int


class Gradient(NamedTuple):
    """out[i] = scale * incoming[i] * gelu'(x[i]) for a dense, aligned out."""

    x: Operand
    incoming: Operand
    form: str
    scale: float


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def count(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def accumulator(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def result_shape(shape: tuple[int, ...], dims: Iterable[int], keepdim: bool) -> tuple[int, ...]:
    if keepdim:
        return tuple(1 if d in dims else size for d, size in enumerate(shape))
    return tuple(size for d, size in enumerate(shape) if d not in dims)


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(size, 1)
    return tuple(reversed(strides))


def dense_view(shape: tuple[int, ...], dtype: str) -> View:
    """A contiguous array as any allocator returns it: aligned to a packet."""
    return View(0, shape, dense_strides(shape, ITEMSIZE[dtype]), dtype)


def merge(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Join each axis to the one before it where one stride walks both."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 0:
            return (Axis(0, 0),)
        if axis.size == 1:
            continue
        size, stride, out_stride = merged[-1] if merged else (0, 0, 0)
        if merged and (axis.stride, axis.out_stride) == (size * stride, size * out_stride):
            merged[-1] = Axis(size * axis.size, stride, out_stride)
        else:
            merged.append(axis)
    return tuple(merged) or (Axis(1, 0),)


def reduction(x: View, out: View, request: Request) -> Reduction:
    kept, reduced = [], []
    x_offset = out_offset = 0
    repeats = 1
    out_strides = _broadcast_strides(out, len(x.shape), request)
    for d, (size, stride, out_stride) in enumerate(
        zip(x.shape, x.strides, out_strides, strict=True)
    ):
        if stride < 0:
            x_offset += (size - 1) * stride
            out_offset += (size - 1) * out_stride
            stride, out_stride = -stride, -out_stride
        if d not in request.dims:
            kept.append(Axis(size, stride, out_stride))
        elif stride == 0 and size > 0:
            repeats *= size
        else:
            reduced.append(Axis(size, stride))

    divisor = request.divisor
    if divisor is None:
        repeats, divisor = 1, count(reduced)
    return Reduction(
        merge(sorted(kept, key=_memory_order)),
        merge(sorted(reduced, key=_memory_order)),
        x.dtype,
        out.dtype,
        request.form,
        repeats,
        divisor,
        x_offset,
        out_offset,
        (x.pointer + x_offset) % PACKET,
        (out.pointer + out_offset) % PACKET,
    )


def gradient(x: View, incoming: View, out: View, request: Request) -> Gradient:
    order = sorted(range(len(x.shape)), key=lambda d: out.strides[d])

    def operand(view: View, strides: tuple[int, ...]) -> Operand:
        axes = merge(Axis(x.shape[d], strides[d]) for d in order)
        return Operand(axes, view.dtype, view.pointer % PACKET)

    divisor = request.divisor
    if divisor is None:
        divisor = math.prod(x.shape[d] for d in request.dims)
    spread = _broadcast_strides(incoming, len(x.shape), request)
    return Gradient(
        operand(x, x.strides), operand(incoming, spread), request.form, 1 / max(divisor, 1)
    )


def partial_bytes(job: Reduction) -> int:
    """The scratch that one part of a split reduction fills."""
    return count(job.kept) * ITEMSIZE[accumulator(job.source)]


def most_parts(job: Reduction) -> int:
    """How far a reduction may be split within the memory promise, with room for rounding."""
    x_bytes = count(job.kept) * count(job.reduced) * ITEMSIZE[job.source]
    return max(1, max(4 << 20, x_bytes // 200) // partial_bytes(job))


def split(job: Reduction, parts: int) -> tuple[Reduction, Reduction]:
    """Two passes: into `parts` dense arrays of partial sums, and from those into the result."""
    partial = accumulator(job.source)
    sizes = tuple(axis.size for axis in job.kept)
    dense = dense_strides(sizes[::-1], ITEMSIZE[partial])[::-1]
    first = job._replace(
        kept=tuple(a._replace(out_stride=s) for a, s in zip(job.kept, dense, strict=True)),
        target=partial,
        repeats=1,
        divisor=1,
        out_offset=0,
        out_phase=0,
    )
    second = job._replace(
        kept=merge(a._replace(stride=s) for a, s in zip(job.kept, dense, strict=True)),
        reduced=(Axis(parts, partial_bytes(job)),),
        source=partial,
        form="identity",
        x_offset=0,
        x_phase=0,
    )
    return first, second


def _memory_order(axis: Axis) -> tuple[bool, int]:
    # An expanded axis goes last, so that neighbours in the order are neighbours in memory.
    return axis.stride == 0, axis.stride


def _broadcast_strides(result: View, rank: int, request: Request) -> tuple[int, ...]:
    """The strides of an array of the result's shape along the axes of x: 0 where reduced."""
    if request.keepdim:
        return tuple(0 if d in request.dims else s for d, s in enumerate(result.strides))
    strides = iter(result.strides)
    return tuple(0 if d in request.dims else next(strides) for d in range(rank))
