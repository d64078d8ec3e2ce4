"""The grid of the grouping kernel, and the graphs that are small enough for it to sort."""

from typing import NamedTuple

from ...core.jobs import bare_sum
from ...core.operands import Operand, Role, ceil_div
from ...core.program import MOST_CHECKERS
from ...core.symbolic import maximum, minimum
from ..launches import WARP, Int32, Int64, Launch, Variant, wide_accesses
from ..tuning import Tuning

DEPTH = 8  # loads that a thread has in flight
# The two indices, their copies, and the two results of sorting the first.
_ROLES = Role.VERDICTS, Role.INDEX, Role.SOURCE, Role.OUT, Role.STORED, Role.ORDER, Role.OFFSETS
_OPERANDS = tuple([Operand(role, role, "int32") for role in _ROLES])
_VARIANT = Variant("grouping", bare_sum("float32"), wide_accesses(_OPERANDS), index_bits=32)


class End(NamedTuple):
    """One end of a graph's edges. If it is not given, it has none."""

    edges: int = 0
    stride: int = 0  # in bytes
    rows: int = 0  # that it chooses from
    is_long: bool = False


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
    bins: Int32  # one for each of a block's rows, after one for all the rows before those
    warp_edges: Int32


def can_sort(index: End, tuning: Tuning) -> bool:
    """Whether this kernel is quicker than PyTorch's sort, whose work grows only with the edges."""
    blocks = maximum(_sorting_blocks(index, tuning), tuning.multiprocessors)
    return blocks * (index.edges + tuning.grouping_set_up) <= tuning.grouping_reads


def plan(index: End, source: End, checks: bool, sorts: bool, tuning: Tuning) -> Launch:
    warps, bins = tuning.grouping_warps, tuning.grouping_bins
    checkers = ceil_div(maximum(index.edges, source.edges, 1), warps * WARP)
    checkers = minimum(checkers, MOST_CHECKERS) if checks else 0
    blocks = checkers + (_sorting_blocks(index, tuning) if sorts else 0)
    warp_edges = ceil_div(index.edges, warps * WARP) * WARP
    shared_bytes = 4 * (warps + 1) * bins if sorts else 0
    arguments = Arguments(*index, *source, checkers, bins, warp_edges)
    return Launch(_VARIANT, _OPERANDS, (blocks, 1), (WARP, warps), shared_bytes, arguments)


def _sorting_blocks(index: End, tuning: Tuning) -> int:
    return ceil_div(index.rows + 1, tuning.grouping_bins - 1)  # the offsets have one more entry
