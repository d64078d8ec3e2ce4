"""The kernels for an x whose result, or incoming gradient, is its transpose.

Of the two kept axes that matter, x is contiguous along the *columns* and that small array along the
*rows*. A block takes a *patch* of 32 rows, which it turns in shared memory, so that a warp always
touches neighbouring elements. Loads and stores are narrow, so alignment does not matter.
"""

from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import OUT, Term, X
from ...core.operands import ITEMSIZE, accumulator
from ...numerics.arithmetic import Function
from ..plan import Read, Variant
from ..plan.launches import WARP
from . import blocks, intrinsics
from .operands import Operands


def build(variant: Variant, capability: tuple[int, int]) -> Function:
    arithmetic = intrinsics.arithmetic(variant.term.dtype, capability)
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    jit, unrolled, int32 = arithmetic.jit, intrinsics.unrolled, intrinsics.integer(32)
    lanes, across, depth = variant.lanes, variant.slot_outputs, variant.depth
    warps, backward = across * WARP // lanes, bool(variant.reads)
    small_dtype = variant.reads[0].dtype if backward else variant.target
    size, small_size, sums = (
        ITEMSIZE[variant.source],
        ITEMSIZE[small_dtype],
        accumulator(variant.term.dtype),
    )
    shared_memory, (read_shared, write_shared) = (
        intrinsics.shared_memory(),
        intrinsics.shared_access(sums),
    )
    encode, decode, sum_size = arithmetic.encoder(sums), arithmetic.decoder(sums), ITEMSIZE[sums]

    at = jit(lambda address, j: address)
    reads = [Read("x", variant.source, "wide"), Read("incoming", sums, "staged", held=True)]
    operands = Operands(
        reads[: 1 + backward], 1, lambda k, read: at, variant.term, arithmetic, backward
    )
    load, batch_words = operands.load_rest, depth * lanes * operands.words

    @jit
    def in_shared(row: Any, column: Any) -> Any:
        """One spare column puts each row in other banks."""
        return int32(shared_memory() + (row * (across * WARP + 1) + column) * sum_size)

    @jit
    def along_x(lane: Any) -> Any:
        """Where in shared memory a thread's `lane`th element is, while the warp follows x."""
        row, column = lane // across * warps, lane % across * WARP
        return in_shared(cuda.threadIdx.y + row, cuda.threadIdx.x + column)

    @jit
    def along_small(lane: Any) -> Any:
        return in_shared(cuda.threadIdx.x, cuda.threadIdx.y + lane * warps)

    @jit
    def corner(plan: Any) -> Any:
        """The offsets of a thread's first element in x and in the small array."""
        column, row, in_x, in_small = locate(index(cuda.blockIdx.x), plan.blocks)
        column, row = min(column, plan.last_column), min(row, plan.last_row)
        in_x += (row + cuda.threadIdx.y) * plan.row_stride + (column + cuda.threadIdx.x) * size
        in_small += (column + cuda.threadIdx.y) * plan.column_stride
        return in_x, in_small + (row + cuda.threadIdx.x) * small_size

    def for_each_element(action: Function) -> Function:
        """Calls action(place, offset in x, thread) for each lane, at each step of a batch."""

        @jit
        def at_lane(lane: Any, d: Any, offset: Any, words: Any, held: Any, thread: Any) -> None:
            plan = thread[0]
            offset += lane // across * warps * plan.row_stride + lane % across * WARP * size
            action((held, lane, words, d * lanes + lane, plan.factor), offset, thread)

        at_lanes = unrolled(lanes, at_lane)

        @jit
        def at_step(d: Any, step: Any, end: Any, words: Any, held: Any, thread: Any) -> None:
            if index(step + d) < end:
                at_lanes((d, locate(index(step + d), thread[0].reduced)[X], words, held, thread))

        return unrolled(depth, at_step)

    def walker(action: Function) -> Function:
        """`thread` starts with the plan and the address of its first element of x."""
        load_steps = for_each_element(
            jit(lambda place, offset, thread: load(place, thread[1] + offset))
        )
        use_steps = for_each_element(action)

        def walk(held: Any, thread: Any) -> None:
            plan, words = thread[0], cuda.local.array(batch_words, np.int32)
            step = index(cuda.blockIdx.y * plan.part_steps)
            end = min(index(step + plan.part_steps), plan.steps)
            while step < end:
                load_steps((step, end, words, held, thread))
                use_steps((step, end, words, held, thread))
                step = index(step + depth)

        return jit(walk)

    def forward_kernel() -> Function:
        add, write = operands.add, blocks.writer(variant.target, 1, arithmetic)

        @jit
        def add_term(place: Any, offset: Any, thread: Any) -> None:
            totals, lane = thread[2], place[1]
            totals[lane] = add(totals[lane], place, 0)

        walk = walker(add_term)

        def gelu_sum_transposing(addresses: Any, plan: Any) -> None:
            (in_x, in_out), totals = corner(plan), cuda.local.array(lanes, real)
            for lane in range(lanes):
                totals[lane] = real(0)
            # The planner keeps this short enough to need no compensation.
            walk(totals, (plan, addresses[X] + in_x, totals))
            for lane in range(lanes):
                write_shared(along_x(lane), encode(totals[lane]))
            cuda.syncthreads()
            for lane in range(lanes):
                totals[lane] = decode(read_shared(along_small(lane)))
            if plan.factor != real(1) or plan.divisor != real(1):
                for lane in range(lanes):
                    totals[lane] = totals[lane] / plan.divisor * plan.factor
            for lane in range(lanes):
                write(addresses[OUT] + in_out + lane * warps * plan.column_stride, totals, lane)

        return gelu_sum_transposing

    def backward_kernel() -> Function:
        copy = Term("identity", "none", sums)
        incoming = Operands(
            [Read("x", small_dtype, "wide")], 1, lambda k, read: at, copy, arithmetic
        )
        load_incoming, value, load_held = (
            incoming.load_rest,
            incoming.elements["x"],
            operands.load_held,
        )
        incoming_words, held_words = lanes * incoming.words, lanes * operands.held_words
        store = operands.storer(variant.target, 1, at, operands.add)
        walk = walker(jit(lambda place, offset, thread: store(place, thread[2] + offset)))

        def gelu_sum_transposing_backward(addresses: Any, plan: Any) -> None:
            (in_x, in_incoming), words = corner(plan), cuda.local.array(incoming_words, np.int32)
            held, first = cuda.local.array(held_words, np.int32), addresses[OUT + 1] + in_incoming
            for lane in range(lanes):
                load_incoming((words, 0, words, lane), first + lane * warps * plan.column_stride)
            for lane in range(lanes):
                word = encode(value((words, 0, words, lane), 0))
                write_shared(along_small(lane), word)
            cuda.syncthreads()
            for lane in range(lanes):
                load_held((held, lane, held, 0), along_x(lane))
            walk(held, (plan, addresses[X] + in_x, addresses[OUT] + in_x))

        return gelu_sum_transposing_backward

    return backward_kernel() if backward else forward_kernel()
