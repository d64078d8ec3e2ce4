"""The CPU kernels. Every thread runs the same one and claims tasks from a shared counter.

A kernel takes `call`, which holds each operand's address and then that counter, and the address of
its packed arguments. The hot loops run over contiguous memory with independent iterations, so LLVM
vectorises them without reordering any sum.
"""

from typing import Any

import numpy as np

from ..core.jobs import OUT, X
from ..core.operands import ITEMSIZE
from ..numerics import terms
from ..numerics.arithmetic import WORD, Arithmetic, Function
from .intrinsics import fetch_add, interleaved, pointer_to, record_at, stack_buffer
from .plan import LANES, BackwardArguments, ReduceArguments, Variant, codes

_CARRY_EVERY = 16
_MOST_AXES = 256
_INNER, _ROWS, _OUTER, _KEPT = range(4)  # rows of a reduction's table


def _plan_at(arguments: Any, strides: int) -> Function:
    """address -> the arguments there, with a `table` whose rows are (size, *strides)."""
    fields = zip(arguments._fields, codes(arguments), strict=True)
    return record_at(np.dtype([*fields, ("table", np.int64, (_MOST_AXES, 1 + strides))]))


def _locator(operands: int, arithmetic: Arithmetic) -> Function:
    def locate(index: Any, table: Any, first: Any, end: Any, starts: Any, addresses: Any) -> None:
        """addresses = starts + the offsets of the `index`th position of table[first:end]."""
        for k in range(operands):
            addresses[k] = starts[k]
        for a in range(first, end):
            position = index % table[a, 0]
            index //= table[a, 0]
            for k in range(operands):
                addresses[k] += position * table[a, 1 + k]

    return arithmetic.jit(locate)


def reduce(variant: Variant) -> Function:
    (_, source), (_, target), *_ = variant.operands
    arithmetic, operands = Arithmetic(variant.term.dtype), len(variant.operands)
    real, jit, locate = arithmetic.real, arithmetic.jit, _locator(operands, arithmetic)
    term, carry = terms.function(variant.term, arithmetic), arithmetic.carry()
    decode, encode = arithmetic.decoder(source), arithmetic.encoder(target)
    source_at, target_at = pointer_to(WORD[source]), pointer_to(WORD[target])
    size, target_size = ITEMSIZE[source], ITEMSIZE[target]
    new_lanes, new_words = stack_buffer(real, LANES), stack_buffer(WORD[source], LANES)
    new_addresses, plan_at = stack_buffer(np.int64, operands), _plan_at(ReduceArguments, operands)

    @interleaved
    @jit
    def add_terms(i: Any, sums: Any, words: Any) -> None:
        sums[i] += term(decode(words[i]))

    @jit
    def add_run(sums: Any, address: Any, step: Any, length: Any, gathered: Any) -> None:
        words = source_at(address)
        if step != size:
            words = gathered
            for i in range(length):
                words[i] = source_at(address + i * step)[0]
        add_terms(length, (sums, words))

    @jit
    def collapse_rows(sums: Any, outer: Any, rows: Any, inner: Any) -> None:
        """Sum (outer, rows, inner) over rows, into the front of the same buffer."""
        for o in range(outer):
            base, left = o * rows * inner, rows
            while left > 1 and left * inner > 32:
                half = left >> 1
                left -= half
                for i in range(half * inner):
                    sums[base + i] += sums[base + left * inner + i]
            for i in range(inner):
                total = 0.0
                for row in range(left):
                    total += sums[base + row * inner + i]
                sums[o * inner + i] = total

    @jit
    def store_run(address: Any, step: Any, sums: Any, first: Any, length: Any) -> None:
        if step == target_size:
            words = target_at(address)
            for i in range(length):
                words[i] = encode(sums[first + i])
        else:
            for i in range(length):
                target_at(address + i * step)[0] = encode(sums[first + i])

    def kernel(call: Any, arguments: Any) -> None:
        plan = plan_at(arguments)
        totals, recent, gathered = new_lanes(), new_lanes(), new_words()
        corner, run = new_addresses(), new_addresses()  # of a tile, and of one step in it
        table, first_reduced = plan.table, _KEPT + plan.kept_rank
        inner_chunks = (table[_INNER, 0] - 1) // plan.inner_chunk + 1
        outer_chunks = (table[_OUTER, 0] - 1) // plan.outer_chunk + 1
        rows_chunks = (table[_ROWS, 0] - 1) // plan.rows_chunk + 1
        inner_out, outer_out = table[_INNER, 1 + OUT], table[_OUTER, 1 + OUT]
        repeats, divisor = real(plan.repeats), real(plan.divisor)

        while True:
            claimed = fetch_add(call, operands, plan.batch)
            if claimed >= plan.tasks:
                break
            for task in range(claimed, min(claimed + plan.batch, plan.tasks)):
                part, tile = task // plan.tiles, task % plan.tiles
                first_inner = tile % inner_chunks * plan.inner_chunk
                first_outer = tile // inner_chunks % outer_chunks * plan.outer_chunk
                inner = min(plan.inner_chunk, table[_INNER, 0] - first_inner)
                outer = min(plan.outer_chunk, table[_OUTER, 0] - first_outer)
                position = tile // (inner_chunks * outer_chunks)
                locate(position, table, np.int64(_KEPT), first_reduced, call, corner)
                for k in range(operands):
                    corner[k] += first_inner * table[_INNER, 1 + k]
                    corner[k] += first_outer * table[_OUTER, 1 + k]

                lanes = outer * plan.rows_chunk * inner
                for i in range(lanes):
                    totals[i] = recent[i] = 0
                first_step, end = part * plan.part_steps, first_reduced + plan.reduced_rank
                for done in range(min(plan.part_steps, plan.steps - first_step)):
                    if done and done % _CARRY_EVERY == 0:
                        for i in range(lanes):
                            totals[i], recent[i] = carry(totals[i], recent[i])
                    step = first_step + done
                    first_row = step % rows_chunks * plan.rows_chunk
                    rows = min(plan.rows_chunk, table[_ROWS, 0] - first_row)
                    locate(step // rows_chunks, table, first_reduced, end, corner, run)
                    for k in range(operands):
                        run[k] += first_row * table[_ROWS, 1 + k]
                    add_run(recent, run[X], plan.step, outer * rows * inner, gathered)

                for i in range(lanes):
                    totals[i] += recent[i]
                if plan.rows_chunk > 1:
                    collapse_rows(totals, outer, plan.rows_chunk, inner)
                if repeats != 1 or divisor != 1:
                    for i in range(outer * inner):
                        totals[i] = totals[i] / divisor * repeats
                out = corner[OUT] + part * plan.part_stride
                runs, length, out_step = outer, inner, inner_out
                if inner == 1:
                    runs, length, out_step = 1, outer, outer_out
                for o in range(runs):
                    store_run(out + o * outer_out, out_step, totals, o * length, length)

    return kernel


def backward(variant: Variant) -> Function:
    (_, source), _, (_, other) = variant.operands
    arithmetic, operands = Arithmetic(variant.term.dtype), len(variant.operands)
    real, slope = arithmetic.real, terms.function(variant.term, arithmetic)
    decode_x, decode_incoming = (arithmetic.decoder(d) for d in (source, other))
    read_x, read_incoming = (_reader(d, arithmetic) for d in (source, other))
    new_x, new_incoming = (stack_buffer(WORD[d], LANES) for d in (source, other))
    encode, target_at = arithmetic.encoder(source), pointer_to(WORD[source])
    size, plan_at = ITEMSIZE[source], _plan_at(BackwardArguments, 1)

    @interleaved
    @arithmetic.jit
    def write_gradients(i: Any, words: Any, xs: Any, weights: Any, scale: Any) -> None:
        words[i] = encode(decode_incoming(weights[i]) * scale * slope(decode_x(xs[i])))

    def kernel(call: Any, arguments: Any) -> None:
        plan = plan_at(arguments)
        x_buffer, incoming_buffer, scale = new_x(), new_incoming(), real(plan.scale)
        while True:
            claimed = fetch_add(call, operands, plan.batch)
            if claimed >= plan.tasks:
                break
            for task in range(claimed, min(claimed + plan.batch, plan.tasks)):
                first = task * LANES
                length = min(LANES, plan.elements - first)
                xs = read_x(call, np.int64(X), plan, first, length, x_buffer)
                weights = read_incoming(call, np.int64(2), plan, first, length, incoming_buffer)
                write_gradients(length, (target_at(call[OUT] + first * size), xs, weights, scale))

    return kernel


def _reader(dtype: str, arithmetic: Arithmetic) -> Function:
    at, size = pointer_to(WORD[dtype]), ITEMSIZE[dtype]

    @arithmetic.jit
    def locate(plane: Any, table: Any, first: Any, end: Any) -> Any:
        offset = 0
        for a in range(first, end):
            offset += plane % table[a, 0] * table[a, 1]
            plane //= table[a, 0]
        return offset

    def read(call: Any, operand: Any, plan: Any, first: Any, length: Any, buffer: Any) -> Any:
        """A pointer to `length` elements from the `first`: in place, or gathered into buffer."""
        base, table, own = call[operand], plan.table, operand * plan.rank
        columns, step = table[own, 0], table[own, 1]
        rows, row_stride = table[own + 1, 0], table[own + 1, 1]
        column, row, plane = first % columns, first // columns % rows, first // (columns * rows)
        corner = base + locate(plane, table, own + 2, own + plan.rank)
        if step == size and column + length <= columns:
            return at(corner + row * row_stride + column * step)
        filled = 0
        while filled < length:
            address = corner + row * row_stride + column * step
            run = min(columns - column, length - filled)
            words = at(address)
            if step == size:
                for i in range(run):
                    buffer[filled + i] = words[i]
            elif step == 0:
                word = words[0]
                for i in range(run):
                    buffer[filled + i] = word
            else:
                for i in range(run):
                    buffer[filled + i] = at(address + i * step)[0]
            filled, column, row = filled + run, 0, row + 1
            if row == rows:
                row, plane = 0, plane + 1
                corner = base + locate(plane, table, own + 2, own + plan.rank)
        return buffer

    return arithmetic.jit(read)
