"""Reads one operand into registers.

For each load of `width` elements of x, an operand is read in the cheapest way that it allows:

    wide     its elements are adjacent and aligned: one load, or a few if they are larger than x's
    shifted  they are adjacent half elements, not aligned: a load for each word, and then a shift
    repeat   they are all the same element: one load
    pair     it is constant along rows, and a load may run from one into the next: two loads
    straddle they are adjacent, but may jump to the next row: a gather with cheaper addresses
    gather   anything else: one load for each
    staged   as wide, from shared memory

What is read waits in 32-bit registers, as it came, until its term is computed. A *place* says
which: (held, lane, words, load). Held operands are in held[] at `lane`, and the others in words[]
at `load`.
"""

from typing import Any

import numpy as np

from ...core.operands import ITEMSIZE, PACKET
from ...numerics.arithmetic import Function
from ..plan import Read
from . import intrinsics
from .intrinsics import CudaArithmetic


class Reader:
    """How one operand's share of a load is fetched, and lies in registers."""

    def __init__(self, read: Read, width: int, arithmetic: CudaArithmetic) -> None:
        self.read, self.arithmetic, self.size = read, arithmetic, ITEMSIZE[read.dtype]
        together, repeated = read.way in ("wide", "shifted", "staged"), read.way == "repeat"
        self.part_elements = min(width, PACKET // self.size) if together else 1
        self.parts = 1 if repeated else width // self.part_elements
        self.part_registers = max(1, self.part_elements * self.size // 4)
        self.registers = self.parts * self.part_registers
        if read.way == "pair":  # its first and last elements, and then the first one's count
            self.parts, self.registers = 2, 2 * self.part_registers + 1
        if read.way == "shifted":
            self.registers += 1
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

    def shifter(self, address: Function) -> tuple[Function, Function]:
        """(load, settle), in place of a `loader`. Only the second waits for memory.

        Elements that start in the middle of a word have a lone one at either end.
        """
        find, jit, last = self.find, self.arithmetic.jit, self.registers - 1
        load_one, load_two = (intrinsics.loader(self.read.dtype, n) for n in (1, 2))
        join = intrinsics.join_halves

        def load(place: Any, where: Any) -> None:
            (words, at), aligned = find(place), address(where, 0) & -4
            if address(where, 0) & 2:
                load_one(aligned + 2, words, at)
                load_one(aligned + 4 * last, words, at + last)
            else:
                load_two(aligned, words, at)
            for k in range(1, last):
                load_two(aligned + 4 * k, words, at + k)

        def settle(place: Any, where: Any) -> None:
            words, at = find(place)
            if address(where, 0) & 2:
                words[at] = join(np.int32(words[at] << 16), words[at + 1])
                for k in range(1, last):
                    words[at + k] = join(words[at + k], words[at + k + 1])

        return jit(load), jit(settle)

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
