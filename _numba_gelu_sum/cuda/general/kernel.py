"""The general kernel. Its threads all take the same side of each branch on a dtype or a term."""

from typing import Any

import numpy as np
from numba import cuda

from ...core.operands import FLOATS, Role
from ...numerics.lowering import Function
from ..common import blocks, intrinsics
from ..common.intrinsics import CudaArithmetic
from ..launches import Variant
from . import steps


def build(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    int32, carry, registers = intrinsics.integer(32), arithmetic.carry(), intrinsics.registers
    arrays, out_at, field = (
        len(variant.accesses),
        variant.position(Role.OUT),
        steps.field(arithmetic),
    )
    write_as = intrinsics.switch(*(blocks.writer(dtype, 1, arithmetic) for dtype in FLOATS))
    write_real = blocks.writer(variant.terms.dtype, 1, arithmetic)
    if (depth := variant.depth) > 1:
        add_steps = steps.batch_adder(variant, arithmetic)
    else:
        add_steps = steps.step_adder(variant, write_as, arithmetic)
    add_slices = blocks.slice_adder(2, arithmetic)

    def gelu_sum_general(addresses: Any, plan: Any) -> None:
        slices = index(1 << plan.slices_log2)
        rank, group = index(cuda.threadIdx.y & (slices - 1)), cuda.threadIdx.y >> plan.slices_log2
        group = index(group + cuda.blockIdx.x * int32(cuda.blockDim.y >> plan.slices_log2))
        slot = index(group * cuda.blockDim.x + cuda.threadIdx.x)
        offsets = locate(min(slot, index(plan.slots - 1)), plan.kept)
        starts = registers(arrays, np.int64)
        for k in range(arrays):
            starts[k] = addresses[k] + offsets[k]

        first = index(cuda.blockIdx.y * plan.part_steps)
        end = min(index(first + plan.part_steps), plan.steps)
        step = index(first + rank) if slot < plan.slots else end
        sums, recent = registers(2, real), registers(2, real)  # of the terms, and of their weights
        sums[0] = sums[1] = recent[0] = recent[1] = real(0)
        while step < end:
            add_steps(recent, starts, plan, (step, slices, end))
            for k in range(2):
                sums[k], recent[k] = carry(sums[k], recent[k])
            step = index(step + depth * slices)
        for k in range(2):
            sums[k] += recent[k]

        add_slices(sums, slices)
        if rank == 0 and slot < plan.slots:
            out = starts[out_at] + cuda.blockIdx.y * plan.part_stride
            if plan.part_stride == 0:
                divisor = sums[1] if plan.counts else plan.divisor
                sums[0] = (
                    plan.empty if sums[0] == divisor == 0 else sums[0] / divisor * plan.repeats
                )
            elif plan.counts:
                write_real(out + plan.second_offset, sums, 1)
            write_as(field(plan.dtypes, out_at), (out, sums, 0))

    return gelu_sum_general
