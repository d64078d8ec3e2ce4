"""Which kernel, and which grid. Pure: the same layout on the same GPU gives the same plan."""

import numpy as np

from ...core.jobs import ITEMSIZE, PACKET, Axis, Reduction, accumulator, ceil_div, count
from ...frontend.torch_internals import array_arguments
from . import sweep, tiles
from .backward import plan_gradient
from .common import FEW_THREADS, Launch, Variant

__all__ = ["Launch", "Variant", "plan_gradient", "plan_reduction"]

_PLAIN_OUTPUTS, _PLAIN_TERMS = 1 << 15, 4  # beyond, its loads, made one at a time, start to show
_RAGGED_LEAST = 256  # bytes in a row, below which its two edges cost too much


def plan_reduction(job: Reduction, multiprocessors: int) -> tuple[Launch, ...]:
    family = _family(job)
    if family == "plain":
        return (_plain(job),)
    if family == "tiles":
        return (tiles.plan(job),)
    return sweep.plan(job, family, multiprocessors)


def _family(job: Reduction) -> str:
    size, column, row = ITEMSIZE[job.source], job.kept[0], job.reduced[0]
    if (
        job.source == job.target == accumulator(job.source)
        and (job.form, job.repeats, job.divisor, len(job.reduced)) == ("none", 1, 1, 1)
        and len(job.kept) <= 2
        and count(job.kept) <= _PLAIN_OUTPUTS
        and row.size <= _PLAIN_TERMS
    ):
        return "plain"
    if _in_packets(job.kept + job.reduced, size, job.x_phase):
        return "columns"
    if tiles.fits(job):
        return "tiles"
    if _in_packets(job.reduced + job.kept, size, job.x_phase):
        return "rows"
    if (
        len(job.reduced) == 1
        and row.stride == size != column.stride
        and row.size * size >= _RAGGED_LEAST
    ):
        return "ragged"
    return "strided"


def _in_packets(axes: tuple[Axis, ...], size: int, phase: int) -> bool:
    """Whether aligned packets along the first axis cover the array exactly."""
    first, *others = axes
    offsets = [phase, first.size * size, *(axis.stride for axis in others)]
    return first.stride == size and all(offset % PACKET == 0 for offset in offsets)


def _plain(job: Reduction) -> Launch:
    (d, b, *_), r = (*job.kept, Axis(1, 0)), job.reduced[0]
    size = ITEMSIZE[job.source]
    x, x_slot = array_arguments((r.size, b.size, d.size), (r.stride, b.stride, d.stride), size)
    out, out_slot = array_arguments((b.size, d.size), (b.out_stride, d.out_stride), size)
    return Launch(
        Variant("plain", job.source, job.target, job.form),
        (ceil_div(count(job.kept), FEW_THREADS), 1),
        (FEW_THREADS, 1),
        0,
        tuple(np.int64(value) for value in x + out),
        (x_slot, len(x) + out_slot),
        job.x_offset,
        job.out_offset,
    )
