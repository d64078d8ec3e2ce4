"""Checks a graph's indices, and sorts the edges of a small graph by their row.

The grid's first blocks check both indices and copy them as int32. The others do a stable counting
sort, each for its own range of rows. Every sorting block reads the whole index, so the blocks need
nothing from one another, and their time does not depend on how many edges any row has.

A sorting block gives each warp a stretch of the edges, and a count (a *bin*) for each of its rows.
The warps count their edges. Prefix sums of the counts then say where each warp's edges of each row
begin, and the warps read their edges again to put them there.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..core.jobs import bare_sum
from ..core.layout import Operand, Role, ceil_div
from ..core.program import MAX_CHECKERS
from ..core.symbolic import maximum, minimum
from ..numerics import Address, Function, Index, Registers
from .launches import WARP, Int32, Int64, Launch, Variant, wide_accesses
from .tuning import Tuning

if TYPE_CHECKING:
    from .common.intrinsics import CudaArithmetic

_UNROLL = 8  # the loads that a thread has in flight
_ALL_LANES = (1 << WARP) - 1
# After the statuses come the two indices, their copies, and the two results of sorting the first.
_ROLES = Role.STATUS, Role.INDEX, Role.SOURCE, Role.OUT, Role.STORED, Role.ORDER, Role.OFFSETS
_OPERANDS = tuple([Operand(role, role, "int32") for role in _ROLES])
_VARIANT = Variant("grouping", bare_sum("float32"), wide_accesses(_OPERANDS), index_bits=32)


# ---- The plan ----


class EdgeIndex(NamedTuple):
    """The layout of the index of one end of a graph's edges. An absent index has no edges."""

    edges: int = 0
    stride: int = 0  # in bytes
    rows: int = 0  # Its values must lie in range(rows).
    is_long: bool = False  # whether it is int64 rather than int32


class Arguments(NamedTuple):
    edges: Int64
    stride: Int64
    rows: Int64
    is_long: Int64
    source_edges: Int64
    source_stride: Int64
    source_rows: Int64
    source_is_long: Int64
    checkers: Int32
    bins: Int32  # one for all the rows before a block's own, and then one for each of those
    warp_edges: Int32


def can_sort(index: EdgeIndex, tuning: Tuning) -> bool:
    """Whether this kernel is quicker than PyTorch's sort, whose work grows only with the edges."""
    blocks = maximum(_sorting_blocks(index, tuning), tuning.multiprocessors)
    return blocks * (index.edges + tuning.grouping_set_up) <= tuning.grouping_reads


def plan(index: EdgeIndex, source: EdgeIndex, checks: bool, sorts: bool, tuning: Tuning) -> Launch:
    warps, bins = tuning.grouping_warps, tuning.grouping_bins
    checkers = ceil_div(maximum(index.edges, source.edges, 1), warps * WARP)
    checkers = minimum(checkers, MAX_CHECKERS) if checks else 0
    blocks = checkers + (_sorting_blocks(index, tuning) if sorts else 0)
    warp_edges = ceil_div(index.edges, warps * WARP) * WARP
    shared_bytes = 4 * (warps + 1) * bins if sorts else 0
    arguments = Arguments(*index, *source, checkers, bins, warp_edges)
    return Launch(_VARIANT, _OPERANDS, (blocks, 1), (WARP, warps), shared_bytes, arguments)


def _sorting_blocks(index: EdgeIndex, tuning: Tuning) -> int:
    return ceil_div(index.rows + 1, tuning.grouping_bins - 1)  # There are rows + 1 offsets.


# ---- The kernel ----


def build(variant: Variant, arithmetic: "CudaArithmetic") -> Function:
    from numba import cuda

    from .common import blocks, intrinsics

    jit, int32, shared_memory = arithmetic.jit, intrinsics.integer(32), intrinsics.shared_memory()
    read_int, read_long = (blocks.integer_reader(one, arithmetic) for one in ("int32", "int64"))
    write_int, report = blocks.integer_writer("int32", arithmetic), blocks.reporter(arithmetic)
    read_shared, write_shared = intrinsics.shared_access("int32")
    statuses, index, source, index_copy, source_copy, order, offsets = map(variant.position, _ROLES)

    @jit
    def check(address: Address, copy: Address, layout: Any, checkers: Index) -> bool:
        """Copy an index, with 0 for each bad value, and say whether this thread met one."""
        (edges, stride, rows, is_long), threads, bad = layout, cuda.blockDim.y * WARP, False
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
    def load(d: Index, rows: Registers, address: Address, stride: Index, remaining: Index) -> None:
        """Read only the low word, which holds any valid row. Past the end, give no block's row."""
        rows[d] = 0x7FFFFFFF
        if d * WARP < remaining:
            rows[d] = read_int(address + d * stride)

    @jit
    def count(
        d: Index, rows: Registers, earlier: Registers, counts: Address, low: Index, high: Index
    ) -> None:
        if rows[d] < low:
            earlier[0] += 1
        elif rows[d] < high:
            intrinsics.add_to_shared(int32(counts + 4 * (rows[d] - low + 1)), 1)

    @jit
    def place(
        d: Index, rows: Registers, edge: Index, counts: Address, starts: Address, block: Any
    ) -> None:
        """Write each edge into the order. Lanes with the same row go in lane order."""
        low, high, address, edges = block
        inside = low <= rows[d] < high
        lanes = cuda.ballot_sync(_ALL_LANES, inside)
        if inside:
            peers, at = cuda.match_any_sync(lanes, int32(rows[d])), 4 * (rows[d] - low)
            rank, cursor = cuda.popc(peers & cuda.lanemask_lt()), int32(counts + at + 4)
            before = read_shared(cursor)
            position = int32(read_shared(int32(starts + at)) + before + rank)
            if position < edges:  # This fails only if another stream is changing the index.
                write_int(address + 4 * position, edge + d * WARP)
            cuda.syncwarp(lanes)
            if rank == 0:
                write_shared(cursor, int32(before + cuda.popc(peers)))
        if lanes:
            cuda.syncwarp(_ALL_LANES)

    load_all, count_all, place_all = (intrinsics.unrolled(_UNROLL, f) for f in (load, count, place))

    @jit
    def add_up_counts(thread: Index, bins: Index, starts: Address) -> Index:
        """Replace each count by the earlier warps' sum, and put the bins' prefix sums in starts."""
        total, own_start = 0, int32(starts + 4 * thread)
        at, last = int32(own_start + 4 * bins), int32(own_start + 4 * bins * cuda.blockDim.y)
        while thread < bins and at <= last:
            edges = read_shared(at)
            write_shared(at, int32(total))
            total, at = total + edges, int32(at + 4 * bins)
        distance = 1
        while distance < 2 * bins:  # The extra last round only stores the sums.
            if thread < bins:
                write_shared(own_start, int32(total))
            cuda.syncthreads()
            if distance <= thread < bins:
                total += read_shared(int32(own_start - 4 * distance))
            cuda.syncthreads()
            distance += distance
        return total

    def group_edges(addresses: tuple[Address, ...], plan: Arguments) -> None:
        if cuda.blockIdx.x < plan.checkers:
            layout = plan.edges, plan.stride, plan.rows, plan.is_long
            bad = check(addresses[index], addresses[index_copy], layout, plan.checkers)
            layout = plan.source_edges, plan.source_stride, plan.source_rows, plan.source_is_long
            bad |= check(addresses[source], addresses[source_copy], layout, plan.checkers)
            report(addresses[statuses], bad)
            return
        lane, warp, bins = cuda.threadIdx.x, cuda.threadIdx.y, plan.bins
        low, starts = int32((cuda.blockIdx.x - plan.checkers) * (bins - 1)), shared_memory()
        high, counts = int32(low + bins - 1), int32(starts + 4 * (warp + 1) * bins)
        stop = min((warp + 1) * plan.warp_edges, plan.edges)
        rows, earlier = intrinsics.registers(_UNROLL, np.int32), intrinsics.registers(1, np.int32)
        block, stride = (low, high, addresses[order], int32(plan.edges)), WARP * plan.stride

        at = lane
        while at < bins:
            write_shared(int32(counts + 4 * at), int32(0))
            at = int32(at + WARP)
        cuda.syncwarp(_ALL_LANES)
        earlier[0], edge = 0, warp * plan.warp_edges + lane
        while edge < stop:
            load_all((rows, addresses[index] + edge * plan.stride, stride, int32(stop - edge)))
            count_all((rows, earlier, counts, low, high))
            edge += _UNROLL * WARP
        intrinsics.add_to_shared(counts, earlier[0])
        cuda.syncthreads()

        thread = warp * WARP + lane
        total = add_up_counts(thread, bins, starts)
        if low + thread < high and low + thread <= plan.rows:
            write_int(addresses[offsets] + 4 * (low + thread), total)
        edge = warp * plan.warp_edges + lane
        while edge - lane < stop:  # The lanes vote, so they must leave the loop together.
            load_all((rows, addresses[index] + edge * plan.stride, stride, int32(stop - edge)))
            place_all((rows, edge, counts, starts, block))
            edge += _UNROLL * WARP

    return group_edges
