"""When the tiles kernel is used, and how large its tiles are."""

from typing import NamedTuple

from ...core.jobs import Reduction, X, count
from ...core.operands import ITEMSIZE, PACKET, alignment, ceil_div
from ...core.symbolic import maximum, minimum
from .. import launches
from ..launches import WARP, Axes, Index, Int32, Launch, Real, Variant
from ..tuning import Tuning

_THREADS = 128
_MOST_BYTES = 376  # in one output's terms: a tile has one for each thread, and must fit in 48 KiB
_BANKS_BYTES = 128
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
    empty: Real


def fits(job: Reduction, tuning: Tuning) -> bool:
    expected = size = ITEMSIZE[job.operands[X].dtype]
    inner, terms_bytes = launches.inner_outputs(job), job.reduced[0].size * size
    if len(job.reduced) > 1 or inner >= WARP or not size < terms_bytes <= _MOST_BYTES:
        return False
    for axis in sorted(job.kept + job.reduced, key=lambda axis: axis.strides[X]):
        if axis.size > 1 and axis.strides[X] != expected:
            return False
        expected *= axis.size
    if inner > 1:
        return inner * terms_bytes > tuning.adjacent_bytes
    # Rows whose length is a power of two share out evenly, and would meet in the same banks.
    conflicts = alignment(_BANKS_BYTES, terms_bytes) // max(4, _width(job) * size)
    uneven = terms_bytes > tuning.adjacent_bytes and terms_bytes & (terms_bytes - 1) != 0
    return uneven and conflicts <= tuning.bank_conflicts


def plan(job: Reduction, tuning: Tuning) -> Launch:
    size, length = ITEMSIZE[job.operands[X].dtype], job.reduced[0].size
    inner = launches.inner_outputs(job)
    outputs, width = count(job.kept), _width(job)
    rounds = minimum(
        tuning.tile_thread_bytes // (length * size), outputs // tuning.tile_round_outputs
    )
    accesses = launches.reduction_accesses(job, "staged", width, job.reduced + job.kept, True)
    tile_outputs = _THREADS * maximum(1, rounds) // inner * inner
    return Launch(
        Variant(
            *("tiles", job.terms, accesses),
            width=width,
            depth=max(1, _TERMS // width),
            index_bits=launches.index_bits(outputs, job.kept + job.reduced, tuning),
            ranks=(len(job.kept),),
        ),
        job.operands,
        grid=(ceil_div(outputs, tile_outputs), 1),
        block=(_THREADS, 1),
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
            empty=job.empty,
        ),
    )


def _width(job: Reduction) -> int:
    """Terms in one read of shared memory."""
    x = job.operands[X]
    size = ITEMSIZE[x.dtype]
    aligned = alignment(PACKET, job.reduced[0].size * size, x.phase)
    return aligned // size if aligned >= 8 and launches.inner_outputs(job) == 1 else 1
