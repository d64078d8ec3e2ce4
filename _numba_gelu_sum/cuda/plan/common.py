"""What a plan is, and how its numbers are packed for a kernel."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ...core.jobs import ITEMSIZE, PACKET, Axis, Reduction, accumulator, ceil_div, count

WARP = 32
FEW_THREADS = 128  # a small block frees its registers sooner
_INT32_LIMIT = (1 << 31) - (1 << 27)  # leaves room for indices that overshoot by a block


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled. No size is."""

    family: str
    source: str
    other: str  # the dtype of the result, or of the incoming gradient
    form: str
    width: int = 1  # elements in a load
    lanes: int = 1  # slots that a thread owns
    depth: int = 1  # steps whose loads are in flight together
    index_bits: int = 64
    ranks: tuple[int, ...] = ()
    reads: tuple[str, ...] = ()


class Launch(NamedTuple):
    variant: Variant
    grid: tuple[int, int]
    block: tuple[int, int]
    shared_bytes: int
    arguments: tuple[Any, ...]  # NumPy scalars, in tuples as the kernel takes them
    pointer_slots: tuple[int, ...] = (0, 1)  # the arguments that get x, out and incoming
    x_offset: int = 0
    out_offset: int = 0

    @property
    def parts(self) -> int:
        return self.grid[1]

    def describe(self) -> dict[str, str]:
        variant = self.variant
        width = PACKET if variant.family == "tiles" else variant.width * ITEMSIZE[variant.source]
        return {
            "kernel": "plain (gelu_sum_kernel)" if variant.family == "plain" else variant.family,
            "grid": "{} x {} blocks of {} x {} threads".format(*self.grid, *self.block),
            "load width": f"{width} bytes",
        }


def inner_outputs(job: Reduction) -> int:
    """The outputs that lie between one term of a sum and the next."""
    return count(axis for axis in job.kept if 0 < axis.stride < job.reduced[0].stride)


def transposes(job: Reduction) -> bool:
    """Whether outputs that are neighbours in x lie apart in the result."""
    return any(abs(axis.out_stride) < abs(job.kept[0].out_stride) for axis in job.kept)


def reduction_launch(
    job: Reduction,
    variant: Variant,
    grid: tuple[int, int],
    block: tuple[int, int],
    shared_bytes: int,
    arguments: tuple[Any, ...],
) -> Launch:
    """A launch of kernel(x, out, *arguments, repeats, divisor)."""
    scale = real(job.repeats, job.source), real(job.divisor, job.source)
    arguments = (np.int64(0), np.int64(0), *arguments, *scale)
    return Launch(
        variant, grid, block, shared_bytes, arguments, (0, 1), job.x_offset, job.out_offset
    )


def index_bits(*groups: tuple[Axis, ...], scale: int = 1) -> int:
    """32 where every count and stride fits. Offsets, their products, always have 64 bits."""
    strides = (abs(s) for axes in groups for axis in axes for s in axis[1:])
    packed = (abs(axes[0].out_stride) * scale for axes in groups)
    return 32 if max(*map(count, groups), *strides, *packed) < _INT32_LIMIT else 64


def integer(value: int, bits: int) -> Any:
    return (np.int32 if bits == 32 else np.int64)(value)


def real(value: float, dtype: str) -> Any:
    return getattr(np, accumulator(dtype))(value)


def pack(axes: Iterable[Axis], bits: int) -> tuple[tuple[Any, ...], ...]:
    """Axes for `intrinsics.locate`, which takes n // size as high_half(2n * magic) >> shift."""
    packed = []
    for size, stride, out_stride in axes:
        shift = (max(size, 1) - 1).bit_length()
        magic = ceil_div(1 << bits - 1 + shift, max(size, 1)) - (1 << bits)  # as a signed number
        packed.append(tuple(integer(v, bits) for v in (size, magic, shift, stride, out_stride)))
    return tuple(packed)
