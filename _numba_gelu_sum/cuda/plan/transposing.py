"""When the transposing kernels are used, and their grid, in the terms of their file."""

import math
from typing import NamedTuple

from ...core.jobs import OUT, Axis, Elementwise, Reduction, X, count
from ...core.operands import ITEMSIZE, PACKET, accumulator, ceil_div
from .launches import WARP, Axes, Index, Int64, Launch, Read, Real, Variant, index_bits, padded

WARPS = 8
_ACROSS = 2  # loads that a thread makes side by side
_DEPTH = 2
_PAIRED_COLUMNS = 384  # from which patches twice as wide still overlap little
_MOST_OVERLAP, _MOST_OVERLAP_IF_NEEDED = 1.3, 2  # the patches' area over the array's
_CACHED_COLUMNS, _CACHED_BYTES = 256, 192 << 10  # of an incoming gradient, that L1 serves well
_FEWEST_STEPS, _MOST_STEPS = 4, 32  # for a block of a backward pass, if there are so many
_BLOCKS = 16  # for each multiprocessor, that a backward pass aims at


class Arguments(NamedTuple):
    """The *small* array is the result, or the incoming gradient."""

    row_stride: Int64  # in x, and in its gradient
    column_stride: Int64  # in the small array
    blocks: Axes  # lead to a patch's first column and row, and to its plane in either array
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


def backward(job: Elementwise, multiprocessors: int) -> Launch | None:
    if len(job.operands) > 3 or job.axes[X] != job.axes[OUT]:
        return None
    axes, stride = [], ITEMSIZE[job.operands[X].dtype]
    for size, (step,) in job.axes[-1]:  # the incoming gradient's
        axes.append(Axis(size, (stride, step)))
        stride *= size
    kept = tuple([axis for axis in axes if axis.strides[1]])
    reduced = tuple([axis for axis in axes if not axis.strides[1]]) or (Axis(1, (0, 0)),)
    filling = count(axes) // (WARP * WARP * _ACROSS * _BLOCKS * multiprocessors)
    part_steps = max(_FEWEST_STEPS, min(filling, _MOST_STEPS))
    return _launch(job, kept, reduced, part_steps, job.scale, 1) if kept else None


def _needs_patches(job: Reduction | Elementwise, columns: Axis, rows: Axis) -> bool:
    """Whether the kernel that would run in their place is several times slower than the memory."""
    if job.kind == "reduction":  # the sweep would have narrow loads as well as scattered stores
        return columns.size * columns.strides[X] % PACKET != 0
    # The incoming gradient would be gathered through L1, where round strides meet in few banks.
    too_large = columns.size * rows.size * rows.strides[1] > _CACHED_BYTES
    return columns.size > _CACHED_COLUMNS and (too_large or columns.strides[1] % PACKET == 0)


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
    # Two bytes at a time are too few to keep the memory busy.
    offsets = x.phase, 2 * columns.size, *[axis.strides[X] for axis in kept[1:] + reduced]
    pairs = ITEMSIZE[x.dtype] == 2 and math.gcd(*offsets) % 4 == 0
    together = 2 if pairs and columns.size >= _PAIRED_COLUMNS else 1
    width, steps = WARP * _ACROSS * together, count(reduced)
    across, down = ceil_div(columns.size, width), ceil_div(rows.size, WARP)
    covered = across * width * down * WARP / (columns.size * rows.size)
    most = _MOST_OVERLAP_IF_NEEDED if _needs_patches(job, columns, rows) else _MOST_OVERLAP
    if columns.size < width or rows.size < WARP or covered > most:
        return None

    others.remove(rows)
    patches = Axis(across, (width, 0, 0, 0)), Axis(down, (0, WARP, 0, 0))
    blocks = padded((*patches, *[Axis(size, (0, 0, *strides)) for size, strides in others]), 3)
    parts = min(ceil_div(steps, part_steps), 65535)
    is_backward = job.kind == "elementwise"
    variant = Variant(
        "transposing backward" if is_backward else "transposing",
        *(job.term, x.dtype, job.operands[OUT].dtype),
        width=together,
        lanes=_ACROSS * WARP // WARPS,
        depth=_DEPTH,
        index_bits=index_bits(max(count(blocks), steps, columns.size, rows.size), blocks + reduced),
        ranks=(len(blocks), len(reduced)),
        reads=(Read("incoming", small.dtype, "repeat"),) if is_backward else (),
    )
    arguments = Arguments(
        *(rows.strides[X], columns.strides[1]),
        *(blocks, reduced),
        *(columns.size - width, rows.size - WARP, steps, ceil_div(steps, parts)),
        *(factor, divisor),
    )
    shared_bytes = WARP * (width + together) * ITEMSIZE[accumulator(job.term.dtype)]
    return Launch(
        variant, job.operands, (count(blocks), parts), (WARP, WARPS), shared_bytes, arguments
    )
