"""The CPU kernels. Every thread runs the same one and claims tasks from a shared counter.

The hot loops run over contiguous memory with independent iterations, so LLVM vectorises them
without reordering any sum.
"""

from typing import Any

import numpy as np

from ..core.jobs import ITEMSIZE
from ..numerics import gelu
from ..numerics.arithmetic import WORD, Arithmetic, Function
from .intrinsics import fetch_add, interleaved, pointer_to, record_at, stack_buffer
from .plan import BACKWARD_ARGUMENTS, LANES, REDUCE_ARGUMENTS, Variant

_CARRY_EVERY = 16
_reduce_plan_at, _backward_plan_at = record_at(REDUCE_ARGUMENTS), record_at(BACKWARD_ARGUMENTS)


def _locate(index: Any, axes: Any, first: Any, rank: Any) -> Any:
    """The offsets, in x and in the result, of the `index`th position of axes[first:rank]."""
    offset = out_offset = 0
    for a in range(first, rank):
        position = index % axes[a, 0]
        index //= axes[a, 0]
        offset += position * axes[a, 1]
        out_offset += position * axes[a, 2]
    return offset, out_offset


def reduce(variant: Variant) -> Function:
    arithmetic = Arithmetic(variant.source)
    real, jit, locate = arithmetic.real, arithmetic.jit, arithmetic.jit(_locate)
    term, carry = gelu.term(variant.form, arithmetic), arithmetic.carry()
    decode, encode = arithmetic.decoder(variant.source), arithmetic.encoder(variant.other)
    source_at, target_at = pointer_to(WORD[variant.source]), pointer_to(WORD[variant.other])
    size, target_size = ITEMSIZE[variant.source], ITEMSIZE[variant.other]
    new_lanes, new_words = stack_buffer(real, LANES), stack_buffer(WORD[variant.source], LANES)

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

    def kernel(x: Any, out: Any, unused: Any, arguments: Any, counter: Any) -> None:
        plan = _reduce_plan_at(arguments)
        totals, recent, gathered = new_lanes(), new_lanes(), new_words()
        inner_chunks = (plan.inner - 1) // plan.inner_chunk + 1
        outer_chunks = (plan.outer - 1) // plan.outer_chunk + 1
        rows_chunks = (plan.rows - 1) // plan.rows_chunk + 1
        row_stride = plan.inner * plan.step
        scale, divisor = real(plan.scale), real(plan.divisor)

        while True:
            claimed = fetch_add(counter, plan.batch)
            if claimed >= plan.tasks:
                break
            for task in range(claimed, min(claimed + plan.batch, plan.tasks)):
                part, tile = task // plan.tiles, task % plan.tiles
                first_inner = tile % inner_chunks * plan.inner_chunk
                first_outer = tile // inner_chunks % outer_chunks * plan.outer_chunk
                inner = min(plan.inner_chunk, plan.inner - first_inner)
                outer = min(plan.outer_chunk, plan.outer - first_outer)
                source, target = locate(
                    tile // (inner_chunks * outer_chunks), plan.kept, 0, plan.kept_rank
                )
                source += x + first_inner * plan.step + first_outer * plan.rows * row_stride
                target += out + first_inner * plan.inner_out + first_outer * plan.outer_out
                target += part * plan.part_stride

                lanes = outer * plan.rows_chunk * inner
                for i in range(lanes):
                    totals[i] = recent[i] = 0
                first_step = part * plan.part_steps
                for done in range(min(plan.part_steps, plan.steps - first_step)):
                    if done and done % _CARRY_EVERY == 0:
                        for i in range(lanes):
                            totals[i], recent[i] = carry(totals[i], recent[i])
                    step = first_step + done
                    first_row = step % rows_chunks * plan.rows_chunk
                    rows = min(plan.rows_chunk, plan.rows - first_row)
                    offset, _ = locate(step // rows_chunks, plan.reduced, 0, plan.reduced_rank)
                    address = source + offset + first_row * row_stride
                    add_run(recent, address, plan.step, outer * rows * inner, gathered)

                for i in range(lanes):
                    totals[i] += recent[i]
                if plan.rows_chunk > 1:
                    collapse_rows(totals, outer, plan.rows_chunk, inner)
                if scale != 1 or divisor != 1:
                    for i in range(outer * inner):
                        totals[i] = totals[i] / divisor * scale
                runs, length, out_step = outer, inner, plan.inner_out
                if inner == 1:
                    runs, length, out_step = 1, outer, plan.outer_out
                for o in range(runs):
                    store_run(target + o * plan.outer_out, out_step, totals, o * length, length)

    return kernel


def backward(variant: Variant) -> Function:
    arithmetic = Arithmetic(variant.source)
    real, slope = arithmetic.real, gelu.slope(variant.form, arithmetic)
    decode_x, decode_incoming = (arithmetic.decoder(d) for d in (variant.source, variant.other))
    read_x, read_incoming = (_reader(d, arithmetic) for d in (variant.source, variant.other))
    new_x, new_incoming = (stack_buffer(WORD[d], LANES) for d in (variant.source, variant.other))
    encode, target_at = arithmetic.encoder(variant.source), pointer_to(WORD[variant.source])
    size = ITEMSIZE[variant.source]

    @interleaved
    @arithmetic.jit
    def write_gradients(i: Any, words: Any, xs: Any, weights: Any, scale: Any) -> None:
        words[i] = encode(decode_incoming(weights[i]) * scale * slope(decode_x(xs[i])))

    def kernel(x: Any, out: Any, incoming: Any, arguments: Any, counter: Any) -> None:
        plan = _backward_plan_at(arguments)
        x_buffer, incoming_buffer, scale = new_x(), new_incoming(), real(plan.scale)
        while True:
            claimed = fetch_add(counter, plan.batch)
            if claimed >= plan.tasks:
                break
            for task in range(claimed, min(claimed + plan.batch, plan.tasks)):
                first = task * LANES
                length = min(LANES, plan.count - first)
                xs = read_x(x, plan.x, plan.x_rank, first, length, x_buffer)
                weights = read_incoming(
                    incoming, plan.incoming, plan.incoming_rank, first, length, incoming_buffer
                )
                write_gradients(length, (target_at(out + first * size), xs, weights, scale))

    return kernel


def _reader(dtype: str, arithmetic: Arithmetic) -> Function:
    at, size, locate = pointer_to(WORD[dtype]), ITEMSIZE[dtype], arithmetic.jit(_locate)

    def read(base: Any, axes: Any, rank: Any, first: Any, length: Any, buffer: Any) -> Any:
        """A pointer to `length` elements from the `first`: in place, or gathered into buffer."""
        columns, step, rows, row_stride = axes[0, 0], axes[0, 1], axes[1, 0], axes[1, 1]
        column, row, plane = first % columns, first // columns % rows, first // (columns * rows)
        corner = base + locate(plane, axes, np.int64(2), rank)[0]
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
                corner = base + locate(plane, axes, np.int64(2), rank)[0]
        return buffer

    return arithmetic.jit(read)
