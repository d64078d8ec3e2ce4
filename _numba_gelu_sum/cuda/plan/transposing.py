"""When the transposing kernels are used, and their grid, in the terms of their file."""

from typing import NamedTuple

from ...core.jobs import OUT, Axis, Elementwise, Reduction, X, count
from ...core.operands import ITEMSIZE, accumulator, ceil_div
from .launches import WARP, Axes, Index, Int64, Launch, Read, Real, Variant, index_bits, padded

_WARPS = 8
_ACROSS = 2  # columns of a patch that a thread owns
_DEPTH = 4
_MOST_OVERLAP = 1.3  # the patches' area over the array's
_PART_STEPS = 8  # over which one block of a backward pass keeps its incoming gradient


class Arguments(NamedTuple):
    """The *small* array is the result, or the incoming gradient."""

    row_stride: Int64  # in x, and in its gradient
    column_stride: Int64  # in the small array
    blocks: (
        Axes  # lead to a patch's first column and row, and to its plane in x and the small array
    )
    reduced: Axes
    last_column: Index  # where the last patch starts: it overlaps the one before
    last_row: Index
    steps: Index
    part_steps: Index
    factor: Real
    divisor: Real


def forward(job: Reduction) -> Launch | None:
    """For short sums, which one block can finish."""
    if len(job.operands) > 2:
        return None
    return _launch(job, job.kept, job.reduced, count(job.reduced), job.repeats, job.divisor)


def backward(job: Elementwise) -> Launch | None:
    if len(job.operands) > 3 or job.axes[X] != job.axes[OUT]:
        return None
    axes, stride = [], ITEMSIZE[job.operands[X].dtype]
    for size, (step,) in job.axes[-1]:  # the incoming gradient's
        axes.append(Axis(size, (stride, step)))
        stride *= size
    kept = tuple([axis for axis in axes if axis.strides[1]])
    reduced = tuple([axis for axis in axes if not axis.strides[1]]) or (Axis(1, (0, 0)),)
    return _launch(job, kept, reduced, _PART_STEPS, job.scale, 1) if kept else None


def _launch(
    job: Reduction | Elementwise,
    kept: tuple[Axis, ...],
    reduced: tuple[Axis, ...],
    part_steps: int,
    factor: float,
    divisor: int,
) -> Launch | None:
    """Each axis has its strides in x and in the small array."""
    (columns, *others), x, small = kept, job.operands[X], job.operands[-1]
    rows = next((axis for axis in others if axis.strides[1] == ITEMSIZE[small.dtype]), None)
    if rows is None or columns.strides[X] != ITEMSIZE[x.dtype]:
        return None
    width, steps = WARP * _ACROSS, count(reduced)
    across, down = ceil_div(columns.size, width), ceil_div(rows.size, WARP)
    covered = across * width * down * WARP / (columns.size * rows.size)
    if columns.size < width or rows.size < WARP or covered > _MOST_OVERLAP:
        return None

    others.remove(rows)
    patches = Axis(across, (width, 0, 0, 0)), Axis(down, (0, WARP, 0, 0))
    blocks = padded((*patches, *[Axis(size, (0, 0, *strides)) for size, strides in others]), 3)
    parts = min(ceil_div(steps, part_steps), 65535)
    is_backward = isinstance(job, Elementwise)
    variant = Variant(
        "transposing backward" if is_backward else "transposing",
        *(job.term, x.dtype, job.operands[OUT].dtype),
        lanes=_ACROSS * WARP // _WARPS,
        depth=_DEPTH,
        index_bits=index_bits(max(count(blocks), steps, columns.size, rows.size), blocks + reduced),
        ranks=(len(blocks), len(reduced)),
        reads=(Read("incoming", small.dtype, "repeat"),) if is_backward else (),
        slot_outputs=_ACROSS,
    )
    arguments = Arguments(
        *(rows.strides[X], columns.strides[1]),
        *(blocks, reduced),
        *(columns.size - width, rows.size - WARP, steps, ceil_div(steps, parts)),
        *(factor, divisor),
    )
    shared_bytes = WARP * (width + 1) * ITEMSIZE[accumulator(job.term.dtype)]
    return Launch(
        variant, job.operands, (count(blocks), parts), (WARP, _WARPS), shared_bytes, arguments
    )
