"""The family for a dense array of short sums that whole loads do not divide evenly.

A block copies a *tile*, one stretch of x, to shared memory in 16-byte vectors. Each thread then
adds up whole outputs from there, `width` terms at a time. Other operands come straight from global
memory.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..core.jobs import OUT, Reduction, X, count
from ..core.layout import ITEMSIZE, VECTOR_BYTES, alignment, ceil_div
from ..core.symbolic import maximum, minimum
from ..numerics import Address, Function
from . import launches
from .launches import WARP, Access, Axes, Index, Int32, Launch, Real, Variant
from .tuning import Tuning

if TYPE_CHECKING:
    from .common.intrinsics import CudaArithmetic


_THREADS = 128
_MAX_SUM_BYTES = 376  # A tile holds the terms of one sum for each thread, and must fit in 48 KiB.
_BANKS_BYTES = 128  # the width of all banks of shared memory together
_LOOP_TERMS = 8  # terms in one turn of a thread's loop


# ---- The plan ----


class Arguments(NamedTuple):
    kept: Axes
    reduced: Axes
    outputs: Index
    tile_outputs: Int32
    output_bytes: Int32  # bytes of x for each output
    read_stride: Int32  # bytes from one read of an output's terms to the next
    span: Int32  # `read_stride` times the number of an output's reads
    repeats: Real
    divisor: Real
    empty: Real


def fits(job: Reduction, tuning: Tuning) -> bool:
    """Whether x is dense, its sums are short, and staging them is quicker than a sweep."""
    expected = size = ITEMSIZE[job.operands[X].dtype]
    inner, terms_bytes = launches.inner_outputs(job), job.reduced[0].size * size
    if len(job.reduced) > 1 or inner >= WARP or not size < terms_bytes <= _MAX_SUM_BYTES:
        return False
    for axis in sorted(job.kept + job.reduced, key=lambda axis: axis.strides[X]):
        if axis.size > 1 and axis.strides[X] != expected:
            return False
        expected *= axis.size
    if inner > 1:
        return inner * terms_bytes > tuning.adjacent_bytes
    # A sweep shares out rows evenly if their length is a power of two. In a tile, the threads that
    # read such rows would meet in the same banks.
    conflicts = alignment(_BANKS_BYTES, terms_bytes) // max(4, _width(job) * size)
    uneven = terms_bytes > tuning.adjacent_bytes and terms_bytes & (terms_bytes - 1) != 0
    return uneven and conflicts <= tuning.bank_conflicts


def plan(job: Reduction, tuning: Tuning) -> Launch:
    size, length = ITEMSIZE[job.operands[X].dtype], job.reduced[0].size
    inner = launches.inner_outputs(job)
    outputs, width = count(job.kept), _width(job)
    max_thread_outputs = tuning.tile_thread_bytes // (length * size)
    thread_outputs = minimum(max_thread_outputs, outputs // tuning.tile_round_outputs)
    accesses = launches.reduction_accesses(job, "staged", width, job.reduced + job.kept, True)
    tile_outputs = _THREADS * maximum(1, thread_outputs) // inner * inner
    return Launch(
        Variant(
            *("tiles", job.terms, accesses),
            width=width,
            unroll=max(1, _LOOP_TERMS // width),
            index_bits=launches.index_bits(outputs, job.kept + job.reduced, tuning),
            ranks=(len(job.kept),),
        ),
        job.operands,
        grid=(ceil_div(outputs, tile_outputs), 1),
        block=(_THREADS, 1),
        shared_bytes=tile_outputs * length * size + VECTOR_BYTES,
        arguments=Arguments(
            job.kept,
            job.reduced,
            outputs,
            tile_outputs,
            output_bytes=length * size,
            read_stride=inner * width * size,
            span=inner * length * size,
            repeats=job.repeats,
            divisor=job.divisor,
            empty=job.empty,
        ),
    )


def _width(job: Reduction) -> int:
    """The number of terms in one read of shared memory."""
    x = job.operands[X]
    size = ITEMSIZE[x.dtype]
    aligned = alignment(VECTOR_BYTES, job.reduced[0].size * size, x.misalignment)
    return aligned // size if aligned >= 8 and launches.inner_outputs(job) == 1 else 1


# ---- The kernel ----


def build(variant: Variant, arithmetic: "CudaArithmetic") -> Function:
    from numba import cuda

    from .common import blocks, intrinsics
    from .common.intrinsics import FIRST_STRIDE
    from .common.operands import Load, Operands

    source, width, size = variant.x_dtype, variant.width, ITEMSIZE[variant.x_dtype]
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    int32, unroll, edge = intrinsics.integer(32), variant.unroll, VECTOR_BYTES // size
    shared_memory, (copy, wait) = intrinsics.shared_memory(), intrinsics.vector_copier(arithmetic)
    edge_dtype = "int16" if size == 2 else "int32"  # A float64 is copied as two words.
    load_one, (_, write_shared) = intrinsics.loader(source, 1), intrinsics.shared_access(edge_dtype)

    def addressing(k: int, access: Access) -> Function:
        def in_global_memory(where: Any, j: Index) -> Address:
            _, starts, term, plan = where
            return starts[k] + int32(term + j) * plan.reduced[0][FIRST_STRIDE + k]

        return arithmetic.jit((lambda where, j: where[0]) if k == X else in_global_memory)

    operands = Operands(variant.accesses, width, addressing, variant.terms, arithmetic)
    load_weight, load_rest = operands.load_weight, operands.load_rest
    load_invariants, wanted = operands.load_invariants, operands.wanted
    subtotal, arrays = operands.subtotal(operands.add), len(variant.accesses)
    invariant_length, load_words = max(operands.invariant_words, 1), operands.words
    write = blocks.writer(variant.out_dtype, 1, arithmetic)
    scale = blocks.finisher(1, variant.terms.sums_weights, arithmetic)
    count = (
        operands.counter(width) if variant.terms.sums_weights else arithmetic.jit(lambda _: real(0))
    )

    @arithmetic.jit
    def stage(tile: Address, base: Address, first: Index, end: Index) -> None:
        """Copy bytes first to end, counted from the aligned address `base`, to the tile."""
        thread, stride = cuda.threadIdx.x, int32(cuda.blockDim.x * VECTOR_BYTES)
        body, tail = int32((first + VECTOR_BYTES - 1) & -VECTOR_BYTES), int32(end & -VECTOR_BYTES)
        at = int32(body + thread * VECTOR_BYTES)
        while at < tail:
            copy(tile + at, base + at)
            at = int32(at + stride)
        if thread < 2 * edge:  # Copy the elements before and after the whole vectors.
            at = int32(thread * size + (0 if thread < edge else max(body, tail) - VECTOR_BYTES))
            if first <= at < (min(body, end) if thread < edge else end):
                words = intrinsics.registers(2, np.int32)
                load_one(base + at, words, 0)
                write_shared(tile + at, words[0])
                if size == 8:
                    write_shared(tile + at + 4, words[1])
        wait()
        cuda.syncthreads()

    @arithmetic.jit
    def add_load(at: Address, term: Index, thread: Any) -> tuple[Real, Real]:
        """The sum and the weight of `width` terms from number `term` on, staged at address `at`."""
        invariant, starts, plan = thread
        load = Load(invariant, 0, intrinsics.registers(load_words, np.int32), 0)
        where = at, starts, term, plan
        load_weight(load, where)
        if not wanted(load):
            return real(0), real(0)
        load_rest(load, where)
        return subtotal(load), count(load)

    @arithmetic.jit
    def add_output(at: Address, stride: Index, end: Address, thread: Any) -> tuple[Real, Real]:
        """One output's sum and weight. The planner keeps it short enough to need no carries."""
        total = weights = real(0)
        term, last_whole = int32(0), int32(end - (unroll - 1) * stride)
        while at < last_whole:
            batch, batch_weights = add_load(at, term, thread)
            for k in range(1, unroll):
                more = add_load(int32(at + k * stride), int32(term + k * width), thread)
                batch, batch_weights = batch + more[0], batch_weights + more[1]
            total, weights = total + batch, weights + batch_weights
            at, term = int32(at + unroll * stride), int32(term + unroll * width)
        while unroll > 1 and at < end:
            more = add_load(at, term, thread)
            total, weights = total + more[0], weights + more[1]
            at, term = int32(at + stride), int32(term + width)
        return total, weights

    def gelu_sum_tiles(addresses: Any, plan: Arguments) -> None:
        x, tile, sums = addresses[X], shared_memory(), intrinsics.registers(2, real)
        invariant = intrinsics.registers(invariant_length, np.int32)
        starts = intrinsics.registers(arrays, np.int64)
        output = index(cuda.blockIdx.x * plan.tile_outputs)
        end = min(index(output + plan.tile_outputs), plan.outputs)
        start = x + output * plan.output_bytes
        base, first = start & -VECTOR_BYTES, int32(start & (VECTOR_BYTES - 1))
        stage(tile, base, first, int32(first + (end - output) * plan.output_bytes))

        output = index(output + cuda.threadIdx.x)
        while output < end:
            offsets = locate(output, plan.kept)
            at = int32(tile + x + offsets[X] - base)
            for k in range(arrays):
                starts[k] = addresses[k] + offsets[k]
            load_invariants(Load(invariant, 0, invariant, 0), (at, starts, int32(0), plan))
            sums[0], sums[1] = add_output(
                at, plan.read_stride, int32(at + plan.span), (invariant, starts, plan)
            )
            scale(sums, plan)
            write(starts[OUT], sums, 0)
            output = index(output + cuda.blockDim.x)

    return gelu_sum_tiles
