"""Gives a segment kernel's loop a *stretch*: as many rows of each operand as fit in a buffer.

So narrow rows fill the vectors too, whatever their segments. `work` is the address of a kernel's
memory for this. It holds the loop's stretches, the latest segment, the rows that were found on each
route, and a buffer for each operand.
"""

from typing import Any

import numpy as np

from ..core.jobs import OUT, X
from ..numerics import offsets as _offsets
from ..numerics.lowering import Function
from ..numerics.offsets import NO_SEGMENT
from . import copies
from .intrinsics import (
    call_loop,
    doubles_at,
    pairs_at,
    pointer_to,
    prefetcher,
    words_at,
)
from .jit import inlined, on_integers
from .kernels import STRETCHES_BYTES, reader
from .launches import AHEAD, LANES, MOST_OPERANDS, PAIR_BYTES, SCALE
from .operands import BUFFER_BYTES, HEADER, address, fetch, look_ahead, mark_empty, put
from .segment_plan import BY_ORDER, BY_SEGMENT, BY_SOURCE, IN_ORDER, Arguments

plan_at, TABLE = reader(Arguments)
# The words that follow the stretches. The lists run from row `_BASE` to `_LISTED`, and the stretch
# has `_RUNS` entries of each, after `_USED` others.
_SEGMENT, _START, _END, _BASE, _LISTED, _USED, _RUNS = (STRETCHES_BYTES // 8 + k for k in range(7))
_FOUND = 256  # where each route's list starts. A row on it may repeat, so each is (row, repeats)
_LENGTHS = IN_ORDER  # one more list: the length of each run's segment
_BUFFERS = _FOUND + (_LENGTHS + 1) * LANES * PAIR_BYTES
WORK_BYTES = _BUFFERS + MOST_OPERANDS * BUFFER_BYTES
_int32_at, _prefetch = pointer_to(np.int32), prefetcher(64)
_AHEAD, _MOST_AHEAD_BYTES = 6, 1024  # scattered rows are prefetched so far, since no hardware would


@inlined
def layout_of(call: Any, k: Any) -> Any:
    plan = plan_at(call)
    return call + TABLE + (plan.folds + k * (plan.rank + 2)) * PAIR_BYTES


@inlined
def _route_and_step(call: Any, k: Any) -> Any:
    return pairs_at(layout_of(call, k))[1 + plan_at(call).rank]


@inlined
def buffer_of(work: Any, k: Any) -> Any:
    return work + _BUFFERS + k * BUFFER_BYTES


@inlined
def _list(work: Any, route: Any) -> Any:
    return pairs_at(work + _FOUND + (route * LANES + words_at(work)[_USED]) * PAIR_BYTES)


@inlined
def offsets_of(call: Any, k: Any, segments: Any) -> Any:
    """For `find`. With no operand, all rows are one segment, whose offsets are their addresses."""
    rows = plan_at(call).rows
    if k < 0:
        return 0, rows, 2, rows, 0
    size = pairs_at(layout_of(call, k))[0][0]
    return words_at(call)[k], _route_and_step(call, k)[1], segments + 1, rows, size


@inlined
def read(address: Any, offsets: Any) -> Any:
    if offsets[4] == 8:
        return words_at(address)[0]
    return _int32_at(address)[0] if offsets[4] else address


_bound = _offsets.bounder(read, np.int64, inlined)
find = _offsets.finder(_bound, np.int64, inlined)


@on_integers
def begin(call: Any, work: Any) -> None:
    """Before each task."""
    state, doubles_at(work)[SCALE] = words_at(work), 1.0
    state[_SEGMENT] = NO_SEGMENT
    state[_END] = state[_BASE] = state[_LISTED] = state[_USED] = 0
    for k in range(plan_at(call).pieces):
        mark_empty(buffer_of(work, k))


@on_integers
def look_up(call: Any, work: Any, first: Any, stop: Any) -> Any:
    """Find the rows of the stretch from `first`, and return its end. See `is_inside`."""
    plan, state = plan_at(call), words_at(work)
    end = min(first + (LANES // plan.columns or 1), stop)
    state[_RUNS] = end - first
    if plan.order >= 0 or plan.target >= 0:
        if min(end + _AHEAD, stop) > state[_LISTED]:
            _list_edges(call, work, first, min(first + LANES, stop))
        state[_USED] = first - state[_BASE]
    elif plan.offsets >= 0:
        end = _list_segments(call, work, first, end)
    return end


@on_integers
def _list_edges(call: Any, work: Any, first: Any, end: Any) -> None:
    plan, state, rows = plan_at(call), words_at(work), end - first
    state[_BASE], state[_LISTED], state[_USED] = first, end, 0
    for r in range(rows):
        _list(work, BY_ORDER)[r] = first + r, 1
    _follow(call, plan.order, work, BY_ORDER, rows, plan.rows)
    _follow(call, plan.source, work, BY_SOURCE, rows, plan.sources)
    _follow(call, plan.target, work, BY_SEGMENT, rows, plan.segments)
    offsets, segments = offsets_of(call, plan.offsets, plan.segments), _list(work, BY_SEGMENT)
    for r in range(rows if plan.spread else 0):
        length = _bound(offsets, segments[r][0] + 1) - _bound(offsets, segments[r][0])
        _list(work, _LENGTHS)[r] = length, 1


@on_integers
def _list_segments(call: Any, work: Any, row: Any, stop: Any) -> Any:
    """With no index they are searched for. Returns the stretch's end, which may come sooner."""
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


@inlined
def is_inside(work: Any) -> Any:
    """A stretch lies within segments, or else wholly outside them."""
    return words_at(work)[_RUNS] > 0


@on_integers
def _follow(call: Any, k: Any, work: Any, route: Any, rows: Any, limit: Any) -> None:
    """Whatever an index holds is forced within its limit."""
    if k >= 0:
        start, step, edges = words_at(call)[k], _route_and_step(call, k)[1], _list(work, BY_ORDER)
        for r in range(rows):
            value = _int32_at(start + edges[r][0] * step)[0]
            _list(work, route)[r] = max(0, min(value, limit - 1)), 1


def fetcher(real: Any) -> Function:
    """fetch_all(call, work, first row, end, first column, width) for rows that were looked up."""
    reals_at, size = pointer_to(real), np.dtype(real).itemsize

    def fetch_all(call: Any, work: Any, first: Any, end: Any, column: Any, width: Any) -> None:
        plan, starts, runs = plan_at(call), words_at(work), words_at(work)[_RUNS]
        for k in range(plan.in_loop):
            if k != OUT and not plan.in_place >> k & 1:
                starts[k] = _fetch_rows(call, work, k, first, end, column, width)
        following = address(words_at(call)[X], layout_of(call, X), end * plan.columns + column)
        look_ahead(work, buffer_of(work, X), following)
        if plan.spread:
            starts[plan.in_loop] = scales = buffer_of(work, plan.pieces)  # which no operand uses
            for r in range(runs):
                scale = real(1) / real(_list(work, _LENGTHS)[r][0])
                terms = _list(work, BY_SEGMENT)[r][1] * width
                for i in range(terms):
                    reals_at(scales)[i] = scale
                scales += terms * size

    return on_integers(fetch_all)


@on_integers
def _fetch_rows(call: Any, work: Any, k: Any, first: Any, end: Any, column: Any, width: Any) -> Any:
    start, layout, buffer = words_at(call)[k], layout_of(call, k), buffer_of(work, k)
    (route, step), (size, rank) = _route_and_step(call, k), pairs_at(layout)[0]
    if route == IN_ORDER:
        position = first * plan_at(call).columns + column
        return fetch(start, layout, buffer, position, (end - first) * width)
    found, runs = _list(work, route), words_at(work)[_RUNS]
    if runs == 1:
        return fetch(start + found[0][0] * step, layout, buffer, column, found[0][1] * width)
    mark_empty(buffer)
    axes, target, listed = layout + PAIR_BYTES, buffer + HEADER, _listed(work)
    for r in range(runs):
        if r + _AHEAD < listed:
            _prefetch(start + found[r + _AHEAD][0] * step)
        row, repeats = found[r]
        if pairs_at(axes)[0][0] == width:  # which spares some divisions
            copies.copy_rows(target, start + row * step, axes, width, repeats, size)
        else:
            copies.gather(target, start + row * step, axes, rank, 0, repeats * width, size)
        target += repeats * width * size
    return buffer + HEADER


@inlined
def _listed(work: Any) -> Any:
    """The edges that are on the lists, from the stretch's first."""
    return words_at(work)[_LISTED] - words_at(work)[_BASE] - words_at(work)[_USED]


@on_integers
def compute(call: Any, work: Any, terms: Any, size: Any, rows: Any, width: Any) -> None:
    """The terms of a fetched stretch, of `size` bytes each. Rows `in_place` go one at a time."""
    plan, starts, listed = plan_at(call), words_at(work), _listed(work)
    if not plan.in_place:
        call_loop(plan.terms, terms, work, rows * width)
        return
    for r in range(rows):
        for k in range(plan.in_loop + plan.spread):
            own = size * width if k == plan.in_loop else pairs_at(layout_of(call, k))[0][0] * width
            if k < plan.in_loop and plan.in_place >> k & 1:
                starts[k] = _row_in_place(call, work, k, r, listed, own)
            elif r:
                starts[k] += own
        starts[AHEAD] = starts[X]
        call_loop(plan.terms, terms + r * width * size, work, width)
        if plan.stored >= 0 and plan.in_place >> plan.stored & 1:
            own = pairs_at(layout_of(call, plan.stored))[0][0] * width
            x, starts[X] = starts[X], terms + r * width * size
            row = _row_in_place(call, work, plan.stored, r, listed, own)
            call_loop(plan.last, row, work, width)
            starts[X] = x


@inlined
def _row_in_place(call: Any, work: Any, k: Any, r: Any, listed: Any, length: Any) -> Any:
    route, step = _route_and_step(call, k)
    start, found = words_at(call)[k], _list(work, route)
    if r + _AHEAD < listed and found[r + _AHEAD][0] != found[r + _AHEAD - 1][0]:
        ahead = start + found[r + _AHEAD][0] * step
        for line in range(ahead, ahead + min(length, _MOST_AHEAD_BYTES), 64):
            _prefetch(line)
    return start + found[r][0] * step


@on_integers
def store(call: Any, work: Any, terms: Any, first: Any, end: Any, column: Any, width: Any) -> None:
    """Round a stretch's terms into their rows of the STORED operand, unless `compute` has."""
    plan, k = plan_at(call), plan_at(call).stored
    if k < 0 or plan.in_place >> k & 1:
        return
    start, layout, buffer = words_at(call)[k], layout_of(call, k), buffer_of(work, k)
    route, step = _route_and_step(call, k)
    words_at(work)[X], position = terms, first * plan.columns + column
    if route == IN_ORDER:
        put(plan.last, work, start, layout, buffer, position, (end - first) * width)
        return
    call_loop(plan.last, buffer + HEADER, work, (end - first) * width)
    (own, rank), edges, listed = pairs_at(layout)[0], _list(work, BY_ORDER), _listed(work)
    for r in range(end - first):
        if r + _AHEAD < listed:
            _prefetch(start + edges[r + _AHEAD][0] * step)
        source, target = buffer + HEADER + r * width * own, start + edges[r][0] * step
        copies.scatter(source, target, layout + PAIR_BYTES, rank, column, width, own)
