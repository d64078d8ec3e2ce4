"""How the threads of the sweep kernel share out slots and steps, in the terms of its file."""

import math
from typing import NamedTuple

from ...core.jobs import (
    OUT,
    PARTIALS,
    Axis,
    Reduction,
    X,
    count,
    merge,
    most_parts,
    partial_bytes,
    scaled,
    split,
)
from ...core.operands import ITEMSIZE, PACKET, accumulator, ceil_div, floor_power_of_two
from .launches import (
    FEW_THREADS,
    WARP,
    Axes,
    Index,
    Int64,
    Launch,
    Read,
    Real,
    Variant,
    further_reads,
    in_units_of,
    index_bits,
    inner_outputs,
    padded,
    transposes,
)

_COLUMNS = "columns", "shifted"
_THREADS = 256
_RESIDENT = 1536  # threads that a multiprocessor holds, roughly, at these kernels' register use
_WAVES = 32  # times the GPU should be filled over, so that the last wave's idling is small
_BATCHES = 4  # of loads for each thread, below which its set-up starts to show
_RUN = 128  # bytes that neighbouring threads should read side by side
_SPLIT_BLOCKS = 24  # for each multiprocessor, at most, from splitting a reduction
_SPLIT_SHARE = 400  # bytes of x for each byte of partial sums, at least, once the GPU is full
_TAIL_SHARE, _TAIL_BYTES = 100, 96 << 20  # the same, to avoid a tail in an x of at least this size
_TAIL_WAVES = 1.4  # up to which the last wave leaves the GPU mostly idle
_MEDIUM_BYTES, _MEDIUM_STEPS = 32 << 20, 2048  # up to here short runs cost less than a second pass
_MANY_PIECES = 3 << 20  # short pieces in x, from which joining them repays a second pass
_SMALL = 1 << 21  # elements, up to which the longest chain of loads sets the time
_LOADS_PER_STORE = 1.5  # scattered loads that take as long as one scattered store
_TAPER = 4  # how much shorter the last parts of a split are

# (lanes, depth) by the most steps that a thread takes: lanes make up for a short walk.
_WIDE_SHAPES = ((1, (4, 1)), (2, (2, 2)), (math.inf, (1, 4)))
_SHIFTED_SHAPES = ((1, (4, 1)), (6, (2, 2)), (math.inf, (1, 4)))
_STRIDED_SHAPES = ((4, (8, 4)), (math.inf, (4, 8)))
_FEW_OUTPUTS_SHAPE = (1, 16)
_SEVERAL_OPERANDS_SHAPE = (4, 4)  # each needs registers for every narrow load in flight


class Arguments(NamedTuple):
    part_stride: Int64  # bytes between the sums of one part and the next
    kept: Axes  # in slots
    reduced: Axes  # in steps
    columns: Index  # the length of the first kept axis
    slots: Index
    steps: Index  # for ragged rows, their length in elements
    long_parts: Index  # so many parts have `long_steps`, and the rest have `short_steps`
    long_steps: Index
    short_steps: Index
    slices_log2: Index
    output_stride: Index  # bytes between the outputs of a slot
    wide_store: Index  # whether one instruction can store them all
    repeats: Real
    divisor: Real
    scale: Real


class Work(NamedTuple):
    """A job as a family sees it."""

    family: str
    size: int  # bytes in an element
    width: int
    slot_outputs: int
    slots: int
    inner: int  # slots that lie side by side
    terms: int
    steps: int
    coalescing: int  # the fewest slices worth having


class Walk(NamedTuple):
    lanes: int
    depth: int
    across: int  # blockDim.x: neighbouring slots
    slices: int
    groups: int  # further slots; blockDim.y is slices * groups
    parts: int
    cuts: tuple[int, int, int]  # long_parts, long_steps, short_steps


def plan(job: Reduction, family: str, multiprocessors: int) -> tuple[Launch, ...]:
    work = measure(job, family)
    large = is_large(count(job.kept) * work.terms)
    walk = (walk_large if large else walk_small)(job, work, multiprocessors)
    if walk.parts == 1:
        return (launch(job, work, walk),)
    first, second = split(job, walk.parts)
    return launch(first, work, walk, partial_bytes(job)), second_pass(second, multiprocessors)


def is_large(elements: int) -> bool:
    return elements > _SMALL


def scatters_stores(job: Reduction) -> bool:
    """Whether the result is a transpose of x, and the sums are too short to hide that."""
    return count(job.reduced) * ITEMSIZE[job.operands[X].dtype] <= _RUN and transposes(job)


def second_pass(job: Reduction, multiprocessors: int) -> Launch:
    work = measure(job, "strided")
    walk = walk_large(job, work, multiprocessors)
    if work.steps > 2 * walk.slices * walk.depth and work.slots <= multiprocessors:
        slices = 2 * _THREADS  # the largest block, for each of a few long sums
        _, cuts = _cut(work.steps, 1, slices * walk.depth, False)
        walk = walk._replace(across=1, slices=slices, groups=1, cuts=cuts)
    return launch(job, work, walk)


def measure(job: Reduction, family: str) -> Work:
    size, terms = ITEMSIZE[job.operands[X].dtype], count(job.reduced)
    width = 1 if family == "strided" else PACKET // size
    slot_outputs = width if family in _COLUMNS else 1
    slots = ceil_div(job.kept[0].size, slot_outputs) * count(job.kept[1:])
    inner = ceil_div(inner_outputs(job), slot_outputs)
    steps = terms // (width // slot_outputs)

    # Slices fill out the run of memory that a narrow row of slots leaves.
    run, coalescing = min(_RUN // (width * size), WARP), 1
    if inner < run:
        least_steps = 4 if len(job.operands) == 2 else 8  # each operand adds to a thread's set-up
        affordable = max(steps // least_steps, min(steps // 2, 2))
        coalescing = floor_power_of_two(min(ceil_div(run, inner), affordable))
    return Work(family, size, width, slot_outputs, slots, inner, terms, steps, coalescing)


def in_patches(job: Reduction, family: str) -> Reduction:
    """Reorder the slots where the result is a transpose of x and the sums are short.

    A warp that follows x scatters its stores, and one that follows the result scatters its loads.
    So it takes a patch: a few slots along x, and then the same few further along the result.
    """
    work, (first, *others) = measure(job, family), job.kept

    def requests(side: int) -> float:
        """For each output, when the patch has `side` slots along x."""
        return work.steps / (side * work.slot_outputs) + _LOADS_PER_STORE * side / WARP

    sides = (n for n in range(1, WARP + 1) if first.size % (n * work.slot_outputs) == 0)
    side = min(sides, key=requests)
    if requests(side) >= requests(WARP):
        return job
    size = side * work.slot_outputs
    others.append(Axis(first.size // size, scaled(first.strides, size)))
    others.sort(key=lambda axis: abs(axis.strides[OUT]))
    return job._replace(kept=merge([(size, first.strides), *others], len(job.operands)))


def walk_small(job: Reduction, work: Work, multiprocessors: int) -> Walk:
    """For a small input: one batch of loads for each thread, in blocks as narrow as that takes."""
    slots, steps, depth = work.slots, work.steps, 4
    most_across = min(work.inner, slots, WARP)
    filling = multiprocessors * _RESIDENT // slots
    sharing = max(work.coalescing, min(ceil_div(steps, depth), filling))
    slices = floor_power_of_two(2 * sharing - 1)
    across = min(most_across, max(2, _THREADS // slices))
    slices, parts = min(slices, floor_power_of_two(2 * _THREADS // across)), 1
    if steps > slices * depth * _BATCHES and sharing >= 2 * slices:
        across, slices = most_across, floor_power_of_two(FEW_THREADS // most_across)
        parts = min(ceil_div(sharing, slices), most_parts(job))
    groups = min(FEW_THREADS // (across * slices), ceil_div(slots, across)) or 1
    return Walk(1, depth, across, slices, groups, *_cut(steps, parts, slices * depth, False))


def walk_large(
    job: Reduction, work: Work, multiprocessors: int, split_blocks: int = _SPLIT_BLOCKS
) -> Walk:
    """For a large input, which is bound by bandwidth, and for a second pass."""
    _, size, width, _, slots, inner, terms, steps, coalescing = work
    adding = job.operands[X].array == PARTIALS
    resident, part_limit = multiprocessors * _RESIDENT, 1 if adding else most_parts(job)
    lanes, depth = _FEW_OUTPUTS_SHAPE if adding else _thread_shape(job, work)
    owners = ceil_div(slots, lanes)

    # Threads to a slot: enough to fill the GPU once at any price, and to fill it many times over
    # while each still has several batches to do.
    once = min(ceil_div(resident, owners), steps // depth)
    often = min(_WAVES * resident // owners, steps // (depth * _BATCHES))
    sharing = max(coalescing, once, often)

    x_bytes = slots * steps * width * size
    pieces = _pieces_to_join(job, x_bytes)
    across = min(inner * pieces, owners, WARP)
    if (across < min(inner, owners) or pieces > 1) and owners < _THREADS:
        across = ceil_div(owners, ceil_div(owners, across))  # no nearly empty last block
    medium = x_bytes <= _MEDIUM_BYTES and steps <= _MEDIUM_STEPS
    if (medium and width > 1) or adding:
        # Rather than split, spread the slots over more blocks.
        filling = max(ceil_div(owners * _THREADS, resident), _THREADS * depth // max(steps, 1))
        across = min(across, max(2, filling))
    if adding:
        sharing *= 2  # a second pass is all latency: aim at one batch for each thread

    plenty = across * sharing < _THREADS or owners * (FEW_THREADS // across) >= 5 * resident
    threads = FEW_THREADS if width > 1 and plenty else _THREADS
    if work.family in _COLUMNS and _may_skip_loads(job):
        # Masks make the blocks' work uneven, and smaller blocks share it out better.
        narrow = floor_power_of_two(max(_RUN // PACKET, _THREADS // max(sharing, 1)))
        across, threads = min(across, narrow), FEW_THREADS
    slices = floor_power_of_two(min(sharing, threads * 3 // 2 // across))
    groups = max(1, min(threads // (across * slices), ceil_div(owners, across)))

    # What one block cannot share out goes to several, and costs scratch and a second pass.
    blocks, batch = ceil_div(owners, across * groups), slices * depth
    sum_size = ITEMSIZE[accumulator(job.term.dtype)]
    cheap = terms * size // (_SPLIT_SHARE * sum_size)
    many = min(often // slices, split_blocks * multiprocessors // blocks)
    parts = max(1, once // slices, min(many, cheap))
    waves = parts * blocks * across * slices * groups / resident
    if x_bytes >= _TAIL_BYTES and _leaves_a_tail(job, work, waves):
        parts = max(parts, min(many, terms * size // (_TAIL_SHARE * sum_size)))
    parts = min(parts, part_limit, 65535)
    if steps <= batch * 2 * _BATCHES:
        parts = 1  # a second launch would take longer than finishing alone
    taper = parts * blocks * threads > resident and 4 <= parts <= part_limit // 2
    return Walk(lanes, depth, across, slices, groups, *_cut(steps, parts, batch, taper))


def _leaves_a_tail(job: Reduction, work: Work, waves: float) -> bool:
    """Whether a few blocks would run on alone after the rest, while most of the GPU idles."""
    if len(job.operands) > 2 or work.size == 8:  # their registers, and so their waves, vary
        return False
    if work.size == 2 or work.width == 1:  # two thirds as many threads are resident
        waves *= 1.5
    return 1 < waves <= _TAIL_WAVES


def _pieces_to_join(job: Reduction, x_bytes: int) -> int:
    """How many neighbouring sums a block takes, where each is made of short pieces far apart.

    Such are the sums of (N, C, 3, 3) over all but C: alone, each would use a fraction of every
    run that it fetches.
    """
    inside, outside = job.reduced[0].strides[X], job.reduced[-1].strides[X]
    piece = min([step[X] for _, step in job.kept if inside < step[X] < outside], default=_RUN)
    worthwhile = piece <= _RUN // 2 and x_bytes > piece * _MANY_PIECES
    return floor_power_of_two(2 * _RUN // piece) if worthwhile else 1


def _may_skip_loads(job: Reduction) -> bool:
    roles = [operand.role for operand in job.operands]
    return "weight" in roles and "gradient" not in roles


def _cut(steps: int, parts: int, batch: int, taper: bool) -> tuple[int, tuple[int, int, int]]:
    """Parts of whole batches. Short ones at the end keep the GPU from idling behind long ones."""
    long_steps = short_steps = (ceil_div(steps, parts * batch) or 1) * batch
    long_parts = parts = ceil_div(steps, long_steps) or 1
    if taper:
        long_parts, short_steps = parts * 3 // 4, ceil_div(long_steps, _TAPER * batch) * batch
        parts = long_parts + ceil_div(steps - long_parts * long_steps, short_steps)
    return parts, (long_parts, long_steps, short_steps)


def _steps_are_dear(job: Reduction, work: Work) -> bool:
    """Whether finding a step outweighs its load, so that lanes should share the finding."""
    small_loads = work.size == 2 or job.reduced[0].size * work.size < _RUN
    return len(job.reduced) > 1 and work.inner == 1 and small_loads


def _thread_shape(job: Reduction, work: Work) -> tuple[int, int]:
    if work.family == "strided" and work.slots < (16 if _steps_are_dear(job, work) else 64):
        return _FEW_OUTPUTS_SHAPE
    if work.family == "strided" and len(job.operands) > 2:
        return _SEVERAL_OPERANDS_SHAPE
    shapes = {"strided": _STRIDED_SHAPES, "shifted": _SHIFTED_SHAPES}.get(work.family, _WIDE_SHAPES)
    if work.family == "ragged":  # rows differ in their edges, so a thread takes only one
        return shapes[-1][1]
    return next(shape for most, shape in shapes if work.steps // work.coalescing <= most)


def launch(job: Reduction, work: Work, walk: Walk, part_stride: int = 0) -> Launch:
    family, _, width, slot_outputs, slots, _, terms, steps, _ = work
    lanes, depth, across, slices, groups, parts, cuts = walk
    kept, reduced, out = job.kept, job.reduced, job.operands[OUT]
    reads: tuple[Read, ...] = ()
    if len(job.operands) > 2:
        along_load = kept + reduced if family in _COLUMNS else reduced + kept
        reads = further_reads(job, width, along_load, family in ("columns", "rows"))
        kept = padded(kept, 2)
    if family in _COLUMNS:
        kept = in_units_of(width, kept)
    elif family != "strided":
        reduced = in_units_of(width, reduced)

    target_size, output_stride = ITEMSIZE[out.dtype], job.kept[0].strides[OUT]
    offsets = out.phase | part_stride
    for axis in kept:
        offsets |= axis.strides[OUT]
    wide_store = output_stride == target_size and not offsets % PACKET % (
        slot_outputs * target_size
    )

    sums = across * slices * groups * lanes * slot_outputs if slices > 1 else 0
    bits = index_bits(max(slots * slot_outputs, terms), kept + reduced)
    dtypes, ranks = (job.operands[X].dtype, out.dtype), (len(kept), len(reduced))
    return Launch(
        Variant(family, job.term, *dtypes, width, lanes, depth, bits, ranks, reads, slot_outputs),
        job.operands,
        (ceil_div(slots, across * groups * lanes), parts),
        (across, slices * groups),
        sums * ITEMSIZE[accumulator(job.term.dtype)],
        Arguments(
            part_stride,
            *(kept, reduced),
            *(job.kept[0].size, slots, terms if family == "ragged" else steps, *cuts),
            *(
                slices.bit_length() - 1,
                output_stride,
                wide_store,
                job.repeats,
                job.divisor,
                job.scale,
            ),
        ),
        parts * part_stride,
    )
