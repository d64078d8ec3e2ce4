"""What a plan is: a kernel's variant, its grid and its arguments."""

from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

from ..core.jobs import OUT, Axis, Reduction, Terms, X, count, scaled
from ..core.operands import ITEMSIZE, PACKET, Operand, Role, ceil_div
from .tuning import Tuning

WARP = 32
SECTOR = 32  # bytes that memory moves at a time. Writing only a part of one is slow.

# The types of a kernel's arguments. `runtime.parameters` reads the labels.
Int32 = Annotated[int, "int32"]
Int64 = Annotated[int, "int64"]
Index = Annotated[int, "index"]  # as wide as the variant's `index_bits`
Real = Annotated[float, "real"]  # the type of the sums
Axes = Annotated[tuple[Axis, ...], "axes"]  # for `intrinsics.locate`


class Access(NamedTuple):
    """How a kernel reaches one operand. `common.reader` has the ways."""

    role: Role
    dtype: str
    way: str = "wide"
    held: bool = False  # it is constant along the reduced axes, so a thread reads it once
    streamed: bool = False  # it is used once, and must not push gathered rows out of the cache


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled. No size is."""

    family: str
    terms: Terms
    accesses: tuple[Access, ...]  # one for each operand that the kernel has an address for
    width: int = 1  # elements in a load
    lanes: int = 1  # slots that a thread owns
    depth: int = 1  # steps whose loads are in flight together
    index_bits: int = 64
    ranks: tuple[int, ...] = ()  # the number of axes in each group
    slot_outputs: int = 1  # outputs that one load adds to
    full_patch: bool = False  # a transposing kernel's patch has the one shape that `lanes` gives

    @property
    def source(self) -> str:
        return self.accesses[X].dtype

    @property
    def target(self) -> str:
        return self.accesses[OUT].dtype

    def has(self, role: Role) -> bool:
        return any([access.role == role for access in self.accesses])

    def position(self, role: Role) -> int:
        return [access.role for access in self.accesses].index(role)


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
        size = ITEMSIZE[self.operands[X].dtype]
        width = PACKET if variant.family == "tiles" else variant.width * size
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


def wide_accesses(operands: Iterable[Operand]) -> tuple[Access, ...]:
    return tuple([Access(operand.role, operand.dtype) for operand in operands])


def way_to_read(operand: Operand, width: int, stride: int, others: Iterable[int]) -> str:
    """For loads of `width` elements that lie `stride` apart, and are `others` from one another."""
    if width == 1 or stride == 0:
        return "repeat"
    size = ITEMSIZE[operand.dtype]
    is_wide = stride == size and all_multiples([operand.phase, *others], min(PACKET, width * size))
    return "wide" if is_wide else "gather"


def all_multiples(offsets: Iterable[int], unit: int) -> bool:
    aligned = True
    for offset in offsets:
        aligned &= offset % unit == 0
    return aligned


def reduction_accesses(
    job: Reduction, x_way: str, width: int, axes: tuple[Axis, ...], aligned: bool
) -> tuple[Access, ...]:
    """For loads along the first of `axes`. Unless `aligned`, only those like x's are wide."""
    x, out, *further = job.operands
    accesses = [Access(x.role, x.dtype, x_way), Access(out.role, out.dtype)]
    for k, operand in enumerate(further, len(accesses)):
        along, *others = [axis.strides[k] for axis in axes]
        way = way_to_read(operand, width, along, others)
        if way == "wide" and not aligned:
            way = "gather"
        if way == "gather" and x_way == "wide" and _lies_as_x(job, k):
            way = "wide"
        # A sum of one term gains nothing by holding, and so needs no kernel of its own.
        held = not any([axis.strides[k] for axis in job.reduced]) and bool(count(job.reduced) > 1)
        accesses.append(Access(operand.role, operand.dtype, way, held))
    return tuple(accesses)


def _lies_as_x(job: Reduction, k: int) -> bool:
    x, operand = job.operands[X], job.operands[k]
    alike = (operand.dtype, operand.phase) == (x.dtype, x.phase)
    return alike and all([strides[k] == strides[X] for _, strides in job.kept + job.reduced])


def in_units_of(width: int, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    size, strides = axes[0]
    return (Axis(ceil_div(size, width), scaled(strides, width)), *axes[1:])


def padded(axes: tuple[Axis, ...], rank: int) -> tuple[Axis, ...]:
    """With axes of size 1 added, so that a batch of one needs no kernel of its own."""
    return axes + (Axis(1, (0,) * len(axes[0].strides)),) * (rank - len(axes))


def index_bits(positions: int, axes: tuple[Axis, ...], tuning: Tuning) -> int:
    """32 where the count and every stride fit. Offsets, their products, always have 64 bits."""
    numbers = [positions, *[abs(stride) for axis in axes for stride in axis.strides]]
    return 32 if all(number < tuning.index_limit for number in numbers) else 64
