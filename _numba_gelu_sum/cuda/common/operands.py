"""How every tuned kernel reads its operands, and sums or stores their terms, a load at a time."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ...core.jobs import OUT, Terms
from ...core.operands import Role
from ...numerics.lowering import Function
from ...numerics.terms import adder, nothing
from ..launches import Access
from . import blocks, intrinsics
from .intrinsics import CudaArithmetic
from .reader import Load, Reader

# (the operand's position in the job, its access) -> address(where, j), of element j of a load.
Addressing = Callable[[int, Access], Function]
_READ = {Role.X, Role.WEIGHT, Role.BIAS, Role.INCOMING, Role.TOTAL, Role.CENTRE}
_READ |= {Role.GAIN, Role.SHIFT, Role.NORM}


class Operands:
    """Device functions that take (load, where), and hand `where` to the kernel's `Addressing`.

    A kernel calls them in this order. A load whose weights are all zero is not `wanted(load)`.

        load_held     once, for the operands that are constant along the sum
        load_weight   for a weight that may mask the load
        load_rest     for the others, if the load is wanted
        settle        completes a shifted operand of a wanted load
        store         writes the stored term of a wanted load, and `store_zeros` that of any other

    add(running, load, j) adds the summed term of element j, and `adders` has one for each sum.
    """

    def __init__(
        self,
        accesses: Sequence[Access],
        width: int,
        addressing: Addressing,
        terms: Terms,
        arithmetic: CudaArithmetic,
        left_in_row: Callable[[int], Function] | None = None,
        in_segments: bool = False,
    ) -> None:
        """For an operand k read in pairs, left_in_row(k)(where) counts to the end of its row.

        `in_segments`, every load has a scale, and none waits for its weight: few are zero there.
        """
        self._arithmetic, self._width, jit = arithmetic, width, arithmetic.jit
        positions = {access.role: k for k, access in enumerate(accesses)}
        readers = {a.role: Reader(a, width, arithmetic) for a in accesses if a.role in _READ}
        self.held_words = sum(one.registers for one in readers.values() if one.access.held)
        self.words = sum(one.registers for one in readers.values()) - self.held_words

        loads, settles, self.elements, used = {}, [], {}, {True: 0, False: 0}
        for role, reader in readers.items():
            access = reader.access
            reader.take_registers(used[access.held], self.held_words if access.held else self.words)
            used[access.held] += reader.registers
            address = addressing(positions[role], access)
            if access.way == "shifted":
                loads[role], settle = reader.shifter(address)
                settles.append(settle)
            else:
                loads[role] = reader.loader(address)
            if left_in_row and access.way == "pair":
                counter = reader.row_counter(left_in_row(positions[role]))
                loads[role] = self.each([loads[role], counter])
            self.elements[role] = reader.element()
        if terms.stored or in_segments:
            self.elements[Role.SCALE] = jit(lambda load, j: load.scale)

        mask = readers.get(Role.WEIGHT) if terms.maskable and not in_segments else None
        self._masked = mask is not None
        self.wanted = mask.any_nonzero(self.elements[Role.WEIGHT]) if mask else jit(lambda _: True)
        # `wanted` is exact for a repeated weight, so that its terms need no test of their own.
        self.repeats_weight = bool(mask and mask.access.way == "repeat")
        zeros = not self.repeats_weight
        held = [role for role, one in readers.items() if one.access.held]
        first = [Role.WEIGHT] if mask and not mask.access.held else []
        self.weight_words = sum(readers[role].registers for role in first)
        self.load_held = self.each(loads[role] for role in held)
        self.load_weight = self.each(loads[role] for role in first)
        rest = [loads[role] for role in readers if role not in held + first]
        self.load_rest = self.if_wanted(self.each(rest))
        self.settle = self.each(settles)

        self.adders = [
            adder(one, terms.form, self.elements, arithmetic, zeros) for one in terms.sums
        ]
        self.add = self.adders[0] if self.adders else jit(lambda running, load, j: running)
        self.store = self.store_zeros = self.each([])
        if terms.stored:
            k = positions.get(Role.STORED, OUT)
            target = accesses[k], addressing(k, accesses[k]._replace(way="wide"))
            add = adder(terms.stored, terms.form, self.elements, arithmetic, zeros)
            self.store = self._storer(*target, add)
            zero = arithmetic.real(0)
            self.store_zeros = self._storer(*target, jit(lambda _, load, j: zero))

    def _storer(self, target: Access, address: Function, add: Function) -> Function:
        jit, real, width = self._arithmetic.jit, self._arithmetic.real, self._width
        write = blocks.writer(target.dtype, width, self._arithmetic, target.streamed)
        start = nothing(self.elements, self._arithmetic)

        @jit
        def compute(j: Any, values: Any, load: Any) -> None:
            values[j] = add(start, load, j)

        compute_all = intrinsics.unrolled(width, compute)

        def store(load: Any, where: Any) -> None:
            values = intrinsics.registers(width, real)
            compute_all((values, load))
            write(address(where, 0), values, 0)

        return jit(store)

    def if_wanted(self, action: Function, otherwise: Function | None = None) -> Function:
        """One of two functions of (load, where). Without a mask, the second is not compiled."""
        wanted, otherwise = self.wanted, otherwise or self.each([])

        def choose(load: Any, where: Any) -> None:
            if wanted(load):
                action(load, where)
            else:
                otherwise(load, where)

        return self._arithmetic.jit(choose) if self._masked else action

    def subtotal(self, add: Function) -> Function:
        """subtotal(load) -> the sum of its terms."""
        real = self._arithmetic.real

        @self._arithmetic.jit
        def add_term(j: Any, total: Any, load: Any) -> None:
            total[0] = add(total[0], load, j)

        add_terms = intrinsics.unrolled(self._width, add_term)

        def subtotal(load: Any) -> Any:
            total = intrinsics.registers(1, real)
            total[0] = real(-0.0)  # unlike 0.0, adding it is no instruction
            add_terms((total, load))
            return total[0]

        return self._arithmetic.jit(subtotal)

    def counter(self, terms: int) -> Function:
        """count(load) -> the total weight of the so many terms that a load adds to one sum."""
        weight, times = self.elements[Role.WEIGHT], self._arithmetic.real(terms)
        if self.repeats_weight:
            return self._arithmetic.jit(lambda load: weight(load, 0) * times)
        return self.subtotal(self.adders[1])

    def each(self, actions: Iterable[Function]) -> Function:
        """Functions of two arguments, in turn."""

        def both(first: Function, second: Function) -> Function:
            def in_turn(load: Any, where: Any) -> None:
                first(load, where)
                second(load, where)

            return self._arithmetic.jit(in_turn)

        return functools.reduce(both, [*actions] or [_idle(self._arithmetic)])


@functools.cache
def _idle(arithmetic: CudaArithmetic) -> Function:
    return arithmetic.jit(lambda load, where: None)


def at_addresses(
    accesses: Sequence[Access], width: int, terms: Terms, arithmetic: CudaArithmetic
) -> Operands:
    """For operands that each take one load, and a kernel that gives its address as `where`."""
    given = arithmetic.jit(lambda address, j: address)
    return Operands(accesses, width, lambda k, access: given, terms, arithmetic)


def one_at_a_time(
    accesses: Iterable[Access], addressing: Addressing, terms: Terms, arithmetic: CudaArithmetic
) -> Function:
    """add(running, where, scale) sums and stores one element, for those that fill no whole load."""
    singly = [Access(access.role, access.dtype, "repeat") for access in accesses]
    one = Operands(singly, 1, addressing, terms, arithmetic)
    length, wanted, add, load_weight = one.words, one.wanted, one.add, one.load_weight
    load_rest, store = one.load_rest, one.if_wanted(one.store, one.store_zeros)

    def add_element(running: Any, where: Any, scale: Any) -> Any:
        words = intrinsics.registers(length, np.int32)
        load = Load(words, 0, words, 0, scale)
        load_weight(load, where)
        load_rest(load, where)
        store(load, where)
        return add(running, load, 0) if wanted(load) else running

    return arithmetic.jit(add_element)
