"""The first pass over segments.

A walker writes the result of each segment that lies within its walk. Of one that began earlier it
leaves its piece in shared memory, for the walker where the segment began. A piece that crosses a
seam goes to the scratch, which holds for each seam a record and the sums on either side.

The last blocks of the grid walk nothing. They go through the *cells* of the result instead, fill
those of empty segments, and raise the alarm if the offsets are bad.
"""

from typing import Any

import numpy as np
from numba import cuda

from ....core.jobs import OFFSETS, OUT, X
from ....core.operands import ITEMSIZE, accumulator
from ....numerics.arithmetic import Function
from ....numerics.offsets import NOT_STARTED
from ...plan import Variant
from ...plan.segments import FILLS, RECORD_BYTES, cell_width
from .. import blocks, intrinsics
from ..intrinsics import CudaArithmetic
from . import parts

_ALARM, _SUMS, _RECORDS = range(OFFSETS + 1, OFFSETS + 4)


def build(variant: Variant, capability: tuple[int, int]) -> Function:
    arithmetic = intrinsics.arithmetic(variant.term.dtype, capability)
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    width, depth, sums_dtype = variant.width, variant.depth, accumulator(variant.term.dtype)
    int32, size, jit = intrinsics.integer(32), ITEMSIZE[sums_dtype], arithmetic.jit
    carry, carry_mask = arithmetic.carry(), blocks.carry_steps(variant) // depth - 1
    find, add_rows = parts.finder(variant, arithmetic), parts.row_adder(variant, arithmetic)
    write_result, fill = parts.result_writer(variant, arithmetic), _filler(variant, arithmetic)
    write_sums, store_two = (
        blocks.writer(sums_dtype, width, arithmetic),
        intrinsics.storer("float64", 2),
    )
    shared_memory, (read_shared, write_shared) = (
        intrinsics.shared_memory(),
        intrinsics.shared_access(sums_dtype),
    )
    encode, decode = arithmetic.encoder(sums_dtype), arithmetic.decoder(sums_dtype)

    @jit
    def shared_at(walker: Any, j: Any) -> Any:
        return int32(
            shared_memory() + ((walker * width + j) * cuda.blockDim.x + cuda.threadIdx.x) * size
        )

    @jit
    def put(sums: Any, segment: Any, start: Any, end: Any, thread: Any) -> None:
        """Write the sums of all that this block has of a segment."""
        addresses, plan, slot, share, share_start, share_end = thread
        if start < share_start or end > share_end:
            side = 2 * share - (start < share_start)
            write_sums(addresses[_SUMS] + side * plan.sums_step + slot * width * size, sums, 0)
        else:
            row = addresses[OUT] + segment * plan.out_step
            write_result(row, slot, sums, index(end - start), plan.mean)

    @jit
    def record(address: Any, segment: Any, start: Any, end: Any, share_rows: Any) -> None:
        """The segment at a seam, its length, and the shares in which it begins and ends."""
        words = cuda.local.array(4, np.int64)
        words[0], words[1] = segment, end - start
        words[2], words[3] = index(start // share_rows), index(index(end - 1) // share_rows)
        store_two(address, words, 0)
        store_two(address + RECORD_BYTES // 2, words, 2)

    def gelu_segment_sum(addresses: Any, plan: Any) -> None:
        if cuda.blockIdx.x >= plan.walking_blocks:
            fill(addresses, plan)
            return
        share, slot = locate(index(cuda.blockIdx.x), plan.blocks)
        share, slot, walker = index(share), index(slot + cuda.threadIdx.x), cuda.threadIdx.y
        share_rows = index(cuda.blockDim.y * plan.walk)
        share_start = index(share * share_rows)
        share_end = min(index(share_start + share_rows), plan.rows)
        first = index(share_start + walker * plan.walk)
        stop = min(index(first + plan.walk), share_end) if slot < plan.slots else first
        thread = addresses, plan, slot, share, share_start, share_end
        offsets = addresses[OFFSETS], plan.offsets_step, plan.entries, plan.rows
        x, segments = addresses[X] + locate(slot, plan.columns)[0], index(plan.entries - 1)

        totals, recent = cuda.local.array(width, real), cuda.local.array(width, real)
        segment, start, end = index(NOT_STARTED), index(0), index(0)
        row, batches, unfinished = first, int32(0), False
        while row < stop:
            if row >= end:
                segment, start, end = find(offsets, segment, end, row)
                batches = int32(0)
                for j in range(width):
                    totals[j] = recent[j] = real(0)
            left = index(min(end, stop) - row)
            if 0 <= segment < segments:
                add_rows(recent, x + row * plan.x_step, plan.x_step, left)
                batches = int32(batches + 1)
                if left > depth:
                    left = index(depth)
                    if batches & carry_mask == 0:
                        for j in range(width):
                            totals[j], recent[j] = carry(totals[j], recent[j])
                else:
                    for j in range(width):
                        totals[j] += recent[j]
                    if start < first and walker > 0:
                        for j in range(width):
                            write_shared(shared_at(walker, j), encode(totals[j]))
                    elif end > stop:
                        unfinished = True
                    else:
                        put(totals, segment, start, end, thread)
            # With one way round the loop, the walkers of a warp stay in step.
            row = index(row + left)

        if walker == cuda.blockDim.y - 1 and slot == 0 and share_end < plan.rows:
            if not 0 <= segment < segments:
                start, end = first, stop  # as if nothing crossed the seam
            record(addresses[_RECORDS] + share * RECORD_BYTES, segment, start, end, share_rows)
        cuda.syncthreads()
        if unfinished:
            for j in range(width):
                recent[j] = real(0)
            while row < min(end, share_end):
                row, walker = index(row + plan.walk), int32(walker + 1)
                for j in range(width):
                    piece = decode(read_shared(shared_at(walker, j)))
                    totals[j], recent[j] = carry(totals[j], recent[j] + piece)
            put(totals, segment, start, end, thread)

    return gelu_segment_sum


def _filler(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    index, locate, jit = intrinsics.integer(variant.index_bits), intrinsics.locate, arithmetic.jit
    read = parts.integer_reader(variant.reads[0].dtype, arithmetic)
    width, word = cell_width(variant.width, variant.target), blocks.register_type(variant.target)
    store, cell_bytes = intrinsics.storer(variant.target, width), width * ITEMSIZE[variant.target]
    store_one = intrinsics.storer("float32", 1)

    @jit
    def look(k: Any, lengths: Any, addresses: Any, plan: Any, first: Any, hop: Any) -> None:
        cell = min(index(first + k * hop), index(plan.all_cells - 1))
        at = addresses[OFFSETS] + locate(cell, plan.cells)[0]
        start, end = read(at), read(at + plan.offsets_step)
        lengths[k] = index(end - start) if 0 <= start <= end <= plan.rows else index(-1)

    look_at_all = intrinsics.unrolled(FILLS, look)
    length_type = np.dtype(f"int{variant.index_bits}").type

    def fill(addresses: Any, plan: Any) -> None:
        hop = index(cuda.blockDim.x * cuda.blockDim.y)
        first = index(cuda.blockIdx.x - plan.walking_blocks) * FILLS * hop
        first = index(first + cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x)
        lengths, words = cuda.local.array(FILLS, length_type), cuda.local.array(4, word)
        look_at_all((lengths, addresses, plan, first, hop))
        for k in range(4):
            words[k] = plan.empty
        bad = False
        for k in range(FILLS):
            bad |= lengths[k] < 0
            if lengths[k] == 0 and index(first + k * hop) < plan.all_cells:
                store(addresses[OUT] + index(first + k * hop) * cell_bytes, words, 0)
        if bad and addresses[_ALARM]:
            one = cuda.local.array(1, np.int32)
            one[0] = 1
            store_one(addresses[_ALARM], one, 0)

    return jit(fill)
