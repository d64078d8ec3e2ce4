"""The two bodies of the general kernel's loop. Each is add(recent, starts, plan, walk).

It adds terms to recent[0] and, for a job that counts them, their weights to recent[1]. A walk is
(the first step, the distance to the next, the end).
"""

from typing import Any

import numpy as np

from ...core.jobs import X
from ...core.operands import FLOATS, Role
from ...numerics.lowering import Function
from ...numerics.terms import adder
from ..common import intrinsics
from ..common.intrinsics import FIRST_STRIDE, CudaArithmetic
from ..launches import Variant
from .plan import BARE_DEPTH, DTYPES, FIELD_BITS, REPERTOIRES, bare_dtypes

_ADDED = Role.BIAS, Role.CENTRE, Role.SHIFT  # the other operands are factors


def field(arithmetic: CudaArithmetic) -> Function:
    """(a plan's `dtypes` or `itemsizes`, k) -> that of operand k."""
    int32 = intrinsics.integer(32)
    return arithmetic.jit(lambda fields, k: int32(fields >> FIELD_BITS * k & (1 << FIELD_BITS) - 1))


def _bits(arithmetic: CudaArithmetic) -> Function:
    """(words, k) -> the bits of element k. Each element has two words, whatever its size."""
    return arithmetic.jit(
        lambda words, k: np.int64(np.uint32(words[2 * k])) | words[2 * k + 1] << 32
    )


def term_adder(variant: Variant, write_as: Function, arithmetic: CudaArithmetic) -> Function:
    """For one step of any term, from operands of any dtype."""
    real, jit, switch = arithmetic.real, arithmetic.jit, intrinsics.switch
    (terms, read), stored_at = REPERTOIRES[variant.terms.summed], variant.position(Role.STORED)
    weight_at = read.index(Role.WEIGHT) if Role.WEIGHT in read else -1
    first_float = weight_at + 1  # a weight, or x in a sum of weights, is of any type
    length, room, field_of, bits = (
        len(read) + 1,
        2 * len(read),
        field(arithmetic),
        _bits(arithmetic),
    )
    load_1, load_2, load_4, load_8 = (intrinsics.loader(f"int{n}", 1) for n in (8, 16, 32, 64))
    decode_any, decode_float = (switch(*map(arithmetic.decoder, each)) for each in (DTYPES, FLOATS))
    # What stands in for an operand that the job lacks, and changes nothing.
    neutral = tuple(real(0 if role in _ADDED else 1) for role in read)

    @jit
    def load(k: Any, plan: Any, starts: Any, offsets: Any, words: Any) -> None:
        """Start to fetch an element. Nothing waits for it until it is decoded."""
        address, size = starts[k] + offsets[k], field_of(plan.itemsizes, k)
        if size & 4:
            load_4(address, words, 2 * k)
        elif size:
            if size & 2:
                load_2(address, words, 2 * k)
            elif size & 1:
                load_1(address, words, 2 * k)
            else:
                load_8(address, words, 2 * k)

    @jit
    def decode(k: Any, plan: Any, words: Any, values: Any) -> None:
        values[k] = neutral[k]
        if field_of(plan.itemsizes, k):
            dtype, word = field_of(plan.dtypes, k), (bits(words, k),)
            values[k] = decode_any(dtype, word) if k < first_float else decode_float(dtype, word)

    def element(k: int) -> Function:
        return jit(lambda values, j: values[k])

    elements = {role: element(k) for k, role in enumerate((*read, Role.SCALE))}
    add = switch(*(adder(term, variant.terms.form, elements, arithmetic) for term in terms))
    load_all, decode_all = (intrinsics.unrolled(len(read), each) for each in (load, decode))

    def add_step(recent: Any, starts: Any, plan: Any, walk: Any) -> None:
        words, values = intrinsics.registers(room, np.int32), intrinsics.registers(length, real)
        offsets = intrinsics.locate(walk[0], plan.reduced)
        load_all((plan, starts, offsets, words))
        decode_all((plan, words, values))
        values[length - 1] = plan.scale
        recent[0] = add(plan.summed, (recent[0], values, 0))
        if weight_at >= 0:
            recent[1] += values[weight_at]
        if field_of(plan.itemsizes, stored_at):
            values[X] = add(plan.stored, (real(0), values, 0))
            address = starts[stored_at] + offsets[stored_at]
            write_as(field_of(plan.dtypes, stored_at), (address, values, X))

    return jit(add_step)


def bare_adder(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    """For `BARE_DEPTH` steps that need only adding up. All their loads start before any is used."""
    index, bits, room = intrinsics.integer(variant.index_bits), _bits(arithmetic), 4 * BARE_DEPTH

    def for_dtype(dtype: str) -> Function:
        load, decode = intrinsics.loader(dtype, 1), arithmetic.decoder(dtype)
        may_count = dtype == variant.terms.dtype  # only partial sums have totals beside them

        def add_steps(recent: Any, x: Any, plan: Any, walk: Any) -> None:
            (step, hop, end), words = walk, intrinsics.registers(room, np.int32)
            stride = plan.reduced[0][FIRST_STRIDE + X]
            for d in range(BARE_DEPTH):
                words[4 * d] = words[4 * d + 1] = words[4 * d + 2] = words[4 * d + 3] = 0
                if index(step + d * hop) < end:
                    address = intrinsics.advance(x, index(step + d * hop), stride)
                    load(address, words, 4 * d)
                    if may_count and plan.counts:
                        load(address + plan.second_offset, words, 4 * d + 2)
            for d in range(2 * BARE_DEPTH):
                recent[d % 2] += decode(bits(words, d))

        return arithmetic.jit(add_steps)

    add = intrinsics.switch(*map(for_dtype, bare_dtypes(variant.terms.dtype)))
    return arithmetic.jit(
        lambda recent, starts, plan, walk: add(plan.summed, (recent, starts[X], plan, walk))
    )
