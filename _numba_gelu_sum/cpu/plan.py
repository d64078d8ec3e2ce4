"""How the CPU kernels walk an array. Pure, and blind to the thread count, so bits repeat."""

import functools
import struct
from typing import Any, NamedTuple

from ..core.jobs import (
    OUT,
    Axis,
    Elementwise,
    Job,
    Reduction,
    Term,
    X,
    count,
    most_parts,
    partial_bytes,
    split,
)
from ..core.operands import ITEMSIZE, Operand, ceil_div

LANES = 2048  # running sums in a tile: they stay in the first-level cache
_WRAP = 512  # lanes over which a long row is wrapped; they are added up at its end
_SHORT_RUN = 8  # below this, a strided run along a longer axis vectorises better
_BATCH = 1 << 16  # elements that a thread claims at once
_ENOUGH_TASKS = 256


class ReduceArguments(NamedTuple):
    """A tile is one evenly spaced run of x, seen as (outer, rows, inner) with rows reduced.

    The table holds those three axes, innermost first, then the other kept and reduced ones.
    """

    tasks: int
    batch: int  # tasks that a thread claims at once
    step: int  # bytes between the elements of a run
    inner_chunk: int
    rows_chunk: int
    outer_chunk: int
    kept_rank: int
    reduced_rank: int
    tiles: int
    steps: int  # runs that a tile adds up
    part_steps: int
    part_stride: int
    repeats: float
    divisor: float


class BackwardArguments(NamedTuple):
    """The table holds `rank` axes for each operand in turn, with that operand's stride alone."""

    tasks: int
    batch: int
    elements: int
    rank: int
    scale: float


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled."""

    kernel: str  # "reduce" or "backward"
    term: Term
    operands: tuple[tuple[str, str], ...]  # each one's role and dtype


class Launch(NamedTuple):
    variant: Variant
    operands: tuple[Operand, ...]
    arguments: Any  # of one of the two kinds above
    table: tuple[Axis, ...]
    parts: int = 1
    partial_bytes: int = 0
    dense_out_bytes: int = 0  # of a gradient, which the kernel writes from end to end

    @property
    def batches(self) -> int:
        return ceil_div(self.arguments.tasks, self.arguments.batch)

    def packed(self) -> bytes:
        """The arguments and then the table, all in 64-bit words."""
        table = [word for size, strides in self.table for word in (size, *strides)]
        kind: type = type(self.arguments)
        return struct.pack(f"{codes(kind)}{len(table)}q", *self.arguments, *table)

    def describe(self) -> dict[str, str]:
        size = ITEMSIZE[self.operands[X].dtype]
        contiguous = self.arguments.step == size
        return {
            "kernel": "cpu tiles",
            "grid": f"{self.arguments.tasks} task(s) in {self.batches} batch(es)",
            "load width": "the CPU's vectors" if contiguous else f"{size} bytes, gathered",
        }


@functools.cache
def codes(arguments: type) -> str:
    """The type of each field, as `struct` and NumPy write it."""
    return "".join("d" if kind is float else "q" for kind in arguments.__annotations__.values())


def plan(job: Job) -> tuple[Launch, ...]:
    if isinstance(job, Elementwise):
        return (_backward(job),)
    whole = _reduce(job, 1)
    elements, steps = count(job.kept) * count(job.reduced), whole.arguments.steps
    parts = min(_ENOUGH_TASKS, elements // (2 * _BATCH)) // whole.arguments.tiles
    parts = min(parts, steps // 16, most_parts(job))
    if parts < 2:
        return (whole,)
    parts = ceil_div(steps, ceil_div(steps, parts))
    first, second = split(job, parts)
    return _reduce(first, parts), _reduce(second, 1)


def _variant(kernel: str, job: Job) -> Variant:
    return Variant(kernel, job.term, tuple([(one.role, one.dtype) for one in job.operands]))


def _backward(job: Elementwise) -> Launch:
    elements = count(job.axes[X])
    rank = max(2, *map(len, job.axes))  # the kernel walks two axes at a time
    table = tuple(a for axes in job.axes for a in (*axes, *[Axis(1, (0,))] * (rank - len(axes))))
    tasks, batch = ceil_div(elements, LANES), 2 * _BATCH // LANES
    return Launch(
        _variant("backward", job),
        job.operands,
        BackwardArguments(tasks, batch, elements, rank, job.scale),
        table,
        dense_out_bytes=elements * ITEMSIZE[job.operands[OUT].dtype],
    )


def _reduce(job: Reduction, parts: int) -> Launch:
    kept, reduced = list(job.kept), list(job.reduced)
    step, inner, rows, outer = _take_run(kept, reduced)
    inner_chunk = ceil_div(inner.size, ceil_div(inner.size, LANES))
    rows_chunk = outer_chunk = 1
    if inner.size * rows.size <= _WRAP:
        rows_chunk = rows.size
        outer_chunk = min(outer.size, LANES // (inner.size * rows.size))
    elif inner.size <= _WRAP:
        rows_chunk = _WRAP // inner.size

    tiles = ceil_div(inner.size, inner_chunk) * ceil_div(outer.size, outer_chunk) * count(kept)
    steps = ceil_div(rows.size, rows_chunk) * count(reduced)
    task_elements = count(job.kept) * count(job.reduced) // (tiles * parts)
    arguments = ReduceArguments(
        tasks=tiles * parts,
        batch=ceil_div(_BATCH, max(task_elements, 1)),
        step=step,
        inner_chunk=inner_chunk,
        rows_chunk=rows_chunk,
        outer_chunk=outer_chunk,
        kept_rank=len(kept),
        reduced_rank=len(reduced),
        tiles=tiles,
        steps=steps,
        part_steps=ceil_div(steps, parts),
        part_stride=partial_bytes(job),
        repeats=job.repeats,
        divisor=job.divisor,
    )
    table = inner, rows, outer, *kept, *reduced
    scratch = parts * partial_bytes(job) if parts > 1 else 0
    return Launch(_variant("reduce", job), job.operands, arguments, table, parts, scratch)


def _take_run(kept: list[Axis], reduced: list[Axis]) -> tuple[int, Axis, Axis, Axis]:
    """Remove the (inner, rows, outer) axes that form the best evenly spaced run of x."""
    absent = Axis(1, (0,) * len(kept[0].strides))

    def run_from(step: int) -> tuple[Axis, ...]:
        run: list[Axis] = []
        for group in (kept, reduced, kept):
            stride = step * count(run)
            fits = (a for a in group if a.strides[X] == stride and a.size > 1 and a not in run)
            run.append(next(fits, absent))
        return tuple(run)

    steps = sorted({a.strides[X] for a in kept + reduced}, key=lambda step: (step == 0, step))
    step = max(steps, key=lambda step: min(count(run_from(step)), _SHORT_RUN))
    inner, rows, outer = run_from(step)
    for group, axis in ((kept, inner), (reduced, rows), (kept, outer)):
        if axis.size > 1:
            group.remove(axis)
    return step, inner, rows, outer
