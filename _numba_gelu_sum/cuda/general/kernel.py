"""The general kernel. Its threads all take the same side of each branch on a dtype or a term."""

from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import X
from ...core.operands import FLOATS, Role
from ...numerics.lowering import Function
from ...numerics.terms import adder
from ..common import blocks, intrinsics
from ..common.intrinsics import FIRST_STRIDE, CudaArithmetic
from ..launches import Variant
from .plan import BARE_DEPTH, DTYPES, FIELD_BITS, REPERTOIRES, bare_dtypes

_ADDED = Role.BIAS, Role.CENTRE, Role.SHIFT  # the other operands are factors


def build(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    jit, int32, carry = arithmetic.jit, intrinsics.integer(32), arithmetic.carry()
    registers, switch = intrinsics.registers, intrinsics.switch
    (terms, read), arrays = REPERTOIRES[variant.terms.summed], len(variant.accesses)
    divisor_at, out_at, stored_at = map(variant.position, (Role.DIVISOR, Role.OUT, Role.STORED))
    first_float = (
        2 if Role.WEIGHT in read else 0
    )  # a weight, or x in a sum of those, is of any type
    length, room = len(read) + 1, 2 * max(arrays, BARE_DEPTH)  # two words for each element
    load_1, load_2, load_4, load_8 = (intrinsics.loader(f"int{n}", 1) for n in (8, 16, 32, 64))
    decode_any, decode_float = (switch(*map(arithmetic.decoder, each)) for each in (DTYPES, FLOATS))
    write_as = switch(*(blocks.writer(dtype, 1, arithmetic) for dtype in FLOATS))
    field = jit(lambda fields, k: int32(fields >> FIELD_BITS * k & (1 << FIELD_BITS) - 1))
    bits = jit(lambda words, k: np.int64(np.uint32(words[2 * k])) | words[2 * k + 1] << 32)

    @jit
    def load(address: Any, size: Any, words: Any, k: Any) -> None:
        """Start to fetch an element. Nothing waits for it until it is decoded."""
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
    def decode(plan: Any, words: Any, k: Any, absent: Any) -> Any:
        if field(plan.itemsizes, k) == 0:
            return absent
        dtype, word = field(plan.dtypes, k), (bits(words, k),)
        return decode_any(dtype, word) if k < first_float else decode_float(dtype, word)

    def element(k: int) -> Function:
        return jit(lambda values, j: values[k])

    elements = {role: element(k) for k, role in enumerate((*read, Role.SCALE))}
    add = switch(*(adder(term, variant.terms.form, elements, arithmetic) for term in terms))
    # What stands in for an operand that the job lacks, and changes nothing.
    neutral = tuple(real(0 if role in _ADDED else 1) for role in read)

    @jit
    def load_operand(k: Any, plan: Any, starts: Any, offsets: Any, words: Any) -> None:
        load(starts[k] + offsets[k], field(plan.itemsizes, k), words, k)

    @jit
    def decode_operand(k: Any, plan: Any, words: Any, values: Any) -> None:
        values[k] = decode(plan, words, k, neutral[k])

    load_all = intrinsics.unrolled(len(read), load_operand)
    decode_all = intrinsics.unrolled(len(read), decode_operand)

    @jit
    def add_step(running: Any, step: Any, starts: Any, plan: Any) -> Any:
        words, values = registers(room, np.int32), registers(length, real)
        offsets = locate(step, plan.reduced)
        load_all((plan, starts, offsets, words))
        decode_all((plan, words, values))
        values[length - 1] = plan.scale
        running = add(plan.summed, (running, values, 0))
        if field(plan.itemsizes, stored_at):
            values[X] = add(plan.stored, (real(0), values, 0))
            write_as(
                field(plan.dtypes, stored_at), (starts[stored_at] + offsets[stored_at], values, X)
            )
        return running

    def bare_adder(dtype: str) -> Function:
        load_one, decode_one = intrinsics.loader(dtype, 1), arithmetic.decoder(dtype)

        def add_steps(running: Any, x: Any, stride: Any, step: Any, hop: Any, end: Any) -> Any:
            words = registers(room, np.int32)
            for d in range(BARE_DEPTH):
                words[2 * d] = words[2 * d + 1] = 0
                if index(step + d * hop) < end:
                    load_one(intrinsics.advance(x, index(step + d * hop), stride), words, 2 * d)
            for d in range(BARE_DEPTH):
                running += decode_one(bits(words, d))
            return running

        return jit(add_steps)

    add_bare_steps = switch(*map(bare_adder, bare_dtypes(variant.terms.dtype)))
    load_divisor = intrinsics.loader(variant.terms.dtype, 1)
    add_slices = blocks.slice_adder(1, arithmetic)

    def gelu_sum_general(addresses: Any, plan: Any) -> None:
        slices = index(1 << plan.slices_log2)
        rank, group = index(cuda.threadIdx.y & (slices - 1)), cuda.threadIdx.y >> plan.slices_log2
        group = index(group + cuda.blockIdx.x * int32(cuda.blockDim.y >> plan.slices_log2))
        slot = index(group * cuda.blockDim.x + cuda.threadIdx.x)
        offsets = locate(min(slot, index(plan.slots - 1)), plan.kept)
        starts, words = registers(arrays, np.int64), registers(room, np.int32)
        for k in range(arrays):
            starts[k] = addresses[k] + offsets[k]
        if field(plan.itemsizes, divisor_at):
            load_divisor(starts[divisor_at], words, 2 * divisor_at)

        first = index(cuda.blockIdx.y * plan.part_steps)
        end = min(index(first + plan.part_steps), plan.steps)
        step, total, recent = index(first + rank) if slot < plan.slots else end, real(0), real(0)
        if plan.bare_loop >= 0:
            stride = plan.reduced[0][FIRST_STRIDE + X]
            while step < end:
                recent = add_bare_steps(
                    plan.bare_loop, (recent, starts[X], stride, step, slices, end)
                )
                total, recent = carry(total, recent)
                step = index(step + BARE_DEPTH * slices)
        while step < end:
            total, recent = carry(total, add_step(recent, step, starts, plan))
            step = index(step + slices)

        sums = registers(1, real)
        sums[0] = total + recent
        add_slices(sums, slices)
        if rank == 0 and slot < plan.slots:
            divisor = decode(plan, words, divisor_at, plan.divisor)
            sums[0] = plan.empty if sums[0] == divisor == 0 else sums[0] / divisor * plan.repeats
            out = starts[out_at] + cuda.blockIdx.y * plan.part_stride
            write_as(field(plan.dtypes, out_at), (out, sums, 0))

    return gelu_sum_general
