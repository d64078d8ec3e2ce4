"""The CPU kernels. Every thread runs the same one and claims tasks from a shared counter.

A kernel takes `call`, which holds each operand's address and then that counter, and the address of
its packed arguments. The hot loops run over contiguous memory with independent iterations, so LLVM
vectorises them without reordering any sum.
"""

import functools
from typing import Any

import numpy as np

from ..core.jobs import OUT
from ..core.operands import ITEMSIZE
from ..numerics import terms
from ..numerics.arithmetic import WORD, Arithmetic, Function, bitcast
from . import operands
from .intrinsics import address_of, fetch_add, interleaved, pointer_to, record_at, stack_buffer
from .operands import BUFFER_BYTES, INNER, KEPT, OUTER, ROWS
from .plan import LANES, BackwardArguments, ReduceArguments, Variant, codes

_CARRY_EVERY = 16
_MOST_AXES = 256
# Kernels share their helpers, each of which takes a tenth of a second to compile.
_arithmetic = functools.cache(Arithmetic)


def _plan_at(arguments: Any, strides: int) -> Function:
    """address -> the arguments there, with a `table` whose rows are (size, *strides)."""
    fields = zip(arguments._fields, codes(arguments), strict=True)
    return record_at(np.dtype([*fields, ("table", np.int64, (_MOST_AXES, 1 + strides))]))


@functools.cache
def _locator(arrays: int, arithmetic: Arithmetic) -> Function:
    def locate(index: Any, table: Any, first: Any, end: Any, starts: Any, addresses: Any) -> None:
        """addresses = starts + the offsets of the `index`th position of table[first:end]."""
        for k in range(arrays):
            addresses[k] = starts[k]
        for a in range(first, end):
            position = index % table[a, 0]
            index //= table[a, 0]
            for k in range(arrays):
                addresses[k] += position * table[a, 1 + k]

    return arithmetic.jit(locate)


@functools.cache
def _row_collapser(arithmetic: Arithmetic) -> Function:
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

    return arithmetic.jit(collapse_rows)


@functools.cache
def _storer(target: str, arithmetic: Arithmetic) -> Function:
    encode, target_at = arithmetic.encoder(target), pointer_to(WORD[target])
    target_size = ITEMSIZE[target]

    def store_run(address: Any, step: Any, sums: Any, first: Any, length: Any) -> None:
        if step == target_size:
            words = target_at(address)
            for i in range(length):
                words[i] = encode(sums[first + i])
        else:
            for i in range(length):
                target_at(address + i * step)[0] = encode(sums[first + i])

    return arithmetic.jit(store_run)


def reduce(variant: Variant) -> Function:
    arithmetic, arrays = _arithmetic(variant.term.dtype), len(variant.operands)
    target = variant.operands[OUT][1]
    real, jit, locate = arithmetic.real, arithmetic.jit, _locator(arrays, arithmetic)
    elements, carry = operands.elements(variant, arithmetic), arithmetic.carry()
    add = terms.adder(variant.term, elements, arithmetic)
    wanted = operands.any_weight(elements, arithmetic)
    fetch_weight, fetch_rest, fetch_divisor = (
        operands.for_each(variant, roles, operands.tile_fetcher, arithmetic)
        for roles in (
            lambda role: role == "weight",
            lambda role: role not in ("out", "weight", "divisor"),
            lambda role: role == "divisor",
        )
    )
    divided, own_divisor = "divisor" in elements, elements.get("divisor", elements["x"])
    collapse_rows, store_run = _row_collapser(arithmetic), _storer(target, arithmetic)
    new_lanes, new_buffers = stack_buffer(real, LANES), stack_buffer(np.int8, arrays * BUFFER_BYTES)
    new_addresses, plan_at = stack_buffer(np.int64, 2 * arrays), _plan_at(ReduceArguments, arrays)

    @interleaved
    @jit
    def add_terms(i: Any, sums: Any, place: Any) -> None:
        sums[i] = add(sums[i], place, i)

    def kernel(call: Any, arguments: Any) -> None:
        plan = plan_at(arguments)
        totals, recent, buffers = new_lanes(), new_lanes(), address_of(new_buffers())
        place, buffered = new_addresses(), new_addresses()
        corner, run = new_addresses(), new_addresses()  # of a tile, and of one step in it
        table, first_reduced = plan.table, KEPT + plan.kept_rank
        inner_chunks = (table[INNER, 0] - 1) // plan.inner_chunk + 1
        outer_chunks = (table[OUTER, 0] - 1) // plan.outer_chunk + 1
        rows_chunks = (table[ROWS, 0] - 1) // plan.rows_chunk + 1
        inner_out, outer_out = table[INNER, 1 + OUT], table[OUTER, 1 + OUT]
        repeats, divisor = real(plan.repeats), real(plan.divisor)

        while True:
            claimed = fetch_add(call, arrays, plan.batch)
            if claimed >= plan.tasks:
                break
            for task in range(claimed, min(claimed + plan.batch, plan.tasks)):
                part, tile = task // plan.tiles, task % plan.tiles
                first_inner = tile % inner_chunks * plan.inner_chunk
                first_outer = tile // inner_chunks % outer_chunks * plan.outer_chunk
                inner = min(plan.inner_chunk, table[INNER, 0] - first_inner)
                outer = min(plan.outer_chunk, table[OUTER, 0] - first_outer)
                position = tile // (inner_chunks * outer_chunks)
                locate(position, table, np.int64(KEPT), first_reduced, call, corner)
                for k in range(arrays):
                    corner[k] += first_inner * table[INNER, 1 + k]
                    corner[k] += first_outer * table[OUTER, 1 + k]
                    buffered[2 * k] = 0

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
                    rows = min(plan.rows_chunk, table[ROWS, 0] - first_row)
                    locate(step // rows_chunks, table, first_reduced, end, corner, run)
                    for k in range(arrays):
                        run[k] += first_row * table[ROWS, 1 + k]
                    stretch = run, table, (outer, rows, inner), buffers, buffered
                    fetch_weight(place, stretch)
                    if wanted(place, outer * rows * inner):
                        fetch_rest(place, stretch)
                        add_terms(outer * rows * inner, (recent, place))

                for i in range(lanes):
                    totals[i] += recent[i]
                if plan.rows_chunk > 1:
                    collapse_rows(totals, outer, plan.rows_chunk, inner)
                if divided:
                    fetch_divisor(
                        place, (corner, table, (outer, np.int64(1), inner), buffers, buffered)
                    )
                    for i in range(outer * inner):
                        totals[i] /= own_divisor(place, i)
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
    arithmetic, arrays = _arithmetic(variant.term.dtype), len(variant.operands)
    target = variant.operands[OUT][1]
    real, elements = arithmetic.real, operands.elements(variant, arithmetic)
    # The scale travels in the place, as its bits, after the addresses.
    decode = arithmetic.decoder("float64")
    elements["scale"] = arithmetic.jit(lambda place, i: decode(place[arrays]))
    add = terms.adder(variant.term, elements, arithmetic)
    wanted = operands.any_weight(elements, arithmetic)
    fetch_weight, fetch_rest = (
        operands.for_each(variant, roles, operands.stretch_fetcher, arithmetic)
        for roles in (lambda role: role == "weight", lambda role: role not in ("out", "weight"))
    )
    encode, target_at, size = arithmetic.encoder(target), pointer_to(WORD[target]), ITEMSIZE[target]
    new_place = stack_buffer(np.int64, arrays + 1)
    new_buffers = stack_buffer(np.int8, arrays * BUFFER_BYTES)
    plan_at = _plan_at(BackwardArguments, 1)
    nothing = real(0.0 if "weight" in elements else -0.0)  # adding -0.0 is no instruction

    @interleaved
    @arithmetic.jit
    def write_gradients(i: Any, words: Any, place: Any) -> None:
        words[i] = encode(add(nothing, place, i))

    def kernel(call: Any, arguments: Any) -> None:
        plan, place, buffers = plan_at(arguments), new_place(), address_of(new_buffers())
        place[arrays] = bitcast(plan.scale)
        while True:
            claimed = fetch_add(call, arrays, plan.batch)
            if claimed >= plan.tasks:
                break
            for task in range(claimed, min(claimed + plan.batch, plan.tasks)):
                first = task * LANES
                length, words = (
                    min(LANES, plan.elements - first),
                    target_at(call[OUT] + first * size),
                )
                stretch = call, plan, first, length, buffers
                fetch_weight(place, stretch)
                if wanted(place, length):
                    fetch_rest(place, stretch)
                    write_gradients(length, (words, place))
                else:
                    for i in range(length):
                        words[i] = 0

    return kernel
