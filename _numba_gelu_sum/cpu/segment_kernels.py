"""The three kernels for segments and graphs. `segments` has their plan and defines its words.

A `position` in an operand counts its elements, row after row.
"""

from typing import Any

import numpy as np

from ..core.jobs import OUT, X
from ..numerics import Address, Function
from ..numerics.offsets import NO_SEGMENT
from . import loops, segment_rows
from .buffers import BUFFER_BYTES, fetch, fill, put
from .launches import CARRY_EVERY, TILE_SIZE, Pair, Variant
from .numba_internals import inlined, on_integers
from .segment_rows import TABLE, WORK_BYTES, buffer_of, find, layout_of, offsets_of, plan_at, read
from .segments import Arguments
from .simd import CpuArithmetic, call_fold, int32s_at, pairs_at, pointer_to, stack_memory, words_at


def build_sums(variant: Variant) -> Function:
    """A task writes the sums that lie within its share, and leaves partial sums of the others."""
    arithmetic = CpuArithmetic(variant.terms.dtype)
    real, reals_at = arithmetic.real, pointer_to(arithmetic.real)
    size, fetch_all = np.dtype(real).itemsize, segment_rows.fetcher(real)
    carry_all, add_rows, average = loops.carrier(arithmetic), loops.row_adder(real), _averager(real)

    @inlined
    def compute(
        call: Address, work: Address, terms: Address, row: int, stop: int, chunk: Pair
    ) -> int:
        """Writes the terms of the stretch that starts at `row`, and returns where it ends."""
        (column, width), end = chunk, segment_rows.look_up(call, work, row, stop)
        if segment_rows.is_inside(work):
            fetch_all(call, work, row, end, column, width)
            segment_rows.compute(call, work, terms, size, end - row, width)
        else:
            fill(terms, 0, (end - row) * width, size)
        segment_rows.store(call, work, terms, row, end, column, width)
        return end

    def kernel(first_task: int, end_task: int, call: Address) -> None:
        plan, work, terms = plan_at(call), stack_memory(WORK_BYTES), stack_memory(BUFFER_BYTES)
        recent, results = stack_memory(BUFFER_BYTES), stack_memory(BUFFER_BYTES)
        offsets = offsets_of(call, plan.sum_offsets, plan.sums)
        # Consecutive results are written together. `pending` of them wait to go to `position`.
        position = pending = 0

        for task in range(first_task, end_task):
            segment_rows.begin(call, work)
            _fill_empty(task, call)
            share, first, stop, column, width = _bounds(task, plan)
            segment, end, row, stretch, stretch_end = NO_SEGMENT, 0, first, first, first
            while row < stop:
                segment, start, end = find(offsets, segment, end, row)
                if not 0 <= segment < plan.sums:
                    row = end
                    continue
                wanted = segment * plan.columns + column
                if wanted != position + pending or pending + width > TILE_SIZE:
                    _write_sums(call, work, results, position, pending)
                    position, pending = wanted, 0

                totals, limit, first_row = results + pending * size, min(end, stop), row
                while row < limit:
                    if row >= stretch_end:
                        stretch = row
                        stretch_end = compute(call, work, terms, row, stop, (column, width))
                    # The first few rows go straight to the totals, and the rest by way of `recent`.
                    done, since_carry = row - first_row, (row - first_row) % CARRY_EVERY
                    rows = min(limit - row, stretch_end - row, CARRY_EVERY - since_carry)
                    target = totals if done < CARRY_EVERY else recent
                    fresh = done in (0, CARRY_EVERY)
                    add_rows(target, terms + (row - stretch) * width * size, rows, width, fresh)
                    row += rows
                    if done >= CARRY_EVERY and (since_carry + rows == CARRY_EVERY or row == limit):
                        carry_all(totals, recent, width)

                if start < first or end > stop:  # The segment crosses a seam.
                    scratch_row = 2 * share - (start < first)
                    scratch = words_at(call)[plan.partial_sums]
                    partial = reals_at(scratch + (scratch_row * plan.columns + column) * size)
                    for i in range(width):
                        partial[i] = reals_at(totals)[i]
                else:
                    average(call, work, totals, wanted, width, end - start)
                    pending += width
        _write_sums(call, work, results, position, pending)

    return kernel


def build_seams(variant: Variant) -> Function:
    """A task adds up the segment that begins in its share and crosses the seam after it, if any."""
    arithmetic = CpuArithmetic(variant.terms.dtype)
    size, reals_at = np.dtype(arithmetic.real).itemsize, pointer_to(arithmetic.real)
    carry, average = arithmetic.carry(), _averager(arithmetic.real)

    def kernel(first_task: int, end_task: int, call: Address) -> None:
        plan, work = plan_at(call), stack_memory(WORK_BYTES)
        totals, recent = stack_memory(BUFFER_BYTES), stack_memory(BUFFER_BYTES)
        offsets = offsets_of(call, plan.sum_offsets, plan.sums)
        total, rest = reals_at(totals), reals_at(recent)
        segment_rows.begin(call, work)
        for task in range(first_task, end_task):
            share, first, stop, column, width = _bounds(task, plan)
            segment, start, end = find(offsets, NO_SEGMENT, 0, stop - 1)
            if not (0 <= segment < plan.sums and start >= first and end > stop):
                continue
            partials = reals_at(words_at(call)[plan.partial_sums] + column * size)
            for i in range(width):
                total[i], rest[i] = partials[2 * share * plan.columns + i], 0
            for seam in range(share, (end - 1) // plan.share_rows):
                for i in range(width):
                    partial = partials[(2 * seam + 1) * plan.columns + i]
                    total[i], rest[i] = carry(total[i], rest[i] + partial)
            position = segment * plan.columns + column
            average(call, work, totals, position, width, end - start)
            _write_sums(call, work, totals, position, width)

    return kernel


def build_each_row(variant: Variant) -> Function:
    """A task writes results for each of its rows: the terms, or sums of neighbouring columns."""
    arithmetic = CpuArithmetic(variant.terms.dtype)
    real, reals_at, carry = arithmetic.real, pointer_to(arithmetic.real), arithmetic.carry()
    size, fetch_all = np.dtype(real).itemsize, segment_rows.fetcher(real)

    @inlined
    def add_columns(
        call: Address, work: Address, memory: Address, rows: Pair, column: int, width: int
    ) -> Address:
        """Returns the address of the sums. A sum longer than a tile is added up in pieces."""
        plan, (row, end), total, rest = plan_at(call), rows, real(0), real(0)
        results = spare = memory
        for piece in range(column, column + width, TILE_SIZE):
            results, spare = memory, memory + 2 * BUFFER_BYTES  # A fold reads past the tile.
            n_sums = (end - row) * min(TILE_SIZE, column + width - piece)
            fetch_all(call, work, row, end, piece, n_sums // (end - row))
            segment_rows.compute(call, work, results, size, end - row, n_sums // (end - row))
            if plan.summed_columns > TILE_SIZE:
                fill(results + n_sums * size, 0, TILE_SIZE - n_sums, size)
                n_sums = TILE_SIZE
            for f in range(plan.folds):
                length, left = pairs_at(call + TABLE)[f]
                call_fold(plan.extra_loop, results, spare, n_sums // length, length, left)
                results, spare, n_sums = spare, results, n_sums // length * left
            total, rest = carry(total, rest + reals_at(results)[0])
            reals_at(results)[0] = total
        return results

    def kernel(first_task: int, end_task: int, call: Address) -> None:
        plan, work = plan_at(call), stack_memory(WORK_BYTES)
        memory = stack_memory(4 * BUFFER_BYTES)
        for task in range(first_task, end_task):
            segment_rows.begin(call, work)
            _, row, stop, column, width = _bounds(task, plan)
            while row < stop:
                end = segment_rows.look_up(call, work, row, stop)
                position = (row * plan.columns + column) // plan.summed_columns
                length = (end - row) * width // plan.summed_columns
                if not segment_rows.is_inside(work):
                    fill(memory, 0, length, size)
                    _write_sums(call, work, memory, position, length)
                elif plan.summed_columns > 1 or plan.in_place:
                    results = add_columns(call, work, memory, (row, end), column, width)
                    _write_sums(call, work, results, position, length)
                else:
                    fetch_all(call, work, row, end, column, width)
                    _write(plan.term_loop, call, work, position, length)
                row = end

    return kernel


@inlined
def _bounds(task: int, plan: Arguments) -> tuple[int, ...]:
    """A task's share, first row, end row, first column and number of columns."""
    share, chunk = divmod(task, plan.chunks)
    first, column = share * plan.share_rows, chunk * plan.chunk_columns
    stop = min(first + plan.share_rows, plan.rows)
    return share, first, stop, column, min(plan.chunk_columns, plan.columns - column)


@on_integers
def _write(loop: Address, call: Address, work: Address, position: int, length: int) -> None:
    out = words_at(call)[OUT]
    put(loop, work, out, layout_of(call, OUT), buffer_of(work, OUT), position, length)


@on_integers
def _write_sums(call: Address, work: Address, results: Address, position: int, length: int) -> None:
    if length:
        words_at(work)[X] = results
        _write(plan_at(call).write_loop, call, work, position, length)


@inlined
def _fill_empty(task: int, call: Address) -> None:
    """Checks a task's part of the offsets, and writes the results of the empty segments there."""
    plan, size = plan_at(call), pairs_at(layout_of(call, OUT))[0][0]
    offsets, per_task = offsets_of(call, plan.sum_offsets, plan.sums), -(-plan.sums // plan.tasks)
    segment, last = task * per_task, min((task + 1) * per_task, plan.sums)
    while segment < last:
        first, start = segment, read(offsets[0] + segment * offsets[1], offsets)
        end = start
        while end == start and segment < last:
            segment += 1
            end = read(offsets[0] + segment * offsets[1], offsets)
        bad_ends = (first == 0 and start != 0) or (segment == plan.sums and end != plan.rows)
        if (bad_ends or not 0 <= start <= end <= plan.rows) and words_at(call)[plan.status]:
            int32s_at(words_at(call)[plan.status])[0] = 1
        empty = segment - first - (end != start)
        if empty:
            target = words_at(call)[OUT] + first * plan.columns * size
            fill(target, plan.empty_bits, empty * plan.columns, size)


def _averager(real: Any) -> Function:
    """average divides a mean's sums by their segment's length, or by the sums of their weights."""
    reals_at = pointer_to(real)

    def average(
        call: Address, work: Address, results: Address, position: int, width: int, length: int
    ) -> None:
        plan, summed = plan_at(call), reals_at(results)
        if plan.mean:
            for i in range(width):
                summed[i] /= real(length)
        elif plan.divisor >= 0:
            k = plan.divisor
            start = words_at(call)[k]
            weight_sums = fetch(start, layout_of(call, k), buffer_of(work, k), position, width)
            for i in range(width):
                total = reals_at(weight_sums)[i]
                summed[i] = real(plan.empty) if summed[i] == total == 0 else summed[i] / total

    return inlined(average)
