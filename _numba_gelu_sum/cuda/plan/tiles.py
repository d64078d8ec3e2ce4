"""When the tiles kernel is used, and how large its tiles are."""

import math
from typing import NamedTuple

from ...core.jobs import OUT, Reduction, X, count
from ...core.operands import ITEMSIZE, PACKET, ceil_div
from .launches import (
    FEW_THREADS,
    WARP,
    Axes,
    Index,
    Int32,
    Launch,
    Real,
    Variant,
    further_reads,
    index_bits,
    inner_outputs,
    transposes,
)

_THREAD_BYTES = 160  # that a thread should take from a tile
_MOST = 376  # bytes in one output's terms: a tile must fit in 48 KiB
_LEAST = 8  # bytes between outputs, up to which direct loads lie close enough together
_FEW_TERMS = 5  # up to which scattered stores cost more than a sweep's narrow loads
_TERMS = 8  # in one turn of a thread's loop


class Arguments(NamedTuple):
    kept: Axes
    reduced: Axes
    outputs: Index
    tile_outputs: Int32
    output_bytes: Int32  # of x, for each output
    hop: Int32  # bytes from one read of an output's terms to the next
    span: Int32  # bytes from its first read to the end of its last
    repeats: Real
    divisor: Real


def fits(job: Reduction) -> bool:
    expected = size = ITEMSIZE[job.operands[X].dtype]
    inner, terms_bytes = inner_outputs(job), job.reduced[0].size * size
    if len(job.reduced) > 1 or inner >= WARP or not size < terms_bytes <= _MOST:
        return False
    for axis in sorted(job.kept + job.reduced, key=lambda axis: axis.strides[X]):
        if axis.size > 1 and axis.strides[X] != expected:
            return False
        expected *= axis.size
    if job.reduced[0].size <= _FEW_TERMS and transposes(job):
        return False
    if inner > 1:
        return inner * terms_bytes > _LEAST
    # Rows whose length is a power of two share out evenly, and would meet in the same banks.
    conflicts = math.gcd(terms_bytes, 128) // max(4, _width(job) * size)
    return terms_bytes > _LEAST and terms_bytes.bit_count() > 1 and conflicts <= 4


def plan(job: Reduction) -> Launch:
    source, target = job.operands[X].dtype, job.operands[OUT].dtype
    size, inner, length = ITEMSIZE[source], inner_outputs(job), job.reduced[0].size
    outputs, width = count(job.kept), _width(job)
    rounds = max(1, min(_THREAD_BYTES // (length * size), outputs >> 17))
    tile_outputs = FEW_THREADS * rounds // inner * inner
    return Launch(
        Variant(
            *("tiles", job.term, source, target),
            width=width,
            depth=max(1, _TERMS // width),
            index_bits=index_bits(outputs, job.kept + job.reduced),
            ranks=(len(job.kept),),
            reads=further_reads(job, width, job.reduced + job.kept, wide=True),
        ),
        job.operands,
        grid=(ceil_div(outputs, tile_outputs), 1),
        block=(FEW_THREADS, 1),
        shared_bytes=tile_outputs * length * size + PACKET,
        arguments=Arguments(
            job.kept,
            job.reduced,
            outputs,
            tile_outputs,
            output_bytes=length * size,
            hop=inner * width * size,
            span=inner * length * size,
            repeats=job.repeats,
            divisor=job.divisor,
        ),
    )


def _width(job: Reduction) -> int:
    """Terms in one read of shared memory."""
    x = job.operands[X]
    size = ITEMSIZE[x.dtype]
    aligned = math.gcd(PACKET, job.reduced[0].size * size, x.phase)
    return aligned // size if aligned >= 8 and inner_outputs(job) == 1 else 1
