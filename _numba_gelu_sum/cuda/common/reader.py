"""Reads one operand into registers.

For each load of `width` elements of x, an operand is read in the cheapest way that it allows:

    wide     its elements are adjacent and aligned: one load, or a few if they are larger than x's
    shifted  they are adjacent half elements, not aligned: a load for each word, and then a shift
    repeat   they are all the same element: one load
    pair     it is constant along rows, and a load may run from one into the next: two loads
    straddle they are adjacent, but may jump to the next row: a gather with cheaper addresses
    gather   anything else: one load for each
    staged   as wide, from shared memory

What is read waits in 32-bit registers, as it came, until its term is computed.
"""

from typing import Any, NamedTuple

import numpy as np

from ...core.operands import ITEMSIZE, PACKET
from ...numerics.lowering import Function
from ..launches import Access
from . import intrinsics
from .intrinsics import CudaArithmetic


class Load(NamedTuple):
    """The registers that hold the operands of one load of x."""

    held: Any  # an array, for the operands that are constant along the sum
    lane: Any  # whose share of it
    words: Any  # an array, for the others
    number: Any  # which load's share of that
    scale: Any = 0  # of a stored term


class Reader:
    """How one operand's share of a load is fetched, and lies in registers."""

    def __init__(self, access: Access, width: int, arithmetic: CudaArithmetic) -> None:
        self.access, self.arithmetic, self.size = access, arithmetic, ITEMSIZE[access.dtype]
        together, repeated = access.way in ("wide", "shifted", "staged"), access.way == "repeat"
        self.part_elements = min(width, PACKET // self.size) if together else 1
        self.parts = 1 if repeated else width // self.part_elements
        self.part_registers = max(1, self.part_elements * self.size // 4)
        self.registers = self.parts * self.part_registers
        if access.way == "pair":  # its first and last elements, and then the first one's count
            self.parts, self.registers = 2, 2 * self.part_registers + 1
        if access.way == "shifted":
            self.registers += 1
        self.part_step = width - 1 if access.way == "pair" else self.part_elements
        self.spacing = 0 if repeated else self.size if together else max(self.size, 4)  # in bytes

    def take_registers(self, first: int, group: int) -> None:
        """Take the registers from `first` on, in each `group` that a lane or a load has."""
        if self.access.held:
            self.find = self.arithmetic.jit(lambda load: (load.held, load.lane * group + first))
        else:
            self.find = self.arithmetic.jit(lambda load: (load.words, load.number * group + first))

    def loader(self, address: Function) -> Function:
        find, elements, registers = self.find, self.part_step, self.part_registers
        _, dtype, way, _, streamed = self.access
        fetch = intrinsics.loader(dtype, self.part_elements, way == "staged", streamed=streamed)

        @self.arithmetic.jit
        def load_part(k: Any, load: Any, where: Any) -> None:
            words, at = find(load)
            fetch(address(where, k * elements), words, at + k * registers)

        load_parts = intrinsics.unrolled(self.parts, load_part)
        return self.arithmetic.jit(lambda load, where: load_parts((load, where)))

    def shifter(self, address: Function) -> tuple[Function, Function]:
        """(start, settle), instead of a `loader`. Only the second waits for memory.

        Elements that start in the middle of a word have a lone one at either end.
        """
        find, jit, last = self.find, self.arithmetic.jit, self.registers - 1
        load_one, load_two = (intrinsics.loader(self.access.dtype, n) for n in (1, 2))
        join = intrinsics.join_halves

        def start(load: Any, where: Any) -> None:
            (words, at), aligned = find(load), address(where, 0) & -4
            if address(where, 0) & 2:
                load_one(aligned + 2, words, at)
                load_one(aligned + 4 * last, words, at + last)
            else:
                load_two(aligned, words, at)
            for k in range(1, last):
                load_two(aligned + 4 * k, words, at + k)

        def settle(load: Any, where: Any) -> None:
            words, at = find(load)
            if address(where, 0) & 2:
                words[at] = join(np.int32(words[at] << 16), words[at + 1])
                for k in range(1, last):
                    words[at + k] = join(words[at + k], words[at + k + 1])

        return jit(start), jit(settle)

    def row_counter(self, left_in_row: Function) -> Function:
        find, last = self.find, self.registers - 1

        def count(load: Any, where: Any) -> None:
            words, at = find(load)
            words[at + last] = left_in_row(where)

        return self.arithmetic.jit(count)

    def element(self) -> Function:
        find, spacing, long = self.find, self.spacing, self.size == 8
        decode = self.arithmetic.decoder(self.access.dtype)

        def element(load: Any, j: Any) -> Any:
            words, at = find(load)
            at += j * spacing >> 2
            if long:
                return decode(np.int64(np.uint32(words[at])) | words[at + 1] << 32)
            return decode(words[at] >> 8 * (j * spacing & 3))

        loaded, last = self.arithmetic.jit(element), self.registers - 1
        if self.access.way != "pair":
            return loaded

        def one_of_two(load: Any, j: Any) -> Any:
            (words, at), first, second = find(load), loaded(load, 0), loaded(load, 1)
            return first if j < words[at + last] else second

        return self.arithmetic.jit(one_of_two)

    def any_nonzero(self, element: Function) -> Function:
        find, registers, zero = self.find, self.parts * self.part_registers, self.arithmetic.real(0)
        if self.access.way == "repeat":
            return self.arithmetic.jit(lambda load: element(load, 0) != zero)

        def any_nonzero(load: Any) -> Any:
            (words, at), bits = find(load), np.int32(0)
            for k in range(registers):
                bits = np.int32(bits | words[at + k])
            return bits != 0

        return self.arithmetic.jit(any_nonzero)
