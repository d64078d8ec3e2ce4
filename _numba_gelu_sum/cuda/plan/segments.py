"""How the segment kernels share out rows, in the terms of `kernels.segments`."""

import math
from typing import NamedTuple

from ...core.jobs import INCOMING, OFFSETS, OUT, PARTIALS, Axis, Segmented, Term, X, count
from ...core.operands import ITEMSIZE, PACKET, Operand, accumulator, ceil_div, floor_power_of_two
from ...core.segments import scratch_room, seam_bytes
from .launches import (
    WARP,
    Axes,
    Index,
    Int64,
    Launch,
    Read,
    Variant,
    in_units_of,
    index_bits,
    way_to_read,
)

FILLS = 8  # cells of the result that one thread looks at
RECORD_BYTES = 32  # that say which segment crosses a seam
THREADS, _SEAM_THREADS = 128, 256  # in a block, at most
TAPER = 4  # how much shorter the last shares are, so that the GPU does not idle behind long ones
_SHORT_PART = 0.25  # of the rows, that lies in those
_MANY_SHARES = 256
_SMALL_WALK = 16  # rows that take less time than a second pass
_RESIDENT = 1024  # threads that a multiprocessor holds at these kernels' register use
_WALK = 128  # rows, over which a walker's first search hardly shows
_BACKWARD_WALK = 32
_RUN, _MOST_TURNS = 32, 8  # bytes that neighbouring walkers should write side by side
_SEAM_SLOTS, _BLOCK_SEAMS = 8, 32  # for one block of the second pass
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


def plan(job: Segmented, multiprocessors: int) -> tuple[Launch, ...]:
    if job.term.function == "slope":
        return (_backward(job, multiprocessors),)
    return _forward(job, multiprocessors)


def cell_width(width: int, dtype: str) -> int:
    """Elements of the result that one store fills."""
    return min(width, PACKET // ITEMSIZE[dtype])


def _forward(job: Segmented, multiprocessors: int) -> tuple[Launch, ...]:
    width, sums = _width(job, X), accumulator(job.term.dtype)
    most_shares = 1 + scratch_room(job) // (seam_bytes(job) + RECORD_BYTES)
    grid = _grid(job, width, multiprocessors, _WALK, most_shares)
    if min(grid.shares, most_shares) >= _MANY_SHARES and grid.walk >= _WALK:
        grid = _tapered(grid, job.rows, most_shares)
    seams, threads = max(grid.shares - 1, 0), grid.across * grid.walkers
    scratch = (
        Operand("sums", PARTIALS, sums, offset=seams * RECORD_BYTES),
        Operand("records", PARTIALS, "int64"),
    )
    row_cells = count(job.columns) // cell_width(width, job.operands[OUT].dtype)
    cells = Axis(row_cells, (0,)), Axis(job.segments, (job.steps[OFFSETS],))
    columns = tuple([Axis(size, strides[:1]) for size, strides in in_units_of(width, job.columns)])
    walking = grid.shares * grid.chunks
    first = Launch(
        _variant(job, "segments", width, count(cells), columns + cells),
        job.operands + scratch,
        (walking + ceil_div(count(cells), threads * FILLS), 1),
        (grid.across, grid.walkers),
        2 * THREADS * width * ITEMSIZE[sums],
        Forward(
            *(job.steps[X], job.steps[OUT], job.steps[OFFSETS], seam_bytes(job) // 2, job.empty),
            *(grid.blocks(), columns, cells, walking, count(cells)),
            *(job.segments + 1, job.rows, grid.slots),
            *(grid.long_shares, grid.walk, grid.walk * grid.walkers, job.mean),
        ),
        seams * (seam_bytes(job) + RECORD_BYTES),
    )
    return (first, _seams(job, scratch, seams)) if seams else (first,)


def _seams(job: Segmented, scratch: tuple[Operand, Operand], seams: int) -> Launch:
    (sums, records), out, columns = scratch, job.operands[OUT], count(job.columns)
    width = math.gcd(columns, PACKET // ITEMSIZE[sums.dtype])
    slots = columns // width
    across = min(slots, _SEAM_SLOTS)
    walkers = floor_power_of_two(min(_SEAM_THREADS // across, 2 * seams - 1))
    block_seams = min(walkers, _BLOCK_SEAMS)
    blocks = (
        Axis(ceil_div(slots, across), (0, across)),
        Axis(ceil_div(seams, block_seams), (block_seams, 0)),
    )
    term, bits = Term("identity", "none", sums.dtype), index_bits(max(job.rows, columns), ())
    return Launch(
        Variant("seams", term, sums.dtype, out.dtype, width, depth=_NARROW_DEPTH, index_bits=bits),
        (sums, out, records),
        (count(blocks), 1),
        (across, walkers),
        across * walkers * width * ITEMSIZE[sums.dtype],
        Seams(job.steps[OUT], seam_bytes(job) // 2, blocks, seams, block_seams, slots, job.mean),
    )


def _backward(job: Segmented, multiprocessors: int) -> Launch:
    width, incoming = min(_width(job, X), _width(job, OUT)), job.operands[INCOMING]
    grid = _grid(job, width, multiprocessors, _BACKWARD_WALK, job.rows)
    # Where rows lie close together, turns keep a warp's stores together too.
    turns = math.gcd(grid.walkers, _MOST_TURNS, floor_power_of_two(_RUN // max(job.steps[OUT], 1)))
    along, *others = [axis.strides[INCOMING] for axis in job.columns]
    way = way_to_read(incoming, width, along, [*others, job.steps[INCOMING]])
    columns = in_units_of(width, job.columns)
    variant = _variant(job, "segments backward", width, count(columns), columns)
    return Launch(
        variant._replace(reads=(*variant.reads, Read("incoming", incoming.dtype, way, held=True))),
        job.operands,
        (grid.shares * grid.chunks, 1),
        (grid.across, grid.walkers),
        0,
        Backward(
            *(job.steps[X], job.steps[OUT], job.steps[OFFSETS], job.steps[INCOMING]),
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


def _grid(job: Segmented, width: int, multiprocessors: int, walk: int, most_shares: int) -> _Grid:
    slots, rows = count(job.columns) // width, job.rows or 1
    # A small input is bound by latency, so its walks are only as long as fills the GPU once.
    walk = min(walk, ceil_div(rows * slots, multiprocessors * _RESIDENT * _DEPTH) * _DEPTH)
    most_across = max(WARP, THREADS // ceil_div(rows, walk))
    backward = job.term.function == "slope"
    if not backward and walk <= _SMALL_WALK and rows <= THREADS * _SMALL_WALK // 2:  # one share
        most_across, most_shares = min(most_across, THREADS // ceil_div(rows, _SMALL_WALK)), 1
    chunks = ceil_div(slots, most_across)
    across = ceil_div(slots, chunks)
    walkers = THREADS // across
    if backward and across * 4 <= WARP:
        walkers = floor_power_of_two(walkers)  # so that they can take turns
    walk = max(walk, ceil_div(rows, most_shares * walkers))
    return _Grid(slots, across, chunks, walkers, walk, ceil_div(job.rows, walkers * walk))


def _tapered(grid: _Grid, rows: int, most_shares: int) -> _Grid:
    least = rows * (_SHORT_PART + (1 - _SHORT_PART) / TAPER) / (most_shares * grid.walkers)
    walk = math.ceil(max(grid.walk / TAPER, least) / _DEPTH) * _DEPTH
    if_all_short = ceil_div(rows, walk * grid.walkers)
    long_shares = int(if_all_short * (1 - _SHORT_PART) / TAPER)
    shares = if_all_short - (TAPER - 1) * long_shares
    return grid._replace(walk=walk, shares=shares, long_shares=long_shares)


def _variant(job: Segmented, family: str, width: int, most: int, axes: tuple[Axis, ...]) -> Variant:
    x, out, offsets = job.operands[: OFFSETS + 1]
    return Variant(
        *(family, job.term, x.dtype, out.dtype, width),
        depth=_DEPTH if width * ITEMSIZE[x.dtype] == PACKET else _NARROW_DEPTH,
        # Twice, since a walk and a search may each overshoot by their own length.
        index_bits=index_bits(2 * max(job.rows, job.segments, most), axes),
        ranks=(len(job.columns),),
        reads=(Read("offsets", offsets.dtype, "repeat"),),
    )
