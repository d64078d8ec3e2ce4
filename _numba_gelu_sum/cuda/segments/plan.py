"""How the segment kernels share out rows."""

import math
from typing import NamedTuple

from ...core.jobs import OUT, PARTIALS, Axis, Segmented, X, bare_sum, count, merge, position
from ...core.operands import (
    ITEMSIZE,
    PACKET,
    Operand,
    Role,
    accumulator,
    alignment,
    ceil_div,
    floor_power_of_two,
)
from ...core.segments import THROUGH, empty_bits, scratch_room, seam_bytes
from ...core.symbolic import call, maximum, minimum, where
from .. import launches
from ..launches import SECTOR, WARP, Access, Axes, Index, Int64, Launch, Real, Variant
from ..tuning import Tuning

FILLS = 8  # cells of the result that one thread looks at
RECORD_BYTES = 32  # that say which segment crosses a seam
MOST_THREADS = 128  # that the summing kernel's shared memory is laid out for
TAPER = 4  # how much shorter the short shares are
_DEPTH, _NARROW_DEPTH = 4, 8
_EDGE_DEPTH = 2  # an edge has several loads, and its indices take registers too
_MOST_WIDTH = 8
_FURTHER = Role.WEIGHT, Role.BIAS, Role.INCOMING, Role.TOTAL, Role.CENTRE


class Sums(NamedTuple):
    out_step: Int64  # bytes from row to row
    sums_step: Int64
    empty: Int64
    blocks: Axes  # lead from a block's index to its share's, and to its first slot
    columns: Axes  # in slots
    steps: Axes  # the rows
    cells: Axes  # lead from a cell of the result to its row
    totals: Axes  # and from an element to its divisor
    checkers: Index  # the blocks before those that walk
    first_filler: Index  # the block after them
    all_cells: Index
    rows: Index
    sums: Index
    sources: Index
    segments: Index
    slots: Index
    long_shares: Index  # the first so many are `TAPER` times as long as the short ones
    short_walk: Index
    short_rows: Index  # in a short share
    whole_segments: Index  # whether each seam moves back to the start of its segment
    mean: Index
    spread: Index
    no_weight: Real


class Seams(NamedTuple):
    out_step: Int64
    sums_step: Int64
    blocks: Axes  # lead to a block's first seam and first slot
    totals: Axes
    seams: Index
    block_seams: Index
    slots: Index
    mean: Index
    no_weight: Real


class EachRow(NamedTuple):
    blocks: Axes
    columns: Axes
    steps: Axes
    rows: Index
    sources: Index
    segments: Index
    slots: Index  # threads to a row
    fold: Index  # loads to a result
    slices_log2: Index
    walk: Index
    turns_log2: Index  # so many neighbouring walkers take turns at their rows
    spread: Index


class _Shape(NamedTuple):
    """What follows from a job's operands, whatever their lengths."""

    width: int
    depth: int
    accesses: tuple[Access, ...]
    slots: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    reach: int  # the longest of their strides
    indexed: bool


class _Grid(NamedTuple):
    slots: int
    across: int  # blockDim.x
    chunks: int  # blocks that it takes to cover a row
    walkers: int  # blockDim.y
    walk: int
    shares: int
    whole_segments: bool
    long_shares: int = 0

    def blocks(self) -> tuple[Axis, Axis]:
        return Axis(self.chunks, (0, self.across)), Axis(self.shares, (1, 0))


def plan(job: Segmented, tuning: Tuning) -> tuple[Launch, ...]:
    return _sums(job, tuning) if job.sums else (_each_row(job, tuning),)


def cell_width(width: int, dtype: str) -> int:
    """Elements of the result that one store fills."""
    return min(width, PACKET // ITEMSIZE[dtype])


def _sums(job: Segmented, tuning: Tuning) -> tuple[Launch, ...]:
    shape, sums = _shape(job), accumulator(job.terms.dtype)
    width, walk = shape.width, tuning.edge_walk_rows if shape.indexed else tuning.walk_rows
    most_shares = 1 + scratch_room(job) // (seam_bytes(job) + RECORD_BYTES)
    grid = _grid(job, count(job.columns) // width, shape.depth, tuning, walk, most_shares)
    is_long = (minimum(grid.shares, most_shares) >= tuning.many_shares) & (grid.walk >= walk)
    if not grid.whole_segments and is_long:
        grid = _tapered(grid, job.rows, most_shares, tuning.short_shares_part)
    seams = 0 if grid.whole_segments else maximum(grid.shares - 1, 0)
    threads = grid.across * grid.walkers
    scratch = (
        Operand(Role.PIECES, PARTIALS, sums, offset=seams * RECORD_BYTES),
        Operand(Role.RECORDS, PARTIALS, "int64"),
    )
    row_cells = count(job.columns) // cell_width(width, job.operands[OUT].dtype)
    cells, totals = (Axis(row_cells, (0,)), Axis(job.sums, (1,))), _totals(job)
    first_filler = job.checkers + grid.shares * grid.chunks
    first = Launch(
        _variant(job, "segments", shape, scratch, tuning),
        job.operands + scratch,
        (first_filler + ceil_div(count(cells), threads * FILLS), 1),
        (grid.across, grid.walkers),
        2 * MOST_THREADS * width * ITEMSIZE[sums],
        Sums(
            *(job.steps[OUT], seam_bytes(job) // 2, empty_bits(job)),
            *(grid.blocks(), shape.slots, shape.rows, cells, totals),
            *(job.checkers, first_filler, count(cells)),
            *(job.rows, job.sums, job.sources, job.segments, grid.slots),
            *(grid.long_shares, grid.walk, grid.walk * grid.walkers, grid.whole_segments),
            *(job.mean, job.spread),
            job.empty,
        ),
        seams * (seam_bytes(job) + RECORD_BYTES),
    )
    return (first, _seams(job, first, seams, tuning)) if seams else (first,)


def _seams(job: Segmented, first: Launch, seams: int, tuning: Tuning) -> Launch:
    (sums, records), columns = first.operands[-2:], count(job.columns)
    totals = first.arguments.totals
    width = alignment(PACKET // ITEMSIZE[sums.dtype], columns)
    slots = columns // width
    across = minimum(slots, tuning.seam_slots)
    walkers = floor_power_of_two(minimum(tuning.seam_threads // across, 2 * seams - 1))
    block_seams = minimum(walkers, tuning.block_seams)
    blocks = (
        Axis(ceil_div(slots, across), (0, across)),
        Axis(ceil_div(seams, block_seams), (block_seams, 0)),
    )
    divisor = [operand for operand in job.operands if operand.role == Role.DIVISOR]
    operands = sums._replace(role=Role.X), job.operands[OUT], records, *divisor
    shape = width, 1, _NARROW_DEPTH, first.variant.index_bits, (len(totals),)
    return Launch(
        Variant("seams", bare_sum(sums.dtype), launches.wide_accesses(operands), *shape),
        operands,
        (count(blocks), 1),
        (across, walkers),
        across * walkers * width * ITEMSIZE[sums.dtype],
        Seams(
            job.steps[OUT],
            seam_bytes(job) // 2,
            blocks,
            totals,
            seams,
            block_seams,
            slots,
            job.mean,
            job.empty,
        ),
    )


def _totals(job: Segmented) -> tuple[Axis, ...]:
    k = position(job.operands, Role.DIVISOR)
    axes = (*job.columns, Axis(job.sums, job.steps)) if k >= 0 else ()
    return merge([(size, (strides[k],)) for size, strides in axes], 1)


def _each_row(job: Segmented, tuning: Tuning) -> Launch:
    shape = _shape(job)
    fold, slices = ceil_div(job.fold, shape.width), 1
    if job.columns[0].strides[X] <= min([axis.strides[X] for axis in job.columns]):
        slices = floor_power_of_two(minimum(fold, WARP, maximum(tuning.row_slices, fold // 8)))
    slots = count(job.columns) // shape.width // fold * slices
    grid = _grid(job, slots, shape.depth, tuning, tuning.each_row_walk_rows, job.rows, slices)
    # Where rows lie close together, turns keep a warp's stores together too.
    rows_in_a_sector = floor_power_of_two(SECTOR // maximum(job.steps[OUT], 1))
    turns = call(math.gcd, grid.walkers, tuning.most_turns, rows_in_a_sector)
    return Launch(
        _variant(job, "each row", shape, (), tuning),
        job.operands,
        (grid.shares * grid.chunks, 1),
        (grid.across, grid.walkers),
        0,
        EachRow(
            *(grid.blocks(), shape.slots, shape.rows),
            *(job.rows, job.sources, job.segments, slots, fold, slices.bit_length() - 1),
            *(grid.walk, turns.bit_length() - 1, job.spread),
        ),
    )


def _grid(
    job: Segmented,
    slots: int,
    depth: int,
    tuning: Tuning,
    walk: int,
    most_shares: int,
    together: int = 1,
) -> _Grid:
    """So many neighbouring slots must stay `together` in a block."""
    rows, threads, small_walk = maximum(job.rows, 1), tuning.segment_threads, tuning.small_walk_rows
    # A small input is bound by latency, so its walks are only as long as fills the GPU once.
    resident = tuning.multiprocessors * tuning.segment_resident_threads
    walk = minimum(walk, ceil_div(rows * slots, resident * _DEPTH) * _DEPTH)
    most_across = maximum(WARP, threads // ceil_div(rows, walk))
    whole_segments = False
    if job.sums:
        # One block can take each segment whole, if it has walkers enough to finish the average one
        # quickly, and even one that has all the rows in good time.
        for_average = ceil_div(rows, job.sums * small_walk)
        needed = maximum(for_average, ceil_div(rows, tuning.hub_walk_batches * depth))
        if whole_segments := bool((walk <= small_walk) & (needed <= threads // 2)):
            most_across, most_shares = minimum(most_across, threads // needed), rows
    across = ceil_div(ceil_div(slots, ceil_div(slots, most_across)), together) * together
    walkers = threads // across
    if not job.sums:  # narrow ones take turns
        walkers = where(across * 4 <= WARP, floor_power_of_two(walkers), walkers)
    walk = maximum(walk, ceil_div(rows, most_shares * walkers))
    shares = ceil_div(job.rows, walkers * walk)
    return _Grid(slots, across, ceil_div(slots, across), walkers, walk, shares, whole_segments)


def _tapered(grid: _Grid, rows: int, most_shares: int, short_part: float) -> _Grid:
    least = rows * (short_part + (1 - short_part) / TAPER) / (most_shares * grid.walkers)
    walk = call(math.ceil, maximum(grid.walk / TAPER, least) / _DEPTH) * _DEPTH
    if_all_short = ceil_div(rows, walk * grid.walkers)
    long_shares = call(int, if_all_short * (1 - short_part) / TAPER)
    shares = if_all_short - (TAPER - 1) * long_shares
    return grid._replace(walk=walk, shares=shares, long_shares=long_shares)


def _shape(job: Segmented) -> _Shape:
    operands, terms, columns, steps = job.operands, job.terms, job.columns, job.steps
    roles, (first, *others) = [operand.role for operand in operands], columns
    stored = position(operands, Role.STORED) if terms.summed else OUT
    width = _MOST_WIDTH  # as many elements as every load of x and every store of a term can take
    for k in (X, stored) if terms.stored else (X,):
        size, strides = ITEMSIZE[operands[k].dtype], [axis.strides[k] for axis in others]
        aligned = alignment(PACKET, operands[k].phase, first.size * size, steps[k], *strides)
        width = min(width, aligned // size if first.strides[k] == size else 1)

    accesses = [*launches.wide_accesses(operands)]
    indexed = Role.SOURCE in roles or Role.INDEX in roles
    for k, (role, _, dtype, _, _) in enumerate(operands):
        if role in _FURTHER:
            along, *across = [axis.strides[k] for axis in columns]
            way = launches.way_to_read(operands[k], width, along, [*across, steps[k]])
            accesses[k] = Access(role, dtype, way)
        if role in (*_FURTHER, Role.X) or k == stored:
            once = THROUGH.get(role) not in roles and bool(steps[k])
            accesses[k] = accesses[k]._replace(
                streamed=indexed and once and accesses[k].way == "wide"
            )
    wide = sum([one.role in _FURTHER and one.way != "repeat" for one in accesses])
    depth = _DEPTH if wide or width * ITEMSIZE[operands[X].dtype] == PACKET else _NARROW_DEPTH
    if wide and indexed:
        depth = _EDGE_DEPTH
    slots, rows = launches.in_units_of(width, columns), (Axis(1, steps),)
    reach = maximum(*[abs(stride) for axis in slots + rows for stride in axis.strides])
    return _Shape(width, depth, (*accesses,), slots, rows, reach, indexed)


def _variant(
    job: Segmented, family: str, shape: _Shape, scratch: tuple[Operand, ...], tuning: Tuning
) -> Variant:
    # Twice, since a walk and a search may each overshoot by their own length.
    most = 2 * maximum(job.rows, job.sources, job.segments, (job.sums or 1) * count(job.columns))
    bits = launches.index_bits(maximum(most, shape.reach), (), tuning)
    ranks = len(shape.slots), len(_totals(job))
    accesses = shape.accesses + launches.wide_accesses(scratch)
    return Variant(family, job.terms, accesses, shape.width, 1, shape.depth, bits, ranks)
