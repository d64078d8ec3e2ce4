"""Device functions with which the segment kernels find, load and use their operands' rows.

A *batch* is `unroll` rows whose loads are in flight together, and d counts the rows within it.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba import cuda

from ..core.jobs import INDEXED_BY
from ..core.layout import ITEMSIZE, Role
from ..numerics import Address, Function, Index, Real, Registers, offsets
from .common import blocks, intrinsics
from .common.intrinsics import FIRST_STRIDE, CudaArithmetic
from .common.operands import Load, Operands
from .launches import Access, Variant

Addresses: TypeAlias = tuple[Address, ...]  # one for each operand


class Offsets:
    """Device functions that search an operand of offsets.

    read(address)            one offset, as it is
    table(addresses, plan)   the (address, stride, entries, rows) that the functions below take
    bound, find              as in `numerics.offsets`
    skip(table, row)         the segment before this row's and its end, from which `find` can start

    The whole block must call `skip` with the same row. Each thread tries a different offset, so it
    waits for memory three times where a binary search would wait twenty times.
    """

    def __init__(self, variant: Variant, role: Role, arithmetic: CudaArithmetic) -> None:
        jit, index = arithmetic.jit, intrinsics.integer(variant.index_bits)
        if variant.has(role):
            k, cuts_sums = variant.position(role), role == Role.SUM_OFFSETS
            read = blocks.integer_reader(variant.accesses[k].dtype, arithmetic)

            def table(addresses: Addresses, plan: Any) -> Any:
                entries = index((plan.sums if cuts_sums else plan.segments) + 1)
                return addresses[k], plan.row_strides[0][FIRST_STRIDE + k], entries, plan.rows
        else:  # There is one sum of all rows. Its offsets, 0 and rows, pose as their own addresses.
            read = jit(lambda address: address)

            def table(addresses: Addresses, plan: Any) -> Any:
                return 0, plan.rows, index(2), plan.rows

        bound = offsets.bounder(jit(lambda address, table: read(address)), index, jit)

        def skip(table: Any, row: Index) -> Any:
            threads = index(cuda.blockDim.x * cuda.blockDim.y)
            rank = index(cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x + 1)
            low, entries, spacing = index(-1), table[2], index(1)
            while spacing * threads < entries:
                spacing = index(spacing * threads)
            while spacing > 0:
                tried = index(min(low + rank * spacing, entries))
                passed = cuda.syncthreads_count(np.int32(bound(table, tried) <= row))
                low = min(index(low + passed * spacing), index(entries - 1))
                spacing = index(np.uint64(spacing) // np.uint64(threads))
            start = bound(table, low) if low >= 0 else index(0)
            if start > row:  # This happens only if the offsets are unsorted.
                low, start = index(-1), index(0)
            return index(low - 1), start

        self.read, self.table, self.bound, self.skip = read, jit(table), bound, jit(skip)
        self.find = offsets.finder(bound, index, jit)


def column_adder(operands: Operands, width: int, arithmetic: CudaArithmetic) -> Function:
    """add_all((sums, load)) adds each of a load's terms to its column's sum."""
    add = operands.add

    @arithmetic.jit
    def add_column(j: Index, sums: Registers, load: Load) -> None:
        sums[j] = add(sums[j], load, j)

    return intrinsics.unrolled(width, add_column)


class Batch(NamedTuple):
    """The rows first, first + spacing and so on, leaving out those from `stop` on."""

    addresses: Addresses
    plan: Any  # `Sums` or `EachRow`
    columns: tuple[Index, ...]  # each operand's offset within a row
    first: Index
    spacing: Index
    stop: Index
    # Each row's edge, source, segment and segment length, then the state of the segment search.
    lookups: Registers


class Batches:
    """Device functions, which a kernel calls in this order.

    start(addresses, plan, lookups, row)   is called by the whole block, with its first row
    look_up(batch)                         fills in `lookups`. Batches must come in row order
    load((batch, words))                   starts the loads
    use(d, batch, words, sums)             adds row d's terms to the sums, and stores any
    """

    def __init__(self, variant: Variant, arithmetic: CudaArithmetic) -> None:
        self._variant, self._arithmetic = variant, arithmetic
        self._roles, unroll = [access.role for access in variant.accesses], variant.unroll
        self._starts = {Role.ORDER: 0, Role.SOURCE: unroll, Role.INDEX: 2 * unroll}
        self._starts[Role.OFFSETS] = 3 * unroll  # The offsets give each row's segment length.
        self.lookups_length, jit = 4 * unroll + 3, arithmetic.jit
        self._searches = Role.OFFSETS in self._roles and Role.INDEX not in self._roles

        # A divisor applies to finished sums. Dropping it is safe: no term's operand follows it.
        accesses = [access for access in variant.accesses if access.role != Role.DIVISOR]
        given = accesses, variant.width, self._addressing, variant.terms, arithmetic
        operands = Operands(*given, in_segments=True)
        self.words = unroll * operands.words
        self.start, self.look_up = self._row_finder(operands)

        index, segment = intrinsics.integer(variant.index_bits), self.row(Role.INDEX)
        in_segment = jit(lambda batch, d: True)
        if self._searches:
            in_segment = jit(lambda batch, d: segment(batch, d) >= 0)
        load, store, store_zeros = operands.load_rest, operands.store, operands.store_zeros
        alpha, add_all = self._alpha(), column_adder(operands, variant.width, arithmetic)

        @jit
        def load_row(d: Index, batch: Batch, words: Registers) -> None:
            if index(batch.first + d * batch.spacing) < batch.stop and in_segment(batch, d):
                load(Load(words, 0, words, d), (batch, d))

        @jit
        def use(d: Index, batch: Batch, words: Registers, sums: Registers) -> None:
            loaded = Load(words, 0, words, d, alpha(batch, d))
            if in_segment(batch, d):
                add_all((sums, loaded))
                store(loaded, (batch, d))
            else:
                store_zeros(loaded, (batch, d))

        self.load, self.use = intrinsics.unrolled(unroll, load_row), use

    def row(self, role: Role | None) -> Function:
        """row(batch, d) -> that index's value for row d, or with no such index, the row's edge."""
        jit, index = self._arithmetic.jit, intrinsics.integer(self._variant.index_bits)
        if role in self._roles or (role == Role.INDEX and self._searches):
            at = self._starts[role]
            return jit(lambda batch, d: batch.lookups[at + d])
        if role != Role.ORDER:
            return self.row(Role.ORDER)
        return jit(lambda batch, d: index(batch.first + d * batch.spacing))

    def address(self, k: int, row: Function) -> Function:
        """address(batch, d) -> where the thread's slot of operand k lies, in row(batch, d)."""
        field = FIRST_STRIDE + k

        def address(batch: Batch, d: Index) -> Address:
            start = batch.addresses[k] + batch.columns[k]
            return intrinsics.advance(start, row(batch, d), batch.plan.row_strides[0][field])

        return self._arithmetic.jit(address)

    def _addressing(self, k: int, access: Access) -> Function:
        first, jit = self.address(k, self.row(INDEXED_BY.get(access.role))), self._arithmetic.jit
        size, width_log2 = ITEMSIZE[access.dtype], self._variant.width.bit_length() - 1
        if access.mode != "gather":
            return jit(lambda where, j: first(where[0], where[1]) + j * size)

        def gathered(where: tuple[Batch, Index], j: Index) -> Address:
            stride = where[0].plan.columns[0][FIRST_STRIDE + k] >> width_log2
            return first(where[0], where[1]) + j * stride

        return jit(gathered)

    def _alpha(self) -> Function:
        """alpha(batch, d) -> 1 / the segment's length in a mean's gradient, and otherwise 1."""
        jit, real, at = self._arithmetic.jit, self._arithmetic.real, self._starts[Role.OFFSETS]
        if Role.OFFSETS not in self._roles:
            return jit(lambda batch, d: real(1))
        reciprocal = self._arithmetic.reciprocal()

        def alpha(batch: Batch, d: Index) -> Real:
            return reciprocal(real(batch.lookups[at + d])) if batch.plan.divides_terms else real(1)

        return jit(alpha)

    def _row_finder(self, operands: Operands) -> tuple[Function, Function]:
        """(start, look_up). The second runs in stages, since one index leads to the next."""
        variant, jit = self._variant, self._arithmetic.jit
        index = intrinsics.integer(variant.index_bits)

        @jit
        def clamped_row(batch: Batch, d: Index) -> Index:  # Past the end, it repeats the last row.
            return min(index(batch.first + d * batch.spacing), index(batch.stop - 1))

        edge = self.row(Role.ORDER) if Role.ORDER in self._roles else clamped_row
        limits = {
            Role.ORDER: lambda plan: plan.rows,
            Role.SOURCE: lambda plan: plan.sources,
            Role.INDEX: lambda plan: plan.segments,
        }
        stages = [
            self._index_reader(role, clamped_row if role == Role.ORDER else edge, jit(limit))
            for role, limit in limits.items()
            if role in self._roles
        ]
        start = jit(lambda addresses, plan, lookups, row: None)
        if Role.OFFSETS in self._roles:
            offsets = Offsets(variant, Role.OFFSETS, self._arithmetic)
            if self._searches:
                start, search = self._segment_searcher(offsets, clamped_row)
            stages.append(search if self._searches else self._length_reader(offsets))

        def for_each_row(stage: Function) -> Function:
            run = intrinsics.unrolled(variant.unroll, stage)
            return jit(lambda batch, _: run((batch,)))

        in_turn = operands.in_turn(map(for_each_row, stages))
        return start, jit(lambda batch: in_turn(batch, 0))

    def _index_reader(self, role: Role, row: Function, limit: Function) -> Function:
        """A stage that reads an index, and clamps its value so that no load is out of bounds."""
        index, at = intrinsics.integer(self._variant.index_bits), self._starts[role]
        address = self.address(self._roles.index(role), row)
        read = blocks.integer_reader("int32", self._arithmetic)

        def stage(d: Index, batch: Batch) -> None:
            value = index(read(address(batch, d)))
            batch.lookups[at + d] = max(index(0), min(value, index(limit(batch.plan) - 1)))

        return self._arithmetic.jit(stage)

    def _length_reader(self, offsets: Offsets) -> Function:
        index, segment = intrinsics.integer(self._variant.index_bits), self.row(Role.INDEX)
        table, bound, at = offsets.table, offsets.bound, self._starts[Role.OFFSETS]

        def stage(d: Index, batch: Batch) -> None:
            entries, s = table(batch.addresses, batch.plan), segment(batch, d)
            batch.lookups[at + d] = index(bound(entries, index(s + 1)) - bound(entries, s))

        return self._arithmetic.jit(stage)

    def _segment_searcher(self, offsets: Offsets, row_of: Function) -> tuple[Function, Function]:
        """(start, stage), which search the offsets for each row's segment: -1 if it has none."""
        index, jit = intrinsics.integer(self._variant.index_bits), self._arithmetic.jit
        table, find, skip = offsets.table, offsets.find, offsets.skip
        segments, lengths = self._starts[Role.INDEX], self._starts[Role.OFFSETS]
        segment, end, length = range(self.lookups_length - 3, self.lookups_length)

        def start(addresses: Addresses, plan: Any, lookups: Registers, row: Index) -> None:
            lookups[segment], lookups[end] = skip(table(addresses, plan), row)
            lookups[length] = 0

        def stage(d: Index, batch: Batch) -> None:
            lookups, row = batch.lookups, row_of(batch, d)
            if row >= lookups[end]:
                entries = table(batch.addresses, batch.plan)
                found = find(entries, lookups[segment], lookups[end], row)
                lookups[segment], lookups[end] = found[0], found[2]
                lookups[length] = found[2] - found[1]
            inside = lookups[segment] < batch.plan.segments
            lookups[segments + d] = lookups[segment] if inside else index(-1)
            lookups[lengths + d] = lookups[length]

        return jit(start), jit(stage)
