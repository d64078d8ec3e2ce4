"""The three kernels for segments and graphs. `segments` plans them, and defines their words.

Here a *segment* is any run of rows that has one sum, whichever offsets cut it. A *piece* is the sum
of those of its rows that lie in one walk or in one share.
"""

from typing import Any, TypeAlias

import numpy as np
from numba import cuda

from ..core.jobs import OUT, X
from ..core.layout import ITEMSIZE, Role, accumulator
from ..numerics import Address, Function, Index, Registers
from .common import blocks, intrinsics
from .common.intrinsics import CudaArithmetic
from .common.operands import Load, at_addresses
from .launches import Variant
from .segment_rows import Addresses, Batch, Batches, Offsets, column_adder
from .segments import FILL_CELLS, MAX_THREADS, RECORD_BYTES, TAPER, EachRow, Seams, Sums, cell_width

# The fields of `current`, a walker's segment. The last says whether any of its sum was carried.
_SEGMENT, _START, _END, _CARRIED = range(4)
_Thread: TypeAlias = tuple[Addresses, Sums, Index, Index, Index]  # the slot, share and first row


# ---- The first pass of the sums ----


def build_sums(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    """The kernel that adds up the segments within each share.

    A walker writes the result of each segment that lies within its walk. If a segment began in an
    earlier walk, the walker leaves its piece in shared memory, for the block's first walker in that
    segment to add. A piece that crosses a seam goes to the scratch, which holds for each seam a
    record and the pieces on either side. A small input needs neither that nor the second pass,
    because each seam moves back to the start of its segment.

    The grid's first blocks only check the offsets, so that the host soon has its answer. The last
    blocks only fill the empty segments.
    """
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    width, unroll, sums_dtype = variant.width, variant.unroll, accumulator(variant.terms.dtype)
    int32, size, jit = intrinsics.integer(32), ITEMSIZE[sums_dtype], arithmetic.jit
    carry, carry_steps = arithmetic.carry(), blocks.carry_steps(variant)
    search, batches = Offsets(variant, Role.SUM_OFFSETS, arithmetic), Batches(variant, arithmetic)
    table, find, skip = search.table, search.find, search.skip
    start, look_up, load, use = batches.start, batches.look_up, batches.load, batches.use
    batch_words, lookups_length = batches.words, batches.lookups_length
    write_result, fill = _result_writer(variant, arithmetic), _empty_filler(variant, arithmetic)
    check = _offset_checker(variant, arithmetic)
    write_sums = blocks.writer(sums_dtype, width, arithmetic)
    store_two, shared_memory = intrinsics.storer("float64", 2), intrinsics.shared_memory()
    read_shared, write_shared = blocks.shared_sums(arithmetic)
    pieces, records = map(variant.position, (Role.PARTIAL_SUMS, Role.SEAMS))

    @jit
    def start_of(share: Index, plan: Sums) -> Index:
        return index((share + (TAPER - 1) * min(index(share), plan.long_shares)) * plan.short_rows)

    @jit
    def share_of(row: Index, plan: Sums) -> Index:
        if_all_short = index(row // plan.short_rows)
        return max(if_all_short // TAPER, if_all_short - (TAPER - 1) * plan.long_shares)

    @jit
    def piece_at(walker: Index, j: Index) -> Address:
        thread = int32(walker * cuda.blockDim.x + cuda.threadIdx.x)
        return int32(shared_memory() + (j * MAX_THREADS + thread) * size)

    # Registers are scarce, so the seldom used compensated totals live in shared memory too.
    total_at = jit(lambda j: piece_at(cuda.threadIdx.y, width + j))

    @jit
    def enter(row: Index, sums: Registers, current: Registers, offsets: Any) -> None:
        """Make this row's segment the current one, and clear the sums."""
        segment, start, end = find(offsets, current[_SEGMENT], current[_END], row)
        current[_SEGMENT], current[_START], current[_END] = segment, start, end
        current[_CARRIED] = 0
        for j in range(width):
            sums[j] = real(0)

    @jit
    def in_segment(current: Registers, plan: Sums) -> bool:
        return 0 <= current[_SEGMENT] < plan.sums

    @jit
    def write_segment(sums: Registers, current: Registers, thread: _Thread) -> None:
        """Write a segment's sums: to the scratch if it crosses a seam, else to out."""
        (addresses, plan, slot, share, _), start, end = thread, current[_START], current[_END]
        share_start = start_of(share, plan)
        crosses = start < share_start or end > start_of(share + 1, plan)
        if crosses and not plan.whole_segments:
            side = 2 * share - (start < share_start)
            address = addresses[pieces] + side * plan.partials_stride + slot * width * size
            write_sums(address, sums, 0)
        else:
            write_result(addresses, plan, current[_SEGMENT], slot, sums, index(end - start))

    @jit
    def leave(sums: Registers, current: Registers, thread: _Thread) -> bool:
        """Complete the sums, and say whether they are this walker's to write."""
        _, plan, _, _, first = thread
        if current[_CARRIED]:
            for j in range(width):
                sums[j] += read_shared(total_at(j))
        if current[_START] < first and cuda.threadIdx.y > 0:
            for j in range(width):
                write_shared(piece_at(cuda.threadIdx.y, j), sums[j])
            return False
        return in_segment(current, plan)

    @jit
    def add_row(
        d: Index, batch: Batch, words: Registers, sums: Registers, current: Registers, thread: Any
    ) -> None:
        row = index(batch.first + d)
        if row < batch.stop:
            if row >= current[_END]:
                if leave(sums, current, thread):
                    write_segment(sums, current, thread)
                enter(row, sums, current, table(batch.addresses, batch.plan))
            use(d, batch, words, sums)

    add_rows = intrinsics.unrolled(unroll, add_row)

    @jit
    def copy_lookup(k: Index, lookups: Registers, ahead: Registers) -> None:
        lookups[k] = ahead[k]

    copy_lookups = intrinsics.unrolled(lookups_length, copy_lookup)

    @jit
    def walk(
        sums: Registers, current: Registers, stop: Index, ahead: Registers, thread: _Thread
    ) -> None:
        """Add up a walk. Each batch's loads are in flight while the next one is looked up."""
        (addresses, plan, slot, _, first), one = thread, index(1)
        words, columns = intrinsics.registers(batch_words, np.int32), locate(slot, plan.columns)
        lookups = intrinsics.registers(lookups_length, index)
        row = first if in_segment(current, plan) or current[_END] < stop else stop
        look_up(Batch(addresses, plan, columns, row, one, stop, ahead))
        while row < stop:
            copy_lookups((lookups, ahead))
            batch = Batch(addresses, plan, columns, row, one, stop, lookups)
            load((batch, words))
            look_up(Batch(addresses, plan, columns, index(row + unroll), one, stop, ahead))
            add_rows((batch, words, sums, current, thread))
            row = index(row + unroll)
            if index(row - first) & (carry_steps - 1) == 0:
                for j in range(width):
                    before = read_shared(total_at(j)) if current[_CARRIED] else real(0)
                    total, sums[j] = carry(before, sums[j])
                    write_shared(total_at(j), total)
                current[_CARRIED] = 1

    @jit
    def write_record(current: Registers, thread: _Thread) -> None:
        """Record the segment at a share's end, its length, and its first and last shares."""
        (addresses, plan, _, share, _), words = thread, intrinsics.registers(4, np.int64)
        words[0], words[1] = current[_SEGMENT], current[_END] - current[_START]
        words[2] = words[3] = share
        if in_segment(current, plan):
            words[2] = share_of(current[_START], plan)
            words[3] = share_of(index(current[_END] - 1), plan)
        store_two(addresses[records] + share * RECORD_BYTES, words, 0)
        store_two(addresses[records] + share * RECORD_BYTES + RECORD_BYTES // 2, words, 2)

    @jit
    def add_later_pieces(sums: Registers, row: Index, end: Index, walk_rows: Index) -> None:
        walker, recent = cuda.threadIdx.y, intrinsics.registers(width, real)
        for j in range(width):
            recent[j] = real(0)
        while row < end:
            row, walker = index(row + walk_rows), int32(walker + 1)
            for j in range(width):
                sums[j], recent[j] = carry(sums[j], recent[j] + read_shared(piece_at(walker, j)))

    def gelu_segment_sum(addresses: Addresses, plan: Sums) -> None:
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
        offsets, lookups = table(addresses, plan), intrinsics.registers(lookups_length, index)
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
        start(addresses, plan, lookups, share_start)
        owns_last = False
        if first < stop and slot < plan.slots:
            enter(first, sums, current, offsets)
            walk(sums, current, stop, lookups, thread)
            owns_last = leave(sums, current, thread)
            if slot == 0 and stop == share_end < plan.rows and not plan.whole_segments:
                write_record(current, thread)
        cuda.syncthreads()
        if owns_last:
            add_later_pieces(sums, stop, min(current[_END], share_end), walk_rows)
            write_segment(sums, current, thread)

    return gelu_segment_sum


def _offset_checker(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    """check(addresses, plan) tells the host whether the offsets rise from 0 to the length of x."""
    if variant.has(Role.ORDER):  # A grouping was checked when it was made.
        return arithmetic.jit(lambda addresses, plan: None)
    search, statuses = Offsets(variant, Role.SUM_OFFSETS, arithmetic), variant.position(Role.STATUS)
    read, table, report = search.read, search.table, blocks.reporter(arithmetic)

    def check(addresses: Addresses, plan: Sums) -> None:
        offsets, stride, _, _ = table(addresses, plan)
        threads = cuda.blockDim.x * cuda.blockDim.y
        segment = cuda.blockIdx.x * threads + cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x
        bad = (read(offsets) != 0) | (read(offsets + plan.sums * stride) != plan.rows)
        while segment < plan.sums:
            bad |= read(offsets + segment * stride) > read(offsets + (segment + 1) * stride)
            segment += plan.checkers * threads
        report(addresses[statuses], bad)

    return arithmetic.jit(check)


def _empty_filler(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    """fill(addresses, plan) writes those of a block's cells that belong to empty segments."""
    index, locate, jit = intrinsics.integer(variant.index_bits), intrinsics.locate, arithmetic.jit
    search = Offsets(variant, Role.SUM_OFFSETS, arithmetic)
    read, table, word = search.read, search.table, blocks.register_type(variant.out_dtype)
    width = cell_width(variant.width, variant.out_dtype)
    store, cell_bytes = (
        intrinsics.storer(variant.out_dtype, width),
        width * ITEMSIZE[variant.out_dtype],
    )

    @jit
    def check_cell(
        k: Index, is_empty: Registers, addresses: Addresses, plan: Sums, first: Index, gap: Index
    ) -> None:
        cell = min(index(first + k * gap), index(plan.cell_count - 1))
        offsets, stride, _, _ = table(addresses, plan)
        at = offsets + locate(cell, plan.cells)[0] * stride
        is_empty[k] = read(at) == read(at + stride)

    check_cells = intrinsics.unrolled(FILL_CELLS, check_cell)

    def fill(addresses: Addresses, plan: Sums) -> None:
        threads = index(cuda.blockDim.x * cuda.blockDim.y)
        first = index(cuda.blockIdx.x - plan.first_filler) * FILL_CELLS * threads
        first = index(first + cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x)
        is_empty, words = intrinsics.registers(FILL_CELLS, index), intrinsics.registers(4, word)
        check_cells((is_empty, addresses, plan, first, threads))
        for k in range(4):
            words[k] = plan.empty_bits
        for k in range(FILL_CELLS):
            if is_empty[k] and index(first + k * threads) < plan.cell_count:
                store(addresses[OUT] + index(first + k * threads) * cell_bytes, words, 0)

    return jit(fill)


def _result_writer(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    """write_result(addresses, plan, row, slot, sums, length) finishes and stores a slot's sums."""
    width, real, jit = variant.width, arithmetic.real, arithmetic.jit
    write = blocks.writer(variant.out_dtype, width, arithmetic)
    reciprocal, at_least = arithmetic.reciprocal(), arithmetic.at_least()
    lowest = np.finfo(real).min  # This replaces the remainder of an infinite sum, which is NaN.
    slot_bytes = width * ITEMSIZE[variant.out_dtype]

    def divide(
        addresses: Addresses, plan: Any, row: Index, slot: Index, sums: Registers, length: Index
    ) -> None:
        # This is as exact as a division, which would be a call and cost the loop registers.
        if plan.mean:
            inverse = reciprocal(real(length))
            for j in range(width):
                rough = sums[j] * inverse
                sums[j] = rough + at_least(sums[j] - rough * real(length), lowest) * inverse

    finish = _divider(variant, arithmetic) if variant.has(Role.DIVISOR) else jit(divide)

    def write_result(
        addresses: Addresses, plan: Any, row: Index, slot: Index, sums: Registers, length: Index
    ) -> None:
        finish(addresses, plan, row, slot, sums, length)
        write(addresses[OUT] + row * plan.out_stride + slot * slot_bytes, sums, 0)

    return jit(write_result)


def _divider(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    """finish(...) divides a weighted mean's sums by the sums of their weights."""
    dtype, k, width = accumulator(arithmetic.dtype), variant.position(Role.DIVISOR), variant.width
    read, decode = blocks.integer_reader(dtype, arithmetic), arithmetic.decoder(dtype)
    index = intrinsics.integer(variant.index_bits)

    @arithmetic.jit
    def divide(j: Index, start: Address, plan: Any, first: Index, sums: Registers) -> None:
        weight_sum = decode(read(start + intrinsics.locate(index(first + j), plan.divisors)[0]))
        sums[j] = plan.empty if sums[j] == weight_sum == 0 else sums[j] / weight_sum

    divide_all = intrinsics.unrolled(width, divide)

    def finish(
        addresses: Addresses, plan: Any, row: Index, slot: Index, sums: Registers, length: Index
    ) -> None:
        divide_all((addresses[k], plan, (row * plan.slots + slot) * width, sums))

    return arithmetic.jit(finish)


# ---- The second pass of the sums ----


def build_seams(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    """The kernel that adds up the pieces of the segments that cross a seam.

    A block takes a few consecutive seams, and the segments that begin just before them. A segment
    that ends among those seams, or soon after, has few pieces, and one walker adds them up. At most
    one goes further. It may have thousands of pieces, so the whole block adds them up.
    """
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    width, unroll, jit, carry = variant.width, variant.unroll, arithmetic.jit, arithmetic.carry()
    read, slot_bytes = blocks.integer_reader("int64", arithmetic), width * ITEMSIZE[variant.x_dtype]
    operands = at_addresses(variant.accesses[: X + 1], width, variant.terms, arithmetic)
    load, batch_words = operands.load_rest, unroll * operands.words
    add_all = column_adder(operands, width, arithmetic)
    add_slices = blocks.slice_adder(width, arithmetic)
    write_result, records = _result_writer(variant, arithmetic), variant.position(Role.SEAMS)

    @jit
    def read_record(addresses: Addresses, seam: Index) -> Any:
        at = addresses[records] + seam * RECORD_BYTES
        return read(at), read(at + 8), index(read(at + 16)), index(read(at + 24))

    @jit
    def load_row(d: Index, words: Registers, address: Address, stride: Index, rows: Index) -> None:
        if d < rows:
            load(Load(words, 0, words, d), address + d * stride)

    @jit
    def add_if_loaded(turn: Index, words: Registers, sums: Registers, rows: Index) -> None:
        # The last row is added first, or ptxas would wait for each load before starting the next.
        if unroll - 1 - turn < rows:
            add_all((sums, Load(words, 0, words, unroll - 1 - turn)))

    load_rows, add_rows = (intrinsics.unrolled(unroll, each) for each in (load_row, add_if_loaded))

    @jit
    def add_pieces(
        totals: Registers, pieces: Address, stride: Index, seams: Any, rank: Index, spacing: Index
    ) -> None:
        """Add the piece after every `spacing`th seam. Rank 0 adds the one before the first too."""
        (first, end), recent = seams, intrinsics.registers(width, real)
        for j in range(width):
            recent[j] = real(0)
        words = intrinsics.registers(batch_words, np.int32)
        before = intrinsics.registers(batch_words, np.int32)
        load_rows((before, pieces + 2 * first * stride, 0, 1 if rank == 0 else 0))
        seam = index(first + rank)
        while seam < end:
            remaining = np.uint32(end - seam + spacing - 1) // np.uint32(spacing)
            load_rows((words, pieces + (2 * seam + 1) * stride, 2 * spacing * stride, remaining))
            add_rows((words, recent, remaining))
            for j in range(width):
                totals[j], recent[j] = carry(totals[j], recent[j])
            seam = index(seam + unroll * spacing)
        add_rows((before, totals, 1 if rank == 0 else 0))

    def gelu_segment_seams(addresses: Addresses, plan: Seams) -> None:
        first, slot = locate(index(cuda.blockIdx.x), plan.blocks)
        slot, walker = index(slot + cuda.threadIdx.x), index(cuda.threadIdx.y)
        last = index(min(first + plan.block_seams, plan.seams) - 1)
        pieces, totals = addresses[X] + slot * slot_bytes, intrinsics.registers(width, real)
        own_record = read_record(addresses, min(first + walker, last))
        last_record = read_record(addresses, last)

        for j in range(width):
            totals[j] = real(0)
        segment, length, begins, ends = own_record  # The last two are shares.
        begins_here = first + walker == begins <= last
        if slot < plan.slots and begins_here and begins < ends <= max(last, begins + unroll):
            add_pieces(totals, pieces, plan.partials_stride, (begins, ends), index(0), index(1))
            write_result(addresses, plan, segment, slot, totals, length)

        segment, length, begins, ends = last_record
        if first <= begins and max(last, begins + unroll) < ends:
            for j in range(width):
                totals[j] = real(0)
            walkers = index(cuda.blockDim.y)
            if slot < plan.slots:
                add_pieces(totals, pieces, plan.partials_stride, (begins, ends), walker, walkers)
            add_slices(totals, walkers)
            if slot < plan.slots and walker == 0:
                write_result(addresses, plan, segment, slot, totals, length)

    return gelu_segment_seams


# ---- A result for each row ----


def build_each_row(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    """The kernel that stores a term for each element, or sums over some columns of each row."""
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    width, unroll, jit = variant.width, variant.unroll, arithmetic.jit
    batches, registers = Batches(variant, arithmetic), intrinsics.registers
    start, look_up, load, use = batches.start, batches.look_up, batches.load, batches.use
    batch_words, lookups_length = batches.words, batches.lookups_length

    @jit
    def store_row(d: Index, batch: Batch, words: Registers) -> None:
        if index(batch.first + d * batch.spacing) < batch.stop:
            use(d, batch, words, registers(width, real))

    store_rows = intrinsics.unrolled(unroll, store_row)

    @jit
    def store(batch: Batch, slot: Index) -> None:
        words = registers(batch_words, np.int32)
        load((batch, words))
        store_rows((batch, words))

    compute = _row_summer(batches, variant, arithmetic) if variant.terms.summed else store

    def gelu_each_row(addresses: Addresses, plan: EachRow) -> None:
        share, slot = locate(index(cuda.blockIdx.x), plan.blocks)
        slot, turns = index(slot + cuda.threadIdx.x), index(1 << plan.turns_log2)
        lookups = registers(lookups_length, index)
        start(addresses, plan, lookups, index(share * cuda.blockDim.y * plan.walk))
        if slot >= plan.slots:
            return
        turn = index(cuda.threadIdx.y & (turns - 1))
        row = index((share * cuda.blockDim.y + cuda.threadIdx.y - turn) * plan.walk + turn)
        stop = min(index(row + plan.walk * turns), plan.rows)
        rank = index(slot & (1 << plan.slices_log2) - 1)
        slot = index((slot >> plan.slices_log2) * plan.summed_slots + rank)
        columns = locate(slot, plan.columns)
        while row < stop:
            batch = Batch(addresses, plan, columns, row, turns, stop, lookups)
            look_up(batch)
            compute(batch, slot)
            row = index(row + unroll * turns)

    return gelu_each_row


def _row_summer(batches: Batches, variant: Variant, arithmetic: CudaArithmetic) -> Function:
    """add_columns(batch, slot) writes one sum a row. Its slices take turns, and then shuffle."""
    real, index, jit = arithmetic.real, intrinsics.integer(variant.index_bits), arithmetic.jit
    width, unroll, batch_words = variant.width, variant.unroll, batches.words
    load, use, carry = batches.load, batches.use, arithmetic.carry()
    write = blocks.writer(variant.out_dtype, 1, arithmetic)
    out = batches.address(OUT, batches.row(None))

    @jit
    def add_row(
        d: Index, batch: Batch, words: Registers, totals: Registers, recent: Registers
    ) -> None:
        if index(batch.first + d * batch.spacing) < batch.stop:
            terms = intrinsics.registers(width, real)
            for j in range(width):
                terms[j] = real(-0.0)
            use(d, batch, words, terms)
            for j in range(1, width):
                terms[0] += terms[j]
            totals[d], recent[d] = carry(totals[d], recent[d] + terms[0])

    @jit
    def write_row(d: Index, batch: Batch, totals: Registers) -> None:
        if index(batch.first + d * batch.spacing) < batch.stop:
            write(out(batch, d), totals, d)

    add_rows, write_rows = (intrinsics.unrolled(unroll, each) for each in (add_row, write_row))

    def add_columns(batch: Batch, slot: Index) -> None:
        (addresses, plan, _, first, spacing, stop, lookups), lane = batch, cuda.laneid
        slices = index(1 << plan.slices_log2)
        totals, recent = intrinsics.registers(unroll, real), intrinsics.registers(unroll, real)
        for d in range(unroll):
            totals[d] = recent[d] = real(0)
        end = index(slot - (lane & slices - 1) + plan.summed_slots)
        while slot < end:
            words = intrinsics.registers(batch_words, np.int32)
            columns = intrinsics.locate(slot, plan.columns)
            at_slot = Batch(addresses, plan, columns, first, spacing, stop, lookups)
            load((at_slot, words))
            add_rows((at_slot, words, totals, recent))
            slot = index(slot + slices)
        members, half = np.uint32((1 << slices) - 1 << (lane & -slices)), slices >> 1
        while half > 0:
            for d in range(unroll):
                totals[d] += cuda.shfl_xor_sync(members, totals[d], half)
            half >>= 1
        if lane & slices - 1 == 0:
            write_rows((batch, totals))

    return jit(add_columns)
