"""A result for each row: a term for each element, or sums over some of its columns.

Neighbouring threads, its *slices*, take turns at the loads of one such sum.
"""

from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import OUT
from ...numerics.lowering import Function
from ..common import blocks, intrinsics
from ..common.intrinsics import CudaArithmetic
from ..launches import Variant
from .batches import Batch, Batches


def build(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    width, depth, jit = variant.width, variant.depth, arithmetic.jit
    batches, registers = Batches(variant, arithmetic), intrinsics.registers
    start, look_up, load, use = batches.start, batches.look_up, batches.load, batches.use
    batch_words, found_length = batches.words, batches.found_length

    @jit
    def store_row(d: Any, batch: Any, words: Any) -> None:
        if index(batch.first + d * batch.hop) < batch.stop:
            use(d, batch, words, registers(width, real))

    store_rows = intrinsics.unrolled(depth, store_row)

    @jit
    def store(batch: Any, slot: Any) -> None:
        words = registers(batch_words, np.int32)
        load((batch, words))
        store_rows((batch, words))

    compute = _column_adder(batches, variant, arithmetic) if variant.terms.summed else store

    def gelu_each_row(addresses: Any, plan: Any) -> None:
        share, slot = locate(index(cuda.blockIdx.x), plan.blocks)
        slot, turns = index(slot + cuda.threadIdx.x), index(1 << plan.turns_log2)
        found = registers(found_length, index)
        start(addresses, plan, found, index(share * cuda.blockDim.y * plan.walk))
        if slot >= plan.slots:
            return
        turn = index(cuda.threadIdx.y & (turns - 1))
        row = index((share * cuda.blockDim.y + cuda.threadIdx.y - turn) * plan.walk + turn)
        stop = min(index(row + plan.walk * turns), plan.rows)
        rank = index(slot & (1 << plan.slices_log2) - 1)
        slot = index((slot >> plan.slices_log2) * plan.fold + rank)
        columns = locate(slot, plan.columns)
        while row < stop:
            batch = Batch(addresses, plan, columns, row, turns, stop, found)
            look_up(batch)
            compute(batch, slot)
            row = index(row + depth * turns)

    return gelu_each_row


def _column_adder(batches: Batches, variant: Variant, arithmetic: CudaArithmetic) -> Function:
    real, index, jit = arithmetic.real, intrinsics.integer(variant.index_bits), arithmetic.jit
    width, depth, batch_words = variant.width, variant.depth, batches.words
    load, use, carry = batches.load, batches.use, arithmetic.carry()
    write = blocks.writer(variant.target, 1, arithmetic)
    out = batches.address(OUT, batches.row(None))

    @jit
    def add_row(d: Any, batch: Any, words: Any, totals: Any, recent: Any) -> None:
        if index(batch.first + d * batch.hop) < batch.stop:
            terms = intrinsics.registers(width, real)
            for j in range(width):
                terms[j] = real(-0.0)
            use(d, batch, words, terms)
            for j in range(1, width):
                terms[0] += terms[j]
            totals[d], recent[d] = carry(totals[d], recent[d] + terms[0])

    @jit
    def write_row(d: Any, batch: Any, totals: Any) -> None:
        if index(batch.first + d * batch.hop) < batch.stop:
            write(out(batch, d), totals, d)

    add_rows, write_rows = (intrinsics.unrolled(depth, each) for each in (add_row, write_row))

    def add_columns(batch: Any, slot: Any) -> None:
        (addresses, plan, _, first, hop, stop, found), lane = batch, cuda.laneid
        slices = index(1 << plan.slices_log2)
        totals, recent = intrinsics.registers(depth, real), intrinsics.registers(depth, real)
        for d in range(depth):
            totals[d] = recent[d] = real(0)
        end = index(slot - (lane & slices - 1) + plan.fold)
        while slot < end:
            words = intrinsics.registers(batch_words, np.int32)
            columns = intrinsics.locate(slot, plan.columns)
            step = Batch(addresses, plan, columns, first, hop, stop, found)
            load((step, words))
            add_rows((step, words, totals, recent))
            slot = index(slot + slices)
        members, half = np.uint32((1 << slices) - 1 << (lane & -slices)), slices >> 1
        while half > 0:
            for d in range(depth):
                totals[d] += cuda.shfl_xor_sync(members, totals[d], half)
            half >>= 1
        if lane & slices - 1 == 0:
            write_rows((batch, totals))

    return jit(add_columns)
