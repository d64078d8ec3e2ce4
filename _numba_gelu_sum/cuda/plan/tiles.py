"""When the tiles kernel is used, and how large its tiles are."""

import math

import numpy as np

from ...core.jobs import ITEMSIZE, PACKET, Reduction, ceil_div, count
from .common import (
    FEW_THREADS,
    WARP,
    Launch,
    Variant,
    index_bits,
    inner_outputs,
    integer,
    pack,
    reduction_launch,
    transposes,
)

_THREAD_BYTES = 160  # that a thread should take from a tile
_MOST = 376  # bytes in one output's terms: a tile must fit in 48 KiB
_LEAST = 8  # bytes between outputs, up to which direct loads lie close enough together
_FEW_TERMS = 5  # up to which scattered stores cost more than a sweep's narrow loads
_TERMS = 8  # in one turn of a thread's loop


def fits(job: Reduction) -> bool:
    expected = size = ITEMSIZE[job.source]
    for axis in sorted(job.kept + job.reduced, key=lambda axis: axis.stride):
        if axis.size > 1 and axis.stride != expected:
            return False
        expected *= axis.size
    inner, terms_bytes = inner_outputs(job), job.reduced[0].size * size
    if len(job.reduced) > 1 or inner >= WARP or not size < terms_bytes <= _MOST:
        return False
    if transposes(job) and job.reduced[0].size <= _FEW_TERMS:
        return False
    if inner > 1:
        return inner * terms_bytes > _LEAST
    # Rows whose length is a power of two share out evenly, and would meet in the same banks.
    conflicts = math.gcd(terms_bytes, 128) // max(4, _width(job) * size)
    return terms_bytes > _LEAST and terms_bytes.bit_count() > 1 and conflicts <= 4


def plan(job: Reduction) -> Launch:
    size, inner, length = ITEMSIZE[job.source], inner_outputs(job), job.reduced[0].size
    outputs, bits = count(job.kept), index_bits(job.kept, job.reduced)
    width = _width(job)
    rounds = max(1, min(_THREAD_BYTES // (length * size), outputs >> 17))
    tile_outputs = FEW_THREADS * rounds // inner * inner
    integers = tile_outputs, length * size, inner * width * size, inner * length * size
    return reduction_launch(
        job,
        Variant(
            *("tiles", job.source, job.target, job.form),
            width=width,
            depth=max(1, _TERMS // width),
            index_bits=bits,
            ranks=(len(job.kept),),
        ),
        grid=(ceil_div(outputs, tile_outputs), 1),
        block=(FEW_THREADS, 1),
        shared_bytes=tile_outputs * length * size + PACKET,
        arguments=(pack(job.kept, bits), integer(outputs, bits), *map(np.int32, integers)),
    )


def _width(job: Reduction) -> int:
    """Terms in one read of shared memory."""
    size = ITEMSIZE[job.source]
    aligned = math.gcd(PACKET, job.reduced[0].size * size, job.x_phase)
    return aligned // size if aligned >= 8 and inner_outputs(job) == 1 else 1
