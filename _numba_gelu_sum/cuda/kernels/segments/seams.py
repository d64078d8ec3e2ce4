"""The second pass, for the segments that cross a seam.

A block takes a few consecutive seams, and the segments that begin just before them. One that ends
among those seams has few pieces, and one walker adds them up. At most one goes further, and may
have thousands, so the whole block does.
"""

from typing import Any

from numba import cuda

from ....core.jobs import OUT, X
from ....core.operands import ITEMSIZE
from ....numerics.arithmetic import Function
from ...plan import Variant
from ...plan.segments import RECORD_BYTES
from .. import blocks, intrinsics
from . import parts

_RECORDS = OUT + 1


def build(variant: Variant, capability: tuple[int, int]) -> Function:
    arithmetic = intrinsics.arithmetic(variant.term.dtype, capability)
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    width, depth, jit, carry = variant.width, variant.depth, arithmetic.jit, arithmetic.carry()
    read, slot_bytes = parts.integer_reader("int64", arithmetic), width * ITEMSIZE[variant.source]
    add_rows, add_slices = (
        parts.row_adder(variant, arithmetic),
        blocks.slice_adder(width, arithmetic),
    )
    write_result = parts.result_writer(variant, arithmetic)

    @jit
    def record(addresses: Any, seam: Any) -> Any:
        at = addresses[_RECORDS] + seam * RECORD_BYTES
        return read(at), read(at + 8), index(read(at + 16)), index(read(at + 24))

    @jit
    def add_pieces(totals: Any, sums: Any, step: Any, seams: Any, rank: Any, hop: Any) -> None:
        """The piece before the first of these seams, and every `hop`th of those after each."""
        (first, end), recent = seams, cuda.local.array(width, real)
        for j in range(width):
            recent[j] = real(0)
        if rank == 0:
            add_rows(totals, sums + 2 * first * step, 0, 1)
        seam = index(first + rank)
        while seam < end:
            left = index(index(end - seam + hop - 1) // hop)
            add_rows(recent, sums + (2 * seam + 1) * step, 2 * hop * step, left)
            for j in range(width):
                totals[j], recent[j] = carry(totals[j], recent[j])
            seam = index(seam + depth * hop)

    def gelu_segment_seams(addresses: Any, plan: Any) -> None:
        first, slot = locate(index(cuda.blockIdx.x), plan.blocks)
        slot, walker = index(slot + cuda.threadIdx.x), index(cuda.threadIdx.y)
        last = index(min(first + plan.block_seams, plan.seams) - 1)
        sums, totals = addresses[X] + slot * slot_bytes, cuda.local.array(width, real)
        own, longest = record(addresses, min(first + walker, last)), record(addresses, last)

        for j in range(width):
            totals[j] = real(0)
        segment, length, begins, ends = own
        if slot < plan.slots and first + walker == begins < ends <= last:
            add_pieces(totals, sums, plan.sums_step, (begins, ends), index(0), index(1))
            write_result(addresses[OUT] + segment * plan.out_step, slot, totals, length, plan.mean)

        segment, length, begins, ends = longest
        if first <= begins and last < ends:
            for j in range(width):
                totals[j] = real(0)
            walkers = index(cuda.blockDim.y)
            if slot < plan.slots:
                add_pieces(totals, sums, plan.sums_step, (begins, ends), walker, walkers)
            add_slices(totals, walkers)
            if slot < plan.slots and walker == 0:
                row = addresses[OUT] + segment * plan.out_step
                write_result(row, slot, totals, length, plan.mean)

    return gelu_segment_seams
