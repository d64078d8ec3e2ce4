"""Fills the empty segments' *cells* of the result, each of which is one store wide."""

from typing import Any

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
    groups = parts.Offsets(variant, Role.GROUPS, arithmetic)
    read, table = groups.read, groups.table
    width, word = cell_width(variant.width, variant.target), blocks.register_type(variant.target)
    store, cell_bytes = intrinsics.storer(variant.target, width), width * ITEMSIZE[variant.target]

    @jit
    def look(k: Any, is_empty: Any, addresses: Any, plan: Any, first: Any, hop: Any) -> None:
        cell = min(index(first + k * hop), index(plan.all_cells - 1))
        offsets, step, _, _ = table(addresses, plan)
        at = offsets + locate(cell, plan.cells)[0] * step
        is_empty[k] = read(at) == read(at + step)

    look_at_all = intrinsics.unrolled(FILLS, look)

    def fill(addresses: Any, plan: Any) -> None:
        hop = index(cuda.blockDim.x * cuda.blockDim.y)
        first = index(cuda.blockIdx.x - plan.first_filler) * FILLS * hop
        first = index(first + cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x)
        is_empty, words = intrinsics.registers(FILLS, index), intrinsics.registers(4, word)
        look_at_all((is_empty, addresses, plan, first, hop))
        for k in range(4):
            words[k] = plan.empty
        for k in range(FILLS):
            if is_empty[k] and index(first + k * hop) < plan.all_cells:
                store(addresses[OUT] + index(first + k * hop) * cell_bytes, words, 0)

    return jit(fill)
