"""x's gradient. A walker holds its segment's incoming gradient in registers as it goes."""

from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import OUT, X
from ...core.operands import Role
from ...numerics.lowering import Function
from ..common import intrinsics
from ..common.intrinsics import FIRST_STRIDE, CudaArithmetic
from ..common.reader import Load
from ..launches import Variant
from . import parts


def build(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    width, depth, jit, unrolled = variant.width, variant.depth, arithmetic.jit, intrinsics.unrolled
    width_log2, (find, skip) = width.bit_length() - 1, parts.finder(variant, arithmetic)

    operands = parts.operands_of(variant, arithmetic)
    load_incoming, load_rows = operands.load_held, parts.row_loader(operands, depth, arithmetic)
    store, store_zeros = operands.store, operands.store_zeros
    offsets_at, incoming_at = map(variant.position, (Role.OFFSETS, Role.INCOMING))
    held_words, batch_words = operands.held_words, depth * operands.words

    @jit
    def store_row(d: Any, held: Any, words: Any, scale: Any, walk: Any) -> None:
        address, step, rows = walk
        if d < rows:
            store(Load(held, 0, words, d, scale), (address + d * step, 0))

    store_rows = unrolled(depth, store_row)

    def gelu_segment_backward(addresses: Any, plan: Any) -> None:
        share, slot = locate(index(cuda.blockIdx.x), plan.blocks)
        slot, turns = index(slot + cuda.threadIdx.x), index(1 << plan.turns_log2)
        offsets = addresses[offsets_at], plan.offsets_step, plan.entries, plan.rows
        segment, end = skip(offsets, index(share * cuda.blockDim.y * plan.walk))
        if slot >= plan.slots:
            return
        turn = index(cuda.threadIdx.y & (turns - 1))
        row = index((share * cuda.blockDim.y + cuda.threadIdx.y - turn) * plan.walk + turn)
        stop = min(index(row + plan.walk * turns), plan.rows)
        column = locate(slot, plan.columns)
        x, out = addresses[X] + column[X], addresses[OUT] + column[OUT]
        incoming = addresses[incoming_at] + column[incoming_at]
        incoming_stride = plan.columns[0][FIRST_STRIDE + incoming_at] >> width_log2

        held = intrinsics.registers(held_words, np.int32)
        words = intrinsics.registers(batch_words, np.int32)
        scale, inside = real(1), False
        while row < stop:
            if row >= end:
                segment, start, end = find(offsets, segment, end, row)
                inside = 0 <= segment < index(plan.entries - 1)
                if inside:
                    where = incoming + segment * plan.incoming_step, incoming_stride
                    load_incoming(Load(held, 0, held, 0), where)
                if plan.mean:
                    scale = real(1) / real(index(end - start))
            left = index(min(end, stop) - row + turns - 1)
            rows = min(index(left >> plan.turns_log2), index(depth))
            if inside:
                load_rows((words, x + row * plan.x_step, turns * plan.x_step, rows))
                walk = out + row * plan.out_step, turns * plan.out_step, rows
                store_rows((held, words, scale, walk))
            else:
                rows = index(1)
                store_zeros(Load(held, 0, words, 0, scale), (out + row * plan.out_step, 0))
            row = index(row + rows * turns)

    return gelu_segment_backward
