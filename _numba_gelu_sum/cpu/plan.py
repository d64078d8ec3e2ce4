"""How the CPU kernels walk an array. No plan depends on the thread count, so no result does.

A reduction works on a *tile* at a time: x's innermost axes, as many as fit in `LANES` running
sums. The outermost of them is cut into *pieces*. If it is kept, each piece is a task of its own,
and a thread joins neighbouring ones. If it is reduced, each piece is a *step*, and so is each
position of the reduced axes outside the tile. After the last step, *folds* add up the tile's own
reduced axes.
"""

import functools
import math
import struct
from typing import NamedTuple

from ..core import jobs
from ..core.jobs import OUT, Axis, Elementwise, Job, Reduction, X, count
from ..core.operands import ITEMSIZE, Role, accumulator, ceil_div, floor_power_of_two
from ..core.symbolic import call, maximum, minimum, where
from . import launches, segment_plan
from .launches import BLOCK, LANES, LEAST_SHARED, PAIR_BYTES, Launch, Variant, layouts, result_loop

_LONG_RUN = 256  # elements that make up for the cost of starting on them
_WRAP = 512  # lanes over which a long sum is wrapped
_SMALL_TASK = 1 << 12  # elements that are worth a part of their own, if threads would be idle
_WIDE_TASK = 1 << 17  # and if not, just so that each thread reads whole rows
_ENOUGH_TASKS = 256


class ReduceArguments(NamedTuple):
    """The table holds each operand's layout, kept axes and reduced axes in turn, then the folds."""

    add: int  # the addresses of the two loops, and of `sums.fold` if there are folds
    write: int
    fold: int
    operands: int
    mask: int  # which of them is a weight whose zeros may be skipped, or -1
    divided: int  # whether the last is a divisor
    tile_rank: int
    kept_rank: int
    reduced_rank: int
    folds: int
    span: int  # lanes in all the pieces together
    piece: int  # and in one
    kept_pieces: int
    reduced_pieces: int
    most_joined: int
    part_tasks: int
    parts: int
    part_stride: int
    steps: int
    repeats: float
    divisor: float
    empty: float


class ElementwiseArguments(NamedTuple):
    """A task is `LANES` elements. The table holds each operand's layout."""

    write: int
    operands: int
    mask: int
    elements: int
    rank: int
    scale: float


class _Tiling(NamedTuple):
    """Where a kept or a reduced axis is cut, its pieces are the first axis of that group."""

    tile: list[tuple[Axis, bool]]  # each axis, and whether it is reduced
    piece: int  # positions of the last of them
    kept: list[Axis]
    reduced: list[Axis]


def plan(job: Job) -> tuple[Launch, ...]:
    if job.kind == "elementwise":
        return (_elementwise(job),)
    if job.kind == "segmented":
        return segment_plan.plan(job)
    whole = _reduce(job, 1)
    parts = _parts(job, whole)
    if parts < 2:
        return (whole,)
    first, second = jobs.split(job, parts)
    return _reduce(first, parts), _reduce(second, 1)


def _parts(job: Reduction, whole: Launch) -> int:
    """Into how many to split each sum. A power of two, since thread counts mostly are."""
    elements, arguments = whole.elements, whole.arguments
    if elements < LEAST_SHARED:
        return 1
    for_threads = minimum(_ENOUGH_TASKS, elements // _SMALL_TASK) // whole.tasks
    wide_tasks = ceil_div(whole.tasks, minimum(arguments.most_joined, arguments.kept_pieces))
    for_width = minimum(_ENOUGH_TASKS, elements // _WIDE_TASK) // wide_tasks
    # Beyond the root, adding up the parts takes longer than computing one.
    most = minimum(call(math.isqrt, count(job.reduced)), arguments.steps // 2, jobs.most_parts(job))
    return floor_power_of_two(minimum(maximum(for_threads, for_width), most))


def _elementwise(job: Elementwise) -> Launch:
    elements, own = count(job.axes[X]), layouts(job.operands, job.axes)
    rank = len(own[X]) - 1
    return Launch(
        Variant("elementwise", jobs.bare_sum("float64")),
        (Variant("loop", job.terms, tuple([(one.role, one.dtype) for one in job.operands])),),
        job.operands,
        ElementwiseArguments(0, len(job.operands), _mask(job), elements, rank, job.scale),
        [pair for layout in own for pair in layout],
        tasks=ceil_div(elements, LANES),
        elements=elements,
        dense_out_bytes=elements * ITEMSIZE[job.operands[OUT].dtype],
    )


def _reduce(job: Reduction, parts: int) -> Launch:
    tile, piece, kept, reduced = _tiling(job)
    *inner, (cut, cut_is_reduced) = tile
    below, pieces = math.prod([axis.size for axis, _ in inner]), ceil_div(cut.size, piece)
    folds = _folds([*[axis.size for axis, _ in inner], piece], [summed for _, summed in tile])

    def tile_axes(k: int) -> tuple[Axis, ...]:
        of_result = job.operands[k].role in (Role.OUT, Role.DIVISOR)  # they meet a folded tile
        axes = [(a.size, (a.strides[k],)) for a, summed in tile if not (summed and of_result)]
        return jobs.merge(axes, 1)

    own, table = layouts(job.operands, map(tile_axes, range(len(job.operands)))), []
    for k, layout in enumerate(own):
        table += layout + [(size, strides[k]) for size, strides in kept + reduced]
    arguments = ReduceArguments(
        add=0,
        write=0,
        fold=0,
        operands=len(job.operands),
        mask=_mask(job),
        divided=job.operands[-1].role == Role.DIVISOR,
        tile_rank=len(own[X]) - 1,
        kept_rank=len(kept),
        reduced_rank=len(reduced),
        folds=call(len, folds) // PAIR_BYTES,
        span=below * cut.size,
        piece=below * piece,
        kept_pieces=1 if cut_is_reduced else pieces,
        reduced_pieces=pieces if cut_is_reduced else 1,
        most_joined=LANES // (below * piece),
        part_tasks=count(kept),
        parts=parts,
        part_stride=jobs.partial_bytes(job),
        steps=count(reduced),
        repeats=job.repeats,
        divisor=job.divisor,
        empty=job.empty,
    )
    sums, loops = jobs.bare_sum(job.terms.dtype), _reduce_loops(job)
    return Launch(
        Variant("reduce", sums),
        (*loops, Variant("fold", sums)) if folds else loops,
        job.operands,
        arguments,
        table,
        tasks=parts * count(kept),
        elements=count(job.kept) * count(job.reduced),
        folds=folds,
        parts=parts,
        partial_bytes=parts * jobs.partial_bytes(job) if parts > 1 else 0,
    )


def _folds(sizes: list[int], summed: list[bool]) -> bytes:
    """Their number varies with the sizes, so a trace looks them up and does not follow the loop."""
    while summed and not summed[-1]:  # a kept axis matters only to the reduced ones outside it
        sizes, summed = sizes[:-1], summed[:-1]
    return call(_packed_folds, tuple(summed), *sizes)


@functools.lru_cache(2 * LANES)
def _packed_folds(summed: tuple[bool, ...], *sizes: int) -> bytes:
    pairs = launches.folds([*zip(sizes, summed, strict=True)])
    return b"".join([struct.pack("qq", *pair) for pair in pairs])


def _reduce_loops(job: Reduction) -> tuple[Variant, Variant]:
    """The first need not know the result's dtype, so that more jobs share it."""
    read = [(one.role, one.dtype) for one in job.operands if one.role != Role.DIVISOR]
    read[OUT] = Role.OUT, accumulator(job.terms.dtype)
    write = result_loop(job.terms.dtype, job.operands[OUT].dtype)
    return Variant("loop", job.terms, tuple(read)), write


def _tiling(job: Reduction) -> _Tiling:
    axes = [(axis, False) for axis in job.kept if axis.size > 1]
    axes += [(axis, True) for axis in job.reduced if axis.size > 1]
    axes.sort(key=lambda entry: jobs.memory_order(entry[0]))
    tile = axes[:1] or [(job.kept[0], False)]
    below, lanes, step = 1, tile[0][0].size, tile[0][0].strides[X]
    for axis, summed in axes[1:]:
        gap = axis.strides[X] != lanes * step  # in x, whose tile would then have to be gathered
        wraps = summed & (lanes * axis.size > LANES)
        if (lanes > LANES) | (gap & (lanes >= _LONG_RUN)) | (wraps & (lanes >= _WRAP)):
            break
        tile.append((axis, summed))
        below, lanes = lanes, lanes * axis.size

    cut, cut_is_reduced = tile[-1]
    wanted = _WRAP if cut_is_reduced else where(BLOCK % below == 0, BLOCK, _LONG_RUN)
    piece = minimum(ceil_div(wanted, below), cut.size)
    pieces = Axis(ceil_div(cut.size, piece), jobs.scaled(cut.strides, piece))
    outside = ([(pieces, cut_is_reduced)] if pieces.size > 1 else []) + axes[len(tile) :]
    kept = [axis for axis, summed in outside if not summed]
    reduced = [axis for axis, summed in outside if summed]
    return _Tiling(tile, piece, kept, reduced if count(job.reduced) else [*job.reduced])


def _mask(job: Job) -> int:
    return jobs.position(job.operands, Role.WEIGHT) if job.terms.maskable else -1
