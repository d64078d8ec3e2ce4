"""How the segment kernels share out rows."""

import math
from typing import NamedTuple

from ...core.jobs import OUT, PARTIALS, Axis, Segmented, X, bare_sum, count, position
from ...core.operands import (
    ITEMSIZE,
    PACKET,
    Operand,
    Role,
    accumulator,
    ceil_div,
    floor_power_of_two,
)
from ...core.segments import scratch_room, seam_bytes
from .. import launches
from ..launches import SECTOR, WARP, Access, Axes, Index, Int64, Launch, Variant
from ..tuning import Tuning

FILLS = 8  # cells of the result that one thread looks at
RECORD_BYTES = 32  # that say which segment crosses a seam
MOST_THREADS = 128  # that the forward kernel's shared memory is laid out for
TAPER = 4  # how much shorter the short shares are
_DEPTH, _NARROW_DEPTH = 4, 8


class Forward(NamedTuple):
    x_step: Int64  # bytes from row to row
    out_step: Int64
    offsets_step: Int64
    sums_step: Int64
    empty: Int64
    blocks: Axes  # lead from a block's index to its share's, and to its first slot
    columns: Axes  # in slots, with x's strides
    cells: Axes  # lead from a cell of the result to its segment's offset
    walking_blocks: Index  # the others fill
    all_cells: Index
    entries: Index
    rows: Index
    slots: Index
    long_shares: Index  # the first so many are `TAPER` times as long as the short ones
    short_walk: Index
    short_rows: Index  # in a short share
    mean: Index


class Seams(NamedTuple):
    out_step: Int64
    sums_step: Int64
    blocks: Axes  # lead to a block's first seam and first slot
    seams: Index
    block_seams: Index
    slots: Index
    mean: Index


class Backward(NamedTuple):
    x_step: Int64
    out_step: Int64
    offsets_step: Int64
    incoming_step: Int64
    blocks: Axes
    columns: Axes  # with each operand's strides
    entries: Index
    rows: Index
    slots: Index
    walk: Index
    turns_log2: Index  # so many neighbouring walkers take turns at their rows
    mean: Index


class _Grid(NamedTuple):
    slots: int
    across: int  # blockDim.x
    chunks: int  # blocks that it takes to cover a row
    walkers: int  # blockDim.y
    walk: int
    shares: int
    long_shares: int = 0

    def blocks(self) -> tuple[Axis, Axis]:
        return Axis(self.chunks, (0, self.across)), Axis(self.shares, (1, 0))


def plan(job: Segmented, tuning: Tuning) -> tuple[Launch, ...]:
    return _forward(job, tuning) if job.terms.summed else (_backward(job, tuning),)


def cell_width(width: int, dtype: str) -> int:
    """Elements of the result that one store fills."""
    return min(width, PACKET // ITEMSIZE[dtype])


def _forward(job: Segmented, tuning: Tuning) -> tuple[Launch, ...]:
    width, sums = _width(job, X), accumulator(job.terms.dtype)
    most_shares = 1 + scratch_room(job) // (seam_bytes(job) + RECORD_BYTES)
    grid = _grid(job, width, tuning, tuning.walk_rows, most_shares)
    if min(grid.shares, most_shares) >= tuning.many_shares and grid.walk >= tuning.walk_rows:
        grid = _tapered(grid, job.rows, most_shares, tuning.short_shares_part)
    seams, threads = max(grid.shares - 1, 0), grid.across * grid.walkers
    scratch = (
        Operand(Role.PIECES, PARTIALS, sums, offset=seams * RECORD_BYTES),
        Operand(Role.RECORDS, PARTIALS, "int64"),
    )
    operands, offsets_step = job.operands + scratch, job.steps[position(job.operands, Role.OFFSETS)]
    row_cells = count(job.columns) // cell_width(width, job.operands[OUT].dtype)
    cells = Axis(row_cells, (0,)), Axis(job.segments, (offsets_step,))
    slots = launches.in_units_of(width, job.columns)
    columns = tuple([Axis(size, strides[:1]) for size, strides in slots])
    walking = grid.shares * grid.chunks
    bits = _index_bits(job, columns + cells, count(cells), tuning)
    first = Launch(
        _variant(job, "segments", launches.wide_accesses(operands), width, bits),
        operands,
        (walking + ceil_div(count(cells), threads * FILLS), 1),
        (grid.across, grid.walkers),
        2 * MOST_THREADS * width * ITEMSIZE[sums],
        Forward(
            *(job.steps[X], job.steps[OUT], offsets_step, seam_bytes(job) // 2, job.empty),
            *(grid.blocks(), columns, cells, walking, count(cells)),
            *(job.segments + 1, job.rows, grid.slots),
            *(grid.long_shares, grid.walk, grid.walk * grid.walkers, job.mean),
        ),
        seams * (seam_bytes(job) + RECORD_BYTES),
    )
    return (first, _seams(job, scratch, seams, tuning)) if seams else (first,)


def _seams(job: Segmented, scratch: tuple[Operand, Operand], seams: int, tuning: Tuning) -> Launch:
    (sums, records), out, columns = scratch, job.operands[OUT], count(job.columns)
    width = math.gcd(columns, PACKET // ITEMSIZE[sums.dtype])
    slots = columns // width
    across = min(slots, tuning.seam_slots)
    walkers = floor_power_of_two(min(tuning.seam_threads // across, 2 * seams - 1))
    block_seams = min(walkers, tuning.block_seams)
    blocks = (
        Axis(ceil_div(slots, across), (0, across)),
        Axis(ceil_div(seams, block_seams), (block_seams, 0)),
    )
    operands = sums._replace(role=Role.X), out, records
    terms, bits = bare_sum(sums.dtype), launches.index_bits(max(job.rows, columns), (), tuning)
    return Launch(
        Variant("seams", terms, launches.wide_accesses(operands), width, 1, _NARROW_DEPTH, bits),
        operands,
        (count(blocks), 1),
        (across, walkers),
        across * walkers * width * ITEMSIZE[sums.dtype],
        Seams(job.steps[OUT], seam_bytes(job) // 2, blocks, seams, block_seams, slots, job.mean),
    )


def _backward(job: Segmented, tuning: Tuning) -> Launch:
    offsets, incoming = (position(job.operands, role) for role in (Role.OFFSETS, Role.INCOMING))
    width = min(_width(job, X), _width(job, OUT))
    grid = _grid(job, width, tuning, tuning.backward_walk_rows, job.rows)
    # Where rows lie close together, turns keep a warp's stores together too.
    rows_in_a_sector = floor_power_of_two(SECTOR // max(job.steps[OUT], 1))
    turns = math.gcd(grid.walkers, tuning.most_turns, rows_in_a_sector)
    along, *others = [axis.strides[incoming] for axis in job.columns]
    way = launches.way_to_read(job.operands[incoming], width, along, [*others, job.steps[incoming]])
    columns = launches.in_units_of(width, job.columns)
    bits = _index_bits(job, columns, count(columns), tuning)
    accesses = [*launches.wide_accesses(job.operands)]
    accesses[incoming] = accesses[incoming]._replace(way=way, held=True)
    return Launch(
        _variant(job, "segments backward", tuple(accesses), width, bits),
        job.operands,
        (grid.shares * grid.chunks, 1),
        (grid.across, grid.walkers),
        0,
        Backward(
            *(job.steps[X], job.steps[OUT], job.steps[offsets], job.steps[incoming]),
            *(grid.blocks(), columns),
            *(job.segments + 1, job.rows, grid.slots, grid.walk, turns.bit_length() - 1, job.mean),
        ),
    )


def _width(job: Segmented, k: int) -> int:
    """The most elements of operand k that every access can take together."""
    operand, (first, *others) = job.operands[k], job.columns
    size = ITEMSIZE[operand.dtype]
    if first.strides[k] != size:
        return 1
    strides = [axis.strides[k] for axis in others]
    return math.gcd(PACKET, operand.phase, first.size * size, job.steps[k], *strides) // size


def _grid(job: Segmented, width: int, tuning: Tuning, walk: int, most_shares: int) -> _Grid:
    slots, rows = count(job.columns) // width, job.rows or 1
    threads, small_walk, backward = tuning.segment_threads, tuning.small_walk_rows, job.terms.stored
    # A small input is bound by latency, so its walks are only as long as fills the GPU once.
    resident = tuning.multiprocessors * tuning.segment_resident_threads
    walk = min(walk, ceil_div(rows * slots, resident * _DEPTH) * _DEPTH)
    most_across = max(WARP, threads // ceil_div(rows, walk))
    if not backward and walk <= small_walk and rows <= threads * small_walk // 2:  # one share
        most_across, most_shares = min(most_across, threads // ceil_div(rows, small_walk)), 1
    chunks = ceil_div(slots, most_across)
    across = ceil_div(slots, chunks)
    walkers = threads // across
    if backward and across * 4 <= WARP:
        walkers = floor_power_of_two(walkers)  # so that they can take turns
    walk = max(walk, ceil_div(rows, most_shares * walkers))
    return _Grid(slots, across, chunks, walkers, walk, ceil_div(job.rows, walkers * walk))


def _tapered(grid: _Grid, rows: int, most_shares: int, short_part: float) -> _Grid:
    least = rows * (short_part + (1 - short_part) / TAPER) / (most_shares * grid.walkers)
    walk = math.ceil(max(grid.walk / TAPER, least) / _DEPTH) * _DEPTH
    if_all_short = ceil_div(rows, walk * grid.walkers)
    long_shares = int(if_all_short * (1 - short_part) / TAPER)
    shares = if_all_short - (TAPER - 1) * long_shares
    return grid._replace(walk=walk, shares=shares, long_shares=long_shares)


def _variant(
    job: Segmented, family: str, accesses: tuple[Access, ...], width: int, bits: int
) -> Variant:
    depth = _DEPTH if width * ITEMSIZE[accesses[X].dtype] == PACKET else _NARROW_DEPTH
    return Variant(family, job.terms, accesses, width, 1, depth, bits, (len(job.columns),))


def _index_bits(job: Segmented, axes: tuple[Axis, ...], positions: int, tuning: Tuning) -> int:
    # Twice, since a walk and a search may each overshoot by their own length.
    return launches.index_bits(2 * max(job.rows, job.segments, positions), axes, tuning)
