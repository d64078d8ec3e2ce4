"""The grid of the backward kernel, and the way it reads each operand."""

from typing import NamedTuple

from ...core.jobs import OUT, Axis, Elementwise, X, count
from ...core.operands import ITEMSIZE, PACKET, Operand, ceil_div
from .launches import (
    FEW_THREADS,
    Axes,
    Index,
    Launch,
    Read,
    Real,
    Variant,
    index_bits,
    padded,
    way_to_read,
)

INCOMING = OUT + 1  # in an elementwise job; `jobs.INCOMING` is its place in one on segments
_SHEET = 32 << 10  # bytes of incoming gradient for each multiprocessor, that L2 keeps unaided
_DEPTH = 2
_USUAL_RANKS = {"incoming": 3, "weight": 2, "total": 2}  # for a masked (batch, length, features)


class Arguments(NamedTuple):
    axes: Axes  # those of each operand that is read, in turn
    block_order: Axes  # leads from a block's index to its first element
    elements: Index
    scale: Real


def plan(job: Elementwise, large: bool, multiprocessors: int) -> Launch:
    x, elements = job.operands[X], count(job.axes[X])
    width = PACKET // ITEMSIZE[x.dtype]
    block_elements = FEW_THREADS * _DEPTH * width
    reads, axes, sheets = [], [], 1
    large_sheet = _SHEET * multiprocessors
    pairs = len(job.operands) > 3  # with so many to gather, the kernel would be bound by that
    weighted = any(operand.role == "weight" for operand in job.operands)
    for operand, own in zip(job.operands, job.axes, strict=True):
        if operand.role != "out":
            reads.append(
                Read(operand.role, operand.dtype, _way_to_read(operand, own, width, pairs, large))
            )
            axes.append(padded(own, _USUAL_RANKS.get(operand.role, 1) if weighted else 1))
        # Blocks that need the same stretch of a large incoming gradient run at the same time, so
        # that it comes from memory once and not once for every position of the reduced axis.
        if operand.role == "incoming" and _sheet(own) * ITEMSIZE[operand.dtype] >= large_sheet:
            sheets = elements // _sheet(own)
    sheet_blocks = ceil_div(elements, sheets * block_elements)
    order = Axis(sheets, (sheet_blocks * block_elements,)), Axis(sheet_blocks, (block_elements,))

    variant = Variant(
        "backward",
        job.term,
        x.dtype,
        job.operands[OUT].dtype,
        width,
        depth=_DEPTH,
        index_bits=index_bits(elements, sum(axes, ())),
        ranks=tuple(map(len, axes)),
        reads=tuple(reads),
    )
    arguments = Arguments(sum(axes, ()), order, elements, job.scale)
    return Launch(variant, job.operands, (sheets * sheet_blocks, 1), (FEW_THREADS, 1), 0, arguments)


def _way_to_read(
    operand: Operand, axes: tuple[Axis, ...], width: int, pairs: bool, large: bool
) -> str:
    first, *others = axes
    (step,) = first.strides
    if others and first.size % width:  # a packet may straddle two rows
        way = "pair" if pairs and step == 0 and first.size > width else "gather"
    else:
        way = way_to_read(operand, width, step, [axis.strides[0] for axis in others])
    # Finding eight elements from the first and the last pays. Finding four does not.
    straddles = others and step == ITEMSIZE[operand.dtype] and first.size >= width >= 8
    return "straddle" if way == "gather" and straddles and large else way


def _sheet(axes: tuple[Axis, ...]) -> int:
    """The elements that come before the operand first repeats itself."""
    return count(axes[: next((a for a, axis in enumerate(axes) if axis.strides == (0,)), None)])
