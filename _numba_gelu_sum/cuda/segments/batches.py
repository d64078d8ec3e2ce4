"""Finds, loads and uses a batch of rows, whose loads are in flight together."""

from typing import Any, NamedTuple

from ...core.operands import ITEMSIZE, Role
from ...core.segments import THROUGH
from ...numerics.lowering import Function
from ..common import blocks, intrinsics
from ..common.intrinsics import FIRST_STRIDE, CudaArithmetic
from ..common.operands import Operands
from ..common.reader import Load
from ..launches import Access, Variant
from . import parts


class Batch(NamedTuple):
    addresses: Any
    plan: Any
    columns: Any  # each operand's offset within a row
    first: Any  # its rows are `hop` apart, and those from `stop` on are left out
    hop: Any
    stop: Any
    found: Any  # an array: what the indices hold for each row, and then the latest segment


class Batches:
    """Device functions, which a kernel calls in this order.

    start(addresses, plan, found, row)   the whole block, with its first row
    look_up(batch)                       fills in `found`. Each call's rows follow the last's
    load((batch, words))                 starts the loads
    use(d, batch, words, sums)           adds the terms of row d to the sums, and stores any
    """

    def __init__(self, variant: Variant, arithmetic: CudaArithmetic) -> None:
        self._variant, self._arithmetic = variant, arithmetic
        self._roles, depth = [access.role for access in variant.accesses], variant.depth
        self._at = {Role.ORDER: 0, Role.SOURCE: depth, Role.INDEX: 2 * depth}
        self._at |= {Role.OFFSETS: 3 * depth}  # which give the length of a row's segment
        self.found_length, jit = 4 * depth + 3, arithmetic.jit
        self._walks = Role.OFFSETS in self._roles and Role.INDEX not in self._roles

        # A divisor is for the finished sums. Only operands that are no part of a term follow it.
        accesses = [access for access in variant.accesses if access.role != Role.DIVISOR]
        given = accesses, variant.width, self._addressing, variant.terms, arithmetic
        operands = Operands(*given, in_segments=True)
        self.words = depth * operands.words
        self.start, self.look_up = self._look_up(operands)

        index, segment = intrinsics.integer(variant.index_bits), self.row(Role.INDEX)
        inside = (
            jit(lambda batch, d: segment(batch, d) >= 0)
            if self._walks
            else jit(lambda batch, d: True)
        )
        load, store, store_zeros = operands.load_rest, operands.store, operands.store_zeros
        scale, add_all = self._scale(), parts.adder(operands, variant.width, arithmetic)

        @jit
        def load_row(d: Any, batch: Any, words: Any) -> None:
            if index(batch.first + d * batch.hop) < batch.stop and inside(batch, d):
                load(Load(words, 0, words, d), (batch, d))

        @jit
        def use(d: Any, batch: Any, words: Any, sums: Any) -> None:
            loaded = Load(words, 0, words, d, scale(batch, d))
            if inside(batch, d):
                add_all((sums, loaded))
                store(loaded, (batch, d))
            else:
                store_zeros(loaded, (batch, d))

        self.load, self.use = intrinsics.unrolled(depth, load_row), use

    def row(self, role: Role | None) -> Function:
        """row(batch, d) -> what that index holds for the batch's row d, or else its edge."""
        jit, index = self._arithmetic.jit, intrinsics.integer(self._variant.index_bits)
        if role in self._roles or (role == Role.INDEX and self._walks):
            at = self._at[role]
            return jit(lambda batch, d: batch.found[at + d])
        if role != Role.ORDER:
            return self.row(Role.ORDER)
        return jit(lambda batch, d: index(batch.first + d * batch.hop))

    def address(self, k: int, row: Function) -> Function:
        """address(batch, d) of operand k."""
        step = FIRST_STRIDE + k

        def address(batch: Any, d: Any) -> Any:
            start = batch.addresses[k] + batch.columns[k]
            return intrinsics.advance(start, row(batch, d), batch.plan.steps[0][step])

        return self._arithmetic.jit(address)

    def _addressing(self, k: int, access: Access) -> Function:
        first, jit = self.address(k, self.row(THROUGH.get(access.role))), self._arithmetic.jit
        size, width_log2 = ITEMSIZE[access.dtype], self._variant.width.bit_length() - 1
        if access.way != "gather":
            return jit(lambda where, j: first(where[0], where[1]) + j * size)

        def gathered(where: Any, j: Any) -> Any:
            stride = where[0].plan.columns[0][FIRST_STRIDE + k] >> width_log2
            return first(where[0], where[1]) + j * stride

        return jit(gathered)

    def _scale(self) -> Function:
        jit, real, at = self._arithmetic.jit, self._arithmetic.real, self._at[Role.OFFSETS]
        if Role.OFFSETS not in self._roles:
            return jit(lambda batch, d: real(1))
        reciprocal = self._arithmetic.reciprocal()

        def scale(batch: Any, d: Any) -> Any:
            return reciprocal(real(batch.found[at + d])) if batch.plan.spread else real(1)

        return jit(scale)

    def _look_up(self, operands: Operands) -> tuple[Function, Function]:
        variant, jit = self._variant, self._arithmetic.jit
        index = intrinsics.integer(variant.index_bits)
        # Past the end, the last row is looked up again.
        own = jit(lambda batch, d: min(index(batch.first + d * batch.hop), index(batch.stop - 1)))
        edge = self.row(Role.ORDER) if Role.ORDER in self._roles else own
        limits = {
            Role.ORDER: lambda plan: plan.rows,
            Role.SOURCE: lambda plan: plan.sources,
            Role.INDEX: lambda plan: plan.segments,
        }
        stages = [
            self._reader(role, own if role == Role.ORDER else edge, jit(limit))
            for role, limit in limits.items()
            if role in self._roles
        ]
        start = jit(lambda addresses, plan, found, row: None)
        if Role.OFFSETS in self._roles:
            offsets = parts.Offsets(variant, Role.OFFSETS, self._arithmetic)
            if self._walks:
                start, search = self._walker(offsets, own)
            stages.append(search if self._walks else self._measure(offsets))

        def for_each_row(stage: Function) -> Function:
            run = intrinsics.unrolled(variant.depth, stage)
            return jit(lambda batch, _: run((batch,)))

        in_turn = operands.each(map(for_each_row, stages))
        return start, jit(lambda batch: in_turn(batch, 0))

    def _reader(self, role: Role, row: Function, limit: Function) -> Function:
        """Whatever an index holds is forced within its limit."""
        index, at = intrinsics.integer(self._variant.index_bits), self._at[role]
        address = self.address(self._roles.index(role), row)
        read = blocks.integer_reader("int32", self._arithmetic)

        def stage(d: Any, batch: Any) -> None:
            value = index(read(address(batch, d)))
            batch.found[at + d] = max(index(0), min(value, index(limit(batch.plan) - 1)))

        return self._arithmetic.jit(stage)

    def _measure(self, offsets: parts.Offsets) -> Function:
        index, segment = intrinsics.integer(self._variant.index_bits), self.row(Role.INDEX)
        table, bound, at = offsets.table, offsets.bound, self._at[Role.OFFSETS]

        def stage(d: Any, batch: Any) -> None:
            own, s = table(batch.addresses, batch.plan), segment(batch, d)
            batch.found[at + d] = index(bound(own, index(s + 1)) - bound(own, s))

        return self._arithmetic.jit(stage)

    def _walker(self, offsets: parts.Offsets, own: Function) -> tuple[Function, Function]:
        """With no index, each row's segment is searched for. It is -1 outside them all."""
        index, jit = intrinsics.integer(self._variant.index_bits), self._arithmetic.jit
        table, find, skip = offsets.table, offsets.find, offsets.skip
        segments, lengths = self._at[Role.INDEX], self._at[Role.OFFSETS]
        segment, end, length = range(self.found_length - 3, self.found_length)

        def start(addresses: Any, plan: Any, found: Any, row: Any) -> None:
            found[segment], found[end] = skip(table(addresses, plan), row)
            found[length] = 0

        def stage(d: Any, batch: Any) -> None:
            found, row = batch.found, own(batch, d)
            if row >= found[end]:
                now = find(table(batch.addresses, batch.plan), found[segment], found[end], row)
                found[segment], found[end], found[length] = now[0], now[2], now[2] - now[1]
            inside = found[segment] < batch.plan.segments
            found[segments + d] = found[segment] if inside else index(-1)
            found[lengths + d] = found[length]

        return jit(start), jit(stage)
