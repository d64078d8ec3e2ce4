"""Reads a job's operands, one load of x at a time, and adds up their terms.

For each load of `width` elements of x, an operand is read in the cheapest way that it allows:

    wide     its elements are adjacent and aligned: one load, or a few if they are larger than x's
    repeat   they are all the same element: one load
    pair     it is constant along rows, and a load may run from one into the next: two loads
    gather   anything else: one load for each
    staged   as wide, from shared memory

What is read waits in 32-bit registers, as it came, until its term is computed. A *place* says
which: (held, lane, words, load). Held operands are in held[] at `lane`, and the others in words[]
at `load`.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import OUT, Term, X
from ...core.operands import ITEMSIZE, PACKET
from ...numerics import terms
from ...numerics.arithmetic import Function
from ..plan import Read
from . import blocks, intrinsics
from .intrinsics import CudaArithmetic

# (the operand's index in the job, its Read) -> address(where, j), of element j of a load.
Addressing = Callable[[int, Read], Function]


class Operands:
    """Each load_* takes (place, where), and hands `where` to the kernel's `Addressing`.

    So do the two that serve a job with a "gradient", and do nothing in any other: `store` writes
    the gradient of a load, and `store_zeros` that of one which was not `wanted`.
    """

    def __init__(
        self,
        reads: Sequence[Read],
        width: int,
        addressing: Addressing,
        term: Term,
        arithmetic: CudaArithmetic,
        scaled: bool = False,
        left_in_row: Callable[[int], Function] | None = None,
    ) -> None:
        """`reads` starts with x's. The term is `scaled` by a number that ends each place.

        For an operand k that is read in pairs, left_in_row(k)(where) counts to the end of its row.
        """
        self._arithmetic, jit = arithmetic, arithmetic.jit
        indices = {read.role: at + OUT if at else X for at, read in enumerate(reads)}
        inputs = {r.role: _Operand(r, width, arithmetic) for r in reads if r.role != "gradient"}
        self.held_words = sum(one.registers for one in inputs.values() if one.read.held)
        self.words = sum(one.registers for one in inputs.values()) - self.held_words

        loads, self.elements, used = {}, {}, {True: 0, False: 0}
        for role, operand in inputs.items():
            read = operand.read
            operand.place_at(used[read.held], self.held_words if read.held else self.words)
            used[read.held] += operand.registers
            loads[role] = operand.loader(addressing(indices[role], read))
            if left_in_row and read.way == "pair":
                counter = operand.row_counter(left_in_row(indices[role]))
                loads[role] = self._each([loads[role], counter])
            self.elements[role] = operand.element()
        if scaled:
            self.elements["scale"] = jit(lambda place, j: place[4])

        # The weight's own gradient has terms where the weight is zero.
        summed = dict(self.elements)
        if "gradient" in indices and term.function == "gelu":
            del summed["weight"]
        weight = inputs["weight"] if "weight" in summed else None
        self.wanted = weight.any_nonzero(summed["weight"]) if weight else jit(lambda place: True)
        # `wanted` is exact for a repeated weight, so that its terms need no test of their own.
        zeros = not (weight and weight.read.way == "repeat")
        self.add = terms.adder(term, summed, arithmetic, zeros)

        held = [role for role, one in inputs.items() if one.read.held]
        first = ["weight"] if weight and not weight.read.held else []
        self.weight_words = sum(inputs[role].registers for role in first)
        self.load_held = self._each(loads[role] for role in held)
        self.load_weight = self._each(loads[role] for role in first)
        self.load_rest = self._each(loads[role] for role in inputs if role not in held + first)

        self.store = self.store_zeros = self._each([])
        if "gradient" in indices:
            read = reads[indices["gradient"] - OUT]._replace(way="wide")
            address = addressing(indices["gradient"], read)
            slopes = {role: one for role, one in self.elements.items() if role != "centre"}
            add = terms.adder(term._replace(function="slope"), slopes, arithmetic, zeros)
            self.store = self.storer(read.dtype, width, address, add)
            self.store_zeros = self.storer(read.dtype, width, address, None)

    def storer(self, dtype: str, width: int, address: Function, add: Function | None) -> Function:
        """store(place, where) writes the terms that `add` gives for a load, or else zeros."""
        jit, real = self._arithmetic.jit, self._arithmetic.real
        write, term = blocks.writer(dtype, width, self._arithmetic), add or jit(lambda t, p, j: t)
        nothing = real(0.0 if "weight" in self.elements else -0.0)  # adding -0.0 is no instruction

        @jit
        def compute(j: Any, values: Any, place: Any) -> None:
            values[j] = term(nothing, place, j)

        compute_all = intrinsics.unrolled(width, compute)

        def store(place: Any, where: Any) -> None:
            values = cuda.local.array(width, real)
            compute_all((values, place))
            write(address(where, 0), values, 0)

        return jit(store)

    def subtotal(self, length: int) -> Function:
        """subtotal(place) -> the sum of the first `length` terms of a load."""
        add, real = self.add, self._arithmetic.real

        @self._arithmetic.jit
        def add_term(j: Any, total: Any, place: Any) -> None:
            total[0] = add(total[0], place, j)

        add_terms = intrinsics.unrolled(length, add_term)

        def subtotal(place: Any) -> Any:
            total = cuda.local.array(1, real)
            total[0] = real(-0.0)  # unlike 0.0, adding it is no instruction
            add_terms((total, place))
            return total[0]

        return self._arithmetic.jit(subtotal)

    def _each(self, loads: Iterable[Function]) -> Function:
        def both(first: Function, second: Function) -> Function:
            def load(place: Any, where: Any) -> None:
                first(place, where)
                second(place, where)

            return self._arithmetic.jit(load)

        return functools.reduce(both, [*loads] or [_nothing(self._arithmetic)])


@functools.cache
def _nothing(arithmetic: CudaArithmetic) -> Function:
    return arithmetic.jit(lambda place, where: None)


def one_at_a_time(
    reads: Iterable[Read],
    addressing: Addressing,
    term: Term,
    arithmetic: CudaArithmetic,
    scaled: bool,
) -> Function:
    """add(total, where, scale) -> total + one term, for the elements that fill no whole load."""
    singly = [Read(read.role, read.dtype, "repeat") for read in reads]
    one = Operands(singly, 1, addressing, term, arithmetic, scaled)
    length, wanted, add, store, store_zeros = (
        one.words,
        one.wanted,
        one.add,
        one.store,
        one.store_zeros,
    )
    load_weight, load_rest = one.load_weight, one.load_rest

    def add_element(total: Any, where: Any, scale: Any) -> Any:
        words = cuda.local.array(length, np.int32)
        place = words, 0, words, 0, scale
        load_weight(place, where)
        if not wanted(place):
            store_zeros(place, where)
            return total
        load_rest(place, where)
        store(place, where)
        return add(total, place, 0)

    return arithmetic.jit(add_element)


class _Operand:
    """How one operand's share of a load is fetched, and lies in registers."""

    def __init__(self, read: Read, width: int, arithmetic: CudaArithmetic) -> None:
        self.read, self.arithmetic, self.size = read, arithmetic, ITEMSIZE[read.dtype]
        together, repeated = read.way in ("wide", "staged"), read.way == "repeat"
        self.part_elements = min(width, PACKET // self.size) if together else 1
        self.parts = 1 if repeated else width // self.part_elements
        self.part_registers = max(1, self.part_elements * self.size // 4)
        self.registers = self.parts * self.part_registers
        if read.way == "pair":  # its first and last elements, and then the first one's count
            self.parts, self.registers = 2, 2 * self.part_registers + 1
        self.part_step = width - 1 if read.way == "pair" else self.part_elements
        self.spacing = 0 if repeated else self.size if together else max(self.size, 4)  # in bytes

    def place_at(self, first: int, group: int) -> None:
        """Take the registers from `first` on, in each `group` that a lane or a load has."""
        array, number = (0, 1) if self.read.held else (2, 3)
        self.find = self.arithmetic.jit(lambda place: (place[array], place[number] * group + first))

    def loader(self, address: Function) -> Function:
        find, elements, registers = self.find, self.part_step, self.part_registers
        load = intrinsics.loader(
            self.read.dtype, self.part_elements, shared=self.read.way == "staged"
        )

        @self.arithmetic.jit
        def load_part(k: Any, place: Any, where: Any) -> None:
            words, at = find(place)
            load(address(where, k * elements), words, at + k * registers)

        load_parts = intrinsics.unrolled(self.parts, load_part)
        return self.arithmetic.jit(lambda place, where: load_parts((place, where)))

    def row_counter(self, left_in_row: Function) -> Function:
        find, last = self.find, self.registers - 1

        def count(place: Any, where: Any) -> None:
            words, at = find(place)
            words[at + last] = left_in_row(where)

        return self.arithmetic.jit(count)

    def element(self) -> Function:
        find, spacing, long = self.find, self.spacing, self.size == 8
        decode = self.arithmetic.decoder(self.read.dtype)

        def element(place: Any, j: Any) -> Any:
            words, at = find(place)
            at += j * spacing >> 2
            if long:
                return decode(np.int64(np.uint32(words[at])) | words[at + 1] << 32)
            return decode(words[at] >> 8 * (j * spacing & 3))

        loaded, last = self.arithmetic.jit(element), self.registers - 1
        if self.read.way != "pair":
            return loaded

        def one_of_two(place: Any, j: Any) -> Any:
            (words, at), first, second = find(place), loaded(place, 0), loaded(place, 1)
            return first if j < words[at + last] else second

        return self.arithmetic.jit(one_of_two)

    def any_nonzero(self, element: Function) -> Function:
        find, registers, zero = self.find, self.parts * self.part_registers, self.arithmetic.real(0)
        if self.read.way == "repeat":
            return self.arithmetic.jit(lambda place: element(place, 0) != zero)

        def any_nonzero(place: Any) -> Any:
            (words, at), bits = find(place), np.int32(0)
            for k in range(registers):
                bits = np.int32(bits | words[at + k])
            return bits != 0

        return self.arithmetic.jit(any_nonzero)
