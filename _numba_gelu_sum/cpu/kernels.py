"""The CPU kernels. kernel(task, end, call) does the tasks up to `end`, as `plan` laid them out.

`call` points to each operand's address, and then the packed arguments. A kernel knows no term and
no dtype but its sums': it walks the operands, and hands each stretch to one of the `loops`.
"""

from typing import Any

import numpy as np

from ..core.jobs import OUT, X
from ..numerics.lowering import Function
from . import sums
from .arithmetic import CpuArithmetic
from .copies import offset
from .intrinsics import (
    call_fold,
    call_loop,
    doubles_at,
    pairs_at,
    pointer_to,
    record_at,
    stack_memory,
    words_at,
)
from .launches import BLOCK, LANES, MOST_OPERANDS, PAIR_BYTES, SCALE, Variant, codes
from .operands import BUFFER_BYTES, address, fetch, is_zero, look_ahead, mark_empty, put
from .plan import ElementwiseArguments, ReduceArguments

CARRY_EVERY = 16
STRETCHES_BYTES = 8 * (SCALE + 1)


def reader(arguments: Any) -> tuple[Function, int]:
    """call -> its arguments; and how far into it the table starts."""
    fields = zip(arguments._fields, codes(arguments), strict=True)
    record = np.dtype([("addresses", np.int64, MOST_OPERANDS), *fields])
    return record_at(record), record.itemsize


def reduce(variant: Variant) -> Function:
    arithmetic = CpuArithmetic(variant.terms.dtype)
    real, reals_at = arithmetic.real, pointer_to(arithmetic.real)
    carry_all = sums.carrier(arithmetic)
    sums_bytes = 2 * LANES * np.dtype(real).itemsize  # a fold reads past its end
    plan_at, table_offset = reader(ReduceArguments)

    def kernel(task: Any, end: Any, call: Any) -> None:
        plan, table = plan_at(call), call + table_offset
        kept = table + (1 + plan.tile_rank) * PAIR_BYTES
        reduced = kept + plan.kept_rank * PAIR_BYTES
        each = reduced + plan.reduced_rank * PAIR_BYTES - table  # from operand to operand
        recent, totals = stack_memory(sums_bytes), stack_memory(sums_bytes)
        buffers = stack_memory(plan.operands * BUFFER_BYTES)
        stretches = stack_memory(STRETCHES_BYTES)
        starts, corner = words_at(stretches), words_at(stack_memory(STRETCHES_BYTES))
        for k in range(plan.operands):
            mark_empty(buffers + k * BUFFER_BYTES)
        repeats, divisor = real(plan.repeats), real(plan.divisor)

        while task < end:
            part, tile = divmod(task, plan.part_tasks)
            # Neighbouring pieces make one wider tile. That changes the order of no sum.
            piece = tile % plan.kept_pieces
            joined = min(end - task, plan.kept_pieces - piece, plan.most_joined)
            lanes = min(joined * plan.piece, plan.span - piece * plan.piece)
            task += joined
            for k in range(plan.operands):
                corner[k] = words_at(call)[k] + offset(tile, kept + k * each, plan.kept_rank)

            # Terms go to the recent sums, and those now and then to the totals.
            first_step = part * plan.steps // plan.parts
            steps = (part + 1) * plan.steps // plan.parts - first_step
            next_tile = words_at(call)[X] + offset(tile + joined, kept, plan.kept_rank)
            next_tile += offset(first_step, reduced, plan.reduced_rank)
            for i in range(lanes + BLOCK):
                reals_at(recent)[i] = 0
            for i in range(lanes if steps > CARRY_EVERY else 0):
                reals_at(totals)[i] = 0
            for done in range(steps):
                if done and done % CARRY_EVERY == 0:
                    carry_all(totals, recent, lanes)
                step = first_step + done
                length = min(lanes, plan.span - step % plan.reduced_pieces * plan.piece)
                for k in range(plan.operands - plan.divided - 1, -1, -1):  # a weight before x
                    if k != OUT:
                        start = corner[k] + offset(step, reduced + k * each, plan.reduced_rank)
                        layout, buffer = table + k * each, buffers + k * BUFFER_BYTES
                        starts[k] = fetch(start, layout, buffer, 0, length)
                        if k == plan.mask and is_zero(starts[k], layout, length):
                            break
                else:
                    next_step = corner[X] + offset(step + 1, reduced, plan.reduced_rank)
                    look_ahead(stretches, buffers, next_step if done + 1 < steps else next_tile)
                    call_loop(plan.add, recent, stretches, length)

            results, spare = recent, totals
            if steps > CARRY_EVERY:
                carry_all(totals, recent, lanes)
                results, spare = totals, recent
            for f in range(plan.folds):
                length, width = pairs_at(table + plan.operands * each)[f]
                call_fold(plan.fold, results, spare, lanes // length, length, width)
                results, spare, lanes = spare, results, lanes // length * width

            if plan.divided:
                k = plan.operands - 1
                own = fetch(corner[k], table + k * each, buffers + k * BUFFER_BYTES, 0, lanes)
                for i in range(lanes):
                    summed, total = reals_at(results)[i], reals_at(own)[i]
                    mean = summed / total * repeats
                    reals_at(results)[i] = real(plan.empty) if summed == total == 0 else mean
            elif repeats != 1 or divisor != 1:
                for i in range(lanes):
                    reals_at(results)[i] = reals_at(results)[i] / divisor * repeats
            starts[X], out = results, corner[OUT] + part * plan.part_stride
            layout, buffer = table + OUT * each, buffers + OUT * BUFFER_BYTES
            put(plan.write, stretches, out, layout, buffer, 0, lanes)

    return kernel


def elementwise(variant: Variant) -> Function:
    plan_at, table_offset = reader(ElementwiseArguments)
    bytes_at = pointer_to(np.int8)

    def kernel(task: Any, end: Any, call: Any) -> None:
        plan, table = plan_at(call), call + table_offset
        each = (1 + plan.rank) * PAIR_BYTES
        buffers = stack_memory(plan.operands * BUFFER_BYTES)
        stretches = stack_memory(STRETCHES_BYTES)
        starts, out_layout = words_at(stretches), table + OUT * each
        doubles_at(stretches)[SCALE], size = plan.scale, pairs_at(out_layout)[0][0]
        for k in range(plan.operands):
            mark_empty(buffers + k * BUFFER_BYTES)

        for first in range(task * LANES, end * LANES, LANES):
            length, out = min(LANES, plan.elements - first), words_at(call)[OUT] + first * size
            for k in range(plan.operands - 1, -1, -1):
                if k != OUT:
                    layout, buffer = table + k * each, buffers + k * BUFFER_BYTES
                    starts[k] = fetch(words_at(call)[k], layout, buffer, first, length)
                    if k == plan.mask and is_zero(starts[k], layout, length):
                        for i in range(length * size):
                            bytes_at(out)[i] = 0
                        break
            else:
                look_ahead(stretches, buffers, address(words_at(call)[X], table, first + length))
                put(plan.write, stretches, out, out_layout, buffers + OUT * BUFFER_BYTES, 0, length)

    return kernel
