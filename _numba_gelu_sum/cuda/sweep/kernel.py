"""The sweep's kernel. It reads a batch's weights first, and makes no load that they all mask."""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from ...core.jobs import OUT, Term, X
from ...core.operands import ITEMSIZE, PACKET, accumulator
from ...numerics.lowering import Function
from ..common import blocks, intrinsics
from ..common.intrinsics import FIRST_STRIDE, CudaArithmetic
from ..common.operands import Operands, one_at_a_time
from ..common.reader import Load
from ..launches import Access, Variant


class _Thread(NamedTuple):
    sums: Any  # its recent ones, since the last carry
    starts: Any  # for each lane, the address of its slot in each operand
    held: Any
    plan: Any


def build(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    source, width, lanes, depth = variant.source, variant.width, variant.lanes, variant.depth
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    int32 = intrinsics.integer(32)
    jit, unrolled, carry = arithmetic.jit, intrinsics.unrolled, arithmetic.carry()

    size, carry_steps = ITEMSIZE[source], blocks.carry_steps(variant)
    # Narrow loads cannot afford a bounds check each, so whole batches skip them. Wide loads keep
    # theirs: without those branches, ptxas saves registers by issuing one load at a time.
    unchecked = width == 1 and variant.terms.summed != Term.IDENTITY
    lookahead = depth - 1 if unchecked else 0
    ragged, shifted = variant.family == "ragged", variant.family == "shifted"
    columns = shifted or variant.family == "columns"
    slot_outputs, arrays = variant.slot_outputs, len(variant.accesses)
    results, width_log2 = len(variant.terms.sums), width.bit_length() - 1
    first_sums, counts = lanes * slot_outputs, variant.terms.counts
    outputs = results * first_sums  # the sums of a second result, or of the weights, come last

    @jit
    def element_stride(plan: Any, k: Any) -> Any:
        """Between the elements of one load of operand k. The axes count whole loads."""
        axis = plan.kept[0] if columns else plan.reduced[0]
        return axis[FIRST_STRIDE + k] >> width_log2

    def addressing(k: int, access: Access) -> Function:
        gathered, itemsize = access.way == "gather", ITEMSIZE[access.dtype]

        def address(where: Any, j: Any) -> Any:
            thread, lane, offsets = where
            stride = element_stride(thread.plan, k) if gathered else itemsize
            return thread.starts[lane * arrays + k] + offsets[k] + j * stride

        return jit(address)

    divide = blocks.divider(variant.index_bits, arithmetic)

    @jit
    def overlap(slot: Any, plan: Any) -> Any:
        """By how many columns a shifted slot must move back, to end with its row."""
        return max(0, index((divide(slot, plan.kept[0])[1] + 1) * width - plan.columns))

    operands = Operands(variant.accesses, width, addressing, variant.terms, arithmetic)
    load_held, settle, store = operands.load_held, operands.settle, operands.store
    held_words, batch_words = lanes * operands.held_words, depth * lanes * operands.words
    start_words, held_room, no_offsets = lanes * arrays, max(held_words, 1), (0,) * arrays
    # Outputs that have the same weights share one total, until the end.
    one_total = counts and (operands.repeats_weight or slot_outputs == 1)
    running = first_sums + lanes if one_total else outputs
    add_slices = blocks.slice_adder(running, arithmetic)
    scale = blocks.scaler(first_sums if counts else outputs, counts, arithmetic)

    def for_each_load(action: Function) -> Function:
        """Calls action(load, where) for each lane, at each step of a batch that exists."""

        @jit
        def at_lane(lane: Any, d: Any, offsets: Any, thread: Any, words: Any) -> None:
            load = Load(thread.held, lane, words, d * lanes + lane, thread.plan.scale)
            action(load, (thread, lane, offsets))

        at_lanes = unrolled(lanes, at_lane)

        @jit
        def at_step(d: Any, thread: Any, words: Any, walk: Any) -> None:
            step, hop, end, whole = walk
            if whole or index(step + d * hop) < end:
                at_lanes((d, locate(index(step + d * hop), thread.plan.reduced), thread, words))

        return unrolled(depth, at_step)

    def summer(result: int, add: Function) -> Function:
        """add_terms(sums, load)."""
        if result and one_total:
            count = operands.counter(width // slot_outputs)

            def add_weights(sums: Any, load: Any) -> None:
                sums[first_sums + load.lane] += count(load)

            return jit(add_weights)
        subtotal = operands.subtotal(add)

        @jit
        def add_column(j: Any, sums: Any, load: Any) -> None:
            k = (result * lanes + load.lane) * slot_outputs + j
            sums[k] = add(sums[k], load, j)

        def add_row(sums: Any, load: Any) -> None:
            sums[result * lanes + load.lane] += subtotal(load)

        add_columns = unrolled(slot_outputs, add_column)
        return jit(
            add_row if slot_outputs < width else lambda sums, load: add_columns((sums, load))
        )

    add_terms = operands.each(summer(*each) for each in enumerate(operands.adders))

    @jit
    def add_load(load: Any, where: Any) -> None:
        settle(load, where)
        add_terms(where[0].sums, load)
        store(load, where)

    load_weights, load_steps = map(for_each_load, (operands.load_weight, operands.load_rest))
    add_steps = for_each_load(operands.if_wanted(add_load, operands.store_zeros))
    # The loads of x must wait for their weights. Those in few registers come a batch early.
    early, in_time = 0 < operands.weight_words <= 2, operands.weight_words > 2

    @jit
    def copy_word(k: Any, words: Any, ahead: Any) -> None:
        words[k] = ahead[k]

    copy_words = unrolled(batch_words, copy_word)

    @jit
    def add_batch(thread: Any, ahead: Any, walk: Any) -> None:
        """Add `depth` steps, or those before the end. All loads start before any is used."""
        words, (step, hop, end, _) = intrinsics.registers(batch_words, np.int32), walk
        if early:
            copy_words((words, ahead))
        if in_time:
            load_weights((thread, words, walk))
        load_steps((thread, words, walk))
        if early:
            load_weights((thread, ahead, (index(step + depth * hop), hop, end, False)))
        add_steps((thread, words, walk))

    def edge_addressing(k: int, access: Access) -> Function:
        itemsize, is_x = ITEMSIZE[access.dtype], k == X

        def address(where: Any, j: Any) -> Any:
            starts, element, plan = where
            return starts[k] + element * (itemsize if is_x else element_stride(plan, k))

        return jit(address)

    def edge_adder(result: int, term: Term) -> Function:
        terms = variant.terms._replace(summed=term)
        add_element = one_at_a_time(variant.accesses, edge_addressing, terms, arithmetic)

        def add_edges(thread: Any, row: Any) -> None:
            """The terms of a ragged row that lie before and after its whole packets."""
            (sums, starts, _, plan), (head, packets, rank, slices) = thread, row
            while rank < index(plan.steps - packets * width):
                element = rank if rank < head else rank + packets * width
                sums[result] = add_element(sums[result], (starts, element, plan), plan.scale)
                rank = index(rank + slices)

        return jit(add_edges)

    add_edges = operands.each(edge_adder(*one) for one in enumerate(variant.terms.sums) if ragged)

    @jit
    def start_lane(lane: Any, addresses: Any, thread: Any, owned: Any) -> None:
        (_, starts, held, plan), (slot, hop, end) = thread, owned
        # A lane past the last slot repeats it, and stores no sums.
        slot = min(index(slot + lane * hop), index(end - 1))
        offsets = locate(slot, plan.kept)
        for k in range(arrays):
            starts[lane * arrays + k] = addresses[k] + offsets[k]
            if shifted:
                starts[lane * arrays + k] -= overlap(slot, plan) * element_stride(plan, k)
        if held_words:
            load_held(Load(held, lane, held, 0), (thread, lane, no_offsets))

    start_lanes = unrolled(lanes, start_lane)

    def storer(dtype: str, sums_stored: int) -> Function:
        write, write_one = (blocks.writer(dtype, n, arithmetic) for n in (slot_outputs, 1))

        @jit
        def store_lane(n: Any, out: Any, sums: Any, plan: Any, owned: Any) -> None:
            (slot, hop, end), stride, lane = owned, plan.output_stride, n % lanes
            out += n // lanes * plan.second_offset
            if index(slot + lane * hop) < end and (
                n < lanes or not counts or plan.part_stride != 0
            ):
                back = overlap(index(slot + lane * hop), plan) if shifted else 0
                address = out + locate(index(slot + lane * hop), plan.kept)[OUT] - back * stride
                if slot_outputs == 1 or (plan.wide_store and back == 0):
                    write(address, sums, n * slot_outputs)
                else:
                    for k in range(slot_outputs):
                        write_one(address + k * stride, sums, n * slot_outputs + k)

        return unrolled(sums_stored * lanes, store_lane)

    sums_dtype = accumulator(variant.terms.dtype)
    store_results, store_partials = (
        storer(variant.target, 1 if counts else results),
        storer(sums_dtype, results),
    )
    rounds = variant.target != sums_dtype

    def gelu_sum_sweep(addresses: Any, plan: Any) -> None:
        slots, steps = plan.slots, plan.steps
        slices = index(1 << plan.slices_log2)
        rank = index(cuda.threadIdx.y & (slices - 1))
        block_slots = index(cuda.blockDim.x * int32(cuda.blockDim.y >> plan.slices_log2))
        group = int32(cuda.threadIdx.y >> plan.slices_log2)
        slot = index(group * cuda.blockDim.x + cuda.threadIdx.x)
        slot = index(slot + cuda.blockIdx.x * lanes * block_slots)
        owned_slots = slot, block_slots, slots

        totals, recent = intrinsics.registers(outputs, real), intrinsics.registers(outputs, real)
        starts = intrinsics.registers(start_words, np.int64)
        held = intrinsics.registers(held_room, np.int32)
        thread = _Thread(recent, starts, held, plan)
        start_lanes((addresses, thread, owned_slots))
        for k in range(running):
            totals[k] = recent[k] = real(0)
        if ragged:
            head = min(index((-starts[X] & (PACKET - 1)) // size), steps)
            steps = index((steps - head) // width)
            if cuda.blockIdx.y == 0:
                add_edges(thread, (head, steps, rank, slices))
            starts[X] += head * size
            for k in range(OUT + 1, arrays):
                starts[k] += head * element_stride(plan, k)

        part, long, short = cuda.blockIdx.y, plan.long_steps, plan.short_steps
        first = index(part * short + min(part, plan.long_parts) * index(long - short))
        end = min(index(first + (long if part < plan.long_parts else short)), steps)
        step = index(first + rank) if slot < slots else end
        carry_mask = index(carry_steps * slices - 1)
        ahead = intrinsics.registers(batch_words, np.int32)
        if early:
            load_weights((thread, ahead, (step, slices, end, False)))
        while index(step + lookahead * slices) < end:
            add_batch(thread, ahead, (step, slices, end, unchecked))
            if index(step & carry_mask) >= index((carry_steps - depth) * slices):
                for k in range(running):
                    totals[k], recent[k] = carry(totals[k], recent[k])
            # Keep this last. NVVM may move it to the loop's end, even past code that uses it.
            step = index(step + depth * slices)
        if unchecked and step < end:
            add_batch(thread, ahead, (step, slices, end, False))
        for k in range(running):
            totals[k] += recent[k]

        add_slices(totals, slices)
        if rank != 0:
            return
        if running < outputs:
            for k in range(first_sums):  # from the last, so that none is overwritten unread
                totals[outputs - 1 - k] = totals[first_sums + (first_sums - 1 - k) // slot_outputs]
        if plan.part_stride == 0:
            scale(totals, plan)
        if rounds and plan.part_stride == 0:
            store_results((addresses[OUT], totals, plan, owned_slots))
        else:
            out = addresses[OUT] + cuda.blockIdx.y * plan.part_stride
            store_partials((out, totals, plan, owned_slots))

    return gelu_sum_sweep
