"""The kernel for x's gradient: one term for each element, written densely in 16-byte packets.

Weights are read first. Where those of a packet are all zero, nothing else is.
"""

from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import OUT, X
from ...core.operands import ITEMSIZE
from ...numerics.arithmetic import Function
from ..plan import Read, Variant
from . import blocks, intrinsics
from .operands import Operands, one_at_a_time


def build(variant: Variant, capability: tuple[int, int]) -> Function:
    width, depth, size = variant.width, variant.depth, ITEMSIZE[variant.target]
    arithmetic = intrinsics.arithmetic(variant.term.dtype, capability)
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    jit, unrolled = arithmetic.jit, intrinsics.unrolled

    divide = blocks.divider(variant.index_bits, arithmetic)

    def axes_of(k: int) -> Function:
        position = 0 if k == X else k - OUT
        first, end = sum(variant.ranks[:position]), sum(variant.ranks[: position + 1])
        return jit(lambda where: where[1].axes[first:end])

    def left_in_row(k: int) -> Function:
        axes = axes_of(k)

        def left(where: Any) -> Any:
            row = axes(where)[0]
            return min(row[0] - divide(where[2], row)[1], width)

        return jit(left)

    def addressing(k: int, read: Read) -> Function:
        """`where` is (the operands' addresses, the plan, the index of a packet's first element)."""
        axes, itemsize = axes_of(k), ITEMSIZE[read.dtype]
        exact = jit(lambda where, j: where[0][k] + locate(where[2] + j, axes(where))[0])
        if read.way != "straddle":
            return exact
        left = left_in_row(k)

        def from_an_end(where: Any, j: Any) -> Any:
            first, last = exact(where, 0), exact(where, width - 1) - (width - 1) * itemsize
            return (first if j == 0 or j < left(where) else last) + j * itemsize

        return jit(from_an_end)

    operands = Operands(
        variant.reads, width, addressing, variant.term, arithmetic, True, left_in_row
    )
    add_element = one_at_a_time(variant.reads, addressing, variant.term, arithmetic, scaled=True)
    wanted, weighted, load_rest = operands.wanted, operands.weight_words > 0, operands.load_rest
    target = jit(lambda where, j: where[0][OUT] + where[2] * size)
    store = operands.storer(variant.target, width, target, operands.add)
    store_zeros = operands.storer(variant.target, width, target, None) if weighted else store
    write_one, batch_words = blocks.writer(variant.target, 1, arithmetic), depth * operands.words

    def for_each_packet(action: Function) -> Function:
        """Calls action(place, where) for each of a thread's packets that exists."""

        @jit
        def at_packet(d: Any, words: Any, addresses: Any, plan: Any, walk: Any) -> None:
            first, hop, end = walk
            if index(first + d * hop) < end:
                where = addresses, plan, index(first + d * hop)
                action((words, 0, words, d, plan.scale), where)

        return unrolled(depth, at_packet)

    @jit
    def load_if_wanted(place: Any, where: Any) -> None:
        if wanted(place):
            load_rest(place, where)

    @jit
    def store_packet(place: Any, where: Any) -> None:
        if wanted(place):
            store(place, where)
        else:
            store_zeros(place, where)

    load_weights = for_each_packet(operands.load_weight)
    load_packets = for_each_packet(load_if_wanted)
    store_packets = for_each_packet(store_packet)

    def gelu_sum_backward(addresses: Any, plan: Any) -> None:
        words = cuda.local.array(batch_words, np.int32)
        hop, whole = index(cuda.blockDim.x * width), index(plan.elements & -width)
        first = index(
            locate(index(cuda.blockIdx.x), plan.block_order)[0] + cuda.threadIdx.x * width
        )

        thread = words, addresses, plan, (first, hop, whole)
        if weighted:
            load_weights(thread)
        load_packets(thread)
        store_packets(thread)

        last = index(whole + cuda.threadIdx.x)
        if cuda.blockIdx.x == 0 and last < plan.elements:  # too few are left to fill a packet
            value = cuda.local.array(1, real)
            value[0] = add_element(real(0), (addresses, plan, last), plan.scale)
            write_one(addresses[OUT] + last * size, value, 0)

    return gelu_sum_backward
