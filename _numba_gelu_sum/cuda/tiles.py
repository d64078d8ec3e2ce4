"""The kernel for a dense array of short reductions that 16-byte loads do not divide.

A block copies one stretch of x to shared memory in whole packets, and its threads read their
terms from there one at a time.
"""

from typing import Any

from numba import cuda

from .. import gelu
from ..arithmetic import Function
from ..layout import ITEMSIZE, PACKET
from . import intrinsics, parts
from .plan import Variant


def build(variant: Variant, capability: tuple[int, int]) -> Function:
    source, width, size = variant.source, variant.width, ITEMSIZE[variant.source]
    arithmetic = intrinsics.CudaArithmetic(source, capability)
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    int32, word = intrinsics.integer(32), parts.register_type(source)
    shared_memory, (get, put) = intrinsics.shared_memory(), intrinsics.shared_access(source)
    term, decode = gelu.term(variant.form, arithmetic), arithmetic.decoder(source)
    load_one, (copy, wait) = intrinsics.loader(source, 1), intrinsics.packet_copier(capability)
    write = parts.writer(variant.other, 1, arithmetic)
    add_slices, scale = parts.slice_adder(1, arithmetic), parts.scaler(1, arithmetic)

    @arithmetic.jit
    def stage(tile: Any, base: Any, first: Any, end: Any) -> None:
        """Copy bytes first to end, counted from the aligned address `base`, to the tile."""
        thread = int32(cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x)
        hop = int32(cuda.blockDim.x * cuda.blockDim.y * PACKET)
        body, tail = int32((first + PACKET - 1) & -PACKET), int32(end & -PACKET)
        at = int32(body + thread * PACKET)
        while at < tail:
            copy(tile + at, base + at)
            at = int32(at + hop)
        if thread < 2 * width:  # the elements before and after the whole packets
            at = int32(thread * size + (0 if thread < width else max(body, tail) - PACKET))
            if first <= at < (min(body, end) if thread < width else end):
                words = cuda.local.array(1, word)
                load_one(base + at, words, 0)
                put(tile + at, words[0])
        wait()
        cuda.syncthreads()

    @arithmetic.jit
    def add_terms(at: Any, hop: Any, end: Any) -> Any:
        # The planner keeps this short enough to need no compensation.
        total, last_whole = real(0), int32(end - 3 * hop)
        while at < last_whole:
            subtotal = term(decode(get(at)))
            for k in range(1, 4):
                subtotal += term(decode(get(at + k * hop)))
            total += subtotal
            at = int32(at + 4 * hop)
        while at < end:
            total += term(decode(get(at)))
            at = int32(at + hop)
        return total

    def gelu_sum_tiles(
        x: Any,
        out: Any,
        x_bytes: Any,
        kept: Any,
        outputs: Any,
        tile_outputs: Any,
        output_bytes: Any,
        stride: Any,
        slices_log2: Any,
        sums_at: Any,
        repeats: Any,
        divisor: Any,
    ) -> None:
        tile, sums = shared_memory(), cuda.local.array(1, real)
        first_output = index(cuda.blockIdx.x * tile_outputs)
        start = x + first_output * output_bytes
        base, first = start & -PACKET, int32(start & (PACKET - 1))
        staged = min(int32(tile_outputs * output_bytes), x + x_bytes - start)
        stage(tile, base, first, int32(first + staged))

        slices = int32(1 << slices_log2)
        rank = int32(cuda.threadIdx.y & (slices - 1))
        block_outputs = int32(cuda.blockDim.x * int32(cuda.blockDim.y >> slices_log2))
        mine = int32(int32(cuda.threadIdx.y >> slices_log2) * cuda.blockDim.x + cuda.threadIdx.x)
        done = int32(0)
        while done < tile_outputs:  # the same rounds for all: add_slices has barriers
            output = index(first_output + done + mine)
            offset, out_offset = locate(output, kept)
            sums[0] = real(0)
            if output < outputs:
                at = int32(tile + x + offset - base)
                end = int32(at + output_bytes * cuda.blockDim.x)
                sums[0] = add_terms(int32(at + rank * stride), int32(slices * stride), end)
            add_slices(sums, slices, tile + sums_at)
            if rank == 0 and output < outputs:
                scale(sums, repeats, divisor)
                write(out + out_offset, sums, 0)
            done = int32(done + block_outputs)

    return gelu_sum_tiles
