"""The two transposing kernels: for the sums, and for x's gradient."""

from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import OUT, X, bare_sum
from ...core.operands import Role, accumulator
from ...numerics.lowering import Function
from ..common import blocks, intrinsics
from ..common.intrinsics import CudaArithmetic
from ..common.operands import at_addresses
from ..common.reader import Load
from ..launches import Access, Variant
from .threads import Patch


def build_forward(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    patch = Patch(variant, arithmetic)
    corner, share_of_x, share_of_out = patch.corner, patch.share_of_x, patch.share_of_small
    width, outputs = variant.width, variant.lanes * variant.width
    jit, real, advance = arithmetic.jit, arithmetic.real, intrinsics.advance
    (read_shared, write_shared), sum_size = blocks.shared_sums(arithmetic), np.dtype(real).itemsize
    operands = at_addresses(variant.accesses, width, variant.terms, arithmetic)
    add, write = operands.add, blocks.writer(variant.target, 1, arithmetic)

    # A batch's terms are added up apart, behind the totals, so that fewer roundings pile up in
    # those. The other types' error bounds leave room for all the terms that they get.
    apart = outputs if variant.source == "float32" else 0
    sums = outputs + apart

    @jit
    def add_terms(load: Any, address: Any) -> None:
        totals, first = load.held, apart + load.lane * width
        for j in range(width):
            totals[first + j] = add(totals[first + j], load, j)

    @jit
    def carry(totals: Any) -> None:
        for k in range(apart):
            totals[k] += totals[apart + k]
            totals[apart + k] = real(0)

    @jit
    def stage(lane: Any, totals: Any, plan: Any) -> None:
        exists, _, staged = share_of_x(lane, plan.along_x)
        if exists:
            for j in range(width):
                write_shared(staged + j * sum_size, totals[lane * width + j])

    @jit
    def store(k: Any, totals: Any, plan: Any, out: Any) -> None:
        _, offset, staged = share_of_out(k, plan.along_small)
        totals[k] = read_shared(staged)
        write(advance(out, offset, plan.small_bytes), totals, k)

    walk = patch.walker(operands, add_terms, carry)
    stage_all = intrinsics.unrolled(variant.lanes, stage)
    store_all = intrinsics.unrolled(outputs, store)

    def gelu_sum_transposing(addresses: Any, plan: Any) -> None:
        (in_x, in_out), totals = corner(plan), intrinsics.registers(sums, real)
        for k in range(sums):
            totals[k] = real(0)
        # The planner keeps this short enough to need no compensation.
        walk(totals, plan, addresses[X] + in_x, 0)
        if plan.factor != real(1) or plan.divisor != real(1):
            for k in range(outputs):
                totals[k] = totals[k] / plan.divisor * plan.factor
        stage_all((totals, plan))
        cuda.syncthreads()
        store_all((totals, plan, addresses[OUT] + in_out))

    return gelu_sum_transposing


def build_backward(variant: Variant, arithmetic: CudaArithmetic) -> Function:
    patch = Patch(variant, arithmetic)
    corner, share_of_x, share_of_incoming = patch.corner, patch.share_of_x, patch.share_of_small
    width, lanes, sums_dtype = variant.width, variant.lanes, accumulator(variant.terms.dtype)
    jit, advance = arithmetic.jit, intrinsics.advance
    _, write_shared = blocks.shared_sums(arithmetic)

    # The incoming gradient is copied to shared memory, and then held as an operand from there.
    (x, out, given), incoming_at = variant.accesses, variant.position(Role.INCOMING)
    incoming = at_addresses([given._replace(role=Role.X)], 1, bare_sum(sums_dtype), arithmetic)
    load_incoming, value = incoming.load_rest, incoming.elements[Role.X]
    staged = Access(Role.INCOMING, sums_dtype, "staged", held=True)
    operands = at_addresses([x, out, staged], width, variant.terms, arithmetic)
    incoming_words, held_words = lanes * width * incoming.words, lanes * operands.held_words
    walk = patch.walker(operands, operands.store, jit(lambda held: None))
    load_held = operands.load_held

    @jit
    def fetch(k: Any, words: Any, plan: Any, first: Any) -> None:
        offset = share_of_incoming(k, plan.along_small)[1]
        load_incoming(Load(words, 0, words, k), advance(first, offset, plan.small_bytes))

    @jit
    def stage(k: Any, words: Any, plan: Any) -> None:
        exists, _, staged = share_of_incoming(k, plan.along_small)
        if exists:
            write_shared(staged, value(Load(words, 0, words, k), 0))

    fetch_all, stage_all = (intrinsics.unrolled(lanes * width, each) for each in (fetch, stage))

    def gelu_sum_transposing_backward(addresses: Any, plan: Any) -> None:
        (in_x, in_incoming), words = corner(plan), intrinsics.registers(incoming_words, np.int32)
        fetch_all((words, plan, addresses[incoming_at] + in_incoming))
        stage_all((words, plan))
        cuda.syncthreads()
        held = intrinsics.registers(held_words, np.int32)
        for lane in range(lanes):
            load_held(Load(held, lane, held, 0), share_of_x(lane, plan.along_x)[2])
        walk(held, plan, addresses[X] + in_x, addresses[OUT] + in_x)

    return gelu_sum_transposing_backward
