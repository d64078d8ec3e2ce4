"""Where the elements of an array lie. Strides and offsets are in bytes."""

from collections.abc import Container, Sequence
from typing import NamedTuple

ITEMSIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
PACKET = 16  # bytes in the widest load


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

    role: str
    array: str
    dtype: str
    phase: int = 0
    offset: int = 0

    def moved(self, distance: int) -> "Operand":
        return self._replace(phase=(self.phase + distance) % PACKET, offset=self.offset + distance)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def accumulator(dtype: str) -> str:
    """The type in which elements of `dtype` are added up."""
    return "float64" if dtype == "float64" else "float32"


def result_shape(shape: Sequence[int], dims: Container[int], keepdim: bool) -> tuple[int, ...]:
    if keepdim:
        return tuple([1 if d in dims else size for d, size in enumerate(shape)])
    return tuple([size for d, size in enumerate(shape) if d not in dims])


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides: tuple[int, ...] = ()
    for size in shape[::-1]:
        strides = (itemsize, *strides)
        itemsize *= size or 1
    return strides


def dense_view(array: str, dtype: str, shape: tuple[int, ...]) -> View:
    """A contiguous array as any allocator returns it: aligned to a packet."""
    return View(array, dtype, shape, dense_strides(shape, ITEMSIZE[dtype]))


def extent(view: View) -> tuple[int, int]:
    """Where the elements' bytes start and end, counted from the first element."""
    start, end = 0, ITEMSIZE[view.dtype]
    for d, size in enumerate(view.shape):
        if size == 0:
            return 0, 0
        reach = (size - 1) * view.strides[d]
        if reach < 0:
            start += reach
        else:
            end += reach
    return start, end
