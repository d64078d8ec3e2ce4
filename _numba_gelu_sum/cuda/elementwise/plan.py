"""The grid of the elementwise kernel, and the way it reads each operand."""

from typing import NamedTuple

from ...core.jobs import Axis, Elementwise, Term, X, count, merge, pools_sequences, position
from ...core.operands import ITEMSIZE, PACKET, Operand, Role, ceil_div
from ..launches import (
    Access,
    Axes,
    Index,
    Launch,
    Real,
    Variant,
    index_bits,
    padded,
    way_to_read,
)
from ..tuning import Tuning

_DEPTH = 2
# Those of a masked (batch, length, features), so that a batch of one needs no kernel of its own.
_USUAL_RANKS = {Role.INCOMING: 3, Role.WEIGHT: 2, Role.TOTAL: 2}


class Arguments(NamedTuple):
    axes: Axes  # those of each operand in turn
    block_order: Axes  # leads from a block's index to its first element
    elements: Index
    scale: Real


def plan(job: Elementwise, tuning: Tuning) -> Launch:
    elements, width = count(job.axes[X]), PACKET // ITEMSIZE[job.operands[X].dtype]
    pairs = len(job.operands) > 3  # with so many to gather, the kernel would be bound by that
    large, weighted = elements > tuning.small_elements, position(job.operands, Role.WEIGHT) > 0
    accesses, axes, sheets = [], [], 1
    for operand, own in zip(job.operands, job.axes, strict=True):
        way = _way_to_read(operand, own, width, pairs, large)
        accesses.append(Access(operand.role, operand.dtype, way))
        axes.append(padded(own, _USUAL_RANKS.get(operand.role, 1) if weighted else 1))
        # Blocks that need the same stretch of a large incoming gradient run at the same time, so
        # that it comes from memory once and not once for every position of the reduced axis.
        if operand.role == Role.INCOMING:
            sheet = _sheet(own)
            if sheet * ITEMSIZE[operand.dtype] >= tuning.sheet_bytes * tuning.multiprocessors:
                sheets = elements // sheet
    block_elements = tuning.few_threads * _DEPTH * width
    sheet_blocks = ceil_div(elements, sheets * block_elements)
    order = Axis(sheets, (sheet_blocks * block_elements,)), Axis(sheet_blocks, (block_elements,))

    bits, ranks = index_bits(elements, sum(axes, ()), tuning), tuple(map(len, axes))
    variant = Variant("elementwise", job.terms, tuple(accesses), width, 1, _DEPTH, bits, ranks)
    grid = sheets * sheet_blocks, 1
    arguments = Arguments(sum(axes, ()), order, elements, job.scale)
    return Launch(variant, job.operands, grid, (tuning.few_threads, 1), 0, arguments)


def is_common(job: Elementwise) -> bool:
    """Whether it is a job with few variants, all in whole packets.

    Those are GRN's gains, and the gradient of a plain sum or of a model's pooling.
    """
    if job.terms.stored not in (Term.SLOPE, Term.RESPONSE):
        return False
    has_operands = job.terms.stored == Term.SLOPE and len(job.operands) > 3
    if has_operands and not pools_sequences(job.operands, merge(job.unmerged, len(job.operands))):
        return False
    width = PACKET // ITEMSIZE[job.operands[X].dtype]
    for operand, axes in zip(job.operands, job.axes, strict=True):
        most_axes = 1 if operand.role == Role.X else 3
        if len(axes) > most_axes or _way_to_read(operand, axes, width, False, False) == "gather":
            return False
    return True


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
    adjacent = way == "gather" and others and step == ITEMSIZE[operand.dtype]
    return "straddle" if adjacent and large and first.size >= width >= 8 else way


def _sheet(axes: tuple[Axis, ...]) -> int:
    """The elements that come before the operand first repeats itself."""
    return count(axes[: next((a for a, axis in enumerate(axes) if axis.strides == (0,)), None)])
