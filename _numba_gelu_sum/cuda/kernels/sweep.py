"""The main kernel: each thread walks along the reduced axes with several loads in flight.

A *slot* is a position in the kept axes and a *step* is one in the reduced axes. A thread owns
`lanes` slots, and at each step makes one load of `width` elements for each:

    columns   the load runs along a kept axis, so a slot is `width` outputs
    rows      the load runs along a reduced axis, so a step is `width` terms
    ragged    rows that start or end between two 16-byte boundaries
    strided   width 1, for any layout at all

`slices` threads of a block take turns at the steps of a slot. blockIdx.y picks one part of a
split reduction, whose sums a second launch adds up.
"""

from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import OUT, X
from ...core.operands import ITEMSIZE, PACKET
from ...numerics import terms
from ...numerics.arithmetic import Function
from ..plan import Variant
from . import blocks, intrinsics


def build(variant: Variant, capability: tuple[int, int]) -> Function:
    source, width, lanes, depth = variant.source, variant.width, variant.lanes, variant.depth
    arithmetic = intrinsics.CudaArithmetic(variant.term.dtype, capability)
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    int32 = intrinsics.integer(32)
    term, carry = terms.function(variant.term, arithmetic), arithmetic.carry()

    # Steps between carries: as many uncompensated additions as the dtype's error bound allows.
    size = ITEMSIZE[source]
    carry_steps = 32 if size == 2 else max(depth, 8)
    # Narrow loads cannot afford a bounds check each, so whole batches skip them. Wide loads keep
    # theirs: without those branches, ptxas saves registers by issuing one load at a time.
    unchecked = width == 1 and variant.term.function != "identity"
    lookahead = depth - 1 if unchecked else 0
    ragged = variant.family == "ragged"
    slot_outputs = variant.slot_outputs
    outputs = lanes * slot_outputs
    word, registers = blocks.register_type(source), blocks.register_count(source, width)
    batch_registers = depth * lanes * registers

    load, load_one = intrinsics.loader(source, width), intrinsics.loader(source, 1)
    unrolled, unpack = intrinsics.unrolled, blocks.unpacker(source, width, arithmetic)
    add_terms = blocks.term_adder(term, unpack, width // slot_outputs, arithmetic)
    write = blocks.writer(variant.target, slot_outputs, arithmetic)
    write_one = blocks.writer(variant.target, 1, arithmetic) if slot_outputs > 1 else write
    add_slices, scale = blocks.slice_adder(outputs, arithmetic), blocks.scaler(outputs, arithmetic)

    @arithmetic.jit
    def load_step(d: Any, words: Any, starts: Any, reduced: Any, walk: Any) -> None:
        step, hop, end, whole = walk
        if whole or index(step + d * hop) < end:
            offset = locate(index(step + d * hop), reduced)[X]
            for lane in range(lanes):
                load(starts[lane] + offset, words, (d * lanes + lane) * registers)

    @arithmetic.jit
    def add_output(k: Any, sums: Any, words: Any, d: Any) -> None:
        at = (d * lanes + k // slot_outputs) * registers
        sums[k] += add_terms(words, at, k % slot_outputs)

    add_outputs = unrolled(outputs, add_output)

    @arithmetic.jit
    def add_step(d: Any, sums: Any, words: Any, walk: Any) -> None:
        step, hop, end, whole = walk
        if whole or index(step + d * hop) < end:
            add_outputs((sums, words, d))

    load_steps, add_steps = unrolled(depth, load_step), unrolled(depth, add_step)

    @arithmetic.jit
    def add_batch(sums: Any, starts: Any, reduced: Any, walk: Any) -> None:
        """Add `depth` steps, or those before the end. All loads start before any is used."""
        words = cuda.local.array(batch_registers, word)
        load_steps((words, starts, reduced, walk))
        add_steps((sums, words, walk))

    @arithmetic.jit
    def add_edges(start: Any, head: Any, packets: Any, length: Any, rank: Any, slices: Any) -> Any:
        """The terms of a ragged row that lie before and after its whole packets."""
        words = cuda.local.array(registers, word)
        subtotal = real(0)
        while rank < index(length - packets * width):
            load_one(start + (rank if rank < head else rank + packets * width) * size, words, 0)
            subtotal += term(unpack(words, 0, 0))
            rank = index(rank + slices)
        return subtotal

    @arithmetic.jit
    def store_lane(
        lane: Any, out: Any, sums: Any, kept: Any, owned: Any, stride: Any, wide: Any
    ) -> None:
        slot, hop, end = owned
        if index(slot + lane * hop) < end:
            address = out + locate(index(slot + lane * hop), kept)[OUT]
            if slot_outputs == 1 or wide:
                write(address, sums, lane * slot_outputs)
            else:
                for k in range(slot_outputs):
                    write_one(address + k * stride, sums, lane * slot_outputs + k)

    store_lanes = unrolled(lanes, store_lane)

    def gelu_sum_sweep(addresses: Any, plan: Any) -> None:
        kept, reduced, slots, steps = plan.kept, plan.reduced, plan.slots, plan.steps
        long_parts, long_steps, short_steps = plan.long_parts, plan.long_steps, plan.short_steps
        slices = index(1 << plan.slices_log2)
        rank = index(cuda.threadIdx.y & (slices - 1))
        block_slots = index(cuda.blockDim.x * int32(cuda.blockDim.y >> plan.slices_log2))
        group = int32(cuda.threadIdx.y >> plan.slices_log2)
        slot = index(group * cuda.blockDim.x + cuda.threadIdx.x)
        slot = index(slot + cuda.blockIdx.x * lanes * block_slots)

        starts, totals = cuda.local.array(lanes, np.int64), cuda.local.array(outputs, real)
        recent = cuda.local.array(outputs, real)
        for lane in range(lanes):
            # A lane past the last slot repeats it and stores nothing.
            owned = min(index(slot + lane * block_slots), index(slots - 1))
            starts[lane] = addresses[X] + locate(owned, kept)[X]
        for k in range(outputs):
            totals[k] = recent[k] = real(0)
        if ragged:  # `steps` comes as the row's length in elements
            head = min(index((-starts[0] & (PACKET - 1)) // size), steps)
            packets = index((steps - head) // width)
            if cuda.blockIdx.y == 0:
                recent[0] = add_edges(starts[0], head, packets, steps, rank, slices)
            starts[0] += head * size
            steps = packets

        part = cuda.blockIdx.y
        first = index(part * short_steps + min(part, long_parts) * index(long_steps - short_steps))
        end = min(index(first + (long_steps if part < long_parts else short_steps)), steps)
        step = index(first + rank) if slot < slots else end
        carry_mask = index(carry_steps * slices - 1)
        while index(step + lookahead * slices) < end:
            add_batch(recent, starts, reduced, (step, slices, end, unchecked))
            step = index(step + depth * slices)
            if index(step & carry_mask) < index(depth * slices):
                for k in range(outputs):
                    totals[k], recent[k] = carry(totals[k], recent[k])
        if unchecked and step < end:
            add_batch(recent, starts, reduced, (step, slices, end, False))
        for k in range(outputs):
            totals[k] += recent[k]

        add_slices(totals, slices)
        if rank != 0:
            return
        scale(totals, plan.repeats, plan.divisor)
        out = addresses[OUT] + cuda.blockIdx.y * plan.part_stride
        owned_slots = slot, block_slots, slots
        store_lanes((out, totals, kept, owned_slots, plan.output_stride, plan.wide_store))

    return gelu_sum_sweep
