"""The two bodies of the general kernel's loop. Each is add(recent, starts, plan, walk).

It adds terms to recent[0] and, for a job that counts them, their weights to recent[1]. A walk is
(the first step, the distance to the next, the end).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.jobs import X
from ...core.operands import FLOATS, ITEMSIZE, Role
from ...numerics.lowering import Function
from ...numerics.terms import adder
from ..common import intrinsics
from ..common.intrinsics import FIRST_STRIDE, CudaArithmetic
from ..launches import Variant
from .plan import BATCH_DTYPES, DTYPES, FIELD_BITS, REPERTOIRES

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


def _neutral(read: Sequence[Role], real: Any) -> tuple[Any, ...]:
    """What stands in for each operand if the job lacks it, and changes nothing."""
    return tuple(real(0 if role in _ADDED else 1) for role in read)


def _element(first: int, arithmetic: CudaArithmetic) -> Function:
    return arithmetic.jit(lambda values, j: values[first + j])


def step_adder(variant: Variant, write_as: Function, arithmetic: CudaArithmetic) -> Function:
    """For one step of any term, from operands of any dtype."""
    real, jit, switch = arithmetic.real, arithmetic.jit, intrinsics.switch
    (terms, read, _), stored_at = REPERTOIRES[variant.terms.summed], variant.position(Role.STORED)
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
    neutral = _neutral(read, real)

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

    elements = {role: _element(k, arithmetic) for k, role in enumerate((*read, Role.SCALE))}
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


def batch_adder(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    """For `depth` steps, whose loads are in flight together and share their branches on dtypes."""
    real, jit, index = arithmetic.real, arithmetic.jit, intrinsics.integer(variant.index_bits)
    (term,), read, depth = REPERTOIRES[variant.terms.summed]
    length, weight_at = len(read) * depth, read.index(Role.WEIGHT)
    room, field_of, bits, neutral = (
        2 * length,
        field(arithmetic),
        _bits(arithmetic),
        _neutral(read, real),
    )

    def loader(dtype: str) -> Function:
        load_one = intrinsics.loader(dtype, 1)

        def load_steps(k: Any, plan: Any, starts: Any, walk: Any, words: Any) -> None:
            (step, hop, end), stride = walk, plan.reduced[0][FIRST_STRIDE + k]
            for d in range(depth):
                if index(step + d * hop) < end:
                    address = intrinsics.advance(starts[k], index(step + d * hop), stride)
                    load_one(address, words, 2 * (k * depth + d))

        return jit(load_steps)

    def decoder(dtype: str) -> Function:
        decode_one = arithmetic.decoder(dtype)

        def decode_steps(k: Any, words: Any, values: Any) -> None:
            for at in range(k * depth, (k + 1) * depth):
                values[at] = decode_one(bits(words, at))

        return jit(decode_steps)

    load_as = intrinsics.switch(*(loader(f"int{8 * ITEMSIZE[dtype]}") for dtype in BATCH_DTYPES))
    decode_as = intrinsics.switch(*map(decoder, BATCH_DTYPES))

    @jit
    def load(k: Any, plan: Any, starts: Any, walk: Any, words: Any) -> None:
        for at in range(2 * k * depth, 2 * (k + 1) * depth):
            words[at] = 0  # a step past the end is a term of 0
        if field_of(plan.itemsizes, k):
            load_as(field_of(plan.dtypes, k), (k, plan, starts, walk, words))

    @jit
    def decode(k: Any, plan: Any, words: Any, values: Any) -> None:
        for at in range(k * depth, (k + 1) * depth):
            values[at] = neutral[k]
        if field_of(plan.itemsizes, k):
            decode_as(field_of(plan.dtypes, k), (k, words, values))

    elements = {role: _element(k * depth, arithmetic) for k, role in enumerate(read)}
    add_term = adder(term, variant.terms.form, elements, arithmetic)

    @jit
    def add(d: Any, recent: Any, values: Any) -> None:
        recent[0] = add_term(recent[0], values, d)
        recent[1] += values[weight_at * depth + d]

    load_all, decode_all = (intrinsics.unrolled(len(read), each) for each in (load, decode))
    add_all = intrinsics.unrolled(depth, add)

    def add_batch(recent: Any, starts: Any, plan: Any, walk: Any) -> None:
        words, values = intrinsics.registers(room, np.int32), intrinsics.registers(length, real)
        load_all((plan, starts, walk, words))
        decode_all((plan, words, values))
        add_all((recent, values))

    return jit(add_batch)
