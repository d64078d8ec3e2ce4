"""How the threads of the sweep kernel share out slots and steps, in the terms of its file."""

import math
from typing import NamedTuple

import numpy as np

from ...core.jobs import (
    ITEMSIZE,
    PACKET,
    Axis,
    Reduction,
    accumulator,
    ceil_div,
    count,
    merge,
    most_parts,
    split,
)
from .common import (
    FEW_THREADS,
    WARP,
    Launch,
    Variant,
    index_bits,
    inner_outputs,
    integer,
    pack,
    reduction_launch,
    transposes,
)

_THREADS = 256
_RESIDENT = 1536  # threads that a multiprocessor holds, roughly, at these kernels' register use
_WAVES = 32  # times the GPU should be filled over, so that the last wave's idling is small
_BATCHES = 4  # of loads for each thread, below which its set-up starts to show
_RUN = 128  # bytes that neighbouring threads should read side by side
_SPLIT_BLOCKS = 24  # for each multiprocessor, at most, from splitting a reduction
_SPLIT_SHARE = 400  # bytes of x for each byte of partial sums, at least, once the GPU is full
_MEDIUM_BYTES, _MEDIUM_STEPS = 32 << 20, 2048  # up to here short runs cost less than a second pass
_SMALL = 1 << 21  # elements, up to which the longest chain of loads sets the time
_LOADS_PER_STORE = 1.5  # scattered loads that take as long as one scattered store
_TAPER = 4  # how much shorter the last parts of a split are

# (lanes, depth) by the most steps that a thread takes: lanes make up for a short walk.
_WIDE_SHAPES = ((1, (4, 1)), (2, (2, 2)), (math.inf, (1, 4)))
_STRIDED_SHAPES = ((4, (8, 4)), (math.inf, (4, 8)))
_FEW_OUTPUTS_SHAPE = (1, 16)


class _Walk(NamedTuple):
    family: str
    width: int
    lanes: int
    depth: int
    across: int  # blockDim.x: neighbouring slots
    slices: int
    groups: int  # further slots; blockDim.y is slices * groups
    parts: int
    cuts: tuple[int, int, int]  # so many parts have so many steps, and the rest have this many


def plan(job: Reduction, family: str, multiprocessors: int) -> tuple[Launch, ...]:
    job = _in_patches(job, family)
    choose = _spread if count(job.kept) * count(job.reduced) <= _SMALL else _walk
    walk = choose(job, family, multiprocessors, most_parts(job))
    if walk.parts == 1:
        return (_sweep(job, walk),)
    first, second = split(job, walk.parts)
    return _sweep(first, walk), _sweep(second, _walk(second, "strided", multiprocessors, 1))


def _measure(job: Reduction, family: str) -> tuple[int, int, int, int, int]:
    """Width, slots, the slots that lie side by side, steps, and the fewest slices worth having."""
    size = ITEMSIZE[job.source]
    width = 1 if family == "strided" else PACKET // size
    slot_outputs = width if family == "columns" else 1
    slots, inner = count(job.kept) // slot_outputs, max(1, inner_outputs(job) // slot_outputs)
    steps = count(job.reduced) // (width // slot_outputs)

    # Slices fill out the run of memory that a narrow row of slots leaves.
    run = min(_RUN // (width * size), WARP)
    affordable = max(steps // 4, min(steps // 2, 2))
    return width, slots, inner, steps, _floor_power_of_two(min(ceil_div(run, inner), affordable))


def _in_patches(job: Reduction, family: str) -> Reduction:
    """Reorder the slots where the result is a transpose of x and the sums are short.

    A warp that follows x scatters its stores, and one that follows the result scatters its loads.
    So it takes a patch: a few slots along x, and then the same few further along the result.
    """
    if not transposes(job) or count(job.reduced) * ITEMSIZE[job.source] > _RUN:
        return job
    first, *others = job.kept
    width, _, _, steps, _ = _measure(job, family)
    slot_outputs = width if family == "columns" else 1

    def requests(side: int) -> float:
        """For each output, when the patch has `side` slots along x."""
        return steps / (side * slot_outputs) + _LOADS_PER_STORE * side / WARP

    sides = (n for n in range(1, WARP + 1) if first.size % (n * slot_outputs) == 0)
    side = min(sides, key=requests)
    if requests(side) >= requests(WARP):
        return job
    size = side * slot_outputs
    others.append(Axis(first.size // size, first.stride * size, first.out_stride * size))
    others.sort(key=lambda axis: abs(axis.out_stride))
    return job._replace(kept=merge([first._replace(size=size), *others]))


def _spread(job: Reduction, family: str, multiprocessors: int, part_limit: int) -> _Walk:
    """For a small input: one batch of loads for each thread, in blocks as narrow as that takes."""
    width, slots, inner, steps, coalescing = _measure(job, family)
    depth, most_across = 4, min(inner, slots, WARP)
    sharing = max(coalescing, min(ceil_div(steps, depth), multiprocessors * _RESIDENT // slots))
    slices = _floor_power_of_two(2 * sharing - 1)
    across = min(most_across, max(2, _THREADS // slices))
    slices, parts = min(slices, _floor_power_of_two(2 * _THREADS // across)), 1
    if steps > slices * depth * _BATCHES and sharing >= 2 * slices:
        across, slices = most_across, _floor_power_of_two(FEW_THREADS // most_across)
        parts = min(ceil_div(sharing, slices), part_limit)
    groups = max(1, min(FEW_THREADS // (across * slices), ceil_div(slots, across)))
    return _Walk(
        family, width, 1, depth, across, slices, groups, *_cut(steps, parts, slices * depth, False)
    )


def _walk(job: Reduction, family: str, multiprocessors: int, part_limit: int) -> _Walk:
    """For a large input, which is bound by bandwidth, and for a second pass."""
    size, resident = ITEMSIZE[job.source], multiprocessors * _RESIDENT
    width, slots, inner, steps, coalescing = _measure(job, family)
    lanes, depth = _thread_shape(job, family, slots, steps // coalescing)
    owners = ceil_div(slots, lanes)

    # Threads to a slot: enough to fill the GPU once at any price, and to fill it many times over
    # while each still has several batches to do.
    once = min(ceil_div(resident, owners), steps // depth)
    often = min(_WAVES * resident // owners, steps // (depth * _BATCHES))
    sharing = max(coalescing, once, often)

    across = min(inner, owners, WARP)
    if across < min(inner, owners) and owners < _THREADS:
        across = ceil_div(owners, ceil_div(owners, across))  # no nearly empty last block
    medium = slots * steps * width * size <= _MEDIUM_BYTES and steps <= _MEDIUM_STEPS
    if (medium and width > 1) or job.form == "identity":
        # Rather than split, spread the slots over more blocks.
        filling = max(ceil_div(owners * _THREADS, resident), _THREADS * depth // max(steps, 1))
        across = min(across, max(2, filling))
    if job.form == "identity":
        sharing *= 2  # a second pass is all latency: aim at one batch for each thread

    plenty = across * sharing < _THREADS or owners * (FEW_THREADS // across) >= 5 * resident
    threads = FEW_THREADS if width > 1 and plenty else _THREADS
    slices = _floor_power_of_two(min(sharing, threads * 3 // 2 // across))
    groups = max(1, min(threads // (across * slices), ceil_div(owners, across)))

    # What one block cannot share out goes to several, and costs scratch and a second pass.
    blocks, batch = ceil_div(owners, across * groups), slices * depth
    cheap = count(job.reduced) * size // (_SPLIT_SHARE * ITEMSIZE[accumulator(job.source)])
    many = min(often // slices, _SPLIT_BLOCKS * multiprocessors // blocks, cheap)
    parts = max(1, min(max(once // slices, many), part_limit, 65535))
    if steps <= batch * 2 * _BATCHES:
        parts = 1  # a second launch would take longer than finishing alone
    taper = parts * blocks * threads > resident and 4 <= parts <= part_limit // 2
    return _Walk(
        family, width, lanes, depth, across, slices, groups, *_cut(steps, parts, batch, taper)
    )


def _cut(steps: int, parts: int, batch: int, taper: bool) -> tuple[int, tuple[int, int, int]]:
    """Parts of whole batches. Short ones at the end keep the GPU from idling behind long ones."""
    long_steps = max(1, ceil_div(steps, parts * batch)) * batch
    short_steps = ceil_div(long_steps, _TAPER * batch) * batch
    long_parts = parts = max(1, ceil_div(steps, long_steps))
    if taper:
        long_parts = parts * 3 // 4
        parts = long_parts + ceil_div(steps - long_parts * long_steps, short_steps)
    return parts, (long_parts, long_steps, short_steps)


def _thread_shape(job: Reduction, family: str, slots: int, steps: int) -> tuple[int, int]:
    if family == "strided" and (slots < 64 or job.form == "identity"):
        return _FEW_OUTPUTS_SHAPE
    shapes = _STRIDED_SHAPES if family == "strided" else _WIDE_SHAPES
    if family == "ragged":  # rows differ in their edges, so a thread takes only one
        return shapes[-1][1]
    return next(shape for most, shape in shapes if steps <= most)


def _sweep(job: Reduction, walk: _Walk) -> Launch:
    kept, reduced, column = job.kept, job.reduced, job.kept[0]
    bits = index_bits(kept, reduced, scale=walk.width)
    slot_outputs = walk.width if walk.family == "columns" else 1
    if walk.family == "columns":
        kept = _in_units_of(walk.width, kept)
    elif walk.family != "strided":
        reduced = _in_units_of(walk.width, reduced)
    steps = count(job.reduced if walk.family == "ragged" else reduced)

    target_size = ITEMSIZE[job.target]
    store = min(PACKET, slot_outputs * target_size)
    offsets = [job.out_phase, *(axis.out_stride for axis in kept)]
    wide_store = column.out_stride == target_size and all(o % store == 0 for o in offsets)

    threads = walk.across * walk.slices * walk.groups
    sums = threads * walk.lanes * slot_outputs if walk.slices > 1 else 0
    integers = (
        count(kept),
        steps,
        *walk.cuts,
        walk.slices.bit_length() - 1,
        column.out_stride,
        wide_store,
    )
    return reduction_launch(
        job,
        Variant(
            *(walk.family, job.source, job.target, job.form),
            width=walk.width,
            lanes=walk.lanes,
            depth=walk.depth,
            index_bits=bits,
            ranks=(len(kept), len(reduced)),
        ),
        grid=(ceil_div(count(kept), walk.across * walk.groups * walk.lanes), walk.parts),
        block=(walk.across, walk.slices * walk.groups),
        shared_bytes=sums * ITEMSIZE[accumulator(job.source)],
        arguments=(
            np.int64(count(job.kept) * target_size),
            pack(kept, bits),
            pack(reduced, bits),
            *(integer(value, bits) for value in integers),
        ),
    )


def _in_units_of(width: int, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    size, stride, out_stride = axes[0]
    return (Axis(size // width, stride * width, out_stride * width), *axes[1:])


def _floor_power_of_two(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1
