"""The first pass of sums over runs of rows, which are called segments here whatever cuts them.

A walker writes the result of each segment that lies within its walk. Of one that began earlier it
leaves its piece in shared memory, for the walker where the segment began. A piece that crosses a
seam goes to the scratch, which holds for each seam a record and the sums on either side. A small
input does without that and the second pass: each seam moves back to the start of its segment.

The first blocks of the grid walk nothing, but `check`, so that the host can soon go on. The last
ones `fill`.
"""

from typing import Any

import numpy as np
from numba import cuda

from ...core.operands import ITEMSIZE, Role, accumulator
from ...numerics.lowering import Function
from ..common import blocks, intrinsics
from ..common.intrinsics import CudaArithmetic
from ..launches import Variant
from . import parts
from .batches import Batch, Batches
from .check import checker
from .fill import filler
from .plan import MOST_THREADS, RECORD_BYTES, TAPER

_SEGMENT, _START, _END, _CARRIED = range(4)  # what a walker knows of its current segment


def build(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    width, depth, sums_dtype = variant.width, variant.depth, accumulator(variant.terms.dtype)
    int32, size, jit = intrinsics.integer(32), ITEMSIZE[sums_dtype], arithmetic.jit
    carry, carry_steps = arithmetic.carry(), blocks.carry_steps(variant)
    groups, batches = parts.Offsets(variant, Role.GROUPS, arithmetic), Batches(variant, arithmetic)
    table, find, skip = groups.table, groups.find, groups.skip
    start, look_up, load, use = batches.start, batches.look_up, batches.load, batches.use
    batch_words, found_length = batches.words, batches.found_length
    write_result, fill = parts.result_writer(variant, arithmetic), filler(variant, arithmetic)
    check = checker(variant, arithmetic)
    write_sums = blocks.writer(sums_dtype, width, arithmetic)
    store_two, shared_memory = intrinsics.storer("float64", 2), intrinsics.shared_memory()
    read_shared, write_shared = blocks.shared_sums(arithmetic)
    pieces, records = map(variant.position, (Role.PIECES, Role.RECORDS))

    @jit
    def start_of(share: Any, plan: Any) -> Any:
        return index((share + (TAPER - 1) * min(index(share), plan.long_shares)) * plan.short_rows)

    @jit
    def share_of(row: Any, plan: Any) -> Any:
        if_all_short = index(row // plan.short_rows)
        return max(if_all_short // TAPER, if_all_short - (TAPER - 1) * plan.long_shares)

    @jit
    def piece_at(walker: Any, j: Any) -> Any:
        thread = int32(walker * cuda.blockDim.x + cuda.threadIdx.x)
        return int32(shared_memory() + (j * MOST_THREADS + thread) * size)

    # The totals of the compensated sums are seldom touched, and registers are scarce.
    total_at = jit(lambda j: piece_at(cuda.threadIdx.y, width + j))

    @jit
    def enter(row: Any, sums: Any, current: Any, offsets: Any) -> None:
        """Begin on the segment of this row."""
        segment, start, end = find(offsets, current[_SEGMENT], current[_END], row)
        current[_SEGMENT], current[_START], current[_END] = segment, start, end
        current[_CARRIED] = 0
        for j in range(width):
            sums[j] = real(0)

    @jit
    def is_real(current: Any, plan: Any) -> Any:
        return 0 <= current[_SEGMENT] < plan.sums

    @jit
    def put(sums: Any, current: Any, thread: Any) -> None:
        """Write the sums of all that this block has of a segment."""
        (addresses, plan, slot, share, _), start, end = thread, current[_START], current[_END]
        share_start = start_of(share, plan)
        crosses = start < share_start or end > start_of(share + 1, plan)
        if crosses and not plan.whole_segments:
            side = 2 * share - (start < share_start)
            write_sums(addresses[pieces] + side * plan.sums_step + slot * width * size, sums, 0)
        else:
            write_result(addresses, plan, current[_SEGMENT], slot, sums, index(end - start))

    @jit
    def leave(sums: Any, current: Any, thread: Any) -> Any:
        """Complete the sums, and say whether they are this walker's to `put`."""
        _, plan, _, _, first = thread
        if current[_CARRIED]:
            for j in range(width):
                sums[j] += read_shared(total_at(j))
        if current[_START] < first and cuda.threadIdx.y > 0:
            for j in range(width):
                write_shared(piece_at(cuda.threadIdx.y, j), sums[j])
            return False
        return is_real(current, plan)

    @jit
    def step(d: Any, batch: Any, words: Any, sums: Any, current: Any, thread: Any) -> None:
        row = index(batch.first + d)
        if row < batch.stop:
            if row >= current[_END]:
                if leave(sums, current, thread):
                    put(sums, current, thread)
                enter(row, sums, current, table(batch.addresses, batch.plan))
            use(d, batch, words, sums)

    steps = intrinsics.unrolled(depth, step)

    @jit
    def keep(k: Any, found: Any, ahead: Any) -> None:
        found[k] = ahead[k]

    keep_all = intrinsics.unrolled(found_length, keep)

    @jit
    def walk(sums: Any, current: Any, stop: Any, ahead: Any, thread: Any) -> None:
        """The next batch's rows are looked up while this one's loads are in flight."""
        (addresses, plan, slot, _, first), one = thread, index(1)
        words, columns = intrinsics.registers(batch_words, np.int32), locate(slot, plan.columns)
        found = intrinsics.registers(found_length, index)
        row = first if is_real(current, plan) or current[_END] < stop else stop
        look_up(Batch(addresses, plan, columns, row, one, stop, ahead))
        while row < stop:
            keep_all((found, ahead))
            batch = Batch(addresses, plan, columns, row, one, stop, found)
            load((batch, words))
            look_up(Batch(addresses, plan, columns, index(row + depth), one, stop, ahead))
            steps((batch, words, sums, current, thread))
            row = index(row + depth)
            if index(row - first) & (carry_steps - 1) == 0:
                for j in range(width):
                    before = read_shared(total_at(j)) if current[_CARRIED] else real(0)
                    total, sums[j] = carry(before, sums[j])
                    write_shared(total_at(j), total)
                current[_CARRIED] = 1

    @jit
    def record(current: Any, thread: Any) -> None:
        """The segment at a seam, its length, and the shares in which it begins and ends."""
        (addresses, plan, _, share, _), words = thread, intrinsics.registers(4, np.int64)
        words[0], words[1] = current[_SEGMENT], current[_END] - current[_START]
        words[2] = words[3] = share
        if is_real(current, plan):
            words[2] = share_of(current[_START], plan)
            words[3] = share_of(index(current[_END] - 1), plan)
        store_two(addresses[records] + share * RECORD_BYTES, words, 0)
        store_two(addresses[records] + share * RECORD_BYTES + RECORD_BYTES // 2, words, 2)

    @jit
    def add_later_pieces(sums: Any, row: Any, end: Any, walk_rows: Any) -> None:
        walker, rest = cuda.threadIdx.y, intrinsics.registers(width, real)
        for j in range(width):
            rest[j] = real(0)
        while row < end:
            row, walker = index(row + walk_rows), int32(walker + 1)
            for j in range(width):
                sums[j], rest[j] = carry(sums[j], rest[j] + read_shared(piece_at(walker, j)))

    def gelu_segment_sum(addresses: Any, plan: Any) -> None:
        if cuda.blockIdx.x < plan.checkers:
            check(addresses, plan)
            return
        if cuda.blockIdx.x >= plan.first_filler:
            fill(addresses, plan)
            return
        share, slot = locate(index(cuda.blockIdx.x - plan.checkers), plan.blocks)
        share, slot = index(share), index(slot + cuda.threadIdx.x)
        walk_rows = index(plan.short_walk * (TAPER if share < plan.long_shares else 1))
        share_start, share_end = start_of(share, plan), min(start_of(share + 1, plan), plan.rows)
        offsets, found = table(addresses, plan), intrinsics.registers(found_length, index)
        sums, current = intrinsics.registers(width, real), intrinsics.registers(4, index)

        current[_SEGMENT], current[_END] = skip(offsets, share_start)
        if plan.whole_segments:
            share_start = current[_END]
            share_end = skip(offsets, share_end)[1] if share_end < plan.rows else share_end
            share_rows = np.uint32(max(share_end - share_start, 0) + cuda.blockDim.y - 1)
            walk_rows = index(share_rows // np.uint32(cuda.blockDim.y))
        first = index(share_start + cuda.threadIdx.y * walk_rows)
        stop = min(index(first + walk_rows), share_end)
        thread = addresses, plan, slot, share, first
        start(addresses, plan, found, share_start)
        owns_last = False
        if first < stop and slot < plan.slots:
            enter(first, sums, current, offsets)
            walk(sums, current, stop, found, thread)
            owns_last = leave(sums, current, thread)
            if slot == 0 and stop == share_end < plan.rows and not plan.whole_segments:
                record(current, thread)
        cuda.syncthreads()
        if owns_last:
            add_later_pieces(sums, stop, min(current[_END], share_end), walk_rows)
            put(sums, current, thread)

    return gelu_segment_sum
