"""Which kernel, and which grid. Pure: the same layout on the same GPU gives the same plan."""

from ...core.jobs import Axis, Elementwise, Job, Reduction, Segmented, X
from ...core.operands import ITEMSIZE, PACKET
from . import backward, plain, segments, sweep, tiles
from .launches import Launch, Read, Variant

__all__ = ["Launch", "Read", "Variant", "fuses", "plan"]

_RAGGED_LEAST = 256  # bytes in a row, below which its two edges cost too much


def plan(job: Job, multiprocessors: int) -> tuple[Launch, ...]:
    if isinstance(job, Elementwise):
        return (backward.plan(job),)
    if isinstance(job, Segmented):
        return segments.plan(job, multiprocessors)
    family = _family(job)
    if family == "plain":
        return (plain.plan(job),)
    if family == "tiles":
        return (tiles.plan(job),)
    return sweep.plan(job, family, multiprocessors)


def fuses(job: Reduction) -> bool:
    """x's gradient is stored as x is loaded, which pays only in whole packets."""
    return _family(job) in ("columns", "rows", "ragged")


def _family(job: Reduction) -> str:
    x, column, row = job.operands[X], job.kept[0], job.reduced[0]
    size = ITEMSIZE[x.dtype]
    if job.term.function == "identity":  # weights or partial sums: few, and of any dtype
        return "strided"
    if plain.fits(job):
        return "plain"
    if _in_packets(job.kept + job.reduced, size, x.phase):
        return "columns"
    if tiles.fits(job):
        return "tiles"
    if _in_packets(job.reduced + job.kept, size, x.phase):
        return "rows"
    if (
        len(job.reduced) == 1
        and row.strides[X] == size != column.strides[X]
        and row.size * size >= _RAGGED_LEAST
    ):
        return "ragged"
    return "strided"


def _in_packets(axes: tuple[Axis, ...], size: int, phase: int) -> bool:
    """Whether aligned packets along the first axis cover x exactly."""
    offsets = phase | axes[0].size * size
    for axis in axes[1:]:
        offsets |= axis.strides[X]
    return axes[0].strides[X] == size and offsets % PACKET == 0
