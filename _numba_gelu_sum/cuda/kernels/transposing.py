"""The kernels for an x whose result, or incoming gradient, is its transpose.

Of the two kept axes that matter, x is contiguous along the *columns*, and that *small* array along
the *rows*. A block takes a *patch* of 32 rows, which it turns in shared memory, so that a warp
always touches neighbouring elements. At each step a thread makes `lanes` narrow loads.
"""

from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import OUT, Term, X
from ...core.operands import ITEMSIZE, accumulator
from ...numerics.arithmetic import Function
from ..plan import Read, Variant
from ..plan.launches import WARP
from ..plan.transposing import WARPS
from . import blocks, intrinsics
from .operands import Operands, at_addresses, given_address


class _Patch:
    """What the two kernels share."""

    def __init__(self, variant: Variant, capability: tuple[int, int], small_dtype: str) -> None:
        self.variant, self.sums = variant, accumulator(variant.term.dtype)
        self.arithmetic = intrinsics.arithmetic(variant.term.dtype, capability)
        self.across = variant.lanes * WARPS // WARP  # loads side by side
        jit, width, across = self.arithmetic.jit, variant.width, self.across
        size, small_size = ITEMSIZE[variant.source], ITEMSIZE[small_dtype]
        shared_memory, sum_size = intrinsics.shared_memory(), ITEMSIZE[self.sums]
        index, int32 = intrinsics.integer(variant.index_bits), intrinsics.integer(32)
        locate = intrinsics.locate

        @jit
        def in_shared(row: Any, column: Any) -> Any:
            """Spare columns put each row in other banks."""
            return int32(shared_memory() + (row * (across * WARP + 1) * width + column) * sum_size)

        def along_x(lane: Any) -> Any:
            """Where in shared memory a thread's load is, while the warp follows x."""
            row, column = lane // across * WARPS, lane % across * WARP
            return in_shared(cuda.threadIdx.y + row, (cuda.threadIdx.x + column) * width)

        def corner(plan: Any) -> Any:
            """The offsets of a thread's first element in x and in the small array."""
            column, row, in_x, in_small = locate(index(cuda.blockIdx.x), plan.blocks)
            column, row = min(column, plan.last_column), min(row, plan.last_row)
            in_x += (row + cuda.threadIdx.y) * plan.row_stride
            in_x += (column + cuda.threadIdx.x * width) * size
            in_small += (column + cuda.threadIdx.y) * plan.column_stride
            return in_x, in_small + (row + cuda.threadIdx.x) * small_size

        self.along_x, self.corner = jit(along_x), jit(corner)
        self.along_small = jit(lambda k: in_shared(cuda.threadIdx.x, cuda.threadIdx.y + k * WARPS))

    def walker(self, operands: Operands, action: Function) -> Function:
        """walk(held, thread) loads x and calls action(place, offset in x, thread) for each load.

        `thread` starts with the plan and the address of its first element of x.
        """
        jit, load, depth = self.arithmetic.jit, operands.load_rest, self.variant.depth
        index = intrinsics.integer(self.variant.index_bits)
        batch_words = depth * self.variant.lanes * operands.words
        load_one = jit(lambda place, offset, thread: load(place, thread[1] + offset))
        load_steps, use_steps = self._for_each_load(load_one), self._for_each_load(action)

        def walk(held: Any, thread: Any) -> None:
            plan, words = thread[0], cuda.local.array(batch_words, np.int32)
            step = index(cuda.blockIdx.y * plan.part_steps)
            end = min(index(step + plan.part_steps), plan.steps)
            while step < end:
                load_steps((step, end, words, held, thread))
                use_steps((step, end, words, held, thread))
                step = index(step + depth)

        return jit(walk)

    def _for_each_load(self, action: Function) -> Function:
        jit, lanes, across = self.arithmetic.jit, self.variant.lanes, self.across
        index, locate = intrinsics.integer(self.variant.index_bits), intrinsics.locate
        run_bytes = WARP * self.variant.width * ITEMSIZE[self.variant.source]

        @jit
        def at_lane(lane: Any, d: Any, offset: Any, words: Any, held: Any, thread: Any) -> None:
            plan = thread[0]
            offset += lane // across * WARPS * plan.row_stride + lane % across * run_bytes
            action((held, lane, words, d * lanes + lane, plan.factor), offset, thread)

        at_lanes = intrinsics.unrolled(lanes, at_lane)

        @jit
        def at_step(d: Any, step: Any, end: Any, words: Any, held: Any, thread: Any) -> None:
            if index(step + d) < end:
                at_lanes((d, locate(index(step + d), thread[0].reduced)[X], words, held, thread))

        return intrinsics.unrolled(self.variant.depth, at_step)


def build_forward(variant: Variant, capability: tuple[int, int]) -> Function:
    patch, width = _Patch(variant, capability, variant.target), variant.width
    corner, along_x, along_small = patch.corner, patch.along_x, patch.along_small
    arithmetic, outputs, sum_size = patch.arithmetic, variant.lanes * width, ITEMSIZE[patch.sums]
    read_shared, write_shared = blocks.shared_sums(arithmetic)
    operands = at_addresses([Read("x", variant.source, "wide")], width, variant.term, arithmetic)
    add, write, real = operands.add, blocks.writer(variant.target, 1, arithmetic), arithmetic.real

    @arithmetic.jit
    def add_terms(place: Any, offset: Any, thread: Any) -> None:
        totals, first = thread[2], place[1] * width
        for j in range(width):
            totals[first + j] = add(totals[first + j], place, j)

    walk = patch.walker(operands, add_terms)

    def gelu_sum_transposing(addresses: Any, plan: Any) -> None:
        (in_x, in_out), totals = corner(plan), cuda.local.array(outputs, real)
        for k in range(outputs):
            totals[k] = real(0)
        # The planner keeps this short enough to need no compensation.
        walk(totals, (plan, addresses[X] + in_x, totals))
        for k in range(outputs):
            write_shared(along_x(k // width) + k % width * sum_size, totals[k])
        cuda.syncthreads()
        for k in range(outputs):
            totals[k] = read_shared(along_small(k))
        if plan.factor != real(1) or plan.divisor != real(1):
            for k in range(outputs):
                totals[k] = totals[k] / plan.divisor * plan.factor
        for k in range(outputs):
            write(addresses[OUT] + in_out + k * WARPS * plan.column_stride, totals, k)

    return gelu_sum_transposing


def build_backward(variant: Variant, capability: tuple[int, int]) -> Function:
    patch, width = _Patch(variant, capability, variant.reads[0].dtype), variant.width
    corner, along_x, along_small = patch.corner, patch.along_x, patch.along_small
    arithmetic, lanes, elements = patch.arithmetic, variant.lanes, variant.lanes * width
    jit, (_, write_shared) = arithmetic.jit, blocks.shared_sums(arithmetic)

    copy = Term("identity", "none", patch.sums)
    incoming = at_addresses([variant.reads[0]._replace(role="x")], 1, copy, arithmetic)
    load_incoming, value = incoming.load_rest, incoming.elements["x"]
    reads = Read("x", variant.source, "wide"), Read("incoming", patch.sums, "staged", held=True)
    operands = at_addresses(reads, width, variant.term, arithmetic, scaled=True)
    incoming_words, held_words = elements * incoming.words, lanes * operands.held_words
    store = operands.storer(variant.target, width, given_address(arithmetic), operands.add)
    walk = patch.walker(operands, jit(lambda place, at, thread: store(place, thread[2] + at)))
    load_held = operands.load_held

    def gelu_sum_transposing_backward(addresses: Any, plan: Any) -> None:
        (in_x, in_incoming), words = corner(plan), cuda.local.array(incoming_words, np.int32)
        held, first = cuda.local.array(held_words, np.int32), addresses[OUT + 1] + in_incoming
        for k in range(elements):
            load_incoming((words, 0, words, k), first + k * WARPS * plan.column_stride)
        for k in range(elements):
            write_shared(along_small(k), value((words, 0, words, k), 0))
        cuda.syncthreads()
        for lane in range(lanes):
            load_held((held, lane, held, 0), along_x(lane))
        walk(held, (plan, addresses[X] + in_x, addresses[OUT] + in_x))

    return gelu_sum_transposing_backward
