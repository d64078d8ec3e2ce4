"""The second pass, for the segments that cross a seam.

A block takes a few consecutive seams, and the segments that begin just before them. One that ends
among those seams, or soon after, has few pieces, and one walker adds them up. At most one goes
further, and may have thousands, so the whole block does.
"""

from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import X
from ...core.operands import ITEMSIZE, Role
from ...numerics.lowering import Function
from ..common import blocks, intrinsics
from ..common.intrinsics import CudaArithmetic
from ..common.operands import at_addresses
from ..common.reader import Load
from ..launches import Variant
from . import parts
from .plan import RECORD_BYTES


def build(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    width, depth, jit, carry = variant.width, variant.depth, arithmetic.jit, arithmetic.carry()
    read, slot_bytes = blocks.integer_reader("int64", arithmetic), width * ITEMSIZE[variant.source]
    operands = at_addresses(variant.accesses[: X + 1], width, variant.terms, arithmetic)
    load, batch_words = operands.load_rest, depth * operands.words
    add_all = parts.adder(operands, width, arithmetic)
    add_slices = blocks.slice_adder(width, arithmetic)
    write_result, records = parts.result_writer(variant, arithmetic), variant.position(Role.RECORDS)

    @jit
    def record(addresses: Any, seam: Any) -> Any:
        at = addresses[records] + seam * RECORD_BYTES
        return read(at), read(at + 8), index(read(at + 16)), index(read(at + 24))

    @jit
    def load_row(d: Any, words: Any, address: Any, step: Any, rows: Any) -> None:
        if d < rows:
            load(Load(words, 0, words, d), address + d * step)

    @jit
    def add_if_loaded(turn: Any, words: Any, sums: Any, rows: Any) -> None:
        # The last comes first, or ptxas would wait for each load before it starts the next.
        if depth - 1 - turn < rows:
            add_all((sums, Load(words, 0, words, depth - 1 - turn)))

    load_rows, add_rows = (intrinsics.unrolled(depth, each) for each in (load_row, add_if_loaded))

    @jit
    def add_pieces(totals: Any, sums: Any, step: Any, seams: Any, rank: Any, hop: Any) -> None:
        """The piece before the first of these seams, and every `hop`th of those after each."""
        (first, end), recent = seams, intrinsics.registers(width, real)
        for j in range(width):
            recent[j] = real(0)
        words = intrinsics.registers(batch_words, np.int32)
        before = intrinsics.registers(batch_words, np.int32)
        load_rows((before, sums + 2 * first * step, 0, 1 if rank == 0 else 0))
        seam = index(first + rank)
        while seam < end:
            left = np.uint32(end - seam + hop - 1) // np.uint32(hop)
            load_rows((words, sums + (2 * seam + 1) * step, 2 * hop * step, left))
            add_rows((words, recent, left))
            for j in range(width):
                totals[j], recent[j] = carry(totals[j], recent[j])
            seam = index(seam + depth * hop)
        add_rows((before, totals, 1 if rank == 0 else 0))

    def gelu_segment_seams(addresses: Any, plan: Any) -> None:
        first, slot = locate(index(cuda.blockIdx.x), plan.blocks)
        slot, walker = index(slot + cuda.threadIdx.x), index(cuda.threadIdx.y)
        last = index(min(first + plan.block_seams, plan.seams) - 1)
        sums, totals = addresses[X] + slot * slot_bytes, intrinsics.registers(width, real)
        own, longest = record(addresses, min(first + walker, last)), record(addresses, last)

        for j in range(width):
            totals[j] = real(0)
        segment, length, begins, ends = own
        begins_here = first + walker == begins <= last
        if slot < plan.slots and begins_here and begins < ends <= max(last, begins + depth):
            add_pieces(totals, sums, plan.sums_step, (begins, ends), index(0), index(1))
            write_result(addresses, plan, segment, slot, totals, length)

        segment, length, begins, ends = longest
        if first <= begins and max(last, begins + depth) < ends:
            for j in range(width):
                totals[j] = real(0)
            walkers = index(cuda.blockDim.y)
            if slot < plan.slots:
                add_pieces(totals, sums, plan.sums_step, (begins, ends), walker, walkers)
            add_slices(totals, walkers)
            if slot < plan.slots and walker == 0:
                write_result(addresses, plan, segment, slot, totals, length)

    return gelu_segment_seams
