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
from .intrinsics import PAIR_BYTES, doubles_at, pairs_at, pointer_to, prefetcher, words_at
from .jit import inlined, on_integers
from .kernels import STRETCHES_BYTES, reader
from .launches import LANES, MOST_OPERANDS, SCALE
from .operands import BUFFER_BYTES, HEADER, address, fetch, look_ahead, mark_empty, put
from .segment_plan import BY_ORDER, BY_SEGMENT, BY_SOURCE, IN_ORDER, Arguments

plan_at, TABLE = reader(Arguments)
_SEGMENT, _START, _END, _RUNS = range(STRETCHES_BYTES // 8, STRETCHES_BYTES // 8 + 4)
_FOUND = 256  # where each route's list starts. A row on it may repeat, so each is (row, repeats)
_LENGTHS = IN_ORDER  # one more list: the length of each run's segment
_BUFFERS = _FOUND + (_LENGTHS + 1) * LANES * PAIR_BYTES
WORK_BYTES = _BUFFERS + MOST_OPERANDS * BUFFER_BYTES
_int32_at, _prefetch = pointer_to(np.int32), prefetcher(64)
_AHEAD = 4


@on_integers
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
    return pairs_at(work + _FOUND + route * LANES * PAIR_BYTES)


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
    words_at(work)[_SEGMENT], words_at(work)[_END], doubles_at(work)[SCALE] = NO_SEGMENT, 0, 1.0
    for k in range(plan_at(call).pieces):
        mark_empty(buffer_of(work, k))


@on_integers
def look_up(call: Any, work: Any, first: Any, stop: Any) -> Any:
    """Find the rows of the stretch from `first`, and return its end. See `is_inside`."""
    plan, state = plan_at(call), words_at(work)
    stop = min(first + (LANES // plan.columns or 1), stop)
    state[_RUNS], offsets = stop - first, offsets_of(call, plan.offsets, plan.segments)
    segments, lengths = _list(work, BY_SEGMENT), _list(work, _LENGTHS)
    if plan.order >= 0 or plan.index >= 0:
        for r in range(stop - first):
            _list(work, BY_ORDER)[r] = first + r, 1
        _follow(call, plan.order, work, BY_ORDER, stop - first, plan.rows)
        _follow(call, plan.source, work, BY_SOURCE, stop - first, plan.sources)
        _follow(call, plan.index, work, BY_SEGMENT, stop - first, plan.segments)
        for r in range(stop - first if plan.spread else 0):
            lengths[r] = _bound(offsets, segments[r][0] + 1) - _bound(offsets, segments[r][0]), 1
    elif plan.offsets >= 0:
        segment, start, end, row, runs = state[_SEGMENT], state[_START], state[_END], first, 0
        while row < stop:
            if row >= end:
                segment, start, end = find(offsets, segment, end, row)
            if not 0 <= segment < plan.segments:
                stop = row if runs else min(end, stop)
                break
            segments[runs], lengths[runs] = (segment, min(end, stop) - row), (end - start, 1)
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
    reals_at = pointer_to(real)

    def fetch_all(call: Any, work: Any, first: Any, end: Any, column: Any, width: Any) -> None:
        plan, starts, runs = plan_at(call), words_at(work), words_at(work)[_RUNS]
        for k in range(plan.in_loop):
            if k != OUT:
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

    size = np.dtype(real).itemsize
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
    axes, target = layout + PAIR_BYTES, buffer + HEADER
    plain = pairs_at(axes)[0][0] == width
    for r in range(runs if pairs_at(axes)[0][1] == size and route != BY_SEGMENT - 7 else 0):
        for line in range(0, width * size, 64):
            _prefetch(start + found[r][0] * step + line)
    for r in range(runs):
        row, repeats = found[r]
        if plain:
            copies.copy_rows(target, start + row * step, axes, width, repeats, size)
        else:
            copies.gather(target, start + row * step, axes, rank, 0, repeats * width, size)
        target += repeats * width * size
    return buffer + HEADER


@on_integers
def store(
    call: Any, work: Any, terms: Any, size: Any, first: Any, end: Any, column: Any, width: Any
) -> None:
    """Round a stretch's terms, of `size` bytes each, into their rows of the STORED operand."""
    plan, k = plan_at(call), plan_at(call).stored
    start, layout, buffer = words_at(call)[k], layout_of(call, k), buffer_of(work, k)
    route, step = _route_and_step(call, k)
    words_at(work)[X], position = terms, first * plan.columns + column
    if route == IN_ORDER:
        put(plan.last, work, start, layout, buffer, position, (end - first) * width)
        return
    for r in range(end - first):
        words_at(work)[X], row = terms + r * width * size, _list(work, BY_ORDER)[r][0]
        put(plan.last, work, start + row * step, layout, buffer, column, width)
