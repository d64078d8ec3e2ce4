"""Reads a job's operands, one load of x at a time, and adds up their terms.

`reader` has the ways to read one, and says what a *place* is.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import OUT, Term, X
from ...numerics import terms
from ...numerics.arithmetic import Function
from ..plan import Read
from . import blocks, intrinsics
from .intrinsics import CudaArithmetic
from .reader import Reader

# (the operand's index in the job, its Read) -> address(where, j), of element j of a load.
Addressing = Callable[[int, Read], Function]


class Operands:
    """Each load_* takes (place, where), and hands `where` to the kernel's `Addressing`.

    So does `settle`, which must come between `load_rest` and the use of a shifted operand.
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
        inputs = {r.role: Reader(r, width, arithmetic) for r in reads if r.role != "gradient"}
        self.held_words = sum(one.registers for one in inputs.values() if one.read.held)
        self.words = sum(one.registers for one in inputs.values()) - self.held_words

        loads, settles, self.elements, used = {}, [], {}, {True: 0, False: 0}
        for role, operand in inputs.items():
            read = operand.read
            operand.place_at(used[read.held], self.held_words if read.held else self.words)
            used[read.held] += operand.registers
            address = addressing(indices[role], read)
            if read.way == "shifted":
                loads[role], settle = operand.shifter(address)
                settles.append(settle)
            else:
                loads[role] = operand.loader(address)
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
        self.settle = self._each(settles)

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
        write = blocks.writer(dtype, width, self._arithmetic)
        term = add or jit(lambda total, place, j: real(0))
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


@functools.cache
def given_address(arithmetic: CudaArithmetic) -> Function:
    """The address of a load or store, where the kernel gives just that as `where`."""
    return arithmetic.jit(lambda address, j: address)


def at_addresses(
    reads: Sequence[Read], width: int, term: Term, arithmetic: CudaArithmetic, scaled: bool = False
) -> Operands:
    """For operands that each take one load, and a kernel that gives its address as `where`."""
    address = given_address(arithmetic)
    return Operands(reads, width, lambda k, read: address, term, arithmetic, scaled)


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
    length, wanted, add = one.words, one.wanted, one.add
    load_weight, load_rest = one.load_weight, one.load_rest
    store, store_zeros = one.store, one.store_zeros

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
