"""The kernels for segments and graphs, which are called as those of `cpu.kernels` are.

A position in an operand counts elements, row after row.
"""

from typing import Any

import numpy as np

from ..core.jobs import OUT, X
from ..numerics.lowering import Function
from ..numerics.offsets import NO_SEGMENT
from . import copies, stretches, sums
from .arithmetic import CpuArithmetic
from .intrinsics import call_fold, pairs_at, pointer_to, stack_memory, words_at
from .jit import inlined, on_integers
from .kernels import CARRY_EVERY
from .launches import LANES, Variant
from .operands import BUFFER_BYTES, fetch, put
from .stretches import TABLE, WORK_BYTES, buffer_of, find, layout_of, offsets_of, plan_at, read

_int32_at = pointer_to(np.int32)


@inlined
def _area(task: Any, plan: Any) -> Any:
    """A task's share, first row, end, first column and number of columns."""
    share, chunk = divmod(task, plan.chunks)
    first, column = share * plan.share, chunk * plan.chunk
    stop, width = min(first + plan.share, plan.rows), min(plan.chunk, plan.columns - column)
    return share, first, stop, column, width


@on_integers
def _write(loop: Any, call: Any, work: Any, position: Any, length: Any) -> None:
    out = words_at(call)[OUT]
    put(loop, work, out, layout_of(call, OUT), buffer_of(work, OUT), position, length)


@on_integers
def _write_sums(call: Any, work: Any, results: Any, position: Any, length: Any) -> None:
    if length:
        words_at(work)[X] = results
        _write(plan_at(call).write, call, work, position, length)


@inlined
def _fill_empty(task: Any, call: Any) -> None:
    """Check a task's part of the offsets, and write the results of its empty segments."""
    plan, size = plan_at(call), pairs_at(layout_of(call, OUT))[0][0]
    offsets, each = offsets_of(call, plan.groups, plan.sums), -(-plan.sums // plan.tasks)
    segment, last = task * each, min((task + 1) * each, plan.sums)
    while segment < last:
        first, start = segment, read(offsets[0] + segment * offsets[1], offsets)
        end = start
        while end == start and segment < last:
            segment += 1
            end = read(offsets[0] + segment * offsets[1], offsets)
        short = (first == 0 and start != 0) or (segment == plan.sums and end != plan.rows)
        if (short or not 0 <= start <= end <= plan.rows) and words_at(call)[plan.verdict]:
            _int32_at(words_at(call)[plan.verdict])[0] = 1
        empty = segment - first - (end != start)
        if empty:
            target = words_at(call)[OUT] + first * plan.columns * size
            copies.fill(target, plan.empty, empty * plan.columns, size)


def _averager(real: Any) -> Function:
    """Divides the sums for that position by their length, or by the totals of their weights."""
    reals_at = pointer_to(real)

    def average(call: Any, work: Any, results: Any, position: Any, width: Any, length: Any) -> None:
        plan, summed = plan_at(call), reals_at(results)
        if plan.mean:
            for i in range(width):
                summed[i] /= real(length)
        elif plan.divisor >= 0:
            k = plan.divisor
            own = fetch(words_at(call)[k], layout_of(call, k), buffer_of(work, k), position, width)
            for i in range(width):
                total = reals_at(own)[i]
                summed[i] = real(plan.no_weight) if summed[i] == total == 0 else summed[i] / total

    return inlined(average)


def add_up(variant: Variant) -> Function:
    arithmetic = CpuArithmetic(variant.terms.dtype)
    real, reals_at = arithmetic.real, pointer_to(arithmetic.real)
    size, fetch_all = np.dtype(real).itemsize, stretches.fetcher(real)
    carry_all, add_rows, average = sums.carrier(arithmetic), sums.row_adder(real), _averager(real)

    @inlined
    def compute(call: Any, work: Any, terms: Any, row: Any, stop: Any, area: Any) -> Any:
        """The terms of the stretch from that row. Returns its end."""
        (column, width), end = area, stretches.look_up(call, work, row, stop)
        if stretches.is_inside(work):
            fetch_all(call, work, row, end, column, width)
            stretches.compute(call, work, terms, size, end - row, width)
        else:
            copies.fill(terms, 0, (end - row) * width, size)
        stretches.store(call, work, terms, row, end, column, width)
        return end

    def kernel(task: Any, end_task: Any, call: Any) -> None:
        plan, work, terms = plan_at(call), stack_memory(WORK_BYTES), stack_memory(BUFFER_BYTES)
        recent, results = stack_memory(BUFFER_BYTES), stack_memory(BUFFER_BYTES)
        offsets = offsets_of(call, plan.groups, plan.sums)
        position = waiting = 0  # of the results that are kept, so as to be written together

        for one in range(task, end_task):
            stretches.begin(call, work)
            _fill_empty(one, call)
            share, first, stop, column, width = _area(one, plan)
            segment, end, row, stretch, stretch_end = NO_SEGMENT, 0, first, first, first
            while row < stop:
                segment, start, end = find(offsets, segment, end, row)
                if not 0 <= segment < plan.sums:
                    row = end
                    continue
                wanted = segment * plan.columns + column
                if wanted != position + waiting or waiting + width > LANES:
                    _write_sums(call, work, results, position, waiting)
                    position, waiting = wanted, 0

                totals, limit, begun = results + waiting * size, min(end, stop), row
                while row < limit:
                    if row >= stretch_end:
                        stretch = row
                        stretch_end = compute(call, work, terms, row, stop, (column, width))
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
                    average(call, work, totals, wanted, width, end - start)
                    waiting += width
        _write_sums(call, work, results, position, waiting)

    return kernel


def seams(variant: Variant) -> Function:
    """A task adds up the segment that begins in its share and crosses the seam after it, if any."""
    arithmetic = CpuArithmetic(variant.terms.dtype)
    size, reals_at = np.dtype(arithmetic.real).itemsize, pointer_to(arithmetic.real)
    carry, average = arithmetic.carry(), _averager(arithmetic.real)

    def kernel(task: Any, end_task: Any, call: Any) -> None:
        plan, work = plan_at(call), stack_memory(WORK_BYTES)
        totals, recent = stack_memory(BUFFER_BYTES), stack_memory(BUFFER_BYTES)
        offsets = offsets_of(call, plan.groups, plan.sums)
        total, rest = reals_at(totals), reals_at(recent)
        stretches.begin(call, work)
        for one in range(task, end_task):
            share, first, stop, column, width = _area(one, plan)
            segment, start, end = find(offsets, NO_SEGMENT, 0, stop - 1)
            if not (0 <= segment < plan.sums and start >= first and end > stop):
                continue
            pieces = reals_at(words_at(call)[plan.pieces] + column * size)
            for i in range(width):
                total[i], rest[i] = pieces[2 * share * plan.columns + i], 0
            for seam in range(share, (end - 1) // plan.share):
                for i in range(width):
                    piece = pieces[(2 * seam + 1) * plan.columns + i]
                    total[i], rest[i] = carry(total[i], rest[i] + piece)
            position = segment * plan.columns + column
            average(call, work, totals, position, width, end - start)
            _write_sums(call, work, totals, position, width)

    return kernel


def each_row(variant: Variant) -> Function:
    arithmetic = CpuArithmetic(variant.terms.dtype)
    real, reals_at, carry = arithmetic.real, pointer_to(arithmetic.real), arithmetic.carry()
    size, fetch_all = np.dtype(real).itemsize, stretches.fetcher(real)

    @inlined
    def add_columns(call: Any, work: Any, buffers: Any, rows: Any, column: Any, width: Any) -> Any:
        """Returns the address of the sums. One that is longer than a buffer comes in pieces."""
        plan, (row, end), total, rest = plan_at(call), rows, real(0), real(0)
        results = spare = buffers
        for piece in range(column, column + width, LANES):
            results, spare = buffers, buffers + 2 * BUFFER_BYTES  # a fold reads past its end
            lanes = (end - row) * min(LANES, column + width - piece)
            fetch_all(call, work, row, end, piece, lanes // (end - row))
            stretches.compute(call, work, results, size, end - row, lanes // (end - row))
            if plan.fold > LANES:
                copies.fill(results + lanes * size, 0, LANES - lanes, size)
                lanes = LANES
            for f in range(plan.folds):
                length, left = pairs_at(call + TABLE)[f]
                call_fold(plan.last, results, spare, lanes // length, length, left)
                results, spare, lanes = spare, results, lanes // length * left
            total, rest = carry(total, rest + reals_at(results)[0])
            reals_at(results)[0] = total
        return results

    def kernel(task: Any, end_task: Any, call: Any) -> None:
        plan, work = plan_at(call), stack_memory(WORK_BYTES)
        buffers = stack_memory(4 * BUFFER_BYTES)
        for one in range(task, end_task):
            stretches.begin(call, work)
            _, row, stop, column, width = _area(one, plan)
            while row < stop:
                end = stretches.look_up(call, work, row, stop)
                position = (row * plan.columns + column) // plan.fold
                length = (end - row) * width // plan.fold
                if not stretches.is_inside(work):
                    copies.fill(buffers, 0, length, size)
                    _write_sums(call, work, buffers, position, length)
                elif plan.fold > 1 or plan.in_place:
                    results = add_columns(call, work, buffers, (row, end), column, width)
                    _write_sums(call, work, results, position, length)
                else:
                    fetch_all(call, work, row, end, column, width)
                    _write(plan.terms, call, work, position, length)
                row = end

    return kernel
