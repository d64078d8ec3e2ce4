"""The kernels for segments, which are called as those of `cpu.kernels` are.

Terms are computed for a *stretch* of as many rows as fit in a buffer, whatever their segments, so
that narrow rows fill the vectors too. A position in x or out counts elements, row after row.
"""

from typing import Any

import numpy as np

from ..core.jobs import OUT, X
from ..core.operands import Role
from ..numerics import offsets as _offsets
from ..numerics.lowering import Function
from ..numerics.offsets import NO_SEGMENT
from . import copies, sums
from .arithmetic import CpuArithmetic
from .intrinsics import (
    PAIR_BYTES,
    call_loop,
    doubles_at,
    pairs_at,
    pointer_to,
    stack_memory,
    words_at,
)
from .jit import inlined
from .kernels import CARRY_EVERY, STRETCHES_BYTES, reader
from .launches import LANES, SCALE, Variant
from .operands import BUFFER_BYTES, address, fetch, look_ahead, mark_empty, put
from .segment_plan import BACKWARD_LOOP, Arguments

_WEIGHT, _INCOMING = map(BACKWARD_LOOP.index, (Role.WEIGHT, Role.INCOMING))
_plan_at, _TABLE = reader(Arguments)
_int32_at = pointer_to(np.int32)


@inlined
def _offsets_of(plan: Any, call: Any) -> Any:
    start = words_at(call)[plan.offsets]
    return start, plan.offsets_step, plan.entries, plan.rows, plan.offsets_size


@inlined
def _read(address: Any, offsets: Any) -> Any:
    return words_at(address)[0] if offsets[4] == 8 else _int32_at(address)[0]


_find = _offsets.finder(_offsets.bounder(_read, np.int64, inlined), np.int64, inlined)


@inlined
def _area(task: Any, plan: Any) -> Any:
    """A task's share, first row, end, first column and number of columns."""
    share, chunk = divmod(task, plan.chunks)
    first, column = share * plan.share, chunk * LANES
    stop, width = min(first + plan.share, plan.rows), min(LANES, plan.columns - column)
    return share, first, stop, column, width


@inlined
def _fill_empty(task: Any, call: Any, size: Any) -> None:
    """Check a task's part of the offsets, and write the results of its empty segments."""
    plan = _plan_at(call)
    offsets, each = _offsets_of(plan, call), (plan.entries - 1 + plan.tasks - 1) // plan.tasks
    segment, last = task * each, min((task + 1) * each, plan.entries - 1)
    while segment < last:
        first, start = segment, _read(offsets[0] + segment * offsets[1], offsets)
        end = start
        while end == start and segment < last:
            segment += 1
            end = _read(offsets[0] + segment * offsets[1], offsets)
        if not 0 <= start <= end <= plan.rows and words_at(call)[plan.alarm]:
            _int32_at(words_at(call)[plan.alarm])[0] = 1
        empty = segment - first - (end != start)
        if empty:
            target = words_at(call)[OUT] + first * plan.columns * size
            copies.fill(target, plan.empty, empty * plan.columns, size)


def _averager(real: Any) -> Function:
    reals_at = pointer_to(real)

    def average(results: Any, width: Any, length: Any) -> None:
        for i in range(width):
            reals_at(results)[i] /= real(length)

    return inlined(average)


def forward(variant: Variant) -> Function:
    arithmetic = CpuArithmetic(variant.terms.dtype)
    real, reals_at = arithmetic.real, pointer_to(arithmetic.real)
    size = np.dtype(real).itemsize
    carry_all, add_rows, average = sums.carrier(arithmetic), sums.row_adder(real), _averager(real)

    def kernel(task: Any, end_task: Any, call: Any) -> None:
        plan, x_layout = _plan_at(call), call + _TABLE
        offsets, out_layout = _offsets_of(plan, call), x_layout + (1 + plan.rank) * PAIR_BYTES
        x, out, stretches = words_at(call)[X], words_at(call)[OUT], stack_memory(STRETCHES_BYTES)
        terms = stack_memory(BUFFER_BYTES)
        recent = stack_memory(BUFFER_BYTES)
        results = stack_memory(BUFFER_BYTES)
        x_buffer, out_buffer = stack_memory(BUFFER_BYTES), stack_memory(BUFFER_BYTES)
        mark_empty(x_buffer)
        position = waiting = 0  # of the results that are kept, so as to be written together

        for one in range(task, end_task):
            _fill_empty(one, call, pairs_at(out_layout)[0][0])
            share, first, stop, column, width = _area(one, plan)
            stretch_rows = LANES // plan.columns or 1
            segment, end, row, stretch, stretch_end = NO_SEGMENT, 0, first, first, first
            while row < stop:
                segment, start, end = _find(offsets, segment, end, row)
                if not 0 <= segment < plan.entries - 1:
                    row = end
                    continue
                wanted = segment * plan.columns + column
                if wanted != position + waiting or waiting + width > LANES:
                    if waiting:
                        words_at(stretches)[X] = results
                        put(plan.write, stretches, out, out_layout, out_buffer, position, waiting)
                    position, waiting = wanted, 0

                totals, limit, begun = results + waiting * size, min(end, stop), row
                while row < limit:
                    if row >= stretch_end:
                        stretch, stretch_end = row, min(row + stretch_rows, stop)
                        length = (stretch_end - row) * width
                        at = row * plan.columns + column
                        words_at(stretches)[X] = fetch(x, x_layout, x_buffer, at, length)
                        following = address(x, x_layout, stretch_end * plan.columns + column)
                        look_ahead(stretches, x_buffer, following)
                        call_loop(plan.terms, terms, stretches, length)
                    # The first few rows go straight to the totals, and the rest by way of `recent`.
                    done, since_carry = row - begun, (row - begun) % CARRY_EVERY
                    rows = min(limit - row, stretch_end - row, CARRY_EVERY - since_carry)
                    target = totals if done < CARRY_EVERY else recent
                    fresh = done in (0, CARRY_EVERY)
                    add_rows(target, terms + (row - stretch) * width * size, rows, width, fresh)
                    row += rows
                    if done >= CARRY_EVERY and (since_carry + rows == CARRY_EVERY or row == limit):
                        carry_all(totals, recent, width)

                if start < first or end > stop:
                    side = 2 * share - (start < first)
                    pieces = words_at(call)[plan.pieces]
                    piece = reals_at(pieces + (side * plan.columns + column) * size)
                    for i in range(width):
                        piece[i] = reals_at(totals)[i]
                else:
                    if plan.mean:
                        average(totals, width, end - start)
                    waiting += width
        if waiting:
            words_at(stretches)[X] = results
            put(plan.write, stretches, out, out_layout, out_buffer, position, waiting)

    return kernel


def seams(variant: Variant) -> Function:
    """A task adds up the segment that begins in its share and crosses the seam after it, if any."""
    arithmetic = CpuArithmetic(variant.terms.dtype)
    size, reals_at = np.dtype(arithmetic.real).itemsize, pointer_to(arithmetic.real)
    carry, average = arithmetic.carry(), _averager(arithmetic.real)

    def kernel(task: Any, end_task: Any, call: Any) -> None:
        plan, stretches = _plan_at(call), stack_memory(STRETCHES_BYTES)
        offsets, out_layout = _offsets_of(plan, call), call + _TABLE + (1 + plan.rank) * PAIR_BYTES
        totals = stack_memory(BUFFER_BYTES)
        recent = stack_memory(BUFFER_BYTES)
        buffer = stack_memory(BUFFER_BYTES)
        words_at(stretches)[X], total, rest = totals, reals_at(totals), reals_at(recent)
        for one in range(task, end_task):
            share, first, stop, column, width = _area(one, plan)
            segment, start, end = _find(offsets, NO_SEGMENT, 0, stop - 1)
            if not (0 <= segment < plan.entries - 1 and start >= first and end > stop):
                continue
            pieces = reals_at(words_at(call)[plan.pieces] + column * size)
            for i in range(width):
                total[i], rest[i] = pieces[2 * share * plan.columns + i], 0
            for seam in range(share, (end - 1) // plan.share):
                for i in range(width):
                    piece = pieces[(2 * seam + 1) * plan.columns + i]
                    total[i], rest[i] = carry(total[i], rest[i] + piece)
            if plan.mean:
                average(totals, width, end - start)
            position = segment * plan.columns + column
            put(plan.write, stretches, words_at(call)[OUT], out_layout, buffer, position, width)

    return kernel


def backward(variant: Variant) -> Function:
    """Each element of a stretch gets its segment's incoming gradient, and a weight: 1, one over
    the length for a mean, or 0 outside every segment.
    """
    real = CpuArithmetic(variant.terms.dtype).real
    size, reals_at = np.dtype(real).itemsize, pointer_to(real)

    def kernel(task: Any, end_task: Any, call: Any) -> None:
        plan, x_layout = _plan_at(call), call + _TABLE
        offsets, each = _offsets_of(plan, call), (1 + plan.rank) * PAIR_BYTES
        out_layout, incoming_layout = x_layout + each, x_layout + 2 * each
        incoming_size, stretches = pairs_at(incoming_layout)[0][0], stack_memory(STRETCHES_BYTES)
        x_buffer, out_buffer = stack_memory(BUFFER_BYTES), stack_memory(BUFFER_BYTES)
        weights, spread = stack_memory(BUFFER_BYTES), stack_memory(BUFFER_BYTES)
        starts, addresses = words_at(stretches), words_at(call)
        starts[_WEIGHT], starts[_INCOMING], doubles_at(stretches)[SCALE] = weights, spread, 1.0
        mark_empty(x_buffer)

        for one in range(task, end_task):
            _, row, stop, column, width = _area(one, plan)
            segment, start, end, filled_by = NO_SEGMENT, 0, 0, NO_SEGMENT
            while row < stop:
                stretch, stretch_end = row, min(row + (LANES // plan.columns or 1), stop)
                while row < stretch_end:
                    if row >= end:
                        segment, start, end = _find(offsets, segment, end, row)
                    at, rows = (row - stretch) * width, min(end, stretch_end) - row
                    if segment != filled_by:  # else the buffers are right as they are
                        weight = real(0)
                        if 0 <= segment < plan.entries - 1:
                            weight = real(1) / real(end - start if plan.mean else 1)
                            source = addresses[plan.incoming] + segment * plan.incoming_step
                            axes, target = incoming_layout + PAIR_BYTES, spread + at * incoming_size
                            copies.gather(
                                target, source, axes, plan.rank, column, rows * width, incoming_size
                            )
                        own = reals_at(weights + at * size)
                        for i in range(rows * width):
                            own[i] = weight
                        filled_by = segment if row == stretch else NO_SEGMENT
                    row += rows
                position, length = stretch * plan.columns + column, (row - stretch) * width
                starts[X] = fetch(addresses[X], x_layout, x_buffer, position, length)
                following = address(addresses[X], x_layout, row * plan.columns + column)
                look_ahead(stretches, x_buffer, following)
                put(plan.write, stretches, addresses[OUT], out_layout, out_buffer, position, length)

    return kernel
