"""Finds and fetches the rows that a segment kernel hands to its loop.

A stretch has as many rows as fit in a buffer, whatever their segments, so that narrow rows fill the
SIMD vectors too. A kernel calls `look_up`, `fetch_all`, `compute` and perhaps `store` for each.
`work` is the address of the memory for this, which holds in turn:

    the loop's `stretches`
    seven words of state
    a list for each route, whose entries are *runs*: (a row of the operand, how often it repeats)
    a list of the length of each run's segment
    a buffer for each operand
"""

from typing import Any

import numpy as np

from ..core.jobs import OUT, X
from ..numerics import Address, Function
from ..numerics.offsets import NO_SEGMENT, Offsets, bounder, finder
from . import buffers
from .buffers import BUFFER_BYTES, HEADER, STRETCHES_BYTES, fetch
from .launches import AHEAD, ALPHA, MAX_OPERANDS, PAIR_BYTES, TILE_SIZE
from .numba_internals import inlined, on_integers
from .segments import BY_ORDER, BY_SEGMENT, BY_SOURCE, IN_ORDER, Arguments
from .simd import call_loop, doubles_at, int32s_at, pairs_at, pointer_to, prefetcher, words_at

plan_at, TABLE = buffers.arguments_reader(Arguments)
# The state has the latest segment that was found, with its start and end. The lists cover the rows
# from `_BASE` up to `_LISTED`, and the stretch has `_RUNS` entries of each, after `_USED` others.
_SEGMENT, _START, _END, _BASE, _LISTED, _USED, _RUNS = (STRETCHES_BYTES // 8 + k for k in range(7))
_LISTS = 256  # the offset of the first list in `work`
_LENGTHS = IN_ORDER  # That route needs no list, so the lengths take its place.
_BUFFERS = _LISTS + (_LENGTHS + 1) * TILE_SIZE * PAIR_BYTES
WORK_BYTES = _BUFFERS + MAX_OPERANDS * BUFFER_BYTES
# The hardware cannot predict scattered rows, so the start of each is prefetched a few rows early.
_ROWS_AHEAD, _MAX_PREFETCH_BYTES = 6, 1024
_prefetch = prefetcher(64)


# ---- Reading the arguments and the work memory ----


@inlined
def layout_of(call: Address, k: int) -> Address:
    plan = plan_at(call)
    return call + TABLE + (plan.folds + k * (plan.rank + 2)) * PAIR_BYTES


@inlined
def _route_and_stride(call: Address, k: int) -> Any:
    return pairs_at(layout_of(call, k))[1 + plan_at(call).rank]


@inlined
def buffer_of(work: Address, k: int) -> Address:
    return work + _BUFFERS + k * BUFFER_BYTES


@inlined
def _list(work: Address, route: int) -> Any:
    return pairs_at(work + _LISTS + (route * TILE_SIZE + words_at(work)[_USED]) * PAIR_BYTES)


@inlined
def _listed(work: Address) -> int:
    """How many edges are on the lists, counting from the stretch's first."""
    return words_at(work)[_LISTED] - words_at(work)[_BASE] - words_at(work)[_USED]


@inlined
def offsets_of(call: Address, k: int, segments: int) -> Offsets:
    """Operand k as the `offsets` that `find` takes, with its itemsize as a fifth item.

    If k is -1, all rows are one segment. Its itemsize is 0, and `read` then returns the address
    itself, which is 0 or the number of rows.
    """
    rows = plan_at(call).rows
    if k < 0:
        return 0, rows, 2, rows, 0
    size = pairs_at(layout_of(call, k))[0][0]
    return words_at(call)[k], _route_and_stride(call, k)[1], segments + 1, rows, size


@inlined
def read(address: Address, offsets: Offsets) -> int:
    if offsets[4] == 8:
        return words_at(address)[0]
    return int32s_at(address)[0] if offsets[4] else address


_bound = bounder(read, np.int64, inlined)
find = finder(_bound, np.int64, inlined)


# ---- Finding a stretch's rows ----


@on_integers
def begin(call: Address, work: Address) -> None:
    """Resets the work memory. A kernel calls this before each task."""
    state, doubles_at(work)[ALPHA] = words_at(work), 1.0
    state[_SEGMENT] = NO_SEGMENT
    state[_END] = state[_BASE] = state[_LISTED] = state[_USED] = 0
    for k in range(plan_at(call).partial_sums):
        buffers.mark_empty(buffer_of(work, k))


@on_integers
def look_up(call: Address, work: Address, first: int, stop: int) -> int:
    """Lists the rows of the stretch that starts at row `first`, and returns where it ends."""
    plan, state = plan_at(call), words_at(work)
    end = min(first + (TILE_SIZE // plan.columns or 1), stop)
    state[_RUNS] = end - first
    if plan.order >= 0 or plan.target >= 0:
        if min(end + _ROWS_AHEAD, stop) > state[_LISTED]:
            _list_edges(call, work, first, min(first + TILE_SIZE, stop))
        state[_USED] = first - state[_BASE]
    elif plan.offsets >= 0:
        end = _list_segments(call, work, first, end)
    return end


@inlined
def is_inside(work: Address) -> bool:
    """Whether the stretch's rows lie in segments. Either all of them do, or none does."""
    return words_at(work)[_RUNS] > 0


@on_integers
def _list_edges(call: Address, work: Address, first: int, end: int) -> None:
    plan, state, rows = plan_at(call), words_at(work), end - first
    state[_BASE], state[_LISTED], state[_USED] = first, end, 0
    for r in range(rows):
        _list(work, BY_ORDER)[r] = first + r, 1
    _follow(call, plan.order, work, BY_ORDER, rows, plan.rows)
    _follow(call, plan.source, work, BY_SOURCE, rows, plan.sources)
    _follow(call, plan.target, work, BY_SEGMENT, rows, plan.segments)
    offsets, segments = offsets_of(call, plan.offsets, plan.segments), _list(work, BY_SEGMENT)
    for r in range(rows if plan.divides_terms else 0):
        length = _bound(offsets, segments[r][0] + 1) - _bound(offsets, segments[r][0])
        _list(work, _LENGTHS)[r] = length, 1


@on_integers
def _follow(call: Address, k: int, work: Address, route: int, rows: int, limit: int) -> None:
    """Fills a route's list from index operand k, if there is one, clamping each to the limit."""
    if k >= 0:
        start, stride = words_at(call)[k], _route_and_stride(call, k)[1]
        edges = _list(work, BY_ORDER)
        for r in range(rows):
            value = int32s_at(start + edges[r][0] * stride)[0]
            _list(work, route)[r] = max(0, min(value, limit - 1)), 1


@on_integers
def _list_segments(call: Address, work: Address, row: int, stop: int) -> int:
    """Searches the offsets for each row's segment. Returns the stretch's end, at most `stop`."""
    plan, state, runs = plan_at(call), words_at(work), 0
    offsets = offsets_of(call, plan.offsets, plan.segments)
    segment, start, end = state[_SEGMENT], state[_START], state[_END]
    while row < stop:
        if row >= end:
            segment, start, end = find(offsets, segment, end, row)
        if not 0 <= segment < plan.segments:
            stop = row if runs else min(end, stop)
            break
        _list(work, BY_SEGMENT)[runs] = segment, min(end, stop) - row
        _list(work, _LENGTHS)[runs] = end - start, 1
        row, runs = min(end, stop), runs + 1
    state[_SEGMENT], state[_START], state[_END], state[_RUNS] = segment, start, end, runs
    return stop


# ---- Fetching, computing and storing a stretch ----


def fetcher(real: Any) -> Function:
    """fetch_all fills in the loop's `stretches` for the rows that `look_up` has listed."""
    reals_at, size = pointer_to(real), np.dtype(real).itemsize

    def fetch_all(
        call: Address, work: Address, first: int, end: int, column: int, width: int
    ) -> None:
        plan, starts, runs = plan_at(call), words_at(work), words_at(work)[_RUNS]
        for k in range(plan.loop_operands):
            if k != OUT and not plan.in_place >> k & 1:
                starts[k] = _fetch_rows(call, work, k, first, end, column, width)
        next_x = buffers.address(words_at(call)[X], layout_of(call, X), end * plan.columns + column)
        buffers.look_ahead(work, buffer_of(work, X), next_x)
        if plan.divides_terms:
            # Each term's alpha is 1 / its segment's length. They go in a spare buffer.
            starts[plan.loop_operands] = alphas = buffer_of(work, plan.partial_sums)
            for r in range(runs):
                alpha = real(1) / real(_list(work, _LENGTHS)[r][0])
                terms = _list(work, BY_SEGMENT)[r][1] * width
                for i in range(terms):
                    reals_at(alphas)[i] = alpha
                alphas += terms * size

    return on_integers(fetch_all)


@on_integers
def _fetch_rows(
    call: Address, work: Address, k: int, first: int, end: int, column: int, width: int
) -> Address:
    start, layout, buffer = words_at(call)[k], layout_of(call, k), buffer_of(work, k)
    (route, stride), (size, rank) = _route_and_stride(call, k), pairs_at(layout)[0]
    if route == IN_ORDER:
        position = first * plan_at(call).columns + column
        return fetch(start, layout, buffer, position, (end - first) * width)
    entries, runs = _list(work, route), words_at(work)[_RUNS]
    if runs == 1:
        return fetch(start + entries[0][0] * stride, layout, buffer, column, entries[0][1] * width)
    buffers.mark_empty(buffer)
    axes, target, listed = layout + PAIR_BYTES, buffer + HEADER, _listed(work)
    for r in range(runs):
        if r + _ROWS_AHEAD < listed:
            _prefetch(start + entries[r + _ROWS_AHEAD][0] * stride)
        row, repeats = entries[r]
        if pairs_at(axes)[0][0] == width:  # This case needs none of `gather`'s divisions.
            buffers.copy_rows(target, start + row * stride, axes, width, repeats, size)
        else:
            buffers.gather(target, start + row * stride, axes, rank, 0, repeats * width, size)
        target += repeats * width * size
    return buffer + HEADER


@on_integers
def compute(call: Address, work: Address, terms: Address, size: int, rows: int, width: int) -> None:
    """Writes a fetched stretch's terms, of `size` bytes each. Rows `in_place` go one at a time."""
    plan, starts, listed = plan_at(call), words_at(work), _listed(work)
    if not plan.in_place:
        call_loop(plan.term_loop, terms, work, rows * width)
        return
    for r in range(rows):
        for k in range(plan.loop_operands + plan.divides_terms):
            is_alpha = k == plan.loop_operands
            row_bytes = size * width if is_alpha else pairs_at(layout_of(call, k))[0][0] * width
            if k < plan.loop_operands and plan.in_place >> k & 1:
                starts[k] = _row_in_place(call, work, k, r, listed, row_bytes)
            elif r:
                starts[k] += row_bytes
        starts[AHEAD] = starts[X]
        call_loop(plan.term_loop, terms + r * width * size, work, width)
        if plan.stored >= 0 and plan.in_place >> plan.stored & 1:
            row_bytes = pairs_at(layout_of(call, plan.stored))[0][0] * width
            x, starts[X] = starts[X], terms + r * width * size
            row = _row_in_place(call, work, plan.stored, r, listed, row_bytes)
            call_loop(plan.extra_loop, row, work, width)
            starts[X] = x


@inlined
def _row_in_place(
    call: Address, work: Address, k: int, r: int, listed: int, row_bytes: int
) -> Address:
    """The address of operand k's row r of the stretch. This also prefetches a later row."""
    route, stride = _route_and_stride(call, k)
    start, entries = words_at(call)[k], _list(work, route)
    if r + _ROWS_AHEAD < listed and entries[r + _ROWS_AHEAD][0] != entries[r + _ROWS_AHEAD - 1][0]:
        ahead = start + entries[r + _ROWS_AHEAD][0] * stride
        for line in range(ahead, ahead + min(row_bytes, _MAX_PREFETCH_BYTES), 64):
            _prefetch(line)
    return start + entries[r][0] * stride


@on_integers
def store(
    call: Address, work: Address, terms: Address, first: int, end: int, column: int, width: int
) -> None:
    """Rounds a stretch's terms into the STORED operand's rows, unless `compute` has done so."""
    plan, k = plan_at(call), plan_at(call).stored
    if k < 0 or plan.in_place >> k & 1:
        return
    start, layout, buffer = words_at(call)[k], layout_of(call, k), buffer_of(work, k)
    route, stride = _route_and_stride(call, k)
    words_at(work)[X], position = terms, first * plan.columns + column
    if route == IN_ORDER:
        buffers.put(plan.extra_loop, work, start, layout, buffer, position, (end - first) * width)
        return
    call_loop(plan.extra_loop, buffer + HEADER, work, (end - first) * width)
    (size, rank), edges, listed = pairs_at(layout)[0], _list(work, BY_ORDER), _listed(work)
    for r in range(end - first):
        if r + _ROWS_AHEAD < listed:
            _prefetch(start + edges[r + _ROWS_AHEAD][0] * stride)
        source, target = buffer + HEADER + r * width * size, start + edges[r][0] * stride
        buffers.scatter(source, target, layout + PAIR_BYTES, rank, column, width, size)
