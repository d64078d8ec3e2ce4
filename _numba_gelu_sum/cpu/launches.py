"""What a launch on the CPU holds, and the constants that plans and kernels share.

A kernel is a C function kernel(task, end, call), which does the *tasks* from `task` up to `end`. A
task is the unit of work that threads share out. `call` is the address of three things in a row:
`MAX_OPERANDS` addresses, the kernel's `Arguments`, and a *table* of pairs of integers. The table
holds each operand's *layout*: the pair (itemsize, rank), and then (size, stride) for each axis.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..core import jobs
from ..core.jobs import Axis, Job, Term, Terms, X
from ..core.layout import ITEMSIZE, Operand, Role, accumulator, ceil_div, floor_power_of_two
from ..core.symbolic import minimum, pack

TILE_SIZE = 2048  # The most elements in a stretch. So many running sums fit the first-level cache.
BLOCK = 64  # terms that a loop computes together
CARRY_EVERY = 16  # terms that are added to a recent sum between two carries
MAX_OPERANDS = 13
MIN_SHARED = 1 << 15  # the fewest elements that are worth waking other threads for
FOLD_LANES = 8  # lanes in a fold's SIMD vector
_FOLD_TERMS = 8  # One fold adds up at most so many sums into one, since more would cost accuracy.
AHEAD, ALPHA = MAX_OPERANDS, MAX_OPERANDS + 1  # positions in a loop's `stretches`: see `loops`

Pair = tuple[int, int]  # two integers, such as an entry of the table
PAIR_BYTES = 16


class Variant(NamedTuple):
    """What is fixed when a kernel or a loop is compiled."""

    kernel: str  # a kernel's name in `compiler`, or "loop", or "fold"
    terms: Terms
    operands: tuple[tuple[Role, str], ...] = ()  # the role and dtype of each operand of a loop


class Launch(NamedTuple):
    kernel: Variant
    loops: tuple[Variant, ...]
    operands: tuple[Operand, ...]
    arguments: Any  # the kernel's `Arguments`, whose first fields are the addresses of the loops
    table: list[Pair]
    tasks: int
    elements: int
    folds: bytes = b""  # a reduction's folds, already packed, which follow its table
    parts: int = 1
    partial_bytes: int = 0
    dense_out_bytes: int = 0  # the size of the new array that the kernel fills: STORED, or else OUT

    @property
    def shared(self) -> bool:
        """Whether the tasks are worth sharing among threads."""
        return (self.tasks > 1) & (self.elements >= MIN_SHARED)

    def packed(self, loops: Sequence[int]) -> bytes:
        """The arguments and the table as 64-bit words, given the addresses of the loops."""
        table = [word for pair in self.table for word in pair]
        kind: type = type(self.arguments)
        others = self.arguments[len(loops) :]
        return pack(type_codes(kind) + "q" * len(table), (*loops, *others, *table)) + self.folds

    def describe(self) -> dict[str, str]:
        size = ITEMSIZE[self.operands[X].dtype]
        contiguous = self.table[1][1] == size
        return {
            "kernel": "cpu tiles",
            "grid": f"{self.tasks} tasks, shared out" if self.shared else "one thread",
            "load width": "the CPU's vectors" if contiguous else f"{size} bytes, gathered",
        }


@functools.cache
def type_codes(arguments: type) -> str:
    """The type code of each field of an `Arguments` class, as `struct` and NumPy write it."""
    return "".join("d" if kind is float else "q" for kind in arguments.__annotations__.values())


def layouts(
    operands: Iterable[Operand], operand_axes: Iterable[Sequence[Axis]]
) -> list[list[Pair]]:
    """Each operand's layout. All are padded to one rank, of at least the 2 that a gather needs."""
    unpadded = [[(size, stride) for size, (stride,) in axes] for axes in operand_axes]
    rank = max(2, *map(len, unpadded))
    return [
        [(ITEMSIZE[operand.dtype], rank), *pairs, *[(1, 0)] * (rank - len(pairs))]
        for operand, pairs in zip(operands, unpadded, strict=True)
    ]


def folds(tile: Sequence[tuple[int, bool]]) -> list[Pair]:
    """The folds that add up a tile's reduced axes, given (size, is reduced) from the innermost.

    A *fold* (length, width) shrinks each group of `length` consecutive running sums to `width`, by
    adding sum i of the group to sum i % width. Outer axes go first, as their vectors are fuller.
    """
    all_folds: list[Pair] = []
    inner = 1
    for size, summed in tile:
        rows, axis_folds = size, []
        while summed and rows > 1:
            left = ceil_div(rows, _FOLD_TERMS)
            if inner == 1:  # Come down to one vector or less, and then add neighbours.
                left = minimum(ceil_div(left, FOLD_LANES) * FOLD_LANES, floor_power_of_two(rows))
            axis_folds.append((2, 1) if left == rows else (rows * inner, left * inner))
            rows = rows // 2 if left == rows else left
        all_folds, inner = axis_folds + all_folds, inner * size
    return all_folds


def result_loop(x: str, out: str) -> Variant:
    """The loop that rounds sums of elements of dtype `x` to the dtype `out`."""
    terms = Terms(None, Term.IDENTITY, "none", accumulator(x))
    return Variant("loop", terms, ((Role.X, terms.dtype), (Role.OUT, out)))


def mask_position(job: Job) -> int:
    """Which operand is a weight that lets a kernel skip a stretch where it is all 0, or -1."""
    return jobs.position(job.operands, Role.WEIGHT) if job.terms.maskable else -1
