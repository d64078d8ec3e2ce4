"""Device functions that the segment kernels share."""

import functools
from typing import Any

import numpy as np
from numba import cuda

from ....core.operands import ITEMSIZE
from ....numerics import offsets
from ....numerics.arithmetic import Function
from ...plan import Read, Variant
from .. import blocks, intrinsics
from ..intrinsics import CudaArithmetic
from ..operands import Operands


@functools.cache
def integer_reader(dtype: str, arithmetic: CudaArithmetic) -> Function:
    """address -> the int32 or int64 there."""
    load, long = intrinsics.loader(dtype, 1), dtype == "int64"

    def read(address: Any) -> Any:
        words = cuda.local.array(2, np.int32)
        load(address, words, 0)
        return np.int64(np.uint32(words[0])) | words[1] << 32 if long else words[0]

    return arithmetic.jit(read)


def finder(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    read, jit = integer_reader(variant.reads[0].dtype, arithmetic), arithmetic.jit
    index = intrinsics.integer(variant.index_bits)
    return offsets.finder(jit(lambda address, offsets: read(address)), index, jit)


def row_adder(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    """add_rows(sums, address, step, rows) adds a slot of up to `depth` rows, `step` bytes apart."""
    width, jit, unrolled = variant.width, arithmetic.jit, intrinsics.unrolled
    reads, at = [Read("x", variant.source, "wide")], jit(lambda address, j: address)
    operands = Operands(reads, width, lambda k, read: at, variant.term, arithmetic)
    load, add, batch_words = operands.load_rest, operands.add, variant.depth * operands.words

    @jit
    def load_row(d: Any, words: Any, address: Any, step: Any, rows: Any) -> None:
        if d < rows:
            load((words, 0, words, d), address + d * step)

    @jit
    def add_column(j: Any, sums: Any, place: Any) -> None:
        sums[j] = add(sums[j], place, j)

    add_columns = unrolled(width, add_column)

    @jit
    def add_row(d: Any, words: Any, sums: Any, rows: Any) -> None:
        if d < rows:
            add_columns((sums, (words, 0, words, d)))

    load_all, add_all = unrolled(variant.depth, load_row), unrolled(variant.depth, add_row)

    def add_rows(sums: Any, address: Any, step: Any, rows: Any) -> None:
        words = cuda.local.array(batch_words, np.int32)
        load_all((words, address, step, rows))
        add_all((words, sums, rows))

    return jit(add_rows)


def result_writer(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    """write_result(row's address, slot, sums, length, mean) for a segment of `length` rows."""
    width, real = variant.width, arithmetic.real
    write = blocks.writer(variant.target, width, arithmetic)
    slot_bytes = width * ITEMSIZE[variant.target]

    def write_result(row: Any, slot: Any, sums: Any, length: Any, mean: Any) -> None:
        if mean:  # a true division keeps the mean of equal terms exact
            for j in range(width):
                sums[j] /= real(length)
        write(row + slot * slot_bytes, sums, 0)

    return arithmetic.jit(write_result)
