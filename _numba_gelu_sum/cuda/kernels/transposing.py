"""The kernels for an x whose result, or incoming gradient, is its transpose.

Of the two kept axes that matter, x is contiguous along the *columns*, and that *small* array along
the *rows*. A block takes a *patch* of both, and turns it in shared memory. At each step a thread
makes `lanes` narrow loads.
"""

from typing import Any

import numpy as np
from numba import cuda

from ...core.jobs import OUT, Term, X
from ...core.operands import ITEMSIZE
from ...numerics.arithmetic import Function
from ..plan import Read, Variant
from ..plan.patches import SHALLOW
from . import blocks, intrinsics
from .operands import at_addresses, given_address
from .patches import Patch


def build_forward(variant: Variant, capability: tuple[int, int]) -> Function:
    patch = Patch(variant, capability)
    corner, share_of_x, share_of_out = patch.corner, patch.share_of_x, patch.share_of_small
    arithmetic, width, outputs = patch.arithmetic, variant.width, variant.lanes * variant.width
    jit, real, advance = arithmetic.jit, arithmetic.real, intrinsics.advance
    (read_shared, write_shared), sum_size = blocks.shared_sums(arithmetic), ITEMSIZE[patch.sums]
    operands = at_addresses([Read("x", variant.source, "wide")], width, variant.term, arithmetic)
    add, write = operands.add, blocks.writer(variant.target, 1, arithmetic)

    # A batch's terms are added up apart, behind the totals, so that fewer roundings pile up in
    # those. The other types' error bounds leave room for all the terms that they get.
    apart = outputs if variant.source == "float32" and variant.depth > SHALLOW else 0
    sums = outputs + apart

    @jit
    def add_terms(place: Any, address: Any) -> None:
        totals, first = place[0], apart + place[1] * width
        for j in range(width):
            totals[first + j] = add(totals[first + j], place, j)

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
        (in_x, in_out), totals = corner(plan), cuda.local.array(sums, real)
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


def build_backward(variant: Variant, capability: tuple[int, int]) -> Function:
    patch = Patch(variant, capability)
    corner, share_of_x, share_of_incoming = patch.corner, patch.share_of_x, patch.share_of_small
    arithmetic, width, lanes = patch.arithmetic, variant.width, variant.lanes
    jit, advance = arithmetic.jit, intrinsics.advance
    _, write_shared = blocks.shared_sums(arithmetic)

    copy = Term("identity", "none", patch.sums)
    incoming = at_addresses([variant.reads[0]._replace(role="x")], 1, copy, arithmetic)
    load_incoming, value = incoming.load_rest, incoming.elements["x"]
    reads = Read("x", variant.source, "wide"), Read("incoming", patch.sums, "staged", held=True)
    operands = at_addresses(reads, width, variant.term, arithmetic, scaled=True)
    incoming_words, held_words = lanes * width * incoming.words, lanes * operands.held_words
    store = operands.storer(variant.target, width, given_address(arithmetic), operands.add)
    walk, load_held = patch.walker(operands, store, jit(lambda held: None)), operands.load_held

    @jit
    def fetch(k: Any, words: Any, plan: Any, first: Any) -> None:
        offset = share_of_incoming(k, plan.along_small)[1]
        load_incoming((words, 0, words, k), advance(first, offset, plan.small_bytes))

    @jit
    def stage(k: Any, words: Any, plan: Any) -> None:
        exists, _, staged = share_of_incoming(k, plan.along_small)
        if exists:
            write_shared(staged, value((words, 0, words, k), 0))

    fetch_all, stage_all = (intrinsics.unrolled(lanes * width, each) for each in (fetch, stage))

    def gelu_sum_transposing_backward(addresses: Any, plan: Any) -> None:
        (in_x, in_incoming), words = corner(plan), cuda.local.array(incoming_words, np.int32)
        fetch_all((words, plan, addresses[OUT + 1] + in_incoming))
        stage_all((words, plan))
        cuda.syncthreads()
        held = cuda.local.array(held_words, np.int32)
        for lane in range(lanes):
            load_held((held, lane, held, 0), share_of_x(lane, plan.along_x)[2])
        walk(held, plan, addresses[X] + in_x, addresses[OUT] + in_x)

    return gelu_sum_transposing_backward
