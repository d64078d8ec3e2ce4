"""The kernel for a dense array of short reductions that whole loads do not divide evenly.

A block copies one stretch of x to shared memory in 16-byte packets. Each thread then adds up whole
outputs from there, `width` terms at a time.
"""

from typing import Any

from numba import cuda

from ...core.jobs import OUT, X
from ...core.operands import ITEMSIZE, PACKET
from ...numerics import terms
from ...numerics.arithmetic import Function
from ..plan import Variant
from . import blocks, intrinsics


def build(variant: Variant, capability: tuple[int, int]) -> Function:
    source, width, size = variant.source, variant.width, ITEMSIZE[variant.source]
    arithmetic = intrinsics.CudaArithmetic(variant.term.dtype, capability)
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    int32, word = intrinsics.integer(32), blocks.register_type(source)
    depth, edge, registers = variant.depth, PACKET // size, blocks.register_count(source, width)
    shared_memory, (_, put) = intrinsics.shared_memory(), intrinsics.shared_access(source)
    term, unpack = (
        terms.function(variant.term, arithmetic),
        blocks.unpacker(source, width, arithmetic),
    )
    add_terms = blocks.term_adder(term, unpack, width, arithmetic)
    load_one, (copy, wait) = intrinsics.loader(source, 1), intrinsics.packet_copier(capability)
    load_staged = intrinsics.loader(source, width, shared=True)
    write, scale = blocks.writer(variant.target, 1, arithmetic), blocks.scaler(1, arithmetic)

    @arithmetic.jit
    def stage(tile: Any, base: Any, first: Any, end: Any) -> None:
        """Copy bytes first to end, counted from the aligned address `base`, to the tile."""
        thread, hop = cuda.threadIdx.x, int32(cuda.blockDim.x * PACKET)
        body, tail = int32((first + PACKET - 1) & -PACKET), int32(end & -PACKET)
        at = int32(body + thread * PACKET)
        while at < tail:
            copy(tile + at, base + at)
            at = int32(at + hop)
        if thread < 2 * edge:  # the elements before and after the whole packets
            at = int32(thread * size + (0 if thread < edge else max(body, tail) - PACKET))
            if first <= at < (min(body, end) if thread < edge else end):
                words = cuda.local.array(1, word)
                load_one(base + at, words, 0)
                put(tile + at, words[0])
        wait()
        cuda.syncthreads()

    @arithmetic.jit
    def add_load(at: Any) -> Any:
        words = cuda.local.array(registers, word)
        load_staged(at, words, 0)
        return add_terms(words, 0, 0)

    @arithmetic.jit
    def add_output(at: Any, hop: Any, end: Any) -> Any:
        # The planner keeps this short enough to need no compensation.
        total, last_whole = real(0), int32(end - (depth - 1) * hop)
        while at < last_whole:
            subtotal = add_load(at)
            for k in range(1, depth):
                subtotal += add_load(int32(at + k * hop))
            total += subtotal
            at = int32(at + depth * hop)
        while depth > 1 and at < end:
            total += add_load(at)
            at = int32(at + hop)
        return total

    def gelu_sum_tiles(addresses: Any, plan: Any) -> None:
        x, tile, sums = addresses[X], shared_memory(), cuda.local.array(1, real)
        output = index(cuda.blockIdx.x * plan.tile_outputs)
        end = min(index(output + plan.tile_outputs), plan.outputs)
        start = x + output * plan.output_bytes
        base, first = start & -PACKET, int32(start & (PACKET - 1))
        stage(tile, base, first, int32(first + (end - output) * plan.output_bytes))

        output = index(output + cuda.threadIdx.x)
        while output < end:
            offsets = locate(output, plan.kept)
            at = int32(tile + x + offsets[X] - base)
            sums[0] = add_output(at, plan.hop, int32(at + plan.span))
            scale(sums, plan.repeats, plan.divisor)
            write(addresses[OUT] + offsets[OUT], sums, 0)
            output = index(output + cuda.blockDim.x)

    return gelu_sum_tiles
