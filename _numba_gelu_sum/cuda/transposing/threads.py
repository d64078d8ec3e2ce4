"""How the threads of a transposing kernel share out a patch, and walk x.

The patch is counted through in the order of whichever array is touched, line after line, and each
warp takes one stretch of that count. So it touches neighbouring elements, whatever the shape.

A *share* says where a thread's kth load or element is. share(k, order) gives whether it exists,
its offset in the array, and its address in shared memory. There, the next one in a line is `near`
bytes on, and the next line `far`.
"""

from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import X
from ...core.operands import ITEMSIZE
from ...numerics.lowering import Function
from ..common import blocks, intrinsics
from ..common.intrinsics import CudaArithmetic
from ..common.operands import Operands
from ..common.reader import Load
from ..launches import WARP, Variant
from .patches import FULL_HEIGHT, full_loads, staged_strides


class Patch:
    def __init__(self, variant: Variant, arithmetic: CudaArithmetic) -> None:
        self.variant, self.arithmetic = variant, arithmetic
        self._index = index = intrinsics.integer(variant.index_bits)
        locate, size = intrinsics.locate, ITEMSIZE[variant.source]

        def corner(plan: Any) -> Any:
            """The offsets of the block's patch in x and in the small array."""
            column, row, in_x, in_small = locate(index(cuda.blockIdx.x), plan.blocks)
            column, row = min(column, plan.last_column), min(row, plan.last_row)
            in_x += row * plan.row_stride + column * size
            return in_x, in_small + column * plan.column_stride + row * plan.small_bytes

        self.corner = self.arithmetic.jit(corner)
        lanes, elements = variant.lanes, variant.lanes * variant.width
        if variant.full_patch:
            loads = full_loads(lanes)
            to_column, to_load, to_row = staged_strides(loads, variant.width, variant.terms.dtype)
            self.share_of_x = self._fixed_share(lanes, loads, to_load, to_row)
            self.share_of_small = self._fixed_share(elements, FULL_HEIGHT, to_row, to_column)
        else:
            self.share_of_x, self.share_of_small = map(self._any_share, (lanes, elements))

    def _any_share(self, each: int) -> Function:
        """For threads that have so many loads or elements `each`."""
        index, int32 = self._index, intrinsics.integer(32)
        divide = blocks.divider(self.variant.index_bits, self.arithmetic)
        shared_memory = intrinsics.shared_memory()

        def share(k: Any, order: Any) -> Any:
            (length, _, _, _, near), (lines, _, _, pitch, far) = order
            first = index(cuda.threadIdx.y * each * WARP + cuda.threadIdx.x)
            wanted, end = index(first + k * WARP), index(length * lines)
            at = min(wanted, index(end - 1))  # the last again, so that no load needs a test
            line = divide(at, order[0])[0]
            staged = shared_memory() + at * near + line * index(far - length * near)
            return wanted < end, index(at + line * index(pitch - length)), int32(staged)

        return self.arithmetic.jit(share)

    def _fixed_share(self, each: int, length: int, near: int, far: int) -> Function:
        """The same with no division, which would take as long as a very short sum."""
        index, int32, lines = self._index, intrinsics.integer(32), each * WARP // length
        shared_memory = intrinsics.shared_memory()

        def share(k: Any, order: Any) -> Any:
            at, line = cuda.threadIdx.x, int32(cuda.threadIdx.y * lines)
            along, down, pitch = k * WARP % length, k * WARP // length, order[1][3]
            staged = int32(shared_memory() + at * near + line * far) + along * near + down * far
            return True, index(index(at + line * pitch) + down * pitch + along), int32(staged)

        return self.arithmetic.jit(share)

    def walker(self, operands: Operands, action: Function, after_batch: Function) -> Function:
        """walk(held, plan, x, out) loads the patch at address x, step by step.

        For each load it calls action(load, the address as far from `out` as the load is from x),
        and after every `depth` steps after_batch(held).
        """
        jit, depth, lanes = self.arithmetic.jit, self.variant.depth, self.variant.lanes
        index, share, batch_words = self._index, self.share_of_x, depth * lanes * operands.words
        load_steps, use_steps = map(self._for_each_load, (operands.load_rest, action))

        def walk(held: Any, plan: Any, x: Any, out: Any) -> None:
            offsets, words = (
                intrinsics.registers(lanes, index),
                intrinsics.registers(batch_words, np.int32),
            )
            for lane in range(lanes):
                offsets[lane] = share(lane, plan.along_x)[1]
            step = index(cuda.blockIdx.y * plan.part_steps)
            end = min(index(step + plan.part_steps), plan.steps)
            while step < end:
                load_steps((step, end, x, plan, (offsets, held, words)))
                use_steps((step, end, out, plan, (offsets, held, words)))
                after_batch(held)
                step = index(step + depth)

        return jit(walk)

    def _for_each_load(self, action: Function) -> Function:
        jit, index, lanes = self.arithmetic.jit, self._index, self.variant.lanes
        locate, advance = intrinsics.locate, intrinsics.advance

        @jit
        def at_lane(lane: Any, d: Any, first: Any, plan: Any, registers: Any) -> None:
            offsets, held, words = registers
            load = Load(held, lane, words, d * lanes + lane, plan.factor)
            action(load, advance(first, offsets[lane], plan.load_bytes))

        at_lanes = intrinsics.unrolled(lanes, at_lane)

        @jit
        def at_step(d: Any, step: Any, end: Any, first: Any, plan: Any, registers: Any) -> None:
            if index(step + d) < end:
                at_lanes((d, first + locate(index(step + d), plan.reduced)[X], plan, registers))

        return intrinsics.unrolled(self.variant.depth, at_step)
