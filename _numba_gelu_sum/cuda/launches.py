"""What a planned launch holds, and how its arguments are laid out for the kernel.

A *tuned* kernel is any but the plain one. `sweep` defines slots, steps and items.
"""

import typing
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

from ..core.jobs import OUT, Axis, Reduction, Terms, X, count, scaled
from ..core.layout import ITEMSIZE, VECTOR_BYTES, Operand, Role, accumulator, ceil_div
from ..core.symbolic import maximum
from .tuning import Tuning

WARP = 32
SECTOR = 32  # Memory moves this many bytes at a time, and writing only some of them is slow.

# The types of a kernel's arguments. `parameter_types` reads the labels.
Int32 = Annotated[int, "int32"]
Int64 = Annotated[int, "int64"]
Index = Annotated[int, "index"]  # as wide as the variant's `index_bits`
Real = Annotated[float, "real"]  # the type of the sums
Axes = Annotated[tuple[Axis, ...], "axes"]  # passed in the form that `intrinsics.locate` takes


# ---- A launch ----


class Access(NamedTuple):
    """How a kernel reads or writes one operand. `common.operands` lists the modes."""

    role: Role
    dtype: str
    mode: str = "wide"
    invariant: bool = False  # It is constant along the reduced axes, so a thread reads it once.
    streamed: bool = False  # It is used once, and must not push gathered rows out of the cache.


class Variant(NamedTuple):
    """All that is fixed when a kernel is compiled. It holds no size, so it serves many shapes."""

    family: str
    terms: Terms
    accesses: tuple[Access, ...]  # one for each operand that the kernel has an address for
    width: int = 1  # elements in a load
    items: int = 1  # slots that a thread owns
    unroll: int = 1  # steps whose loads are in flight together
    index_bits: int = 64
    ranks: tuple[int, ...] = ()  # the number of axes in each group
    slot_outputs: int = 1  # outputs that one load adds to
    full_patch: bool = False  # whether a transposing kernel's patch has a shape fixed by `items`

    @property
    def x_dtype(self) -> str:
        return self.accesses[X].dtype

    @property
    def out_dtype(self) -> str:
        return self.accesses[OUT].dtype

    def has(self, role: Role) -> bool:
        return any([access.role == role for access in self.accesses])

    def position(self, role: Role) -> int:
        return [access.role for access in self.accesses].index(role)


class Launch(NamedTuple):
    """One run of one kernel, with everything but the operands' addresses."""

    variant: Variant
    operands: tuple[Operand, ...]
    grid: tuple[int, int]
    block: tuple[int, int]
    shared_bytes: int
    arguments: Any  # the named tuple that the family's kernel takes
    partial_bytes: int = 0  # the scratch that it shares with the other launches of its job

    @property
    def parts(self) -> int:
        return self.grid[1]

    def describe(self) -> dict[str, str]:
        variant = self.variant
        size = ITEMSIZE[self.operands[X].dtype]
        width = VECTOR_BYTES if variant.family == "tiles" else variant.width * size
        return {
            "kernel": "plain (gelu_sum_kernel)" if variant.family == "plain" else variant.family,
            "grid": "{} x {} blocks of {} x {} threads".format(*self.grid, *self.block),
            "load width": f"{width} bytes",
        }


# ---- Helpers for the families' plans ----


def inner_outputs(job: Reduction) -> int:
    """How many sums are interleaved in x, between one term of a sum and its next."""
    outputs, next_term = 1, job.reduced[0].strides[X]
    for size, strides in job.kept:
        if 0 < strides[X] < next_term:
            outputs *= size
    return outputs


def wide_accesses(operands: Iterable[Operand]) -> tuple[Access, ...]:
    return tuple([Access(operand.role, operand.dtype) for operand in operands])


def load_mode(operand: Operand, width: int, stride: int, others: Iterable[int]) -> str:
    """How to load `width` elements that lie `stride` apart, with `others` as the other strides."""
    if width == 1 or stride == 0:
        return "repeat"
    size = ITEMSIZE[operand.dtype]
    is_wide = stride == size and all_multiples(
        [operand.misalignment, *others], min(VECTOR_BYTES, width * size)
    )
    return "wide" if is_wide else "gather"


def all_multiples(offsets: Iterable[int], unit: int) -> bool:
    aligned = True
    for offset in offsets:
        aligned &= offset % unit == 0
    return aligned


def reduction_accesses(
    job: Reduction, x_mode: str, width: int, axes: tuple[Axis, ...], aligned: bool
) -> tuple[Access, ...]:
    """Each operand's access, for loads that run along the first of `axes`.

    Unless x's loads are `aligned`, another operand is read wide only if it is laid out as x is.
    """
    x, out, *further = job.operands
    accesses = [Access(x.role, x.dtype, x_mode), Access(out.role, out.dtype)]
    for k, operand in enumerate(further, len(accesses)):
        along, *others = [axis.strides[k] for axis in axes]
        mode = load_mode(operand, width, along, others)
        if mode == "wide" and not aligned:
            mode = "gather"
        if mode == "gather" and x_mode == "wide" and _is_laid_out_as_x(job, k):
            mode = "wide"
        is_constant = not any([axis.strides[k] for axis in job.reduced])
        # A sum of one term reads each operand once anyway, and so needs no variant of its own.
        invariant = is_constant and bool(count(job.reduced) > 1)
        accesses.append(Access(operand.role, operand.dtype, mode, invariant))
    return tuple(accesses)


def _is_laid_out_as_x(job: Reduction, k: int) -> bool:
    x, operand = job.operands[X], job.operands[k]
    alike = (operand.dtype, operand.misalignment) == (x.dtype, x.misalignment)
    return alike and all([strides[k] == strides[X] for _, strides in job.kept + job.reduced])


def in_units_of(width: int, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """The axes, with the first counted in loads of `width` elements."""
    size, strides = axes[0]
    return (Axis(ceil_div(size, width), scaled(strides, width)), *axes[1:])


def padded(axes: tuple[Axis, ...], rank: int) -> tuple[Axis, ...]:
    """Add axes of size 1 up to `rank`, so that a batch size of 1 needs no variant of its own."""
    return axes + (Axis(1, (0,) * len(axes[0].strides)),) * (rank - len(axes))


def index_bits(positions: int, axes: tuple[Axis, ...], tuning: Tuning) -> int:
    """32 if `positions` and all strides fit in that, or else 64. Byte offsets always have 64."""
    numbers = [positions, *[abs(stride) for axis in axes for stride in axis.strides]]
    return 32 if all(number < tuning.index_limit for number in numbers) else 64


# ---- The arguments as bytes ----

_CODES = {"int32": "i", "int64": "q", "float32": "f", "float64": "d"}


def parameters_of(launch: Launch) -> "Parameters | PlainParameters":
    return PlainParameters() if launch.variant.family == "plain" else Parameters(launch)


class Parameters:
    """Lays out a tuned kernel's (addresses, arguments), for every launch of one variant."""

    def __init__(self, example: Launch) -> None:
        self._bits = example.variant.index_bits
        self._no_addresses = (0,) * len(example.variant.accesses)
        groups = [at for at, value in enumerate(example.arguments) if isinstance(value, tuple)]
        self._groups = (groups[0], groups[-1] + 1) if groups else (0, 0)
        addresses, arguments = map(_codes, parameter_types(example))
        padding = "0q" if {*arguments} & {*"qd"} else ""  # A C struct is padded to its alignment.
        self.codes = addresses + arguments + padding  # the `struct` format of `values`
        self.address_slots = tuple(range(len(self._no_addresses)))  # in 64-bit words

    def values(self, launch: Launch) -> tuple[Any, ...]:
        """The numbers to pack, with 0 for each address. Fields of type `Axes` must be adjacent."""
        arguments, (first, end) = launch.arguments, self._groups
        values = self._no_addresses + arguments[:first]
        for axes in arguments[first:end]:
            for size, strides in axes[:-1]:
                values += division_by(size, self._bits) + strides
            values += axes[-1].size, 0, 0, *axes[-1].strides  # The last axis needs no division.
        return *values, *arguments[end:]


def division_by(size: int, bits: int) -> tuple[int, int, int]:
    """(size, magic, shift) as `intrinsics.locate` takes them, with magic as a signed number."""
    divisor = maximum(size, 1)
    shift = (divisor - 1).bit_length()
    return size, -(1 << bits) - (-(1 << bits - 1) << shift) // divisor, shift


def parameter_types(launch: Launch) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The dtypes of a tuned kernel's addresses and arguments, nested as it takes them."""
    index, real = f"int{launch.variant.index_bits}", accumulator(launch.variant.terms.dtype)

    def dtypes(label: str, value: Any) -> Any:
        if label == "axes":
            return tuple((index,) * (3 + len(axis.strides)) for axis in value)
        return {"index": index, "real": real}.get(label, label)

    hints = typing.get_type_hints(type(launch.arguments), include_extras=True).values()
    labels = (hint.__metadata__[0] for hint in hints)
    return ("int64",) * len(launch.variant.accesses), tuple(map(dtypes, labels, launch.arguments))


def _codes(dtypes: Any) -> str:
    return _CODES[dtypes] if isinstance(dtypes, str) else "".join(map(_codes, dtypes))


class PlainParameters:
    """Lays out the plain kernel's two arrays as Numba's own launch would.

    An array is (owner, parent, elements, itemsize, address, *shape, *strides) in 64-bit words.
    """

    address_slots, codes = (4, 15), "q" * 20

    def values(self, launch: Launch) -> tuple[int, ...]:
        (r, along_r), (b, along_b), (d, along_d) = launch.arguments
        size = ITEMSIZE[launch.variant.x_dtype]
        x = 0, 0, r * b * d, size, 0, r, b, d, along_r[X], along_b[X], along_d[X]
        out = 0, 0, b * d, size, 0, b, d, along_b[OUT], along_d[OUT]
        return *x, *out
