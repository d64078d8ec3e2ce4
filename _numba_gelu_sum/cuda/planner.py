"""Which family of kernels takes a job. The same layout on the same GPU gives the same plan."""

from ..core.jobs import (
    Axis,
    Elementwise,
    Job,
    Reduction,
    Segmented,
    Term,
    X,
    count,
    is_pooling,
    position,
)
from ..core.operands import ITEMSIZE, PACKET, Role
from . import plain
from .elementwise import plan as elementwise
from .elementwise import reordering
from .general import plan as general
from .launches import Launch, all_multiples
from .segments import plan as segments
from .sweep import folds
from .sweep import plan as sweep
from .tiles import plan as tiles
from .transposing import plan as transposing
from .tuning import Tuning


def plan(job: Job, tuning: Tuning) -> tuple[Launch, ...]:
    if job.kind == "segmented":
        return segments.plan(job, tuning)
    if job.kind == "elementwise":
        return _for_elementwise(job, tuning)
    family = _family(job, tuning)
    if family == "plain":
        return (plain.plan(job, tuning),)
    if family == "general":
        return general.plan(job, tuning)
    if family == "tiles":
        return (tiles.plan(job, tuning),)
    is_tuned = job.terms.summed != Term.IDENTITY and not _is_widened_half(job)
    if is_tuned and (turned := transposing.forward(job, family == "columns", tuning)):
        return (turned,)
    if sweep.scatters_stores(job, tuning):
        return sweep.plan(sweep.in_patches(job, family, tuning), family, tuning)
    if is_tuned and family == "strided" and count(job.kept + job.reduced) > tuning.cached_elements:
        return _for_unaligned(job, tuning)
    return sweep.plan(job, family, tuning)


def fuses(job: Reduction | Segmented, tuning: Tuning) -> bool:
    """Only a sweep has two results. To store too pays only in whole packets, or for a small x."""
    if job.kind == "segmented" or job.terms.counts:
        return True
    if job.terms.also_summed:
        return _family(job, tuning) != "general"
    return _family(job, tuning) in ("general", "columns", "rows", "ragged")


def _family(job: Reduction, tuning: Tuning) -> str:
    x, column, row = job.operands[X], job.kept[0], job.reduced[0]
    size, elements = ITEMSIZE[x.dtype], count(job.kept + job.reduced)
    small = elements <= tuning.general_elements
    if job.terms.summed == Term.IDENTITY or _is_widened_half(job):
        return "general" if small else "strided"
    if plain.fits(job, tuning):
        return "plain"
    # The commonest small sums have few variants, which their large likes need too.
    common = len(job.kept + job.reduced) <= 3 and len(job.operands) == 2
    if _in_packets(job.kept + job.reduced, size, x.phase):
        return "general" if not common and small and not is_pooling(job) else "columns"
    in_rows = _in_packets(job.reduced + job.kept, size, x.phase)
    if not (common and in_rows) and small:
        return "general"
    if job.terms.summed != Term.GAIN_SLOPE and tiles.fits(job, tuning):  # which stage x alone
        return "general" if small else "tiles"
    if in_rows:
        return "rows"
    contiguous_rows = len(job.reduced) == 1 and row.strides[X] == size != column.strides[X]
    return "ragged" if contiguous_rows and row.size * size >= tuning.ragged_bytes else "strided"


def _is_widened_half(job: Reduction) -> bool:
    """A packet of halves would need eight float64 sums, which shared memory has no room for."""
    return job.terms.dtype == "float64" and ITEMSIZE[job.operands[X].dtype] == 2


def _in_packets(axes: tuple[Axis, ...], size: int, phase: int) -> bool:
    """Whether aligned packets along the first axis cover x exactly."""
    offsets = [phase, axes[0].size * size, *[axis.strides[X] for axis in axes[1:]]]
    return axes[0].strides[X] == size and all_multiples(offsets, PACKET)


def _for_unaligned(job: Reduction, tuning: Tuning) -> tuple[Launch, ...]:
    """A large input is worth compiling a kernel that widens its loads."""
    if wide := folds.widened(job, tuning):
        family = "columns" if _family(wide, tuning) == "columns" else _narrow_family(wide, tuning)
        if family != "strided":
            return folds.plan(job, wide, family, tuning)
    return sweep.plan(job, _narrow_family(job, tuning), tuning)


def _narrow_family(job: Reduction, tuning: Tuning) -> str:
    """Loads of one element are wide enough for all but the half types."""
    columns, strides = job.kept[0]
    halves = strides[X] == ITEMSIZE[job.operands[X].dtype] == 2
    return "shifted" if halves and columns >= tuning.shifted_columns else "strided"


def _for_elementwise(job: Elementwise, tuning: Tuning) -> tuple[Launch, ...]:
    if not elementwise.is_common(job) and count(job.axes[X]) <= tuning.general_elements:
        return general.plan(job, tuning)
    if job.terms.stored != Term.SLOPE:
        return (elementwise.plan(job, tuning),)
    incoming = position(job.operands, Role.INCOMING)
    (_, (stride,)), *others = job.axes[incoming]
    size = ITEMSIZE[job.operands[incoming].dtype]
    transposed = stride > size and any(axis.strides == (size,) for axis in others)
    if not transposed or count(job.axes[X]) <= tuning.small_elements:
        return (elementwise.plan(job, tuning),)
    if reordering.pays(job, incoming, tuning):
        copy, in_order, copy_bytes = reordering.split(job, incoming)
        turned = transposing.forward(copy, False, tuning)
        last = elementwise.plan(in_order, tuning)._replace(partial_bytes=copy_bytes)
        return (turned, last) if turned else (*plan(copy, tuning), last)
    return (transposing.backward(job, incoming, tuning) or elementwise.plan(job, tuning),)
