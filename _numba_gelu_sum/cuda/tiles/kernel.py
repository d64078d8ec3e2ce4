"""The kernel that adds up a tile's outputs, `width` terms at a time."""

from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import OUT, X
from ...core.operands import ITEMSIZE, PACKET
from ...numerics.lowering import Function
from ..common import blocks, intrinsics
from ..common.intrinsics import FIRST_STRIDE, CudaArithmetic
from ..common.operands import Operands
from ..common.reader import Load
from ..launches import Access, Variant


def build(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    source, width, size = variant.source, variant.width, ITEMSIZE[variant.source]
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    int32, depth, edge = intrinsics.integer(32), variant.depth, PACKET // size
    shared_memory, (copy, wait) = intrinsics.shared_memory(), intrinsics.packet_copier(arithmetic)
    edge_dtype = "int16" if size == 2 else "int32"  # a float64 is copied as two words
    load_one, (_, put) = intrinsics.loader(source, 1), intrinsics.shared_access(edge_dtype)

    def addressing(k: int, access: Access) -> Function:
        def in_global_memory(where: Any, j: Any) -> Any:
            _, starts, term, plan = where
            return starts[k] + int32(term + j) * plan.reduced[0][FIRST_STRIDE + k]

        return arithmetic.jit((lambda where, j: where[0]) if k == X else in_global_memory)

    operands = Operands(variant.accesses, width, addressing, variant.terms, arithmetic)
    load_held, load_weight, load_rest = operands.load_held, operands.load_weight, operands.load_rest
    wanted, subtotal, arrays = (
        operands.wanted,
        operands.subtotal(operands.add),
        len(variant.accesses),
    )
    held_room, load_words = max(operands.held_words, 1), operands.words
    write = blocks.writer(variant.target, 1, arithmetic)
    scale = blocks.scaler(1, variant.terms.counts, arithmetic)
    count = operands.counter(width) if variant.terms.counts else arithmetic.jit(lambda _: real(0))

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
                words = intrinsics.registers(2, np.int32)
                load_one(base + at, words, 0)
                put(tile + at, words[0])
                if size == 8:
                    put(tile + at + 4, words[1])
        wait()
        cuda.syncthreads()

    @arithmetic.jit
    def add_load(at: Any, term: Any, thread: Any) -> Any:
        """The sum and weight of `width` terms from the `term`th, whose x is `at` this address."""
        held, starts, plan = thread
        load = Load(held, 0, intrinsics.registers(load_words, np.int32), 0)
        where = at, starts, term, plan
        load_weight(load, where)
        if not wanted(load):
            return real(0), real(0)
        load_rest(load, where)
        return subtotal(load), count(load)

    @arithmetic.jit
    def add_output(at: Any, hop: Any, end: Any, thread: Any) -> Any:
        # The planner keeps this short enough to need no compensation.
        total, weights, term, last_whole = (
            real(0),
            real(0),
            int32(0),
            int32(end - (depth - 1) * hop),
        )
        while at < last_whole:
            batch, batch_weights = add_load(at, term, thread)
            for k in range(1, depth):
                more = add_load(int32(at + k * hop), int32(term + k * width), thread)
                batch, batch_weights = batch + more[0], batch_weights + more[1]
            total, weights = total + batch, weights + batch_weights
            at, term = int32(at + depth * hop), int32(term + depth * width)
        while depth > 1 and at < end:
            more = add_load(at, term, thread)
            total, weights = total + more[0], weights + more[1]
            at, term = int32(at + hop), int32(term + width)
        return total, weights

    def gelu_sum_tiles(addresses: Any, plan: Any) -> None:
        x, tile, sums = addresses[X], shared_memory(), intrinsics.registers(2, real)
        held, starts = (
            intrinsics.registers(held_room, np.int32),
            intrinsics.registers(arrays, np.int64),
        )
        output = index(cuda.blockIdx.x * plan.tile_outputs)
        end = min(index(output + plan.tile_outputs), plan.outputs)
        start = x + output * plan.output_bytes
        base, first = start & -PACKET, int32(start & (PACKET - 1))
        stage(tile, base, first, int32(first + (end - output) * plan.output_bytes))

        output = index(output + cuda.threadIdx.x)
        while output < end:
            offsets = locate(output, plan.kept)
            at = int32(tile + x + offsets[X] - base)
            for k in range(arrays):
                starts[k] = addresses[k] + offsets[k]
            load_held(Load(held, 0, held, 0), (at, starts, int32(0), plan))
            sums[0], sums[1] = add_output(at, plan.hop, int32(at + plan.span), (held, starts, plan))
            scale(sums, plan)
            write(starts[OUT], sums, 0)
            output = index(output + cuda.blockDim.x)

    return gelu_sum_tiles
