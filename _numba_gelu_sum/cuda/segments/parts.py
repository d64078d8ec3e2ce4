"""Device functions that the segment kernels share."""

from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import OUT
from ...core.operands import ITEMSIZE, Role, accumulator
from ...numerics import offsets
from ...numerics.lowering import Function
from ..common import blocks, intrinsics
from ..common.intrinsics import FIRST_STRIDE, CudaArithmetic
from ..common.operands import Operands
from ..launches import Variant


class Offsets:
    """`numerics.offsets` for an operand, whose first argument is table(addresses, plan).

    skip(table, row) -> an `earlier` segment and its end, for `find`. The whole block must call it
    with one row. Each thread tries another offset, so that it needs three turns where halving would
    need twenty, each of which waits for memory.
    """

    def __init__(self, variant: Variant, role: Role, arithmetic: CudaArithmetic) -> None:
        jit, index = arithmetic.jit, intrinsics.integer(variant.index_bits)
        if variant.has(role):
            k, groups = variant.position(role), role == Role.GROUPS
            read = blocks.integer_reader(variant.accesses[k].dtype, arithmetic)

            def table(addresses: Any, plan: Any) -> Any:
                entries = index((plan.sums if groups else plan.segments) + 1)
                return addresses[k], plan.steps[0][FIRST_STRIDE + k], entries, plan.rows
        else:  # one sum of all rows. Its two offsets are their own addresses
            read = jit(lambda address: address)

            def table(addresses: Any, plan: Any) -> Any:
                return 0, plan.rows, index(2), plan.rows

        bound = offsets.bounder(jit(lambda address, table: read(address)), index, jit)

        def skip(table: Any, row: Any) -> Any:
            threads = index(cuda.blockDim.x * cuda.blockDim.y)
            mine = index(cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x + 1)
            low, entries, hop = index(-1), table[2], index(1)
            while hop * threads < entries:
                hop = index(hop * threads)
            while hop > 0:
                tried = index(min(low + mine * hop, entries))
                passed = cuda.syncthreads_count(np.int32(bound(table, tried) <= row))
                low = min(index(low + passed * hop), index(entries - 1))
                hop = index(np.uint64(hop) // np.uint64(threads))
            start = bound(table, low) if low >= 0 else index(0)
            if start > row:  # the offsets are in no order
                low, start = index(-1), index(0)
            return index(low - 1), start

        self.read, self.table, self.bound, self.skip = read, jit(table), bound, jit(skip)
        self.find = offsets.finder(bound, index, jit)


def adder(operands: Operands, width: int, arithmetic: CudaArithmetic) -> Function:
    """add_all((sums, load)) adds each of a load's terms to its column's sum."""
    add = operands.add

    @arithmetic.jit
    def add_column(j: Any, sums: Any, load: Any) -> None:
        sums[j] = add(sums[j], load, j)

    return intrinsics.unrolled(width, add_column)


def result_writer(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    """write_result(addresses, plan, row, slot, sums, length) for the sums of `length` rows."""
    width, real, jit = variant.width, arithmetic.real, arithmetic.jit
    write = blocks.writer(variant.target, width, arithmetic)
    reciprocal, at_least = arithmetic.reciprocal(), arithmetic.at_least()
    lowest = np.finfo(real).min  # in place of the NaN that the remainder of inf would be
    slot_bytes = width * ITEMSIZE[variant.target]

    def divide(addresses: Any, plan: Any, row: Any, slot: Any, sums: Any, length: Any) -> None:
        if plan.mean:  # as exact as a division, which would be a call and cost the loop registers
            inverse = reciprocal(real(length))
            for j in range(width):
                rough = sums[j] * inverse
                sums[j] = rough + at_least(sums[j] - rough * real(length), lowest) * inverse

    finish = _divider(variant, arithmetic) if variant.has(Role.DIVISOR) else jit(divide)

    def write_result(
        addresses: Any, plan: Any, row: Any, slot: Any, sums: Any, length: Any
    ) -> None:
        finish(addresses, plan, row, slot, sums, length)
        write(addresses[OUT] + row * plan.out_step + slot * slot_bytes, sums, 0)

    return jit(write_result)


def _divider(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    """By the totals of the weights, which `plan.totals` finds from a position in the result."""
    dtype, k, width = accumulator(arithmetic.dtype), variant.position(Role.DIVISOR), variant.width
    read, decode = blocks.integer_reader(dtype, arithmetic), arithmetic.decoder(dtype)
    index = intrinsics.integer(variant.index_bits)

    @arithmetic.jit
    def divide(j: Any, start: Any, plan: Any, first: Any, sums: Any) -> None:
        total = decode(read(start + intrinsics.locate(index(first + j), plan.totals)[0]))
        sums[j] = plan.no_weight if sums[j] == total == 0 else sums[j] / total

    divide_all = intrinsics.unrolled(width, divide)

    def finish(addresses: Any, plan: Any, row: Any, slot: Any, sums: Any, length: Any) -> None:
        divide_all((addresses[k], plan, (row * plan.slots + slot) * width, sums))

    return arithmetic.jit(finish)
