"""The elementwise kernel. Where the weights of a packet are all zero, it reads nothing else."""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from ...core.jobs import OUT
from ...core.operands import ITEMSIZE
from ...numerics.lowering import Function
from ..common import blocks, intrinsics
from ..common.intrinsics import CudaArithmetic
from ..common.operands import Operands, one_at_a_time
from ..common.reader import Load
from ..launches import Access, Variant


class _Packet(NamedTuple):
    addresses: Any  # of the operands
    plan: Any
    first: Any  # the index of its first element


def build(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    width, depth, accesses = variant.width, variant.depth, variant.accesses
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    jit, unrolled = arithmetic.jit, intrinsics.unrolled
    divide = blocks.divider(variant.index_bits, arithmetic)

    def axes_of(k: int) -> Function:
        first, end = sum(variant.ranks[:k]), sum(variant.ranks[: k + 1])
        return jit(lambda where: where.plan.axes[first:end])

    def left_in_row(k: int) -> Function:
        axes = axes_of(k)

        def left(where: Any) -> Any:
            row = axes(where)[0]
            return min(row[0] - divide(where.first, row)[1], width)

        return jit(left)

    def addressing(k: int, access: Access) -> Function:
        axes, itemsize = axes_of(k), ITEMSIZE[access.dtype]
        if k == OUT:  # it is dense
            return jit(lambda where, j: where.addresses[OUT] + where.first * itemsize)
        exact = jit(lambda where, j: where.addresses[k] + locate(where.first + j, axes(where))[0])
        if access.way != "straddle":
            return exact
        left = left_in_row(k)

        def from_an_end(where: Any, j: Any) -> Any:
            first, last = exact(where, 0), exact(where, width - 1) - (width - 1) * itemsize
            return (first if j == 0 or j < left(where) else last) + j * itemsize

        return jit(from_an_end)

    operands = Operands(accesses, width, addressing, variant.terms, arithmetic, left_in_row)
    store_element = one_at_a_time(accesses, addressing, variant.terms, arithmetic)
    masked, batch_words = operands.weight_words > 0, depth * operands.words

    def for_each_packet(action: Function) -> Function:
        """Calls action(load, where) for each of a thread's packets that exists."""

        @jit
        def at_packet(d: Any, words: Any, addresses: Any, plan: Any, walk: Any) -> None:
            first, hop, end = walk
            if index(first + d * hop) < end:
                where = _Packet(addresses, plan, index(first + d * hop))
                action(Load(words, 0, words, d, plan.scale), where)

        return unrolled(depth, at_packet)

    load_weights, load_packets = map(for_each_packet, (operands.load_weight, operands.load_rest))
    store_packets = for_each_packet(operands.if_wanted(operands.store, operands.store_zeros))

    def gelu_sum_elementwise(addresses: Any, plan: Any) -> None:
        words = intrinsics.registers(batch_words, np.int32)
        hop, whole = index(cuda.blockDim.x * width), index(plan.elements & -width)
        first = index(
            locate(index(cuda.blockIdx.x), plan.block_order)[0] + cuda.threadIdx.x * width
        )

        thread = words, addresses, plan, (first, hop, whole)
        if masked:
            load_weights(thread)
        load_packets(thread)
        store_packets(thread)

        last = index(whole + cuda.threadIdx.x)
        if cuda.blockIdx.x == 0 and last < plan.elements:  # too few are left to fill a packet
            store_element(real(0), _Packet(addresses, plan, last), plan.scale)

    return gelu_sum_elementwise
