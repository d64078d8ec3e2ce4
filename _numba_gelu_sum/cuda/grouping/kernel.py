"""A sorting block gives each warp a stretch of the edges, and a count for each of its rows.

The warps count their edges. Sums of those counts then say where each warp's edges of each row
begin, and the warps read their edges again to put them there.
"""

from typing import Any

import numpy as np
from numba import cuda

from ...core.operands import Role
from ...numerics.lowering import Function
from ..common import blocks, intrinsics
from ..common.intrinsics import CudaArithmetic
from ..launches import WARP, Variant
from .plan import DEPTH

_ALL_LANES = (1 << WARP) - 1


def build(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    jit, int32, shared_memory = arithmetic.jit, intrinsics.integer(32), intrinsics.shared_memory()
    read_int, read_long = (blocks.integer_reader(one, arithmetic) for one in ("int32", "int64"))
    write_int, report = blocks.integer_writer("int32", arithmetic), blocks.reporter(arithmetic)
    read_shared, write_shared = intrinsics.shared_access("int32")
    verdicts, index, source, index_copy, source_copy, order, offsets = (
        variant.position(Role(role))
        for role in ("verdicts", "index", "source", "out", "stored", "order", "offsets")
    )

    @jit
    def check(address: Any, copy: Any, end: Any, checkers: Any) -> Any:
        """Whether this thread met a bad value. The copy has a 0 in place of each."""
        (edges, stride, rows, is_long), threads, bad = end, cuda.blockDim.y * WARP, False
        edge = cuda.blockIdx.x * threads + cuda.threadIdx.y * WARP + cuda.threadIdx.x
        while edge < edges:
            at = address + edge * stride
            row = read_long(at) if is_long else read_int(at)
            if row < 0 or row >= rows:
                row, bad = 0, True
            write_int(copy + 4 * edge, row)
            edge += checkers * threads
        return bad

    @jit
    def load(d: Any, rows: Any, address: Any, hop: Any, left: Any) -> None:
        """The low word is all of a valid row. Past the end stands one that no block has."""
        rows[d] = 0x7FFFFFFF
        if d * WARP < left:
            rows[d] = read_int(address + d * hop)

    @jit
    def count(d: Any, rows: Any, earlier: Any, counts: Any, low: Any, high: Any) -> None:
        if rows[d] < low:
            earlier[0] += 1
        elif rows[d] < high:
            intrinsics.add_to_shared(int32(counts + 4 * (rows[d] - low + 1)), 1)

    @jit
    def place(d: Any, rows: Any, edge: Any, counts: Any, starts: Any, own: Any) -> None:
        """Lanes that have the same row take its next places, in their own order."""
        low, high, address, edges = own
        inside = low <= rows[d] < high
        lanes = cuda.ballot_sync(_ALL_LANES, inside)
        if inside:
            peers, at = cuda.match_any_sync(lanes, int32(rows[d])), 4 * (rows[d] - low)
            rank, cursor = cuda.popc(peers & cuda.lanemask_lt()), int32(counts + at + 4)
            before = read_shared(cursor)
            position = int32(read_shared(int32(starts + at)) + before + rank)
            if position < edges:  # it is, unless another stream is changing the index
                write_int(address + 4 * position, edge + d * WARP)
            cuda.syncwarp(lanes)
            if rank == 0:
                write_shared(cursor, int32(before + cuda.popc(peers)))
        if lanes:
            cuda.syncwarp(_ALL_LANES)

    load_all, count_all, place_all = (intrinsics.unrolled(DEPTH, f) for f in (load, count, place))

    @jit
    def add_up_counts(thread: Any, bins: Any, starts: Any) -> Any:
        """Each count becomes that of the earlier warps, and each start the total up to its bin."""
        total, mine = 0, int32(starts + 4 * thread)
        at, last = int32(mine + 4 * bins), int32(mine + 4 * bins * cuda.blockDim.y)
        while thread < bins and at <= last:
            here = read_shared(at)
            write_shared(at, int32(total))
            total, at = total + here, int32(at + 4 * bins)
        reach = 1
        while reach < 2 * bins:  # one turn more than the sums need, to store them
            if thread < bins:
                write_shared(mine, int32(total))
            cuda.syncthreads()
            if reach <= thread < bins:
                total += read_shared(int32(mine - 4 * reach))
            cuda.syncthreads()
            reach += reach
        return total

    def group_edges(addresses: Any, plan: Any) -> None:
        if cuda.blockIdx.x < plan.checkers:
            end = plan.edges, plan.stride, plan.rows, plan.is_long
            bad = check(addresses[index], addresses[index_copy], end, plan.checkers)
            end = plan.source_edges, plan.source_stride, plan.source_rows, plan.source_is_long
            bad |= check(addresses[source], addresses[source_copy], end, plan.checkers)
            report(addresses[verdicts], bad)
            return
        lane, warp, bins = cuda.threadIdx.x, cuda.threadIdx.y, plan.bins
        low, starts = int32((cuda.blockIdx.x - plan.checkers) * (bins - 1)), shared_memory()
        high, counts = int32(low + bins - 1), int32(starts + 4 * (warp + 1) * bins)
        stop = min((warp + 1) * plan.warp_edges, plan.edges)
        rows, earlier = intrinsics.registers(DEPTH, np.int32), intrinsics.registers(1, np.int32)
        own, hop = (low, high, addresses[order], int32(plan.edges)), WARP * plan.stride

        at = lane
        while at < bins:
            write_shared(int32(counts + 4 * at), int32(0))
            at = int32(at + WARP)
        cuda.syncwarp(_ALL_LANES)
        earlier[0], edge = 0, warp * plan.warp_edges + lane
        while edge < stop:
            load_all((rows, addresses[index] + edge * plan.stride, hop, int32(stop - edge)))
            count_all((rows, earlier, counts, low, high))
            edge += DEPTH * WARP
        intrinsics.add_to_shared(counts, earlier[0])
        cuda.syncthreads()

        thread = warp * WARP + lane
        total = add_up_counts(thread, bins, starts)
        if low + thread < high and low + thread <= plan.rows:
            write_int(addresses[offsets] + 4 * (low + thread), total)
        edge = warp * plan.warp_edges + lane
        while edge - lane < stop:  # the lanes vote, so they stay together
            load_all((rows, addresses[index] + edge * plan.stride, hop, int32(stop - edge)))
            place_all((rows, edge, counts, starts, own))
            edge += DEPTH * WARP

    return group_edges
