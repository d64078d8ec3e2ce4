"""Plans the launches for segments and graphs. `segment_kernels` has their kernels.

Rows are shared out evenly, whatever the offsets hold, so no long segment can stall the GPU.

A *slot* is one load's width of columns. A *walker* is the threads of one threadIdx.y: each owns a
slot, and together they *walk* some consecutive rows. The walks of a block make up its *share*, and
a *seam* lies between two shares. A *cell* is one store's width of the result.

    segments   adds up the segments within each share, fills the empty ones and checks the offsets
    seams      the second pass, which adds up the pieces of the segments that cross a seam
    each row   computes a gradient that has a result for each row
"""

import math
from typing import NamedTuple

from ..core.jobs import (
    INDEXED_BY,
    OUT,
    PARTIALS,
    Axis,
    Segmented,
    X,
    bare_sum,
    count,
    empty_bits,
    merge,
    position,
    seam_budget,
    seam_bytes,
)
from ..core.layout import (
    ITEMSIZE,
    VECTOR_BYTES,
    Operand,
    Role,
    accumulator,
    alignment,
    ceil_div,
    floor_power_of_two,
)
from ..core.symbolic import call, maximum, minimum, where
from . import launches
from .launches import SECTOR, WARP, Access, Axes, Index, Int64, Launch, Real, Variant
from .tuning import Tuning

FILL_CELLS = 8  # the cells for each thread of a block that fills empty segments
RECORD_BYTES = 32  # the size of the record that says which segment crosses a seam
MAX_THREADS = 128  # the block size that the summing kernel's shared memory is laid out for
TAPER = 4  # the length of a long share over that of a short one
_UNROLL, _NARROW_UNROLL = 4, 8
_EDGE_UNROLL = 2  # An edge has several loads, and its indices take registers too.
_MAX_WIDTH = 8
_OTHER_INPUTS = Role.WEIGHT, Role.BIAS, Role.GRAD_OUTPUT, Role.WEIGHT_SUM, Role.MEAN


class Sums(NamedTuple):
    """The arguments of the "segments" kernel. The rest are as in `Segmented`."""

    out_stride: Int64
    partials_stride: Int64
    empty_bits: Int64  # a word filled with the result of an empty segment
    blocks: Axes  # a block's index -> its share and its first slot
    columns: Axes  # a slot -> each operand's offset within a row
    row_strides: Axes
    cells: Axes  # a cell -> its row of the result
    divisors: Axes  # an element of the result -> the offset of its divisor
    checkers: Index  # the number of leading blocks, which check the offsets
    first_filler: Index  # the first of the trailing blocks, which fill empty segments
    cell_count: Index
    rows: Index
    sums: Index
    sources: Index
    segments: Index
    slots: Index
    long_shares: Index  # the number of leading shares that are `TAPER` times as long
    short_walk: Index  # the rows of one walk in a short share
    short_rows: Index  # the rows of a short share
    whole_segments: Index  # whether each seam moves back to the start of its segment
    mean: Index
    divides_terms: Index
    empty: Real


class Seams(NamedTuple):
    """The arguments of the "seams" kernel."""

    out_stride: Int64
    partials_stride: Int64
    blocks: Axes  # a block's index -> its first seam and its first slot
    divisors: Axes
    seams: Index
    block_seams: Index
    slots: Index
    mean: Index
    empty: Real


class EachRow(NamedTuple):
    """The arguments of the "each row" kernel."""

    blocks: Axes
    columns: Axes
    row_strides: Axes
    rows: Index
    sources: Index
    segments: Index
    slots: Index  # the threads that share a row
    summed_slots: Index  # the slots that one result adds up
    slices_log2: Index  # Slices are neighbouring threads that take turns at those slots.
    walk: Index  # the rows of one walker
    turns_log2: Index  # This many neighbouring walkers take turns at their rows.
    divides_terms: Index


class _LoadShape(NamedTuple):
    """How a job's operands are loaded, whatever their number of rows."""

    width: int
    unroll: int
    accesses: tuple[Access, ...]
    slots: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    max_stride: int
    indexed: bool  # whether any operand's rows are found through an index


class _Grid(NamedTuple):
    slots: int
    block_x: int  # blockDim.x
    row_blocks: int  # the blocks that it takes to cover a row
    walkers: int  # blockDim.y
    walk: int  # the rows of one walker
    shares: int
    whole_segments: bool
    long_shares: int = 0

    def blocks(self) -> tuple[Axis, Axis]:
        return Axis(self.row_blocks, (0, self.block_x)), Axis(self.shares, (1, 0))


def plan(job: Segmented, tuning: Tuning) -> tuple[Launch, ...]:
    return _plan_sums(job, tuning) if job.sums else (_plan_each_row(job, tuning),)


def cell_width(width: int, dtype: str) -> int:
    """The number of elements of the result that one store fills."""
    return min(width, VECTOR_BYTES // ITEMSIZE[dtype])


def _plan_sums(job: Segmented, tuning: Tuning) -> tuple[Launch, ...]:
    shape, sums_dtype = _load_shape(job), accumulator(job.terms.dtype)
    width, walk = shape.width, tuning.edge_walk_rows if shape.indexed else tuning.walk_rows
    max_shares = 1 + seam_budget(job) // (seam_bytes(job) + RECORD_BYTES)
    grid = _grid(job, count(job.columns) // width, shape.unroll, tuning, walk, max_shares)
    is_long = (minimum(grid.shares, max_shares) >= tuning.many_shares) & (grid.walk >= walk)
    if not grid.whole_segments and is_long:
        grid = _tapered(grid, job.rows, max_shares, tuning.short_shares_fraction)
    seams = 0 if grid.whole_segments else maximum(grid.shares - 1, 0)
    threads = grid.block_x * grid.walkers
    scratch = (
        Operand(Role.PARTIAL_SUMS, PARTIALS, sums_dtype, offset=seams * RECORD_BYTES),
        Operand(Role.SEAMS, PARTIALS, "int64"),
    )
    row_cells = count(job.columns) // cell_width(width, job.operands[OUT].dtype)
    cells, divisors = (Axis(row_cells, (0,)), Axis(job.sums, (1,))), _divisor_axes(job)
    first_filler = job.checkers + grid.shares * grid.row_blocks
    launch = Launch(
        _variant(job, "segments", shape, scratch, tuning),
        job.operands + scratch,
        (first_filler + ceil_div(count(cells), threads * FILL_CELLS), 1),
        (grid.block_x, grid.walkers),
        2 * MAX_THREADS * width * ITEMSIZE[sums_dtype],
        Sums(
            *(job.row_strides[OUT], seam_bytes(job) // 2, empty_bits(job)),
            *(grid.blocks(), shape.slots, shape.rows, cells, divisors),
            *(job.checkers, first_filler, count(cells)),
            *(job.rows, job.sums, job.sources, job.segments, grid.slots),
            *(grid.long_shares, grid.walk, grid.walk * grid.walkers, grid.whole_segments),
            *(job.mean, job.divides_terms),
            job.empty,
        ),
        seams * (seam_bytes(job) + RECORD_BYTES),
    )
    return (launch, _plan_seams(job, launch, seams, tuning)) if seams else (launch,)


def _plan_seams(job: Segmented, first: Launch, seams: int, tuning: Tuning) -> Launch:
    (sums, records), columns = first.operands[-2:], count(job.columns)
    divisors = first.arguments.divisors
    width = alignment(VECTOR_BYTES // ITEMSIZE[sums.dtype], columns)
    slots = columns // width
    block_x = minimum(slots, tuning.seam_slots)
    walkers = floor_power_of_two(minimum(tuning.seam_threads // block_x, 2 * seams - 1))
    block_seams = minimum(walkers, tuning.block_seams)
    blocks = (
        Axis(ceil_div(slots, block_x), (0, block_x)),
        Axis(ceil_div(seams, block_seams), (block_seams, 0)),
    )
    divisor = [operand for operand in job.operands if operand.role == Role.DIVISOR]
    operands = sums._replace(role=Role.X), job.operands[OUT], records, *divisor
    shape = width, 1, _NARROW_UNROLL, first.variant.index_bits, (len(divisors),)
    return Launch(
        Variant("seams", bare_sum(sums.dtype), launches.wide_accesses(operands), *shape),
        operands,
        (count(blocks), 1),
        (block_x, walkers),
        block_x * walkers * width * ITEMSIZE[sums.dtype],
        Seams(
            job.row_strides[OUT],
            seam_bytes(job) // 2,
            blocks,
            divisors,
            seams,
            block_seams,
            slots,
            job.mean,
            job.empty,
        ),
    )


def _plan_each_row(job: Segmented, tuning: Tuning) -> Launch:
    shape = _load_shape(job)
    summed_slots, slices = ceil_div(job.summed_columns, shape.width), 1
    if job.columns[0].strides[X] <= min([axis.strides[X] for axis in job.columns]):
        max_slices = maximum(tuning.row_slices, summed_slots // 8)
        slices = floor_power_of_two(minimum(summed_slots, WARP, max_slices))
    slots = count(job.columns) // shape.width // summed_slots * slices
    grid = _grid(job, slots, shape.unroll, tuning, tuning.each_row_walk_rows, job.rows, slices)
    # Where rows lie close together, walkers take turns at them, so that a warp's stores do too.
    rows_in_a_sector = floor_power_of_two(SECTOR // maximum(job.row_strides[OUT], 1))
    turns = call(math.gcd, grid.walkers, tuning.max_turns, rows_in_a_sector)
    return Launch(
        _variant(job, "each row", shape, (), tuning),
        job.operands,
        (grid.shares * grid.row_blocks, 1),
        (grid.block_x, grid.walkers),
        0,
        EachRow(
            *(grid.blocks(), shape.slots, shape.rows),
            *(job.rows, job.sources, job.segments, slots, summed_slots, slices.bit_length() - 1),
            *(grid.walk, turns.bit_length() - 1, job.divides_terms),
        ),
    )


def _grid(
    job: Segmented,
    slots: int,
    unroll: int,
    tuning: Tuning,
    walk: int,
    max_shares: int,
    slices: int = 1,
) -> _Grid:
    """Cut the rows into shares. Each group of `slices` neighbouring slots stays in one block."""
    rows, threads, small_walk = maximum(job.rows, 1), tuning.segment_threads, tuning.small_walk_rows
    # A small input is bound by latency, so its walks are shortened until it fills the GPU once.
    resident = tuning.multiprocessors * tuning.segment_resident_threads
    walk = minimum(walk, ceil_div(rows * slots, resident * _UNROLL) * _UNROLL)
    max_block_x = maximum(WARP, threads // ceil_div(rows, walk))
    whole_segments = False
    if job.sums:
        # Blocks can take whole segments, and so save the second pass, if they have enough walkers.
        # Those must finish an average segment quickly, and one that has every row in good time.
        for_average = ceil_div(rows, job.sums * small_walk)
        needed = maximum(for_average, ceil_div(rows, tuning.hub_walk_batches * unroll))
        if whole_segments := bool((walk <= small_walk) & (needed <= threads // 2)):
            max_block_x, max_shares = minimum(max_block_x, threads // needed), rows
    block_x = ceil_div(ceil_div(slots, ceil_div(slots, max_block_x)), slices) * slices
    walkers = threads // block_x
    if not job.sums:  # With a power of two, the walkers of narrow rows can take turns.
        walkers = where(block_x * 4 <= WARP, floor_power_of_two(walkers), walkers)
    walk = maximum(walk, ceil_div(rows, max_shares * walkers))
    shares = ceil_div(job.rows, walkers * walk)
    return _Grid(slots, block_x, ceil_div(slots, block_x), walkers, walk, shares, whole_segments)


def _tapered(grid: _Grid, rows: int, max_shares: int, short_part: float) -> _Grid:
    """Give the last `short_part` of the rows to short shares, so that the GPU ends evenly."""
    min_walk = rows * (short_part + (1 - short_part) / TAPER) / (max_shares * grid.walkers)
    walk = call(math.ceil, maximum(grid.walk / TAPER, min_walk) / _UNROLL) * _UNROLL
    if_all_short = ceil_div(rows, walk * grid.walkers)
    long_shares = call(int, if_all_short * (1 - short_part) / TAPER)
    shares = if_all_short - (TAPER - 1) * long_shares
    return grid._replace(walk=walk, shares=shares, long_shares=long_shares)


def _load_shape(job: Segmented) -> _LoadShape:
    operands, terms, columns, row_strides = job.operands, job.terms, job.columns, job.row_strides
    roles, (first, *others) = [operand.role for operand in operands], columns
    stored = position(operands, Role.STORED) if terms.summed else OUT
    width = _MAX_WIDTH  # It narrows until every load of x and every store of a term is aligned.
    for k in (X, stored) if terms.stored else (X,):
        size, strides = ITEMSIZE[operands[k].dtype], [axis.strides[k] for axis in others]
        aligned = alignment(
            VECTOR_BYTES, operands[k].misalignment, first.size * size, row_strides[k], *strides
        )
        width = min(width, aligned // size if first.strides[k] == size else 1)

    accesses = [*launches.wide_accesses(operands)]
    indexed = Role.SOURCE in roles or Role.INDEX in roles
    for k, (role, _, dtype, _, _) in enumerate(operands):
        if role in _OTHER_INPUTS:
            along, *outer = [axis.strides[k] for axis in columns]
            mode = launches.load_mode(operands[k], width, along, [*outer, row_strides[k]])
            accesses[k] = Access(role, dtype, mode)
        if role in (*_OTHER_INPUTS, Role.X) or k == stored:
            used_once = INDEXED_BY.get(role) not in roles and bool(row_strides[k])
            streamed = indexed and used_once and accesses[k].mode == "wide"
            accesses[k] = accesses[k]._replace(streamed=streamed)
    other_loads = any([a.role in _OTHER_INPUTS and a.mode != "repeat" for a in accesses])
    whole_vectors = width * ITEMSIZE[operands[X].dtype] == VECTOR_BYTES
    unroll = _UNROLL if other_loads or whole_vectors else _NARROW_UNROLL
    if other_loads and indexed:
        unroll = _EDGE_UNROLL
    slots, rows = launches.in_units_of(width, columns), (Axis(1, row_strides),)
    max_stride = maximum(*[abs(stride) for axis in slots + rows for stride in axis.strides])
    return _LoadShape(width, unroll, (*accesses,), slots, rows, max_stride, indexed)


def _divisor_axes(job: Segmented) -> tuple[Axis, ...]:
    """The result's axes with the strides of a weighted mean's divisor, if there is one."""
    k = position(job.operands, Role.DIVISOR)
    axes = (*job.columns, Axis(job.sums, job.row_strides)) if k >= 0 else ()
    return merge([(size, (strides[k],)) for size, strides in axes], 1)


def _variant(
    job: Segmented, family: str, shape: _LoadShape, scratch: tuple[Operand, ...], tuning: Tuning
) -> Variant:
    longest = maximum(job.rows, job.sources, job.segments, (job.sums or 1) * count(job.columns))
    # An index may reach twice that, since a walk or a search can overshoot by its own length.
    bits = launches.index_bits(maximum(2 * longest, shape.max_stride), (), tuning)
    ranks = len(shape.slots), len(_divisor_axes(job))
    accesses = shape.accesses + launches.wide_accesses(scratch)
    return Variant(family, job.terms, accesses, shape.width, 1, shape.unroll, bits, ranks)
