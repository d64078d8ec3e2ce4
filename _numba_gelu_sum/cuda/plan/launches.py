"""What a plan is: a kernel's variant, its grid and its arguments."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

from ...core.jobs import OUT, Axis, Reduction, Term, X, count, scaled
from ...core.operands import ITEMSIZE, PACKET, Operand, ceil_div

WARP = 32
FEW_THREADS = 128  # a small block frees its registers sooner
_INT32_LIMIT = (1 << 31) - (1 << 27)  # leaves room for indices that overshoot by a block

# The types of a kernel's arguments. `runtime.parameters` reads the labels.
Int32 = Annotated[int, "int32"]
Int64 = Annotated[int, "int64"]
Index = Annotated[int, "index"]  # as wide as the variant's `index_bits`
Real = Annotated[float, "real"]  # the type of the sums
Axes = Annotated[tuple[Axis, ...], "axes"]  # for `intrinsics.locate`


class Read(NamedTuple):
    """How a kernel reads one operand: see `kernels.operands`."""

    role: str
    dtype: str
    way: str
    held: bool = False  # it is constant along the reduced axes, so a thread reads it once


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled. No size is."""

    family: str
    term: Term
    source: str  # x's dtype
    target: str  # out's
    width: int = 1  # elements in a load
    lanes: int = 1  # slots that a thread owns
    depth: int = 1  # steps whose loads are in flight together
    index_bits: int = 64
    ranks: tuple[int, ...] = ()  # the number of axes in each group
    reads: tuple[Read, ...] = ()  # of the operands besides out; a reduction leaves out x too
    slot_outputs: int = 1  # outputs that one load adds to
    full_patch: bool = False  # a transposing kernel's patch has the one shape that `lanes` gives


class Launch(NamedTuple):
    variant: Variant
    operands: tuple[Operand, ...]
    grid: tuple[int, int]
    block: tuple[int, int]
    shared_bytes: int
    arguments: Any  # a named tuple of the family's own
    partial_bytes: int = 0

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
    outputs, next_term = 1, job.reduced[0].strides[X]
    for size, strides in job.kept:
        if 0 < strides[X] < next_term:
            outputs *= size
    return outputs


def transposes(job: Reduction) -> bool:
    """Whether outputs that are neighbours in x lie apart in the result."""
    first = abs(job.kept[0].strides[OUT])
    return any(abs(axis.strides[OUT]) < first for axis in job.kept)


def way_to_read(operand: Operand, width: int, stride: int, others: Iterable[int]) -> str:
    """For loads of `width` elements that lie `stride` apart, and are `others` from one another."""
    if width == 1 or stride == 0:
        return "repeat"
    size = ITEMSIZE[operand.dtype]
    aligned = math.gcd(operand.phase, *others) % min(PACKET, width * size) == 0
    return "wide" if stride == size and aligned else "gather"


def further_reads(
    job: Reduction, width: int, axes: tuple[Axis, ...], wide: bool
) -> tuple[Read, ...]:
    """For the operands after x and out, when a load runs along the first of `axes`.

    None is read `wide` if loads start at places that the plan does not know.
    """
    reads = []
    for k, operand in enumerate(job.operands[OUT + 1 :], OUT + 1):
        along, *others = [axis.strides[k] for axis in axes]
        way = way_to_read(operand, width, along, others)
        if way == "wide" and not wide:
            way = "gather"
        # A sum of one term gains nothing by holding, and so needs no kernel of its own.
        constant = count(job.reduced) > 1 and not any([axis.strides[k] for axis in job.reduced])
        reads.append(Read(operand.role, operand.dtype, way, constant or operand.role == "divisor"))
    return tuple(reads)


def in_units_of(width: int, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    size, strides = axes[0]
    return (Axis(ceil_div(size, width), scaled(strides, width)), *axes[1:])


def padded(axes: tuple[Axis, ...], rank: int) -> tuple[Axis, ...]:
    """With axes of size 1 added, so that a batch of one needs no kernel of its own."""
    return axes + (Axis(1, (0,) * len(axes[0].strides)),) * (rank - len(axes))


def index_bits(positions: int, axes: tuple[Axis, ...]) -> int:
    """32 where the count and every stride fit. Offsets, their products, always have 64 bits."""
    for axis in axes:
        positions = max(positions, *map(abs, axis.strides))
    return 32 if positions < _INT32_LIMIT else 64
