"""How kernels read their operands, and sum or store their terms, one load at a time.

A *load* is `width` elements of x, and the matching elements of the other operands. Each operand is
read in the cheapest mode that its layout allows:

    wide      adjacent, aligned elements: one instruction, or a few if they are larger than x's
    shifted   adjacent half elements, not aligned: an instruction for each word, and then a shift
    repeat    the same element throughout: one instruction
    pair      constant along rows, where a load may run from one row into the next: two instructions
    straddle  adjacent elements that may jump to the next row: a gather with cheaper addresses
    gather    anything else: an instruction for each element
    staged    as wide, but from shared memory

What is read waits, undecoded, in 32-bit registers (*words*) until its term is computed. `where` is
a kernel's own description of a load's position, which only its `Addressing` looks into.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.jobs import OUT, Terms
from ...core.layout import ITEMSIZE, VECTOR_BYTES, Role
from ...numerics import Function, Index, Real, Registers
from ...numerics.terms import adder, nothing
from ..launches import Access
from . import blocks, intrinsics
from .intrinsics import CudaArithmetic


class Load(NamedTuple):
    """The registers that hold the operands of one load of x."""

    invariant: Registers  # the words of the operands that are constant along the sum
    item: Index  # which of the thread's items this is, and so which group of `invariant`
    words: Registers  # the words of the other operands
    number: Index  # which of the loads in flight this is, and so which group of `words`
    alpha: Real = 0  # the factor of a stored term


# Given an operand's position and access, this builds address(where, j) for element j of a load.
Addressing = Callable[[int, Access], Function]
_READ = {Role.X, Role.WEIGHT, Role.BIAS, Role.GRAD_OUTPUT, Role.WEIGHT_SUM, Role.MEAN}
_READ |= {Role.SCALE, Role.SHIFT, Role.NORM}


class Operands:
    """Device functions that take (load, where), which a kernel calls in this order.

        load_invariants   reads, once, the operands that are constant along the sum
        load_weight       reads a weight that may mask the load
        load_rest         reads the other operands, if the load is wanted
        settle            completes a shifted operand of a wanted load
        store             writes a wanted load's stored term. `store_zeros` is for any other load

    wanted(load) is false if all its weights are zero. add(running, load, j) adds the summed term of
    element j, and `adders` has such a function for each of the job's sums.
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
        """left_in_row(k)(where) counts the elements to the end of pair-mode operand k's row.

        With `in_segments`, every load has an alpha, and none waits for its weight, as few are zero.
        """
        self._arithmetic, self._width, jit = arithmetic, width, arithmetic.jit
        positions = {access.role: k for k, access in enumerate(accesses)}
        readers = {a.role: _Reader(a, width, arithmetic) for a in accesses if a.role in _READ}
        invariant = [role for role, reader in readers.items() if reader.access.invariant]
        self.invariant_words = sum(readers[role].registers for role in invariant)
        self.words = sum(reader.registers for reader in readers.values()) - self.invariant_words

        loads, settles, self.elements, used = {}, [], {}, {True: 0, False: 0}
        for role, reader in readers.items():
            access = reader.access
            group = self.invariant_words if access.invariant else self.words
            reader.take_registers(used[access.invariant], group)
            used[access.invariant] += reader.registers
            address = addressing(positions[role], access)
            if access.mode == "shifted":
                loads[role], settle = reader.shifter(address)
                settles.append(settle)
            else:
                loads[role] = reader.loader(address)
            if left_in_row and access.mode == "pair":
                counter = reader.row_counter(left_in_row(positions[role]))
                loads[role] = self.in_turn([loads[role], counter])
            self.elements[role] = reader.element()
        if terms.stored or in_segments:
            self.elements[Role.ALPHA] = jit(lambda load, j: load.alpha)

        mask = readers.get(Role.WEIGHT) if terms.maskable and not in_segments else None
        self._masked = mask is not None
        self.wanted = mask.any_nonzero(self.elements[Role.WEIGHT]) if mask else jit(lambda _: True)
        # `wanted` is exact for a repeated weight, so its terms need no test of their own.
        self.repeats_weight = bool(mask and mask.access.mode == "repeat")
        zeros = not self.repeats_weight
        first = [Role.WEIGHT] if mask and not mask.access.invariant else []
        self.weight_words = sum(readers[role].registers for role in first)
        self.load_invariants = self.in_turn(loads[role] for role in invariant)
        self.load_weight = self.in_turn(loads[role] for role in first)
        rest = [loads[role] for role in readers if role not in invariant + first]
        self.load_rest = self.if_wanted(self.in_turn(rest))
        self.settle = self.in_turn(settles)

        self.adders = [
            adder(term, terms.approximate, self.elements, arithmetic, zeros) for term in terms.sums
        ]
        self.add = self.adders[0] if self.adders else jit(lambda running, load, j: running)
        self.store = self.store_zeros = self.in_turn([])
        if terms.stored:
            k = positions.get(Role.STORED, OUT)
            target = accesses[k], addressing(k, accesses[k]._replace(mode="wide"))
            add = adder(terms.stored, terms.approximate, self.elements, arithmetic, zeros)
            self.store = self._storer(*target, add)
            zero = arithmetic.real(0)
            self.store_zeros = self._storer(*target, jit(lambda _, load, j: zero))

    def _storer(self, target: Access, address: Function, add: Function) -> Function:
        jit, real, width = self._arithmetic.jit, self._arithmetic.real, self._width
        write = blocks.writer(target.dtype, width, self._arithmetic, target.streamed)
        start = nothing(self.elements, self._arithmetic)

        @jit
        def compute(j: Index, values: Registers, load: Load) -> None:
            values[j] = add(start, load, j)

        compute_all = intrinsics.unrolled(width, compute)

        def store(load: Load, where: Any) -> None:
            values = intrinsics.registers(width, real)
            compute_all((values, load))
            write(address(where, 0), values, 0)

        return jit(store)

    def if_wanted(self, action: Function, otherwise: Function | None = None) -> Function:
        """Call `action` for a wanted load, else `otherwise`. With no mask, this is `action`."""
        wanted, otherwise = self.wanted, otherwise or self.in_turn([])

        def choose(load: Load, where: Any) -> None:
            if wanted(load):
                action(load, where)
            else:
                otherwise(load, where)

        return self._arithmetic.jit(choose) if self._masked else action

    def subtotal(self, add: Function) -> Function:
        """subtotal(load) -> the sum of its terms."""
        real = self._arithmetic.real

        @self._arithmetic.jit
        def add_term(j: Index, total: Registers, load: Load) -> None:
            total[0] = add(total[0], load, j)

        add_terms = intrinsics.unrolled(self._width, add_term)

        def subtotal(load: Load) -> Real:
            total = intrinsics.registers(1, real)
            total[0] = real(-0.0)  # Adding -0.0 takes no instruction, unlike adding 0.0.
            add_terms((total, load))
            return total[0]

        return self._arithmetic.jit(subtotal)

    def counter(self, terms: int) -> Function:
        """count(load) -> the total weight of the `terms` terms that a load adds to one sum."""
        weight, times = self.elements[Role.WEIGHT], self._arithmetic.real(terms)
        if self.repeats_weight:
            return self._arithmetic.jit(lambda load: weight(load, 0) * times)
        return self.subtotal(self.adders[1])

    def in_turn(self, actions: Iterable[Function]) -> Function:
        """One function of two arguments that calls all of these in turn."""

        def both(first: Function, second: Function) -> Function:
            def in_turn(load: Any, where: Any) -> None:
                first(load, where)
                second(load, where)

            return self._arithmetic.jit(in_turn)

        return functools.reduce(both, [*actions] or [_idle(self._arithmetic)])


def at_addresses(
    accesses: Sequence[Access], width: int, terms: Terms, arithmetic: CudaArithmetic
) -> Operands:
    """`Operands` that each take one instruction, and whose `where` is simply their address."""
    given = arithmetic.jit(lambda address, j: address)
    return Operands(accesses, width, lambda k, access: given, terms, arithmetic)


def one_at_a_time(
    accesses: Iterable[Access], addressing: Addressing, terms: Terms, arithmetic: CudaArithmetic
) -> Function:
    """add(running, where, alpha) sums and stores one leftover element that is in no whole load."""
    scalars = [Access(access.role, access.dtype, "repeat") for access in accesses]
    operands = Operands(scalars, 1, addressing, terms, arithmetic)
    length, wanted, add = operands.words, operands.wanted, operands.add
    load_weight, load_rest = operands.load_weight, operands.load_rest
    store = operands.if_wanted(operands.store, operands.store_zeros)

    def add_element(running: Real, where: Any, alpha: Real) -> Real:
        words = intrinsics.registers(length, np.int32)
        load = Load(words, 0, words, 0, alpha)
        load_weight(load, where)
        load_rest(load, where)
        store(load, where)
        return add(running, load, 0) if wanted(load) else running

    return arithmetic.jit(add_element)


class _Reader:
    """Builds the device functions for one operand. A *fetch* is one load instruction."""

    def __init__(self, access: Access, width: int, arithmetic: CudaArithmetic) -> None:
        self.access, self.arithmetic, self.size = access, arithmetic, ITEMSIZE[access.dtype]
        adjacent, repeated = access.mode in ("wide", "shifted", "staged"), access.mode == "repeat"
        self.fetch_elements = min(width, VECTOR_BYTES // self.size) if adjacent else 1
        self.fetches = 1 if repeated else width // self.fetch_elements
        self.fetch_registers = max(1, self.fetch_elements * self.size // 4)
        self.registers = self.fetches * self.fetch_registers
        if access.mode == "pair":  # It keeps its first and last elements, and the first's count.
            self.fetches, self.registers = 2, 2 * self.fetch_registers + 1
        if access.mode == "shifted":
            self.registers += 1
        self.fetch_spacing = width - 1 if access.mode == "pair" else self.fetch_elements
        # This is the distance in bytes between elements once they are in registers.
        self.stride = 0 if repeated else self.size if adjacent else max(self.size, 4)

    def take_registers(self, first: int, group: int) -> None:
        """Set find(load) -> (words, index): word `first` of an item's or a load's `group` words."""
        jit = self.arithmetic.jit
        if self.access.invariant:
            self.find = jit(lambda load: (load.invariant, load.item * group + first))
        else:
            self.find = jit(lambda load: (load.words, load.number * group + first))

    def loader(self, address: Function) -> Function:
        find, elements, registers = self.find, self.fetch_spacing, self.fetch_registers
        _, dtype, mode, _, streamed = self.access
        fetch = intrinsics.loader(dtype, self.fetch_elements, mode == "staged", streamed=streamed)

        @self.arithmetic.jit
        def fetch_one(k: Index, load: Load, where: Any) -> None:
            words, at = find(load)
            fetch(address(where, k * elements), words, at + k * registers)

        fetch_all = intrinsics.unrolled(self.fetches, fetch_one)
        return self.arithmetic.jit(lambda load, where: fetch_all((load, where)))

    def shifter(self, address: Function) -> tuple[Function, Function]:
        """(start, settle), which replace `loader` in shifted mode. Only `settle` waits for memory.

        A load that starts in the middle of a word has a lone element at either end.
        """
        find, jit, last = self.find, self.arithmetic.jit, self.registers - 1
        load_one, load_two = (intrinsics.loader(self.access.dtype, n) for n in (1, 2))
        join = intrinsics.join_halves

        def start(load: Load, where: Any) -> None:
            (words, at), aligned = find(load), address(where, 0) & -4
            if address(where, 0) & 2:
                load_one(aligned + 2, words, at)
                load_one(aligned + 4 * last, words, at + last)
            else:
                load_two(aligned, words, at)
            for k in range(1, last):
                load_two(aligned + 4 * k, words, at + k)

        def settle(load: Load, where: Any) -> None:
            words, at = find(load)
            if address(where, 0) & 2:
                words[at] = join(np.int32(words[at] << 16), words[at + 1])
                for k in range(1, last):
                    words[at + k] = join(words[at + k], words[at + k + 1])

        return jit(start), jit(settle)

    def row_counter(self, left_in_row: Function) -> Function:
        """count(load, where) notes how many elements of a pair-mode load lie in its first row."""
        find, last = self.find, self.registers - 1

        def count(load: Load, where: Any) -> None:
            words, at = find(load)
            words[at + last] = left_in_row(where)

        return self.arithmetic.jit(count)

    def element(self) -> Function:
        """element(load, j) -> element j of this operand, as a real."""
        find, stride, long = self.find, self.stride, self.size == 8
        decode = self.arithmetic.decoder(self.access.dtype)

        def element(load: Load, j: Index) -> Real:
            words, at = find(load)
            at += j * stride >> 2
            if long:
                return decode(np.int64(np.uint32(words[at])) | words[at + 1] << 32)
            return decode(words[at] >> 8 * (j * stride & 3))

        loaded, last = self.arithmetic.jit(element), self.registers - 1
        if self.access.mode != "pair":
            return loaded

        def one_of_two(load: Load, j: Index) -> Real:
            (words, at), first, second = find(load), loaded(load, 0), loaded(load, 1)
            return first if j < words[at + last] else second

        return self.arithmetic.jit(one_of_two)

    def any_nonzero(self, element: Function) -> Function:
        find, registers = self.find, self.fetches * self.fetch_registers
        zero = self.arithmetic.real(0)
        if self.access.mode == "repeat":
            return self.arithmetic.jit(lambda load: element(load, 0) != zero)

        def any_nonzero(load: Load) -> bool:
            (words, at), bits = find(load), np.int32(0)
            for k in range(registers):
                bits = np.int32(bits | words[at + k])
            return bits != 0

        return self.arithmetic.jit(any_nonzero)


@functools.cache
def _idle(arithmetic: CudaArithmetic) -> Function:
    return arithmetic.jit(lambda load, where: None)
