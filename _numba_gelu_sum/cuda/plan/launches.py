"""What a plan is: a kernel's variant, its grid and its arguments."""

from typing import Annotated, Any, NamedTuple

from ...core.jobs import OUT, Axis, Reduction, Term, X
from ...core.operands import ITEMSIZE, PACKET, Operand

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
    reads: tuple[Read, ...] = ()
    slot_outputs: int = 1  # outputs that one load adds to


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


def index_bits(positions: int, axes: tuple[Axis, ...]) -> int:
    """32 where the count and every stride fit. Offsets, their products, always have 64 bits."""
    for axis in axes:
        positions = max(positions, *map(abs, axis.strides))
    return 32 if positions < _INT32_LIMIT else 64
