"""Device functions that the families share: stores, integer access and sums across a block.

Each function here builds a device function, and its docstring shows how a kernel calls that.
"""

import functools
from typing import Any

import numpy as np
from numba import cuda

from ...core.layout import ITEMSIZE, VECTOR_BYTES, accumulator
from ...core.program import INVALID, VALID
from ...numerics import Address, Function, Index, Registers, Word
from ..launches import Variant
from . import intrinsics
from .intrinsics import CudaArithmetic


def carry_steps(variant: Variant) -> int:
    """The steps between carries: as many plain additions as the dtype's error bound allows."""
    return 32 if ITEMSIZE[variant.terms.dtype] == 2 else max(variant.unroll, 8)


def register_type(dtype: str) -> Any:
    return np.int64 if dtype == "float64" else np.int32


@functools.cache
def writer(dtype: str, width: int, arithmetic: CudaArithmetic, streamed: bool = False) -> Function:
    """write(address, values, at): round values[at : at + width] and store them side by side."""
    size, word = ITEMSIZE[dtype], register_type(dtype)
    registers = max(1, width // 2) if size == 2 else width  # Two half elements share a register.
    stores = max(1, width * size // VECTOR_BYTES)
    store = intrinsics.storer(dtype, width // stores, streamed)
    if registers == width:
        encode = arithmetic.encoder(dtype)
        pack = arithmetic.jit(lambda values, at, k: encode(values[at + k]))
    else:
        pair = arithmetic.pair_encoder(dtype)
        pack = arithmetic.jit(
            lambda values, at, k: pair(values[at + 2 * k], values[at + 2 * k + 1])
        )

    def write(address: Address, values: Registers, at: Index) -> None:
        words = intrinsics.registers(registers, word)
        for k in range(registers):
            words[k] = pack(values, at, k)
        for k in range(stores):
            store(address + k * VECTOR_BYTES, words, k * (registers // stores))

    return arithmetic.jit(write)


@functools.cache
def integer_reader(dtype: str, arithmetic: CudaArithmetic) -> Function:
    """read(address) -> the bits of the 32-bit or 64-bit element there."""
    load, long = intrinsics.loader(dtype, 1, cached=True), ITEMSIZE[dtype] == 8

    def read(address: Address) -> Word:
        words = intrinsics.registers(2, np.int32)
        load(address, words, 0)
        return np.int64(np.uint32(words[0])) | words[1] << 32 if long else words[0]

    return arithmetic.jit(read)


@functools.cache
def integer_writer(dtype: str, arithmetic: CudaArithmetic) -> Function:
    """write(address, value) stores an integer of up to 32 bits."""
    store = intrinsics.storer(dtype, 1)

    def write(address: Address, value: Word) -> None:
        words = intrinsics.registers(1, np.int32)
        words[0] = value
        store(address, words, 0)

    return arithmetic.jit(write)


@functools.cache
def reporter(arithmetic: CudaArithmetic) -> Function:
    """report(statuses, bad), called by a whole block, tells the host if any thread met a fault."""
    write = integer_writer("int8", arithmetic)

    def report(statuses: Address, bad: bool) -> None:
        faults = cuda.syncthreads_count(np.int32(bad))
        if cuda.threadIdx.x == cuda.threadIdx.y == 0:
            write(statuses + cuda.blockIdx.x, INVALID if faults else VALID)
            cuda.threadfence_system()  # The host must see the status before the kernel ends.

    return arithmetic.jit(report)


@functools.cache
def shared_sums(arithmetic: CudaArithmetic) -> tuple[Function, Function]:
    """read(address) -> real and write(address, real), in shared memory."""
    dtype = accumulator(arithmetic.dtype)
    read, write = intrinsics.shared_access(dtype)
    encode, decode = arithmetic.encoder(dtype), arithmetic.decoder(dtype)
    return (
        arithmetic.jit(lambda address: decode(read(address))),
        arithmetic.jit(lambda address, value: write(address, encode(value))),
    )


@functools.cache
def slice_adder(length: int, arithmetic: CudaArithmetic) -> Function:
    """add_slices(sums, slices): the whole block adds up sums[:length] in a fixed tree.

    Groups of `slices` (a power of two) consecutive values of threadIdx.y have the same outputs, and
    the first of each group gets the totals. Shared memory must have room for every thread's sums.
    """
    size, int32 = ITEMSIZE[accumulator(arithmetic.dtype)], intrinsics.integer(32)
    shared_memory, (read, write) = intrinsics.shared_memory(), shared_sums(arithmetic)

    def add_slices(sums: Registers, slices: Index) -> None:
        row_bytes = int32(cuda.blockDim.x * size)
        plane_bytes = int32(cuda.blockDim.y * row_bytes)
        address = int32(shared_memory() + cuda.threadIdx.y * row_bytes + cuda.threadIdx.x * size)
        rank, half = int32(cuda.threadIdx.y & (slices - 1)), int32(slices >> 1)
        while half > 0:
            if half <= rank < int32(2 * half):
                for k in range(length):
                    write(address + k * plane_bytes, sums[k])
            cuda.syncthreads()
            if rank < half:
                for k in range(length):
                    sums[k] += read(address + half * row_bytes + k * plane_bytes)
            half = int32(half >> 1)

    return arithmetic.jit(add_slices)


@functools.cache
def divider(bits: int, arithmetic: CudaArithmetic) -> Function:
    """divide(index, axis) -> the quotient and the remainder by the size of an axis."""
    index, locate = intrinsics.integer(bits), intrinsics.locate

    def divide(flat: Index, axis: Any) -> Any:
        # `locate` does the division. With these strides, its two offsets are the two results.
        (size, magic, shift), zero, one = axis[:3], index(0), index(1)
        axes = (size, magic, shift, zero, one), (size, magic, shift, one, zero)
        quotient, remainder = locate(flat, axes)
        return index(quotient), index(remainder)

    return arithmetic.jit(divide)


def finisher(length: int, sums_weights: bool, arithmetic: CudaArithmetic) -> Function:
    """scale(sums, plan) applies the divisor and the repeats to `length` sums.

    With `sums_weights`, each is divided instead by its weights' sum, `length` further on.
    Both are true divisions, which keep the mean of equal terms exact.
    """
    zero, one = arithmetic.real(0), arithmetic.real(1)

    def scale(sums: Registers, plan: Any) -> None:
        if plan.repeats != one or plan.divisor != one:
            for k in range(length):
                sums[k] = sums[k] / plan.divisor * plan.repeats

    def divide(k: Index, sums: Registers, plan: Any) -> None:
        weight_sum = sums[length + k]
        sums[k] = plan.empty if sums[k] == weight_sum == zero else sums[k] / weight_sum

    if not sums_weights:
        return arithmetic.jit(scale)
    divide_all = intrinsics.unrolled(length, arithmetic.jit(divide))
    return arithmetic.jit(lambda sums, plan: divide_all((sums, plan)))
