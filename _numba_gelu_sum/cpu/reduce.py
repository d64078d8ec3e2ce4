"""The plan and the kernel for sums. No plan depends on the thread count, so no result does.

The kernel works on a *tile* at a time: x's innermost axes, as many as fit in `TILE_SIZE` running
sums. The tile's outermost axis is cut into *pieces*. If that axis is kept, each piece is a task,
and a thread joins neighbouring ones. If it is reduced, each piece is a *step*, and so is each
position along the reduced axes outside the tile. A step adds one stretch to the running sums. After
the last step, *folds* add up the reduced axes inside the tile.
"""

import functools
import math
import struct
from typing import NamedTuple

import numpy as np

from ..core import jobs
from ..core.jobs import OUT, Axis, Reduction, X, count
from ..core.layout import Role, accumulator, ceil_div, floor_power_of_two
from ..core.symbolic import call, maximum, minimum, where
from ..numerics import Address, Function
from . import launches
from .launches import BLOCK, CARRY_EVERY, MIN_SHARED, PAIR_BYTES, TILE_SIZE, Launch, Variant

_LONG_STRETCH = 256  # elements that make up for the cost of starting a stretch
_REDUCED_PIECE = 512  # the running sums that a long sum is spread over
_SMALL_TASK = 1 << 12  # elements that are worth a part of their own if threads would be idle
_WIDE_TASK = 1 << 17  # elements that are worth a part only so that a thread reads whole rows
_ENOUGH_TASKS = 256


# ---- The plan ----


class Arguments(NamedTuple):
    """For each operand the table holds its tile's layout, its kept axes and its reduced axes."""

    add_loop: int
    write_loop: int
    fold_loop: int  # 0 if there are no folds
    operands: int
    mask: int  # the result of `mask_position`
    has_divisor: int  # whether the last operand is a DIVISOR
    tile_rank: int
    kept_rank: int
    reduced_rank: int
    folds: int
    span: int  # elements in all the pieces together
    piece_size: int  # elements in one piece
    kept_pieces: int
    reduced_pieces: int
    max_joined: int  # pieces that fit in one tile
    tasks_per_part: int
    parts: int
    part_stride: int
    steps: int
    repeats: float
    divisor: float
    empty: float


class _Tiling(NamedTuple):
    """`kept` and `reduced` are the axes outside the tile. Its pieces are the first of either."""

    tile: list[tuple[Axis, bool]]  # each axis from the innermost, and whether it is reduced
    piece: int  # the length of a piece along the tile's outermost axis
    kept: list[Axis]
    reduced: list[Axis]


def plan(job: Reduction) -> tuple[Launch, ...]:
    """One launch, or two if each sum is split into parts."""
    whole = _launch(job, 1)
    parts = _parts(job, whole)
    if parts < 2:
        return (whole,)
    first, second = jobs.split(job, parts)
    return _launch(first, parts), _launch(second, 1)


def _parts(job: Reduction, whole: Launch) -> int:
    """How many parts to split each sum into. It is a power of two, as most thread counts are."""
    elements, arguments = whole.elements, whole.arguments
    if elements < MIN_SHARED:
        return 1
    for_threads = minimum(_ENOUGH_TASKS, elements // _SMALL_TASK) // whole.tasks
    wide_tasks = ceil_div(whole.tasks, minimum(arguments.max_joined, arguments.kept_pieces))
    for_width = minimum(_ENOUGH_TASKS, elements // _WIDE_TASK) // wide_tasks
    # Beyond the square root of a sum's length, adding up the parts takes longer than computing one.
    limit = minimum(call(math.isqrt, count(job.reduced)), arguments.steps // 2, jobs.max_parts(job))
    return floor_power_of_two(minimum(maximum(for_threads, for_width), limit))


def _launch(job: Reduction, parts: int) -> Launch:
    tile, piece, kept, reduced = _tiling(job)
    *inner, (cut, cut_is_reduced) = tile
    inner_size, pieces = math.prod([axis.size for axis, _ in inner]), ceil_div(cut.size, piece)
    folds = _folds([*[axis.size for axis, _ in inner], piece], [summed for _, summed in tile])

    def tile_axes(k: int) -> tuple[Axis, ...]:
        after_folds = job.operands[k].role in (Role.OUT, Role.DIVISOR)
        axes = [(a.size, (a.strides[k],)) for a, summed in tile if not (summed and after_folds)]
        return jobs.merge(axes, 1)

    layouts, table = launches.layouts(job.operands, map(tile_axes, range(len(job.operands)))), []
    for k, layout in enumerate(layouts):
        table += layout + [(size, strides[k]) for size, strides in kept + reduced]
    arguments = Arguments(
        add_loop=0,
        write_loop=0,
        fold_loop=0,
        operands=len(job.operands),
        mask=launches.mask_position(job),
        has_divisor=job.operands[-1].role == Role.DIVISOR,
        tile_rank=len(layouts[X]) - 1,
        kept_rank=len(kept),
        reduced_rank=len(reduced),
        folds=call(len, folds) // PAIR_BYTES,
        span=inner_size * cut.size,
        piece_size=inner_size * piece,
        kept_pieces=1 if cut_is_reduced else pieces,
        reduced_pieces=pieces if cut_is_reduced else 1,
        max_joined=TILE_SIZE // (inner_size * piece),
        tasks_per_part=count(kept),
        parts=parts,
        part_stride=jobs.partial_bytes(job),
        steps=count(reduced),
        repeats=job.repeats,
        divisor=job.divisor,
        empty=job.empty,
    )
    sums, loops = jobs.bare_sum(job.terms.dtype), _loops(job)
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
    """The packed folds. Their number varies with the sizes, so a trace calls a cached function."""
    while summed and not summed[-1]:  # A kept axis matters only to reduced axes outside it.
        sizes, summed = sizes[:-1], summed[:-1]
    return call(_packed_folds, tuple(summed), *sizes)


@functools.lru_cache(2 * TILE_SIZE)
def _packed_folds(summed: tuple[bool, ...], *sizes: int) -> bytes:
    pairs = launches.folds([*zip(sizes, summed, strict=True)])
    return b"".join([struct.pack("qq", *pair) for pair in pairs])


def _loops(job: Reduction) -> tuple[Variant, Variant]:
    """The loops that add and write. The first ignores the result's dtype, so more jobs share it."""
    dtypes = [(role, dtype) for role, _, dtype, _, _ in job.operands if role != Role.DIVISOR]
    dtypes[OUT] = Role.OUT, accumulator(job.terms.dtype)
    write = launches.result_loop(job.terms.dtype, job.operands[OUT].dtype)
    return Variant("loop", job.terms, tuple(dtypes)), write


def _tiling(job: Reduction) -> _Tiling:
    axes = [(axis, False) for axis in job.kept if axis.size > 1]
    axes += [(axis, True) for axis in job.reduced if axis.size > 1]
    axes.sort(key=lambda entry: jobs.memory_order(entry[0]))
    tile = axes[:1] or [(job.kept[0], False)]
    inner_size, size, stride = 1, tile[0][0].size, tile[0][0].strides[X]
    for axis, summed in axes[1:]:
        gap = axis.strides[X] != size * stride  # With a gap in it, x's tile has to be gathered.
        long = summed & (size * axis.size > TILE_SIZE)
        if (size > TILE_SIZE) | (gap & (size >= _LONG_STRETCH)) | (long & (size >= _REDUCED_PIECE)):
            break
        tile.append((axis, summed))
        inner_size, size = size, size * axis.size

    cut, cut_is_reduced = tile[-1]
    if cut_is_reduced:
        wanted = _REDUCED_PIECE
    else:
        wanted = where(BLOCK % inner_size == 0, BLOCK, _LONG_STRETCH)
    piece = minimum(ceil_div(wanted, inner_size), cut.size)
    pieces = Axis(ceil_div(cut.size, piece), jobs.scaled(cut.strides, piece))
    outside = ([(pieces, cut_is_reduced)] if pieces.size > 1 else []) + axes[len(tile) :]
    kept = [axis for axis, summed in outside if not summed]
    reduced = [axis for axis, summed in outside if summed]
    return _Tiling(tile, piece, kept, reduced if count(job.reduced) else [*job.reduced])


# ---- The kernel ----


def build(variant: Variant) -> Function:
    from . import buffers, loops, simd
    from .buffers import BUFFER_BYTES, STRETCHES_BYTES, offset
    from .simd import call_fold, call_loop, pairs_at, stack_memory, words_at

    arithmetic = simd.CpuArithmetic(variant.terms.dtype)
    real, reals_at = arithmetic.real, simd.pointer_to(arithmetic.real)
    carry_all = loops.carrier(arithmetic)
    sums_bytes = 2 * TILE_SIZE * np.dtype(real).itemsize  # A fold reads past the end of the tile.
    plan_at, table_offset = buffers.arguments_reader(Arguments)

    def kernel(task: int, end: int, call: Address) -> None:
        plan, table = plan_at(call), call + table_offset
        # These are the addresses of x's axes. Each later operand's lie one `pitch` further on.
        kept = table + (1 + plan.tile_rank) * PAIR_BYTES
        reduced = kept + plan.kept_rank * PAIR_BYTES
        pitch = reduced + plan.reduced_rank * PAIR_BYTES - table
        recent, totals = stack_memory(sums_bytes), stack_memory(sums_bytes)
        first_buffer = stack_memory(plan.operands * BUFFER_BYTES)
        stretches = stack_memory(STRETCHES_BYTES)
        starts, origins = words_at(stretches), words_at(stack_memory(STRETCHES_BYTES))
        for k in range(plan.operands):
            buffers.mark_empty(first_buffer + k * BUFFER_BYTES)
        repeats, divisor = real(plan.repeats), real(plan.divisor)

        while task < end:
            part, tile = divmod(task, plan.tasks_per_part)
            # Neighbouring pieces make one wider tile. That does not change the order of any sum.
            piece = tile % plan.kept_pieces
            joined = min(end - task, plan.kept_pieces - piece, plan.max_joined)
            n_sums = min(joined * plan.piece_size, plan.span - piece * plan.piece_size)
            task += joined
            for k in range(plan.operands):
                origins[k] = words_at(call)[k] + offset(tile, kept + k * pitch, plan.kept_rank)

            # Terms are added to the recent sums, which are carried into the totals every few steps.
            first_step = part * plan.steps // plan.parts
            steps = (part + 1) * plan.steps // plan.parts - first_step
            next_tile = words_at(call)[X] + offset(tile + joined, kept, plan.kept_rank)
            next_tile += offset(first_step, reduced, plan.reduced_rank)
            for i in range(n_sums + BLOCK):
                reals_at(recent)[i] = 0
            for i in range(n_sums if steps > CARRY_EVERY else 0):
                reals_at(totals)[i] = 0
            for done in range(steps):
                if done and done % CARRY_EVERY == 0:
                    carry_all(totals, recent, n_sums)
                step = first_step + done
                length = min(n_sums, plan.span - step % plan.reduced_pieces * plan.piece_size)
                # The operands go in reverse, so that a zero weight saves fetching x.
                for k in range(plan.operands - plan.has_divisor - 1, -1, -1):
                    if k != OUT:
                        start = origins[k] + offset(step, reduced + k * pitch, plan.reduced_rank)
                        layout, buffer = table + k * pitch, first_buffer + k * BUFFER_BYTES
                        starts[k] = buffers.fetch(start, layout, buffer, 0, length)
                        if k == plan.mask and buffers.is_zero(starts[k], layout, length):
                            break
                else:
                    next_step = origins[X] + offset(step + 1, reduced, plan.reduced_rank)
                    next_x = next_step if done + 1 < steps else next_tile
                    buffers.look_ahead(stretches, first_buffer, next_x)
                    call_loop(plan.add_loop, recent, stretches, length)

            results, spare = recent, totals
            if steps > CARRY_EVERY:
                carry_all(totals, recent, n_sums)
                results, spare = totals, recent
            for f in range(plan.folds):
                length, width = pairs_at(table + plan.operands * pitch)[f]
                call_fold(plan.fold_loop, results, spare, n_sums // length, length, width)
                results, spare, n_sums = spare, results, n_sums // length * width

            if plan.has_divisor:
                k = plan.operands - 1
                start = origins[k]
                layout, buffer = table + k * pitch, first_buffer + k * BUFFER_BYTES
                weight_sums = buffers.fetch(start, layout, buffer, 0, n_sums)
                for i in range(n_sums):
                    summed, weight_sum = reals_at(results)[i], reals_at(weight_sums)[i]
                    mean = summed / weight_sum * repeats
                    reals_at(results)[i] = real(plan.empty) if summed == weight_sum == 0 else mean
            elif repeats != 1 or divisor != 1:
                for i in range(n_sums):
                    reals_at(results)[i] = reals_at(results)[i] / divisor * repeats
            starts[X], out = results, origins[OUT] + part * plan.part_stride
            layout, buffer = table + OUT * pitch, first_buffer + OUT * BUFFER_BYTES
            buffers.put(plan.write_loop, stretches, out, layout, buffer, 0, n_sums)

    return kernel
