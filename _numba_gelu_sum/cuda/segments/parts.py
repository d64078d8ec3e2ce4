"""Device functions that the segment kernels share."""

import functools
from typing import Any

import numpy as np
from numba import cuda

from ...core.operands import ITEMSIZE, Role
from ...numerics import offsets
from ...numerics.lowering import Function
from ..common import blocks, intrinsics
from ..common.intrinsics import CudaArithmetic
from ..common.operands import Operands
from ..common.reader import Load
from ..launches import Access, Variant


@functools.cache
def integer_reader(dtype: str, arithmetic: CudaArithmetic) -> Function:
    """address -> the int32 or int64 there."""
    load, long = intrinsics.loader(dtype, 1, cached=True), dtype == "int64"

    def read(address: Any) -> Any:
        words = intrinsics.registers(2, np.int32)
        load(address, words, 0)
        return np.int64(np.uint32(words[0])) | words[1] << 32 if long else words[0]

    return arithmetic.jit(read)


def offset_reader(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    return integer_reader(variant.accesses[variant.position(Role.OFFSETS)].dtype, arithmetic)


def finder(variant: Variant, arithmetic: CudaArithmetic) -> tuple[Function, Function]:
    """`offsets.finder`'s find, and skip(offsets, row) -> an `earlier` segment and its end for it.

    The whole block must call `skip` with one row. Each thread tries another offset, so that it
    needs three turns where halving would need twenty, each of which waits for memory.
    """
    read, jit = offset_reader(variant, arithmetic), arithmetic.jit
    index = intrinsics.integer(variant.index_bits)
    bound = offsets.bounder(jit(lambda address, offsets: read(address)), index, jit)

    def skip(table: Any, row: Any) -> Any:
        threads = index(cuda.blockDim.x * cuda.blockDim.y)
        mine = index(cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x + 1)
        low, entries, hop = index(-1), table[2], index(1)
        while hop * threads < entries:
            hop = index(hop * threads)
        while hop > 0:
            tried = index(min(low + mine * hop, entries))
            low = index(low + cuda.syncthreads_count(np.int32(bound(table, tried) <= row)) * hop)
            low, hop = min(low, index(entries - 1)), index(np.uint64(hop) // np.uint64(threads))
        start = bound(table, low) if low >= 0 else index(0)
        if start > row:  # the offsets are in no order
            low, start = index(-1), index(0)
        return index(low - 1), start

    return offsets.finder(bound, index, jit), jit(skip)


def row_loader(operands: Operands, depth: int, arithmetic: CudaArithmetic) -> Function:
    """load_rows((words, address, step, rows)) starts up to `depth` loads, `step` bytes apart."""
    load = operands.load_rest

    @arithmetic.jit
    def load_row(d: Any, words: Any, address: Any, step: Any, rows: Any) -> None:
        if d < rows:
            load(Load(words, 0, words, d), (address + d * step, 0))

    return intrinsics.unrolled(depth, load_row)


def row_adder(operands: Operands, width: int, arithmetic: CudaArithmetic) -> Function:
    """add_row((sums, words, d)) adds the terms of the `d`th of those loads."""
    add = operands.add

    @arithmetic.jit
    def add_column(j: Any, sums: Any, words: Any, d: Any) -> None:
        sums[j] = add(sums[j], Load(words, 0, words, d), j)

    return intrinsics.unrolled(width, add_column)


def operands_of(variant: Variant, arithmetic: CudaArithmetic) -> Operands:
    """`where` is a slot's address and its elements' stride."""

    def addressing(k: int, access: Access) -> Function:
        gathered, itemsize = access.way == "gather", ITEMSIZE[access.dtype]
        return arithmetic.jit(lambda where, j: where[0] + j * (where[1] if gathered else itemsize))

    return Operands(variant.accesses, variant.width, addressing, variant.terms, arithmetic)


def result_writer(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    """write_result(row's address, slot, sums, length, mean) for a segment of `length` rows."""
    width, real = variant.width, arithmetic.real
    write = blocks.writer(variant.target, width, arithmetic)
    reciprocal, at_least = arithmetic.reciprocal(), arithmetic.at_least()
    lowest = np.finfo(real).min  # in load of the NaN that the remainder of inf would be
    slot_bytes = width * ITEMSIZE[variant.target]

    def write_result(row: Any, slot: Any, sums: Any, length: Any, mean: Any) -> None:
        if mean:  # as exact as a division, which would be a call and cost the loop registers
            inverse = reciprocal(real(length))
            for j in range(width):
                rough = sums[j] * inverse
                sums[j] = rough + at_least(sums[j] - rough * real(length), lowest) * inverse
        write(row + slot * slot_bytes, sums, 0)

    return arithmetic.jit(write_result)
