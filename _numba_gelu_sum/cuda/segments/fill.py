"""Goes through the *cells* of the result, each one store wide, and fills those of empty segments.

On the way it sees every offset, and raises the alarm if one is bad.
"""

from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import OUT
from ...core.operands import ITEMSIZE, Role
from ...numerics.lowering import Function
from ..common import blocks, intrinsics
from ..common.intrinsics import CudaArithmetic
from ..launches import Variant
from . import parts
from .plan import FILLS, cell_width


def filler(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    index, locate, jit = intrinsics.integer(variant.index_bits), intrinsics.locate, arithmetic.jit
    groups, alarm = parts.Offsets(variant, Role.GROUPS, arithmetic), variant.position(Role.ALARM)
    read, table = groups.read, groups.table
    width, word = cell_width(variant.width, variant.target), blocks.register_type(variant.target)
    store, cell_bytes = intrinsics.storer(variant.target, width), width * ITEMSIZE[variant.target]
    store_one = intrinsics.storer("float32", 1)

    @jit
    def look(k: Any, lengths: Any, addresses: Any, plan: Any, first: Any, hop: Any) -> None:
        cell = min(index(first + k * hop), index(plan.all_cells - 1))
        offsets, step, _, _ = table(addresses, plan)
        at = offsets + locate(cell, plan.cells)[0] * step
        start, end = read(at), read(at + step)
        lengths[k] = index(end - start) if 0 <= start <= end <= plan.rows else index(-1)

    look_at_all = intrinsics.unrolled(FILLS, look)

    def fill(addresses: Any, plan: Any) -> None:
        hop = index(cuda.blockDim.x * cuda.blockDim.y)
        first = index(cuda.blockIdx.x - plan.walking_blocks) * FILLS * hop
        first = index(first + cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x)
        lengths, words = intrinsics.registers(FILLS, index), intrinsics.registers(4, word)
        look_at_all((lengths, addresses, plan, first, hop))
        for k in range(4):
            words[k] = plan.empty
        bad = False
        if first == 0:
            offsets, step, _, _ = table(addresses, plan)
            bad = (read(offsets) != 0) | (read(offsets + plan.sums * step) != plan.rows)
        for k in range(FILLS):
            bad |= lengths[k] < 0
            if lengths[k] == 0 and index(first + k * hop) < plan.all_cells:
                store(addresses[OUT] + index(first + k * hop) * cell_bytes, words, 0)
        if bad and addresses[alarm]:
            one = intrinsics.registers(1, np.int32)
            one[0] = 1
            store_one(addresses[alarm], one, 0)

    return jit(fill)
