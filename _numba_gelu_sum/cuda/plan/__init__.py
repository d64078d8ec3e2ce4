"""Which kernel, and which grid. Pure: the same layout on the same GPU gives the same plan."""

from ...core.jobs import Axis, Elementwise, Job, Reduction, X, count
from ...core.operands import ITEMSIZE, PACKET
from . import backward, folds, plain, reordering, segments, sweep, tiles, transposing
from .launches import Launch, Read, Variant

__all__ = ["Launch", "Read", "Variant", "fuses", "plan"]

_RAGGED_LEAST = 256  # bytes in a row, below which its two edges cost too much
_SHIFTED_LEAST = 24  # columns, below which the overlap of the last slot does


def plan(job: Job, multiprocessors: int) -> tuple[Launch, ...]:
    """Only a large input is worth compiling one of the kernels for awkward layouts."""
    if job.kind == "segmented":
        return segments.plan(job, multiprocessors)
    if job.kind == "elementwise":
        return _for_gradient(job, multiprocessors)
    family = _family(job)
    if family == "plain":
        return (plain.plan(job),)
    if family == "tiles":
        return (tiles.plan(job),)
    has_gelu = job.term.function != "identity"
    if has_gelu and (turned := transposing.forward(job, whole_packets=family == "columns")):
        return (turned,)
    if sweep.scatters_stores(job):
        return sweep.plan(sweep.in_patches(job, family), family, multiprocessors)
    if has_gelu and family == "strided":
        return _for_unaligned(job, multiprocessors)
    return sweep.plan(job, family, multiprocessors)


def _for_gradient(job: Elementwise, multiprocessors: int) -> tuple[Launch, ...]:
    large = sweep.is_large(count(job.axes[X]))
    if not large or not _is_transposed(job) or transposing.gathers_at_full_speed(job):
        return (backward.plan(job, large, multiprocessors),)
    if reordering.pays(job):
        copy, in_order, copy_bytes = reordering.split(job)
        turned = transposing.forward(copy, whole_packets=False)
        first = (turned,) if turned else plan(copy, multiprocessors)
        last = backward.plan(in_order, large, multiprocessors)
        return *first, last._replace(partial_bytes=copy_bytes)
    turned = transposing.backward(job, multiprocessors)
    return (turned or backward.plan(job, large, multiprocessors),)


def _is_transposed(job: Elementwise) -> bool:
    """Whether the incoming gradient is contiguous along another axis than x is."""
    (_, (stride,)), *others = job.axes[backward.INCOMING]
    size = ITEMSIZE[job.operands[backward.INCOMING].dtype]
    return stride > size and any(axis.strides == (size,) for axis in others)


def _for_unaligned(job: Reduction, multiprocessors: int) -> tuple[Launch, ...]:
    if not sweep.is_large(count(job.kept) * count(job.reduced) // 8):  # x stays in the cache
        return sweep.plan(job, "strided", multiprocessors)
    if wide := folds.widened(job):
        family = "columns" if _family(wide) == "columns" else _unaligned_family(wide)
        if family != "strided":
            return folds.plan(job, wide, family, multiprocessors)
    return sweep.plan(job, _unaligned_family(job), multiprocessors)


def _unaligned_family(job: Reduction) -> str:
    """Narrow loads are wide enough for all but the half types."""
    columns, strides = job.kept[0]
    halves = strides[X] == ITEMSIZE[job.operands[X].dtype] == 2
    return "shifted" if halves and columns >= _SHIFTED_LEAST else "strided"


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
