"""What a plan for the CPU is: a kernel, its loops, its arguments and a number of tasks."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..core.jobs import Axis, Term, Terms, X
from ..core.operands import ITEMSIZE, Operand, Role, accumulator, ceil_div, floor_power_of_two
from ..core.symbolic import minimum, pack

LANES = 2048  # running sums in a tile: they stay in the first-level cache
BLOCK = 64  # terms that a loop may compute together
MOST_OPERANDS = 13
FOLD_LANES = 8  # in a fold's vector
_FOLD_TERMS = 8  # that one fold adds in a row: more would cost accuracy
# A loop's *stretches* are each operand's address, then where x goes on, then a float64 scale.
AHEAD, SCALE = MOST_OPERANDS, MOST_OPERANDS + 1
LEAST_SHARED = 1 << 15  # elements that are worth waking other threads for

Pair = tuple[int, int]  # a row of the table, such as an axis's size and stride
PAIR_BYTES = 16


class Variant(NamedTuple):
    """What is fixed when a kernel or a loop is compiled."""

    kernel: str  # its name in `compiler`; a "loop" sums its term or stores it
    terms: Terms
    operands: tuple[tuple[Role, str], ...] = ()  # of a loop: each one's role and dtype


class Launch(NamedTuple):
    kernel: Variant
    loops: tuple[Variant, ...]
    operands: tuple[Operand, ...]
    arguments: Any  # a named tuple of the kernel's own
    table: list[Pair]
    tasks: int
    elements: int
    folds: bytes = b""  # of a reduction: the end of its table
    parts: int = 1
    partial_bytes: int = 0
    dense_out_bytes: int = 0  # of a new array, which the kernel fills: STORED, or else OUT

    @property
    def shared(self) -> bool:
        return (self.tasks > 1) & (self.elements >= LEAST_SHARED)

    def packed(self, loops: Sequence[int]) -> bytes:
        """The arguments, with these addresses of the loops, and then the table, in 64-bit words."""
        table = [word for pair in self.table for word in pair]
        kind: type = type(self.arguments)
        others = self.arguments[len(loops) :]
        return pack(codes(kind) + "q" * len(table), (*loops, *others, *table)) + self.folds

    def describe(self) -> dict[str, str]:
        size = ITEMSIZE[self.operands[X].dtype]
        contiguous = self.table[1][1] == size
        return {
            "kernel": "cpu tiles",
            "grid": f"{self.tasks} tasks, shared out" if self.shared else "one thread",
            "load width": "the CPU's vectors" if contiguous else f"{size} bytes, gathered",
        }


@functools.cache
def codes(arguments: type) -> str:
    """The type of each field, as `struct` and NumPy write it."""
    return "".join("d" if kind is float else "q" for kind in arguments.__annotations__.values())


def layouts(
    operands: Iterable[Operand], operand_axes: Iterable[Sequence[Axis]]
) -> list[list[Pair]]:
    """For each operand (itemsize, rank) and its axes, padded to one rank: a gather needs two."""
    own = [[(size, stride) for size, (stride,) in axes] for axes in operand_axes]
    rank = max(2, *map(len, own))
    return [
        [(ITEMSIZE[operand.dtype], rank), *pairs, *[(1, 0)] * (rank - len(pairs))]
        for operand, pairs in zip(operands, own, strict=True)
    ]


def folds(tile: Sequence[tuple[int, bool]]) -> list[Pair]:
    """Each (length, width) wraps every group of `length` lanes round `width` lanes."""
    found: list[Pair] = []
    inner = 1
    for size, summed in tile:
        rows, own = size, []
        while summed and rows > 1:
            left = ceil_div(rows, _FOLD_TERMS)
            if inner == 1:  # come down to one vector or less, and then add neighbours
                left = minimum(ceil_div(left, FOLD_LANES) * FOLD_LANES, floor_power_of_two(rows))
            own.append((2, 1) if left == rows else (rows * inner, left * inner))
            rows = rows // 2 if left == rows else left
        found, inner = own + found, inner * size  # outer axes first: their vectors are fuller
    return found


def result_loop(x: str, out: str) -> Variant:
    """The loop that rounds the sums of x's dtype to the result's."""
    terms = Terms(None, Term.IDENTITY, "none", accumulator(x))
    return Variant("loop", terms, ((Role.X, terms.dtype), (Role.OUT, out)))
